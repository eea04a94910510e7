"""Dividing each global batch among workers of different speeds, so that all finish their share together."""

import heapq
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from statistics import fmean, median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import _torch, telemetry
from paceline.comm.streams import DeviceEvent, cuda_for
from paceline.errors import InputError
from paceline.runtime import sitehook
from paceline.runtime.collectives import SideGroup

_STEPS_BETWEEN_REPORTS = 4
_RECENT_STEPS, _MOST_TIMED_STEPS = 7, 64
_REAL_CHANGE = 1.25  # in the time of the recent steps, beyond which the earlier ones no longer count
_MIN_GAIN = 1.03  # A new batch size can cost a recompilation, or cuDNN's search for kernels.
_SMALLEST_PART = 10  # of an even share. Where a step's time is mostly fixed, a share would shrink without end.


class Abilities(NamedTuple):
    """Each rank's seconds for one example, and the most examples that it can take."""

    seconds: tuple[float, ...]
    limits: tuple[float, ...]

    def step_seconds(self, shares: tuple[int, ...]) -> float:
        return max(share * seconds for share, seconds in zip(shares, self.seconds, strict=True))


@lru_cache(maxsize=8)
def divide(examples: int, abilities: Abilities) -> tuple[int, ...]:
    """The shares with which the last rank finishes soonest. A limit is passed only if all are reached."""
    seconds, limits = abilities
    even = examples // len(seconds)
    least = max(min(even, 2), even // _SMALLEST_PART)  # BatchNorm may need two examples.
    too_soon = (examples - least * len(seconds)) / sum(1 / each for each in seconds)
    shares = [int(min(max(too_soon // each, least), limit)) for each, limit in zip(seconds, limits, strict=True)]

    def cost_of_one_more(rank: int) -> tuple[float, float, int]:
        return max(shares[rank] + 1 - limits[rank], 0), (shares[rank] + 1) * seconds[rank], rank

    heapq.heapify(queue := list(map(cost_of_one_more, range(len(shares)))))
    for _ in range(examples - sum(shares)):
        shares[rank := queue[0][2]] += 1
        heapq.heapreplace(queue, cost_of_one_more(rank))
    return tuple(shares)


class ShareSchedule:
    """The shares of successive batches, which a loader may draw long before they are trained on."""

    def __init__(self, abilities: Abilities, first_batch: int) -> None:
        self.next_batch = first_batch
        self.changes: deque[tuple[int, Abilities]] = deque()
        self.lock = threading.Lock()  # A prefetcher may draw from a thread of its own.
        self._abilities = abilities

    def draw(self, examples: int) -> range:
        """This rank's positions in the next batch, which has `examples` in all."""
        with self.lock:
            while self.changes and self.changes[0][0] <= self.next_batch:
                _, self._abilities = self.changes.popleft()
            self.next_batch += 1
            shares, rank = divide(examples, self._abilities), dist.get_rank()
        return range(sum(shares[:rank]), sum(shares[: rank + 1]))


class Balancer:
    """The ranks tell each other their speeds every few steps, and read them a step later, so that none waits.

    Every rank must make one, and call `step` at the same points.
    """

    def __init__(self, global_batch_size: int, device: torch.device, limit: float = math.inf) -> None:
        self.stopwatch = Stopwatch(device)
        self._global_batch_size, self._limit = global_batch_size, limit
        self._group = SideGroup("balancing")
        self._steps = 0
        self._reports: tuple[Tensor, dist.Work] | None = None
        self._report(1.0, limit)
        self._abilities = self._read_reports()
        if (room := sum(self._abilities.limits)) < global_batch_size:
            raise InputError(
                f"the workers' values of max_batch_size add up to {room:.0f}, which is less than the global batch of "
                f"{global_batch_size}. Lower that, or add workers."
            )

    @property
    def shares(self) -> tuple[int, ...]:
        """Of a full batch, once those that have been drawn already are through."""
        return divide(self._global_batch_size, self._abilities)

    def schedule(self, first_batch: int) -> ShareSchedule:
        return ShareSchedule(self._abilities, first_batch)

    def step(self, schedule: ShareSchedule, memory_limit: float = math.inf) -> bool:
        """Return whether the shares change, which they do from the first batch that no rank has drawn yet."""
        self._steps += 1
        if self._reports is None:
            if self._steps % _STEPS_BETWEEN_REPORTS == 0:
                limit = min(self._limit, max(memory_limit, self.shares[dist.get_rank()]))
                self._report(self.stopwatch.seconds_per_example(), limit)
            return False
        with telemetry.waiting():
            latest = self._read_reports()
            if not all(latest.seconds):
                return False
            best = divide(self._global_batch_size, latest)
            if latest.step_seconds(self.shares) < _MIN_GAIN * latest.step_seconds(best):
                return False
            with schedule.lock:
                self._group.maximise(first_batch := torch.tensor(schedule.next_batch, device="cpu")).wait()
                schedule.changes.append((int(first_batch), latest))
        self._abilities = latest
        return True

    def _report(self, seconds: float, limit: float) -> None:
        table = torch.zeros(2, dist.get_world_size(), dtype=torch.float64, device="cpu")
        table[0, dist.get_rank()], table[1, dist.get_rank()] = seconds, limit
        self._reports = table, self._group.maximise(table)

    def _read_reports(self) -> Abilities:
        assert self._reports
        (table, work), self._reports = self._reports, None
        work.wait()
        return Abilities(*map(tuple, table.tolist()))


class Stopwatch:
    """Times a rank's own work in each step, without the time for which it waits for other ranks.

    On a CPU that is the whole step, less the waits that are known. On a GPU it is backward, in which nothing waits.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, cuda_for(device) is not None
        self._steps: deque[tuple[int, float, list[tuple[DeviceEvent, DeviceEvent]]]] = deque()
        self._times: deque[float] = deque(maxlen=_MOST_TIMED_STEPS)  # for one example
        self._seconds, self._backwards = 0.0, list[tuple[DeviceEvent, DeviceEvent]]()
        self._since, self._collectives = _busy_clock(), -1

    def next_step(self, examples: int) -> None:
        """Call as a batch is fetched, with the number of examples since the last call. 0 discards their time."""
        # The loop may have waited for the others in a collective of its own, such as one that averages the loss.
        if _torch.count_collectives() == self._collectives:
            self._seconds += _busy_clock() - self._since
        if examples and self._backwards:
            self._steps.append((examples, self._seconds, self._backwards))
        self._seconds, self._backwards, self._since, self._collectives = 0.0, [], _busy_clock(), -1

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """The time ends with the last gradient. DistributedDataParallel then waits for the network, unseen."""
        began = DeviceEvent(self._device)

        def end() -> None:
            self._seconds += _busy_clock() - self._since
            self._backwards.append((began, DeviceEvent(self._device, stream=began.stream)))

        with loss.register_hook(lambda _: _torch.call_when_task_ends(end)):
            yield
        self._since, self._collectives = _busy_clock(), _torch.count_collectives()

    def seconds_per_example(self) -> float:
        """The mean of the middle half of the steps since the speed last changed, or 0 if none has been timed."""
        while self._steps and self._steps[0][2][-1][1].has_passed():
            examples, seconds, backwards = self._steps.popleft()
            seconds = sum(end.seconds_since(began) for began, end in backwards) if self._on_gpu else seconds
            self._times.append(max(seconds, 0.0) / examples)
        if not (recent := list(self._times)[-_RECENT_STEPS:]):
            return 0.0
        lower, higher = sorted([median(recent), median(self._times)])
        if higher > _REAL_CHANGE * lower:
            self._times = deque(recent, _MOST_TIMED_STEPS)
        quarter = (len(self._times) + 1) // 4
        return fmean(sorted(self._times)[quarter : len(self._times) - quarter])


def _busy_clock() -> float:
    return time.perf_counter() - telemetry.waited_seconds


sitehook.declare_communication_code(__file__)
