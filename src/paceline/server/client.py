"""A worker's connection to the job's servers, and the requests that it can make."""

import itertools
import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import zmq
from torch import Tensor
from zmq.utils.monitor import recv_monitor_message

from paceline.errors import InputError, PacelineError, PeerLostError
from paceline.server.server import STALL_NOTICE_SECONDS, user_name
from paceline.server.sums import split_residuals, to_frames
from paceline.server.wire import (
    MAX_FRAME_BYTES,
    Header,
    Message,
    Outgoing,
    Payload,
    PrioritySocket,
    as_bytes,
    as_tensor,
    dtype_name,
    peer_timeout_seconds,
)

_SHUTDOWN_SECONDS = 5.0
_STALL_SECONDS = 20.0
_NEVER_MILLISECONDS = 2**30
_FAILURE_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
Result = TypeVar("Result")


class ServerAddress(NamedTuple):
    name: str
    endpoint: str
    token: str


class Call(NamedTuple):
    """A request to a server. Exactly one callback runs, usually on the connection's thread, and must not block."""

    server: int
    header: Header
    payloads: Sequence[Payload]
    on_reply: Callable[[Header, list[zmq.Frame]], None]
    on_error: Callable[[Exception], None]


class Connection:
    """The sockets to all servers, and their thread. Once a server or worker is lost, all calls fail for good."""

    def __init__(self, rank: int, world_size: int, servers: Sequence[ServerAddress]) -> None:
        self.last_reply_time = time.monotonic()
        self._rank, self._servers = rank, servers
        self._context = zmq.Context()
        self._socket = PrioritySocket(self._context, shared_queue=True)
        self._monitor = self._socket.router.get_monitor_socket(_FAILURE_EVENTS)
        self._connected = set(range(len(servers)))
        self._submitted: deque[tuple[Iterable[Call], float]] = deque()
        self._pending_calls: dict[int, Call] = {}
        self._ids = itertools.count()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        self._wakeup_pending = False
        self._lock = threading.RLock()  # reentrant, since the garbage collector may submit a call
        self._error: str | None = None
        self._error_type = PacelineError
        self._failure: str | None = None
        self._connect(user_name(rank, world_size))
        self._thread = threading.Thread(target=self._run, name="paceline client", daemon=True)
        self._thread.start()

    def submit(self, calls: Iterable[Call], priority: float = 0) -> None:
        """Send calls in order of priority, or at once if they have no payloads. Thread-safe.

        Each is taken from `calls` only when it is next. Thousands of waiting objects would soon make Python's garbage
        collector search the whole process, which takes a tenth of a second once torch is imported.
        """
        with self._lock:
            if self._error is None:
                self._submitted.append((calls, priority))
                self._wake()
                return
        for call in calls:
            call.on_error(self._error_type(self._error))

    def check(self) -> None:
        if self._error is not None:
            raise self._error_type(self._error)

    def close(self, failure: str | None = None) -> None:
        """Disconnect. With a `failure`, the servers end the job and give every worker that reason."""
        self._end(f"rank {self._rank} has left the job.", failure)
        self._thread.join()

    def _connect(self, name: str) -> None:
        socket = self._socket.router
        socket.connect_timeout = peer_timeout_seconds() * 1000
        # Never reconnect, because messages may have been lost. Disabling reconnection would drop unread messages.
        socket.reconnect_ivl = _NEVER_MILLISECONDS
        for index, server in enumerate(self._servers):
            socket.plain_username, socket.plain_password = name.encode(), server.token.encode()
            socket.connect_routing_id = _routing_id(index)
            socket.ipv6 = "[" in server.endpoint
            socket.connect(server.endpoint)

    def _wake(self) -> None:
        if not self._wakeup_pending:
            self._wakeup_pending = True
            os.write(self._wakeup_writer, b"!")

    def _end(self, error: str, failure: str | None, error_type: type[PacelineError] = PacelineError) -> None:
        with self._lock:
            if self._error is None:
                self._error_type, self._error, self._failure = error_type, error, failure
                self._wake()

    def _fail(self, reason: str) -> None:
        self._end(f"rank {self._rank} lost its connection to the job: {reason}", reason, PeerLostError)

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket.router, self._monitor, self._wakeup_reader):
            poller.register(source, zmq.POLLIN)
        try:
            while self._error is None:
                self._poll(poller, None)
        except Exception as error:
            self._fail(f"rank {self._rank} failed to communicate with the servers: {error!r}")
            raise
        finally:
            self._fail_calls()
            with suppress(zmq.ZMQError):
                self._disconnect(poller)
            self._context.destroy(linger=0)
            os.close(self._wakeup_reader)
            os.close(self._wakeup_writer)

    def _poll(self, poller: zmq.Poller, timeout_milliseconds: int | None) -> None:
        ready = dict(poller.poll(timeout_milliseconds))
        if self._wakeup_reader in ready:
            os.read(self._wakeup_reader, 64)
            self._wakeup_pending = False
        self._enqueue_submitted()
        self._socket.flush()
        for message in self._socket.receive():
            self._deliver(message)
            self._enqueue_submitted()
        if self._monitor in ready:  # Check this last, because a server may send its reason before it closes.
            event = recv_monitor_message(self._monitor)
            self._server_lost(event["endpoint"].decode(), event["event"])

    def _enqueue_submitted(self) -> None:
        while self._submitted:
            calls, priority = self._submitted.popleft()
            self._socket.enqueue_all(map(self._begin, calls), priority)
            # Otherwise what fills the windows would depend on when this thread wakes, and differ between the workers.
            self._socket.flush()

    def _begin(self, call: Call) -> Outgoing:
        number = next(self._ids)
        self._pending_calls[number] = call
        return _routing_id(call.server), call.header | {"id": number}, call.payloads

    def _deliver(self, message: Message) -> None:
        header = message.header()
        if "failure" in header:
            self._fail(header["failure"])
        elif call := self._pending_calls.pop(header["id"], None):
            if call.header["op"] not in ("hello", "stalled"):
                self.last_reply_time = time.monotonic()
            try:
                if "refused" in header:
                    self.check()  # After a failure, the failure is the error to show.
                    raise (PeerLostError if header.get("peer_lost") else PacelineError)(header["refused"])
                call.on_reply(header, message.frames)
            except Exception as error:
                call.on_error(error)

    def _server_lost(self, endpoint: str, event: int) -> None:
        index, server = next((i, server) for i, server in enumerate(self._servers) if server.endpoint == endpoint)
        self._connected.discard(index)
        where = f"{server.name} at {endpoint.removeprefix('tcp://')}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            fix = "Give every process of the job the same PACELINE_SECRET, and every worker its own RANK."
            self._end(f"{where} refused rank {self._rank}. {fix}", None)
        elif event == zmq.EVENT_CONNECT_RETRIED:
            self._fail(f"rank {self._rank} cannot reach {where}. It has died, or a firewall blocks that port.")
        else:
            self._fail(f"{where} has died, or has been cut off from rank {self._rank} for {peer_timeout_seconds()} s.")

    def _fail_calls(self) -> None:
        self._socket.drop_queued()
        calls = [*self._pending_calls.values(), *(call for unsent, _ in self._submitted for call in unsent)]
        self._pending_calls.clear()
        self._submitted.clear()
        for call in calls:
            call.on_error(self._error_type(self._error))

    def _disconnect(self, poller: zmq.Poller) -> None:
        # Closing before the reply could reset the connection, which the server would treat as a crash.
        def leave_call(server: int) -> Call:
            header = {"op": "leave", "failure": self._failure}
            return Call(server, header, (), lambda *_: self._connected.discard(server), lambda _: None)

        for server in self._connected:
            self._socket.enqueue(*self._begin(leave_call(server)))
        deadline = time.monotonic() + (_SHUTDOWN_SECONDS if self._failure else peer_timeout_seconds())
        while self._connected and (seconds := deadline - time.monotonic()) > 0:
            self._poll(poller, math.ceil(seconds * 1000))


