"""Messages over one ZeroMQ socket: a JSON header and raw frames, sent to each peer in order of priority.

Data that ZeroMQ or the kernel holds cannot be overtaken by a more urgent message. A peer is therefore sent only a small
window of bytes beyond those that it has confirmed, and all other messages wait in a priority queue.
"""

import heapq
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import zmq
from torch import Tensor

from paceline.errors import InputError
from paceline.runtime.sitehook import OUTAGE_VARIABLE

MAX_FRAME_BYTES = 16 * 2**20

_UNSUPERVISED_SECONDS = 20
_LONGEST_RETRANSMISSION_SECONDS = 120
_WINDOW_BYTES = 2**20
_MESSAGES_PER_POLL = 64  # so that a flood of messages cannot keep the thread from its other work
_HEARTBEAT_MILLISECONDS = 2000
# Every header starts with the number of payload bytes that its sender has received since its previous header.
_CONFIRMED = struct.Struct("<Q")
SHARED_BUFFER_BYTES = 8192  # ZeroMQ leaves smaller frames in its read buffer, where they may be unaligned.
_MORE, _NO_WAIT = int(zmq.SNDMORE), int(zmq.NOBLOCK)

Header = dict[str, Any]
Payload = np.ndarray | zmq.Frame  # flat bytes


def peer_timeout_seconds() -> int:
    """How long a peer may be silent. Under `paceline launch`, which names a silent host, that outlasts an outage."""
    if not (text := os.environ.get(OUTAGE_VARIABLE)):
        return _UNSUPERVISED_SECONDS
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text.strip()):
        raise InputError(f"{OUTAGE_VARIABLE} must be a number of seconds, but got {text!r}.")
    # TCP doubles its pause after each lost packet, so it may resume only that long after the link has.
    outage = float(text)
    return max(_UNSUPERVISED_SECONDS, math.ceil(outage + min(outage, _LONGEST_RETRANSMISSION_SECONDS)))


class Message(NamedTuple):
    peer: bytes
    head: zmq.Frame
    frames: list[zmq.Frame]

    def header(self) -> Header:
        header: Header = json.loads(self.head.bytes[_CONFIRMED.size :])
        return header


Outgoing = tuple[bytes, Header, Sequence[Payload]]
"""A message's peer, header and payloads."""


class _QueuedMessage(NamedTuple):
    sort_key: tuple[float, int]  # the smallest is sent first
    peer: bytes
    header: Header
    payloads: Sequence[Payload]
    following: Iterator[Outgoing]


@dataclass
class _Peer:
    queue: list[_QueuedMessage]
    unconfirmed_bytes: int = 0
    arrived_bytes: int = 0


