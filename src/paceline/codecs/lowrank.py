"""The arithmetic of `compression="lowrank"`, for the matrices of one bucket. docs/codecs.md explains the method.

Each matrix M is viewed with its long side as rows, and has two orthonormal bases: U for its columns and V for its rows.
A host sends the factors M V and Mᵀ U, which are linear in M and so can be summed. Their sums give both the step's
gradient and the next step's bases. Factors and bases are stored transposed, with a row for each rank, so that a codec's
block holds values of one size.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.codecs import BLOCK
from paceline.codecs.scales import EXPONENT_BIAS, MANTISSA_BITS, Scales
from paceline.codecs.temporaries import in_pieces, scratch

GAIN = 1.2
"""What the bases miss arrives late, which slows training with momentum. Sending more of the rest offsets that."""
FEEDBACK = 0.3
"""The share of the residual that is added to the next gradient. With all of it, both training and fine-tuning lose."""
RESIDUAL_TYPE = torch.bfloat16
"""Rounding a residual to this adds noise of about a hundredth of a gradient, far less than the bases miss."""

_FACTOR_BITS = 8  # as in bf16, so that no setting of torch's matmul precision rounds a factor
_BASIS_STEP = 2.0**-12
_CHECKSUM_BYTES, _CHECKSUM_PRIME = 8, 8191
_RANDOM_SHARE = 2.0**-13  # of each new basis, which keeps it complete where a gradient has a lower rank

_Pair = tuple[Tensor, Tensor]
"""One for a matrix's long side, and one for its short side."""


class Matrix(NamedTuple):
    start: int
    """Where its values are in the bucket."""
    rows: int
    columns: int
    left_rank: int
    right_rank: int
    """At least the left one."""

    def view(self, flat: Tensor) -> Tensor:
        matrix = flat[self.start : self.start + self.rows * self.columns].view(self.rows, self.columns)
        return matrix if self.rows >= self.columns else matrix.T


class _Sides:
    """How a flat tensor holds two matrices for each gradient: one along its long side, and one along its short."""

    def __init__(self, shapes: Iterable[tuple[tuple[int, int], tuple[int, int]]]) -> None:
        self.shapes = list(chain.from_iterable(shapes))
        self.sizes = list(map(math.prod, self.shapes))

    def of(self, flat: Tensor) -> list[_Pair]:
        sides = list(map(Tensor.view, flat[: sum(self.sizes)].split(self.sizes), self.shapes))
        return list(zip(sides[::2], sides[1::2], strict=True))


