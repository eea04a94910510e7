"""Finds out whether a job leaves its processor cores any idle time."""

import time
from collections import deque
from operator import sub
from statistics import median

# Even equal ranks wait for each other for about half of this. It takes twice this to count as idle again.
_MOST_IDLE_SHARE = 0.1
_FEWEST_STEPS, _REMEMBERED_STEPS, _STEPS_BETWEEN_TRIES = 3, 7, 500


class BusyCores:
    """`own_count` is this rank's share of its host's cores. With None, nothing is measured, and none count as busy."""

    def __init__(self, own_count: float | None) -> None:
        self.are_busy = False
        self._own_count, self._clocks = own_count, _read_clocks()
        self._idle_shares: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._steps_until_try = 0

    def measure_step(self) -> float:
        """Call at one point of each step. Returns the usual share of a step in which this rank's cores are idle."""
        if self._own_count is not None:
            before, self._clocks = self._clocks, _read_clocks()
            seconds, busy_seconds = map(sub, self._clocks, before)
            self._idle_shares.append(1 - busy_seconds / (seconds * self._own_count))
        return median(self._idle_shares) if len(self._idle_shares) >= _FEWEST_STEPS else 1.0

    def learn(self, idle_share: float) -> None:
        """Take in the greatest result of `measure_step` on any rank."""
        were_busy, self._steps_until_try = self.are_busy, self._steps_until_try - 1
        self.are_busy = idle_share < _MOST_IDLE_SHARE * (2 if were_busy else 1) and self._steps_until_try < 0
        if were_busy and not self.are_busy:  # It may have been the overlap that kept them busy.
            self._steps_until_try = _STEPS_BETWEEN_TRIES


def _read_clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()
