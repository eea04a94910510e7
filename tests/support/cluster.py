"""Test hosts with a real sshd each, and with the quirks of real machines that a launcher must cope with.

A host's own name resolves to 127.0.1.1, as on Debian. Every host has a docker0 with the same address, which leads
nowhere. /root, /run, /dev/shm and the scratch folder are private to each host, and the rest of the disk is shared.
"""

import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import needs
from tests.support.network import SUBNET, Network, emulated_network

_BOOT = """
name=$1 index=$2 sshd=$3; shift 3
hostname "$name"
ip link show docker0 > /dev/null 2>&1 || ip link add docker0 up type bridge
ip address replace 172.17.0.1/16 dev docker0
mount --bind "etc_hosts$index" /etc/hosts
mount --bind passwd /etc/passwd
private() { mount -t tmpfs -o mode=755 tmpfs "$1"; }
private /run
mkdir /run/sshd /run/home
mount --bind /root /run/home
private /root
for kept; do mkdir "/root/$kept"; mount --bind "/run/home/$kept" "/root/$kept"; done
umount /run/home
private /dev/shm
private scratch
exec "$sshd" -D -e -f "$PWD/sshd_config"
"""


@dataclass(frozen=True)
class Cluster(Network):
    folder: Path
    """It holds the hosts' keys and their /etc/passwd and /etc/hosts, which a test may rewrite in place."""
    daemons: dict[int, subprocess.Popen] = field(default_factory=dict)

    @property
    def scratch(self):
        """A folder that is private to each host."""
        return self.folder / "scratch"

    def flags(self, hostfile=None):
        """What `paceline launch` and `paceline doctor` need to reach the hosts."""
        ssh = shlex.join(["ssh", "-F", str(self.folder / "ssh_config")])
        return ["-H", str(hostfile or self.folder / "hosts"), "--ssh-command", ssh]

    def on(self, index, *command):
        """A command line that runs `command` on a host. The launcher must run on one too, to reach the others."""
        namespaces = f"--target={self.daemons[index].pid}", "--net", "--mount", "--uts"
        return ["nsenter", *namespaces, "--wd=.", *map(str, command)]

    def boot(self, *indices):
        """Start hosts that are new or have crashed. Their private folders are empty."""
        for index in indices:
            if earlier := self.daemons.get(index):
                earlier.wait()
            boot = "sh", "-ec", _BOOT, "boot", self.hosts[index], index, shutil.which("sshd"), *_needed_in_home()
            with (self.folder / f"sshd{index}.log").open("w") as log:
                command = super().on(index, "unshare", "--mount", "--uts", *boot)
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.daemons[index] = subprocess.Popen(command, cwd=self.folder, start_new_session=True, **streams)
        for index in indices:
            _wait_until_listening(self.daemons[index], self.folder / f"sshd{index}.log")

    def shut_down(self):
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()

    def processes(self):
        """The command line of everything but sshd that runs on any host, by process id."""
        found = {pid: command_line(pid) for index in range(self.size) for pid in self.pids(index)}
        return {pid: command for pid, command in found.items() if command and not command.startswith("sshd")}


def command_line(pid):
    """Empty for a process that has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        return ""


@contextmanager
def ssh_cluster(size, folder, rate=None, delay_ms=0, subnet=SUBNET):
    """Bring up `size` hosts as `emulated_network` does, and start an sshd on each."""
    needs.programs("ssh", "ssh-keygen", "sshd", "nsenter", "unshare")
    with emulated_network(size, rate, delay_ms, subnet) as network:
        cluster = Cluster(network.name, size, Path(folder).resolve(), subnet=subnet)
        _write_files(cluster)
        try:
            cluster.boot(*range(size))
            yield cluster
        finally:
            cluster.shut_down()


def _write_files(cluster):
    folder = cluster.folder
    cluster.scratch.mkdir(parents=True, exist_ok=True)
    for key in "hostkey", "id":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    # Neither side may read or write the ssh files of the user who runs the tests.
    server = {"HostKey": folder / "hostkey", "AuthorizedKeysFile": folder / "id.pub", "StrictModes": "no"}
    server |= {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "no", "PidFile": "none"}
    client = {"IdentityFile": folder / "id", "IdentitiesOnly": "yes", "IdentityAgent": "none", "BatchMode": "yes"}
    client |= {"UserKnownHostsFile": folder / "known_hosts", "GlobalKnownHostsFile": "none", "UpdateHostKeys": "no"}
    files = {
        "hosts": cluster.hosts,
        "known_hosts": [f"* {(folder / 'hostkey.pub').read_text().strip()}"],
        "sshd_config": [f"{name} {value}" for name, value in server.items()],
        "ssh_config": [f"{name} {value}" for name, value in client.items()],
        "passwd": [*Path("/etc/passwd").read_text().splitlines(), "sshd:*:65533:65534::/run/sshd:/bin/false"],
    }
    for index, own in enumerate(cluster.hosts):
        others = [f"{cluster.address(number)} {host}" for number, host in enumerate(cluster.hosts) if host != own]
        files[f"etc_hosts{index}"] = ["127.0.0.1 localhost", f"127.0.1.1 {own}", *others]
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


def _needed_in_home():
    """The folders in /root that hold Python, as pyenv and conda install it, or this checkout."""
    paths = (Path(path).resolve() for path in (sys.base_prefix, sys.prefix, __file__))
    return {path.parts[2] for path in paths if path.is_relative_to("/root")}


def _wait_until_listening(daemon, log):
    deadline = time.monotonic() + 120
    while "listening" not in log.read_text():
        assert daemon.poll() is None and time.monotonic() < deadline, f"sshd did not start: {log.read_text()}"
        time.sleep(0.05)
