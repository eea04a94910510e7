"""Averages any list of tensors across ranks, the most urgent first. It knows nothing of autograd.

reduction = reducer.begin(priorities)
for number, bucket in enumerate(reduction.layout.buckets):  # as the tensors become ready, in any order
    reduction.load(number, {index: tensors[index] for index in bucket.members})
    reduction.send()
reduction.wait_for_all()  # and then reduction.average_of(index)
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.codecs import BLOCK
from paceline.comm.communicator import Channel, Collective
from paceline.comm.executor import DeviceEvent, Work, finish_within
from paceline.exchange.base import Context, Exchange
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.norms import SharedNorms
from paceline.exchange.selector import ExchangeSelector
from paceline.exchange.tied import Rest, TiedEmbeddings
from paceline.plan import buckets
from paceline.plan.order import Measurement, Phase, Tuner, busy_seconds
from paceline.runtime.collectives import checksum

_UNMEASURED_STEPS = 4  # how far a host may run ahead of its GPU and still learn from it


class Timing(NamedTuple):
    """How the link behaved in one reduction, and when each tensor was ready, from the reduction's start."""

    channels: int
    seconds_per_byte: float
    ready_seconds: list[float]


class Layout:
    """The tensors as buckets and slices, each bucket's exchange, and the plan for sending the slices."""

    def __init__(
        self, context: Context, priorities: Sequence[int], exchanges: Sequence[Exchange[Any]], selection: list[Set[int]]
    ) -> None:
        self.priorities, self.selection, self.compression = priorities, selection, context.compression
        self.names = context.names
        exchange_of = {index: each for each, taken in zip(exchanges, selection, strict=True) for index in taken}
        specs = self._pack(context, exchange_of)
        self.buckets = [Bucket(spec, context.tensors) for spec in specs]
        self.bucket_of = {index: number for number, bucket in enumerate(self.buckets) for index in bucket.members}
        self.exchanges = [exchange_of[bucket.members[0]] for bucket in self.buckets]

        # Each with its bucket's number. Whole buckets are in the order in which they become ready.
        cuts = [cut for cut in buckets.cut(specs, context.topology.slice_bytes) if self.exchanges[cut.bucket].sliced]
        self.slices = [(cut.bucket, self._slice(cut, position)) for position, cut in enumerate(cuts)]
        self.whole_buckets = [
            (number, BucketSlice(bucket, slice(None), str(bucket.members[0]), -number))
            for number, bucket in reversed(list(enumerate(self.buckets)))
            if not self.exchanges[number].sliced
        ]
        self.slice_counts = [0] * len(self.buckets)
        for number, _ in (*self.slices, *self.whole_buckets):
            self.slice_counts[number] += 1
        self.compression.assign([piece for _, piece in self.slices])
        for exchange in exchanges:
            exchange.assign(
                [piece for n, piece in (*self.slices, *self.whole_buckets) if self.exchanges[n] is exchange]
            )

        sent_bytes = [round(cut.size_bytes * self.exchanges[cut.bucket].sent_share) for cut in cuts]
        self.sliced_bytes, self._gather_share = sum(sent_bytes), context.topology.gather_share
        self._tuner = Tuner(sent_bytes, context.topology.channel_choices)
        self.plan = self._tuner.next_plan()
        self.wire_seconds = 0.0  # of the last step that was timed

    def plan_next_step(self, timing: Timing | None, *, reduces_first: bool) -> None:
        """Every rank must call this once a step, with the same arguments. `reduces_first` makes norms known sooner."""
        if timing is not None:
            self.wire_seconds = timing.seconds_per_byte * self.sliced_bytes
            ready_seconds = [max(timing.ready_seconds[index] for index in bucket.members) for bucket in self.buckets]
            by_slice = [ready_seconds[number] for number, _ in self.slices]
            self._tuner.observe(Measurement(timing.channels, timing.seconds_per_byte, by_slice))
        self.plan = self._tuner.next_plan(self._gather_share if reduces_first else 0.0)

    def _pack(self, context: Context, exchange_of: Mapping[int, Exchange[Any]]) -> list[buckets.BucketSpec]:
        specs = []
        for index in sorted(exchange_of, key=lambda index: (-self.priorities[index], index)):
            tensor, exchange = context.tensors[index], exchange_of[index]
            # A tensor that is ready only at the very end would hold up the others in its bucket.
            kind = (exchange, tensor.dtype, self.priorities[index] > 0) if exchange.shares_buckets else index
            # A codec's block has one scale, which would not suit two tensors.
            alignment_bytes = buckets.ALIGNMENT_BYTES if self.compression.codec is None else BLOCK * tensor.itemsize
            specs.append(buckets.GradientSpec(index, tensor.nbytes, kind, alignment_bytes))
        return buckets.pack(specs, context.topology.slice_bytes)

    def _slice(self, cut: buckets.SliceSpec, position: int) -> BucketSlice:
        bucket = self.buckets[cut.bucket]
        key = f"{checksum((bucket.members, cut.start_bytes)):x}.{position}"
        return BucketSlice(bucket, bucket.span(cut.start_bytes, cut.size_bytes), key, -position)


