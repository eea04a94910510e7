"""The order of one worker's operations on one key of a distributed store."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import zmq

from paceline.errors import PacelineError
from paceline.server import Client
from paceline.server.client import Call
from paceline.server.wire import Header, Payload

_BACKLOG_BYTES = 2**26
_BACKLOG_PAUSE_SECONDS = 5.0

OnReply = Callable[[Header, list[zmq.Frame]], None]


class SliceRequest(NamedTuple):
    """An operation's request for one slice."""

    server: int
    header: Header
    payloads: Sequence[Payload]
    on_reply: OnReply


class Requests(NamedTuple):
    """All of one operation's."""

    each: Iterable[SliceRequest]
    """Is read on the connection's thread, as they are sent."""
    length: int
    priority: float = 0


@dataclass(eq=False)
class _Operation:
    requests: Requests
    writes: bool
    reads: bool
    future: Future[None]
    pending_replies: int
    staged: Future[None] | None
    """Done once the payloads have come from a GPU."""


class KeyQueue:
    """Keeps one worker's operations on one key in order, although their slices are sent by priority.

    At most one write and the read that follows it are in progress at a time, which bounds the servers' memory.
    """

    def __init__(self, client: Client, value_bytes: int) -> None:
        self.pushes = 0
        self._client = client
        self._max_backlog = max(2, _BACKLOG_BYTES // max(value_bytes, 1))
        self._lock = threading.RLock()
        self._waiting: deque[_Operation] = deque()
        self._running: list[_Operation] = []
        self._waiting_writes = 0
        self._timed_out: Future[None] | None = None
        self._error: Exception | None = None

    def add(self, requests: Requests, *, writes: bool, reads: bool, staged: Future[None] | None = None) -> Future[None]:
        with self._lock:
            if self._error:  # It may come from a push that nobody waited for.
                raise PacelineError(str(self._error)) from self._error
            operation = _Operation(requests, writes, reads, self._client.new_future(), requests.length, staged)
            if not requests.length:
                operation.future.set_result(None)
                return operation.future
            self._waiting.append(operation)
            self._waiting_writes += writes
            self._advance()
        if staged is not None:
            staged.add_done_callback(self._on_staged)
        return operation.future

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not self._running and not self._waiting

    def unfinished(self) -> list[Future[None]]:
        with self._lock:
            return [operation.future for operation in (*self._running, *self._waiting)]

    def throttle(self) -> None:
        """Make a worker that is far ahead wait for its oldest operation.

        The wait has a timeout, because the other workers may themselves be waiting for this worker's next key.
        """
        with self._lock:
            oldest = self._running[0].future if self._waiting_writes > self._max_backlog and self._running else None
        if oldest and oldest is not self._timed_out and not wait([oldest], _BACKLOG_PAUSE_SECONDS).done:
            self._timed_out = oldest

    def _advance(self) -> None:
        while self._waiting and self._may_start(self._waiting[0]):
            operation = self._waiting.popleft()
            self._waiting_writes -= operation.writes
            self._running.append(operation)
            calls = map(partial(self._make_call, operation), operation.requests.each)
            self._client.connection.submit(calls, operation.requests.priority)

    def _make_call(self, operation: _Operation, request: SliceRequest) -> Call:
        on_reply = partial(self._on_reply, operation, request.on_reply)
        return Call(request.server, request.header, request.payloads, on_reply, self._fail)

    def _may_start(self, operation: _Operation) -> bool:
        if (staged := operation.staged) is not None and not (staged.done() and staged.exception() is None):
            return False
        return not any(operation.writes or running.reads for running in self._running)

    def _on_staged(self, staged: Future[None]) -> None:
        if isinstance(error := staged.exception(), Exception):
            self._fail(error)
        with self._lock:
            self._advance()

    def _on_reply(self, operation: _Operation, on_reply: OnReply, header: Header, frames: list[zmq.Frame]) -> None:
        with self._lock:
            if self._error:  # The caller has seen the error, and may be reusing its tensors.
                return
            on_reply(header, frames)
            operation.pending_replies -= 1
            if not operation.pending_replies:
                self._running.remove(operation)
                self._advance()
                operation.future.set_result(None)

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
            futures = self.unfinished()
            self._running.clear()
            self._waiting.clear()
        for future in futures:
            future.set_exception(error)
