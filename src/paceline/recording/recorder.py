"""Records each rank's steps, and sends the records to rank 0's disk through the job's store.

This runs on its own thread and starts no collective, so ranks need not agree on whether they record, and training never
waits for it.
"""

import ctypes
import itertools
import json
import os
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from paceline import _torch, log, telemetry
from paceline.errors import PacelineError
from paceline.files import replacing
from paceline.recording import FILE_NAME, Flow, RankRecord, StepEnd, StepSampler, has_timeline
from paceline.runtime.process import at_exit, uncaught_exception
from paceline.runtime.ranks import server_count

VARIABLE = "PACELINE_RECORD"
_TICK_SECONDS = 1.0
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2.0, 30.0  # between two versions of the file
_FINAL_WAIT_SECONDS = 3.0  # how long rank 0 waits for ranks that end after it
_MAX_PENDING_STEPS = 10_000
_recorder_numbers = itertools.count()

Item = TypeVar("Item")

# A Python socket would take over the descriptor, and could change whether it blocks.
_libc = ctypes.PyDLL(None)
# These fields of struct tcp_info: tcpi_busy_time, tcpi_rwnd_limited, tcpi_bytes_sent and tcpi_bytes_retrans.
_TCP_INFO = struct.Struct("168xQQ16xQQ")
# A connection that carries only small messages spends its time waiting for delayed acknowledgements.
_MIN_BYTES, _MIN_SHARE = 2**20, 1 / 20


