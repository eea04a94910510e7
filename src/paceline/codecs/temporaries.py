"""Keeps a CPU's working memory small, since each thread's heap holds on to the most that it has ever needed.

A GPU has one pool of memory and gains from few kernels, so its tensors stay whole.
"""

import math
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

CACHED_VALUES = 2**18

_LARGEST_HEAP_BYTES = 2**23  # Below this, fresh pages cost more time than the memory is worth.


def in_pieces(first: Tensor, *others: Tensor, dim: int = 0) -> Iterable[tuple[Tensor, ...]]:
    """Matching views of tensors that are equally long in `dim`. Each piece of the first fits the processor's cache."""
    if not first.is_cpu or first.numel() <= CACHED_VALUES:
        return [(first, *others)]
    length = max(1, CACHED_VALUES * first.shape[dim] // first.numel())
    return zip(*(tensor.split(length, dim) for tensor in (first, *others)), strict=True)


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but a large tensor's memory goes back to the system when it is freed."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size_bytes <= _LARGEST_HEAP_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), dtype=dtype).view(shape)
