"""Step counts and timed spans, recorded once for whoever reads them."""

from __future__ import annotations

import os
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from paceline.runtime.sitehook import worker_folder


class Span(NamedTuple):
    kind: str
    name: str
    thread: str
    start_seconds: float
    end_seconds: float

    def later_by(self, seconds: float) -> Span:
        """To the microsecond."""
        start, end = round(self.start_seconds + seconds, 6), round(self.end_seconds + seconds, 6)
        return Span(self.kind, self.name, self.thread, start, end)


class Progress(NamedTuple):
    done: int = 0
    total: int = 0
    samples_per_second: float = 0.0


EXECUTOR_PREFIX = "paceline "  # of the name of an executor's thread. Any other counts as the training thread.

spans: deque[Span] = deque(maxlen=20_000)
keeps_spans = False
steps = 0
waited_seconds = 0.0  # for the network, and for the updates that follow it

_progress = Progress()
_COUNTERS = struct.Struct("qqqd")


def count_step() -> None:
    """Note that this worker has finished one more synchronised backward."""
    global steps
    steps += 1
    _publish()


def report_progress(done: int, total: int, samples_per_second: float) -> None:
    """Feed the launcher's progress bar, which shows rank 0's figures. Cheap enough to call at every step."""
    global _progress
    _progress = Progress(done, total, samples_per_second)
    _publish()


def show_life() -> None:
    """Progress other than a step, since other ranks need not match it. The script's own reports take precedence."""
    if not _progress.total:
        report_progress(_progress.done + 1, 0, 0.0)


def read_published(folder: Path) -> tuple[int, Progress]:
    """The steps and progress of the worker that reports to `folder`, exact even after it was killed."""
    try:
        published_steps, *progress = _COUNTERS.unpack((folder / "counters").read_bytes())
    except (FileNotFoundError, struct.error):
        return 0, Progress()
    return published_steps, Progress(*progress)


def keep_spans() -> None:
    """From now on, beginning with none."""
    global keeps_spans
    keeps_spans = True
    spans.clear()


def record(kind: str, name: str, start_seconds: float) -> None:
    """Note a span that ends now. Times are those of `time.perf_counter`."""
    if keeps_spans:
        spans.append(Span(kind, name, threading.current_thread().name, start_seconds, time.perf_counter()))


@contextmanager
def span(kind: str, name: str = "") -> Iterator[None]:
    start_seconds = time.perf_counter()
    try:
        yield
    finally:
        record(kind, name, start_seconds)


@contextmanager
def waiting() -> Iterator[None]:
    """A span in which the training thread waits for the network."""
    global waited_seconds
    start_seconds = time.perf_counter()
    try:
        yield
    finally:
        waited_seconds += time.perf_counter() - start_seconds
        record("wait", "", start_seconds)


def _publish() -> None:
    # One small write in place takes microseconds, and never waits for the agent.
    descriptor = _open_counters()
    if descriptor is not None:
        os.pwrite(descriptor, _COUNTERS.pack(steps, *_progress), 0)


@lru_cache(maxsize=1)
def _open_counters() -> int | None:
    folder = worker_folder()
    return os.open(folder / "counters", os.O_WRONLY | os.O_CREAT) if folder else None
