"""How much of the exchange runs beside the training. Overlap costs processor time, so it must hide something."""

from collections.abc import Sequence, Set
from enum import Enum, auto

from torch import Tensor

from paceline import telemetry
from paceline.comm import streams
from paceline.comm.communicator import Communicator
from paceline.engine import guard
from paceline.engine.busy_cores import BusyCores
from paceline.exchange.reducer import Reduction

# What guarding one parameter and updating it apart costs; a shorter wait is not worth hiding. The GPU's figure is
# near the difference between ResNet-50's two last columns in docs/gpus.md.
_DEFERRAL_SECONDS = {"cpu": 40e-6, "cuda": 15e-6}

# A backward that waits ends with the gradients in two places, though the activations are gone by then.
_COPIES_OF_A_SMALL_MODEL = 10  # that its GPU has room for
_LARGEST_CPU_MODEL_BYTES = 2**28
_SMALLEST_CPU_MODEL_BYTES = 2**22  # Less is sent in the time that threads take to wake, which leaves cores idle.


class Overlap(Enum):
    FULL = auto()
    """Gradients are sent during backward, which returns before their averages are there."""
    LATE = auto()
    """The same, but backward may wait for the early buckets, as `step()` would, to spare their guards."""
    BACKWARD = auto()
    """They are sent during backward, which may then wait for all averages, as DDP's does."""
    NONE = auto()
    """They are sent when the last is ready, and backward waits."""

    def find_awaitable(self, reduction: Reduction) -> Set[int]:
        """The buckets that backward may wait for."""
        if self is Overlap.FULL:
            return frozenset()
        return reduction.early_buckets if self is Overlap.LATE else set(range(len(reduction.layout.buckets)))


class OverlapPolicy:
    """The choice has no effect on the order of collectives or on any result, so ranks need not make the same one."""

    def __init__(self, comm: Communicator, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        with guard.bypassed():
            size_bytes = sum(parameter.nbytes for parameter in parameters)
        needed_bytes = _COPIES_OF_A_SMALL_MODEL * size_bytes
        # On NCCL only a stream waits. A host would also wait for any rank that is late, which `step()` can hide.
        self._stream_may_wait = comm.uses_nccl and needed_bytes <= streams.memory_bytes(comm.device)
        # Without a link, overlap only interrupts cores that are never idle.
        may_go_without = comm.has_no_link and _SMALLEST_CPU_MODEL_BYTES <= size_bytes <= _LARGEST_CPU_MODEL_BYTES
        self.cores = BusyCores(comm.core_count / comm.world_size if may_go_without else None)
        self._last_step: int | None = None
        self._is_one_of_several = False

    def choose(self, reduction: Reduction, *, may_update_early: bool) -> Overlap:
        """Call once in each averaged backward."""
        self._is_one_of_several |= self._last_step is not None and telemetry.steps > self._last_step + 1
        self._last_step = telemetry.steps
        # Ranks that come to two models in different orders would wait for each other for ever.
        if may_update_early or self._is_one_of_several:
            return Overlap.FULL
        if self.cores.are_busy:
            return Overlap.NONE
        if not self._stream_may_wait:
            return Overlap.FULL
        return Overlap.LATE if is_worth_hiding(reduction, self._parameters) else Overlap.BACKWARD


def is_worth_hiding(reduction: Reduction, parameters: Sequence[Tensor]) -> bool:
    """Whether the part that is expected to outlast backward takes longer than deferring the updates would."""
    return reduction.tail_seconds > deferral_seconds(parameters)


def deferral_seconds(parameters: Sequence[Tensor]) -> float:
    return len(parameters) * _DEFERRAL_SECONDS["cuda" if streams.is_on_gpu(parameters[0]) else "cpu"]
