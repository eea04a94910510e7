"""Runs tasks one after another beside the training: on a thread, on a CUDA stream, or on both."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import torch

from paceline import telemetry
from paceline._torch import patches
from paceline._torch.patches import Patches
from paceline.comm import streams
from paceline.comm.streams import DeviceEvent
from paceline.runtime import process, sitehook
from paceline.runtime.scheduling import schedule_as_batch

Task = Callable[[], object]

_SECONDS_TO_DRAIN_AFTER_A_CRASH = 2.0
_SECONDS_TO_BECOME_IDLE = 5.0
_SECONDS_BETWEEN_POLLS = 0.1  # A wait inside Gloo hears of neither a failure nor Ctrl-C.

_executors: "weakref.WeakSet[SerialExecutor]" = weakref.WeakSet()
_own_streams: set[Any] = set()
_raised_errors: set[BaseException] = set()
_number_of = attrgetter("_number")
_work_numbers = itertools.count()
_submitting = threading.RLock()
_SUCCEEDED: futures.Future[None] = futures.Future()
_SUCCEEDED.set_result(None)


@dataclass(slots=True)
class _Awaited:
    """The number of the latest work of one executor that has been waited for."""

    number: int = -1


class Work:
    """A handle on one task, like that of an asynchronous collective.

    A GPU uses a task's tensors long after the host has run it, so the submitter must keep them until it has waited.
    """

    __slots__ = ("_awaited", "_number", "ended", "future", "is_timed", "started", "submitted")

    future: futures.Future[None]
    started: DeviceEvent
    """Only if it `is_timed`."""
    ended: DeviceEvent

    def __init__(self, device: torch.device | None, awaited: _Awaited, *, is_timed: bool) -> None:
        self.submitted = DeviceEvent(device, timed=False)
        self.is_timed, self._awaited, self._number = is_timed, awaited, next(_work_numbers)

    def is_done(self) -> bool:
        """Whether the task has succeeded, on the device too. Never waits."""
        has_run = self.future is _SUCCEEDED or (self.future.done() and self.future.exception() is None)
        return has_run and self.ended.has_passed()

    def is_pending(self) -> bool:
        """Whether the host would have to wait for the task. Any thread may ask."""
        return not self.future.done()

    def join(self, deadline: float = math.inf) -> None:
        """Wait until the host has run the task or it has failed, or else until that `time.monotonic()`."""
        if not self.future.done():
            futures.wait([self.future], None if deadline == math.inf else deadline - time.monotonic())

    def precede_current_stream(self) -> None:
        """For a task of another executor that needs this one, which must have been run without a thread."""
        self.future.result()
        device = self.submitted.stream.device
        self.ended.precede(streams.cuda_for(device).current_stream(device))

    def wait(self) -> None:
        """Whatever the caller does next sees the task's result. On a GPU the streams wait, and the host need not."""
        if self._number <= self._awaited.number:
            return
        if self.future is not _SUCCEEDED:
            self._wait_for_host()
        if (home := self.submitted.stream) is not None:
            # Only the first use of a tensor waits, so every stream that may read the result later must wait now.
            current = streams.cuda_for(home.device).current_stream(home.device)
            for stream in {home, current, *_programs_streams(home.device)}:
                self.ended.precede(stream)
        self._awaited.number = max(self._awaited.number, self._number)

    def _wait_for_host(self) -> None:
        if not self.future.done():
            with telemetry.waiting():
                self.join()
        if (error := self.future.exception()) is not None:
            _raised_errors.add(error)
            raise error


def wait_for_all(works: Iterable[Work]) -> None:
    """The latest first, since on a GPU that covers all earlier tasks of its executor."""
    for work in sorted(works, key=_number_of, reverse=True):
        work.wait()


def precede_other_streams(device: torch.device) -> None:
    """For work of paceline's that is now on the current stream, which the program cannot know to wait for."""
    if (cuda := streams.cuda_for(device)) and (others := _programs_streams(device) - {cuda.current_stream(device)}):
        event = DeviceEvent(device, timed=False)
        for stream in others:
            event.precede(stream)


def _programs_streams(device: torch.device) -> set[Any]:
    return {stream for stream in patches.cuda_streams - _own_streams if stream.device == device}


