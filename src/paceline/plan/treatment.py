"""How each gradient is sent under a `compression`: whole, through a codec, or as low-rank factors.

That follows from the tensors' shapes alone, so all ranks and all runs agree on it.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from paceline.codecs import BLOCK, BYTES_PER_VALUE, DEFAULT_RATIO, LOW_RANK, SPECS, STEPS_BETWEEN_SCALES

FACTOR_CODEC = "int4"
"""For the low-rank factors. Twice the rank at half the bits trains no better, and doubles the arithmetic."""
VECTOR_CODECS = ("int8", "int4")
"""Biases and the weights of normalisations are small, and training is sensitive to errors in them."""
MOST_RANK = 256
"""Of both factors together. Beyond it, float32 could not hold the exact product that keeps the replicas equal."""

_LEAST_RANK = 4  # of each
# The factor along a matrix's short side takes fewer bytes for each rank, so it gets more.
_SKEW_EXPONENT, _MOST_SKEW = 0.6, 2.5
_VECTORS_SHARE = 0.02  # of all values, so that a model with huge vectors is still compressed
_VECTORS_BYTES_SHARE = 0.1  # beyond which they take the second of their codecs
_NEGLIGIBLE_BYTES = 2**15  # A step's headers and round trips cost as much, so sending less would only lose accuracy.
_WITHOUT_LOW_RANK = "2bit"
# A gradient's useful rank grows more slowly than its width. So above this break-even rank, which is that of a
# 256 x 256 matrix, the rank grows only with its square root.
_FULL_BUDGET_RANK = 128


class TensorShape(NamedTuple):
    sizes: Sequence[int]
    """In the order of memory, the outermost first. Complex values count as a flat run of real ones."""
    value_bytes: int = 4

    @property
    def values(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_vector(self) -> bool:
        return sum(size > 1 for size in self.sizes) <= 1

    def as_matrix(self) -> tuple[int, int]:
        """The rows and columns of the squarest matrix that the same memory can be viewed as."""
        rows = min(accumulate(self.sizes, int.__mul__), key=lambda rows: max(rows, self.values // rows))
        return rows, self.values // rows


class Treatment(NamedTuple):
    method: str
    """A codec's name, "lowrank" or "none"."""
    sent_bytes: float
    ranks: tuple[int, ...] = ()
    """Of the factors along a matrix's long side and along its short one."""


def choose_treatments(
    shapes: Sequence[TensorShape],
    compression: str,
    *,
    ratio: float | None = None,
    uncompressed: Collection[int] = (),
    finer_vectors: bool = True,
) -> list[Treatment]:
    model_bytes = 4 * sum(shape.values for shape in shapes)
    aimed_ratio = ratio or min(DEFAULT_RATIO, max(1, model_bytes / _NEGLIGIBLE_BYTES))

    def choose(index: int, shape: TensorShape) -> Treatment:
        if compression == "none" or index in uncompressed:
            return Treatment("none", shape.values * shape.value_bytes)
        if compression != LOW_RANK:
            return _coded(shape, compression)
        return _as_low_rank(shape, aimed_ratio) or _coded(shape, _WITHOUT_LOW_RANK)

    treatments = [choose(index, shape) for index, shape in enumerate(shapes)]
    finest, coarser = VECTOR_CODECS
    if finer_vectors and BYTES_PER_VALUE.get(compression, math.inf) < BYTES_PER_VALUE[finest]:
        vectors = _find_small_vectors(shapes).difference(uncompressed)
        most_bytes = _VECTORS_BYTES_SHARE * max(sum(each.sent_bytes for each in treatments), 2 * _NEGLIGIBLE_BYTES)
        codec = finest if sum(_coded(shapes[index], finest).sent_bytes for index in vectors) <= most_bytes else coarser
        for index in vectors:
            treatments[index] = _coded(shapes[index], codec)
    return treatments


def _coded(shape: TensorShape, codec: str) -> Treatment:
    return Treatment(codec, math.ceil(shape.values / BLOCK) * SPECS[codec].block_bytes)


def _as_low_rank(shape: TensorShape, ratio: float) -> Treatment | None:
    """None if factors would gain nothing."""
    if shape.is_vector or not shape.values:
        return None
    short, long = sorted(shape.as_matrix())
    break_even_rank, value_bytes = long * short / (long + short), BYTES_PER_VALUE[FACTOR_CODEC]
    scale_bytes = (long + short) / STEPS_BETWEEN_SCALES
    most_bytes = 4 * shape.values / ratio * min(1, math.sqrt(_FULL_BUDGET_RANK / break_even_rank))
    values, skew = (most_bytes - scale_bytes) / value_bytes, min((long / short) ** _SKEW_EXPONENT, _MOST_SKEW)
    most_rank = min(MOST_RANK, short // 2)
    first = max(int(min(values / (long + skew * short), most_rank / (1 + skew))), _LEAST_RANK)
    second = max(int(min((values - first * long) / short, _MOST_SKEW * first, most_rank - first)), first)
    treatment = Treatment(LOW_RANK, scale_bytes + (first * long + second * short) * value_bytes, (first, second))
    saves = max(treatment.sent_bytes, most_bytes) < _coded(shape, _WITHOUT_LOW_RANK).sent_bytes
    return treatment if first + second <= most_rank and saves else None


def _find_small_vectors(shapes: Sequence[TensorShape]) -> set[int]:
    vectors = sorted((shape.values, index) for index, shape in enumerate(shapes) if shape.is_vector)
    totals, most = accumulate(values for values, _ in vectors), _VECTORS_SHARE * sum(shape.values for shape in shapes)
    return {index for (_, index), total in zip(vectors, totals, strict=True) if total <= most}
