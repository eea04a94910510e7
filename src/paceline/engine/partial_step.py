"""Runs the user's own optimizer on some of its parameters, with the settings of a given moment."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from paceline import _torch
from paceline.engine import guard, optimizers

Settings = dict[str, Any]


class Update(NamedTuple):
    """All that one parameter's update reads, whatever the user does to the optimizer meanwhile."""

    parameter: Tensor
    gradient: Tensor
    state: dict[str, Any]
    settings: Settings
    queued: tuple[guard.Operation, ...] = ()
    """What the loop has asked to be done to the gradient, such as clipping."""

    def state_tensors(self) -> list[Tensor]:
        return [value for value in self.state.values() if isinstance(value, Tensor)]


def copy_settings(group: Settings) -> Settings:
    return {key: copy_value(value) for key, value in group.items() if key not in ("params", "param_names")}


def record_settings(optimizer: optim.Optimizer) -> dict[int, Settings]:
    """A copy of its group's settings for each parameter, by `id`."""
    recorded = {}
    for group in optimizer.param_groups:
        recorded.update(dict.fromkeys(map(id, group["params"]), copy_settings(group)))
    return recorded


def snapshot(optimizer: optim.Optimizer) -> optim.Optimizer:
    """A shallow copy. A `GradScaler` gives a fused optimizer attributes that last only for the call of `step()`."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=None)
    _torch.drop_step_hooks(copy)
    return copy


def apply(optimizer: optim.Optimizer, updates: Sequence[Update]) -> None:
    """Update through plain aliases, which no guard stops and whose `.grad` nobody else sees. Safe on any thread."""
    guard.apply_queued((update.gradient, update.queued) for update in updates)
    groups: dict[int, Settings] = {}
    aliases, state = [], {}
    with guard.bypassed():
        for update in updates:
            aliases.append(alias := update.parameter.detach())
            alias.grad = update.gradient
            state[alias] = {k: v.detach() if isinstance(v, Tensor) else v for k, v in update.state.items()}
            if id(update.settings) not in groups:
                groups[id(update.settings)] = {**copy_settings(update.settings), "params": []}
            groups[id(update.settings)]["params"].append(alias)
    if optimizers.is_torchs(optimizer):
        _torch.step_without_hooks(optimizer, list(groups.values()), state)
        return
    given = [dict(state[alias.requires_grad_()]) for alias in aliases]
    _torch.step_without_hooks(optimizer, list(groups.values()), state)
    # Other optimizers may assign where torch's write in place.
    with guard.bypassed(), torch.no_grad():
        for update, alias, before in zip(updates, aliases, given, strict=True):
            update.state.update({key: value for key, value in state[alias].items() if value is not before.get(key)})
            if not alias.is_set_to(update.parameter):
                update.parameter.copy_(alias)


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
    for gradient in gradients:
        guard.touch(gradient)
    copy = _torch.step_without_hooks(optimizer, groups, optimizer.state)
    if not optimizers.is_torchs(optimizer):  # It may count steps in a group, or in an attribute.
        vars(optimizer).update(vars(copy), param_groups=optimizer.param_groups)
        for group, stepped in zip(optimizer.param_groups, groups, strict=True):
            group.update(stepped, params=group["params"])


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
