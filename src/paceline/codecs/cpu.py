"""Fused kernels for the CPU. All work on a block is done between its load and its store, in one pass over memory."""

import math

from llvmlite import ir
from torch import Tensor

from paceline.codecs import BLOCK
from paceline.codecs.footprint import release_compiler
from paceline.codecs.formats import SIGNS, SMALLEST_SCALE, Bf16, Cast, Int4, Int8, Scaled, TwoBit
from paceline.codecs.vectors import (
    BYTE,
    FLOAT,
    HALF,
    INT,
    LONG,
    SHORT,
    Address,
    Function,
    Processor,
    Vector,
)

_VALUE_BYTES = 4 * BLOCK
# Adding this rounds a small float to a whole number, which then stands in the sum's low bits.
_ROUNDER = 2.0**23
_PREFETCH_DISTANCE_BYTES = 3072


class CpuKernels:
    def __init__(self, codec: Cast | Scaled, processor: Processor) -> None:
        release_compiler()  # Loading LLVM touches other pages than compiling does, and together they would be the peak.
        self._merge = _write_merge(codec).compile(processor)
        self._decode = _write_decode(codec).compile(processor)
        self._block_bytes = codec.block_bytes
        release_compiler()

    def merge(
        self, parts: Tensor, own: Tensor | None, residual: Tensor | None, residual_scale: Tensor, out: Tensor
    ) -> None:
        addresses = (
            0 if tensor is None else tensor.data_ptr() for tensor in (parts, own, residual, residual_scale, out)
        )
        self._merge(out.numel() // self._block_bytes, len(parts), own is not None, *addresses)

    def decode(self, message: Tensor, out: Tensor, all_finite: Tensor) -> None:
        self._decode(out.numel() // BLOCK, message.data_ptr(), out.data_ptr(), all_finite.data_ptr())


def _write_merge(codec: Cast | Scaled) -> Function:
    kernel = Function(num_arguments=8)
    blocks, num_parts, num_own = kernel.arguments[:3]
    parts, own, residuals, residual_scale, out = map(kernel.address, kernel.arguments[3:])
    message_bytes = kernel.builder.mul(blocks, LONG(codec.block_bytes))

    def merge_block(factor: Vector, block: ir.Value) -> Vector:
        def add_part(total: Vector, part: ir.Value) -> Vector:
            return total + _dequantise(codec, _visit(parts.row(part, message_bytes), block, codec.block_bytes))

        def add_own(total: Vector, _: ir.Value) -> Vector:
            values = _visit(own, block, _VALUE_BYTES).load(FLOAT, BLOCK)
            return total + (_hadamard(values * [sign / BLOCK for sign in SIGNS]) if codec.rotates else values)

        total = kernel.fold(num_parts, kernel.full(FLOAT, BLOCK, -0.0), add_part)
        total = kernel.fold(num_own, total, add_own)
        record = _visit(out, block, codec.block_bytes)
        if isinstance(codec, Cast):
            record.store(_round_to_bf16(total) if isinstance(codec, Bf16) else total.convert("fptrunc", HALF))
        else:
            residual = _visit(residuals, block, _VALUE_BYTES)
            earlier = residual.load(FLOAT, BLOCK)
            error = _quantise(codec, total + earlier * (factor * codec.feedback), record)
            if codec.feedback < 1:
                error += earlier * (factor * (1 - codec.feedback))
            residual.store(error.where(_largest_size(error) < math.inf, 0.0))
        return factor

    kernel.fold(blocks, residual_scale.load(FLOAT, 1), merge_block)
    return kernel


def _write_decode(codec: Cast | Scaled) -> Function:
    kernel = Function(num_arguments=4)
    blocks = kernel.arguments[0]
    message, out, all_finite = map(kernel.address, kernel.arguments[1:])

    def decode_block(largest: Vector, block: ir.Value) -> Vector:
        record = _visit(message, block, codec.block_bytes)
        if isinstance(codec, Scaled) and codec.rotates:
            values = _hadamard(_read_levels(codec, record)) * SIGNS * _read_scale(codec, record) + 0.0
        else:
            values = _dequantise(codec, record)
        _visit(out, block, _VALUE_BYTES).store(values)
        return largest.at_least(_largest_size(values).view(INT))

    largest = kernel.fold(blocks, kernel.full(INT, 1, 0), decode_block).view(FLOAT)
    # Other threads share `all_finite`, so writing back what was read could undo their zero.
    spoiled = kernel.builder.not_(kernel.builder.extract_element((largest < math.inf).value, INT(0)))
    with kernel.builder.if_then(spoiled):
        all_finite.store(kernel.full(FLOAT, 1, 0.0))
    return kernel


def _visit(start: Address, block: ir.Value, block_bytes: int) -> Address:
    """The address of a block, in memory that is crossed from start to end."""
    address = start.row(block, LONG(block_bytes))
    # A block takes more instructions than a CPU looks ahead, so it would not ask for the next ones in time.
    (address + _PREFETCH_DISTANCE_BYTES).prefetch(block_bytes)
    return address


def _hadamard(values: Vector) -> Vector:
    for distance in (1, 2, 4, 8, 16, 32, 64, 128):
        partners = values.take(lane ^ distance for lane in range(BLOCK))
        values = partners + values * [-1.0 if lane & distance else 1.0 for lane in range(BLOCK)]
    return values


def _largest_size(values: Vector) -> Vector:
    # As integers, sizes keep their order and a NaN is the largest.
    return abs(values).view(INT).reduce(Vector.at_least).view(FLOAT)


def _round_to_bf16(values: Vector) -> Vector:
    # Not by the CPU's own instruction, which flushes denormals.
    bits = values.view(INT)
    nearest_even = bits + 0x7FFF + (bits >> 16 & 1)
    return (nearest_even.where(values >= -math.inf, 0x7FC00000) >> 16).convert("trunc", SHORT)


def _widen_bf16(bits: Vector) -> Vector:
    return (bits.convert("zext", INT) << 16).view(FLOAT)


def _choose_scale(codec: Scaled, values: Vector) -> tuple[Vector, Vector]:
    """The codec's `choose_scale`, and whether the block is finite."""
    if isinstance(codec, Int8 | Int4):
        largest = _largest_size(values)
        return largest * codec.scale_per_largest, largest < math.inf
    assert isinstance(codec, TwoBit)
    shares = abs(values) * (1 / (4 * BLOCK))
    total = shares.sum()
    outer = shares > total * (codec.outer_threshold / BLOCK)
    matched = total + shares.where(outer, 0.0).sum() * 2.0
    squares = shares.like(9.0).where(outer, 1.0).sum()
    return matched * (squares.like(4.0 * BLOCK) / squares), total < math.inf


def _quantise(codec: Scaled, values: Vector, record: Address) -> Vector:
    """Writes the record, and returns the error, which is NaN for a block that is not finite."""
    scale, finite = _choose_scale(codec, values)
    scale = (scale * codec.gain).at_most(codec.largest_scale)
    scale = scale.where(scale >= SMALLEST_SCALE, 0.0).where(finite, math.nan)
    scale_bits = (scale.view(INT) >> 16).convert("trunc", SHORT)
    scale = _widen_bf16(scale_bits)
    per_value = (scale.like(codec.gain / codec.spacing) / scale).where(scale > 0.0, 0.0)
    middle = codec.top / codec.spacing
    rounded = (values * per_value + middle).at_least(0.0).at_most(2 * middle) + _ROUNDER
    packed = rounded.view(INT)
    for shift in _halvings(codec):
        low, high = packed.halves()
        packed = low | high << shift
    record.store(packed.convert("trunc", BYTE))
    (record + (codec.block_bytes - 2)).store(scale_bits)
    return values - _levels(codec, rounded - _ROUNDER) * scale


def _dequantise(codec: Cast | Scaled, record: Address) -> Vector:
    if isinstance(codec, Scaled):
        return _read_levels(codec, record) * _read_scale(codec, record)
    if isinstance(codec, Bf16):
        return _widen_bf16(record.load(SHORT, BLOCK))
    return record.load(HALF, BLOCK).convert("fpext", FLOAT)


def _read_levels(codec: Scaled, record: Address) -> Vector:
    numbers = record.load(BYTE, codec.block_bytes - 2).convert("zext", INT)
    for shift in reversed(_halvings(codec)):
        numbers = numbers.followed_by(numbers >> shift)
    return _levels(codec, (numbers & 2**codec.bits - 1).convert("sitofp", FLOAT))


def _read_scale(codec: Scaled, record: Address) -> Vector:
    return _widen_bf16((record + (codec.block_bytes - 2)).load(SHORT, 1))


def _levels(codec: Scaled, numbers: Vector) -> Vector:
    return numbers * float(codec.spacing) - float(codec.top)


def _halvings(codec: Scaled) -> list[int]:
    """Numbers are packed by laying their second half over their first, once for each of these shifts."""
    return [shift for shift in (4, 2, 1) if shift >= codec.bits]