class LowRankCoder:
    """A step calls the methods from `count_step` to `update_bases` in order.

    Those after the first read no value on the host, and keep their state in place, so a GPU can replay their kernels.
    """

    def __init__(self, matrices: Sequence[Matrix], device: torch.device) -> None:
        self._matrices = matrices
        sizes = [(max(rows, columns), min(rows, columns), *ranks) for _, rows, columns, *ranks in matrices]
        self._scales = Scales([(long, short) for long, short, _, _ in sizes], device)
        self._factor_sides = _Sides(((left, long), (right, short)) for long, short, left, right in sizes)
        self._basis_sides = _Sides(((right, long), (left, short)) for long, short, left, right in sizes)
        self.blocks = math.ceil(sum(self._factor_sides.sizes) / BLOCK)
        """How many of a codec's blocks the factors fill."""
        signs = torch.cat([_random_signs(*shape).flatten() for shape in self._basis_sides.shapes]).to(device)
        self._signs = self._basis_sides.of(signs)
        # The same bits on every host. It is padded to a square, whose rows and columns give the checksum.
        side = math.isqrt(len(signs)) + 1
        self._square = torch.zeros(side, side, dtype=torch.float32, device=device)
        self._checksum_weights = torch.arange(2 * side, device=device) % _CHECKSUM_PRIME + 1
        self._by_matrix = self._basis_sides.of(self._square.view(-1))
        for basis, random in zip(chain(*self._by_matrix), chain(*self._signs), strict=True):
            basis.copy_(random).mul_(random.shape[1] ** -0.5)  # nearly orthonormal
        # Torch loads CUDA's linear algebra at its first use, and fails if that is on two threads at once.
        _orthonormalise(*torch.ones(2, 1, 1, dtype=torch.float64, device=device))

    def states(self) -> list[list[Tensor]]:
        """For each matrix, views of all that the next step needs besides the residual."""
        return [[*bases, *scales] for bases, scales in zip(self._by_matrix, self._scales.states(), strict=True)]

    def count_step(self) -> bool:
        """Returns whether new scales are due in it."""
        return self._scales.count_step()

    def measure(self, values: Tensor, residual: Tensor, residual_scale: Tensor, *, rescales: bool) -> Tensor:
        """Adds a share of the residual to the gradients in `values`, which gives what should be sent.

        Returns bytes: which matrices have a gradient, and any new scales.
        """
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in self._views(values)])
        for piece, earlier in in_pieces(values, residual):
            piece.addcmul_(earlier, residual_scale, value=FEEDBACK)
        self._shrinkage = self._scales.observe(self._views(values), residual_scale)
        is_used = (norms != 0).view(torch.uint8)
        return torch.cat([is_used, self._scales.propose()]) if rescales else is_used

    def summarise(self, measured: Tensor) -> Tensor:
        """The bytes whose maxima over the hosts `agree` takes: what `measure` gave, and a checksum of the bases."""
        sums = torch.cat([self._square.view(torch.int32).sum(dim, dtype=torch.int32) for dim in (0, 1)])
        checksum = (sums * self._checksum_weights).sum().view(1).view(torch.uint8)
        return torch.cat([measured, checksum, ~checksum])

    def agree(self, maxima: Tensor) -> Tensor:
        """Returns the step's scales. A matrix that no host has a gradient for gets zeros, and keeps its residual."""
        edges = [len(self._matrices), -2 * _CHECKSUM_BYTES, -_CHECKSUM_BYTES]
        self._used, exponents, greatest, inverted_least = maxima.tensor_split(edges)
        # Processors of different kinds may, very rarely, round a basis differently. All of them then start again:
        # this step's gradient stays in the residual, and the next bases are the random ones.
        self._square.masked_fill_((greatest != ~inverted_least).any(), 0)
        self._scales.agree(exponents)
        scales = self._scales.agreed.clone()
        for (rows, _), is_used in zip(self._scales.by_matrix(scales), self._used, strict=True):
            rows.mul_(is_used)
        return scales

    def project(self, values: Tensor, scales: Tensor) -> Tensor:
        """This host's factors, padded to whole blocks."""
        factors = values.new_zeros(self.blocks * BLOCK)
        inverses = self._scales.inverses(scales) * math.sqrt(GAIN)
        for matrix, (left, right), (u, v), (rows, columns) in self._each_matrix(values, factors, inverses):
            short = v * columns
            for part, basis, factor, weights in in_pieces(matrix.T, u, left, rows, dim=-1):
                torch.mm(short, part, out=factor).mul_(weights)
                right.addmm_(basis * weights, part.T)
            right.addmm_(right.mul_(columns) @ v.T, v, alpha=-1)  # The left factor has that part already.
        return factors

    def keep_the_rest(
        self, sent: Tensor, scales: Tensor, values: Tensor, residual: Tensor, residual_scale: Tensor
    ) -> None:
        """Leaves in the residual all that this host's factors do not stand for. This overwrites `values`."""
        for matrix, (left, right), (u, v), (rows, columns) in self._each_matrix(values, sent, scales):
            short = torch.cat([v, right]).mul_(columns)
            for basis, factor, weights, part in in_pieces(u, left, rows, matrix.T, dim=-1):
                part.addmm_(short.T, torch.cat([factor, basis]).mul_(weights), alpha=-1)
        # Clipping comes after the exchange, so all of one bad batch's gradient would otherwise arrive in later steps.
        for piece, kept in in_pieces(values, residual):
            piece.addcmul_(kept, residual_scale, value=1 - FEEDBACK)
            kept.copy_(piece.mul_(self._shrinkage).nan_to_num_(0, 0, 0))

    def expand(self, sums: Tensor, scales: Tensor, values: Tensor) -> None:
        """Writes the gradients that the factors' sums stand for, with the same bits on every machine."""
        for matrix, (left, right), (u, v), (rows, columns) in self._each_matrix(values, sums, scales):
            short = torch.cat([v, right])
            # Fixed point would otherwise spend all of its bits on the larger operand of each term.
            balance = _power_of_two((_exponents(_row_maxima(left, u)) - _exponents(_row_maxima(short))) >> 1)
            short = _to_fixed_point(short.mul_(balance).mul_(columns))
            for basis, factor, weights, part in in_pieces(u, left, rows, matrix.T, dim=-1):
                long = _to_fixed_point(torch.cat([factor, basis]).div_(balance).mul_(weights))
                torch.mm(short.T, long, out=part)

    def update_bases(self, sums: Tensor) -> None:
        """One round of power iteration. It is in float64 and then rounded, so that nearly always all hosts agree."""
        has_sums = (self._used != 0) & sums.isfinite().all()
        for (left, right), bases, (random_u, random_v), is_new in zip(
            self._factor_sides.of(sums.nan_to_num_(0, 0, 0)), self._by_matrix, self._signs, has_sums, strict=True
        ):
            (u, v), rank = bases, len(left)
            long = torch.cat([left, u], out=scratch((rank + len(u), u.shape[1]), torch.float64, u.device))
            right = right.double().addmm_(long[rank:] @ long[:rank].T, v.double())
            # U has room for some earlier vectors too. V has room for only the largest part of the right factor.
            u = _orthonormalise(long[: len(u)], random_u)
            v = _orthonormalise(right[: len(v)].clone(), random_v)
            if len(right) > len(v):
                v = _orthonormalise(v @ right.T @ right, random_v)
            for basis, new in zip(bases, (u, v), strict=True):
                for old, rounded in in_pieces(basis, new.div_(_BASIS_STEP).round_()):
                    # Adding zero leaves only one kind of zero.
                    torch.where(is_new, rounded.float().mul_(_BASIS_STEP).add_(0), old, out=old)

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [matrix.view(flat) for matrix in self._matrices]

    def _each_matrix(
        self, values: Tensor, factors: Tensor, scales: Tensor
    ) -> Iterator[tuple[Tensor, _Pair, _Pair, _Pair]]:
        """With its factors, bases and scales. The factors stand for the product of [left; U]ᵀ and [V; right]."""
        pairs = self._factor_sides.of(factors), self._by_matrix, self._scales.by_matrix(scales)
        return zip(self._views(values), *pairs, strict=True)


