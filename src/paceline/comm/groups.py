"""The collectives that paceline needs, on each kind of process group."""

import abc
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline import _torch
from paceline.plan.buckets import divide

_TAG_BITS = 22
_CHUNK_BYTES = 2**23


class Arrival(NamedTuple):
    """A tensor that is being received, with the backend's handles for all that was started."""

    tensor: Tensor
    handles: list[Any]

    def wait(self) -> Tensor:
        _wait_for(self.handles)
        return self.tensor

    def ends_within(self, seconds: float) -> bool:
        """Only for a collective of Gloo's: a message that times out would close its connection."""
        return all(_ends_within(handle, seconds) for handle in self.handles.copy())  # Another thread may be waiting.


class Group(abc.ABC):
    """What the calling thread does next, or its current stream, sees the result of a call. Ranks count within it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    @abc.abstractmethod
    def all_reduce(self, values: Tensor) -> None:
        """Every rank gets the same sum, to the last bit."""

    @abc.abstractmethod
    def maximise(self, values: Tensor) -> None:
        """Every rank gets the greatest that any rank has for each value."""

    @abc.abstractmethod
    def reduce(self, values: Tensor) -> None:
        """The first rank gets the sum. The others' values are left undefined."""

    @abc.abstractmethod
    def broadcast(self, values: Tensor) -> None:
        """From the first rank."""

    @abc.abstractmethod
    def start_all_gather(self, own: Tensor) -> Arrival:
        """Like `all_gather`, without waiting."""

    def all_gather(self, own: Tensor) -> Tensor:
        """Every rank's small tensor, stacked."""
        return self.start_all_gather(own).wait()


class CollectiveGroup(Group):
    """Uses the backend's own collectives. Those of NCCL then run on the caller's stream, with its priority."""

    def all_reduce(self, values: Tensor) -> None:
        _finish(self._backend.allreduce([values], _torch.blocking_options("Allreduce")))

    def maximise(self, values: Tensor) -> None:
        _finish(self._backend.allreduce([values], _torch.blocking_options("Allreduce", maximum=True)))

    def reduce(self, values: Tensor) -> None:
        _finish(self._backend.reduce([values], _torch.blocking_options("Reduce")))

    def broadcast(self, values: Tensor) -> None:
        _finish(self._backend.broadcast([values], _torch.blocking_options("Broadcast")))

    def start_all_gather(self, own: Tensor) -> Arrival:
        """Each tensor goes straight to each peer, since a ring would queue at every busy link."""
        copies = own.expand(self.size, *own.shape).contiguous()
        everyone = torch.empty_like(copies)
        return Arrival(everyone, [self._backend.alltoall_base(everyone, copies, [], [])])

    def all_to_all(self, into: Tensor, values: Tensor, sizes_in: Sequence[int] = (), sizes: Sequence[int] = ()) -> None:
        """Without sizes, the parts are equal."""
        _finish(self._backend.alltoall_base(into, values, sizes_in, sizes, _torch.blocking_options("AllToAll")))


