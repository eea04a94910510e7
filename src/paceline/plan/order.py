"""The order in which every rank starts the slices, and on which channel. A poor order costs only time."""

import heapq
import math
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from enum import Flag
from functools import partial
from statistics import median
from typing import NamedTuple

LONG_ROUND_TRIP_SECONDS = 0.01
CHANNELS_WITH_LATENCY = (4, 8, 16, 32)
"""The choices where a round trip is long. Each channel has one slice in flight."""

# By the number of sets of channels: how much of backward has passed when sending moves on to the next set.
_MOVES = {1: (), 2: (0.85,), 4: (0.6, 0.85, 0.97)}
# More channels put more bytes ahead of an urgent slice, so they must be this much faster to be worth it.
_WORTHWHILE_GAIN = 1.04
# More than this many help only where latency is the limit, and then twice as many gain a lot.
_MANY_CHANNELS, _WORTHWHILE_GAIN_OF_MANY = 4, 1.25
# A link whose speed has changed by this factor may want another number of channels.
_CHANGED_LINK = 1.5
_LEAST_QUIET_SECONDS = 0.005  # For less, `step()` may not defer updates, and then waits for every slice.
_AMPLE_TIME = 3  # as a multiple of what the link needs
_REMEMBERED_STEPS = 3
# A link that was idle at times seems faster than it is, by what its buffers and its rate limiter's burst took in.
# So a better speed is believed a little at a time, until the plan fills the link and the measurement is true again.
_MAX_GAIN_PER_STEP = 1.01
_MAX_BANDWIDTH_OVERESTIMATE = 2


class Phase(Flag):
    REDUCE = 1
    GATHER = 2
    BOTH = 3


class Send(NamedTuple):
    slice: int
    channel: int
    phase: Phase = Phase.BOTH


class Plan(NamedTuple):
    sends: list[Send]
    channels: int
    tail_seconds: float  # how long the wire is expected to stay busy after the last gradient is ready
    triggers: frozenset[int] | None = None
    """It is enough to look for slices to send when these become ready. None stands for all."""