class LayerTimer:
    """Times a model's forward, and each of its layers in the steps of a timeline, without changing the model.

    A hook on the model would end up in its copies and pickles, and TorchScript would refuse it. So this uses a global
    module hook, and keeps that cheap by removing it as soon as forward begins.
    """

    def __init__(self, model: nn.Module) -> None:
        self.in_detail = False
        self.backwards = self.exchanges = 0  # since the last optimizer step
        self._names = {id(module): name for name, module in model.named_modules()}
        self._layers = {id(module) for module in model.modules() if list(module.parameters(recurse=False))}
        self._hook: RemovableHandle | None = None
        self._open: dict[str, tuple[str, float]] = {}  # by kind, the name and start of each span that is under way
        self._gradient_seconds = 0.0

    def backward_begins(self) -> None:
        self._end("pause", "forward layer", "forward")
        self.backwards += 1
        self._gradient_seconds = time.perf_counter()
        # Compiled code would be compiled again whenever the hook was added or removed.
        if _torch.has_compiled():
            self.unhook()
        elif self._hook is None:
            self._hook = nn.modules.module.register_module_forward_pre_hook(self._module_begins)

    def gradients_arrived(self, first_name: str, last_name: str) -> None:
        """Takes the names of the first and the last parameter that backward has come to since the last call."""
        if self.in_detail:
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in (first_name, last_name))
            telemetry.record("backward layer", " to ".join(layers), self._gradient_seconds)
            self._gradient_seconds = time.perf_counter()

    def unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _module_begins(self, module: nn.Module, _inputs: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._names:
            return
        if _torch.current_task_id() != _torch.NO_TASK:  # a backward is recomputing activations
            return
        if "forward" not in self._open:
            if not module.training and not torch.is_grad_enabled():
                self._open.setdefault("pause", ("", time.perf_counter()))
                return
            self._end("pause")
            self._open["forward"] = "", time.perf_counter()
        if not self.in_detail:
            self.unhook()
        elif id(module) in self._layers:
            self._end("forward layer")
            self._open["forward layer"] = self._names[id(module)], time.perf_counter()

    def _end(self, *kinds: str) -> None:
        for kind in kinds:
            if kind in self._open:
                telemetry.record(kind, *self._open.pop(kind))


class Recorder:
    current: ClassVar["Recorder | None"] = None

    def __init__(self, folder: Path, device: torch.device, first_step: int = 0) -> None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        self.record = RankRecord(rank, world_size, socket.gethostname(), device.type, server_count(), first_step)
        self.record.run_id = os.environ.get("TORCHELASTIC_RUN_ID")
        self._path = folder.absolute() / FILE_NAME
        self._step = first_step
        self._exchange_end_seconds: float | None = None
        self._wire_seconds = 0.0
        self._timers: list[LayerTimer] = []
        self._boundaries: deque[StepEnd] = deque(maxlen=_MAX_PENDING_STEPS)
        self._sampler = StepSampler(StepEnd(first_step, time.perf_counter()))
        # This reference keeps rank 0's store alive. A clone has its own connection, so its calls block no others.
        self._default_store = _torch.default_store()
        self._store = dist.PrefixStore(f"paceline/record{next(_recorder_numbers)}", self._default_store.clone())
        self._has_warned = self._failed = False
        self._closing = threading.Event()
        telemetry.keep_spans()
        self._thread = threading.Thread(target=self._run, name="paceline recorder", daemon=True)
        self._thread.start()
        # The hook is global because DDP's users may create, wrap or replace their optimizer at any time.
        self._hook = register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: self.end_step()))
        Recorder.current = self

    def watch(self, model: nn.Module) -> LayerTimer:
        self._timers.append(LayerTimer(model))
        return self._timers[-1]

    def end_exchange(self, watch: LayerTimer, wire_seconds: float = 0.0) -> None:
        """Call at the end of each backward that sends the gradients of the model under `watch`."""
        watch.exchanges += 1
        self._exchange_end_seconds = time.perf_counter()
        self._wire_seconds += wire_seconds

    def end_step(self) -> None:
        """Called after every optimizer's step. Several that follow the same backward count as one."""
        if not any(watch.backwards for watch in self._timers):
            return
        self._step += 1
        seconds, exchanges = self._exchange_end_seconds or time.perf_counter(), max(w.exchanges for w in self._timers)
        self._boundaries.append(StepEnd(self._step, seconds, self._wire_seconds, exchanges))
        self._exchange_end_seconds, self._wire_seconds = None, 0.0
        taken = self._step - self.record.first_step
        for watch in self._timers:
            watch.backwards = watch.exchanges = 0
            watch.in_detail = has_timeline(taken) or has_timeline(taken + 1)

    def close(self, *, failed: bool) -> None:
        """Returns within seconds, even if other ranks have died."""
        Recorder.current = None
        self._hook.remove()
        for watch in self._timers:
            watch.unhook()
        self._failed = failed
        self._closing.set()
        self._thread.join(_FINAL_WAIT_SECONDS if failed else 3 * _FINAL_WAIT_SECONDS)

    def _run(self) -> None:
        began = time.monotonic()
        due = began + _MIN_INTERVAL_SECONDS
        with suppress(dist.DistError):  # the job has ended, or is about to fail with its own error
            while not self._closing.wait(_TICK_SECONDS):
                if self._process_new_steps() and (now := time.monotonic()) >= due:
                    self._publish()
                    due = now + min(max((now - began) / 4, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
            self._process_new_steps()
            self._sampler.finish()
            self.record.state = "failed" if self._failed else "ended"
            # After a failure the store may be gone, and torch's errors about that would hide the real cause.
            if self._sampler.steps and (self.record.rank == 0 or not self._failed):
                self._publish()

    def _process_new_steps(self) -> bool:
        """Returns whether any step has ended since the last call."""
        boundaries = _drain(self._boundaries)
        self._sampler.add(_drain(telemetry.spans))
        for boundary in boundaries:
            self._sampler.end_step(boundary)
            self.record.last_step = boundary.step
        return bool(boundaries)

    def _publish(self) -> None:
        record = self.record
        record.steps, record.timelines, record.flows = (
            self._sampler.steps,
            list(self._sampler.timelines),
            measure_flows(),
        )
        line = json.dumps(vars(record), separators=(",", ":"))
        if record.rank != 0:
            self._store.set(f"{record.rank}/{record.state}", line)
            return
        others = range(1, record.world_size)
        deadline = time.monotonic() + (_FINAL_WAIT_SECONDS if record.state == "ended" and others else 0)
        while time.monotonic() < deadline and not self._store.check([f"{rank}/ended" for rank in others]):
            time.sleep(0.01)
        self._write([line.encode(), *filter(None, map(self._latest_of, others))])

    def _latest_of(self, rank: int) -> bytes | None:
        keys = f"{rank}/ended", f"{rank}/running"
        return next((self._store.get(key) for key in keys if self._store.check([key])), None)

    def _write(self, lines: list[bytes]) -> None:
        try:
            with replacing(self._path, fix="Training continues without the recording.") as (file,):
                file.writelines(line + b"\n" for line in lines)
        except PacelineError as error:
            if not self._has_warned:
                log.warning(str(error))
            self._has_warned = True


@contextmanager
def recording(folder: Path, device: torch.device, first_step: int) -> Iterator[Recorder]:
    recorder, failed = Recorder(folder, device, first_step), True
    try:
        yield recorder
        failed = False
    finally:
        recorder.close(failed=failed)


def wanted_recorder(device: torch.device) -> Recorder | None:
    """The current recorder. If there is none and PACELINE_RECORD is set, starts one for the rest of the process."""
    if Recorder.current is None and (folder := os.environ.get(VARIABLE)):
        path = Path(folder).expanduser()
        if dist.get_rank() == 0:
            with replacing(path / FILE_NAME, fix=f"Set {VARIABLE} to another folder."):
                pass  # This reports a bad folder early, and clears an earlier job's recording.
        recorder = Recorder(path, device)
        at_exit(lambda: recorder.close(failed=uncaught_exception() is not None), priority=1)
    return Recorder.current


def _drain(queue: deque[Item]) -> list[Item]:
    """Takes the queue's current items, while other threads may append more."""
    return [queue.popleft() for _ in range(len(queue))]


def measure_flows() -> list[Flow]:
    """The speed of this process's TCP connections, from the kernel's counters.

    A collective ends at the same time on all ranks, so its duration does not show which link was slow. The counters
    do, because only the connections over that link had data in flight for the whole time.
    """
    connections = [each for each in _connections() if each.source != each.destination]
    min_bytes = max(_MIN_BYTES, _MIN_SHARE * max((each.sent_bytes for each in connections), default=0))
    by_ends = defaultdict(list)
    for connection in connections:
        if connection.sent_bytes >= min_bytes:
            by_ends[connection.source, connection.destination].append(connection)
    return [
        Flow(*ends, sum(each.sent_bytes for each in alike), sum(each.busy_seconds for each in alike))
        for ends, alike in by_ends.items()
    ]


def count_sent_bytes() -> int:
    """The total of all open connections, without headers or retransmissions."""
    return sum(connection.sent_bytes for connection in _connections())


def _connections() -> Iterator[Flow]:
    info = ctypes.create_string_buffer(_TCP_INFO.size)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208 (the names are all that is wanted)
        size = ctypes.c_uint32(_TCP_INFO.size)
        failed = _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        if failed or size.value < _TCP_INFO.size:
            continue
        busy_microseconds, unread_microseconds, sent_bytes, resent_bytes = _TCP_INFO.unpack(info.raw)
        source, destination = _address(_libc.getsockname, descriptor), _address(_libc.getpeername, descriptor)
        if source and destination:
            # Time spent waiting for the peer to read does not count against the link.
            yield Flow(source, destination, sent_bytes - resent_bytes, (busy_microseconds - unread_microseconds) / 1e6)


def _address(query: Any, descriptor: int) -> str | None:
    address = ctypes.create_string_buffer(28)  # a struct sockaddr_in6, or the shorter sockaddr_in
    if query(descriptor, address, ctypes.byref(ctypes.c_uint32(len(address)))):
        return None
    (family,) = struct.unpack_from("H", address.raw)
    packed = address.raw[4:8] if family == socket.AF_INET else address.raw[8:24]
    return socket.inet_ntop(family, packed).removeprefix("::ffff:")