def _orthonormalise(side: Tensor, signs: Tensor) -> Tensor:
    """In order, so that the first row keeps the largest share of the gradient. Cholesky is far cheaper than QR."""
    side.div_(torch.linalg.vector_norm(side, dim=1, keepdim=True).clamp_(min=1e-300))
    for rows, random in in_pieces(side, signs):
        rows.add_(random, alpha=_RANDOM_SHARE / math.sqrt(side.shape[1]))
    gram = side @ side.T
    gram.diagonal().add_(1e-4 * _RANDOM_SHARE**2)
    triangle = torch.linalg.cholesky_ex(gram).L
    for (columns,) in in_pieces(side, dim=1):
        torch.linalg.solve_triangular(triangle, columns, upper=False, out=columns)
    return side


def _to_fixed_point(operand: Tensor) -> Tensor:
    """Each column as whole multiples of a power of two, so that sums of products are exact in any order."""
    step = _power_of_two(_exponents(operand.abs().amax(0)) + 1 - _FACTOR_BITS)
    return operand.div_(step).round_().mul_(step)


def _row_maxima(*matrices: Tensor) -> Tensor:
    """The largest magnitude in each row of them all, as a column."""
    return torch.cat([rows.abs().amax(1, keepdim=True) for matrix in matrices for (rows,) in in_pieces(matrix)])


def _exponents(magnitudes: Tensor) -> Tensor:
    return (magnitudes.view(torch.int32) >> MANTISSA_BITS) - EXPONENT_BIAS


def _power_of_two(exponents: Tensor) -> Tensor:
    """The product of any two is a normal number, since some machines flush denormals and some do not."""
    return (exponents.clamp(-63, 63) + EXPONENT_BIAS << MANTISSA_BITS).view(torch.float32)


def _random_signs(rank: int, length: int) -> Tensor:
    """Torch's normal numbers would depend on the processor."""
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, (rank, length), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
