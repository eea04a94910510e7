"""The codecs' formats, each defined in plain torch."""

import abc
import functools

import torch
from torch import Tensor

from paceline.codecs import BLOCK, SPECS

# A smaller scale counts as zero, and its block waits in the residual: some machines flush denormals and some do not.
SMALLEST_SCALE = 2.0**-126
# Drawn once. They are part of the format of messages and saved residuals, so they cannot come from a library.
_SIGN_BITS = 0x0CBC23462546D4082CEAF617C89F2DD0250CB1BE44EBC9C9B69A4875C1207BB2
SIGNS = tuple(-1 if _SIGN_BITS >> position & 1 else 1 for position in range(BLOCK))


def rotate(blocks: Tensor) -> Tensor:
    """Multiply by a fixed randomised Hadamard matrix, which spreads a block's large values over all of it.

    Each result is a mean of signed values, so it cannot overflow. A block's length shrinks by exactly 16.
    """
    return (blocks.double() @ _matrix(blocks.device) / BLOCK).float()


def unrotate(blocks: Tensor) -> Tensor:
    """Undoes `rotate`. Small whole multiples of one bf16 scale add up exactly in any order."""
    return (blocks.double() @ _matrix(blocks.device).T).float()


@functools.cache
def _matrix(device: torch.device) -> Tensor:
    # In float64, which neither autocast nor TF32 will round.
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device="cpu")
    hadamard = functools.reduce(torch.kron, [pair] * 8)
    return (torch.tensor(SIGNS, device="cpu")[:, None] * hadamard).to(device)


class Format(abc.ABC):
    """Encodes each block of 256 values as a record of `block_bytes`, so that a message can be cut at any block.

    A subclass gives `name`, `quantise` and `dequantise`, and then works on every device.
    """

    name: str
    keeps_residual = True
    feedback = 1.0
    """The share of the residual that is added to the next values. The rest stays in it."""
    rotates = False
    """Whether records and residuals hold blocks as `rotate` leaves them."""
    fused = False
    """Whether cpu.py and cuda.py implement this exact class. A subclass does not inherit that."""

    @property
    def block_bytes(self) -> int:
        return SPECS[self.name].block_bytes

    @abc.abstractmethod
    def quantise(self, blocks: Tensor) -> Tensor:
        """float32 [n, BLOCK] to uint8 [n, block_bytes]. An inf or NaN must not come back finite."""

    @abc.abstractmethod
    def dequantise(self, records: Tensor) -> Tensor:
        """uint8 [n, block_bytes] to float32 [n, BLOCK], with the same bits on every machine."""


class Cast(Format):
    """Each value is rounded to the nearest 16-bit float. One beyond that type's range becomes inf."""

    dtype: torch.dtype
    keeps_residual = False

    def quantise(self, blocks: Tensor) -> Tensor:
        return blocks.to(self.dtype).view(torch.uint8)

    def dequantise(self, records: Tensor) -> Tensor:
        return records.view(self.dtype).float()


class Scaled(Format):
    """Each value is rounded to the nearest of the levels -top, -top + spacing, ..., top, times its block's scale.

    A record is the levels' numbers, counted from the lowest, and then the scale in bf16, which is NaN for a block that
    is not finite. With w bytes of numbers, byte i holds those of values i, i + w, ... from its low bits up, so that
    whole vectors are packed by shifts alone.
    """

    top: int
    spacing: int
    gain = 1.0
    """The levels are decoded this much larger than they were chosen, since those with the least error shrink a block.

    Error feedback delivers the missing part late, which slows training with momentum.
    """

    def __init__(self) -> None:
        self.bits = SPECS[self.name].bits
        self.largest_scale = 2.0 ** (128 - self.top.bit_length()) * (1 - 2**-8)  # No level times it overflows.

    @abc.abstractmethod
    def choose_scale(self, sizes: Tensor) -> Tensor:
        """Absolute values [n, BLOCK] to scales [n, 1]. The error must be shorter than the block, or feedback grows."""

    def quantise(self, blocks: Tensor) -> Tensor:
        scale = (self.choose_scale(blocks.abs()) * self.gain).clamp(max=self.largest_scale)
        scale = scale.where(scale >= SMALLEST_SCALE, 0).where(blocks.isfinite().all(1, keepdim=True), torch.nan)
        scale = (scale.view(torch.int32) >> 16).short().view(torch.bfloat16)
        per_value = torch.where(scale == 0, 0, self.gain / self.spacing / scale.float())
        middle = self.top / self.spacing
        numbers = (blocks * per_value + middle).nan_to_num(0).clamp(0, 2 * middle).round().byte()
        packed = (numbers.unflatten(1, (8 // self.bits, -1)) << self._shifts(blocks.device)).sum(1, dtype=torch.uint8)
        return torch.cat([packed, scale.view(torch.uint8)], 1)

    def dequantise(self, records: Tensor) -> Tensor:
        numbers = (records[:, None, :-2] >> self._shifts(records.device)) & (2**self.bits - 1)
        scale = records[:, -2:].view(torch.bfloat16).float()
        return torch.mul(numbers.flatten(1).float() * self.spacing - self.top, scale)

    def _shifts(self, device: torch.device) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=device)[:, None]


class Bf16(Cast):
    name, dtype, fused = "bf16", torch.bfloat16, True


class Fp16(Cast):
    name, dtype, fused = "fp16", torch.float16, True


class Int8(Scaled):
    """Not rotated, and with a level at zero, so a value that is always zero stays zero."""

    name, top, spacing = "int8", 127, 1
    fused = True
    scale_per_largest = 1 / 127

    def choose_scale(self, sizes: Tensor) -> Tensor:
        return sizes.amax(1, keepdim=True) * self.scale_per_largest


class Int4(Scaled):
    name, top, spacing = "int4", 15, 2
    fused = rotates = True
    # Clipping the largest value a little buys finer levels for the others.
    scale_per_largest = 1 / 18
    gain = 1.011

    def choose_scale(self, sizes: Tensor) -> Tensor:
        return sizes.amax(1, keepdim=True) * self.scale_per_largest


class TwoBit(Scaled):
    name, top, spacing = "2bit", 3, 2
    fused = rotates = True
    # Where the best four even levels for a Gaussian part the inner pair from the outer, in mean absolute values.
    outer_threshold = 1.25
    # Adam divides by the gradient's size, which noise adds to. With these two, what arrives is as large as what left.
    gain, feedback = 1.05, 0.125

    def choose_scale(self, sizes: Tensor) -> Tensor:
        # Least squares for the levels that a Gaussian would get. With a gain under 2, that shortens any block.
        shares = sizes * (1 / (4 * BLOCK))  # Their sums cannot overflow.
        total = shares.sum(1, keepdim=True)
        outer = shares > total * (self.outer_threshold / BLOCK)
        matched = total + 2 * (shares * outer).sum(1, keepdim=True)
        return matched * (4 * BLOCK / (BLOCK + 8 * outer.sum(1, keepdim=True).float()))


FORMATS = {found.name: found for family in (Cast, Scaled) for found in family.__subclasses__()}
