"""Keeps a copy of many small tensors in one block of memory, so that few kernels and one message deal with all."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from paceline import _torch
from paceline.plan.buckets import ALIGNMENT_BYTES

_MOST_KEPT_SCRATCH_BYTES = 2**22


class PackedTensors:
    """Its methods take tensors with the shapes and types of those that it was made for."""

    @torch.inference_mode(False)  # A first forward may be an evaluation.
    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._sizes_bytes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT_BYTES for tensor in tensors]
        self.flat = torch.zeros(sum(self._sizes_bytes), dtype=torch.uint8, device=device)
        self.parts = [
            part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for part, tensor in zip(self.flat.split(self._sizes_bytes), tensors, strict=True)
        ]
        dtypes = [tensor.dtype for tensor in tensors]
        self._dtype_masks = [[own == kind for own in dtypes] for kind in set(dtypes)]
        self._scratch: PackedTensors | None = None

    def copy_from(self, tensors: Sequence[Tensor]) -> None:
        with torch.no_grad():
            self._copy(self.parts, tensors)

    def copy_to(self, tensors: Sequence[Tensor]) -> None:
        """Unseen by autograd, so that a graph which saved one of them can still run backward again."""
        with torch.inference_mode(), _torch.without_version_counting():
            self._copy(tensors, self.parts)

    def find_differing(self, tensors: Sequence[Tensor]) -> list[int]:
        """The positions of those whose bits are not the copy's. The host waits for a GPU once, and not for each."""
        scratch = self._scratch or PackedTensors(self.parts, self.flat.device)
        self._scratch = scratch if self.flat.nbytes <= _MOST_KEPT_SCRATCH_BYTES else None
        scratch.copy_from(tensors)
        differs = scratch.flat.view(torch.int64) != self.flat.view(torch.int64)
        blocks = differs.view(-1, ALIGNMENT_BYTES // torch.int64.itemsize).any(1).cpu().numpy()
        owners = np.searchsorted(np.cumsum(self._sizes_bytes), np.flatnonzero(blocks) * ALIGNMENT_BYTES, side="right")
        return list(map(int, np.unique(owners)))

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """A GPU copies a list in one kernel only if all its tensors have one type."""
        for chosen in self._dtype_masks:
            _torch.foreach_copy(list(compress(targets, chosen)), list(compress(sources, chosen)))
