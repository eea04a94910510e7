"""Testing whether hosts can connect to each other, and measuring the speed of their links.

A host listens only while the launcher asks it to, before any worker starts. It answers only to the token that it
gave the launcher, and all that it ever does is echo and send zeros.
"""

from __future__ import annotations

import bisect
import os
import random
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from paceline.launch.agent import protocol
from paceline.runtime import interfaces

CONNECT_SECONDS = 5.0

_PING, _STREAM = b"p", b"s"
# Below the ports that the kernel hands out by itself, so that no other connection takes the chosen one.
_PORTS = range(20000, 32000)
# No router of the internet forwards these. 100.64/10 is Tailscale's, and some clouds use the last two.
_PRIVATE_NETWORKS = [
    *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "100.64.0.0/10"),
    *("198.18.0.0/15", "240.0.0.0/4"),
]


class PortRange(NamedTuple):
    """Ports that a job needs, and one among them on which the host listens."""

    first: int
    last: int
    sample: int


class Endpoint(NamedTuple):
    interface: str
    address: str
    ports: list[PortRange]
    token: str

    @staticmethod
    def read(fields: list[Any]) -> Endpoint:
        """One that has travelled as JSON."""
        interface, address, ports, token = fields
        return Endpoint(interface, address, [PortRange(*numbers) for numbers in ports], token)


class Prober:
    def __init__(self) -> None:
        self._token = os.urandom(16).hex()
        self._listeners: list[socket.socket] = []
        self._claims: list[socket.socket] = []

    def listen(self, interface: str | None) -> list[Endpoint]:
        """Listen on `interface`, or on all that have a private address. The best for a job comes first."""
        addresses = interfaces.addresses()
        if interface is not None and interface not in addresses:
            known = ", ".join(f"{name} ({address})" for name, address in addresses.items())
            raise protocol.AgentError(
                f"no interface {interface!r} has an IPv4 address", f"Give --interface one of: {known}."
            )
        private = [name for name, address in addresses.items() if is_private(address)]
        names = [interface] if interface else sorted(private, key=lambda name: _preference(name, addresses[name]))
        # Torch's store takes a port of the first range. Gloo, NCCL and the servers let the kernel choose.
        endpoints = []
        for name in names:
            store_port = _claim_port(addresses[name], self._listeners)
            ports = [
                PortRange(_PORTS[0], _PORTS[-1], self._listen(addresses[name], store_port)),
                PortRange(*_ephemeral_ports(), self._listen(addresses[name], 0)),
            ]
            endpoints.append(Endpoint(name, addresses[name], ports, self._token))
        return endpoints

    def stop_listening(self) -> None:
        while self._listeners:
            with self._listeners.pop() as listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def claim_port(self, address: str) -> int:
        """A free port, which no other job on this host is given for as long as this agent lives."""
        return _claim_port(address, self._claims)

    def _listen(self, address: str, port: int) -> int:
        listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return int(listener.getsockname()[1])

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError), connection.makefile("rb") as reader:
            connection.settimeout(CONNECT_SECONDS)
            if reader.read(len(self._token)) != self._token.encode():
                return
            while (request := reader.read(1)) == _PING:
                connection.sendall(_PING)
            zeros = bytes(1 << 20) if request == _STREAM else b""
            while zeros:
                connection.sendall(zeros)


def _claim_port(address: str, claims: list[socket.socket]) -> int:
    """The claim lasts until the socket that is added to `claims` is closed."""
    for port in random.sample(_PORTS, 1000):
        with suppress(OSError), socket.socket() as trial:
            trial.bind((address, port))
            if sys.platform == "linux":
                claims.append(socket.socket(socket.AF_UNIX))
                claims[-1].bind(f"\0paceline-port-{port}")
            return port
    raise protocol.AgentError(f"no port from {_PORTS.start} to {_PORTS.stop} is free on {address}", "Free one.", 1)


def reach(endpoints: list[list[Any]]) -> list[protocol.Message]:
    """For each endpoint, the ports that are blocked and why, and the local address from which others were reached."""
    results: list[protocol.Message] = [{"blocked": []} for _ in endpoints]

    def attempt(result: protocol.Message, endpoint: Endpoint, ports: PortRange) -> None:
        try:
            with _connect(endpoint, ports) as connection:
                result["source"] = connection.getsockname()[0]
        except OSError as error:
            result["error"] = error.strerror or str(error)
            bisect.insort(result["blocked"], ports)

    threads = [
        threading.Thread(target=attempt, args=[results[index], endpoint, ports], daemon=True)
        for index, endpoint in enumerate(map(Endpoint.read, endpoints))
        for ports in endpoint.ports
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def answers(address: str, port: int) -> bool:
    """Whether the host at `address` is within reach. A refusal is an answer too."""
    try:
        socket.create_connection((address, port), CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionError)
    return True


def is_private(address: str) -> bool:
    return any(ip_address(address) in ip_network(network) for network in _PRIVATE_NETWORKS)


def describe_network() -> protocol.Message:
    """The interfaces' addresses, and the program with which the firewall is most likely managed."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
    firewall = next((name for name in ("ufw", "firewall-cmd") if shutil.which(name, path=path)), "iptables")
    return {"addresses": interfaces.addresses(), "firewall": firewall}


def round_trip(endpoint: list[Any]) -> float:
    """The median round-trip time, in seconds."""
    with _connect(Endpoint.read(endpoint)) as connection:
        return sorted(_ping(connection) for _ in range(11))[5]


def download_rate(endpoint: list[Any], seconds: float) -> float:
    """The rate of one TCP connection, in bits per second."""
    with _connect(Endpoint.read(endpoint)) as connection:
        connection.sendall(_STREAM)
        _receive_for(connection, seconds / 4)  # Past TCP's slow start and any burst allowance.
        return _receive_for(connection, seconds)


def loopback() -> str:
    return "lo" if sys.platform == "linux" else "lo0"


def _ephemeral_ports() -> tuple[int, int]:
    first, last = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    return int(first), int(last)


def _connect(endpoint: Endpoint, ports: PortRange | None = None) -> socket.socket:
    connection = socket.create_connection((endpoint.address, (ports or endpoint.ports[-1]).sample), CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(endpoint.token.encode())
    _ping(connection)
    return connection


def _ping(connection: socket.socket) -> float:
    start = time.perf_counter()
    connection.sendall(_PING)
    if connection.recv(1) != _PING:
        raise ConnectionError("another machine has that address")
    return time.perf_counter() - start


def _receive_for(connection: socket.socket, seconds: float) -> float:
    buffer = bytearray(1 << 20)
    received_bytes = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        received_bytes += connection.recv_into(buffer)
    return 8 * received_bytes / elapsed


def _preference(name: str, address: str) -> tuple[bool, bool, int, bool]:
    """A sort key that prefers physical interfaces, then fast ones, then the one that ssh arrived on."""
    card = Path("/sys/class/net", name)
    is_real = (card / "device").exists() or (card / "bonding").exists()
    megabits = 0
    with suppress(OSError, ValueError):
        megabits = max(0, int((card / "speed").read_text())) if is_real else 0
    return address.startswith("127."), not is_real, -megabits, address not in os.getenv("SSH_CONNECTION", "").split()
