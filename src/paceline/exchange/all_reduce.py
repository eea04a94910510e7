"""The default exchange: each host sums one share of a slice exactly, and sends that sum to the others.

The ranks of a host add up their values first.
"""

import abc
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.comm.channels import Collective
from paceline.comm.executor import Work
from paceline.comm.groups import Group, MessageGroup, NcclGroup
from paceline.exchange.base import Exchange, Reduced
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.compression import GradientSlice
from paceline.exchange.nccl import EvenShares
from paceline.plan.buckets import divide


class _Groups(NamedTuple):
    host: Group | None
    """None if this rank sends on the link for itself alone."""
    leaders: Group | None
    """None unless this rank is its host's leader."""


class HierarchicalExchange(Exchange[GradientSlice]):
    """Sums a slice within each host, then across the hosts in a subclass's way, and hands it back within each host."""

    uses_codecs: ClassVar[bool] = False

    @abc.abstractmethod
    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        """Like `reduce`, among the hosts' leaders alone."""

    def own_message(self, piece: BucketSlice, leaders: Group) -> Tensor | None:
        """A tensor like those that this rank will get in the reduce phase, if their size is known beforehand."""
        return None

    def expect(self, piece: BucketSlice, channel: int) -> None:
        leaders = self.context.topology.routes[channel].channel.group
        if isinstance(leaders, MessageGroup) and (like := self.own_message(piece, leaders)) is not None:
            leaders.expect(like, _reduce_tag(piece.priority))

    def is_exact(self, index: int) -> bool:
        return index in self.context.compression.sent_by("none")

    def load(self, buckets: Sequence[Bucket], tensors: Mapping[int, Tensor | None]) -> None:
        super().load(buckets, tensors)
        for bucket in buckets:
            if not self.is_exact(bucket.members[0]):
                bucket.zero_gaps()  # A codec leaves noise there, which every further sum would multiply.

    def prepare(self, piece: BucketSlice) -> GradientSlice:
        part = self.context.compression.prepare(piece)
        if (within_host := self.context.topology.within_host) is None:
            return part
        return part._replace(host_sum=within_host.submit(lambda host: host.reduce(part.values)))

    def submit(self, collective: Collective, channel: int, name: str, after: Sequence[Work] = ()) -> Work:
        topology = self.context.topology
        among_leaders, host = (topology.routes if self.uses_codecs else topology.exact_routes)[channel]
        return among_leaders.submit(lambda leaders: collective(_Groups(host, leaders)), name, after)

    def reduce(self, part: GradientSlice, group: _Groups) -> Reduced:
        if part.host_sum is not None:
            part.host_sum.precede_current_stream()
        wide = part if part.coding is None else part._replace(values=part.values.float())
        if group.host is not None and part.host_sum is None:
            group.host.reduce(wide.values)
        if group.leaders is None:
            return Reduced(list, lambda later: later.host.broadcast(part.values))
        if group.host is None and part.coding is None:
            among_ranks = self.reduce_across_hosts(part, group.leaders)
            return Reduced(among_ranks.own, lambda later: among_ranks.gather(later.leaders))
        zero_unused_rows = _find_unused_rows(wide, group.leaders) if part.coding is not None else lambda: None
        across_hosts = self.reduce_across_hosts(wide, group.leaders)

        def finish() -> None:
            zero_unused_rows()
            if wide.values is not part.values:
                part.values.copy_(wide.values)

        def own() -> Sequence[range]:
            shares = across_hosts.own()
            finish()
            return shares

        def gather(later: _Groups) -> None:
            across_hosts.gather(later.leaders)
            finish()
            if later.host is not None:
                later.host.broadcast(part.values)

        return Reduced(own, gather)


