"""Test hosts that play the instances. Their network leads nowhere else."""

import base64
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from paceline.launch.platforms.ec2 import access
from tests.support.network import set_namespace

ADDRESSES = ["10.77.0.2", "10.77.0.3", "10.77.0.4"]

# The shell of the user `ubuntu`. A command that holds the text of the file `fault` fails.
_SHELL = """
export PATH={folder}/bin:/usr/bin:/bin XDG_CACHE_HOME={folder}/cache
export PIP_NO_DEPS=1 PIP_NO_INDEX=1 PYTHONPATH={packages}
[ -s {folder}/fault ] && case $2 in *"$(cat {folder}/fault)"*) echo "as the test wished" >&2; exit 1;; esac
[ -s {folder}/chatter ] && cat {folder}/chatter
exec /bin/sh "$@"
"""

# It notes its arguments. Its container is this machine's environment, and has added what is on the host's second disk.
_DOCKER = """
echo "$@" >> {folder}/docker.log
case $1 in
ps) exec echo c0ffee;;
diff) echo "C {folder}"; echo "C {folder}/disk"; exec find {folder}/disk -mindepth 1 -printf 'A %p\\n';;
cp) path=${{2#c0ffee:}}; exec tar -c -C "$(dirname "$path")" "$(basename "$path")";;
run) ;;
*) exit;;
esac
shift
while case $1 in --*) true;; *) false;; esac; do shift; done
shift
case $2 in *cuda.init*) exit;; esac
exec env -i HOME=/tmp PATH={prefix}/bin:/usr/bin:/bin python3 "$@"
"""

# A test host has two disks of its own. The others are this machine's, and no search for results may see them.
_FINDMNT = 'command -p findmnt "$@" | grep -Fx -e {folder}/scratch -e {folder}/disk'

_PROGRAMS = {"shell": _SHELL, "docker": _DOCKER, "findmnt": _FINDMNT, "sudo": 'shift; exec "$@"'}
_PROGRAMS |= {"cloud-init": "", "nvidia-smi": ""}

_MAKE_OWN_KEY = "mount -t tmpfs none /etc/ssh && ssh-keygen -q -t ecdsa -N '' -f /etc/ssh/ssh_host_ecdsa_key"


class Instances:
    def __init__(self, cluster):
        self._cluster, self._folder = cluster, cluster.folder
        self.docker_log = self._folder / "docker.log"
        self.fault = self._folder / "fault"
        self.chatter = self._folder / "chatter"
        self.disk = self._folder / "disk"
        self.disk.mkdir()
        (self._folder / "bin").mkdir()
        for name, script in _PROGRAMS.items():
            text = script.format(folder=self._folder, prefix=sys.prefix, packages=Path(pytest.__file__).parents[1])
            (self._folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (self._folder / "bin" / name).chmod(0o755)
        with (self._folder / "passwd").open("a") as users:
            users.write(f"ubuntu:x:0:0::{cluster.scratch}:{self._folder}/bin/shell\n")
        with (self._folder / "sshd_config").open("a") as configuration:
            configuration.write(f"HostKey /etc/ssh/ssh_host_ecdsa_key\nBanner {self._folder}/passwd\n")
        for index in range(1, cluster.size):  # Each host has mounts of its own.
            subprocess.run(cluster.on(index, "sh", "-c", _MAKE_OWN_KEY), check=True)
            subprocess.run(cluster.on(index, "mount", "-t", "tmpfs", "none", self.disk), check=True)
            os.kill(cluster.daemons[index].pid, signal.SIGHUP)

    def lease_seconds(self, index):
        """How long that host's watchdog would let it run."""
        end = subprocess.check_output(self._cluster.on(index, "cat", f"{access.LEASE_FOLDER}/lease"))
        return int(end) - time.time()

    def wipe(self):
        for file in self.docker_log, self.fault, self.chatter:
            file.write_text("")
        for index in range(1, self._cluster.size):
            command = self._cluster.on(index, "find", self._cluster.scratch, self.disk, "-mindepth", 1, "-delete")
            subprocess.run(command, check=True)

    def boot(self, call):
        """Install the keys that a call of EC2 gives, as cloud-init would. sshd reads them for each connection."""
        if call.action == "ImportKeyPair" and not call.is_dry:
            (self._folder / "id.pub").write_bytes(base64.b64decode(call.parameters["PublicKeyMaterial"]))
        if call.action == "RunInstances" and not call.is_dry:
            keys = json.loads(base64.b64decode(call.parameters["UserData"]).partition(b"\n")[2])["ssh_keys"]
            (self._folder / "hostkey").write_text(keys["ed25519_private"])
            (self._folder / "hostkey.pub").write_text(keys["ed25519_public"])


@contextmanager
def on_the_network_of(host):
    """This thread, and the threads and processes that it starts meanwhile."""
    with Path("/proc/thread-self/ns/net").open() as ours, Path("/run/netns", host).open() as theirs:
        set_namespace(theirs)
        try:
            yield
        finally:
            set_namespace(ours)