class Reduction:
    """One averaging of all the tensors. Buckets are known by their number in `layout.buckets`."""

    def __init__(self, layout: Layout, norms: SharedNorms | None, *, is_first: bool) -> None:
        self.layout, self.plan, self.norms = layout, layout.plan, norms
        self.is_first = is_first
        """Whether the layout is new."""
        self.loaded: set[int] = set()
        self.sendable: set[int] = set()
        """The loaded buckets, and those whose first part is."""
        self._tied = {number: each for number, each in enumerate(layout.exchanges) if isinstance(each, TiedEmbeddings)}
        self.works: list[list[Work]] = [[] for _ in layout.buckets]
        # Every rank must start each queue's collectives in this order.
        self._queues = (
            deque((number, piece, 0, Phase.BOTH) for number, piece in layout.whole_buckets),
            deque((*layout.slices[send.slice], send.channel, send.phase) for send in self.plan.sends),
        )
        self._own_first_parts: dict[int, list[range]] = {number: [] for number in self._tied}  # measured with the rest
        self._lone_gathers: deque[Work] = deque(maxlen=self.plan.channels + 1)
        self._ungathered = layout.slice_counts.copy()
        # By the slice's key.
        self._reduces: dict[str, Work] = {}
        self._gathers: dict[str, Collective] = {}  # kept to the end, since a GPU uses their tensors on two streams

    def load(self, number: int, tensors: Mapping[int, Tensor | None]) -> None:
        """Take in this rank's version of each of a bucket's tensors. None counts as zeros."""
        self.loaded.add(number)
        self.sendable.add(number)
        with torch.no_grad():
            self.layout.exchanges[number].load(self.layout.buckets[number], tensors)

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
            while queue and queue[0][0] in self.sendable:
                number, piece, channel, phase = queue.popleft()
                self.works[number].append(self._start(number, piece, channel, phase))
                self._ungathered[number] -= Phase.GATHER in phase
                if not self._ungathered[number] and number not in self._tied:
                    sent.append(number)
        return sent

    def finish(self, channel: Channel) -> None:
        """Call once everything has been sent, with a channel of all ranks on the tensors' device."""
        rests = {number: exchange.rest_of(self.layout.buckets[number]) for number, exchange in self._tied.items()}
        reduces = list(self._reduces.values())
        for number, rest in rests.items():
            channel.submit(rest.average, self._name_of(number))
            if self.norms is not None:
                channel.submit(partial(self._measure_with, rest, number, self.norms), self._name_of(number), reduces)
        if self.norms is not None:
            self.norms.share(channel, after=reduces)
        for number, rest in rests.items():
            add = self._gathers[f"rest {number}"] = partial(rest.add_average_to, self._only_average(number))
            self.works[number].append(channel.submit(add, self._name_of(number), self.works[number].copy()))

    def average_of(self, index: int) -> Tensor:
        """Where the tensor's average is, once its bucket has been waited for."""
        return self.layout.buckets[self.layout.bucket_of[index]].views[index].values

    def is_exact(self, index: int) -> bool:
        return self.layout.exchanges[self.layout.bucket_of[index]].is_exact

    def wait_for(self, number: int) -> None:
        for work in self.works[number]:
            work.wait()

    def wait_for_all(self) -> None:
        for number in range(len(self.works)):
            self.wait_for(number)
        if self.norms is not None:
            self.norms.work.wait()
        self._gathers.clear()

    def finishes_within(self, seconds: float) -> bool:
        return finish_within((work for works in self.works for work in works), seconds)

    def measure(self, began: DeviceEvent, ready: Mapping[int, DeviceEvent]) -> Timing | None:
        """None if the device has not got that far."""
        sliced = (works for works, exchange in zip(self.works, self.layout.exchanges, strict=True) if exchange.sliced)
        works = [work for works in sliced for work in works]
        if not all(map(Work.is_done, works)) or not all(map(DeviceEvent.has_passed, ready.values())):
            return None
        wire_seconds = busy_seconds((w.started.seconds_since(began), w.ended.seconds_since(began)) for w in works)
        ready_seconds = [0.0] * len(self.layout.names)
        for index, event in ready.items():
            ready_seconds[index] = event.seconds_since(began)
        return Timing(self.plan.channels, max(wire_seconds, 1e-9) / max(self.layout.sliced_bytes, 1), ready_seconds)

    def _name_of(self, number: int) -> str:
        return self.layout.names[self.layout.buckets[number].members[0]]

    def _only_average(self, number: int) -> Tensor:
        return self.average_of(self.layout.buckets[number].members[0])

    def _measure_with(self, rest: Rest, number: int, norms: SharedNorms, _group: Any) -> None:
        table = self._only_average(number)
        for share in self._own_first_parts[number]:
            if span := range(share.start, min(share.stop, table.numel())):
                norms.measure_part(self.layout.buckets[number].members[0], span.start, rest.sum_with(table, span))

    def _start(self, number: int, piece: BucketSlice, channel: int, phase: Phase) -> Work:
        exchange, name, gathers, norms = self.layout.exchanges[number], self._name_of(number), self._gathers, self.norms
        if phase is Phase.GATHER:
            # Otherwise a channel whose connections happen to be faster would run ahead to slices that can wait.
            window = self._lone_gathers
            after = [self._reduces[piece.key], *([window[0]] if len(window) == window.maxlen else [])]
            window.append(exchange.submit(lambda group: gathers[piece.key](group), channel, name, after))
            return window[-1]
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

        self._reduces[piece.key] = exchange.submit(reduce, channel, name)
        return self._reduces[piece.key]


