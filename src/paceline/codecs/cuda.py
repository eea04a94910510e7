# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as instructions.
"""Fused kernels for CUDA, in Triton. They follow cpu.py step by step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.codecs import BLOCK, formats

_BLOCK = tl.constexpr(BLOCK)
_ROWS = tl.constexpr(4)  # The blocks of one program.
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
_OUTER_THRESHOLD = tl.constexpr(formats.TwoBit.outer_threshold)
_INF_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)
_ROUNDER = tl.constexpr(2.0**23)


class CudaKernels:
    """They run on the calling thread's current stream."""

    def __init__(self, codec: formats.Cast | formats.Scaled, device: torch.device) -> None:
        self._block_bytes = codec.block_bytes
        self._signs = torch.tensor(formats.SIGNS, dtype=torch.float32, device=device)
        self.layout = {"NAME": codec.name, "BITS": 16, "TOP": 0, "SPACING": 0, "ROTATES": codec.rotates}
        self.scaling = {"PER_LARGEST": getattr(codec, "scale_per_largest", 0.0), "LARGEST_SCALE": 0.0, "GAIN": 1.0}
        self.scaling["FEEDBACK"] = codec.feedback
        if isinstance(codec, formats.Scaled):
            self.layout.update(BITS=codec.bits, TOP=codec.top, SPACING=codec.spacing)
            self.scaling.update(LARGEST_SCALE=codec.largest_scale, GAIN=codec.gain)

    def merge(
        self, parts: Tensor, own: Tensor | None, residual: Tensor | None, residual_scale: Tensor, out: Tensor
    ) -> None:
        self._launch(merge_kernel, out, parts, len(parts), own, residual, residual_scale, **self.scaling)

    def decode(self, message: Tensor, out: Tensor, all_finite: Tensor) -> None:
        self._launch(decode_kernel, message, out, all_finite)

    def _launch(self, kernel: triton.JITFunction, message: Tensor, *arguments: object, **constants: object) -> None:
        blocks = message.numel() // self._block_bytes
        launch = kernel[(triton.cdiv(blocks, _ROWS.value),)]
        with torch.cuda.device_of(message):
            launch(message, *arguments, self._signs, blocks, **self.layout, **constants, enable_fp_fusion=False)


# Left alone, Triton would compile again in the middle of a step, whenever a count or an address stopped dividing by 16.
@triton.jit(
    do_not_specialize=["num_parts", "blocks"], do_not_specialize_on_alignment=["message", "parts", "residual_scale"]
)
def merge_kernel(
    message,
    parts,
    num_parts,
    own,
    residual,
    residual_scale,
    signs,
    blocks,
    NAME: tl.constexpr,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    SPACING: tl.constexpr,
    ROTATES: tl.constexpr,
    PER_LARGEST: tl.constexpr,
    LARGEST_SCALE: tl.constexpr,
    GAIN: tl.constexpr,
    FEEDBACK: tl.constexpr,
):
    rows, lanes = _rows_and_lanes()
    inside, places = rows < blocks, rows * _BLOCK + lanes
    total = tl.zeros((_ROWS, _BLOCK), tl.float32)
    part = num_parts * 0
    while part < num_parts:
        part_rows = rows + part.to(tl.int64) * blocks
        if BITS == 16:
            total += _read_cast(parts, part_rows * _BLOCK + lanes, inside, NAME)
        else:
            levels, scale = _read_scaled(parts, part_rows, lanes, inside, BITS, TOP, SPACING)
            total += levels * scale
        part += 1
    if own is not None:
        values = tl.load(own + places, inside, other=0.0)
        if ROTATES:
            values = _hadamard(values * (tl.load(signs + lanes) * (1 / _BLOCK)))
        total += values
    if BITS == 16:
        _write_cast(message, places, inside, total, NAME)
    else:
        earlier, factor = tl.load(residual + places, inside, other=0.0), tl.load(residual_scale)
        total += earlier * (factor * FEEDBACK)
        scale = _choose_scale(total, NAME, PER_LARGEST, LARGEST_SCALE, GAIN)
        error = _write_scaled(message, rows, inside, total, scale, BITS, TOP, SPACING, GAIN)
        error += earlier * (factor * (1 - FEEDBACK))
        is_finite = tl.max(_size_bits(error), 1, keep_dims=True) < _INF_BITS
        tl.store(residual + places, tl.where(is_finite, error, 0.0), inside)


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["message", "all_finite"])
def decode_kernel(
    message,
    out,
    all_finite,
    signs,
    blocks,
    NAME: tl.constexpr,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    SPACING: tl.constexpr,
    ROTATES: tl.constexpr,
):
    rows, lanes = _rows_and_lanes()
    inside, places = rows < blocks, rows * _BLOCK + lanes
    if BITS == 16:
        values = _read_cast(message, places, inside, NAME)
    else:
        levels, scale = _read_scaled(message, rows, lanes, inside, BITS, TOP, SPACING)
        if ROTATES:
            values = _hadamard(levels) * tl.load(signs + lanes) * scale
            values = tl.where(values == 0.0, 0.0, values)
        else:
            values = levels * scale
    tl.store(out + places, values, inside)
    tl.store(all_finite, 0.0, tl.max(_size_bits(values)) >= _INF_BITS)


