"""The flat buffers that gradients are copied into, and that an exchange averages in place."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from paceline import _torch
from paceline.plan.buckets import BucketSpec


class BucketView:
    """One tensor's part of a bucket, with that tensor's shape and strides."""

    def __init__(self, flat: Tensor, offset_bytes: int, like: Tensor) -> None:
        # A storage of its own over the same memory lets us count the aliases of this one view.
        self._storage = flat.untyped_storage()[offset_bytes : offset_bytes + like.nbytes]
        self.values = flat.new_empty(0).set_(self._storage, 0, like.shape, like.stride())

    def count_aliases(self) -> int:
        return _torch.count_tensors_using(self._storage) - 1

    def holds(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.is_set_to(self.values)


class Bucket:
    def __init__(self, spec: BucketSpec, tensors: Sequence[Tensor]) -> None:
        self.members = list(spec.offsets_bytes)
        """Indices of `tensors`, the most urgent first."""
        self._spec, self._device = spec, tensors[self.members[0]].device
        self._likes = {index: torch.empty_like(tensors[index], device="meta") for index in self.members}
        self.allocate()

    def allocate(self) -> None:
        """Move to new memory, and leave the old to whoever has an alias of it."""
        spec, dtype = self._spec, self._likes[self.members[0]].dtype
        self.flat = torch.zeros(spec.size_bytes // dtype.itemsize, dtype=dtype, device=self._device)
        self.views = {i: BucketView(self.flat, offset, self._likes[i]) for i, offset in spec.offsets_bytes.items()}
        self.real = torch.view_as_real(self.flat).flatten() if self.flat.is_complex() else self.flat
        edges = pairwise([*spec.offsets_bytes.values(), spec.size_bytes])
        self.spans = {i: self.span(start, stop - start) for i, (start, stop) in zip(self.members, edges, strict=True)}
        self.extents = {i: self.span(offset, self._likes[i].nbytes) for i, offset in spec.offsets_bytes.items()}
        """Like `spans`, without the padding that follows each member."""
        gaps = [self.real[self.extents[i].stop : span.stop] for i, span in self.spans.items()]
        self._gaps = [gap for gap in gaps if len(gap)]

    def zero_gaps(self) -> None:
        """Clear the padding between the views."""
        if self._gaps:
            _torch.foreach_zero(self._gaps)

    def span(self, start_bytes: int, size_bytes: int) -> slice:
        """Where those bytes are in `real`."""
        return slice(start_bytes // self.real.itemsize, (start_bytes + size_bytes) // self.real.itemsize)


class BucketSlice(NamedTuple):
    """The part of a bucket that one collective averages."""

    bucket: Bucket
    span: slice
    key: str
    """The same for the same values in every step and run."""
    priority: int

    @property
    def values(self) -> Tensor:
        return self.bucket.real[self.span]
