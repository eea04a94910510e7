"""In what form each gradient is sent: with which codec, and which weights go as factors."""

import math
from collections.abc import Callable
from typing import NamedTuple

from paceline.codecs import LOSS_PERCENT, MILDEST_FIRST
from paceline.plan.buckets import link_load, usable_servers
from paceline.plan.treatment import Treatment

# The wire hides behind forward too, which takes half as long as backward. A tenth more is not worth a harsher codec.
_HIDDEN_PER_BACKWARD = 1.5 * 1.1
_NEGLIGIBLE_SECONDS = 0.002
# Factors make every worker multiply for all, and cost messages of their own, so they must clearly win.
_FACTORS_GAIN = 2
_FACTORS_OVERHEAD_BYTES = 32 * 2**10


class Links(NamedTuple):
    workers: int
    hosts: int
    servers: int = 0

    def load(self, method: str = "none") -> float:
        """The bytes that a link sends for each byte of a message."""
        return link_load(self.hosts, usable_servers(self.servers, method))

    def sent_bytes(self, treatment: Treatment) -> float:
        """What a link sends to average a gradient."""
        return self.load(treatment.method) * treatment.sent_bytes

    def factor_bytes(self, rows: float, row_bytes: int) -> float:
        """What a link sends to gather this many rows of factors from each worker."""
        return (self.workers - 1) * rows * row_bytes


def max_factor_rows(outputs: int, inputs: int, value_bytes: int, links: Links, dense_bytes: float) -> int:
    """The largest batch of one worker for which a Linear layer's factors beat its gradient, or 0 if none does."""
    if links.workers == 1 or not outputs + inputs:
        return 0
    budget_bytes = (dense_bytes - _FACTORS_OVERHEAD_BYTES) / _FACTORS_GAIN
    return max(0, math.floor(budget_bytes / links.factor_bytes(1, (outputs + inputs) * value_bytes)))


def choose_compression(wire_seconds_with: Callable[[str], float], backward_seconds: float) -> str:
    """Of those whose traffic a step hides, the one that loses least. If none is hidden, the one that sends least."""
    hidden_seconds = max(_HIDDEN_PER_BACKWARD * backward_seconds, _NEGLIGIBLE_SECONDS)
    return min(MILDEST_FIRST, key=lambda name: max(wire_seconds_with(name), hidden_seconds))


def describe_cost(compression: str) -> str:
    """A clause to follow the name of a compression. It is empty if that loses nothing."""
    if compression not in LOSS_PERCENT:
        return ""
    return f", which is lossy (in our tests, it changed a small GPT's final loss by {LOSS_PERCENT[compression]:+.1f}%)"
