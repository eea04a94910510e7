"""The arithmetic of `compression="lowrank"`, for the matrices of one bucket. docs/codecs.md explains the method.

Each matrix M has two orthonormal bases, U for its columns and V for its rows. A host sends the factors M V and Mᵀ U,
which are linear in M and so can be summed. Their sums give both the step's gradient and the next step's bases.
Factors and bases are stored transposed, with a row for each rank, so that a codec's block holds values of one size.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.codecs import BLOCK

GAIN = 1.15
"""What the bases miss arrives late, which slows training with momentum. Sending more of the rest offsets that."""

_VARIANCE_DECAY = 0.9
# Clipping comes after the exchange, so all of one bad batch's gradient would otherwise arrive over the next steps.
_MOST_GROWTH = 4  # of the residual in one step
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23  # of float32
_FACTOR_BITS = 8  # as in bf16, so that no setting of torch's matmul precision rounds a factor
_BASIS_STEP = 2.0**-12
_CHECKSUM_BYTES, _CHECKSUM_PRIME = 8, 8191
_RANDOM_SHARE = 2.0**-10  # of each new basis, which keeps it complete where a gradient has a lower rank


class Matrix(NamedTuple):
    start: int
    """Where its values are in the bucket."""
    rows: int
    columns: int
    rank: int


class LowRankCoder:
    """Holds what lasts from step to step. Flat tensors have each matrix's rows, and then its columns.

    A step calls the methods from `measure` to `update_bases` in order. None of them makes a GPU's host wait.
    """

    def __init__(self, matrices: Sequence[Matrix], device: torch.device) -> None:
        self._matrices = matrices
        self._lengths = [length for matrix in matrices for length in (matrix.rows, matrix.columns)]
        self._shapes = [(matrix.rank, length) for matrix in matrices for length in (matrix.rows, matrix.columns)]
        self._sizes = list(map(math.prod, self._shapes))
        self.blocks = math.ceil(sum(self._sizes) / BLOCK)
        """How many of a codec's blocks the factors fill."""
        # This host's running mean square of each row, and of each column once the rows are scaled.
        self._variances = torch.zeros(sum(self._lengths), dtype=torch.float32, device=device)
        self._random = torch.cat([_random_basis(*shape).flatten() for shape in self._shapes]).to(device)
        self._bases = self._random.clone()
        self._basis_sides = self._sides(self._bases)
        self._is_row = torch.zeros_like(self._variances, dtype=torch.bool)
        for rows, _ in self._lines(self._is_row):
            rows.fill_(True)
        self._basis_sizes = torch.tensor(
            [(rows + columns) * rank for _, rows, columns, rank in matrices], device=device
        )
        # Torch loads CUDA's linear algebra at its first use, and fails if that is on two threads at once.
        _orthonormalise(*torch.ones(2, 1, 1, dtype=torch.float64, device=device))

    def states(self) -> list[list[Tensor]]:
        """For each matrix, views of all that the next step needs besides the residual."""
        return [[*lines, *sides] for lines, sides in zip(self._lines(self._variances), self._basis_sides, strict=True)]

    def measure(self, values: Tensor, residual: Tensor, residual_scale: Tensor) -> Tensor:
        """Moves `values` into the residual. Returns a byte for the size of each row and column, and of each matrix."""
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in self._views(values)])
        torch.addcmul(values, residual, residual_scale, out=residual)
        squares, latest = torch.square(residual, out=values), torch.empty_like(self._variances)
        for matrix, (rows, columns) in zip(self._views(squares), self._lines(latest), strict=True):
            torch.mean(matrix, 1, out=rows)
            torch.mv(matrix.T, _reciprocal(rows * len(rows)), out=columns)
        self._variances.mul_(residual_scale.square().where(self._is_row, 1))
        usual, present = (variances.where(self._is_row, 0).sum() for variances in (self._variances, latest))
        weight = torch.full_like(usual, 1 - _VARIANCE_DECAY).where(usual > 0, 1)
        self._kept_variance = (_MOST_GROWTH**2 * usual / present).clamp_(max=1).where(usual > 0, 1)
        exponents = (self._variances.lerp(latest, weight).view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
        self._variances.lerp_(latest.mul_(self._kept_variance.where(self._is_row, 1)), weight).nan_to_num_(0, 0, 0)
        return torch.cat([exponents, (norms != 0).view(torch.uint8)])

    def summarise(self, sizes: Tensor) -> Tensor:
        """The bytes whose maxima over the hosts `agree` takes: what `measure` gave, and a checksum of the bases."""
        weights = torch.arange(len(self._bases), device=sizes.device) % _CHECKSUM_PRIME + 1
        checksum = (self._bases.view(torch.int32) * weights).sum().view(1).view(torch.uint8)
        return torch.cat([sizes, checksum, ~checksum])

    def agree(self, maxima: Tensor) -> Tensor:
        """Returns what each row and column is divided by, so that Adam finds equally small errors in all of them.

        A matrix that no host has a gradient for gets scales of zero, and keeps its residual for a later step.
        """
        exponents, self._used, *checksums = maxima.split(
            [len(self._variances), len(self._matrices), *[_CHECKSUM_BYTES] * 2]
        )
        # Processors of different kinds may, very rarely, round a basis differently. All of them then start again.
        torch.where((checksums[0] == ~checksums[1]).all(), self._bases, self._random, out=self._bases)
        scales = _square_roots(maxima.device).index_select(0, exponents.int())
        for (rows, _), is_used in zip(self._lines(scales), self._used, strict=True):
            rows.mul_(is_used)
        return scales

    def project(self, residual: Tensor, scales: Tensor) -> Tensor:
        """This host's factors, padded to whole blocks."""
        factors = residual.new_zeros(self.blocks * BLOCK)
        inverses = self._lines(_reciprocal(scales) * math.sqrt(GAIN))
        for matrix, (rows, columns), (u, v), (left, right) in zip(
            self._views(residual), inverses, self._basis_sides, self._sides(factors), strict=True
        ):
            torch.mm(v * columns, matrix.T, out=left).mul_(rows)
            torch.mm(u * rows, matrix, out=right).mul_(columns)
            right.addmm_(right @ v.T, v, alpha=-1)  # The left factor has that part already.
        return factors

    def subtract(self, sent: Tensor, scales: Tensor, residual: Tensor) -> None:
        """Takes what this host's factors stand for out of its residual."""
        for matrix, (left, right), (rows, columns) in zip(
            self._views(residual), self._operands(sent), self._lines(scales), strict=True
        ):
            matrix.addmm_(left.mul_(rows).T, right.mul_(columns), alpha=-1)
        residual.mul_(self._kept_variance.sqrt()).nan_to_num_(0, 0, 0)

    def expand(self, sums: Tensor, scales: Tensor, values: Tensor) -> None:
        """Writes the gradients that the factors' sums stand for, with the same bits on every machine."""
        for matrix, (left, right), (rows, columns) in zip(
            self._views(values), self._operands(sums), self._lines(scales), strict=True
        ):
            # Fixed point would otherwise spend all of its bits on the larger operand of each term.
            balance = _power_of_two((_largest_exponents(left, 1) - _largest_exponents(right, 1)) >> 1)
            left, right = left.div_(balance).mul_(rows), right.mul_(balance).mul_(columns)
            torch.mm(_to_fixed_point(left).T, _to_fixed_point(right), out=matrix)

    def update_bases(self, sums: Tensor) -> None:
        """One round of power iteration. It is in float64 and then rounded, so that nearly always all hosts agree."""
        new = sums[: len(self._bases)].double().nan_to_num_(0, 0, 0)
        for (left, right), (u, v), randoms in zip(
            self._sides(new), self._sides(self._bases.double()), self._sides(self._random), strict=True
        ):
            right.addmm_(u @ left.T, v)
            for side, random in zip((left, right), randoms, strict=True):
                _orthonormalise(side, random)
        # By way of integers, which have only one zero.
        rounded = new.div_(_BASIS_STEP).round_().int().float().mul_(_BASIS_STEP)
        has_sums = (self._used != 0) & sums.isfinite().all()
        is_new = has_sums.repeat_interleave(self._basis_sizes, output_size=len(rounded))
        torch.where(is_new, rounded, self._bases, out=self._bases)

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [flat[start : start + rows * columns].view(rows, columns) for start, rows, columns, _ in self._matrices]

    def _lines(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each matrix, the values of its rows and those of its columns."""
        return _pairs(flat.split(self._lengths))

    def _sides(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each matrix, its left and right factors or bases."""
        parts = flat[: len(self._random)].split(self._sizes)
        return _pairs([part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)])

    def _operands(self, factors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each matrix, two operands whose product is the scaled matrix that the factors stand for."""
        for (left, right), (u, v) in zip(self._sides(factors), self._basis_sides, strict=True):
            yield torch.cat([left, u]), torch.cat([v, right])


def _orthonormalise(side: Tensor, random: Tensor) -> None:
    """In order, so that the first row keeps the largest share of the gradient. Cholesky is far cheaper than QR."""
    side.div_(torch.linalg.vector_norm(side, dim=1, keepdim=True).clamp_(min=1e-300)).add_(random, alpha=_RANDOM_SHARE)
    gram = side @ side.T
    gram.diagonal().add_(1e-6 * _RANDOM_SHARE**2)
    side.copy_(torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, side, upper=False))


def _to_fixed_point(operand: Tensor) -> Tensor:
    """Each column as whole multiples of a power of two, so that sums of products are exact in any order."""
    step = _power_of_two(_largest_exponents(operand, 0) + 1 - _FACTOR_BITS)
    return operand.div_(step).round_().mul_(step)


def _largest_exponents(values: Tensor, dim: int) -> Tensor:
    return (values.abs().amax(dim, keepdim=True).view(torch.int32) >> _MANTISSA_BITS) - _EXPONENT_BIAS


def _power_of_two(exponents: Tensor) -> Tensor:
    """The product of any two is a normal number, since some machines flush denormals and some do not."""
    return (exponents.clamp(-63, 63) + _EXPONENT_BIAS << _MANTISSA_BITS).view(torch.float32)


def _reciprocal(values: Tensor) -> Tensor:
    """Zero where it would overflow."""
    return values.reciprocal().nan_to_num_(math.nan, 0)


@cache
def _square_roots(device: torch.device) -> Tensor:
    """For each exponent of a float32. The first is that of zero, and the last that of inf and NaN."""
    roots = [math.sqrt(2.0 ** (exponent - _EXPONENT_BIAS)) for exponent in range(1, 255)]
    return torch.tensor([0.0, *roots, math.nan], dtype=torch.float32, device=device)


def _random_basis(rank: int, length: int) -> Tensor:
    """Nearly orthonormal. Of signs, because torch's normal numbers depend on the processor."""
    generator = torch.Generator().manual_seed(length)
    signs = torch.randint(2, (rank, length), generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
    return signs / math.sqrt(length)


def _pairs(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))
