"""One thread for the arithmetic of many channels, since a thread's heap keeps the most memory that it has needed."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from paceline.runtime.scheduling import schedule_as_batch

Result = TypeVar("Result")
_Call = tuple[Callable[[], Any], Future[Any]]


class SharedThread:
    """It ends when this object is collected.

    The last step's exchange ends as Python exits, when a `ThreadPoolExecutor` takes no more work. A `SerialExecutor`
    takes none while a fork waits for the channels.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls,), name=f"paceline {name}", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def call(self, function: Callable[[], Result]) -> Result:
        """Waits for its turn, and returns or raises what `function` does."""
        future: Future[Result] = Future()
        self._calls.put((function, future))
        return future.result()


def _serve(calls: "SimpleQueue[_Call | None]") -> None:
    schedule_as_batch()
    while call := calls.get():
        _run(*call)
        del call  # A call's tensors must not outlive it.


def _run(function: Callable[[], Result], future: Future[Result]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
