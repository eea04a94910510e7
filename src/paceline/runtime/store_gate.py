"""Keeps processes without the job's secret out of torch's TCPStore, which itself admits anyone.

    a store's client -> its process's forwarder -> the network -> the master's forwarder -> the store

A forwarder is a child process, since torch may use the store while it holds the GIL. It accepts the connections of its
parent alone. The master's also listens on the store's public port, where both ends prove that they know the secret.
The store itself listens on loopback, with a filter that drops every packet but its forwarder's.

This file runs as that child, and the site hook loads it. It imports the standard library alone, from Python 3.8.
"""

from __future__ import annotations

import asyncio
import ctypes
import errno
import hmac
import itertools
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple, Tuple  # noqa: UP035

SECRET_VARIABLE = "PACELINE_SECRET"

_LOCAL, _STORE = "127.0.0.1", "127.0.0.2"
_FIRST_SOURCE = IPv4Address("127.1.0.1")
_SO_ATTACH_FILTER = 26
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_HANDSHAKE_SECONDS = 30.0
_LAST_BYTES_SECONDS = 5.0
_MAX_WARNINGS = 3

Streams = Tuple[asyncio.StreamReader, asyncio.StreamWriter]  # noqa: UP006 (evaluated by Python 3.8)


class Route(NamedTuple):
    """Where this process reaches a store."""

    host: str
    port: int
    forwarder: subprocess.Popen[bytes]
    listener: socket.socket | None = None
    """In the master's process, the socket on which the store must listen. It has the same port."""


def listen(host: str, port: int) -> socket.socket:
    """On the interface that the launcher chose or, as torch would, on all."""
    if host == os.environ.get("MASTER_ADDR"):
        with suppress(OSError):  # The address may be one that a router translates.
            return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6)


def route_as_client(host: str, port: int) -> Route:
    with socket.create_server((_LOCAL, 0)) as local:
        return Route(_LOCAL, local.getsockname()[1], _start_forwarder({"local": local}, host, port))


def route_as_master(public: socket.socket, host: str) -> Route:
    """`public` comes from `listen(host, ...)`, for where the other processes expect the store."""
    # Binding this port on every address keeps all other users from sending from it.
    with public, socket.socket() as source:
        source.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        source.bind(("", 0))
        listener, local = _listen_on_both()
        with local:
            _admit_only(listener, source.getsockname()[1])
            listener.listen(socket.SOMAXCONN)
            sockets = {"local": local, "public": public, "source": source}
            forwarder = _start_forwarder(sockets, host, public.getsockname()[1])
            return Route(_LOCAL, local.getsockname()[1], forwarder, listener)


def _listen_on_both() -> tuple[socket.socket, socket.socket]:
    """The master connects to the port on which its store listens, so its forwarder needs the same one."""
    while True:
        listener = socket.socket()
        listener.bind((_STORE, 0))
        try:
            return listener, socket.create_server((_LOCAL, listener.getsockname()[1]))
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise


def _admit_only(listener: socket.socket, source_port: int) -> None:
    """Attach a classic BPF program, which needs no privilege. It sees a packet from its TCP header on."""
    load_half_word, jump_if_equal, give = 0x28, 0x15, 0x06
    program = [(load_half_word, 0, 0, 0), (jump_if_equal, 0, 1, source_port), (give, 0, 0, 2**32 - 1), (give, 0, 0, 0)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    with suppress(OSError):  # A sandbox such as gVisor has no filters, and no other users either.
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
        )