def _routing_id(server: int) -> bytes:
    return b"server %d" % server


class Client:
    """A thread-safe client. Its futures complete on the connection's thread, so their callbacks must not block."""

    def __init__(self, rank: int, world_size: int, servers: Sequence[ServerAddress]) -> None:
        self.rank, self.world_size, self.server_count = rank, world_size, len(servers)
        self.connection = Connection(rank, world_size, servers)
        self._unfinished: set[Future[Any]] = set()
        for hello in [self.request(server, {"op": "hello"}) for server in range(len(servers))]:
            hello.result()

    def sum(
        self,
        key: str,
        server: int,
        values: Tensor,
        *,
        position: int,
        contributors: int,
        codec: str = "none",
        residual_scale: float = 1.0,
        priority: float = 0,
    ) -> Future[None]:
        """Replace `values` by their sum over all contributors, which are added in order of `position`.

        A key can have only one sum in progress. With a codec, `values` is an encoded message, and the server keeps the
        key's residual, which it first multiplies by `residual_scale`. Requests with a higher priority are sent first.
        """
        if not values.is_cpu or not values.is_contiguous() or values.nbytes > MAX_FRAME_BYTES:
            raise InputError(
                f"the sum {key!r} needs a contiguous CPU tensor of at most {MAX_FRAME_BYTES} bytes, "
                f"but got {values.nbytes} bytes on {values.device} with strides {values.stride()}."
            )
        header: Header = {"op": "sum", "key": key, "position": position, "contributors": contributors}
        header |= {
            "dtype": dtype_name(values.dtype),
            "codec": codec,
            "residual_scale": float(residual_scale),
            "priority": float(priority),
        }
        memory = as_bytes(values)
        return self._call(server, header, [memory], lambda _, frames: np.copyto(memory, frames[0].buffer))

    def save_residuals(self, server: int, prefix: str) -> dict[str, Tensor]:
        """Fetch the server's residuals for the keys that start with `prefix`. The result's keys omit the prefix."""

        def read(header: Header, frames: list[zmq.Frame]) -> dict[str, Tensor]:
            return split_residuals(header["sizes"], [as_tensor(frame, torch.float32) for frame in frames])

        return self._call(server, {"op": "save_residuals", "prefix": prefix}, (), read).result()

    def load_residuals(self, server: int, prefix: str, residuals: Mapping[str, Tensor]) -> None:
        """Replace all of the server's residuals whose keys start with `prefix`."""
        sizes = {key: len(values) for key, values in residuals.items()}
        payloads = [part for values in residuals.values() for part in to_frames(values.float().cpu().contiguous())]
        self.request(server, {"op": "load_residuals", "prefix": prefix, "sizes": sizes}, payloads).result()

    def barrier(self, value: Any) -> Future[list[tuple[int, Any]]]:
        """Wait for all workers. The result lists each distinct `value` with the lowest rank that gave it, by rank."""
        header = {"op": "barrier", "value": json.dumps(value)}
        return self._call(0, header, (), lambda reply, _: [(r, json.loads(text)) for r, text in reply["values"]])

    def request(self, server: int, header: Header, payloads: Sequence[Payload] = ()) -> Future[Header]:
        return self._call(server, header, payloads, lambda reply, _: reply)

    def new_future(self) -> Future[Any]:
        """Create a future that this worker waits for before it leaves the job."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def wait(self, future: Future[Result], awaited: str) -> Result:
        """Block until `future` is done, and raise if all workers turn out to be waiting for each other."""
        in_contact_since, probes = time.monotonic(), list[Future[Header]]()
        while not future.done() and not wait([future], STALL_NOTICE_SECONDS).done:
            if not all(probe.done() for probe in probes):  # A reply may be in transit for as long as an outage lasts.
                in_contact_since = time.monotonic()
                continue
            probes = [self.request(server, {"op": "hello"}) for server in range(self.server_count)]
            if time.monotonic() - max(in_contact_since, self.connection.last_reply_time) > _STALL_SECONDS:
                self.request(0, {"op": "stalled", "awaited": awaited})
        return future.result()

    def close(self, failure: str | None = None) -> None:
        """Leave the job: immediately after a `failure`, and otherwise once all requests have their replies."""
        for future in () if failure else self._unfinished.copy():
            with suppress(PacelineError):
                self.wait(future, "its last requests, as it exits")
        self.connection.close(failure)

    def _call(
        self,
        server: int,
        header: Header,
        payloads: Sequence[Payload],
        read: Callable[[Header, list[zmq.Frame]], Result],
    ) -> Future[Result]:
        if not 0 <= server < self.server_count:
            raise InputError(f"`server` must be below this job's {self.server_count} servers, but got {server}.")
        future = self.new_future()
        call = Call(server, header, payloads, lambda *reply: future.set_result(read(*reply)), future.set_exception)
        self.connection.submit([call], header.get("priority", 0))
        return future