class Reducer:
    """Every rank must make the same calls in the same order. A reduction must be over before the next one begins."""

    def __init__(self, selector: ExchangeSelector) -> None:
        self.selector = selector
        self.layout: Layout | None = None
        self.active: Set[int] = frozenset(range(len(selector.context.tensors)))
        self._unmeasured: deque[Callable[[], Timing | None]] = deque(maxlen=_UNMEASURED_STEPS)

    def restrict(self, active: Set[int]) -> None:
        """Average only these tensors from now on."""
        self.active, self.layout = active, None
        self._unmeasured.clear()

    def begin(
        self, priorities: Sequence[int], *, loss_scale: Tensor | None = None, norm_orders: Sequence[float] = ()
    ) -> Reduction:
        """A tensor with a higher priority is needed sooner, and is expected to be ready later.

        Those without a positive one are ready at the very end. Priorities count only when the buckets are laid out.
        The averages' norms are measured in each of `norm_orders`.
        """
        context, selection = self.selector.context, self.selector.select(self.active)
        is_first = False
        if self.layout is None or (self.layout.selection, self.layout.compression) != (selection, context.compression):
            self.restrict(self.active)  # The old layout's memory can then serve the new one.
            self.layout, is_first = Layout(context, priorities, self.selector.exchanges, selection), True
        context.compression.begin_step(loss_scale)
        norms = SharedNorms(norm_orders, len(context.tensors), context.comm.device) if norm_orders else None
        return Reduction(self.layout, norms, is_first=is_first)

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
        self._unmeasured.append(partial(reduction.measure, began, ready))

    def take_timing(self) -> Timing | None:
        """That of the latest reduction which has ended since the last call. Never waits."""
        timing = None
        while self._unmeasured and (measured := self._unmeasured[0]()):
            timing = measured
            self._unmeasured.popleft()
        return timing

    def close(self) -> None:
        for exchange in self.selector.exchanges:
            exchange.close()