class NcclGroup(CollectiveGroup):
    def start_all_gather(self, own: Tensor) -> Arrival:
        """By a ring, since NCCL keeps buffers on the GPU for each peer that it has sent to directly."""
        everyone = own.new_empty(self.size, *own.shape)
        self.all_gather_into(everyone.view(-1), own.reshape(-1))
        return Arrival(everyone, [])

    def reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        """`own` may be this rank's part of `whole`."""
        _finish(_torch.reduce_scatter(self._backend, own, whole))

    def all_gather_into(self, whole: Tensor, own: Tensor) -> None:
        _finish(_torch.all_gather(self._backend, whole, own))

    def connect(self, device: torch.device, sizes_bytes: Sequence[int], *, directly: bool) -> None:
        """NCCL connects, and allocates outside torch's cache, at the first use of each algorithm. Sizes choose those.

        Left to the first backward, that would come at the peak of memory. `directly` is for `all_to_all`.
        """
        for size_bytes in sizes_bytes:
            shares = torch.zeros(self.size, max(1, size_bytes // 4 // self.size), dtype=torch.float32, device=device)
            whole, own = shares.view(-1), shares[self.rank]
            self.reduce_scatter(own, whole)
            self.all_gather_into(whole, own)
            for collective in self.all_reduce, self.reduce, self.broadcast:
                collective(whole)
            if directly:
                self.all_to_all(torch.empty_like(whole), whole)


class MessageGroup(Group):
    """For CPU tensors, by Gloo's point-to-point messages, which come closest to a link's limit and need no thread.

    Groups with different numbers have different tags, so they can share one backend, and thus its connections.
    """

    def __init__(self, backend: Any, number: int) -> None:
        super().__init__(backend)
        self._own_tag = number << _TAG_BITS
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        """Each rank starts with another peer, so that no link gets everything at once."""
        self._expected: dict[int, Arrival] = {}  # by tag
        self._inbox = torch.empty(0, dtype=torch.uint8, device="cpu")

    def send(self, values: Tensor, peer: int, tag: int = -1) -> Any:
        """Returns a handle to wait for. The tags from 0 are the caller's. Messages of one tag arrive in order."""
        return self._backend.send([values], peer, self._own_tag + 1 + tag)

    def receive(self, values: Tensor, peer: int, tag: int = -1) -> Any:
        return self._backend.recv([values], peer, self._own_tag + 1 + tag)

    def expect(self, like: Tensor, tag: int) -> None:
        """Start the next `receive_from_all` of this tag now. Gloo sends nothing until it has heard of the receive."""
        self._expected[tag] = self._receive_into(like.new_empty(len(self.peers), len(like)), tag)

    def receive_from_all(self, like: Tensor, tag: int) -> Arrival:
        """A flat tensor from each peer, stacked by rank. The group's next call may overwrite them."""
        return self._expected.pop(tag, None) or self._receive_into(self._room_for(len(self.peers), like), tag)

    def all_reduce(self, values: Tensor) -> None:
        self._combine(values, Tensor.add_)

    def maximise(self, values: Tensor) -> None:
        self._combine(values, Tensor.clamp_min_)

    def reduce(self, values: Tensor) -> None:
        parent, children = self._tree()
        for child in reversed(children):
            (version,) = self._room_for(1, values)
            self.receive(version, child).wait()
            values.add_(version)
        if parent is not None:
            self.send(values, parent).wait()

    def broadcast(self, values: Tensor) -> None:
        parent, children = self._tree()
        if parent is not None:
            self.receive(values, parent).wait()
        _wait_for([self.send(values, child) for child in children])

    def start_all_gather(self, own: Tensor) -> Arrival:
        own = own.contiguous()
        everyone = own.expand(self.size, *own.shape).clone(memory_format=torch.contiguous_format)
        return Arrival(everyone, self._start_exchange(everyone.unbind(), [own] * self.size))

    def _receive_into(self, versions: Tensor, tag: int) -> Arrival:
        senders = zip(sorted(self.peers), versions, strict=True) if versions.numel() else ()
        return Arrival(versions, [self.receive(version, peer, tag) for peer, version in senders])

    def _room_for(self, count: int, like: Tensor) -> Tensor:
        """Always the same memory. A new tensor for each slice would fragment the thread's heap, and need new pages."""
        if len(self._inbox) < (size_bytes := count * like.nbytes):
            self._inbox = self._inbox.new_empty(size_bytes)
        return self._inbox[:size_bytes].view(like.dtype).view(count, *like.shape)

    def _combine(self, values: Tensor, combine: Callable[[Tensor, Tensor], object]) -> None:
        for chunk in values.view(-1).split(_CHUNK_BYTES // values.itemsize):
            shares = chunk.split([len(span) for span in divide(len(chunk), self.size)])
            own = shares[self.rank]
            versions = self._room_for(self.size, own)
            _wait_for(self._start_exchange(versions.unbind(), shares))
            for peer in sorted(self.peers):
                combine(own, versions[peer])
            _wait_for(self._start_exchange(shares, [own] * self.size))

    def _start_exchange(self, arriving: Sequence[Tensor], leaving: Sequence[Tensor]) -> list[Any]:
        """Each has a tensor for each rank."""
        receives = [self.receive(arriving[peer], peer) for peer in self.peers if arriving[peer].numel()]
        return receives + [self.send(leaving[peer], peer) for peer in self.peers if leaving[peer].numel()]

    def _tree(self) -> tuple[int | None, list[int]]:
        """This rank's parent and children in a binomial tree. The child with the most descendants comes first."""
        lowest_bit = self.rank & -self.rank or 2 * self.size
        distances = (2**power for power in reversed(range(self.size.bit_length())))
        children = [self.rank + step for step in distances if step < lowest_bit and self.rank + step < self.size]
        return self.rank - lowest_bit if self.rank else None, children


def _wait_for(messages: list[Any]) -> None:
    """Gloo lets a message be waited for only once."""
    while messages:
        messages[0].wait()
        del messages[:1]  # A signal's handler may have waited for them meanwhile.


def _ends_within(collective: Any, seconds: float) -> bool:
    if seconds:  # To torch, zero means no limit.
        try:
            return bool(collective.wait(timedelta(seconds=seconds)))
        except RuntimeError as error:  # A timeout has no class of its own, and the next wait raises any other again.
            if error.__traceback__ and error.__traceback__.tb_next:  # Python code raised it: a signal's handler.
                raise
    return bool(collective.is_completed())


def _finish(work: Any) -> None:
    """NCCL returns no handle for a collective on the caller's stream."""
    if work is not None:
        work.wait()
