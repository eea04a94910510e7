"""The default exchange: each host sums one share of a slice exactly, and sends that sum to the others.

The ranks of a host add up their values first.
"""

import abc
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import _torch
from paceline.comm.communicator import Collective
from paceline.comm.executor import Work
from paceline.exchange.base import Exchange, Reduced
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.compression import GradientSlice
from paceline.plan.buckets import divide


class _Groups(NamedTuple):
    host: Any
    """None if this rank is alone on its host."""
    leaders: Any
    """None unless this rank is its host's leader."""


class HierarchicalExchange(Exchange[GradientSlice]):
    """Sums a slice within each host, then across the hosts in a subclass's way, and hands it back within each host."""

    @abc.abstractmethod
    def reduce_across_hosts(self, part: GradientSlice, leaders: Any) -> Reduced:
        """Like `reduce`, among the hosts' leaders alone."""

    @property
    def is_exact(self) -> bool:
        return self.context.compression.codec is None

    def load(self, bucket: Bucket, tensors: Mapping[int, Tensor | None]) -> None:
        super().load(bucket, tensors)
        if not self.is_exact:
            bucket.zero_gaps()  # A codec leaves noise there, which every further sum would multiply.

    def prepare(self, piece: BucketSlice) -> GradientSlice:
        return self.context.compression.prepare(piece)

    def submit(self, collective: Collective, channel: int, name: str, after: Sequence[Work] = ()) -> Work:
        among_leaders, host = self.context.topology.channels[channel]
        host = host if host is not None and host.size() > 1 else None
        return among_leaders.submit(lambda leaders: collective(_Groups(host, leaders)), name, after)

    def reduce(self, part: GradientSlice, group: _Groups) -> Reduced:
        wide = part if part.coding is None else part._replace(values=part.values.float())
        if group.host is not None:
            group.host.reduce(wide.values, 0).wait()
        if group.leaders is None:
            return Reduced(list, lambda later: later.host.broadcast(part.values, 0).wait())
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
                later.host.broadcast(part.values, 0).wait()

        return Reduced(own, gather)


class AllReduce(HierarchicalExchange):
    """It sums in one way whether or not the phases run apart, so that the plan has no effect on rounding."""

    def select(self, remaining: Set[int]) -> Set[int]:
        return remaining

    def reduce_across_hosts(self, part: GradientSlice, leaders: Any) -> Reduced:
        if self.context.topology.on_gloo_cpus:
            return _reduce_by_messages(part, leaders)
        if self.context.comm.uses_nccl:
            return _reduce_by_collectives(part.values, leaders)
        leaders.allreduce([part.values]).wait()  # Gloo has neither messages nor a true reduce-scatter for a GPU.
        return Reduced.everywhere(len(part.values), leaders)


class ShareMessages:
    """Both phases as point-to-point messages, which on Gloo come closest to the link's limit.

    `shares` has a tensor for each owner. Each slice has its own tags, so the phases may run on any thread.
    """

    def __init__(self, part: GradientSlice, shares: Sequence[Tensor], group: Any) -> None:
        rank, size = group.rank(), group.size()
        self._shares, self._own, self._group = shares, shares[rank], group
        self._reduce_tag, self._gather_tag = -2 * part.priority, -2 * part.priority + 1
        # Each rank starts with another peer, so that no link gets everything at once.
        self._peers = [(rank + distance) % size for distance in range(1, size)]
        self._unfinished: list[Any] = []

    def reduce(self, fill: Callable[[int], None] | None = None) -> Tensor:
        """Send each owner its share, after `fill` if given. Returns the others' versions of this rank's, by rank."""
        group, shares = self._group, self._shares
        owners = [peer for peer in self._peers if len(shares[peer])]
        versions: Tensor = self._own.new_empty(len(self._peers), len(self._own))
        senders = zip(sorted(self._peers), versions, strict=True) if len(self._own) else ()
        # Gloo sends nothing until it hears of the receive. A sum overwrites a version that has been sent by then.
        arriving = [group.recv([version], peer, self._reduce_tag) for peer, version in senders]
        self._unfinished += [group.recv([shares[owner]], owner, self._gather_tag) for owner in owners]
        for owner in owners:
            if fill is not None:
                fill(owner)
            self._unfinished.append(group.send([shares[owner]], owner, self._reduce_tag))
        for work in arriving:
            work.wait()
        return versions

    def gather(self) -> None:
        sums = [self._group.send([self._own], peer, self._gather_tag) for peer in self._peers if len(self._own)]
        for work in (*self._unfinished, *sums):
            work.wait()


def _reduce_by_messages(part: GradientSlice, group: Any) -> Reduced:
    spans = divide(len(part.values), group.size())
    shares = part.values.split(list(map(len, spans)))
    messages = ShareMessages(part, shares, group)
    for version in messages.reduce():
        shares[group.rank()].add_(version)
    return Reduced(lambda: [spans[group.rank()]], lambda _: messages.gather())


def _reduce_by_collectives(values: Tensor, group: Any) -> Reduced:
    """NCCL needs equal shares. The few values that are left over go whole, and count as the first rank's."""
    rank, length = group.rank(), len(values) // group.size()
    even, rest = values.tensor_split([length * group.size()])
    own = even[rank * length : (rank + 1) * length]
    if length:
        _torch.reduce_scatter(group, own, even).wait()
    if len(rest):
        group.allreduce([rest]).wait()
    spans = [range(rank * length, (rank + 1) * length), range(len(even), len(even) if rank else len(values))]
    return Reduced(lambda: spans, lambda later: _torch.all_gather(later, even, own).wait() if length else None)


def _find_unused_rows(part: GradientSlice, leaders: Any) -> Callable[[], None]:
    """Start finding the rows of embeddings that are zero on every host. Returns what makes their sums zero again.

    A codec that rotates its blocks spreads one row's rounding error over its neighbours, and Adam would turn that noise
    into full steps.
    """
    if not part.embedding_rows:
        return lambda: None
    tables = [rows.view(part.values) for rows in part.embedding_rows]
    used = flag_used_rows(tables)
    merging = leaders.allreduce([used], dist.ReduceOp.MAX)

    def zero_unused_rows() -> None:
        merging.wait()
        if used.is_cuda or not used.all():  # A GPU's host must not wait to find out.
            for table, flags in zip(tables, used.split([len(table) for table in tables]), strict=True):
                table.masked_fill_(flags[:, None] == 0, 0)

    return zero_unused_rows


def flag_used_rows(tables: Sequence[Tensor]) -> Tensor:
    """A byte for each row, which is 1 unless the row is all zeros."""
    return torch.cat([(table.amax(1) != 0) | (table.amin(1) != 0) for table in tables]).view(torch.uint8)
