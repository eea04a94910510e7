"""Each average's norm, known to all ranks once every slice has been reduced, long before all have been gathered."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline.codecs.temporaries import CACHED_VALUES
from paceline.comm.channels import Channel
from paceline.comm.executor import Work
from paceline.comm.groups import Group
from paceline.exchange.buckets import BucketSlice

ORDERS = (2.0, math.inf)
"""The kinds of norm that can be measured."""

_SHORT_VALUES = 2**13
_VECTOR_LANES = 64  # a multiple of any processor's


class SharedNorms:
    """The owners measure their shares, and one small collective gives every rank the norms of those norms."""

    work: Work

    def __init__(self, orders: Sequence[float], tensor_count: int, device: torch.device) -> None:
        self.orders = orders
        self._tensor_count, self._device = tensor_count, device
        self._parts: dict[tuple[int, int], list[Tensor]] = {}  # each order's norm, by tensor and position in it
        self._norms: dict[float, Tensor] = {}

    def measure(self, piece: BucketSlice, shares: Sequence[range]) -> None:
        """`shares` are places in the slice. Any thread may call this."""
        bucket, offset = piece.bucket, piece.span.start or 0
        for index, extent in bucket.extents.items():
            for share in shares:
                start, stop = max(extent.start, offset + share.start), min(extent.stop, offset + share.stop)
                if start < stop:
                    self.measure_part(index, start - extent.start, bucket.real[start:stop])

    def measure_part(self, index: int, position: int, values: Tensor) -> None:
        """`values` begin at that position in the tensor."""
        self._parts[index, position] = [_norm_of_part(values, position, order) for order in self.orders]

    def share(self, channel: Channel, after: Sequence[Work]) -> None:
        """`after` are the tasks that call `measure`, and `channel` joins all ranks."""
        self.work = channel.submit(self._combine, "norms", after)

    def wait(self, order: float) -> Tensor:
        """A float64 norm for each tensor, the same on every rank to the last bit."""
        self.work.wait()
        return self._norms[order]

    def _combine(self, group: Group) -> None:
        by_tensor: defaultdict[int, list[list[Tensor]]] = defaultdict(list)
        for index, position in sorted(self._parts):
            by_tensor[index].append(self._parts[index, position])
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        own = []
        for row, order in enumerate(self.orders):
            for index in range(self._tensor_count):
                parts = [norms[row] for norms in by_tensor[index]] or [zero]
                own.append(parts[0] if len(parts) == 1 else vector_norm(torch.stack(parts), order))
        everyone = group.all_gather(torch.stack(own).view(len(self.orders), -1))
        self._norms = {order: vector_norm(everyone[:, row], order, dim=0) for row, order in enumerate(self.orders)}


def _norm_of_part(values: Tensor, position: int, order: float) -> Tensor:
    """What the values at `position` in a tensor contribute to the norm that torch would give for the whole.

    On a CPU, torch keeps running float32 sums of the squares, and loses more of each square as the sums grow: 0.03% of
    the norm for ten million values. DDP clips by that norm, so the sums start here about where they would have stood.
    """
    if order == 2 and values.is_cpu and values.dtype == torch.float32 and len(values) >= _SHORT_VALUES:
        estimate, added = float(vector_norm(values)) ** 2 * position / len(values), 0.0
        for chunk in values.split(CACHED_VALUES):
            earlier = values.new_tensor(math.sqrt((estimate + max(added, 0)) / _VECTOR_LANES))
            total = float(vector_norm(torch.cat([earlier.expand(_VECTOR_LANES), chunk])))
            added += total**2 - _VECTOR_LANES * float(earlier) ** 2
        if 0 < added < math.inf:
            return values.new_tensor(math.sqrt(added), dtype=torch.float64)
    exact: Tensor = vector_norm(values, order, dtype=torch.float64)
    return exact
