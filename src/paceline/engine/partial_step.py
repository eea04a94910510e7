"""Runs the user's own optimizer on some of its parameters, with the settings of a given moment."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from paceline import _torch
from paceline._torch import checks
from paceline.engine import guard

Settings = dict[str, Any]

# Exact classes, since a subclass may do anything. All keep their state in tensors that they change in place.
_INDEPENDENT = {
    optim.ASGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax,
    optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD,
}  # fmt: skip


class Update(NamedTuple):
    """All that one parameter's update reads, whatever the user does to the optimizer meanwhile."""

    parameter: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    settings: Settings
    queued: tuple[guard.Operation, ...] = ()
    """What the loop has asked to be done to the gradient, such as clipping."""


def updates_independently(optimizer: optim.Optimizer) -> bool:
    """Whether the optimizer may be run on one bucket's parameters at a time."""
    is_known = type(optimizer) in _INDEPENDENT and not _torch.has_own_step(optimizer)
    return is_known and not optimizer.defaults.get("differentiable") and checks.support().partial_steps


def depends_on_autocast(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """These two multiply matrices, and the caller's autocast would not reach another thread."""
    return isinstance(optimizer, optim.Adafactor | optim.Muon) and torch.is_autocast_enabled(device.type)


def record_settings(optimizer: optim.Optimizer) -> dict[int, Settings]:
    """A copy of its group's settings for each parameter, by `id`."""
    recorded = {}
    for group in optimizer.param_groups:
        settings = {key: copy_value(value) for key, value in group.items() if key not in ("params", "param_names")}
        recorded.update(dict.fromkeys(map(id, group["params"]), settings))
    return recorded


def complete_state(optimizer: optim.Optimizer, parameter: Tensor, settings: Settings) -> dict[str, Tensor] | None:
    """A parameter's state, or None if an update would add to it, which no guard could hide."""
    state = dict(optimizer.state.get(parameter, {}))
    stateless = type(optimizer) is optim.SGD and not settings["momentum"]
    return state if (state or stateless) and all(isinstance(value, Tensor) for value in state.values()) else None


def snapshot(optimizer: optim.Optimizer) -> optim.Optimizer:
    """A shallow copy. A `GradScaler` gives a fused optimizer attributes that last only for the call of `step()`."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    return copy


def apply(optimizer: optim.Optimizer, updates: Sequence[Update]) -> None:
    """Update through plain aliases, which no guard stops and whose `.grad` nobody else sees. Safe on any thread."""
    guard.apply_queued((update.gradient, update.queued) for update in updates)
    groups: dict[int, Settings] = {}
    state = {}
    with guard.bypassed():
        for update in updates:
            alias = update.parameter.detach()
            alias.grad = update.gradient
            state[alias] = {key: value.detach() for key, value in update.state.items()}
            groups.setdefault(id(update.settings), {**update.settings, "params": []})["params"].append(alias)
    _torch.step_without_hooks(optimizer, list(groups.values()), state)


def step_all_but(optimizer: optim.Optimizer, left_out: set[int], before_updating: Callable[[], None]) -> None:
    """An ordinary step, without its hooks, for all parameters whose `id` is not left out."""
    groups = [
        {**group, "params": [parameter for parameter in group["params"] if id(parameter) not in left_out]}
        for group in optimizer.param_groups
    ]
    with guard.bypassed():
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    if gradients:
        before_updating()
    # A guard's class would steer the optimizer away from its foreach kernels, which round differently.
    for gradient in gradients if left_out else ():
        guard.touch(gradient)
    _torch.step_without_hooks(optimizer, groups, optimizer.state)


def same_settings(before: dict[int, Settings], now: dict[int, Settings]) -> bool:
    one_of_each_group = {id(settings): key for key, settings in before.items()}.values()
    return before.keys() <= now.keys() and all(
        _same_value(value, now[key].get(name)) for key in one_of_each_group for name, value in before[key].items()
    )


def _same_value(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return bool(first == second)


def copy_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(copy_value, value))
    return value.clone() if isinstance(value, Tensor) else value
