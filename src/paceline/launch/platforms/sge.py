"""The hosts of the Grid Engine job that the launcher runs in."""

import os
import re
import socket
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paceline.errors import InputError
from paceline.launch.hosts import Host, Hostfile
from paceline.launch.launcher import AgentLauncher
from paceline.launch.spec import JobSpec
from paceline.launch.transport import remote_python, require_programs, rsync_through
from paceline.text import read_small_text

# The queue and the processors follow.
_LINE = re.compile(r"\s*(?P<name>\w[\w.-]*)\s+(?P<slots>[1-9]\d{0,3})(\s.*)?", re.ASCII)
_GRANTED_HERE = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|SGE_HGR_.*|SGE_GPU")


@dataclass
class GridEngineLauncher(AgentLauncher):
    is_scheduled = True

    @cached_property
    def known_hosts(self) -> Hostfile:
        return granted_hosts()

    def plan(self, spec: JobSpec) -> None:
        # Grid Engine would not stop the job from using cores that it has given to others.
        if spec.workers > (slots := sum(self.known_hosts.slots.values())):
            raise InputError(
                f"-n {spec.workers} is more workers than the {slots} slots in PE_HOSTFILE. "
                "Lower it, or raise qsub's -pe."
            )
        require_programs("sge", ["qrsh"], "Source Grid Engine's settings.sh in the job's script.")
        super().plan(spec)

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        return [*self._qrsh(host), *remote_python(arguments)]

    def rsync_destination(self, host: Host, folder: str) -> list[str]:
        return rsync_through(self._qrsh(host), folder)

    def suggest_fix(self, host: Host, error_text: str) -> str:
        return f"Check that `qconf -sp {os.getenv('PE', 'ENVIRONMENT')}` has control_slaves TRUE, and python3 is there."

    def _qrsh(self, host: Host) -> list[str]:
        # Where the job's script counts as a task, its own host may have no slot left for qrsh.
        if host.name.partition(".")[0] == socket.gethostname().partition(".")[0]:
            return []
        # -V would carry the GPUs granted on this host to the other. An empty list, for the CPU, holds there too.
        local = [name for name, value in sorted(os.environ.items()) if value and _GRANTED_HERE.fullmatch(name)]
        unset = [word for name in local for word in ("-u", name)]
        return [*(["env", *unset] if unset else []), "qrsh", "-inherit", "-noshell", "-V", host.name]


def granted_hosts() -> Hostfile:
    """A host has a line for each of its queues, and their slots add up."""
    if not (path := os.getenv("PE_HOSTFILE")):
        raise InputError(
            "--launcher sge runs inside a parallel job, and PE_HOSTFILE is not set. Put this command in a script, "
            "and submit that with `qsub -cwd -notify -pe ENVIRONMENT SLOTS SCRIPT`. `qconf -spl` lists environments."
        )
    slots = Counter[Host]()
    for number, line in enumerate(read_small_text(Path(path), "PE_HOSTFILE=").splitlines(), start=1):
        if match := _LINE.fullmatch(line):
            slots[Host(match["name"])] += int(match["slots"])
        elif line.strip():
            raise InputError(f"{path}, line {number}: {line[:80]!r} is not `HOST SLOTS ...`. Check PE_HOSTFILE.")
    if not slots:
        raise InputError(f"{path} names no hosts. Check PE_HOSTFILE.")
    return Hostfile("PE_HOSTFILE", dict(slots))
