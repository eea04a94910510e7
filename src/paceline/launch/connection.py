"""The launcher's end of its connection to one agent."""

import ast
import asyncio
import itertools
import json
import math
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from paceline.errors import PacelineError
from paceline.launch.agent import main, protocol
from paceline.launch.hosts import Host
from paceline.launch.transport import Transport
from paceline.runtime import sitehook

# This command runs the first line of stdin, which is the loader below. The loader then reads the agent's modules.
_BOOTSTRAP = "import sys; exec(eval(sys.stdin.buffer.readline()))"
# Grid Engine's qrsh hangs if it is given more than a pipe holds before its command runs, so the loader must ask for the
# modules.
_REQUEST = b"paceline loader ready\n"
# If the transport needs flow control, the agent writes this line to stderr for each block of input that it has read.
_ACK, _ACK_BYTES = b"paceline read input\n", 1024
_LOADER = """
if sys.version_info < (3, 8):
    sys.exit("python3 is older than 3.8")
import importlib.util, io, json, os
class Input(io.RawIOBase):
    unreported = 0
    def readable(self):
        return True
    def readinto(self, buffer):
        count = os.readv(0, [buffer])
        acks, self.unreported = divmod(self.unreported + count, {ack_bytes})
        if acks:
            os.write(2, {ack!r} * acks)
        return count
if {paced}:
    sys.stdin = io.TextIOWrapper(io.BufferedReader(Input()))
os.write(1, {request!r})
sources = json.loads(sys.stdin.buffer.read({sources_size}))
class Importer:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in sources else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
importlib.import_module({main!r}).main(sources[{sitehook!r}])
"""


class HostError(PacelineError):
    """Something went wrong on one host, or on the way to it."""

    def __init__(self, host: Host, what: str, fix: str, status: int = 1) -> None:
        super().__init__(f"{host}: {what}. {fix}")
        self.host, self.what, self.fix, self.status = host, what, fix, status


class ConnectionDropped(HostError):
    """A busy server closed the connection before anything ran, so it is safe to try again."""


class LauncherSuspended(HostError):
    """A host's agent has gone because the launcher was silent, and not for any fault of the host's."""


