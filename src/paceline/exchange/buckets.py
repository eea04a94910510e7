"""The flat buffers that gradients are copied into, and that an exchange averages in place."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise, repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline import _torch
from paceline.plan.buckets import BucketSpec

Place = tuple[int, int]
"""A tensor's index, and the position in it at which a part begins."""

_CACHED_BYTES = 2**19


class Bucket:
    def __init__(self, spec: BucketSpec, tensors: Sequence[Tensor]) -> None:
        self.members = list(spec.offsets_bytes)
        """Indices of `tensors`, the most urgent first."""
        self._spec, self._device = spec, tensors[self.members[0]].device
        self._likes = {index: torch.empty_like(tensors[index], device="meta") for index in self.members}
        self.dtype = tensors[self.members[0]].dtype
        # That takes few kernels, but is cheap on a CPU only within its cache.
        self.fills_in_two_passes = self._device.type != "cpu" or spec.size_bytes < _CACHED_BYTES
        self.allocate()

    def allocate(self) -> None:
        """Move to new memory, and leave the old to whoever has an alias of it."""
        spec, dtype = self._spec, self.dtype
        self.flat = torch.zeros(spec.size_bytes // dtype.itemsize, dtype=dtype, device=self._device)
        self.views = {i: _view(self.flat, offset, self._likes[i]) for i, offset in spec.offsets_bytes.items()}
        """Each member's part, with that tensor's shape and strides."""
        self.users = _torch.StorageUsers(self.views.values())
        self.real = torch.view_as_real(self.flat).flatten() if self.flat.is_complex() else self.flat
        self._parts: dict[tuple[int | None, int | None], Tensor] = {}
        self._member_parts: dict[tuple[int, int], Mapping[Place, Tensor]] = {}
        self.prepared: dict[str, Any] = {}
        """For an exchange's own views of each slice, by its key. They are dropped with the memory."""
        edges = pairwise([*spec.offsets_bytes.values(), spec.size_bytes])
        self.spans = {i: self.span(start, stop - start) for i, (start, stop) in zip(self.members, edges, strict=True)}
        self._extents = {i: self.span(offset, self._likes[i].nbytes) for i, offset in spec.offsets_bytes.items()}
        """Like `spans`, without the padding that follows each member."""
        gaps = [self.real[self._extents[i].stop : span.stop] for i, span in self.spans.items()]
        self._gaps = [gap for gap in gaps if len(gap)]

    def holds(self, index: int, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.is_set_to(self.views[index])

    def zero_gaps(self) -> None:
        """Clear the padding between the views."""
        if self._gaps:
            _torch.foreach_zero(self._gaps)

    def values_at(self, start: int | None, stop: int | None) -> Tensor:
        """A part of `real`."""
        if (start, stop) not in self._parts:
            self._parts[start, stop] = self.real[start:stop]
        return self._parts[start, stop]

    def members_at(self, start: int, stop: int) -> Mapping[Place, Tensor]:
        """What each member has in a part of `real`, without padding."""
        if (start, stop) not in self._member_parts:
            self._member_parts[start, stop] = {
                (index, max(0, start - extent.start)): self.real[max(start, extent.start) : min(stop, extent.stop)]
                for index, extent in self._extents.items()
                if max(start, extent.start) < min(stop, extent.stop)
            }
        return self._member_parts[start, stop]

    def span(self, start_bytes: int, size_bytes: int) -> slice:
        """Where those bytes are in `real`."""
        return slice(start_bytes // self.real.itemsize, (start_bytes + size_bytes) // self.real.itemsize)


def _view(flat: Tensor, offset_bytes: int, like: Tensor) -> Tensor:
    """A storage of its own over the same memory lets us count the aliases of this one view."""
    storage = flat.untyped_storage()[offset_bytes : offset_bytes + like.nbytes]
    return flat.new_empty(0).set_(storage, 0, like.shape, like.stride())


def fill(buckets: Sequence[Bucket], tensors: Mapping[int, Tensor | None], factor: float) -> None:
    """Fill buckets of one type with a multiple of each member's tensor. None counts as zeros."""
    scalar, is_complete = _scalar(factor, buckets[0].real.dtype), not any(map(is_, tensors.values(), repeat(None)))
    views: dict[int, Tensor] = {}
    copied = []
    for bucket in buckets:
        if bucket.fills_in_two_passes and (is_complete or all(tensors[i] is not None for i in bucket.members)):
            views |= bucket.views
            copied.append(bucket.real)
            continue
        for index, view in bucket.views.items():
            if (tensor := tensors[index]) is None:
                view.zero_()
            else:
                torch.mul(tensor, scalar, out=view)
    if copied:
        _torch.foreach_copy(list(views.values()), list(map(tensors.__getitem__, views)))  # type: ignore[arg-type]
        _torch.foreach_mul(copied, scalar)


@cache
def _scalar(number: float, multiplied: torch.dtype) -> Tensor:
    """Torch would make such a tensor of a Python number in every call."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.promote_types(multiplied, torch.float32), device="cpu")


class BucketSlice(NamedTuple):
    """The part of a bucket that one collective averages."""

    bucket: Bucket
    span: slice
    key: str
    """The same for the same values in every step and run."""
    priority: int

    @property
    def values(self) -> Tensor:
        return self.bucket.values_at(self.span.start, self.span.stop)


def find_aliased(buckets: Sequence[Bucket], expected: int) -> list[int]:
    """The members whose view of their bucket has more than that many aliases."""
    return [bucket.members[position] for bucket in buckets for position in bucket.users.find_more_than(1 + expected)]
