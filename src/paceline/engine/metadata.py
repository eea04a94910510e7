"""What the ranks tell each other about a backward, in two small messages: at its end, and once they go on from it."""

import math
from array import array
from collections.abc import Sequence, Set
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from paceline.comm.channels import HostChannel
from paceline.comm.watchdog import name_ranks
from paceline.engine.hooks import CallSite
from paceline.errors import PacelineError
from paceline.exchange.layout import Timing
from paceline.exchange.norms import ORDERS

NO_GRADIENT = -1
KEPT_GRADIENT = 0
"""Left by an earlier backward, and not reached by this one."""
ONLY_SOME_RANKS = "Run a backward that only some ranks take under model.no_sync(), and call step() on every rank."


class BufferWrites(NamedTuple):
    """What the loop itself wrote to buffers between the last backward and this one's forward."""

    change: float
    """A projection of the changes, relative to the buffers' sizes."""
    read: list[str]
    """The written buffers that forward then read."""


class Invariants(NamedTuple):
    """What should be the same on all ranks, as numbers or checksums."""

    model: int
    """Which parameters are frozen, and the buffers' shapes."""
    gradient_order: int
    """0 where the order does not matter."""
    optimizer_steps: int


class MergedMetadata(NamedTuple):
    differing: frozenset[str]
    """Fields of `Invariants`."""
    buffer_spread: float
    """Between the ranks' changes to buffers, if any forward read a written one."""
    arrivals: Sequence[float]
    """By parameter: 1 for the first gradient of the backward, and so on."""
    timing: Timing | None
    idle_share: float
    """Of a step, on the rank whose cores are the least busy."""
    for_exchanges: Sequence[float]


class StepMetadata:
    """The first message, which is merged by maximum. Making one sends it."""

    def __init__(
        self,
        channel: HostChannel,
        *,
        invariants: Invariants,
        buffer_writes: BufferWrites,
        arrivals: list[int],
        timing: Timing | None,
        idle_share: float,
        for_exchanges: list[float],
    ) -> None:
        self._parameter_count = len(arrivals)
        self.buffer_writes = buffer_writes
        timing = timing or Timing(0, math.inf, [0.0] * len(arrivals))
        # A negated value yields its minimum. The rank that came to a slice last saw the link's true speed.
        values: list[float] = [*invariants, *(-invariant for invariant in invariants)]
        values += [buffer_writes.change, -buffer_writes.change, len(buffer_writes.read)]
        values += [timing.channels, -timing.channels, -timing.seconds_per_byte, idle_share]
        values += [*arrivals, *timing.ready_seconds, *for_exchanges]
        self._values = array("d", values)
        self.work = channel.maximise(torch.frombuffer(self._values, dtype=torch.float64))

    @cached_property
    def merged(self) -> MergedMetadata:
        """Waits until every rank has ended this backward. All ranks get the same answer."""
        self.work.wait()
        sizes = (*[len(Invariants._fields)] * 2, 3, 4, *[self._parameter_count] * 2)
        parts = (self._values[start:stop] for start, stop in pairwise([0, *accumulate(sizes), None]))
        greatest, negated_least, writes, speeds, arrivals, ready_seconds, for_exchanges = parts
        change, negated_least_change, buffers_read = writes
        channels, negated_least_channels, negated_least_cost, idle_share = speeds
        all_timed = channels == -negated_least_channels != 0
        return MergedMetadata(
            differing=frozenset(
                name
                for name, high, low in zip(Invariants._fields, greatest, negated_least, strict=True)
                if high != -low
            ),
            buffer_spread=change + negated_least_change if buffers_read else 0.0,
            arrivals=arrivals,
            timing=Timing(int(channels), -negated_least_cost, list(ready_seconds)) if all_timed else None,
            idle_share=idle_share,
            for_exchanges=for_exchanges,
        )


class StepVote:
    """The second message: whether `step()` followed the backward, and which norms the loop asked for in between.

    A backward that one rank runs alone, as for a saliency map, is averaged with the others' next one, and nothing can
    tell until that rank runs another instead of calling `step()`. So no weight is updated before `work` has succeeded.
    """

    def __init__(self, channel: HostChannel, *, steps: bool, norm_orders: Set[float], call_site: CallSite) -> None:
        self._steps, self._call_site = steps, call_site
        own = bytearray([steps, *map(norm_orders.__contains__, ORDERS)])
        self.work = channel.gather(torch.frombuffer(own, dtype=torch.uint8), self._count)

    def wait(self) -> tuple[bool, list[float]]:
        """Whether the ranks called `step()`, and the norms that any of them asked for."""
        self.work.wait()
        steps, *asked = map(any, zip(*self._everyone, strict=True))
        return steps, [order for order, is_asked in zip(ORDERS, asked, strict=True) if is_asked]

    def _count(self, everyone: torch.Tensor) -> None:
        self._everyone = everyone.tolist()
        steps = [stepped for stepped, *_ in self._everyone]
        if any(steps) and not all(steps):
            ranks = name_ranks(rank for rank, stepped in enumerate(steps) if not stepped)
            site = None if self._steps else self._call_site
            where = f" (here at line {site[1]} of {site[0]})" if site else ""
            raise PacelineError(
                f"{ranks} ran a backward{where} and then another, where the other ranks called step(). "
                + ONLY_SOME_RANKS
            )
