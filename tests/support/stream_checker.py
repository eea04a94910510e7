"""Finds the races that a GPU could have, by running paceline on CPU tensors with stand-ins for streams and events.

`Tracer` notes every access to memory with its stream and byte range, every wait, and every free. `find_races` then
looks for accesses that no chain of waits puts in order, so it finds a missing wait whatever the timing. It can also
leave out the waits of one place in the source, to show that they are needed.
"""

import bisect
import itertools
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from paceline.codecs import BLOCK, codec, formats
from paceline.comm import communicator, executor, groups, streams
from paceline.engine import guard
from paceline.server.client import Connection
from tests.support import fake_cuda

HOST = "the host"
ALL_OF_NCCL = -1  # Each collective counts as a write to this, since no two may run at once.

_READ_NO_VALUES = ("empty", "new_empty", "is_set_to", "set_", "resize_", "zeros_like", "ones_like", "new_zeros")
# The positions of the arguments that each of a backend's methods writes, and that it reads.
_COLLECTIVES = {
    **dict.fromkeys(("allreduce", "reduce", "broadcast"), (0, 0)),
    **dict.fromkeys(("alltoall_base", "_allgather_base", "_reduce_scatter_base"), (0, 1)),
}


class Access(NamedTuple):
    stream: object
    block: int
    start: int
    stop: int
    writes: bool
    where: str


class Record(NamedTuple):
    stream: int
    event: int


class Wait(NamedTuple):
    stream: object
    event: int
    site: str


class Free(NamedTuple):
    """Torch's allocator may give the block to the next operation of the stream that allocated it."""

    stream: int
    block: int


class _Event(fake_cuda.Event):
    def query(self):
        if has_passed := super().query():
            self.cuda.trace.append(Wait(HOST, self.number, ""))
        return has_passed

    def synchronize(self):
        super().synchronize()
        self.cuda.trace.append(Wait(HOST, self.number, _find_site()))


class _Stream(fake_cuda.Stream):
    def __init__(self, cuda):
        super().__init__(cuda)
        self.number = next(cuda.numbers)

    def record_event(self, event):
        event.number = next(self.cuda.numbers)
        self.cuda.trace.append(Record(self.number, event.number))
        return super().record_event(event)

    def wait_event(self, event):
        self.cuda.trace.append(Wait(self.number, event.number, _find_site()))


class _TracingMode(TorchDispatchMode):
    def __init__(self, tracer):
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        with guard.bypassed():
            result = func(*args, **kwargs or {})
            self.tracer.note_operation(func, args, kwargs or {}, result)
        return result


class _TracedBackend:
    """A Gloo group, whose collectives count as NCCL's do: as accesses on the current stream."""

    def __init__(self, backend, tracer, is_nccl):
        self._backend, self._tracer, self._is_nccl = backend, tracer, is_nccl

    def __getattr__(self, name):
        method = getattr(self._backend, name)
        if name not in _COLLECTIVES:
            return method

        def collective(*args):
            assert not (self._is_nccl and args[-1].asyncOp), "NCCL would run this on a stream of its own"
            if self._tracer.is_on_own_stream():
                written, read = (tree_leaves(args[position]) for position in _COLLECTIVES[name])
                self._tracer.note_tensors(read, written, name, all_of_nccl=self._is_nccl)
            with _disable_current_modes():
                work = method(*args)
                if not self._tracer.is_on_own_stream():
                    return work
                work.wait()
            return None if self._is_nccl else work

        return collective


