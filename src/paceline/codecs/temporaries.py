"""Keeps working memory small, since a thread's heap, like a CUDA graph, holds on to the most that it has needed."""

import math
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

CACHED_VALUES = 2**18

_SMALL_PIECE_VALUES, _PIECES_IN_A_TENSOR = 2**16, 16  # A heap keeps several times its largest temporary.
_VALUES_ON_A_GPU = 2**23  # It gains from few kernels.
_LARGEST_HEAP_BYTES = 2**23  # Below this, fresh pages cost more time than the memory is worth.


def in_pieces(first: Tensor, *others: Tensor, dim: int = 0) -> Iterable[tuple[Tensor, ...]]:
    """Matching views of tensors that are equally long in `dim`. Each piece of the first fits the processor's cache."""
    on_a_cpu = min(CACHED_VALUES, max(_SMALL_PIECE_VALUES, first.numel() // _PIECES_IN_A_TENSOR))
    most_values = on_a_cpu if first.is_cpu else _VALUES_ON_A_GPU
    if first.numel() <= most_values:
        return [(first, *others)]
    length = max(1, most_values * first.shape[dim] // first.numel())
    return zip(*(tensor.split(length, dim) for tensor in (first, *others)), strict=True)


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but a large tensor's memory goes back to the system when it is freed."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size_bytes <= _LARGEST_HEAP_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), dtype=dtype).view(shape)