def _start_forwarder(sockets: dict[str, socket.socket], host: str, port: int) -> subprocess.Popen[bytes]:
    descriptors = {name: item.fileno() for name, item in sockets.items()}
    command = [sys.executable, "-I", "-S", __file__, json.dumps([os.getpid(), host, port, descriptors])]
    # Its input closes when this process ends. A scheduler may signal every process, while a save still needs the store.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=list(descriptors.values()))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Forwarder:
    def __init__(self, parent: int, host: str, port: int, descriptors: dict[str, int]) -> None:
        self._parent, self._public_address = parent, (host, port)
        self._sockets = {name: socket.socket(fileno=descriptor) for name, descriptor in descriptors.items()}
        self._store_address = _STORE, self._sockets["local"].getsockname()[1]
        self._secret = os.fsencode(os.environ[SECRET_VARIABLE])
        self._sources = itertools.count()
        self._warnings = 0
        self._open: set[asyncio.Future[None]] = set()
        self._parents_connections = 0
        self._public: asyncio.Future[asyncio.Server] | None = None

    async def run(self) -> None:
        """Return when the parent has ended, and what it sent last has been passed on."""
        local = await _serve(self._serve_parent, self._sockets["local"])
        input_closed = asyncio.get_running_loop().run_in_executor(None, os.read, 0, 1)
        while os.getppid() == self._parent and not input_closed.done():  # A fork of the parent may hold the input open.
            await asyncio.wait([input_closed], timeout=0.5)
        local.close()
        await self._close_public_port()
        if self._open:
            await asyncio.wait(self._open, timeout=_LAST_BYTES_SECONDS)

    async def _serve_parent(self, near: Streams) -> None:
        if not _is_from(self._parent, near[1]):
            return
        if "source" not in self._sockets:
            await self._join(near, await self._reach_master())
            return
        # A store is its own client for as long as it exists. Afterwards another process may want its port.
        self._parents_connections += 1
        try:
            if self._public is None:
                public = self._sockets.pop("public", None) or listen(*self._public_address)
                self._public = asyncio.ensure_future(_serve(self._serve_network, public))
            await self._join(near, await self._reach_store())
        finally:
            self._parents_connections -= 1
            if not self._parents_connections:
                await self._close_public_port()

    async def _close_public_port(self) -> None:
        public, self._public = self._public, None
        if public:
            (await public).close()

    async def _serve_network(self, near: Streams) -> None:
        if await asyncio.wait_for(self._shake_hands(near, b"master", b"client"), _HANDSHAKE_SECONDS):
            await self._join(near, await self._reach_store())
        else:
            self._warn(
                f"the job's store refused {near[1].get_extra_info('peername')[0]}, which lacks the job's secret."
            )

    async def _reach_store(self) -> Streams:
        """Every connection comes from the one port that the filter admits, so each needs an address of its own."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        connection.bind((str(_FIRST_SOURCE + next(self._sources)), self._sockets["source"].getsockname()[1]))
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, self._store_address)
        return await asyncio.open_connection(sock=connection)

    async def _reach_master(self) -> Streams:
        """The master may start at any time. The parent's own timeout limits the wait."""
        while True:
            with suppress(OSError, EOFError):
                far = await asyncio.open_connection(*self._public_address)
                if await self._shake_hands(far, b"client", b"master"):
                    return far
                far[1].close()
                where = ":".join(map(str, self._public_address))
                self._warn(f"the store at {where} is not this job's, or has another value of {SECRET_VARIABLE}.")
                await asyncio.sleep(1)
            await asyncio.sleep(0.05)

    async def _shake_hands(self, streams: Streams, own_role: bytes, other_role: bytes) -> bool:
        """Whether the other end knows the secret, which is never sent."""
        reader, writer = streams
        writer.write(own := os.urandom(_NONCE_BYTES))
        other = await reader.readexactly(_NONCE_BYTES)
        writer.write(hmac.digest(self._secret, own_role + own + other, "sha256"))
        proof = await reader.readexactly(_PROOF_BYTES)
        return hmac.compare_digest(proof, hmac.digest(self._secret, other_role + other + own, "sha256"))

    async def _join(self, near: Streams, far: Streams) -> None:
        copies = [asyncio.ensure_future(_copy(near[0], far[1])), asyncio.ensure_future(_copy(far[0], near[1]))]
        self._open.update(copies)
        await asyncio.wait(copies)
        self._open.difference_update(copies)

    def _warn(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            print(f"paceline: warning: {text}", file=sys.stderr, flush=True)


async def _serve(handler: Callable[[Streams], Awaitable[None]], listener: socket.socket) -> asyncio.Server:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.TimeoutError):
            await handler((reader, writer))
        writer.close()

    return await asyncio.start_server(serve, sock=listener, backlog=socket.SOMAXCONN)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


def _is_from(pid: int, connection: asyncio.StreamWriter) -> bool:
    """Whether the process `pid` holds the other end of a connection on loopback."""
    (address, port), (_, own_port) = connection.get_extra_info("peername"), connection.get_extra_info("sockname")
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            held.add(os.readlink(descriptor))  # noqa: PTH115 (Path.readlink needs Python 3.9)
    for table in filter(Path.exists, [Path("/proc/net/tcp6"), Path("/proc/net/tcp")]):
        for row in map(str.split, table.read_text().splitlines()):
            if row[1].endswith(f":{port:04X}") and row[2].endswith(f":{own_port:04X}") and f"socket:[{row[9]}]" in held:
                return bool(address == _LOCAL)
    return False


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(Forwarder(*json.loads(sys.argv[1])).run())
    os._exit(0)  # Connections that are still being made need no goodbye.
