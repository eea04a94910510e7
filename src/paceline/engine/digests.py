"""Two numbers for a tensor: a fixed random projection, and its size.

Two tensors' projections differ by about the distance between them.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

ROUNDING = 16
"""How far `summarise_all` may put a projection off, as a multiple of the size and of `summed_type`'s precision."""

_CHUNK_VALUES = 2**16
_COLUMNS = 2039  # a prime, so that a column cuts across a tensor's own rows and columns


def summarise(tensor: Tensor) -> Tensor:
    """The size is the norm, and both numbers are as precise as float64."""
    direction, totals = _direction(tensor.device), []
    for chunk in _real_values(tensor).split(len(direction)):
        wide = chunk.double()
        totals += [wide @ direction[: len(wide)], wide @ wide]
    projection, squares = torch.stack(totals).view(-1, 2).sum(0).nan_to_num(0, 0, 0)
    return torch.stack([projection, squares.sqrt()])


def summarise_all(tensors: Sequence[Tensor]) -> Tensor:
    """A row for each, from one pass over its memory: it is laid out in rows, and only their sum is summarised.

    The size is about the norm, or more for a large tensor whose mean is far from zero.
    """
    device = tensors[0].device
    sums = torch.zeros(len(tensors), _COLUMNS, dtype=torch.float64, device=device)
    for values, own in zip(map(_real_values, tensors), sums, strict=True):
        rows, left_over = divmod(len(values), _COLUMNS)
        if rows:
            own.copy_(values[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0, dtype=summed_type(values)))
        own[:left_over].add_(values[rows * _COLUMNS :])
    return torch.stack([sums @ _direction(device)[:_COLUMNS], sums.norm(dim=1)], dim=1).nan_to_num(0, 0, 0)


def summed_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _real_values(tensor: Tensor) -> Tensor:
    values = tensor.detach().reshape(-1)
    return torch.view_as_real(values).flatten() if values.is_complex() else values


@cache
def _direction(device: torch.device) -> Tensor:
    """A CPU gains from keeping a chunk in its cache, and a GPU from few kernels."""
    generator = torch.Generator("cpu").manual_seed(0)
    uniform = torch.rand(_CHUNK_VALUES, dtype=torch.float64, device="cpu", generator=generator)
    return ((uniform - 0.5) * math.sqrt(12)).to(device).repeat(1 if device.type == "cpu" else 16)
