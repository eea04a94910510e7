"""The agent's end of its connection to the launcher. No message is lost if that is interrupted, or made again.

The first connection is the agent's standard input and output. Later ones come through a Unix socket, from a relay that
the launcher starts on this host. The agent keeps each message until the launcher has confirmed it.
"""

from __future__ import annotations

import io
import math
import os
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO

from paceline.launch.agent import protocol

_QUEUED_MESSAGES = 8
_KEPT_BYTES = 128 << 20
_BACKLOG_SECONDS = 2.0  # What was sent during an outage has arrived this long after it.
_CREDENTIALS = struct.Struct("iII")


class Link:
    def __init__(self, on_request: Callable[[protocol.Message], None]) -> None:
        self.is_closed = False
        """The launcher has ended this agent, or has died."""
        self.is_replaced = False
        """The job has been restarted, and this host's new agent waits for this one to end."""
        self.drops_output = False
        """Whether output that cannot be kept is dropped, in place of blocking the worker."""
        self._on_request = on_request
        self._changed = threading.Condition()
        self._unsent: deque[bytes] = deque()
        self._unconfirmed: deque[bytes] = deque()
        self._kept_bytes = self._confirmed = 0
        self._last_request = -1
        self._stream: IO[bytes] | io.BufferedIOBase = sys.stdout.buffer
        self._is_writing = self._accepts = False
        self._last_heard, self._silence_ended = time.monotonic(), -math.inf

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_heard

    def open(self) -> None:
        os.write(1, b"\n" + protocol.READY_LINE)
        _start(self._write, self._stream)
        _start(self._read, sys.stdin.buffer, self._stream)

    def accept_connections(self, name: str) -> None:
        """Let the launcher connect again under `name`, once any earlier agent that has that name has ended."""
        with suppress(ConnectionError), connect(name) as earlier:
            earlier.sendall(protocol.encode({"kind": "replace"}))
            while earlier.recv(100):
                pass
        listener = socket.socket(socket.AF_UNIX)
        deadline = time.monotonic() + protocol.GRACE_SECONDS
        while not listener.getsockname():
            try:
                listener.bind(f"\0{name}")
            except OSError:  # An ending process closes its sockets one by one.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        listener.listen()
        self._accepts = True
        _start(self._accept, listener)

    def send(self, message: protocol.Message) -> None:
        """Output blocks while the launcher is slow. While it is absent, output is kept, so that training goes on."""
        line = protocol.encode(message)
        with self._changed:
            while message["kind"] == "output" and len(self._unsent) >= _QUEUED_MESSAGES:
                is_absent = self.is_closed or self.silent_seconds > protocol.QUIET_SECONDS
                if is_absent and self._kept_bytes < _KEPT_BYTES:
                    break
                if is_absent and self.drops_output:
                    return
                self._changed.wait(0.05)
            self._unsent.append(line)
            self._kept_bytes += len(line)
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait briefly for the last messages to be sent."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._unsent or self._is_writing), 0.5)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            _start(self._greet, listener.accept()[0])

    def _greet(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError):
            _require_same_user(connection)
            connection.sendall(b"\n" + protocol.READY_LINE)
            lines, stream = connection.makefile("rb"), connection.makefile("wb")
            message = protocol.decode(lines.readline())
            if message["kind"] == "replace":
                self.is_replaced = True
                threading.Event().wait()  # The connection must close only when this process ends.
            with self._changed:
                self._hear(message)
                self._unsent.extendleft(reversed(self._unconfirmed))
                self._unconfirmed.clear()
                self._stream = stream
                self._changed.notify_all()
            _start(self._write, stream)
            self._read(lines, stream)

    def _read(self, lines: Iterable[bytes], stream: object) -> None:
        with suppress(OSError, ValueError):  # The connection may end in the middle of a line.
            for line in lines:
                with self._changed:
                    self._hear(protocol.decode(line))
        # ssh closes a connection that has been silent, and the launcher then makes another.
        was_silent = self.silent_seconds > protocol.QUIET_SECONDS
        follows_outage = was_silent or time.monotonic() - self._silence_ended < _BACKLOG_SECONDS
        if stream is self._stream and not (self._accepts and follows_outage):
            self.is_closed = True

    def _hear(self, message: protocol.Message) -> None:
        if self.silent_seconds > protocol.QUIET_SECONDS:
            self._silence_ended = time.monotonic()
        self._last_heard = time.monotonic()
        if message["kind"] == "heartbeat":
            while self._confirmed < message["received"]:
                self._kept_bytes -= len(self._unconfirmed.popleft())
                self._confirmed += 1
        elif message["kind"] == "end":
            self.is_closed = True
        elif message["id"] > self._last_request:  # The launcher repeats its requests on a new connection.
            self._last_request = message["id"]
            _start(self._on_request, message)

    def _write(self, stream: IO[bytes]) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._unsent or stream is not self._stream)
                if stream is not self._stream:
                    return
                self._unconfirmed.append(line := self._unsent.popleft())
                self._is_writing = True
            try:
                stream.write(line)
                stream.flush()
            except OSError:
                return


def relay(name: str) -> None:
    """Join standard input and output to the agent that accepts connections under `name`."""
    try:
        agent = connect(name)
    except ConnectionError:
        sys.exit(protocol.AGENT_GONE)

    def pass_input_on() -> None:
        with suppress(OSError):
            for line in sys.stdin.buffer:
                agent.sendall(line)
            agent.shutdown(socket.SHUT_WR)

    _start(pass_input_on)
    with suppress(OSError):
        while data := agent.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    os._exit(0)  # The other thread holds the lock on stdin.


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{name}")
    _require_same_user(connection)
    return connection


def _require_same_user(connection: socket.socket) -> None:
    """A socket in the abstract namespace has no file, and so no permissions."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise ConnectionError("another user's process is at the other end")


def _start(task: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=task, args=arguments, daemon=True).start()