def finish_within(works: Iterable[Work], seconds: float) -> bool:
    """Whether the host's share of the tasks is over within `seconds`."""
    if not (queued := [work.future for work in works if work.future is not _SUCCEEDED]):
        return True
    with telemetry.waiting():
        return not futures.wait(queued, seconds).not_done


def open_stream(device: torch.device | None) -> Any:
    """An urgent stream of paceline's own. Unlike the script's streams, it waits for a task only when told to."""
    stream = streams.cuda_for(device).Stream(device, priority=-1)
    _own_streams.add(stream)
    return stream


_Entry = tuple[Work, Task, str, str, Sequence[Work]]


class SerialExecutor:
    """Tasks run in the order submitted, each after all that its submitter had done. A failure fails all later ones.

    `device` is None for tasks on the host's memory. `kind` labels the thread, and by default the tasks.
    """

    def __init__(self, kind: str, device: torch.device | None, *, threaded: bool, number: int = 0) -> None:
        self.times_tasks = threaded
        self._kind, self._device = kind, device
        self._cuda, self._stream = streams.cuda_for(device), None
        if self._cuda is not None:
            self._patches = Patches.shared()
            self._patches.track_cuda_streams()
            self._stream = open_stream(device)
        self._awaited = _Awaited()
        self._queue: SimpleQueue[_Entry | None] | None = SimpleQueue() if threaded else None
        self._unfinished: set[Work] = set()
        self._failure: BaseException | None = None
        self._is_closed = False
        if self._queue is not None:
            name = f"{telemetry.EXECUTOR_PREFIX}{kind} {number}"
            self._thread = threading.Thread(target=self._serve, args=(self._queue,), name=name, daemon=True)
            self._thread.start()
        _executors.add(self)

    def submit(self, task: Task, name: str = "", after: Sequence[Work] = (), kind: str = "") -> Work:
        with _submitting:
            work = Work(self._device, self._awaited, is_timed=self.times_tasks)
            entry = work, task, kind or self._kind, name, after
            if self._queue is None and self._run(*entry):
                work.future = _SUCCEEDED
                return work
            work.future = futures.Future()
            self._unfinished.add(work)
            if self._failure is not None:
                self.fail(self._failure)
            elif self._queue is not None:
                self._queue.put(entry)
        return work

    def fail(self, error: BaseException) -> None:
        """Raise `error` in all who wait for this executor, now or later. Only the first error is kept."""
        self._failure = self._failure or error
        for work in list(self._unfinished):
            with suppress(futures.InvalidStateError):
                work.future.set_exception(self._failure)

    def close(self) -> None:
        """Let the thread end once it has run what was submitted."""
        self._is_closed = True
        if self._queue is not None:
            self._queue.put(None)
        if self._stream is not None:
            self._stream.synchronize()  # The tasks' tensors are about to be freed.

    def _wait_until_idle(self) -> None:
        """After its last task the thread still has that task's tensors to free, which it does inside torch."""
        if self._queue is None or self._failure or any(map(Work.is_pending, list(self._unfinished))):
            return
        if self._is_closed:
            self._thread.join(_SECONDS_TO_BECOME_IDLE)
        else:
            futures.wait([self.submit(lambda: None).future], _SECONDS_TO_BECOME_IDLE)

    def _serve(self, queue: "SimpleQueue[_Entry | None]") -> None:
        if self._stream is not None:
            self._cuda.set_device(self._stream.device)  # A thread starts on GPU 0, and would open a context there.
        elif self._device is not None:
            schedule_as_batch()
        while entry := queue.get():
            self._complete(entry)
            del entry  # A task's tensors must not outlive it.

    def _complete(self, entry: _Entry) -> None:
        if self._run(*entry):
            with suppress(futures.InvalidStateError):
                entry[0].future.set_result(None)
                entry[0].future = _SUCCEEDED  # Each question to a future takes its lock.
            self._unfinished.discard(entry[0])

    def _run(self, work: Work, task: Task, kind: str, name: str, after: Sequence[Work]) -> bool:
        """Returns whether it succeeded."""
        if self._failure is not None:
            return False
        try:
            self._follow(work, after)
            start_seconds = time.perf_counter()
            if work.is_timed:
                work.started = DeviceEvent(self._device, stream=self._stream)
            if self._stream is None:
                task()
            else:
                with self._cuda.stream(self._stream):
                    task()
            work.ended = DeviceEvent(self._device, timed=work.is_timed, stream=self._stream)
            telemetry.record(kind, name, start_seconds)
        except Exception as error:
            self.fail(error)
            return False
        return True

    def _follow(self, work: Work, after: Sequence[Work]) -> None:
        latest: dict[object, Work] = {}  # on each stream, where it covers those before it
        for earlier in after:
            if earlier.future is not _SUCCEEDED:
                earlier.join()
                earlier.future.result()
            if (stream := earlier.ended.stream) is not self._stream and stream is not None:
                latest[stream] = max(earlier, latest.get(stream, earlier), key=_number_of)
        for earlier in latest.values():
            earlier.ended.precede(self._stream)
        work.submitted.precede(self._stream)