class AllReduce(HierarchicalExchange):
    """It sums in one way whether or not the phases run apart, so that the plan has no effect on rounding."""

    def select(self, remaining: Set[int]) -> Set[int]:
        return remaining

    def own_message(self, piece: BucketSlice, leaders: Group) -> Tensor | None:
        return piece.values[: len(divide(len(piece.values), leaders.size)[leaders.rank])]

    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        if isinstance(leaders, MessageGroup):
            return _reduce_by_messages(part, leaders)
        if isinstance(leaders, NcclGroup):
            return EvenShares(part.values, leaders.rank, leaders.size).reduce(leaders)
        leaders.all_reduce(part.values)  # Gloo has neither messages nor a true reduce-scatter for a GPU.
        return Reduced.everywhere(len(part.values), leaders)


class ShareMessages:
    """Both phases as point-to-point messages.

    `shares` has a tensor for each owner. Each slice has its own tags, so the phases may run on any thread.
    """

    def __init__(self, part: GradientSlice, shares: Sequence[Tensor], group: MessageGroup) -> None:
        self._shares, self._own, self._group, self._peers = shares, shares[group.rank], group, group.peers
        self._reduce_tag, self._gather_tag = _reduce_tag(part.priority), _reduce_tag(part.priority) + 1
        self._unfinished: list[Any] = []

    def reduce(self, fill: Callable[[int], None] | None = None) -> Tensor:
        """Send each owner its share, after `fill` if given. Returns the others' versions of this rank's, by rank."""
        group, shares = self._group, self._shares
        owners = [peer for peer in self._peers if len(shares[peer])]
        versions = group.receive_from_all(self._own, self._reduce_tag)
        # Gloo sends nothing until it hears of the receive. A sum overwrites a version that has been sent by then.
        self._unfinished += [group.receive(shares[owner], owner, self._gather_tag) for owner in owners]
        for owner in owners:
            if fill is not None:
                fill(owner)
            self._unfinished.append(group.send(shares[owner], owner, self._reduce_tag))
        return versions.wait()

    def gather(self) -> None:
        sums = [self._group.send(self._own, peer, self._gather_tag) for peer in self._peers if len(self._own)]
        for work in (*self._unfinished, *sums):
            work.wait()


def _reduce_tag(priority: int) -> int:
    return -2 * priority


def _reduce_by_messages(part: GradientSlice, group: MessageGroup) -> Reduced:
    spans = divide(len(part.values), group.size)
    shares = part.values.split(list(map(len, spans)))
    messages = ShareMessages(part, shares, group)
    for version in messages.reduce():
        shares[group.rank].add_(version)
    return Reduced(lambda: [spans[group.rank]], lambda _: messages.gather())


def _find_unused_rows(part: GradientSlice, leaders: Group) -> Callable[[], None]:
    """Start finding the rows of embeddings that are zero on every host. Returns what makes their sums zero again.

    A codec that rotates its blocks spreads one row's rounding error over its neighbours, and Adam would turn that noise
    into full steps.
    """
    if not part.embedding_rows:
        return lambda: None
    tables = [rows.view(part.values) for rows in part.embedding_rows]
    lengths, bits = [len(table) for table in tables], torch.arange(8, dtype=torch.uint8, device=part.values.device)
    own = functional.pad(flag_used_rows(tables), (0, -sum(lengths) % 8))
    gathered_flags = leaders.start_all_gather((own.view(-1, 8) << bits).sum(1, dtype=torch.uint8))

    def zero_unused_rows() -> None:
        used = (gathered_flags.wait()[..., None] >> bits & 1).amax(0).flatten()[: sum(lengths)]
        if used.is_cuda or not used.all():  # A GPU's host must not wait to find out.
            for table, flags in zip(tables, used.split(lengths), strict=True):
                table.masked_fill_(flags[:, None] == 0, 0)

    return zero_unused_rows


def flag_used_rows(tables: Sequence[Tensor]) -> Tensor:
    """A byte for each row, which is 1 unless the row is all zeros."""
    return torch.cat([(table.amax(1) != 0) | (table.amin(1) != 0) for table in tables]).view(torch.uint8)
