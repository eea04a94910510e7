"""Runs `AveragedModel.update_parameters` behind each weight's deferred update, instead of waiting for all of them."""

import dis
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from paceline import _torch
from paceline.comm.communicator import Communicator
from paceline.engine import aliases, guard
from paceline.engine.backward import GradientSync
from paceline.engine.overlap_warnings import OverlapWarnings, await_update
from paceline.engine.step import PendingUpdate

Pair = tuple[Tensor, Tensor]
"""An average, and the weight that it follows."""
Rule = Callable[[list[Tensor], list[Tensor], Tensor], object]


class MovingAverages:
    def __init__(self, sync: GradientSync, comm: Communicator, warnings: OverlapWarnings) -> None:
        self._sync, self._comm, self._warnings = sync, comm, warnings

    @cached_property
    def _executor(self) -> Any:
        """On that of the updates, the first average would queue behind the last update."""
        return self._comm.open_executor("average")

    def defer(self, pairs: Sequence[Pair], update: Callable[[list[Pair]], None]) -> list[Pair]:
        """Queue `update` for the pairs whose weight's own update is pending. Returns the others."""
        parameters = self._sync.parameters
        # A weight's latest work comes last, and follows its earlier work.
        latest = {index: queued for queued in self._sync.step.updates for index in queued.parameters}
        pending = {index: queued for index, queued in latest.items() if guard.is_guarded(parameters[index])}
        averages, deferred = _find_deferrable(pairs) if pending else {}, set[int]()
        for queued in list(self._sync.step.updates):
            if own := [i for i in queued.parameters if pending.get(i) is queued and id(parameters[i]) in averages]:
                self._queue_behind(queued, {i: (averages[id(parameters[i])], parameters[i]) for i in own}, update)
                deferred.update(id(parameters[index]) for index in own)
        # Any other guard on a weight only waits to see a forward, and this read must not use it up.
        idle = {id(parameter) for index, parameter in enumerate(parameters) if index not in pending}
        with guard.bypassed():
            return [(a, w.detach() if id(w) in idle else w) for a, w in pairs if id(w) not in deferred]

    def _queue_behind(
        self, earlier: PendingUpdate, pairs: dict[int, Pair], update: Callable[[list[Pair]], None]
    ) -> None:
        batch = list(pairs.values())
        work = self._executor.submit(partial(update, batch), self._sync.names[min(pairs)], [earlier.work])
        # The loop may write to a weight, by any of its names, so those wait for the average too.
        guarded = [*filter(guard.is_guarded, earlier.guarded), *(average for average, _ in batch)]
        guard.guard(guarded, partial(await_update, work, self._warnings))
        self._sync.step.updates.append(PendingUpdate(work, list(pairs), guarded, (update, batch)))


def update_parameters(
    engines: Sequence[MovingAverages],
    original: Callable[..., None],
    averaged: swa_utils.AveragedModel,
    model: nn.Module,
) -> None:
    """Takes the place of torch's method, which still does the buffers, the count and all that is not pending."""
    if (rule := _freeze_rule(averaged)) is None:
        return original(averaged, model)
    ours = averaged.module.parameters() if averaged.use_buffers else averaged.parameters()
    pairs: list[Pair] = list(zip(ours, model.parameters(), strict=False))
    count = averaged.n_averaged.to("cpu", copy=True)
    for engine in engines:
        pairs = engine.defer(pairs, partial(_update, rule, count))
    # Torch refuses an empty list.
    averages, weights = zip(*(pairs or [(torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu"))]), strict=True)
    rest = SimpleNamespace(
        **{name: getattr(averaged, name) for name in ("avg_fn", "multi_avg_fn", "n_averaged", "use_buffers")},
        parameters=lambda: averages,
        module=SimpleNamespace(parameters=lambda: averages, buffers=averaged.module.buffers),
    )
    return original(rest, SimpleNamespace(parameters=lambda: weights, buffers=model.buffers))


def _find_deferrable(pairs: Sequence[Pair]) -> dict[int, Tensor]:
    """The averages that a guard can cover, by their weight's `id`."""
    for average, _ in pairs:
        guard.touch(average)
    with guard.bypassed():
        averages = {id(weight): average for average, weight in pairs if _can_defer(average, weight)}
    aliased = aliases.find_unguardable(list(averages.values()))
    return {key: average for key, average in averages.items() if id(average) not in aliased}


def _can_defer(average: Tensor, weight: Tensor) -> bool:
    is_alike = (average.device, average.dtype, average.shape) == (weight.device, weight.dtype, weight.shape)
    return is_alike and not _torch.count_cpp_references(average)


def _update(rule: Rule, count: Tensor, pairs: list[Pair]) -> None:
    with guard.bypassed():
        averages, weights = ([tensor.detach() for tensor in side] for side in zip(*pairs, strict=True))
    if count == 0:
        _torch.foreach_copy(averages, weights)
    else:
        rule(averages, weights, count)


def _freeze_rule(averaged: swa_utils.AveragedModel) -> Rule | None:
    """How to update a list of averages, or None if that might give another result later or on part of the list."""
    if averaged.multi_avg_fn is not None:
        return _freeze(averaged.multi_avg_fn)
    if averaged.avg_fn is None and next(averaged.parameters()).is_cuda:
        return swa_utils.get_swa_multi_avg_fn()  # type: ignore[no-any-return]
    if (function := _freeze(averaged.avg_fn or swa_utils.get_swa_avg_fn())) is None:
        return None

    def one_by_one(averages: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.copy_(function(average, weight, count))

    return one_by_one


def _freeze(function: Any) -> Callable[..., Any] | None:
    """One of torch's rules, or a copy of a function that is mere arithmetic. Either may hold only plain numbers."""
    if not isinstance(function, FunctionType):
        return None
    numbers = [cell.cell_contents for cell in inspect.unwrap(function).__closure__ or ()]
    if not all(isinstance(number, int | float) for number in (*numbers, *(function.__defaults__ or ()))):
        return None
    if function.__module__ == swa_utils.__name__:
        return function
    if not _is_arithmetic(function.__code__):
        return None
    return FunctionType(function.__code__, {}, None, function.__defaults__, tuple(map(CellType, numbers)))


def _is_arithmetic(code: CodeType) -> bool:
    """It names no global or attribute, defines no function, and changes no variable outside itself."""
    acts = {"STORE_DEREF", "MAKE_FUNCTION", "FOR_ITER", "BINARY_SUBSCR"}
    return not (code.co_names or code.co_kwonlyargcount or any(op.opname in acts for op in dis.get_instructions(code)))