class Tracer(fake_cuda.FakeCuda):
    """Its GPU is so far behind that no event passes unless the host waits for it. `.item()` orders nothing here."""

    stream_class, event_class = _Stream, _Event

    def __init__(self):
        self.trace, self.numbers = [], itertools.count()
        self._starts, self._blocks, self._pinned = [], {}, set()
        self._lock = threading.RLock()
        super().__init__()

    @contextmanager
    def tracing(self, *, nccl):
        """Engines that are made within take the CPU for a GPU, and Gloo for NCCL if `nccl`."""
        new_group, make_group = dist.new_group, groups.CollectiveGroup.__init__
        pinned_like, submit = streams.pinned_like, Connection.submit

        def trace_group(group, backend):
            make_group(group, _TracedBackend(backend, self, isinstance(group, groups.NcclGroup)))

        def pin(tensor):
            pinned = pinned_like(tensor)
            self._pinned.add(self._find_block(pinned))
            return pinned

        def send_to_servers(connection, calls, priority=0):
            calls = list(calls)  # The connection may read any of them from now on.
            for array in (payload for call in calls for payload in call.payloads):
                start = array.ctypes.data
                if (block := self._block_at(start)) in self._pinned:
                    self.trace.append(Access(HOST, block, start, start + array.nbytes, False, "a request"))
            submit(connection, calls, priority)

        formats.rotate(torch.zeros(1, BLOCK))  # Its matrix is made on the host, and copied to a GPU with a wait.
        with ExitStack() as stack:
            for owner, name, stand_in in [
                (streams, "cuda_for", lambda device: None if device is None else self),
                (streams, "pinned_like", pin),
                (communicator, "has_nccl", lambda *_: nccl),
                (dist, "new_group", lambda ranks, **_: new_group(ranks, backend="gloo")),
                (groups.CollectiveGroup, "__init__", trace_group),
                (Connection, "submit", send_to_servers),
                # The fused kernels work through addresses, unseen.
                (codec.Codec, "_kernels_on", lambda own, _: codec.Reference(own.format)),
            ]:
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            stack.enter_context(_TracingMode(self))
            yield self

    @contextmanager
    def stream(self, stream):
        with ExitStack() as stack:
            stack.enter_context(super().stream(stream))
            if threading.current_thread() is not threading.main_thread():
                stack.enter_context(_TracingMode(self))
            yield

    def catch_up(self):
        """A wait for one stream says nothing of the others."""

    def is_on_own_stream(self):
        return self.current_stream() is not self.default_stream

    def note_operation(self, func, args, kwargs, result):
        name, schema = func.overloadpacket.__name__, func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        changed = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        changed |= {"running_mean", "running_var"} if name == "native_batch_norm" and given["training"] else set()
        read, outputs = _tensors_in(given), _tensors_in(result)
        if func.is_view or name.startswith(_READ_NO_VALUES):
            for tensor in outputs:
                self._find_block(tensor)
            read, outputs, changed = [], outputs if "zeros" in name or "ones" in name else [], ()
        self.note_tensors(read, [*_tensors_in([given.get(key) for key in changed]), *outputs], name)
        if name == "copy_" and not given.get("non_blocking") and self._pinned & set(map(self._find_block, read)):
            self.current_stream().synchronize()

    def note_tensors(self, read, written, name, all_of_nccl=False):
        stream, where = self.current_stream().number, f"{name} at {_find_site()}"
        if all_of_nccl:
            self.trace.append(Access(stream, ALL_OF_NCCL, 0, 1, True, where))
        for tensors, writes in (read, False), (written, True):
            for tensor in filter(torch.numel, tensors):
                start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
                reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                stop = start + reach * tensor.itemsize
                self.trace.append(Access(stream, self._find_block(tensor), start, stop, writes, where))

    def _block_at(self, address):
        with self._lock:
            position = bisect.bisect(self._starts, address)
            block, stop = self._blocks[self._starts[position - 1]] if position else (None, 0)
        return block if address < stop else None

    def _find_block(self, tensor):
        """A block is one allocation, which counts as made by the stream that first meets it."""
        storage = tensor.untyped_storage()
        with self._lock:
            if (block := self._block_at(start := storage.data_ptr())) is None and storage.nbytes():
                block = next(self.numbers)
                self._blocks[start] = block, start + storage.nbytes()
                bisect.insort(self._starts, start)
                weakref.finalize(storage, self._free, start, self.current_stream().number).atexit = False
        return block

    def _free(self, start, stream):
        with self._lock:
            self._starts.remove(start)
            block, _ = self._blocks.pop(start)
        if block not in self._pinned:  # Their allocator waits for the copies by itself.
            self.trace.append(Free(stream, block))


def _tensors_in(values):
    leaves = tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided]


def _find_site():
    """The function of paceline's that asked for this, outside its helpers for waiting. Empty for a test's own code."""
    frame = sys._getframe()
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if code is executor.SerialExecutor._follow.__code__:
            awaited = "its submitter" if frame.f_back and _is_last_line(frame) else "earlier tasks"
            return f"{frame.f_back.f_locals['kind']!r} waits for {awaited}"
        is_helper = module.startswith("paceline.comm") and code is not executor.SerialExecutor.close.__code__
        if module.startswith("paceline.") and not is_helper:
            return code.co_qualname
        if module.startswith("tests.") and not module.startswith("tests.support") and module != "tests.engine.harness":
            return ""
        frame = frame.f_back
    return ""


def _is_last_line(frame):
    return frame.f_lineno == max(line for *_, line in frame.f_code.co_lines() if line)


def sites_of_waits(trace):
    return {entry.site for entry in trace if isinstance(entry, Wait) and entry.site}


def find_races(trace, without=None):
    """A description of each. `without` is a site whose waits are left out."""
    clocks, events, races = defaultdict(dict), {}, set()
    latest = defaultdict(dict)  # by block: the last access of each kind, and its stream's count at that time
    freed = defaultdict(list)  # by the stream that may reuse them

    def merge(stream, clock):
        clocks[stream] |= {other: count for other, count in clock.items() if count > clocks[stream].get(other, 0)}

    def check(accesses, stream, what):
        for earlier, count in accesses:
            if earlier.stream != HOST and count > clocks[stream].get(earlier.stream, 0):
                races.add(f"{what} may overtake {earlier.where}")

    for entry in trace:
        if isinstance(entry, Free):
            freed[entry.stream] += latest.pop(entry.block, {}).values()
            continue
        merge(entry.stream, clocks[HOST])
        if isinstance(entry, Record):
            events[entry.event] = clocks[entry.stream].copy()
        elif isinstance(entry, Wait):
            merge(entry.stream, {} if entry.site == without else events[entry.event])
        else:
            check(freed.pop(entry.stream, ()), entry.stream, "the reuse of freed memory")
            known = latest[entry.block].values()
            overlapping = (pair for pair in known if pair[0].start < entry.stop and entry.start < pair[0].stop)
            check((pair for pair in overlapping if entry.writes or pair[0].writes), entry.stream, entry.where)
            count = clocks[entry.stream][entry.stream] = clocks[entry.stream].get(entry.stream, 0) + 1
            latest[entry.block][entry[:5]] = entry, count
    return sorted(races)
