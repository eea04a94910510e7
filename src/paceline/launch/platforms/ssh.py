"""Hosts that the user can ssh to. OpenSSH's configuration applies, host-key checking included."""

import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paceline.errors import InputError
from paceline.launch.hosts import Host, Hostfile, read_hostfile
from paceline.launch.launcher import AgentLauncher
from paceline.launch.spec import HOSTFILE_FLAG, SSH_COMMAND_FLAG
from paceline.launch.transport import MARKED_RSYNC, remote_python, rsync_shell, split_words

# ssh keeps the first value that it is given, so those in --ssh-command win over these.
_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "RequestTTY=no"]

_FIXES = {
    "Host key verification failed": "Run `{ssh}` once, and check and accept the host's key.",
    "Permission denied": "Install your key there with ssh-copy-id, and load it with ssh-add: nothing may prompt.",
    "Could not resolve": "Correct the name in the hostfile, or give its address.",
    "Connection refused": "Start sshd there, or correct the port in the hostfile.",
    "python3": "Install python3 there.",
    "Connection closed by": "Check that `{ssh}` works, and raise MaxStartups of its sshd or of the jump host's.",
}
# What ssh prints when sshd has MaxStartups logins in progress already.
_DROPPED = re.compile(r"_exchange_identification|Connection (closed|reset) by \S+ port")
_OUTAGE = re.compile(r"not responding|timed out|No route|unreachable|Broken pipe|connection abort|assign requested")
_JUMP_FAILED = re.compile(r"open failed|Permission denied \(|Host key verification failed|^ssh: ", re.MULTILINE)


@dataclass
class SshLauncher(AgentLauncher):
    can_reconnect = True

    hostfile: Path | None = HOSTFILE_FLAG
    ssh_command: str | None = SSH_COMMAND_FLAG

    @cached_property
    def known_hosts(self) -> Hostfile:
        if self.hostfile is None:
            raise InputError("--launcher ssh needs hosts. List them in a file, one a line, and name it with -H.")
        return read_hostfile(self.hostfile)

    def current_hosts(self) -> Hostfile:
        # A pipe, such as -H <(...), can be read only once.
        return read_hostfile(self.hostfile) if self.hostfile and self.hostfile.is_file() else super().current_hosts()

    def __post_init__(self) -> None:
        command = self.ssh_command or "ssh"
        self._words = split_words("--ssh-command", command)
        if not self._words or not shutil.which(self._words[0]):
            raise InputError(f"cannot find the program in {command!r}. Install OpenSSH, or correct --ssh-command.")

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        return self.shell_command(host, shlex.join(["exec", *remote_python(arguments)]))

    def shell_command(self, host: Host, script: str) -> list[str]:
        return [*self.client(host), "--", host.name, script]

    def rsync_destination(self, host: Host, folder: str) -> list[str]:
        return [*rsync_shell(self.client(host)), f"--rsync-path={MARKED_RSYNC}", f"{Host(host.name)}:{folder}"]

    def is_outage(self, error_line: str) -> bool:
        return bool(_OUTAGE.search(error_line))

    def was_dropped(self, error_text: str) -> bool:
        # ssh ends with the same words when a jump host cannot reach the host, or refuses the user.
        return bool(_DROPPED.search(error_text)) and not _JUMP_FAILED.search(error_text)

    def error_line(self, error_lines: list[str]) -> str:
        return next(filter(_JUMP_FAILED.search, error_lines), error_lines[-1])

    def suggest_fix(self, host: Host, error_text: str) -> str:
        general = "Check that the host is up and that `{ssh}` works, or take it out of the hostfile."
        advice = next((advice for symptom, advice in _FIXES.items() if symptom in error_text), general)
        return advice.format(ssh=self.login(host))

    def login(self, host: Host) -> str:
        return shlex.join([*self.client(host, ()), host.name])

    def client(self, host: Host, options: Sequence[str] = _OPTIONS) -> list[str]:
        """ssh and its options, up to the host's name."""
        user = ["-l", host.user] if host.user else []
        port = ["-p", str(host.port)] if host.port else []
        return [*self._words, *user, *port, *(word for option in options for word in ("-o", option))]
