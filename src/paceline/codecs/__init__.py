"""Ways to send a float32 in fewer bits. docs/codecs.md describes the formats.

This is the one table of codecs. It imports no torch, so that the commands and the planner can use it.
"""

from typing import NamedTuple

BLOCK = 256
"""The number of values that are encoded together."""


class CodecSpec(NamedTuple):
    bits: int
    scale_bytes: int

    @property
    def block_bytes(self) -> int:
        return BLOCK * self.bits // 8 + self.scale_bytes


# Mildest first. Each has a class of the same `name` in formats.py.
SPECS = {
    "bf16": CodecSpec(bits=16, scale_bytes=0),
    "fp16": CodecSpec(bits=16, scale_bytes=0),
    "int8": CodecSpec(bits=8, scale_bytes=2),
    "int4": CodecSpec(bits=4, scale_bytes=2),
    "2bit": CodecSpec(bits=2, scale_bytes=2),
}
LOW_RANK = "lowrank"
DEFAULT_RATIO = 64.0
"""How many times fewer bytes than float32 the low-rank factors of a small matrix take. Larger ones save more."""

STEPS_BETWEEN_SCALES = 4
"""The scales of rows and columns change slowly, and in every step would take a sixth of a small matrix's bytes."""

COMPRESSIONS = ("none", *SPECS, LOW_RANK, "auto")
BYTES_PER_VALUE = {name: spec.block_bytes / BLOCK for name, spec in SPECS.items()} | {LOW_RANK: 4 / DEFAULT_RATIO}
LOSS_PERCENT = {"bf16": 0.0, "int8": -0.3, "int4": 0.1, "2bit": 0.4, LOW_RANK: 1.7}
"""How much each raised the final loss in benchmarks/language.py. fp16 saves no more than bf16, and can overflow."""
MILDEST_FIRST = ("none", *LOSS_PERCENT)
"""What `compression="auto"` chooses from."""
