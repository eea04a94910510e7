"""Runs tasks one after another beside the training: on a thread, on a CUDA stream, or on both."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import nullcontext, suppress
from queue import SimpleQueue

import torch

from paceline import telemetry
from paceline._torch import patches
from paceline._torch.patches import Patches
from paceline.runtime import process

_SECONDS_TO_DRAIN_AFTER_A_CRASH = 2.0
_SECONDS_TO_BECOME_IDLE = 5.0
_SECONDS_FOR_GLOO = 0.02  # Its own threads free tensors too, under Python's lock, and cannot be joined.

_executors: "weakref.WeakSet[SerialExecutor]" = weakref.WeakSet()
_executor_streams: set[torch.cuda.Stream] = set()
_raised_errors: set[BaseException] = set()
_submitting = threading.RLock()


class DeviceEvent:
    """A point in the work of the CPU, or of a GPU's current stream."""

    __slots__ = ("_event", "_seconds", "stream")

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._event = None if self.stream is None else self.stream.record_event(torch.cuda.Event(enable_timing=True))

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both events must have passed."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        return float(earlier._event.elapsed_time(self._event)) / 1000

    def seconds_until_now(self) -> float:
        """Waits for a GPU to get through its current stream."""
        now = DeviceEvent(self.stream.device if self.stream is not None else torch.device("cpu"))
        if now._event is not None:
            now._event.synchronize()
        return now.seconds_since(self)

    def precede(self, stream: torch.cuda.Stream | None) -> None:
        """Make what is queued on `stream` from now on come after this event."""
        if stream is not None and self._event is not None:
            stream.wait_event(self._event)


class Work:
    """A handle on one task, like that of an asynchronous collective."""

    started: DeviceEvent
    ended: DeviceEvent

    def __init__(self, device: torch.device) -> None:
        self.submitted = DeviceEvent(device)
        self.future: futures.Future[None] = futures.Future()

    def is_done(self) -> bool:
        """Whether the task has succeeded, on the device too. Never waits."""
        return self.future.done() and self.future.exception() is None and self.ended.has_passed()

    def wait(self) -> None:
        """Whatever the caller does next sees the task's result. On a GPU the streams wait, and the host need not."""
        if not self.future.done():
            with telemetry.waiting():
                futures.wait([self.future])
        if (error := self.future.exception()) is not None:
            _raised_errors.add(error)
            raise error
        if (home := self.submitted.stream) is not None:
            # Only the first use of a tensor waits, so every stream that may read the result later must wait now.
            programs = (stream for stream in patches.cuda_streams - _executor_streams if stream.device == home.device)
            for stream in {home, torch.cuda.current_stream(home.device), *programs}:
                self.ended.precede(stream)


def finish_within(works: Iterable[Work], seconds: float) -> bool:
    """Whether the host's share of the tasks is over within `seconds`."""
    with telemetry.waiting():
        return not futures.wait([work.future for work in works], seconds).not_done


Task = Callable[[], object]
_Entry = tuple[Work, Task, str, Sequence[Work]]


class SerialExecutor:
    """Tasks run in the order submitted, each after all that its submitter had done. A failure fails all later ones."""

    def __init__(self, kind: str, device: torch.device, *, threaded: bool, number: int = 0) -> None:
        self._kind = kind
        self._device = device
        self._stream = None
        if device.type == "cuda":
            self._patches = Patches.shared()
            self._patches.track_cuda_streams()
            self._stream = torch.cuda.Stream(device, priority=-1)
            _executor_streams.add(self._stream)
        self._queue: SimpleQueue[_Entry | None] | None = SimpleQueue() if threaded else None
        self._unfinished: set[Work] = set()
        self._failure: BaseException | None = None
        self._is_closed = False
        if self._queue is not None:
            name = f"{telemetry.EXECUTOR_PREFIX}{kind} {number}"
            self._thread = threading.Thread(target=self._serve, args=(self._queue,), name=name, daemon=True)
            self._thread.start()
        _executors.add(self)

    def submit(self, task: Task, name: str = "", after: Sequence[Work] = ()) -> Work:
        work = Work(self._device)
        with _submitting:
            self._unfinished.add(work)
            if self._failure is not None:
                self.fail(self._failure)
            elif self._queue is None:
                self._run(work, task, name, after)
            else:
                self._queue.put((work, task, name, after))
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
        elif self._stream is not None:
            self._stream.synchronize()  # The tasks' tensors are about to be freed.

    def _wait_until_idle(self) -> None:
        """After its last task the thread still has that task's tensors to free, which it does inside torch."""
        if self._queue is None or self._failure or not all(work.future.done() for work in list(self._unfinished)):
            return
        if self._is_closed:
            self._thread.join(_SECONDS_TO_BECOME_IDLE)
        else:
            futures.wait([self.submit(lambda: None).future], _SECONDS_TO_BECOME_IDLE)

    def _serve(self, queue: "SimpleQueue[_Entry | None]") -> None:
        while entry := queue.get():
            self._run(*entry)
            del entry  # A task's tensors must not outlive it.

    def _run(self, work: Work, task: Task, name: str, after: Sequence[Work]) -> None:
        if self._failure is not None:
            return
        try:
            for earlier in after:
                earlier.future.result()
                earlier.ended.precede(self._stream)
            with (
                telemetry.span(self._kind, name),
                nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            ):
                work.submitted.precede(self._stream)
                work.started = DeviceEvent(self._device)
                task()
                work.ended = DeviceEvent(self._device)
        except Exception as error:
            self.fail(error)
        else:
            with suppress(futures.InvalidStateError):
                work.future.set_result(None)
            self._unfinished.discard(work)


def _unfinished() -> "list[futures.Future[None]]":
    return [work.future for executor in list(_executors) for work in list(executor._unfinished)]


def _finish_before_fork() -> None:
    """A forked child, such as a data loader's, has none of these threads, and would wait for their tasks for ever."""
    _submitting.acquire()
    futures.wait(_unfinished())


os.register_at_fork(before=_finish_before_fork, after_in_parent=_submitting.release, after_in_child=_submitting.release)


def drain() -> BaseException | None:
    """Finish every executor's tasks before the process ends, and return a failure that nobody has seen.

    The other ranks need this one's share of the last slices. After a crash they matter less than a prompt
    exit, but a thread that wakes while Python shuts down would turn the true exit status into an abort.
    """
    crashed = process.uncaught_exception() is not None
    executors = list(_executors)
    futures.wait(_unfinished(), _SECONDS_TO_DRAIN_AFTER_A_CRASH if crashed else None)
    for executor in executors:
        executor._wait_until_idle()
    time.sleep(_SECONDS_FOR_GLOO)
    failures = [executor._failure for executor in executors if executor._failure is not None]
    if crashed or any(failure in _raised_errors for failure in failures):
        return None
    for executor in executors:
        if executor._stream is not None and not failures:
            executor._stream.synchronize()
    return failures[0] if failures else None
