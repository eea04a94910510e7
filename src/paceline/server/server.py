"""The server: one thread that admits workers, dispatches their requests, and detects lost workers and deadlocks."""

import hashlib
import hmac
import math
import re
import socket
import time
from collections.abc import Callable
from typing import Any

import zmq

from paceline import log
from paceline.errors import PeerLostError
from paceline.server.slices import Stores
from paceline.server.sums import Sums
from paceline.server.wire import MAX_FRAME_BYTES, Message, PrioritySocket, Request, endpoint, peer_timeout_seconds

_PEER_CHECK_SECONDS = 0.5
_SHUTDOWN_SECONDS = 3.0  # so that workers receive the reason for a failure before the connection closes
STALL_NOTICE_SECONDS = 2.0

_MAX_WARNINGS = 10


class Server:
    """Starts listening when it is created, and serves one job in `run`."""

    def __init__(self, name: str, host: str) -> None:
        self._name = name
        self._context = zmq.Context()
        self._authenticator = Authenticator(self._context)
        self._socket = PrioritySocket(self._context)
        listener = self._socket.router
        listener.plain_server = True
        listener.maxmsgsize = MAX_FRAME_BYTES
        listener.backlog = socket.SOMAXCONN
        listener.ipv6 = ":" in host
        listener.bind(endpoint(host, "*"))
        self.port = int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._handlers: dict[str, Callable[[Request], None]] = {}
        self._world_size = 0
        self._ranks: dict[bytes, int] = {}
        self._departed: set[int] = set()
        self._failure: str | None = None
        self._shutdown_time = math.inf

    def run(self, expected_hash: Callable[[int, int], str], rendezvous: socket.socket | None = None) -> None:
        """Serve until every worker has left, and raise if one was lost.

        `rendezvous` is a connection to the job's TCPStore. Once it closes, no more workers are expected.
        """
        poller = zmq.Poller()
        for source in filter(None, (self._authenticator.socket, self._socket.router, rendezvous)):
            poller.register(source, zmq.POLLIN)
        next_peer_check, expecting = 0.0, True
        try:
            while not self._is_finished(expecting):
                ready = dict(poller.poll(int(_PEER_CHECK_SECONDS * 1000)))
                if self._authenticator.socket in ready:
                    self._authenticator.authenticate(expected_hash)
                for message in self._socket.receive():
                    self._handle(message)
                if rendezvous and rendezvous.fileno() in ready:
                    poller.unregister(rendezvous)
                    expecting = False
                if time.monotonic() >= next_peer_check:
                    next_peer_check = time.monotonic() + _PEER_CHECK_SECONDS
                    self._check_peers(expecting)
                self._socket.flush()
        finally:
            self._context.destroy(linger=1000)
        if self._failure:
            raise PeerLostError(f"{self._name} lost its connection to the job: {self._failure}")

    def _is_finished(self, expecting: bool) -> bool:
        if time.monotonic() > self._shutdown_time:
            return True
        all_joined = 0 < self._world_size == len(self._ranks)
        return (all_joined or not expecting) and self._departed.issuperset(self._ranks.values())

    def _handle(self, message: Message) -> None:
        if message.peer not in self._ranks:
            self._register(message)
        rank = self._ranks[message.peer]
        try:
            header = message.header()
            header = header | {"id": int(header["id"]), "priority": float(header.get("priority", 0))}
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            log.warning(f"{self._name} ignored a malformed message from rank {rank}.")
            return
        request = Request(self._socket, message.peer, rank, header, message.frames)
        try:
            self._handlers[header["op"]](request)
        except (ValueError, TypeError, LookupError) as error:
            request.refuse(f"{self._name} refused the request {header.get('op')!r} of rank {rank}: {error!r}")
        except (RuntimeError, MemoryError) as error:  # Other workers may be waiting for this request's result.
            self._fail(f"{self._name} could not carry out the request {header['op']!r} of rank {rank}: {error}")

    def _register(self, message: Message) -> None:
        self._ranks[message.peer], world_size = parse_user_name(str(message.head.get("User-Id")))
        if self._failure:
            self._socket.enqueue(message.peer, {"failure": self._failure})
        if self._world_size:
            return
        self._world_size = world_size
        self._sums = Sums(world_size, self._departed)
        self._stores = Stores(world_size, self._departed)
        self._barriers = Barriers(world_size, self._departed)
        self._handlers = {
            "hello": Request.reply,
            "leave": self._leave,
            "stalled": self._look_for_deadlock,
            "barrier": self._barriers.barrier,
            "fetch_add": self._stores.fetch_add,
            "sum": self._sums.contribute,
            "save_residuals": self._sums.save_residuals,
            "load_residuals": self._sums.load_residuals,
            "init": self._stores.init,
            **dict.fromkeys(("push", "pull", "rows", "save"), self._stores.push_or_read),
            "load": self._stores.load,
            "release": self._stores.release,
        }

    def _leave(self, request: Request) -> None:
        if request.header["failure"]:
            self._fail(request.header["failure"])
        self._record_departure({request.rank})
        request.reply()

    def _look_for_deadlock(self, request: Request) -> None:
        if deadlock := self._barriers.record_stall(request):
            self._fail(deadlock)

    def _check_peers(self, expecting: bool) -> None:
        for peer, rank in self._ranks.items():
            if rank not in self._departed and not self._socket.is_connected(peer):
                seconds = peer_timeout_seconds()
                self._fail(f"rank {rank} has died, or has been cut off from {self._name} for {seconds} s.")
                self._departed.add(rank)
        if not expecting and (absent := set(range(self._world_size)) - set(self._ranks.values()) - self._departed):
            self._record_departure(absent)

    def _record_departure(self, ranks: set[int]) -> None:
        self._departed.update(ranks)
        for part in (self._sums, self._stores, self._barriers):
            part.on_departure()

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure, self._shutdown_time = reason, time.monotonic() + _SHUTDOWN_SECONDS
            for peer in self._ranks:
                self._socket.enqueue(peer, {"failure": reason})