class PrioritySocket:
    """A ROUTER socket and its send queues, for use by one thread. Messages to a disconnected peer are dropped.

    With `shared_queue`, a peer whose window is full holds up the messages to all others. Workers need this: a server
    replies only once all workers have sent a slice, so a connection that runs ahead takes bandwidth from a needed one.
    """

    def __init__(self, context: zmq.Context[Any], *, shared_queue: bool = False) -> None:
        self.router = context.socket(zmq.ROUTER)
        self.router.router_mandatory = True
        self.router.linger = 0
        # The window already bounds ZeroMQ's queues, and a full queue would hold up the heartbeats.
        self.router.sndhwm = self.router.rcvhwm = 0
        # ZeroMQ's own thread handles heartbeats, so a long computation that holds the GIL does not cause a timeout.
        self.router.heartbeat_ivl = _HEARTBEAT_MILLISECONDS
        self.router.heartbeat_timeout = peer_timeout_seconds() * 1000
        # A connection that is cut in the middle of a message never sends its next heartbeat.
        self.router.tcp_maxrt = peer_timeout_seconds() * 1000
        self._peers: dict[bytes, _Peer] = {}
        self._shared_queue: list[_QueuedMessage] | None = [] if shared_queue else None
        self._to_flush: set[bytes] = set()
        self._order = itertools.count()

    def enqueue(self, peer: bytes, header: Header, payloads: Sequence[Payload] = (), priority: float = 0) -> None:
        """Queue a message, or send it now if it has no payloads. Payloads must not change until they have arrived."""
        self.enqueue_all([(peer, header, payloads)], priority)

    def enqueue_all(self, messages: Iterable[Outgoing], priority: float) -> None:
        """Like `enqueue`, but each message is taken from the iterable only once the one before it has been sent."""
        self._queue_next((-priority, next(self._order)), iter(messages))

    def drop_queued(self) -> None:
        """Iterables are run to their end, so that their owners hear of every message."""
        for peer in self._peers.values():
            while peer.queue:
                list(peer.queue.pop().following)

    def flush(self) -> None:
        """Send all that the windows allow, most urgent first."""
        while self._to_flush:
            name = self._to_flush.pop()
            peer = self._peers[name]
            while peer.queue and self._peers[peer.queue[0].peer].unconfirmed_bytes < _WINDOW_BYTES:
                queued = heapq.heappop(peer.queue)
                self._send(queued.peer, queued.header, queued.payloads)
                self._queue_next(queued.sort_key, queued.following)
            if peer.arrived_bytes >= _WINDOW_BYTES // 2:
                self._send(name, None, ())

    def receive(self) -> Iterator[Message]:
        """Yield a batch of received messages. Flushing after each keeps the link busy while the caller works."""
        for _ in range(_MESSAGES_PER_POLL):
            try:
                name = self.router.recv(_NO_WAIT)
            except zmq.Again:
                return
            frames = [self.router.recv(copy=False)]
            while frames[-1].more:
                frames.append(self.router.recv(copy=False))
            head = frames.pop(0)
            peer = self._mark_for_flush(name)
            peer.arrived_bytes += sum(map(len, frames))
            if len(head) >= _CONFIRMED.size:
                peer.unconfirmed_bytes -= _CONFIRMED.unpack_from(head.bytes)[0]
            if len(head) > _CONFIRMED.size:
                yield Message(name, head, frames)
            self.flush()

    def is_connected(self, peer: bytes) -> bool:
        """Whether a peer that connected to this socket still has its end open and answers heartbeats."""
        return self._send(peer, None, ())

    def _queue_next(self, sort_key: tuple[float, int], messages: Iterator[Outgoing]) -> None:
        for peer, header, payloads in messages:
            if payloads:
                queued = _QueuedMessage(sort_key, peer, header, payloads, messages)
                heapq.heappush(self._mark_for_flush(peer).queue, queued)
                return
            self._send(peer, header, ())

    def _mark_for_flush(self, name: bytes) -> _Peer:
        self._to_flush.add(name)
        return self._peer(name)

    def _peer(self, name: bytes) -> _Peer:
        if name not in self._peers:
            self._peers[name] = _Peer([] if self._shared_queue is None else self._shared_queue)
        return self._peers[name]

    def _send(self, name: bytes, header: Header | None, payloads: Sequence[Payload]) -> bool:
        peer = self._peer(name)
        head = _CONFIRMED.pack(peer.arrived_bytes) + (b"" if header is None else json.dumps(header).encode())
        try:
            self.router.send(name, _MORE)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # EAGAIN means that the connection is closing.
                raise
            return False
        *leading, last = head, *payloads
        for buffer in leading:
            self.router.send(buffer, _MORE, copy=False)
        self.router.send(last, copy=False)
        peer.arrived_bytes = 0
        peer.unconfirmed_bytes += sum(map(len, payloads))
        return True


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def as_bytes(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous CPU tensor, as a flat NumPy array of bytes."""
    # Not `view(-1)`, which may leave a single value with any stride.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def as_tensor(frame: zmq.Frame, dtype: torch.dtype) -> Tensor:
    """The values in a frame. The tensor shares the memory of a large frame, and copies a small one."""
    if not len(frame):
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(frame.buffer) if len(frame) <= SHARED_BUFFER_BYTES else frame, dtype=dtype)


def copy_to_frame(tensor: Tensor) -> zmq.Frame:
    """A copy that can be sent to any number of peers while the tensor changes."""
    return zmq.Frame(as_bytes(tensor), copy=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


@dataclass(slots=True)
class Request:
    """A worker's request, which a server holds until it can reply."""

    socket: PrioritySocket
    peer: bytes
    rank: int
    header: Header
    frames: list[zmq.Frame]

    def reply(self, header: Header | None = None, payloads: Sequence[Payload] = ()) -> None:
        """Reply with the priority of the request."""
        header = {"id": self.header["id"], **(header or {})}
        self.socket.enqueue(self.peer, header, payloads, self.header["priority"])

    def refuse(self, reason: str) -> None:
        self.reply({"refused": reason})

    def refuse_peer_left(self, departed_rank: int, awaited: str) -> None:
        reason = (
            f"rank {self.rank} lost its connection to the job: it is waiting for {awaited}, but rank {departed_rank} "
            "has left. If that rank showed no error, make sure that all workers run the same number of steps."
        )
        self.reply({"refused": reason, "peer_lost": True})
