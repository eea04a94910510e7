"""The state of one training step."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from paceline.comm.executor import Work, wait_for_all
from paceline.comm.streams import DeviceEvent
from paceline.engine import guard
from paceline.engine.early_updates import EarlyUpdateCheck
from paceline.engine.gradients import PendingGradients
from paceline.engine.hooks import CallSite, RunningBackward
from paceline.engine.metadata import StepVote
from paceline.engine.norms import GradientNorms
from paceline.engine.overlap import Overlap


class PendingUpdate(NamedTuple):
    """Queued work on one bucket's parameters: their update, or that of a moving average of them."""

    work: Work
    parameters: list[int]
    guarded: list[Tensor]
    inputs: object
    """Kept because a GPU reads these tensors long after the host has queued the work."""
    shared_guard: guard.SharedGuard | None = None


@dataclass
class Step:
    """One backward, and the exchange and updates that follow from it. It lasts until the next backward begins."""

    began: DeviceEvent
    began_seconds: float = field(default_factory=time.perf_counter)
    running: RunningBackward | None = None
    """None once backward has returned."""
    synchronised: bool = False
    """False under `no_sync()`."""
    loss_scale: Tensor | None = None
    call_site: CallSite = None
    arrivals: dict[int, int] = field(default_factory=dict)
    """By parameter: 1 for the first gradient, and so on."""
    ready: dict[int, DeviceEvent] = field(default_factory=dict)
    overlap: Overlap = Overlap.FULL
    gradients: PendingGradients | None = None
    """None until the order of the gradients is known, and again once they are settled."""
    norms: GradientNorms | None = None
    """Set from the end of a synchronised backward until `step()` or the next backward."""
    asked_norms: set[float] = field(default_factory=set)
    vote: StepVote | None = None
    """Set by the first `step()` after a synchronised backward."""
    early_check: EarlyUpdateCheck | None = None
    """Set from backward until `step()`, under `update_in_backward`."""
    defers: bool = False
    """Whether a `step()` has found deferral worthwhile, which then holds for other optimizers too."""
    updates: list[PendingUpdate] = field(default_factory=list)

    @property
    def in_backward(self) -> bool:
        return self.running is not None and not self.running.was_abandoned()

    @property
    def sent_gradients(self) -> PendingGradients | None:
        """`gradients`, if backward got to its end."""
        return self.gradients if self.gradients is not None and self.gradients.is_complete else None

    @property
    def updates_in_backward(self) -> bool:
        return self.early_check is not None and self.early_check.updates_early

    def close_norms(self) -> None:
        if self.norms is not None:
            self.norms.close()
            self.norms = None

    def wait_for_vote(self) -> None:
        if self.vote is not None:
            self.vote.work.wait()

    def wait_for_updates(self) -> None:
        wait_for_all([update.work for update in self.updates])

    def settle_updates(self) -> None:
        """Wait for every update, and take the guards off its weights and optimizer state."""
        self.wait_for_updates()
        for update in self.updates:
            if self.updates_in_backward:  # A check that is still to be made needs to see the values first.
                for tensor in update.guarded:
                    guard.touch(tensor)
            guard.lift(update.guarded)
        self.updates.clear()

    def settle_gradients(self) -> None:
        """Call after `settle_updates`."""
        if gradients := self.sent_gradients:
            gradients.settle()
            self.gradients = None
