"""Readers of data sets, and the order in which workers visit them."""

from typing import TYPE_CHECKING, Any

from paceline.data.recordio import Record, RecordFile

if TYPE_CHECKING:
    from paceline.data.sampler import BalancedSampler

__all__ = ["BalancedSampler", "Record", "RecordFile"]


def __getattr__(name: str) -> Any:
    # It loads on first use, so that reading and packing records needs no torch.
    if name == "BalancedSampler":
        from paceline.data.sampler import BalancedSampler

        return BalancedSampler
    raise AttributeError(f"module 'paceline.data' has no attribute {name!r}")
