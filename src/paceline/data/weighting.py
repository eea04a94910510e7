"""Telling which batch of a `BalancedSampler` a backward is for, and weighting it by that batch's share."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline import _torch
from paceline.comm.streams import cuda_for
from paceline.data.balancing import Balancer, ShareSchedule
from paceline.errors import InputError

_HEADROOM = 1.5  # Beside what forward saves: backward's temporaries, workspace and fragmentation.


class Batch(NamedTuple):
    size: int
    weight: float
    is_full: bool


class DataPass:
    """One pass over the data: the batches that have been drawn, and which of them the loop is training on.

    That is the last that the loader handed out. But a loop that takes several before its first backward fetches ahead,
    and is followed by the rows of the model's inputs.
    """

    latest: Callable[[], "DataPass | None"] = staticmethod(lambda: None)

    def __init__(self, epoch: int, first: int, balancer: Balancer, device: torch.device) -> None:
        self.epoch, self.is_open, self.is_all_drawn = epoch, False, False
        self.schedule: ShareSchedule = balancer.schedule(first)
        self.drawn: list[Batch] = []
        self.input_rows: int | None = None
        """Of the last forward, if there has been one since the last backward."""
        self._first, self.balancer, self._device = first, balancer, device
        self._handed_out, self._current, self._rows_done = 0, -1, 0
        self._fetches_ahead = self._splits_batches = self._is_new_step = False
        self._turns_with_another = 0
        self._timed: list[Batch] = []
        self._idle_bytes = 0

    @property
    def done(self) -> int:
        """How many of the epoch's batches the loop is through with, once its step has ended."""
        return self._first + (self._current + 1 if self._fetches_ahead else min(self._handed_out, len(self.drawn)))

    @property
    def was_used(self) -> bool:
        """Whether this was more than a look at the first batches."""
        return self._current >= 0 or self._handed_out > len(self.drawn) or (self.is_all_drawn and not self.drawn)

    def hand_out(self) -> None:
        other = DataPass.latest()
        follows_another = other and other.balancer is not self.balancer and other.is_open and other._is_new_step
        self._turns_with_another = self._turns_with_another + 1 if follows_another else 0
        DataPass.latest = weakref.ref(self)
        self._handed_out += 1
        self._is_new_step = True
        is_typical = all(batch.is_full for batch in self._timed)
        self.balancer.stopwatch.next_step(sum(batch.size for batch in self._timed) * is_typical)
        self._timed = []
        if cuda := cuda_for(self._device):
            self._idle_bytes = cuda.memory_allocated(self._device)

    def begin_backward(self) -> float | None:
        """The weight of this backward, or None if it is not for one of these batches."""
        if self._turns_with_another > 1:
            raise InputError(
                "this step has batches of two BalancedSamplers, whose shares differ, but a backward has only one "
                "weight. Draw both kinds of example with one sampler, from a data set of pairs."
            )
        rows, self.input_rows = self.input_rows, None
        if self._current < 0:
            self._fetches_ahead = self._handed_out > 1
        if (number := self._follow(rows) if self._fetches_ahead else self._last_handed_out(rows)) is None:
            return None
        if number != self._current:
            self._timed.append(self.drawn[number])
            self._current, self._rows_done = number, 0
        self._rows_done += rows or 0
        if self._is_new_step:
            self._is_new_step = False
            self.balancer.step(self.schedule, self._examples_that_fit(self.drawn[number].size))
        return self.drawn[number].weight

    def _last_handed_out(self, rows: int | None) -> int | None:
        if not self.is_open or self._handed_out > len(self.drawn):
            return None
        # A loader with persistent workers never shows that its loop has ended.
        is_through = self.is_all_drawn and self._current == len(self.drawn) - 1
        if is_through and self._rows_done == self.drawn[-1].size and rows not in (None, self._rows_done):
            return None
        return self._handed_out - 1

    def _follow(self, rows: int | None) -> int | None:
        rows_left = self.drawn[self._current].size - self._rows_done if self._current >= 0 else 0
        waiting = range(self._current + 1, min(self._handed_out, len(self.drawn)))
        if rows_left > 0 and not self._is_new_step and (rows or 0) <= rows_left:
            return self._current
        if rows_left <= 0 and rows is not None:
            # A loop that has skipped batches, or takes two backwards for each, has some batch of just this size.
            nearby = () if self._splits_batches else (*waiting, self._current)
            if (number := next((n for n in nearby if n >= 0 and self.drawn[n].size == rows), None)) is not None:
                return number
            if waiting and rows <= self.drawn[waiting[0]].size:
                self._splits_batches = True
                return waiting[0]
        if rows is None and self._current >= 0 and not self._is_new_step:
            return self._current
        if not waiting:
            return None
        raise InputError(
            "BalancedSampler cannot tell which batch this backward is for: the loop fetches batches ahead, and the "
            "model's first input does not have a row for each example. Take each batch when it is trained on. A "
            "DataLoader's own workers may still prefetch."
        )

    def _examples_that_fit(self, size: int) -> float:
        """Call between forward and backward. A GPU's allocator shows what an example costs, and a CPU's does not."""
        if not (cuda := cuda_for(self._device)):
            return math.inf
        example_bytes = max((cuda.memory_allocated(self._device) - self._idle_bytes) / size, 1)
        usable_bytes = cuda.mem_get_info(self._device)[0] + cuda.memory_reserved(self._device)
        spare_bytes = usable_bytes - cuda.max_memory_allocated(self._device)
        return float(size + spare_bytes // (_HEADROOM * example_bytes))


@torch.compiler.disable
def _record_rows(inputs: object) -> None:
    if (data_pass := DataPass.latest()) is not None:
        data_pass.input_rows = _torch.count_rows(inputs)


def note_inputs(model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A forward hook. It refers to no sampler, so that a copy or a pickle of the model holds none."""
    if torch.is_grad_enabled():
        _record_rows((arguments, options))


@contextmanager
def weighted(losses: list[Tensor]) -> Iterator[list[Tensor]]:
    """Scaling the loss, and not the gradients, is right for every exchange and for SyncBatchNorm too."""
    data_pass = DataPass.latest()
    if data_pass is None or (weight := data_pass.begin_backward()) is None:
        yield losses
        return
    with torch.enable_grad():
        losses = [loss * weight for loss in losses]
    with ExitStack() as hooks, data_pass.balancer.stopwatch.backward(losses[0]):
        # The gradient of a detached activation may start a second backward, which is weighted too.
        for leaf in _leaves(losses) if weight != 1 else ():
            if not isinstance(leaf, nn.Parameter):
                hooks.enter_context(leaf.register_hook(lambda gradient: gradient / weight))
        yield losses


def _leaves(losses: list[Tensor]) -> Iterator[Tensor]:
    nodes: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None, *nodes}
    for node in nodes:  # The list grows.
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            yield node.variable
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
