"""The storage of a distributed store: it splits values among the servers, and sends them each operation's slices."""

import heapq
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import zmq
from torch import Tensor

from paceline import log, telemetry
from paceline.comm import streams
from paceline.errors import InputError
from paceline.kvstore.arguments import Key, TensorSpec
from paceline.kvstore.coordinator import Coordinator
from paceline.kvstore.gpu_copies import GpuCopier
from paceline.kvstore.key_queue import KeyQueue, OnReply, Requests, SliceRequest
from paceline.kvstore.storage import OptimizerConfig, Pending, Push, SavedValue
from paceline.server import Client, job_client, mxnet_2bit, wait_for_workers
from paceline.server.mxnet_2bit import Quantized
from paceline.server.sums import compute_dtype
from paceline.server.wire import Header, Payload, as_bytes, as_tensor, dtype_name

# Replies lag behind pushes by one slice for each server, but smaller slices cost more messages.
SLICE_BYTES = 2**18

_store_numbers = itertools.count()


class SliceRange(NamedTuple):
    """A range of a flattened value, which covers either whole rows or a part of one row."""

    number: int
    server: int
    start: int
    stop: int


class Placement:
    """Assigns slices to servers, in the same way on every worker."""

    def __init__(self, servers: int) -> None:
        self._loads = [(0, server) for server in range(servers)]
        self._numbers = itertools.count()

    def place(self, shape: tuple[int, ...], item_bytes: int) -> list[SliceRange]:
        """Give each slice to the server that holds the fewest bytes, so that loads differ by at most one slice."""
        slices = []
        for start, stop in _slice_bounds(shape, SLICE_BYTES // item_bytes):
            held_bytes, server = self._loads[0]
            heapq.heapreplace(self._loads, (held_bytes + (stop - start) * item_bytes, server))
            slices.append(SliceRange(next(self._numbers), server, start, stop))
        return slices


def _slice_bounds(shape: tuple[int, ...], max_items: int) -> Iterator[tuple[int, int]]:
    rows, width = math.prod(shape[:1]), math.prod(shape[1:])
    if width > max_items:
        for row in range(rows):
            yield from ((row * width + start, row * width + stop) for start, stop in _even_bounds(width, max_items))
    elif rows and width:
        yield from ((start * width, stop * width) for start, stop in _even_bounds(rows, max_items // width))


def _even_bounds(count: int, max_size: int) -> Iterator[tuple[int, int]]:
    parts = -(-count // max_size)
    return itertools.pairwise(count * part // parts for part in range(parts + 1))


class _RemoteKey(NamedTuple):
    spec: TensorSpec
    slices: list[SliceRange]
    queue: KeyQueue
    staging: Tensor  # a reusable buffer for pushes, because allocating memory costs more than copying

    def ready_to_send(self, total: Tensor, zero_copy: bool) -> Tensor:
        if zero_copy and total.is_contiguous() and not total.is_conj() and not total.is_neg():
            return total
        return (self.staging if self.queue.is_idle else torch.empty_like(self.staging)).copy_(total)


class RemoteStorage:
    def __init__(self, *, synchronous: bool, max_staleness: int | None) -> None:
        self._client = job_client()
        wait_for_workers()
        self.rank, self.num_workers, self.stale_pushes = self._client.rank, self._client.world_size, 0
        self._mode = {"synchronous": synchronous, "max_staleness": max_staleness}
        self._number = next(_store_numbers)
        self._coordinator = Coordinator(self._client)
        self._placement = Placement(self._client.server_count)
        self._keys: dict[Key, _RemoteKey] = {}
        self._gpu_copier = GpuCopier()
        self._steps = 0
        self._last_dropped: Counter[Key] = Counter()
        modes = self._coordinator.barrier("create", self._mode)
        if len(modes) > 1:
            raise InputError(
                f"all workers must create the same kind of store, but rank 0 asked for {modes[0][1]} "
                f"and rank {modes[1][0]} for {modes[1][1]}."
            )
        weakref.finalize(self, _release, self._client, self._number).atexit = False

    def init(self, values: Mapping[Key, Tensor]) -> None:
        for key, spec in self._coordinator.declare(
            {key: TensorSpec.of(value) for key, value in values.items()}
        ).items():
            slices = self._placement.place(spec.shape, spec.dtype.itemsize)
            staging = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            self._keys[key] = _RemoteKey(spec, slices, KeyQueue(self._client, staging.nbytes), staging)
        if self.rank == 0:
            for key, value in values.items():
                header = {"op": "init", "key": key, "dtype": dtype_name(value.dtype), **self._mode}
                self._write(key, header, [value])
            self._finish_all()
        self._coordinator.barrier("init")

    def push(self, key: Key, push: Push, outs: list[Tensor], priority: float) -> list[Pending]:
        remote = self._find(key)
        header = {"op": "push", "priority": priority, "pull": bool(outs), "after": remote.queue.pushes + 1}
        header |= {"num_update": push.num_update, "optimizer": push.config}
        payloads: Iterable[Sequence[Payload]]
        staged = None
        if isinstance(push.total, Quantized):
            codes, header["threshold"] = push.total.codes.cpu().flatten(), push.total.threshold
            payloads = [[as_bytes(mxnet_2bit.pack(codes[span.start : span.stop]))] for span in remote.slices]
        else:
            if streams.is_on_gpu(push.total):
                total, staged = self._gpu_copier.copy_to_host(push.total if push.zero_copy else push.total.clone())
            else:
                total = remote.ready_to_send(push.total, push.zero_copy)
            payloads = zip(_split(total, remote.slices))
        pending = self._exchange(key, header, payloads, outs, staged)
        remote.queue.pushes += 1
        if remote.queue.pushes > self._steps:
            self._steps += 1
            if self._mode["synchronous"]:  # The launcher expects every worker to take the same number of steps.
                telemetry.count_step()
            else:
                telemetry.show_life()
        remote.queue.throttle()
        return pending

    def pull(self, key: Key, outs: list[Tensor], priority: float) -> list[Pending]:
        remote = self._find(key)
        header = {"op": "pull", "priority": priority, "after": remote.queue.pushes}
        return self._exchange(key, header, [()] * len(remote.slices), outs)

    def pull_rows(self, key: Key, rows: Tensor, deliver: Callable[[Tensor], None], priority: float) -> list[Pending]:
        (shape, dtype), slices, queue, _ = self._find(key)
        width = math.prod(shape[1:])
        found = torch.empty(len(rows), width, dtype=dtype, device="cpu")
        requests = []
        for span in slices:
            first_row, column = divmod(span.start, width)
            columns = min(width, span.stop - span.start)
            low, high = np.searchsorted(rows.numpy(), [first_row, (span.stop - 1) // width + 1])
            if low < high:
                header = {"op": "rows", "priority": priority, "after": queue.pushes, "width": columns}
                on_reply = partial(self._receive, key, as_bytes(found[low:high, column : column + columns]))
                wanted = as_bytes(rows[low:high] - first_row)
                requests.append(self._request(span, header, [wanted], on_reply))
        future = queue.add(Requests(requests, len(requests), priority), writes=False, reads=True)
        return [self._pending(future, key, lambda: deliver(found.view(len(rows), *shape[1:])))]

    def save(self, config: Mapping[Key, OptimizerConfig], *, with_values: bool) -> dict[Key, SavedValue]:
        replies: dict[Key, list[tuple[SliceRange, Header, list[zmq.Frame]]]] = {key: [] for key in config}

        def keep(key: Key, span: SliceRange, header: Header, frames: list[zmq.Frame]) -> None:
            replies[key].append((span, header, frames))

        futures = {}
        for key in config:
            _, slices, queue, _ = self._find(key)
            header = {"op": "save", "after": queue.pushes, "with_value": with_values, "optimizer": config[key]}
            requests = [self._request(span, header, (), partial(keep, key, span)) for span in slices]
            futures[key] = queue.add(Requests(requests, len(requests)), writes=False, reads=True)
        saved_values = {}
        for key, future in futures.items():
            self._coordinator.wait(future, f"key {key!r}")
            saved_values[key] = _assemble(self._keys[key].spec, replies.pop(key), with_values)
        return saved_values

    def load(self, saved_values: Mapping[Key, SavedValue], config: Mapping[Key, OptimizerConfig]) -> None:
        self._finish_all()
        self._coordinator.barrier("load_state_dict")
        if self.rank == 0:
            for key, (tensors, pushes, updates) in saved_values.items():
                header = {"op": "load", "tensors": list(tensors), "pushes": pushes, "updates": updates}
                self._write(key, header | {"optimizer": config[key]}, list(tensors.values()))
            self._finish_all()
        self._coordinator.barrier("load_state_dict")

    def barrier(self) -> None:
        # A synchronous store must not wait here, since a push may need one that another worker makes after the barrier.
        if not self._mode["synchronous"]:
            self._finish_all()
        self._coordinator.barrier("barrier")

    def fetch_add(self, name: str, amount: int) -> int:
        header = {"op": "fetch_add", "name": f"{self._number}/{name}", "amount": amount}
        return int(self._client.request(0, header).result()["before"])

    def _find(self, key: Key) -> _RemoteKey:
        self._client.connection.check()
        self._coordinator.record_thread()
        if key not in self._keys:
            raise InputError(f"rank {self.rank} has initialized key {key!r}, but rank 0 has not. Call init there too.")
        return self._keys[key]

    def _request(
        self, span: SliceRange, header: Header, payloads: Sequence[Payload], on_reply: OnReply
    ) -> SliceRequest:
        return SliceRequest(span.server, header | {"store": self._number, "slice": span.number}, payloads, on_reply)

    def _write(self, key: Key, header: Header, tensors: list[Tensor]) -> None:
        _, slices, queue, _ = self._find(key)
        cut = zip(slices, *(_split(tensor, slices) for tensor in tensors), strict=True)
        requests = (self._request(span, header, parts, lambda *_: None) for span, *parts in cut)
        queue.add(Requests(requests, len(slices)), writes=True, reads=False)

    def _exchange(
        self,
        key: Key,
        header: Header,
        payloads: Iterable[Sequence[Payload]],
        outs: list[Tensor],
        staged: Future[None] | None = None,
    ) -> list[Pending]:
        """Send a request for each slice. Replies are written directly to one of `outs` if possible, then copied."""
        (_, dtype), slices, queue, _ = self._keys[key]
        target = next((out for out in outs if not streams.is_on_gpu(out) and out.is_contiguous()), None)
        is_staging = target is None
        if target is None:
            target = streams.pinned_like(outs[0]) if outs else torch.empty(0, dtype=dtype, device="cpu")
        each = (
            self._request(span, header, payload, partial(self._receive, key, memory))
            for span, payload, memory in zip(slices, payloads, _split(target, slices), strict=True)
        )
        requests = Requests(each, len(slices), header["priority"])

        def fill_others() -> None:
            for out in outs:
                if out is not target:
                    out.copy_(target, non_blocking=is_staging)

        future = queue.add(requests, writes=header["op"] == "push", reads=bool(outs), staged=staged)
        return [self._pending(future, key, fill_others)]

    def _receive(self, key: Key, memory: np.ndarray, header: Header, frames: list[zmq.Frame]) -> None:
        if frames:
            np.copyto(memory, frames[0].buffer)
        if header.get("dropped", 0) > self._last_dropped[key]:  # Count a push once, however many slices it has.
            self._last_dropped[key] = header["dropped"]
            self.stale_pushes += 1
            if self.stale_pushes == 1:
                log.warning(
                    f"a gradient of rank {self.rank} was dropped because it was more than max_staleness="
                    f"{self._mode['max_staleness']} updates old. The store's stale_pushes counts further drops."
                )

    def _pending(self, future: Future[None], key: Key, then: Callable[[], None]) -> Pending:
        def finish() -> None:
            self._coordinator.wait(future, f"key {key!r}")
            then()

        return Pending(future, finish)

    def _finish_all(self) -> None:
        for key, remote in self._keys.items():
            for future in remote.queue.unfinished():
                self._coordinator.wait(future, f"key {key!r}")


def _split(tensor: Tensor, slices: list[SliceRange]) -> Iterator[np.ndarray]:
    memory, size = as_bytes(tensor.cpu().contiguous()), tensor.element_size()
    return (memory[span.start * size : span.stop * size] for span in slices)


def _assemble(
    spec: TensorSpec, replies: list[tuple[SliceRange, Header, list[zmq.Frame]]], with_value: bool
) -> SavedValue:
    tensors = {"value": torch.empty(spec.shape, dtype=spec.dtype, device="cpu")} if with_value else {}
    for span, header, frames in replies:
        for name, frame in zip(header["tensors"], frames, strict=True):
            if name not in tensors:
                tensors[name] = torch.zeros(spec.shape, dtype=compute_dtype(spec.dtype), device="cpu")
            tensors[name].view(-1)[span.start : span.stop] = as_tensor(frame, tensors[name].dtype)
    # The slices of an asynchronous store can be a few updates apart.
    pushes, updates = (max((header[name] for _, header, _ in replies), default=0) for name in ("pushes", "updates"))
    return SavedValue(tensors, pushes, updates)


def _release(client: Client, store: int) -> None:
    for server in range(client.server_count):
        client.request(server, {"op": "release", "store": store})