class Barriers:
    """Barriers between the workers, and deadlock detection. Workers use those of server 0."""

    def __init__(self, world_size: int, departed: set[int]) -> None:
        self._world_size, self._departed = world_size, departed
        self._arrived: dict[int, Request] = {}
        self._stalls: dict[int, tuple[float, str]] = {}
        self._last_reports: dict[int, float] = {}

    def barrier(self, request: Request) -> None:
        """Once all workers have arrived, send each the distinct values, with the lowest rank that gave each value."""
        if request.rank in self._arrived:
            raise ValueError("two threads of one worker are in collective calls at the same time")
        self._arrived[request.rank] = request
        if len(self._arrived) < self._world_size:
            self.on_departure()
            return
        arrived, self._arrived = self._arrived, {}
        values = {arrived[rank].header["value"]: rank for rank in reversed(range(self._world_size))}
        for waiting in arrived.values():
            waiting.reply({"values": sorted((rank, value) for value, rank in values.items())})

    def record_stall(self, request: Request) -> str | None:
        """Record that a worker has had no reply for a long time. If that is true of all, describe the deadlock."""
        now, previous = time.monotonic(), self._last_reports.get(request.rank, -math.inf)
        self._last_reports[request.rank] = now
        if now - previous < 2 * STALL_NOTICE_SECONDS:  # A lone report may have been held up by an outage.
            self._stalls[request.rank] = now, request.header["awaited"]
        request.reply()
        recent = {rank: what for rank, (when, what) in self._stalls.items() if now - when < 2 * STALL_NOTICE_SECONDS}
        if len(recent.keys() | self._departed) < self._world_size:
            return None
        first_ranks = {recent[rank]: rank for rank in sorted(recent, reverse=True)}
        waits = "; ".join(f"rank {rank} waits for {what}" for what, rank in reversed(first_ranks.items()))
        return (
            f"the workers are waiting for each other: {waits}. A key can be pulled only after every worker has pushed "
            "it. Run the same number of steps on all workers, and use async_op=True if their keys' orders differ."
        )

    def on_departure(self) -> None:
        if absent := self._departed - self._arrived.keys():
            arrived, self._arrived = self._arrived, {}
            for waiting in arrived.values():
                waiting.refuse_peer_left(min(absent), "the other workers")


def sign(secret: str, *words: object) -> str:
    return hmac.new(secret.encode(errors="surrogateescape"), repr(words).encode(), "sha256").hexdigest()


def make_token(secret: str, challenge: str, rank: int, world_size: int) -> str:
    return sign(secret, "token", challenge, rank, world_size)


def token_hash(token: str) -> str:
    """A value that can be published, and with which a server can recognize the token."""
    return hashlib.sha256(token.encode()).hexdigest()


def user_name(rank: int, world_size: int) -> str:
    return f"{rank}/{world_size}"


def parse_user_name(name: str) -> tuple[int, int]:
    rank, world_size = name.split("/")
    return int(rank), int(world_size)


class Authenticator:
    """Answers the authentication requests (ZAP, ZeroMQ RFC 27) of a context's sockets. The job's secret is never sent.

    A server announces a random challenge. A worker presents a token: an HMAC of that challenge, its rank and the world
    size. A token admits one connection to one server. It is checked in ZeroMQ's handshake, so no message from an
    unauthenticated peer reaches the server's request handlers.
    """

    def __init__(self, context: zmq.Context[Any]) -> None:
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind("inproc://zeromq.zap.01")
        self._admitted: set[int] = set()
        self._world_size: int | None = None
        self._refusals = 0

    def authenticate(self, expected_hash: Callable[[int, int], str]) -> None:
        version, sequence, _domain, address, _identity, _mechanism, *credentials = self.socket.recv_multipart()
        name, token = (word.decode(errors="replace") for word in credentials)
        if self._admit(name, token, expected_hash):
            self.socket.send_multipart([version, sequence, b"200", b"", name.encode(), b""])
            return
        self.socket.send_multipart([version, sequence, b"400", b"", b"", b""])
        self._refusals += 1
        if self._refusals <= _MAX_WARNINGS:
            log.warning(f"a server refused a connection from {address.decode()}: its token is invalid or already used.")

    def _admit(self, name: str, token: str, expected_hash: Callable[[int, int], str]) -> bool:
        if not re.fullmatch("[0-9]+/[0-9]+", name):
            return False
        # A launched worker may start several ranks, so only the workers know the world size.
        rank, world_size = parse_user_name(name)
        if rank >= world_size or rank in self._admitted or self._world_size not in (None, world_size):
            return False
        if not hmac.compare_digest(token_hash(token), expected_hash(rank, world_size)):
            return False
        self._admitted.add(rank)
        self._world_size = world_size
        return True
