"""Hosts that Open MPI reaches, over ssh or through a resource manager. Each agent is an MPI job of one rank."""

import os
import secrets
from functools import cached_property

from paceline.errors import InputError
from paceline.launch.hosts import Host, Hostfile, read_hostfile
from paceline.launch.platforms.ssh import SshLauncher
from paceline.launch.transport import remote_python, require_programs, run_command


class MpiLauncher(SshLauncher):
    # On its way to another host, Open MPI 5 drops any larger piece of stdin (openpmix/prrte#2532), and repeats
    # stretches once the reader is a full pipe behind (openpmix/prrte#2579).
    stdin_window_bytes = 4096

    def __post_init__(self) -> None:
        require_programs("mpi", ["mpirun"], "Install Open MPI or load its module, or use --launcher ssh.")
        super().__post_init__()
        for word in self.client(Host("")):
            if len(word.split()) != 1:
                raise InputError(f"mpirun would split {word!r} in --ssh-command. Put it in a file for `ssh -F`.")
        version = run_command("mpirun", "--version").stdout.strip().partition("\n")[0]
        if not ("Open MPI" in version or "OpenRTE" in version):
            raise InputError(
                f"--launcher mpi needs Open MPI's mpirun, not {version!r}. Load it, or use --launcher ssh."
            )

    @cached_property
    def known_hosts(self) -> Hostfile:
        """Without -H, those that mpirun uses by default: a resource manager's, or else this machine."""
        if self.hostfile:
            return read_hostfile(self.hostfile)
        answer = run_command(*self._mpirun(Host("")), "--map-by", "ppr:1:node", "--tag-output", "hostname")
        # Lines are such as `[1,0]<stdout>:node1`, and come in any order.
        tagged = [line.partition("]<stdout>:") for line in answer.stdout.splitlines()]
        names = {int(tag.rpartition(",")[2]): name.strip() for tag, found, name in tagged if found}
        if answer.returncode or not names:
            reason = self.error_line(answer.stderr.strip().splitlines() or ["no error message"])
            raise InputError(f"mpirun finds no hosts by itself ({reason}). List them in a file, and name it with -H.")
        return Hostfile("mpirun's own list", {Host(names[rank]): 1 for rank in sorted(names)})

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        # By default, mpirun would bind the agent, and so all its workers, to one core.
        placing = ["-np", "1", "--host", host.name, "--bind-to", "none", "--wdir", "/"]
        return [*self._mpirun(host, self.spec.setup.interface), *placing, *remote_python(arguments)]

    def suggest_fix(self, host: Host, error_text: str) -> str:
        if "orted" in error_text or "prted" in error_text:
            return "Install the same Open MPI there, where a command sent by ssh finds it."
        return super().suggest_fix(host, error_text)

    def error_line(self, error_lines: list[str]) -> str:
        # mpirun ends with a list of possible causes, between lines of dashes.
        own = error_lines[: next((index for index, line in enumerate(error_lines) if line.startswith("-----")), None)]
        return super().error_line(own) if own else " ".join(error_lines[1:4]).partition(". ")[0]

    def _mpirun(self, host: Host, interface: str | None = None) -> list[str]:
        program, *ssh_arguments = self.client(host)
        settings = {"plm_rsh_args": " ".join(ssh_arguments), "orte_keep_fqdn_hostnames": "1"}
        # Several mpiruns that start at once would race to make and remove one folder.
        settings["orte_top_session_dir"] = f"/tmp/ompi.paceline.{secrets.token_hex(8)}"
        if self.ssh_command is not None:  # Otherwise mpirun chooses how to reach hosts, such as qrsh under Grid Engine.
            settings["plm_rsh_agent"] = program
        if interface:
            settings["oob_tcp_if_include"] = interface
        as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
        return ["mpirun", *as_root, *(word for setting in settings.items() for word in ("--mca", *setting))]
