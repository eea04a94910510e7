"""Averages any list of tensors across ranks, the most urgent first. It knows nothing of autograd.

reduction = reducer.begin(priorities)
for number, bucket in enumerate(reduction.layout.buckets):  # as the tensors become ready, in any order
    reduction.load([number], {index: tensors[index] for index in bucket.members})
    reduction.send()
reducer.finish(reduction, channel)
reduction.wait_for_all()  # and then reduction.average_of(index)
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from paceline.comm.channels import Channel, Collective
from paceline.comm.executor import SerialExecutor, Work, finish_within, wait_for_all
from paceline.comm.streams import DeviceEvent
from paceline.exchange.layout import Layout, SliceSend, Timing
from paceline.exchange.norms import SharedNorms
from paceline.exchange.selector import ExchangeSelector
from paceline.exchange.tied import Rest
from paceline.plan.order import Phase, busy_seconds

_UNMEASURED_STEPS = 4  # how far a host may run ahead of its GPU and still learn from it
# Timing and planning cost about a millisecond, so of short steps only some are timed, except for a layout's first.
_FIRST_TIMED_STEPS, _MOST_STEPS_UNTIMED, _SECONDS_BETWEEN_TIMED = 8, 15, 1.0


class Reduction:
    """One averaging of all the tensors. Buckets are known by their number in `layout.buckets`.

    `tail_seconds` is how long it should go on after the last tensor is ready.
    """

    def __init__(self, layout: Layout, norms: SharedNorms | None, tail_seconds: float, *, is_timed: bool) -> None:
        self.layout, self.plan, self.norms, self.tail_seconds = layout, layout.plan, norms, tail_seconds
        self.is_timed = is_timed
        self.loaded: set[int] = set()
        self.sendable: set[int] = set()
        """The loaded buckets, and those whose first part is."""
        self.works: list[list[Work]] = [[] for _ in layout.buckets]
        self._started: list[Work] = []
        self._inputs: list[object] = []  # kept to the end, since a GPU reads them on another stream
        self._tied, self._schedule = layout.tied, layout.schedule
        self.early_buckets = self._schedule.early_buckets
        self._queues = list(map(deque, self._schedule.queues))
        self._own_first_parts: dict[int, list[range]] = {number: [] for number in self._tied}  # measured with the rest
        self._lone_gathers: deque[Work] = deque(maxlen=self.plan.channels + 1)
        self._ungathered = layout.slice_counts.copy()
        # By the slice's key.
        self._reduces: dict[str, Work] = {}
        self._gathers: dict[str, Collective] = {}

    def load(self, numbers: Sequence[int], tensors: Mapping[int, Tensor | None]) -> None:
        """Take in this rank's version of each tensor of these buckets. None counts as zeros."""
        self.loaded.update(numbers)
        self.sendable.update(numbers)
        alike = defaultdict(list)  # A GPU copies a list in one kernel only if all its tensors have one type.
        for number in numbers:
            bucket = self.layout.buckets[number]
            alike[self.layout.exchanges[number], bucket.dtype].append(bucket)
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            for (exchange, _), buckets in alike.items():
                exchange.load(buckets, tensors)

    def load_first_part(self, index: int) -> None:
        """Let a tied embedding's slices go, with the part that its exchange was offered. `load` must still follow."""
        if (number := self.layout.bucket_of.get(index)) in self._tied:
            self.sendable.add(number)
            with torch.no_grad():
                self._tied[number].load_first_part(self.layout.buckets[number])

    def send(self) -> list[int]:
        """Start phases in the planned order, up to the first that is not loaded. Returns the buckets now all sent."""
        sent = []
        for queue in self._queues:
            ready = []
            while queue and queue[0].bucket in self.sendable:
                ready.append(send := queue.popleft())
                self._ungathered[send.bucket] -= send.phase is not Phase.REDUCE
                if not self._ungathered[send.bucket] and send.bucket not in self._tied:
                    sent.append(send.bucket)
            self._start(ready)
        return sent

    def finish(self, channel: Channel, local: SerialExecutor) -> None:
        """See `Reducer.finish`."""
        rests = {number: exchange.rest_of(self.layout.buckets[number]) for number, exchange in self._tied.items()}
        self._inputs.append(rests)
        small = [channel.submit(rest.average, self._name_of(number)) for number, rest in rests.items()]
        self._start(self._schedule.last_reduces)
        if self.norms is not None:
            reduces = list(self._reduces.values())
            for number, rest in rests.items():
                measure = partial(self._measure_with, rest, number, self.norms)
                small.append(channel.submit(measure, self._name_of(number), reduces))
            self.norms.share(channel, after=reduces)
        self._start(self._schedule.last_gathers)
        for number, rest in rests.items():
            add = partial(rest.add_average_to, self._only_average(number))
            self._started.append(local.submit(add, self._name_of(number), [*small, *self.works[number]], "buffers"))
            self.works[number].append(self._started[-1])

    def average_of(self, index: int) -> Tensor:
        """Where the tensor's average is, once its bucket has been waited for."""
        return self.layout.buckets[self.layout.bucket_of[index]].views[index]

    def is_exact(self, index: int) -> bool:
        return self.layout.exchanges[self.layout.bucket_of[index]].is_exact(index)

    def wait_for(self, numbers: Iterable[int]) -> None:
        wait_for_all({work for number in numbers for work in self.works[number]})

    def wait_for_all(self) -> None:
        wait_for_all(self._started)
        if self.norms is not None:
            self.norms.work.wait()
        self._gathers.clear()
        self._inputs.clear()

    def finishes_within(self, seconds: float) -> bool:
        return finish_within(self._started, seconds)

    def measure(self, began: DeviceEvent, ready: Mapping[int, DeviceEvent]) -> Timing | None:
        """None if the device has not got that far."""
        sliced = (works for works, exchange in zip(self.works, self.layout.exchanges, strict=True) if exchange.sliced)
        works = {work for works in sliced for work in works if work.is_timed}
        if not all(map(Work.is_done, works)) or not all(map(DeviceEvent.has_passed, ready.values())):
            return None
        intervals = [(work.started.seconds_since(began), work.ended.seconds_since(began)) for work in works]
        ready_seconds = [0.0] * len(self.layout.names)
        for index, event in ready.items():
            ready_seconds[index] = event.seconds_since(began)
        seconds_per_byte = max(busy_seconds(intervals), 1e-9) / max(self.layout.sliced_bytes, 1)
        tail_seconds = max((end for _, end in intervals), default=0.0) - max(ready_seconds)
        return Timing(self.plan.channels, seconds_per_byte, ready_seconds, tail_seconds)

    def _name_of(self, number: int) -> str:
        return self.layout.names[self.layout.buckets[number].members[0]]

    def _only_average(self, number: int) -> Tensor:
        return self.average_of(self.layout.buckets[number].members[0])

    def _measure_with(self, rest: Rest, number: int, norms: SharedNorms, _group: Any) -> None:
        index, table = self.layout.buckets[number].members[0], self._only_average(number)
        for share in self._own_first_parts[number]:
            if span := range(share.start, min(share.stop, table.numel())):
                norms.measure_parts({(index, span.start): rest.sum_with(table, span)})

    def _start(self, sends: Sequence[SliceSend]) -> None:
        if sends and not self._started:  # Until then, a backward that fails may be run again.
            for send in self.layout.urgent_reduces:
                self.layout.exchanges[send.bucket].expect(send.piece, send.channel)
        for _, run in groupby(sends, self._task_of):
            first, *others = together = list(run)
            phases, after = list(map(self._prepare, together)), []
            if first.phase is Phase.GATHER and not others:
                # Otherwise a channel whose connections happen to be faster would run ahead to slices that can wait.
                window = self._lone_gathers
                after = [self._reduces[first.piece.key], *([window[0]] if len(window) == window.maxlen else [])]
            collective = partial(_run_each, phases) if others else phases[0]
            exchange, name = self.layout.exchanges[first.bucket], self._name_of(first.bucket)
            self._started.append(work := exchange.submit(collective, first.channel, name, after))
            self._inputs.append(collective)
            for send in together:
                self.works[send.bucket].append(work)
                self._reduces.setdefault(send.piece.key, work)
            if after:
                self._lone_gathers.append(work)

    def _task_of(self, send: SliceSend) -> object:
        """Nothing waits for one early bucket alone, so those of an exchange that are sent together are one task."""
        is_early = send.bucket in self.early_buckets
        return self.layout.exchanges[send.bucket] if is_early else (send.piece.key, send.phase)

    def _prepare(self, send: SliceSend) -> Collective:
        number, piece, _, phase = send
        exchange, gathers, norms = self.layout.exchanges[number], self._gathers, self.norms
        if norms is None and phase is Phase.BOTH:
            return exchange.prepare_both_phases(piece)
        if phase is Phase.GATHER:
            return lambda group: gathers[piece.key](group)
        part, own_first_parts = exchange.prepare(piece), self._own_first_parts.get(number)

        def reduce(group: Any) -> None:
            reduced = exchange.reduce(part, group)
            if own_first_parts is not None:
                offset = piece.span.start
                own_first_parts.extend(range(offset + own.start, offset + own.stop) for own in reduced.own())
            elif norms is not None:
                norms.measure(piece, reduced.own())
            if phase is Phase.BOTH:
                reduced.gather(group)
            else:
                gathers[piece.key] = reduced.gather

        return reduce


