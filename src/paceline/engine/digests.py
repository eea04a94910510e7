"""A fixed random projection of a tensor, and its norm. Two tensors' projections differ by about their distance."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline.codecs.temporaries import in_pieces

_CHUNK_VALUES = 2**16
_COLUMNS = 2039  # a prime, so that a column cuts across a tensor's own rows and columns
_ROUNDING = 16  # of a projection of sums, at most, as a multiple of their norm and of their precision


def summarise(tensor: Tensor) -> Tensor:
    """As precise as float64."""
    direction, totals = _direction(tensor.device), []
    for chunk in _real_values(tensor).split(len(direction)):
        wide = chunk.double()
        totals += [wide @ direction[: len(wide)], wide @ wide]
    projection, squares = torch.stack(totals).view(-1, 2).sum(0).nan_to_num(0, 0, 0)
    return torch.stack([projection, squares.sqrt()])


def summarise_all(tensors: Sequence[Tensor]) -> Tensor:
    """A row for each, which also says how far rounding may have put the projection off.

    This is several times faster: a tensor is laid out in rows, and only their sum is projected.
    """
    device = tensors[0].device
    sums = torch.zeros(len(tensors), _COLUMNS, dtype=torch.float64, device=device)
    norms, roundings = [], []
    for values, own in zip(map(_real_values, tensors), sums, strict=True):
        rows, dtype = len(values) // _COLUMNS, torch.promote_types(values.dtype, torch.float32)
        for (piece,) in in_pieces(values[: rows * _COLUMNS].view(rows, _COLUMNS)) if rows else ():
            own.add_(piece.sum(0, dtype=dtype))
        own[: len(values) % _COLUMNS].add_(values[rows * _COLUMNS :])
        norms.append(vector_norm(values))
        roundings.append(_ROUNDING * torch.finfo(dtype).eps)
    rounding = vector_norm(sums, dim=1) * sums.new_tensor(roundings)
    columns = sums @ _direction(device)[:_COLUMNS], torch.stack(norms).double(), rounding
    return torch.stack(columns, dim=1).nan_to_num(0, 0, 0)


def _real_values(tensor: Tensor) -> Tensor:
    values = tensor.detach().reshape(-1)
    return torch.view_as_real(values).flatten() if values.is_complex() else values


@cache
def _direction(device: torch.device) -> Tensor:
    """A CPU gains from keeping a chunk in its cache, and a GPU from few kernels."""
    generator = torch.Generator("cpu").manual_seed(0)
    uniform = torch.rand(_CHUNK_VALUES, dtype=torch.float64, device="cpu", generator=generator)
    return ((uniform - 0.5) * math.sqrt(12)).to(device).repeat(1 if device.type == "cpu" else 16)
