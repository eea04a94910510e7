"""The tensors as buckets and slices, and the order in which those are sent."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from paceline.codecs import BLOCK
from paceline.exchange.base import Context, Exchange
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.tied import TiedEmbeddings
from paceline.plan import buckets
from paceline.plan.order import Measurement, Phase, Plan, Tuner
from paceline.plan.treatment import VECTOR_CODECS
from paceline.runtime.collectives import checksum

_OVERSIZED_SLICES = 4  # A slice that is as large as this many holds a matrix that could not be cut.
_URGENT_SLICES = 4  # Nothing hides the latency of those that forward needs first.


class SliceSend(NamedTuple):
    bucket: int
    piece: BucketSlice
    channel: int = 0
    phase: Phase = Phase.BOTH


class Schedule(NamedTuple):
    """Every rank must start the collectives of each list in its order."""

    queues: Sequence[Sequence[SliceSend]]
    """These go as soon as they are loaded."""
    last_reduces: Sequence[SliceSend] = ()
    """On NCCL all collectives share one stream. So these are held back until the buffers have gone ahead of them."""
    last_gathers: Sequence[SliceSend] = ()
    """And these until the norms have."""
    early_buckets: Set[int] = frozenset()
    """Those that are sure to be averaged before the bucket that is ready last."""


class Timing(NamedTuple):
    """How the link behaved in one reduction, and when each tensor was ready, from the reduction's start."""

    channels: int
    seconds_per_byte: float
    ready_seconds: list[float]
    tail_seconds: float = 0.0
    """How long this rank's link went on after its last tensor was ready."""


class Layout:
    """Buckets are known by their number, which counts from the most urgent."""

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
        cuts = [cut for cut in buckets.cut(specs) if self.exchanges[cut.bucket].sliced]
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

        ratios = [self.compression.ratio_of(bucket.members) for bucket in self.buckets]
        sent_bytes = [
            round(cut.size_bytes * self.exchanges[cut.bucket].sent_share / ratios[cut.bucket]) for cut in cuts
        ]
        self.sliced_bytes, self._gather_share = sum(sent_bytes), context.topology.gather_share
        self._tuner = Tuner(sent_bytes, context.topology.channel_choices)
        self.tied = {number: each for number, each in enumerate(self.exchanges) if isinstance(each, TiedEmbeddings)}
        # These always go on one channel, since each thread's heap keeps the most working memory that it has needed.
        self._fixed_channels = {
            position: max(context.topology.channel_choices) - 1
            for position, cut in enumerate(cuts)
            if cut.size_bytes > _OVERSIZED_SLICES * specs[cut.bucket].first.slice_bytes
        }
        self._has_latency = context.comm.has_latency
        self._on_one_stream = context.comm.uses_nccl
        self._reduces_first = False
        self._adopt(self._tuner.next_plan())
        self.wire_seconds = 0.0  # of the last step that was timed

    @property
    def is_trying(self) -> bool:
        return self._tuner.is_trying

    def plan_next_step(self, timing: Timing | None, *, reduces_first: bool) -> None:
        """Every rank must call this once a step, with the same arguments. `reduces_first` makes norms known sooner."""
        if timing is not None:
            self.wire_seconds = timing.seconds_per_byte * self.sliced_bytes
            ready_seconds = [max(timing.ready_seconds[index] for index in bucket.members) for bucket in self.buckets]
            by_slice = [ready_seconds[number] for number, _ in self.slices]
            self._tuner.observe(Measurement(timing.channels, timing.seconds_per_byte, by_slice))
        if timing is not None or self.is_trying or reduces_first != self._reduces_first:
            self._reduces_first = reduces_first
            self._adopt(self._tuner.next_plan(self._gather_share if reduces_first else 0.0))

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        sends = [
            SliceSend(*self.slices[position], self._fixed_channels.get(position, channel), phase)
            for position, channel, phase in plan.sends
        ]
        whole = [SliceSend(*numbered) for numbered in self.whole_buckets]
        urgent = (send for send in sends if Phase.REDUCE in send.phase and -send.piece.priority < _URGENT_SLICES)
        self.urgent_reduces = list(urgent) if self._has_latency else []
        self.trigger_buckets: Set[int] = set(range(len(self.buckets)))
        """Each look at the gradients costs time, so in a step that is not timed the engine looks only when one of these
        is ready."""
        if plan.triggers is not None:
            self.trigger_buckets = {self.slices[n][0] for n in plan.triggers} | {send.bucket for send in whole}
        self.schedule = self._merge(sends, whole) if self._on_one_stream else Schedule([whole, sends])

    def _merge(self, sends: list[SliceSend], whole: list[SliceSend]) -> Schedule:
        """Each whole bucket goes ahead of the first slice that is ready later than it is."""
        for send in whole:
            later = (at for at, (number, *_) in enumerate(sends) if number < send.bucket and number not in self.tied)
            sends.insert(next(later, len(sends)), send)
        ready_last = next((number for number in range(len(self.buckets)) if number not in self.tied), None)
        held = next((at for at, send in enumerate(sends) if send.bucket == ready_last), len(sends))
        reduced = max([held, *(at + 1 for at, send in enumerate(sends) if Phase.REDUCE in send.phase)])
        early = {send.bucket for send in sends[:held]} - {send.bucket for send in sends[held:]} - self.tied.keys()
        return Schedule([sends[:held]], sends[held:reduced], sends[reduced:], early)

    def _pack(self, context: Context, exchange_of: Mapping[int, Exchange[Any]]) -> list[buckets.BucketSpec]:
        compression, specs = self.compression, []
        ratio = compression.ratio_of(compression.sent_by(compression.name))
        main_bytes = context.topology.choose_slice_bytes(compression=compression.name, ratio=ratio)
        # Vectors of many layers share a bucket, which is ready only when the first of those layers is.
        slice_bytes = dict.fromkeys(VECTOR_CODECS, main_bytes // 8) | {compression.name: main_bytes}
        for index in sorted(exchange_of, key=lambda index: (-self.priorities[index], index)):
            tensor, exchange, method = context.tensors[index], exchange_of[index], compression.treatments[index].method
            # A tensor that is ready only at the very end would hold up the others in its bucket.
            kind = (exchange, method, tensor.dtype, self.priorities[index] > 0) if exchange.shares_buckets else index
            # A codec's block has one scale, which would not suit two tensors.
            alignment_bytes = buckets.ALIGNMENT_BYTES if method == "none" else BLOCK * tensor.itemsize
            sizes = slice_bytes.get(method, context.topology.slice_bytes), alignment_bytes
            specs.append(buckets.GradientSpec(index, tensor.nbytes, kind, *sizes, exchange.cuts_buckets))
        return buckets.pack(specs)

    def _slice(self, cut: buckets.SliceSpec, position: int) -> BucketSlice:
        bucket = self.buckets[cut.bucket]
        key = f"{checksum((bucket.members, cut.start_bytes)):x}.{position}"
        return BucketSlice(bucket, bucket.span(cut.start_bytes, cut.size_bytes), key, -position)