def _run_each(collectives: Iterable[Collective], group: Any) -> None:
    for collective in collectives:
        collective(group)


class Reducer:
    """Every rank must make the same calls in the same order. A reduction must be over before the next one begins."""

    def __init__(self, selector: ExchangeSelector) -> None:
        self.selector = selector
        self.layout: Layout | None = None
        self.active: Set[int] = frozenset(range(len(selector.context.tensors)))
        self._comm = selector.context.comm
        self._steps_in_layout = self._steps_untimed = self._steps_to_skip = 0
        self._timing: Timing | None = None
        self._own_tail_seconds = 0.0
        self._unmeasured: deque[Callable[[], Timing | None]] = deque(maxlen=_UNMEASURED_STEPS)

    def restrict(self, active: Set[int]) -> None:
        """Average only these tensors from now on."""
        self.active, self.layout, self._timing, self._steps_in_layout = active, None, None, 0
        self._unmeasured.clear()

    def begin(
        self, priorities: Sequence[int], *, loss_scale: Tensor | None = None, norm_orders: Sequence[float] = ()
    ) -> Reduction:
        """A tensor with a higher priority is needed sooner, and is expected to be ready later.

        Those without a positive one are ready at the very end. Priorities count only when the buckets are laid out.
        The averages' norms are measured in each of `norm_orders`.
        """
        context, selection = self.selector.context, self.selector.select(self.active)
        if self.layout is None or (self.layout.selection, self.layout.compression) != (selection, context.compression):
            self.restrict(self.active)  # The old layout's memory can then serve the new one.
            self.layout = Layout(context, priorities, self.selector.exchanges, selection)
        context.compression.begin_step(loss_scale)
        norms = SharedNorms(norm_orders, len(context.tensors), context.comm.device) if norm_orders else None
        self._steps_in_layout += 1
        is_due = self._steps_untimed >= self._steps_to_skip
        is_timed = is_due or self._steps_in_layout <= _FIRST_TIMED_STEPS or self.layout.is_trying
        self._steps_untimed = 0 if is_timed else self._steps_untimed + 1
        self._comm.time_tasks(is_timed)
        # The plan knows the link, but only this rank's own measurement shows that another rank's GPU is always late.
        tail_seconds = max(self.layout.plan.tail_seconds, self._own_tail_seconds if self._comm.uses_nccl else 0.0)
        return Reduction(self.layout, norms, tail_seconds, is_timed=is_timed)

    def finish(self, reduction: Reduction, channel: Channel) -> None:
        """Call once everything has been loaded and sent. `channel` joins all ranks, on the tensors' device."""
        needs_stream = self._comm.uses_nccl and reduction.layout.tied
        reduction.finish(channel, self._beside_nccl if needs_stream else channel.executor)

    def plan_next_step(self, timing: Timing | None, *, reduces_first: bool) -> None:
        """See `Layout.plan_next_step`. `timing` is merged from all ranks' `latest_timing`, if each had one."""
        assert self.layout is not None
        self.layout.plan_next_step(timing, reduces_first=reduces_first)
        if timing is not None:
            # All ranks must time the same steps, or they would send at different points among the script's collectives.
            step_seconds = max(1.5 * max(timing.ready_seconds), self.layout.wire_seconds, 1e-6)
            self._timing, self._steps_to_skip = (
                None,
                min(int(_SECONDS_BETWEEN_TIMED / step_seconds), _MOST_STEPS_UNTIMED),
            )

    def begin_capture(self, reduction: Reduction | None) -> None:
        """The tensors are about to be computed. Pass the reduction only if nobody reads their local values."""
        outputs = {}
        if reduction is not None:
            indices = (index for _, piece in reduction.layout.whole_buckets for index in piece.bucket.members)
            outputs = {index: reduction.average_of(index) for index in indices}
        for exchange in self.selector.exchanges:
            exchange.begin_capture(outputs)

    def end_capture(self) -> None:
        for exchange in self.selector.exchanges:
            exchange.end_capture()

    def measure_later(self, reduction: Reduction, began: DeviceEvent, ready: Mapping[int, DeviceEvent]) -> None:
        if reduction.is_timed:
            self._unmeasured.append(partial(reduction.measure, began, ready))

    def latest_timing(self) -> Timing | None:
        """That of the latest reduction which has ended, until a plan has used it. Never waits."""
        while self._unmeasured and (measured := self._unmeasured[0]()):
            self._timing, self._own_tail_seconds = measured, measured.tail_seconds
            self._unmeasured.popleft()
        return self._timing

    @cached_property
    def _beside_nccl(self) -> SerialExecutor:
        """On NCCL's own stream, local work would queue behind all slices."""
        return self._comm.open_executor("buffers")

    def close(self) -> None:
        for exchange in self.selector.exchanges:
            exchange.close()