@triton.jit
def _rows_and_lanes():
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    return rows[:, None], tl.arange(0, _BLOCK)[None, :]


@triton.jit
def _hadamard(values):
    # Each round pairs neighbours and rotates the bits of every index, so eight put the lanes back in order.
    for _ in tl.static_range(8):
        even, odd = tl.split(tl.reshape(values, (_ROWS, _BLOCK // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (_ROWS, _BLOCK))
    return values


@triton.jit
def _size_bits(values):
    # As integers, sizes keep their order and a NaN is the largest.
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _read_cast(message, places, inside, NAME: tl.constexpr):
    bits = tl.load(message.to(tl.pointer_type(tl.uint16)) + places, inside, other=0)
    if NAME == "bf16":
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _write_cast(message, places, inside, values, NAME: tl.constexpr):
    if NAME == "bf16":
        whole = values.to(tl.int32, bitcast=True)
        nearest_even = tl.where(_size_bits(values) > _INF_BITS, _NAN_BITS, whole + 0x7FFF + (whole >> 16 & 1))
        bits = (nearest_even >> 16).to(tl.uint16)
    else:
        bits = values.to(tl.float16).to(tl.uint16, bitcast=True)
    tl.store(message.to(tl.pointer_type(tl.uint16)) + places, bits, inside)


@triton.jit
def _choose_scale(
    values, NAME: tl.constexpr, PER_LARGEST: tl.constexpr, LARGEST_SCALE: tl.constexpr, GAIN: tl.constexpr
):
    largest = tl.max(_size_bits(values), 1, keep_dims=True)
    if NAME == "2bit":
        shares = tl.abs(values) * (1 / (4 * _BLOCK))
        total = tl.sum(shares, 1, keep_dims=True)
        outer = shares > total * (_OUTER_THRESHOLD / _BLOCK)
        matched = total + 2 * tl.sum(tl.where(outer, shares, 0.0), 1, keep_dims=True)
        scale = matched * tl.div_rn(4.0 * _BLOCK, tl.sum(tl.where(outer, 9.0, 1.0), 1, keep_dims=True))
    else:
        scale = largest.to(tl.float32, bitcast=True) * PER_LARGEST
    scale *= GAIN
    scale = tl.where(scale >= _SMALLEST_SCALE, tl.minimum(scale, LARGEST_SCALE), 0.0)
    bits = tl.where(largest < _INF_BITS, scale.to(tl.int32, bitcast=True), _NAN_BITS)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _read_scaled(message, rows, lanes, inside, BITS: tl.constexpr, TOP: tl.constexpr, SPACING: tl.constexpr):
    WIDTH: tl.constexpr = _BLOCK * BITS // 8
    records = message + rows * (WIDTH + 2)
    packed = tl.load(records + lanes % WIDTH, inside, other=0).to(tl.int32)
    numbers = packed >> lanes // WIDTH * BITS & (1 << BITS) - 1
    scale = tl.load((records + WIDTH).to(tl.pointer_type(tl.uint16)), inside, other=0)
    return (numbers * SPACING - TOP).to(tl.float32), (scale.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _write_scaled(
    message,
    rows,
    inside,
    values,
    scale,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    SPACING: tl.constexpr,
    GAIN: tl.constexpr,
):
    """Returns the error, which is NaN for a block that is not finite."""
    WIDTH: tl.constexpr = _BLOCK * BITS // 8
    MIDDLE: tl.constexpr = TOP / SPACING
    finite = _size_bits(scale) < _INF_BITS
    heights = values * tl.where(scale > 0.0, tl.div_rn(GAIN / SPACING, scale), 0.0) + MIDDLE
    rounded = tl.where(finite, tl.minimum(tl.maximum(heights, 0.0), 2 * MIDDLE), 0.0) + _ROUNDER
    numbers = rounded.to(tl.int32, bitcast=True) & 0xFF
    shifts = tl.arange(0, 8 // BITS)[None, :, None] * BITS
    packed = tl.sum(tl.reshape(numbers, (_ROWS, 8 // BITS, WIDTH)) << shifts, 1)
    records = message + rows * (WIDTH + 2)
    tl.store(records + tl.arange(0, WIDTH)[None, :], packed.to(tl.uint8), inside)
    scale_bits = (scale.to(tl.int32, bitcast=True) >> 16).to(tl.uint16)
    tl.store((records + WIDTH).to(tl.pointer_type(tl.uint16)), scale_bits, inside)
    return values - (numbers * SPACING - TOP).to(tl.float32) * scale