def plan_sends(
    ready_seconds: Sequence[float],
    wire_seconds: Sequence[float],
    channels: int,
    open_channels: int,
    gather_share: float = 0.0,
    quiet_seconds: float = 0.0,
) -> Plan:
    """Simulate a link that always takes the ready slice with the lowest index, which forward needs soonest.

    With a `gather_share`, that share of each slice's time is a gather phase, which goes only when no reduce is ready.

    Slices are spread over `channels` channels at a time. The first layers' gradients are ready last and needed first,
    so they go on unused ones of the `open_channels`, where they do not queue behind earlier slices.
    They would still share the link's own queue, so no earlier slice is sent in the last `quiet_seconds` of backward.
    """
    last_ready_seconds = max(ready_seconds, default=0.0)
    moves_seconds = [share * last_ready_seconds for share in _MOVES[min(open_channels // channels, max(_MOVES))]]
    quiet_from = last_ready_seconds - quiet_seconds if quiet_seconds > 0 else math.inf
    coming = sorted(range(len(ready_seconds)), key=lambda index: ready_seconds[index], reverse=True)
    ready: list[tuple[bool, int]] = []  # whether only the gather is left, and the slice
    carried_seconds = [0.0] * open_channels
    sends: list[Send] = []
    on_the_wire: list[tuple[int, float, float]] = []  # each phase's slice, start and duration
    now, moves = 0.0, 0
    while coming or ready:
        if not ready:
            now = max(now, ready_seconds[coming[-1]])
        while coming and ready_seconds[coming[-1]] <= now:
            heapq.heappush(ready, (False, coming.pop()))
        gathers, index = ready[0]
        seconds = wire_seconds[index] * (gather_share if gathers else 1 - gather_share)
        can_wait = ready_seconds[index] < quiet_from and (gathers or not gather_share)
        if coming and can_wait and now + seconds > quiet_from:
            now = ready_seconds[coming[-1]]
            continue
        heapq.heappop(ready)
        moves = max(moves, bisect(moves_seconds, ready_seconds[index]))
        channel = min(range(moves * channels, (moves + 1) * channels), key=carried_seconds.__getitem__)
        if not gather_share:
            sends.append(Send(index, channel))
        elif not gathers:
            sends.append(Send(index, channel, Phase.REDUCE))
            heapq.heappush(ready, (True, index))
        elif sends[-1].slice == index:
            sends[-1] = sends[-1]._replace(phase=Phase.BOTH)
        else:
            sends.append(Send(index, channel, Phase.GATHER))
        carried_seconds[sends[-1].channel] += seconds
        on_the_wire.append((index, now, seconds))
        now += seconds
    return Plan(sends, channels, now - last_ready_seconds, _choose_triggers(on_the_wire, ready_seconds))


def _choose_triggers(on_the_wire: Sequence[tuple[int, float, float]], ready_seconds: Sequence[float]) -> frozenset[int]:
    """The fewest that keep a busy link busy, and leave an idle one ample time to finish within backward."""
    end_seconds = max(ready_seconds, default=0.0)
    by_readiness = sorted(range(len(ready_seconds)), key=ready_seconds.__getitem__)
    within_backward = [phase for phase in on_the_wire if phase[1] < end_seconds]
    left_seconds = sum(seconds for *_, seconds in within_backward)
    triggers, last_trigger_seconds = set(), -math.inf
    for index, start_seconds, seconds in within_backward:
        if ready_seconds[index] > last_trigger_seconds:
            due_seconds = max(start_seconds, end_seconds - _AMPLE_TIME * left_seconds)
            trigger = by_readiness[bisect(by_readiness, due_seconds, key=ready_seconds.__getitem__) - 1]
            triggers.add(trigger)
            last_trigger_seconds = ready_seconds[trigger]
        left_seconds -= seconds
    return frozenset(triggers)


def backward_order(slice_count: int, channels: int, *, gathers_last: bool = False) -> Plan:
    """The order to use before anything has been measured: last layers first, as backward yields them."""
    phase = Phase.REDUCE if gathers_last else Phase.BOTH
    sends = [Send(index, index % channels, phase) for index in reversed(range(slice_count))]
    if gathers_last:
        sends += [Send(index, index % channels, Phase.GATHER) for index in range(slice_count)]
    return Plan(sends, channels, math.inf)


class Measurement(NamedTuple):
    channels: int
    seconds_per_byte: float
    ready_seconds: Sequence[float]  # by slice, from the first gradient of the backward


class Tuner:
    """Tries each number of channels for one step, keeps the fewest that fill the link, and orders the slices."""

    def __init__(self, slice_sizes_bytes: Sequence[int], channel_choices: Sequence[int]) -> None:
        self._sizes_bytes = slice_sizes_bytes
        self._channel_choices = channel_choices
        self._untried = deque(channel_choices)
        self._trials: dict[int, float] = {}
        self._recent: deque[Measurement] = deque(maxlen=_REMEMBERED_STEPS)
        self._seconds_per_byte = 0.0
        self.is_trying = True
        """Whether the last plan was a trial. It needs a measurement, and another plan may follow even without one."""

    def observe(self, measurement: Measurement) -> None:
        self._recent.append(measurement)
        if measurement.channels not in self._trials:
            self._trials[measurement.channels] = measurement.seconds_per_byte
            self._seconds_per_byte = self._trials[self._best_channels()]
            if measurement.channels > max(self._best_channels(), _MANY_CHANNELS):
                self._untried.clear()
            return
        costs = [recent.seconds_per_byte for recent in self._recent]
        # One slow step is an accident, so a worse speed must show in all of them.
        believed = max(min(costs), self._seconds_per_byte / _MAX_GAIN_PER_STEP)
        self._seconds_per_byte = min(believed, _MAX_BANDWIDTH_OVERESTIMATE * max(costs))
        if not 1 / _CHANGED_LINK < self._seconds_per_byte / self._trials[self._best_channels()] < _CHANGED_LINK:
            self._trials, self._untried = {}, deque(self._channel_choices)

    def next_plan(self, gather_share: float = 0.0) -> Plan:
        # A trial holds no slice back, so that the link is as full as backward can make it.
        self.is_trying = bool(self._untried) or not self._recent
        if self.is_trying:
            channels = self._untried.popleft() if self._untried else self._best_channels()
            return backward_order(len(self._sizes_bytes), channels, gathers_last=gather_share > 0)
        ready_seconds = [median(times) for times in zip(*(r.ready_seconds for r in self._recent), strict=True)]
        wire_seconds = [size * self._seconds_per_byte for size in self._sizes_bytes]
        channels = self._best_channels()
        plan = partial(plan_sends, ready_seconds, wire_seconds, channels, max(self._channel_choices), gather_share)
        busiest = plan()
        # Forward takes about half as long as backward. The link may spend part of what it does not need of that.
        spare_seconds = max(ready_seconds, default=0) / 2 - busiest.tail_seconds
        quiet_seconds = min(spare_seconds / 2, channels * max(wire_seconds, default=0))
        return plan(quiet_seconds) if quiet_seconds > _LEAST_QUIET_SECONDS else busiest

    def _best_channels(self) -> int:
        if not self._trials:
            return self._channel_choices[0]
        fastest = min(self._trials.values())
        return min(
            channels
            for channels, cost in self._trials.items()
            if cost <= fastest * (_WORTHWHILE_GAIN if channels < _MANY_CHANNELS else _WORTHWHILE_GAIN_OF_MANY)
        )


def busy_seconds(intervals: Iterable[tuple[float, float]]) -> float:
    """The time covered by at least one (start, end) interval."""
    total, covered_until = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
