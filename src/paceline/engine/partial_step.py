"""Runs the user's own optimizer on some of its parameters, with the settings of a given moment."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from paceline import _torch
from paceline.engine import blocked_updates, guard, optimizers

Settings = dict[str, Any]
Queued = Mapping[int, tuple[guard.Operation, ...]]
"""What the loop has asked to be done to gradients, such as clipping, by their position among some updates."""


class Update(NamedTuple):
    """The tensors that one parameter's update uses, whatever the user does to the optimizer meanwhile."""

    parameter: Tensor
    gradient: Tensor
    state: dict[str, Any]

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


class PartialStep:
    """Updates through plain aliases, which no guard stops and whose `.grad` nobody else sees. Safe on any thread.

    With one of torch's optimizers it can be run again, for as long as the tensors and the groups stay the same.
    """

    def __init__(self, updates: Sequence[Update], settings: Mapping[int, Settings]) -> None:
        self.parameters = [update.parameter for update in updates]
        self.aliases: list[Tensor] = []
        self._updates, self._state = updates, dict[Tensor, dict[str, Any]]()
        groups: dict[int, tuple[int, list[Tensor]]] = {}
        with guard.bypassed():
            for update in updates:
                self.aliases.append(alias := update.parameter.detach())
                alias.grad = update.gradient
                self._state[alias] = {k: v.detach() if isinstance(v, Tensor) else v for k, v in update.state.items()}
                key = id(update.parameter)
                groups.setdefault(id(settings[key]), (key, []))[1].append(alias)
        self._groups = list(groups.values())  # each with the `id` of one of its parameters
        self._has_large = any(map(blocked_updates.is_large, self.aliases))

    def run(self, optimizer: optim.Optimizer, settings: Mapping[int, Settings], queued: Queued) -> None:
        if queued:
            guard.apply_queued((self._updates[position].gradient, queued[position]) for position in queued)
        if optimizers.is_torchs(optimizer):
            groups = [{**settings[key], "params": members} for key, members in self._groups]
            state = self._state
            if self._has_large:
                groups, state = blocked_updates.in_blocks(optimizer, groups, state)
            _torch.step_without_hooks(optimizer, groups, state)
            return
        groups = [{**copy_settings(settings[key]), "params": members} for key, members in self._groups]
        given = [dict(self._state[alias.requires_grad_()]) for alias in self.aliases]
        _torch.step_without_hooks(optimizer, groups, self._state)
        # Other optimizers may assign where torch's write in place.
        with guard.bypassed(), torch.no_grad():
            for update, alias, before in zip(self._updates, self.aliases, given, strict=True):
                update.state.update({k: value for k, value in self._state[alias].items() if value is not before.get(k)})
                if not alias.is_set_to(update.parameter):
                    update.parameter.copy_(alias)


def run_once(
    updates: Sequence[Update], optimizer: optim.Optimizer, settings: Mapping[int, Settings], queued: Queued
) -> None:
    PartialStep(updates, settings).run(optimizer, settings, queued)


def step_all_but(optimizer: optim.Optimizer, left_out: Set[int], before_updating: Callable[[], None]) -> None:
    """An ordinary step, without its hooks, for all parameters whose `id` is not left out."""
    groups = [{**group} for group in optimizer.param_groups]
    for group in groups if left_out else ():
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in left_out]
    with guard.bypassed():
        gradients = [gradient for group in groups for p in group["params"] if (gradient := p.grad) is not None]
    if gradients:
        before_updating()
    elif optimizers.is_torchs(optimizer):
        return
    # A guard's class would steer the optimizer away from its foreach kernels, which round differently.
    for gradient in () if set(map(type, gradients)) == {Tensor} else gradients:
        guard.touch(gradient)
    copy = _torch.step_without_hooks(optimizer, groups, optimizer.state)
    if not optimizers.is_torchs(optimizer):  # It may count steps in a group, or in an attribute.
        vars(optimizer).update(vars(copy), param_groups=optimizer.param_groups)
        for group, stepped in zip(optimizer.param_groups, groups, strict=True):
            group.update(stepped, params=group["params"])


def same_settings(before: dict[int, Settings], now: dict[int, Settings], *, trust_gpu_tensors: bool) -> bool:
    """To compare tensors on a GPU, the host would have to wait for it."""

    def are_equal(first: Any, second: Any) -> bool:
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return (trust_gpu_tensors and first.is_cuda) or torch.equal(first, second)
        return bool(first == second)

    one_of_each_group = {id(settings): key for key, settings in before.items()}.values()
    return before.keys() <= now.keys() and all(
        are_equal(value, now[key].get(name)) for key in one_of_each_group for name, value in before[key].items()
    )


def copy_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(copy_value, value))
    return value.clone() if isinstance(value, Tensor) else value
