"""Test hosts on this machine: network namespaces joined by a switch, with links that can be slowed, delayed or cut.

The switch has a namespace of its own and no route out, so nothing that a host sends can leave the machine.
"""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from paceline.bench import delay
from paceline.bench.emulation import host_setup, rate_limit
from paceline.bench.suite import bits_per_second
from tests.support import needs

SUBNET = "10.77.0"


@dataclass(frozen=True)
class Network:
    name: str
    size: int
    subnet: str = field(default=SUBNET, kw_only=True)

    @property
    def hosts(self):
        """The names of the hosts, which are also those of their namespaces."""
        return [f"{self.name}{index}" for index in range(self.size)]

    @property
    def switch(self):
        return f"{self.name}-switch"

    def address(self, index):
        return f"{self.subnet}.{index + 1}"

    def job_variables(self):
        """What the ranks of a job need to meet at the first host."""
        return {"MASTER_ADDR": self.address(0), "GLOO_SOCKET_IFNAME": "eth0"}

    def on(self, index, *command):
        """A command line that runs `command` on a host."""
        return _in_namespace(self.hosts[index], *command)

    def enter(self, index):
        """Move the calling thread to a host, along with the threads and processes that it starts from now on."""
        with Path("/run/netns", self.hosts[index]).open() as namespace:
            set_namespace(namespace)

    def set_rate(self, index, rate):
        """Limit a host's link in both directions to a rate such as "50mbit"."""
        limit = rate_limit(bits_per_second(rate))
        _configure(self.hosts[index], f"tc qdisc replace dev eth0 {limit}")
        _configure(self.switch, f"tc qdisc replace dev port{index} {limit}")

    def cut(self, index):
        """Drop a host's packets at the switch. Its interface stays up, so no program is told."""
        _configure(self.switch, f"ip link set port{index} nomaster")

    def mend(self, index):
        _configure(self.switch, f"ip link set port{index} master switch")

    def add_tunnel(self):
        """Join the hosts as Tailscale does: by UDP, with a small MTU and a lone address from 100.64/10 on each."""
        for index, host in enumerate(self.hosts):
            peers = [self.address(other) for other in range(self.size) if other != index]
            _configure(
                host,
                "ip link add tunnel0 mtu 1280 up type vxlan id 1 dstport 4789 dev eth0",
                *(f"bridge fdb append 00:00:00:00:00:00 dev tunnel0 dst {peer}" for peer in peers),
                f"ip address add 100.{100 + index}.0.1/32 dev tunnel0",
                "ip route add 100.64.0.0/10 dev tunnel0",
            )

    def crash(self, index):
        """Kill everything that runs on a host. Unless its link is cut, its peers see their connections close."""
        self.signal(index, signal.SIGSTOP)  # First, so that none can react to the death of another.
        self.signal(index, signal.SIGKILL)

    def signal(self, index, number):
        for pid in self.pids(index):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def pids(self, index):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self.hosts[index]]).split()))


@contextmanager
def emulated_network(size, rate=None, delay_ms=0, subnet=SUBNET):
    """Bring up `size` hosts, and afterwards end everything that runs on them.

    Each link is limited to `rate`, and delays packets by `delay_ms` in each direction. A packet crosses two links.
    """
    needs.root()
    needs.programs("ip", "tc")
    network = Network(f"t{secrets.token_hex(3)}h", size, subnet=subnet)
    with ExitStack() as cleanup:
        for namespace in network.switch, *network.hosts:
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
        _configure(network.switch, "ip link add switch type bridge", "ip link set switch up")
        for index, host in enumerate(network.hosts):
            cleanup.callback(network.crash, index)
            port, far_end = f"port{index}", f"host{index}"
            if delay_ms:
                cleanup.enter_context(_delay_line(network.switch, port, far_end, delay_ms))
            else:
                _configure(network.switch, f"ip link add {port} type veth peer name {far_end}")
            _configure(
                network.switch, f"ip link set {far_end} netns {host} name eth0", f"ip link set {port} master switch up"
            )
            _configure(host, *host_setup(network.address(index)))
            if rate:
                network.set_rate(index, rate)
        yield network


def set_namespace(file):
    """Move the calling thread to the network namespace that the open `file` refers to."""
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(os.strerror(ctypes.get_errno()))


@contextmanager
def _delay_line(namespace, first, second, delay_ms):
    command = _in_namespace(namespace, sys.executable, "-I", delay.__file__, first, second, delay_ms / 1000)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline(), "a delayed link needs /dev/net/tun"
        yield


def _in_namespace(namespace, *command):
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def _configure(namespace, *lines):
    subprocess.run(_in_namespace(namespace, "sh", "-ec", "\n".join(lines)), check=True, timeout=60)
