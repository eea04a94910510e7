"""The default exchange on NCCL, which knows the hosts by itself. It keeps all that it can from step to step."""

from collections.abc import Sequence, Set

from torch import Tensor

from paceline.comm.channels import Collective
from paceline.comm.executor import Work
from paceline.comm.groups import NcclGroup
from paceline.exchange.base import Context, Exchange, Reduced
from paceline.exchange.buckets import BucketSlice


class EvenShares:
    """NCCL needs equal shares. The few values that are left over go whole, and count as the first rank's."""

    def __init__(self, values: Tensor, rank: int, ranks: int) -> None:
        count = values.numel()
        length, left_over = divmod(count, ranks)
        self._has_shares = length > 0
        self._even, self._own = values[: count - left_over], values[rank * length : (rank + 1) * length]
        self._left_over = values[-left_over:] if left_over else None
        self._spans = [range(rank * length, (rank + 1) * length), range(count if rank else count - left_over, count)]

    def reduce(self, group: NcclGroup) -> Reduced:
        if self._has_shares:
            group.reduce_scatter(self._own, self._even)
        if self._left_over is not None:
            group.all_reduce(self._left_over)
        return Reduced(self._spans.copy, self._gather)

    def reduce_and_gather(self, group: NcclGroup) -> None:
        if self._has_shares and self._left_over is None:
            group.reduce_scatter(self._own, self._even)
            group.all_gather_into(self._even, self._own)
        else:
            self.reduce(group).gather(group)

    def _gather(self, group: NcclGroup) -> None:
        if self._has_shares:
            group.all_gather_into(self._even, self._own)


class NcclAllReduce(Exchange[EvenShares]):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._channel = context.topology.exact_routes[0].channel

    def is_usable(self) -> bool:
        return self.context.comm.uses_nccl

    def select(self, remaining: Set[int]) -> Set[int]:
        return remaining

    def prepare(self, piece: BucketSlice) -> EvenShares:
        prepared: dict[str, EvenShares] = piece.bucket.prepared
        if piece.key not in prepared:
            prepared[piece.key] = EvenShares(piece.values, self.context.comm.rank, self.context.comm.world_size)
        return prepared[piece.key]

    def prepare_both_phases(self, piece: BucketSlice) -> Collective:
        return self.prepare(piece).reduce_and_gather

    def submit(self, collective: Collective, channel: int, name: str, after: Sequence[Work] = ()) -> Work:
        return self._channel.submit(collective, name, after)

    def reduce(self, part: EvenShares, group: NcclGroup) -> Reduced:
        return part.reduce(group)
