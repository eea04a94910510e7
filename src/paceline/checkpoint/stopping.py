"""SIGTERM reaches the ranks at different steps, and their clocks differ, but all must save at the same step."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.errors import PacelineError
from paceline.runtime import sitehook

StartVote = Callable[[Tensor], Any]


class Terminated(PacelineError):
    status = 128 + signal.SIGTERM


class Decision(IntEnum):
    """The highest that any rank votes for is taken."""

    CONTINUE = 0
    SAVE = 1
    STOP = 2


class SaveVote:
    """Every rank votes after every step, and reads the result later, so that voting holds up no rank.

    Ranks in lockstep read it after the next step. Asynchronous ones read it whenever it is there, and then all go on
    to the step that the furthest has reached.
    """

    def __init__(self, *, in_lockstep: bool, save_seconds: float, start_vote: StartVote | None = None) -> None:
        """By default the votes use the default group, which must serve the CPU."""
        self.signalled = False
        self._start_vote = start_vote or partial(dist.all_reduce, op=dist.ReduceOp.MAX, async_op=True)
        # Only rank 0 watches the clock, or each rank would ask for a save of its own, a step or two apart.
        self._save_seconds = save_seconds if save_seconds and dist.get_rank() == 0 else math.inf
        self.restart_clock()
        self._open: deque[tuple[Tensor, dist.Work]] = deque()
        self._decision, self._decided_step = Decision.CONTINUE, 0
        # A group of its own, because ranks at different steps have started different numbers of votes.
        self._async_group: Any = None if in_lockstep else dist.new_group(backend="gloo")

    def listen(self) -> Any:
        """Take over SIGTERM, and return its earlier handler."""
        sitehook.note_saves_when_stopped()
        return signal.signal(signal.SIGTERM, self._note_signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = self.listen()
        try:
            yield
        finally:
            # A scheduler and the launcher may each send one, and the second must not cut the rest of the exit short.
            if not self.signalled:
                signal.signal(signal.SIGTERM, earlier)

    def restart_clock(self) -> None:
        self._save_time = time.monotonic() + self._save_seconds

    def cast(self, step: int, *, ranks_synchronize: bool) -> Decision:
        """What to do after `step`. All ranks get the same answer for the same step."""
        if is_due := time.monotonic() >= self._save_time:
            self.restart_clock()
        own = Decision.STOP if self.signalled else Decision.SAVE if is_due else Decision.CONTINUE
        self._open.append((votes := torch.tensor(int(own), device="cpu"), self._start_vote(votes)))
        while not self._decision and self._open and self._is_time_to_read(ranks_synchronize):
            votes, counting = self._open.popleft()
            counting.wait()
            if votes:
                self._decision, self._decided_step = Decision(int(votes)), self._furthest(step)
        if step != self._decided_step:
            return Decision.CONTINUE
        decision, self._decision = self._decision, Decision.CONTINUE
        return decision

    def _note_signal(self, *_: object) -> None:
        self.signalled = True

    def _is_time_to_read(self, ranks_synchronize: bool) -> bool:
        if self._async_group is None:
            return len(self._open) > 1
        # A rank that entered a collective with votes unread could deadlock with one that has read them.
        return ranks_synchronize or self._open[0][1].is_completed()

    def _furthest(self, step: int) -> int:
        furthest = torch.tensor(step)
        if self._async_group is not None:
            dist.all_reduce(furthest, dist.ReduceOp.MAX, self._async_group)
        return int(furthest)


def _stop_listening_in_fork() -> None:
    """A child casts no vote, and `multiprocessing` waits for it to die of SIGTERM."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), SaveVote):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_stop_listening_in_fork)
