"""How much of the exchange runs beside the training. Overlap costs processor time, so it must hide something."""

import time
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from operator import sub
from statistics import median

from torch import Tensor

from paceline import telemetry
from paceline.comm import streams
from paceline.comm.communicator import Communicator
from paceline.engine import guard
from paceline.exchange.reducer import Reduction

# What guarding one parameter and updating it apart costs; a shorter wait is not worth hiding. For a GPU's host, that
# is the difference between two rows of `benchmarks/host_cost.py`.
_DEFERRAL_SECONDS = {"cpu": 40e-6, "cuda": 15e-6}

# A backward that waits ends with the gradients in two places, though the activations are gone by then.
_COPIES_OF_A_SMALL_MODEL = 10  # that its GPU has room for
_LARGEST_CPU_MODEL_BYTES = 2**28
_SMALLEST_CPU_MODEL_BYTES = 2**22  # Less is sent in the time that threads take to wake, which leaves cores idle.

# Even equal ranks wait for each other for about half of this. It takes twice this to bring the overlap back.
_MOST_IDLE_SHARE = 0.1
_FEWEST_STEPS, _REMEMBERED_STEPS, _STEPS_BETWEEN_TRIES = 3, 7, 500


class Overlap(Enum):
    FULL = auto()
    """Gradients are sent during backward, which returns before their averages are there."""
    BACKWARD = auto()
    """They are sent during backward, which may then wait for the averages as DDP's does, to spare the guards."""
    NONE = auto()
    """They are sent when the last is ready, and backward waits."""


class OverlapPolicy:
    """The choice has no effect on the order of collectives or on any result, so ranks need not make the same one."""

    def __init__(self, comm: Communicator, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        with guard.bypassed():
            size_bytes = sum(parameter.nbytes for parameter in parameters)
        needed_bytes = _COPIES_OF_A_SMALL_MODEL * size_bytes
        # On NCCL only a stream waits. A host would also wait for any rank that is late, which `step()` can hide.
        self._stream_may_wait = comm.uses_nccl and needed_bytes <= streams.memory_bytes(comm.device)

        has_no_link = len(comm.hosts) == 1 and not comm.servers and not comm.on_gpu
        fits = _SMALLEST_CPU_MODEL_BYTES <= size_bytes <= _LARGEST_CPU_MODEL_BYTES
        # The exchange is then only work for the cores that train. If they are never idle, overlap just interrupts them.
        self._watches_cores = has_no_link and fits
        self._own_cores, self._are_cores_busy = comm.core_count / comm.world_size, False
        self._clocks = _read_clocks()
        self._idle_shares: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._steps_until_try = 0

    def choose(self, reduction: Reduction, *, updates_in_backward: bool) -> Overlap:
        if updates_in_backward:
            return Overlap.FULL
        if self._are_cores_busy:
            return Overlap.NONE
        if self._stream_may_wait and not is_worth_hiding(reduction, self._parameters):
            return Overlap.BACKWARD
        return Overlap.FULL

    def measure_step(self) -> float:
        """Call at one point of each step. Returns the usual share of a step in which this rank's cores are idle."""
        if self._watches_cores:
            before, self._clocks = self._clocks, _read_clocks()
            seconds, busy_seconds, backwards = map(sub, self._clocks, before)
            self._idle_shares.append(1 - busy_seconds / (seconds * self._own_cores))
            if backwards > 1:  # Ranks that come to two models in different orders would wait for each other for ever.
                self._idle_shares.clear()
        return median(self._idle_shares) if len(self._idle_shares) >= _FEWEST_STEPS else 1.0

    def learn(self, idle_share: float) -> None:
        """Take in the greatest result of `measure_step` on any rank."""
        were_busy, self._steps_until_try = self._are_cores_busy, self._steps_until_try - 1
        self._are_cores_busy = idle_share < _MOST_IDLE_SHARE * (2 if were_busy else 1) and self._steps_until_try < 0
        if were_busy and not self._are_cores_busy:  # It may have been the overlap that kept them busy.
            self._steps_until_try = _STEPS_BETWEEN_TRIES


def _read_clocks() -> tuple[float, float, float]:
    """The time, the time that this process has computed for, and the averaged backwards of all its models."""
    return time.perf_counter(), time.process_time(), telemetry.steps


def is_worth_hiding(reduction: Reduction, parameters: Sequence[Tensor]) -> bool:
    """Whether the part that is expected to outlast backward takes longer than deferring the updates would."""
    return reduction.tail_seconds > deferral_seconds(parameters)


def deferral_seconds(parameters: Sequence[Tensor]) -> float:
    return len(parameters) * _DEFERRAL_SECONDS["cuda" if streams.is_on_gpu(parameters[0]) else "cpu"]
