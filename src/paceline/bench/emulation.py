"""A job on emulated links: each worker and server has a network namespace, behind a rate-limited link to one switch.

The launcher runs in a new namespace too, which holds the switch. The namespaces have no names, so the kernel removes
them when the launcher ends, even if it is killed.
"""

import os
import shutil
import subprocess
import sys
from ipaddress import ip_network

from paceline.bench import delay
from paceline.bench.suite import Link
from paceline.errors import InputError
from paceline.launch.hosts import Host, Hostfile, placeholder_hosts
from paceline.launch.launcher import LocalLauncher, run_in_foreground
from paceline.launch.spec import HostSetup, JobSpec

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_helpers: list[subprocess.Popen[bytes]] = []


class _Namespaces(LocalLauncher):
    def __init__(self, hostfile: Hostfile, holders: dict[Host, subprocess.Popen[bytes]]) -> None:
        self.known_hosts, self._holders = hostfile, holders

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        return [*_enter(self._holders[host]), sys.executable, *arguments]


def emulated_launch_command(link: Link, workers: int, servers: int, command: list[str]) -> list[str]:
    """A command that does what `paceline launch` would, on emulated links."""
    as_root = ["--map-root-user"] * (os.geteuid() != 0)
    shape = map(str, (link, workers, servers))
    return ["unshare", "--net", *as_root, sys.executable, "-m", __name__, *shape, *command]


def check_emulation(link: Link) -> None:
    if missing := [name for name in ("ip", "tc", "unshare", "nsenter") if not shutil.which(name, path=_PATH)]:
        raise InputError(f"emulated links need {', '.join(missing)}. Install iproute2 and util-linux.")
    probe = subprocess.run(emulated_launch_command(link, 1, 0, []), capture_output=True, text=True, errors="replace")
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"this machine cannot emulate links ({reason}). Run as root, in a container with CAP_SYS_ADMIN and "
            "CAP_NET_ADMIN, or remove links from the suite. Latency also needs /dev/net/tun."
        )


def rate_limit(bits_per_second: float) -> str:
    """The arguments of `tc qdisc` that limit what an interface sends."""
    rate = round(bits_per_second)
    # The burst must hold what arrives between two of the kernel's ticks, and the queue a window of every connection.
    return f"root tbf rate {rate}bit burst {max(2**18, rate // 8000)} limit 4mb"


def host_setup(address: str) -> list[str]:
    """The commands that bring up a new host's interfaces."""
    subnet = ip_network(f"{address}/24", strict=False)
    return [
        "ip link set lo up",
        f"ip address add {address}/24 dev eth0 noprefixroute",
        "ip link set eth0 up",
        f"ip route add {subnet} dev eth0 congctl cubic",  # Whatever this machine's default is, so that runs compare.
    ]


def _add_host(number: int, link: Link) -> subprocess.Popen[bytes]:
    """Returns a process that keeps the new host's namespace alive until the launcher ends."""
    holder, port, far_end = _start(["unshare", "--net", "sh", "-c", "echo; exec cat"]), f"port{number}", f"host{number}"
    if link.round_trip_ms:
        # A round trip crosses two hosts' links twice.
        _start([sys.executable, "-I", delay.__file__, port, far_end, str(link.round_trip_ms / 4000)])
    else:
        _configure(f"ip link add {port} type veth peer name {far_end}")
    limit = rate_limit(link.bits_per_second)
    _configure(
        f"ip link set {far_end} netns {holder.pid} name eth0",
        f"ip link set {port} master switch up",
        f"tc qdisc add dev {port} {limit}",
    )
    _configure(*host_setup(f"10.0.0.{number + 1}"), f"tc qdisc add dev eth0 {limit}", within=holder)
    return holder


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    """For a process that prints a line when it is ready, and ends when this one's end of its input closes."""
    _helpers.append(process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert process.stdout is not None
    if not process.stdout.readline():
        sys.exit(process.wait())
    return process


def _configure(*lines: str, within: subprocess.Popen[bytes] | None = None) -> None:
    script = ["sh", "-ec", "\n".join(lines)]
    if status := subprocess.call([*(_enter(within) if within else []), *script], env=os.environ | {"PATH": _PATH}):
        sys.exit(status)


def _enter(holder: subprocess.Popen[bytes]) -> list[str]:
    return ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def _run(link: Link, workers: int, servers: int, command: list[str]) -> int:
    """Without a command, this only checks that the hosts can be created."""
    hostfile = placeholder_hosts(workers, servers)
    _configure("ip link add switch type bridge", "ip link set switch up")
    holders = {host: _add_host(number, link) for number, host in enumerate(hostfile.hosts)}
    if not command:
        return 0
    # NCCL would see that the hosts are one machine, and bypass the links.
    no_gpus = {"CUDA_VISIBLE_DEVICES": ""}
    launcher = _Namespaces(hostfile, holders)
    launcher.plan(JobSpec(command, workers, servers, HostSetup(interface="eth0"), worker_variables=no_gpus))
    return run_in_foreground(launcher)


if __name__ == "__main__":
    sys.exit(_run(Link.parse(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
