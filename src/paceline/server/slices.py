"""The server's side of the key-value stores: the slices of their keys, with synchronous or asynchronous updates."""

from abc import ABC, abstractmethod
from collections import Counter, deque

import torch
import zmq
from torch import Tensor

from paceline.server import mxnet_2bit
from paceline.server.optimizers import StoredValue
from paceline.server.sums import compute_dtype, sum_in_order
from paceline.server.wire import Header, Request, as_bytes, as_tensor, copy_to_frame, parse_dtype


class Slice(ABC):
    """A slice of one key. A read says how many of its worker's pushes it must see, and waits until they are applied."""

    def __init__(self, key: int | str, value: Tensor) -> None:
        self._stored = StoredValue(key, value)
        self._readers: list[Request] = []

    @abstractmethod
    def push(self, request: Request) -> None:
        """Apply a push. The reply is the new value if the header sets "pull", and otherwise an acknowledgement."""

    def read(self, request: Request) -> None:
        if request.header["after"] <= self._pushes_applied(request.rank):
            self._reply(request)
        else:
            self._readers.append(request)

    def load(self, request: Request) -> None:
        stored, header = self._stored, request.header
        tensors = {}
        for name, frame in zip(header["tensors"], request.frames, strict=True):
            dtype = stored.value.dtype if name == "value" else compute_dtype(stored.value.dtype)
            tensors[name] = as_tensor(frame, dtype).view_as(stored.value)
        stored.configure(header.get("optimizer"))
        stored.restore(tensors, header["pushes"], header["updates"])
        request.reply()

    @abstractmethod
    def refuse_if_peer_left(self, departed: set[int]) -> None:
        """Refuse the requests that wait for a worker that has left."""

    @abstractmethod
    def _pushes_applied(self, rank: int) -> int: ...

    def _reply_to_readers(self) -> None:
        readers, self._readers, value = self._readers, [], None
        for reader in readers:
            if reader.header["after"] <= self._pushes_applied(reader.rank):
                value = self._reply(reader, value)
            else:
                self._readers.append(reader)

    def _reply(self, request: Request, value: zmq.Frame | None = None) -> zmq.Frame | None:
        """Reply to a read. Returns the copy of the value that was sent, so that other readers can share it."""
        stored, header = self._stored, request.header
        if header["op"] == "rows":
            rows = stored.value.view(-1, header["width"])[as_tensor(request.frames[0], torch.int64)]
            request.reply(payloads=[as_bytes(rows)])
        elif header["op"] == "save":
            stored.configure(header.get("optimizer"))
            tensors = stored.tensors(with_value=header["with_value"])
            counts = {"pushes": stored.pushes, "updates": stored.updates}
            request.reply({"tensors": list(tensors), **counts}, [copy_to_frame(tensor) for tensor in tensors.values()])
        else:
            value = copy_to_frame(stored.value) if value is None else value
            request.reply(_acknowledgement(request), [value])
        return value

    def _check_size(self, request: Request) -> None:
        value, (frame,) = self._stored.value, request.frames
        wanted = -(-len(value) // 4) if "threshold" in request.header else value.nbytes
        if len(frame) != wanted:
            raise ValueError(f"a slice of key {self._stored.key!r} must have {wanted} bytes, but got {len(frame)}")

    def _pushed(self, request: Request) -> Tensor:
        # Remove the frame, so that a request that waits for its reply does not keep that memory.
        value, frame = self._stored.value, request.frames.pop()
        if "threshold" in request.header:
            return mxnet_2bit.unpack(as_tensor(frame, torch.uint8), len(value), request.header["threshold"])
        return as_tensor(frame, value.dtype)


class SyncSlice(Slice):
    """A slice that is updated once every worker has pushed.

    A push is acknowledged when its round becomes the current one, and a worker sends its next push only after that.
    However slow one worker is, the server therefore holds at most two pushes from each of the others.
    """

    def __init__(self, key: int | str, value: Tensor, world_size: int) -> None:
        super().__init__(key, value)
        self._world_size = world_size
        self._rounds = 0
        self._waiting: dict[int, deque[Request]] = {}

    def push(self, request: Request) -> None:
        self._check_size(request)
        queue = self._waiting.setdefault(request.rank, deque())
        if len(queue) == 2:
            raise ValueError(f"key {self._stored.key!r} was pushed again before its last push was acknowledged")
        queue.append(request)
        if len(queue) == 1:
            self._enter_round(request)
        if len(self._waiting) == self._world_size:
            self._finish_round()

    def refuse_if_peer_left(self, departed: set[int]) -> None:
        absent = min(departed - self._waiting.keys(), default=None)
        if absent is None:
            return
        stuck = self._readers + [queue.pop() for queue in self._waiting.values() if len(queue) == 2]
        self._readers = []
        for request in stuck:
            request.refuse_peer_left(absent, f"the other pushes of key {self._stored.key!r}")

    def _pushes_applied(self, rank: int) -> int:
        return self._rounds

    def _enter_round(self, request: Request) -> None:
        if request.header["pull"]:
            self._readers.append(request)
        else:
            request.reply()

    def _finish_round(self) -> None:
        requests = [self._waiting[rank].popleft() for rank in range(self._world_size)]
        for request in reversed(requests):  # If workers' settings differ, the lowest rank's are applied last.
            self._stored.configure(request.header.get("optimizer"))
        self._stored.apply(
            sum_in_order([self._pushed(request) for request in requests]), requests[0].header["num_update"]
        )
        self._rounds += 1
        self._reply_to_readers()
        self._waiting = {rank: queue for rank, queue in self._waiting.items() if queue}
        for queue in self._waiting.values():
            self._enter_round(queue[0])


class AsyncSlice(Slice):
    """A slice that applies each push on arrival, unless its worker pulled more than `max_staleness` updates ago."""

    def __init__(self, key: int | str, value: Tensor, max_staleness: int | None) -> None:
        super().__init__(key, value)
        self._max_staleness = max_staleness
        self._version = 0
        self._versions_pulled: Counter[int] = Counter()
        self._pushes: Counter[int] = Counter()

    def push(self, request: Request) -> None:
        self._check_size(request)
        stored, header = self._stored, request.header
        stored.configure(header.get("optimizer"))
        staleness = self._version - self._versions_pulled[request.rank]
        if self._max_staleness is not None and staleness > self._max_staleness:
            header["dropped"] = header["after"]
            stored.pushes += 1
        else:
            stored.apply(self._pushed(request), header["num_update"])
            self._version += 1
        self._pushes[request.rank] += 1
        if header["pull"]:
            self._readers.append(request)
        else:
            request.reply(_acknowledgement(request))
        self._reply_to_readers()

    def refuse_if_peer_left(self, departed: set[int]) -> None:
        """Asynchronous workers never wait for each other."""

    def _pushes_applied(self, rank: int) -> int:
        return self._pushes[rank]

    def _reply(self, request: Request, value: zmq.Frame | None = None) -> zmq.Frame | None:
        if request.header["op"] != "save":
            self._versions_pulled[request.rank] = self._version
        return super()._reply(request, value)


def _acknowledgement(request: Request) -> Header:
    return {"dropped": request.header["dropped"]} if "dropped" in request.header else {}


class Stores:
    """This server's slices and counters, for all of the job's key-value stores."""

    def __init__(self, world_size: int, departed: set[int]) -> None:
        self._world_size, self._departed = world_size, departed
        self._slices: dict[int, dict[int, Slice]] = {}
        self._released: Counter[int] = Counter()
        self._counters: Counter[str] = Counter()

    def init(self, request: Request) -> None:
        header, (frame,) = request.header, request.frames
        key, value = header["key"], as_tensor(frame, parse_dtype(header["dtype"]))
        self._slices.setdefault(header["store"], {})[header["slice"]] = (
            SyncSlice(key, value, self._world_size)
            if header["synchronous"]
            else AsyncSlice(key, value, header["max_staleness"])
        )
        request.reply()

    def push_or_read(self, request: Request) -> None:
        owned = self._find(request)
        (owned.push if request.header["op"] == "push" else owned.read)(request)
        if self._departed:
            owned.refuse_if_peer_left(self._departed)

    def load(self, request: Request) -> None:
        self._find(request).load(request)

    def fetch_add(self, request: Request) -> None:
        before = self._counters[request.header["name"]]
        self._counters[request.header["name"]] += request.header["amount"]
        request.reply({"before": before})

    def release(self, request: Request) -> None:
        """Free a store once every worker has released it."""
        store = request.header["store"]
        self._released[store] += 1
        if self._released[store] == self._world_size:
            self._slices.pop(store, None)
        request.reply()

    def on_departure(self) -> None:
        for store in self._slices.values():
            for owned in store.values():
                owned.refuse_if_peer_left(self._departed)

    def _find(self, request: Request) -> Slice:
        return self._slices[request.header["store"]][request.header["slice"]]
