"""Running a function of the agent on a host that has only Python, with its standard input and output attached."""

import ast
import asyncio
import json
import math
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from paceline.errors import PacelineError
from paceline.launch.agent import protocol
from paceline.launch.hosts import Host
from paceline.launch.transport import Transport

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
sources, argument = json.loads(sys.stdin.buffer.read({program_size}))
class Importer:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in sources else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
getattr(importlib.import_module({module!r}), {function!r})(argument)
"""


class HostError(PacelineError):
    """Something went wrong on one host, or on the way to it."""

    def __init__(self, host: Host, what: str, fix: str, status: int = 1) -> None:
        super().__init__(f"{host}: {what}. {fix}")
        self.host, self.what, self.fix, self.status = host, what, fix, status


class ConnectionDropped(HostError):
    """A busy server closed the connection before anything ran, so it is safe to try again."""


class Channel:
    def __init__(self, transport: Transport, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._transport, self._process = transport, process
        self._stdin, self.output, self._stderr = process.stdin, process.stdout, process.stderr
        self._error_text = b""
        self._unsent = bytearray()
        self._window_bytes = transport.stdin_window_bytes
        self._error_reader = asyncio.create_task(self._read_stderr())

    @classmethod
    async def open(
        cls, transport: Transport, host: Host, function: Callable[[Any], None], argument: object, timeout_seconds: float
    ) -> Self:
        """Call `function` with `argument` on `host`, and return once it has written `protocol.READY_LINE`."""
        # A new session keeps Ctrl-C from reaching it, so that the launcher can stop the job in the right order.
        process = await asyncio.create_subprocess_exec(
            *agent_command(transport, host), stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True, limit=1 << 23
        )
        channel = cls(transport, process)
        try:
            async with asyncio.timeout(None if math.isinf(timeout_seconds) else timeout_seconds):
                program = json.dumps([_sources_of(function.__module__), argument]).encode()
                channel._stdin.write(_loader(function, len(program), paced=transport.stdin_window_bytes is not None))
                await channel.output.readuntil(_REQUEST)
                channel.write(program)
                await channel.output.readuntil(protocol.READY_LINE)
        except TimeoutError:
            await channel.disconnect()
            reason = f"no answer in {timeout_seconds:g} s"
            fix = f"{transport.suggest_fix(host, reason)} If it is only slow, raise --start-timeout."
            raise HostError(host, f"cannot start the agent ({reason})", fix) from None
        except (EOFError, asyncio.LimitOverrunError):
            await channel.disconnect()
            reason = await channel.last_error_line() or "no error message"
            was_dropped = transport.was_dropped(channel._error_text.decode(errors="replace"))
            error = ConnectionDropped if was_dropped else HostError
            raise error(host, f"cannot start the agent ({reason})", transport.suggest_fix(host, reason)) from None
        except asyncio.CancelledError:
            await channel.disconnect()
            raise
        return channel

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def write(self, data: bytes) -> None:
        """Send as much as the transport's window allows. The rest follows as the agent's acknowledgements arrive."""
        if self._window_bytes is not None:
            self._unsent += data
            data = bytes(self._unsent[: self._window_bytes])
            del self._unsent[: len(data)]
            self._window_bytes -= len(data)
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close_input(self) -> None:
        self._stdin.close()

    async def disconnect(self) -> None:
        self.close_input()
        try:
            await asyncio.wait([asyncio.create_task(self._process.wait())], timeout=0.2)
        finally:
            if not self.has_ended:
                with suppress(ProcessLookupError):
                    self._process.kill()
        await asyncio.wait([self._error_reader, asyncio.create_task(self._process.wait())], timeout=1)
        self._error_reader.cancel()

    async def last_error_line(self) -> str:
        """Call when the output has ended."""
        await asyncio.wait([self._error_reader], timeout=1)
        lines = self._error_text.decode(errors="replace").strip().splitlines()
        return self._transport.error_line(lines).rstrip(".") if lines else ""

    async def _read_stderr(self) -> None:
        while data := await self._stderr.read(4096):
            printed = self._error_text + data
            self._error_text = printed.replace(_ACK, b"")[-4096:]
            if self._window_bytes is not None:
                self._window_bytes += printed.count(_ACK) * _ACK_BYTES
                self.write(b"")


def agent_command(transport: Transport, host: Host) -> list[str]:
    return transport.python_command(host, ["-I", "-Xutf8", "-c", _BOOTSTRAP, "paceline-agent"])


def _loader(function: Callable[[Any], None], program_size: int, paced: bool) -> bytes:
    loader = _LOADER.format(
        request=_REQUEST,
        paced=paced,
        ack=_ACK,
        ack_bytes=_ACK_BYTES,
        program_size=program_size,
        module=function.__module__,
        function=function.__name__,
    )
    return ascii(loader).encode() + b"\n"


@cache
def _sources_of(module: str) -> dict[str, str]:
    return _collect_sources(module, {})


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
