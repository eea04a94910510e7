"""The exchange for codecs: each host receives everyone's version of one share, sums it in fp32, and sends it back.

An owner never encodes its own version, so each value has one residual on each host, for either the reduce phase or the
gather phase. The owner does use the decoded sum, like everyone else, which keeps the replicas equal.
"""

import math
from collections.abc import Set
from functools import partial

from torch import Tensor

from paceline.codecs import BLOCK
from paceline.comm.groups import CollectiveGroup, Group, MessageGroup
from paceline.exchange.all_reduce import HierarchicalExchange, ShareMessages
from paceline.exchange.base import Reduced
from paceline.exchange.buckets import BucketSlice
from paceline.exchange.compression import CodecStep, GradientSlice
from paceline.plan.buckets import divide


class CodedAllReduce(HierarchicalExchange):
    uses_codecs = True

    def is_usable(self) -> bool:
        return self.context.options.compression != "none"

    def select(self, remaining: Set[int]) -> Set[int]:
        compression = self.context.compression
        return frozenset() if compression.name == "none" else remaining - compression.sent_by("none")

    def own_message(self, piece: BucketSlice, leaders: Group) -> Tensor | None:
        return self._new_message(piece, math.ceil(len(piece.values) / BLOCK), leaders)

    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        assert part.coding is not None
        if isinstance(leaders, MessageGroup):
            return _reduce_by_messages(part, part.coding, leaders)
        assert isinstance(leaders, CollectiveGroup)
        return _reduce_by_collectives(part, part.coding, leaders)

    def _new_message(self, piece: BucketSlice, blocks: int, leaders: Group) -> Tensor:
        """For this rank's share of that many blocks."""
        coding = self.context.compression.prepare(piece).coding
        assert coding is not None
        return coding.new_message(len(divide(blocks, leaders.size)[leaders.rank]))


def _reduce_by_messages(whole: GradientSlice, coding: CodecStep, group: MessageGroup) -> Reduced:
    shares, message = divide(whole.blocks, group.size), coding.new_message(whole.blocks)
    records = [coding.records(message, share) for share in shares]
    own, merged = shares[group.rank], records[group.rank]
    messages = ShareMessages(whole, records, group)
    versions = messages.reduce(lambda owner: coding.encode(whole.part(shares[owner]), records[owner]))
    coding.merge(versions, whole.part(own), merged)

    def gather(_group: Group) -> None:
        messages.gather()
        coding.decode(message, whole)

    return Reduced(partial(_decode_share, whole, coding, own, merged), gather)


def _reduce_by_collectives(whole: GradientSlice, coding: CodecStep, group: CollectiveGroup) -> Reduced:
    """For GPUs, whose streams cannot hold a receive open. The numbers are those of `_reduce_by_messages`."""
    rank, size = group.rank, group.size
    shares = divide(whole.blocks, size)
    own, before, after = shares[rank], range(shares[rank].start), range(shares[rank].stop, whole.blocks)
    others_bytes = [0 if owner == rank else len(share) * coding.codec.block_bytes for owner, share in enumerate(shares)]
    own_bytes = [0 if peer == rank else len(own) * coding.codec.block_bytes for peer in range(size)]

    others, versions = coding.new_message(whole.blocks - len(own)), coding.new_message(size - 1, len(own))
    halves = list(zip((before, after), others.tensor_split([len(before) * coding.codec.block_bytes]), strict=True))
    for blocks, records in halves:
        coding.encode(whole.part(blocks), records)
    group.all_to_all(versions.view(-1), others, own_bytes, others_bytes)
    merged = coding.new_message(len(own))
    coding.merge(versions, whole.part(own), merged)

    def gather(later: CollectiveGroup) -> None:
        later.all_to_all(others, merged.repeat(size - 1), others_bytes, own_bytes)
        for blocks, records in (*halves, (own, merged)):
            coding.decode(records, whole.part(blocks))

    return Reduced(partial(_decode_share, whole, coding, own, merged), gather)


def _decode_share(whole: GradientSlice, coding: CodecStep, blocks: range, records: Tensor) -> list[range]:
    coding.decode(records, whole.part(blocks))
    return [range(blocks.start * BLOCK, blocks.stop * BLOCK)]
