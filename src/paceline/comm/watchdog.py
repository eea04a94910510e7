"""Explains an exchange that cannot finish because ranks disagree on the number of steps.

A rank writes to the job's store only once it has stopped making progress, so a healthy job pays nothing.
"""

import json
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch.distributed as dist

from paceline import _torch, log
from paceline.comm.executor import Work
from paceline.errors import PacelineError, PeerLostError
from paceline.runtime.process import main_frame

_TICK_SECONDS = 1.0
_TICKS_TO_ANSWER = 3
_FIX = (
    "Give every rank the same number of batches, and let each call backward for every one. "
    "Run a backward that only some ranks take under model.no_sync()."
)
_watching: "weakref.WeakSet[StepWatchdog]" = weakref.WeakSet()


class _RankProgress(NamedTuple):
    steps: int
    votes: int
    collectives: int  # the user's own, on the default group
    inside_collective: bool


class StepWatchdog:
    def __init__(
        self, store: dist.Store, rank: int, world_size: int, fail: Callable[[BaseException], None], *, on_nccl: bool
    ) -> None:
        self._rank, self._world_size, self._on_nccl = rank, world_size, on_nccl
        self._store, self._fail = store, fail
        self._steps = self._ended_steps = self._votes = 0
        self._collectives_at_step = 0
        self._awaited: Work | None = None
        self._error: PacelineError | None = None
        self._deciding = threading.Lock()
        self._closed = threading.Event()
        if world_size > 1:
            self._publish(self._progress())
            self._thread = threading.Thread(target=self._watch, name="paceline watchdog", daemon=True)
            self._thread.start()
            _watching.add(self)

    def begin_step(self) -> None:
        self._steps = self._ended_steps + 1
        self._awaited = None

    def end_step(self, metadata: Work) -> None:
        """`metadata` finishes once every rank has ended this step's backward."""
        self._ended_steps = self._steps
        self._expect(metadata)

    def vote(self, vote: Work) -> None:
        """`vote` finishes once every rank has gone on from that backward, to `step()` or to another backward."""
        self._votes += 1
        self._expect(vote)

    def close(self) -> None:
        self._closed.set()

    def explain(self, error: RuntimeError) -> PacelineError:
        """Name the ranks that are missing from a collective that broke."""
        with self._deciding:
            self._error = self._error or PeerLostError(
                f"rank {self._rank} lost its connection to the job in step {self._steps}. {self._find_absent()}"
                f"The transport said: {error}"
            )
            return self._error

    def _expect(self, work: Work) -> None:
        self._collectives_at_step, self._awaited = _torch.count_collectives(), work

    def _find_absent(self) -> str:
        if self._world_size == 1:
            return ""
        try:
            self._publish(self._progress())
            time.sleep(_TICKS_TO_ANSWER * _TICK_SECONDS)
            absent = [rank for rank, progress in enumerate(self._read_all()) if progress.steps < self._steps]
        except dist.DistError:
            absent = [0]  # the store went with it
        if not absent:
            return ""
        return (
            f"It is in step {self._steps}, but {name_ranks(absent)} exited after step {self._steps - 1}. "
            f"If no error was printed there, that rank had fewer batches. {_FIX} "
        )

    def _watch(self) -> None:
        previous = published = self._progress()
        still_ticks = 0
        while not self._closed.wait(_TICK_SECONDS):
            progress = self._progress()
            still_ticks = still_ticks + 1 if progress == previous else 0
            previous = progress
            # NCCL returns from a collective at once. The rank then waits wherever it next needs a result from its GPU.
            if self._on_nccl and still_ticks > 0:
                progress = progress._replace(inside_collective=True)
            waiting = self._awaited is not None and self._awaited.is_pending()
            stuck = still_ticks > 0 and (waiting or progress.inside_collective)
            try:
                if progress != published and (stuck or published.inside_collective):
                    self._publish(published := progress)
                if waiting and still_ticks > 0 and still_ticks % _TICKS_TO_ANSWER == 0:
                    self._look_for_deadlock()
            except dist.DistError:
                return  # the channels break too, and say so

    def _look_for_deadlock(self) -> None:
        """A rank that went on to a collective which this one has not reached can never send its gradients."""
        everyone = self._read_all()
        gone_ahead = [
            rank
            for rank, other in enumerate(everyone)
            if (other.steps, other.votes) < (self._steps, self._votes)
            if other.inside_collective and other.collectives > self._collectives_at_step
        ]
        if gone_ahead:
            steps = everyone[gone_ahead[0]].steps
            did = f"took {steps}" if steps < self._steps else "called no step() after the last backward"
            self._error = PacelineError(
                f"ranks disagree on the number of steps: rank {self._rank} took {self._steps}, but "
                f"{name_ranks(gone_ahead)} {did} and went on to a collective. {_FIX}"
            )
            # The training thread may be waiting for a GPU, where no exception can reach it.
            log.error(str(self._error))
            self._fail(self._error)
            self.close()

    def _progress(self) -> _RankProgress:
        frame = main_frame()
        inside = frame is not None and frame.f_globals is vars(dist.distributed_c10d)
        pairwise = frame is not None and frame.f_code.co_name in ("send", "recv")
        return _RankProgress(self._steps, self._votes, _torch.count_collectives(), inside and not pairwise)

    def _publish(self, progress: _RankProgress) -> None:
        self._store.set(f"progress/{self._rank}", json.dumps(progress))

    def _read_all(self) -> list[_RankProgress]:
        answers = self._store.multi_get([f"progress/{rank}" for rank in range(self._world_size)])
        return [_RankProgress(*json.loads(answer)) for answer in answers]


def stop_watchdogs() -> None:
    """A thread that is inside torch when Python shuts down aborts the process."""
    for watchdog in list(_watching):
        watchdog.close()
        watchdog._thread.join(_TICK_SECONDS)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"