class AgentConnection:
    def __init__(self, transport: Transport, host: Host, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.host = host
        self.on_event: Callable[[protocol.Message], None] = lambda event: None
        self.failure: BaseException | None = None
        self._transport = transport
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._last_heard = time.monotonic()
        self._last_heartbeat = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        self._suspended_seconds = 0.0
        self._error_text = b""
        self._unsent = bytearray()
        self._window_bytes = transport.stdin_window_bytes
        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[protocol.Message]] = {}
        self._readers = [asyncio.create_task(self._read_stderr())]
        self._heartbeats: asyncio.Future[None] = asyncio.Future()

    @classmethod
    async def open(cls, transport: Transport, host: Host, timeout_seconds: float) -> Self:
        # A new session keeps Ctrl-C from reaching it, so that the launcher can stop the job in the right order.
        process = await asyncio.create_subprocess_exec(
            *agent_command(transport, host), stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True, limit=1 << 23
        )
        agent = cls(transport, host, process)
        try:
            async with _timeout(timeout_seconds):
                loader, modules = _agent_program(paced=transport.stdin_window_bytes is not None)
                agent._stdin.write(loader)
                await agent._stdout.readuntil(_REQUEST)
                agent._write(modules)
                await agent._stdout.readuntil(protocol.READY_LINE)
        except TimeoutError:
            await agent._disconnect()
            reason = f"no answer in {timeout_seconds:g} s"
            fix = f"{transport.suggest_fix(host, reason)} If it is only slow, raise --start-timeout."
            raise HostError(host, f"cannot start the agent ({reason})", fix) from None
        except (EOFError, asyncio.LimitOverrunError):
            await agent._disconnect()
            reason = agent._last_error_line() or "no error message"
            error = (
                ConnectionDropped if transport.was_dropped(agent._error_text.decode(errors="replace")) else HostError
            )
            raise error(host, f"cannot start the agent ({reason})", transport.suggest_fix(host, reason)) from None
        except asyncio.CancelledError:
            await agent._disconnect()
            raise
        agent._last_heard, agent._last_heartbeat = time.monotonic(), time.time()
        agent._readers.append(asyncio.create_task(agent._listen()))
        agent._heartbeats = asyncio.create_task(agent._send_heartbeats())
        return agent

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_heard

    async def call(self, service: str, timeout_seconds: float = 30, **arguments: object) -> Any:
        """Call one of the agent's services.

        If the host is lost meanwhile, this raises without waiting for the timeout.
        """
        if self.failure:
            raise self.failure
        request_id = next(self._request_ids)
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        self._send({"kind": "request", "id": request_id, "service": service, "arguments": arguments})
        try:
            async with _timeout(timeout_seconds):
                reply = await self._replies[request_id]
        except TimeoutError:
            what = f"its agent is stuck in {service!r} after {timeout_seconds:g} s"
            raise HostError(self.host, what, "Check its disks and mounts.") from None
        finally:
            del self._replies[request_id]
        if "error" in reply:
            raise HostError(self.host, **reply["error"])
        return reply["result"]

    async def close(self) -> None:
        """End the agent, which ends its workers. One that cannot be reached does so by itself."""
        self._stdin.close()
        # An agent that timed out while the launcher was suspended is letting its workers save, with its own deadline.
        deadline = math.inf if self._suspended_seconds else time.monotonic() + protocol.GRACE_SECONDS + 3
        while self._process.returncode is None and self.silent_seconds < 5 and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await self._disconnect()

    async def _disconnect(self) -> None:
        self._stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 0.2)
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()
        await asyncio.wait([*self._readers, asyncio.create_task(self._process.wait())], timeout=1)
        for task in [*self._readers, self._heartbeats]:
            task.cancel()

    async def _listen(self) -> None:
        try:
            while (line := await self._stdout.readline()).endswith(b"\n"):
                self._last_heard = time.monotonic()
                message = protocol.decode(line)
                if message["kind"] == "error":
                    self._fail(HostError(self.host, **message["error"]))
                elif message["kind"] == "reply":
                    if (reply := self._replies.get(message["id"])) and not reply.done():
                        reply.set_result(message)
                elif message["kind"] != "heartbeat":
                    self.on_event(message)
                await asyncio.sleep(0)  # Yield to the other hosts, however much this one prints.
        except Exception as error:
            self._fail(error)
            return
        await asyncio.wait(self._readers[:1], timeout=1)
        self._lose(self._last_error_line() or "its agent ended", "Check that it is up, and its system log.")

    async def _send_heartbeats(self) -> None:
        while not self._stdin.is_closing():
            self._send({"kind": "heartbeat"})
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            self._notice_suspension()
            if self.silent_seconds > protocol.LAUNCHER_TIMEOUT_SECONDS:
                self._lose(f"silent for {self.silent_seconds:.0f} s", "Check its power and its network cable.")

    def _notice_suspension(self) -> None:
        seconds, self._last_heartbeat = time.time() - self._last_heartbeat, time.time()
        if seconds > protocol.AGENT_TIMEOUT_SECONDS:
            self._suspended_seconds = seconds
            self._last_heard = time.monotonic()  # Nobody was listening, so the host has not been silent.

    def _lose(self, reason: str, fix: str) -> None:
        self._notice_suspension()
        if self._suspended_seconds:
            what = f"stopped the job, since the launcher was suspended for {self._suspended_seconds:.0f} s"
            fix = "Resume from the last checkpoint, with --detach and from a machine that stays awake."
            self._fail(LauncherSuspended(self.host, what, fix))
        else:
            self._fail(HostError(self.host, f"lost this host ({reason})", fix))

    async def _read_stderr(self) -> None:
        while data := await self._stderr.read(4096):
            printed = self._error_text + data
            self._error_text = printed.replace(_ACK, b"")[-4096:]
            if self._window_bytes is not None:
                self._window_bytes += printed.count(_ACK) * _ACK_BYTES
                self._write(b"")

    def _last_error_line(self) -> str:
        lines = self._error_text.decode(errors="replace").strip().splitlines()
        return self._transport.error_line(lines).rstrip(".") if lines else ""

    def _send(self, message: protocol.Message) -> None:
        self._write(protocol.encode(message))

    def _write(self, data: bytes) -> None:
        """Send as much as the transport's window allows. The rest follows as the agent's acknowledgements arrive."""
        if self._window_bytes is not None:
            self._unsent += data
            data = bytes(self._unsent[: self._window_bytes])
            del self._unsent[: len(data)]
            self._window_bytes -= len(data)
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(self.failure)


def error_with_status(message: str, status: int = 1) -> PacelineError:
    error = PacelineError(message)
    error.status = status
    return error


def agent_command(transport: Transport, host: Host) -> list[str]:
    return transport.python_command(host, ["-I", "-Xutf8", "-c", _BOOTSTRAP, "paceline-agent"])


def _timeout(seconds: float) -> asyncio.Timeout:
    return asyncio.timeout(None if math.isinf(seconds) else seconds)


@cache
def _agent_program(paced: bool) -> tuple[bytes, bytes]:
    """The loader, and the modules."""
    sources = json.dumps(_collect_sources(main.__name__, {})).encode()
    loader = _LOADER.format(
        request=_REQUEST,
        paced=paced,
        ack=_ACK,
        ack_bytes=_ACK_BYTES,
        sources_size=len(sources),
        main=main.__name__,
        sitehook=sitehook.__name__,
    )
    return ascii(loader).encode() + b"\n", sources


def _collect_sources(name: str, sources: dict[str, str]) -> dict[str, str]:
    """Add the module `name` to `sources`, with every paceline module that it imports, directly or not.

    Packages are sent empty, because their `__init__.py` may import what only the launcher has.
    """
    if name in sources:
        return sources
    if parent := name.rpartition(".")[0]:
        _collect_sources(parent, sources)
    spec = find_spec(name)
    assert spec and spec.origin
    sources[name] = "" if spec.submodule_search_locations else Path(spec.origin).read_text("utf-8")
    for node in ast.parse(sources[name]).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] == "paceline":
            is_package = not _collect_sources(node.module, sources)[node.module]
            for alias in node.names if is_package else ():
                _collect_sources(f"{node.module}.{alias.name}", sources)
    return sources