class PollingExecutor(SerialExecutor):
    """For tasks that take in what a thread of Gloo's has received. Each runs when it or a later one is waited for.

    A thread of its own would twice have to take Python's lock from the thread that feeds a GPU.
    """

    def __init__(self, kind: str) -> None:
        super().__init__(kind, None, threaded=False)
        self._tasks: dict[_PolledWork, Task] = {}
        self._running = threading.RLock()

    def submit_on_arrival(self, arrives_within: Callable[[float], bool], task: Task) -> Work:
        with _submitting:
            self._unfinished.add(work := _PolledWork(self, arrives_within))
            self._tasks[work] = task
            if self._failure is not None:
                self.fail(self._failure)
        return work

    def run_through(self, last: Work, deadline: float) -> None:
        for work, task in self._tasks.copy().items():
            while not last.future.done() and not work.arrives_within(_SECONDS_BETWEEN_POLLS):
                if time.monotonic() > deadline:
                    return
            with self._running:
                if last.future.done():
                    return
                if not work.future.done():  # Another thread, or a signal's handler, may have waited too.
                    self._complete((work, task, self._kind, "", ()))
                self._tasks.pop(work, None)

    def close(self) -> None:
        """Whoever frees a Gloo group waits for its messages, which the training thread must not."""
        super().close()
        if self._tasks:
            threading.Thread(target=next(reversed(self._tasks)).join, name="paceline close", daemon=True).start()


class _PolledWork(Work):
    __slots__ = ("_executor", "arrives_within")

    def __init__(self, executor: PollingExecutor, arrives_within: Callable[[float], bool]) -> None:
        super().__init__(None, executor._awaited, is_timed=False)
        self.future, self.arrives_within, self._executor = futures.Future(), arrives_within, executor

    def is_pending(self) -> bool:
        return super().is_pending() and not self.arrives_within(0)

    def join(self, deadline: float = math.inf) -> None:
        self._executor.run_through(self, deadline)


def _join_all(seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    for work in [work for executor in list(_executors) for work in list(executor._unfinished)]:
        work.join(deadline)


def _finish_before_fork() -> None:
    """A forked child, such as a data loader's, has none of these threads, and would wait for their tasks for ever."""
    _submitting.acquire()
    _join_all()


os.register_at_fork(before=_finish_before_fork, after_in_parent=_submitting.release, after_in_child=_submitting.release)


def drain() -> BaseException | None:
    """Finish every executor's tasks before the process ends, and return a failure that nobody has seen.

    The other ranks need this one's share of the last slices. After a crash they matter less than a prompt
    exit, but a thread that wakes while Python shuts down would turn the true exit status into an abort.
    """
    crashed = process.uncaught_exception() is not None
    executors = list(_executors)
    _join_all(_SECONDS_TO_DRAIN_AFTER_A_CRASH if crashed else math.inf)
    for executor in executors:
        executor._wait_until_idle()
    sitehook.wait_for_gloo()
    failures = [executor._failure for executor in executors if executor._failure is not None]
    if crashed or any(failure in _raised_errors for failure in failures):
        return None
    for executor in executors:
        if executor._stream is not None and not failures:
            executor._stream.synchronize()
    return failures[0] if failures else None
