"""The scales of some matrices' rows and columns, on which the hosts agree through one byte each.

Adam magnifies the errors in a small row or column. Dividing by its scale first makes all equally accurate.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from paceline.codecs import STEPS_BETWEEN_SCALES
from paceline.codecs.temporaries import in_pieces

EXPONENT_BIAS, MANTISSA_BITS = 127, 23  # of float32

_VARIANCE_DECAY = 0.9
_MOST_OVER_SCALE = 2  # A row that has outgrown its scale by more is held back, since its errors would swamp the others.
_MOST_GROWTH = 4  # in one step, beyond which a gradient counts as a spike


class Scales:
    """Flat tensors have each matrix's rows, and then its columns."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> None:
        self._lengths = [length for shape in shapes for length in shape]
        self.agreed = torch.zeros(sum(self._lengths), dtype=torch.float32, device=device)
        """The same bits on every host."""
        # This host's running mean square of each row, and of each column once the rows are scaled.
        self._variances = torch.zeros_like(self.agreed)
        self._steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self._roots = _square_roots(device)
        self._is_row = torch.zeros_like(self.agreed, dtype=torch.bool)
        for rows, _ in self.by_matrix(self._is_row):
            rows.fill_(True)

    def by_matrix(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each matrix, the values of its rows and those of its columns."""
        parts = flat.split(self._lengths)
        return list(zip(parts[::2], parts[1::2], strict=True))

    def states(self) -> list[list[Tensor]]:
        """For each matrix, views of what lasts from step to step."""
        pairs = zip(self.by_matrix(self._variances), self.by_matrix(self.agreed), strict=True)
        return [[*variances, *agreed, self._steps] for variances, agreed in pairs]

    def observe(self, matrices: Sequence[Tensor], residual_scale: Tensor) -> Tensor:
        """Takes a step's matrices. Returns 1, or for a spike the factor that shrinks it to a usual size."""
        latest = torch.zeros_like(self._variances)
        for matrix, (rows, columns) in zip(matrices, self.by_matrix(latest), strict=True):
            for part, means in in_pieces(matrix, rows):
                squares = part.square()
                torch.mean(squares, 1, out=means)
                columns.addmv_(squares.T, _reciprocal(means * len(rows)))
        self._variances.mul_(residual_scale.square().where(self._is_row, 1))
        self.agreed.mul_(residual_scale.where(self._is_row & (residual_scale > 0), 1))
        usual, present = (variances.where(self._is_row, 0).sum() for variances in (self._variances, latest))
        weight = torch.full_like(usual, 1 - _VARIANCE_DECAY).where(usual > 0, 1)
        shrinkage = (_MOST_GROWTH**2 * usual / present).clamp_(max=1).where(usual > 0, 1)
        self._present = self._variances.lerp(latest, weight)
        self._variances.lerp_(latest.mul_(shrinkage.where(self._is_row, 1)), weight).nan_to_num_(0, 0, 0)
        return shrinkage.sqrt()

    def count_step(self) -> bool:
        """Returns whether new scales are due in it."""
        self._steps += 1
        return int(self._steps) % STEPS_BETWEEN_SCALES == 1

    def propose(self) -> Tensor:
        """The bytes whose maxima over the hosts `agree` takes."""
        return (self._present.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8)

    def agree(self, exponents: Tensor) -> None:
        if len(exponents):
            new = self._roots.index_select(0, exponents.int())
            torch.where(new.isnan(), self.agreed, new, out=self.agreed)

    def inverses(self, scales: Tensor) -> Tensor:
        """What this host multiplies by. That is zero where the scale is, which still lets an inf or NaN through."""
        return _reciprocal(torch.maximum(scales, self._present.sqrt() / _MOST_OVER_SCALE)) * (scales > 0)


def _reciprocal(values: Tensor) -> Tensor:
    """Zero where it would overflow."""
    return values.reciprocal().nan_to_num_(math.nan, 0)


@cache
def _square_roots(device: torch.device) -> Tensor:
    """For each exponent of a float32. The first is that of zero, and the last that of inf and NaN."""
    roots = [math.sqrt(2.0 ** (exponent - EXPONENT_BIAS)) for exponent in range(1, 255)]
    return torch.tensor([0.0, *roots, math.nan], dtype=torch.float32, device=device)
