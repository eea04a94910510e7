"""Each average's norm, known to all ranks once every slice has been reduced, long before all have been gathered."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline import _torch
from paceline.codecs.temporaries import CACHED_VALUES
from paceline.comm import streams
from paceline.comm.channels import Channel
from paceline.comm.executor import Work
from paceline.comm.groups import Group
from paceline.exchange.buckets import BucketSlice, Place

ORDERS = (2.0, math.inf)
"""The kinds of norm that can be measured."""

_SHORT_VALUES = 2**13
_VECTOR_LANES = 64  # a multiple of any processor's

_joining = threading.Lock()


class SharedNorms:
    """The owners measure their shares, and one small collective gives every rank the norms of those norms."""

    work: Work

    def __init__(self, orders: Sequence[float], tensor_count: int, device: torch.device) -> None:
        self.orders = orders
        self._tensor_count, self._device = tensor_count, device
        self._parts: dict[Place, Sequence[Tensor]] = {}  # each order's norm
        self._norms: dict[float, Tensor] = {}

    def measure(self, piece: BucketSlice, shares: Sequence[range]) -> None:
        """`shares` are places in the slice. Any thread may call this."""
        offset = piece.span.start or 0
        for share in shares:
            if parts := piece.bucket.members_at(offset + share.start, offset + share.stop):
                self.measure_parts(parts)

    def measure_parts(self, parts: Mapping[Place, Tensor]) -> None:
        """They are of one type."""
        by_order = [_norms_of_parts(parts, order) for order in self.orders]
        self._parts.update(zip(parts, zip(*by_order, strict=True), strict=True))

    def share(self, channel: Channel, after: Sequence[Work]) -> None:
        """`after` are the tasks that call `measure`, and `channel` joins all ranks."""
        self.work = channel.submit(self._combine, "norms", after)

    def wait(self, order: float) -> Tensor:
        """A float64 norm for each tensor, the same on every rank to the last bit."""
        self.work.wait()
        return self._norms[order]

    def _combine(self, group: Group) -> None:
        own = [torch.zeros((), dtype=torch.float64, device=self._device)] * (len(self.orders) * self._tensor_count)
        for index, places in groupby(sorted(self._parts), itemgetter(0)):
            by_order = zip(*map(self._parts.__getitem__, places), strict=True)
            for row, (order, parts) in enumerate(zip(self.orders, by_order, strict=True)):
                whole = parts[0] if len(parts) == 1 else vector_norm(torch.stack(parts), order)
                own[row * self._tensor_count + index] = whole
        everyone = group.all_gather(torch.stack(own).view(len(self.orders), -1))
        self._norms = {order: vector_norm(everyone[:, row], order, dim=0) for row, order in enumerate(self.orders)}


def _norms_of_parts(parts: Mapping[Place, Tensor], order: float) -> Sequence[Tensor]:
    first = next(iter(parts.values()))
    if order == 2 and not streams.is_on_gpu(first) and first.dtype == torch.float32:
        return [_norm_as_on_a_cpu(values, position) for (_, position), values in parts.items()]
    return _torch.foreach_norm(list(parts.values()), order, torch.float64)


def _norm_as_on_a_cpu(values: Tensor, position: int) -> Tensor:
    """What the values at `position` in a tensor contribute to the norm that torch would give for the whole.

    On a CPU, torch keeps running float32 sums of the squares, and loses more of each square as the sums grow: 0.03% of
    the norm for ten million values. DDP clips by that norm, so the sums start here about where they would have stood.
    """
    if len(values) >= _SHORT_VALUES:
        estimate, added = float(vector_norm(values)) ** 2 * position / len(values), 0.0
        for chunk in values.split(CACHED_VALUES):
            earlier = values.new_tensor(math.sqrt((estimate + max(added, 0)) / _VECTOR_LANES))
            with _joining:
                joined = _room_to_join()[: _VECTOR_LANES + len(chunk)]
                total = float(vector_norm(torch.cat([earlier.expand(_VECTOR_LANES), chunk], out=joined)))
            added += total**2 - _VECTOR_LANES * float(earlier) ** 2
        if 0 < added < math.inf:
            return values.new_tensor(math.sqrt(added), dtype=torch.float64)
    exact: Tensor = vector_norm(values, dtype=torch.float64)
    return exact


@cache
def _room_to_join() -> Tensor:
    """All channels share it. Fresh tensors of this size would leave several MB in the heap of each of their threads."""
    with torch.inference_mode(False):
        return torch.empty(_VECTOR_LANES + CACHED_VALUES, dtype=torch.float32, device="cpu")
