"""The jobs of a suite, one for each shape and link, and how to run one through the launcher."""

import argparse
import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from paceline.bench.emulation import emulated_launch_command
from paceline.bench.suite import REAL_LINKS, Link, Suite
from paceline.errors import InputError, PacelineError
from paceline.launch.blame import MAX_LINE_BYTES
from paceline.launch.hosts import read_hostfile
from paceline.launch.jobs import append
from paceline.launch.transport import die_with_parent

_SET_BY_BENCH = ("-n", "--num-workers", "-s", "--num-servers", "--detach", "--dry-run", "--max-restarts")
_ERROR_PREFIXES = ("paceline: error: ", "Error: ")  # Typer prints the second for a bad flag.


@dataclass(frozen=True)
class JobConfig:
    shape: str
    link: str
    workers: int
    servers: int
    launch_flags: tuple[str, ...]
    hosts: frozenset[str]
    """The hosts that another job might also use. It is empty if the launcher acquires new hosts for each job."""

    @property
    def emulated_bits_per_second(self) -> float | None:
        return None if self.link == REAL_LINKS else Link.parse(self.link).bits_per_second

    def launch_command(self, command: list[str], *, dry_run: bool = False) -> list[str]:
        if self.link != REAL_LINKS:
            return emulated_launch_command(Link.parse(self.link), self.workers, self.servers, command)
        flags = ["-n", str(self.workers), "-s", str(self.servers), *self.launch_flags, *["--dry-run"] * dry_run]
        return [sys.executable, "-m", "paceline", "launch", *flags, "--", *command]

    def __str__(self) -> str:
        return f"{self.shape} on {'emulated ' * (self.link != REAL_LINKS)}{self.link} links"


def list_jobs(suite: Suite, launch_flags: list[str]) -> list[JobConfig]:
    """A shape's flags override those of the command line, which override those of the suite."""
    jobs = []
    for name, shape in suite.shapes.items():
        flags = (*suite.launch, *launch_flags, *shape.launch)
        if suite.links and flags:
            raise InputError(
                f"the suite's links are emulated on this machine, so `{shlex.join(flags)}` does not apply. "
                "Remove it, or remove links from the suite to use a launcher."
            )
        hosts = _find_hosts(flags)
        jobs += [
            JobConfig(name, link, shape.workers, shape.servers, flags, hosts) for link in suite.links or [REAL_LINKS]
        ]
    return jobs


def _find_hosts(flags: tuple[str, ...]) -> frozenset[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--launcher", nargs="?")
    parser.add_argument("-H", "--hostfile", type=Path, nargs="?")
    parser.add_argument(*_SET_BY_BENCH, dest="clash", nargs="?", const=True)
    given, _ = parser.parse_known_args(flags)
    if given.clash:
        raise InputError(
            f"`{shlex.join(flags)}` must not contain any of {', '.join(_SET_BY_BENCH)}. "
            "Give workers and servers in [shapes]."
        )
    if given.hostfile:
        return frozenset(host.name.lower() for host in read_hostfile(given.hostfile).hosts)
    acquires = given.launcher in ("ec2", "kubernetes") or (given.launcher == "slurm" and not os.getenv("SLURM_JOB_ID"))
    return frozenset() if acquires else frozenset(["localhost"])


async def run_job(command: list[str], log: Path | None, on_line: Callable[[str], None]) -> None:
    """Passes each line of output to `on_line`, and raises the launcher's error if the job fails.

    The launcher has always cleaned up when this returns, raises or is cancelled.
    """
    launcher = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=4 * MAX_LINE_BYTES,
        start_new_session=True,
        preexec_fn=die_with_parent(),
    )
    assert launcher.stdout is not None
    error = last_line = ""
    try:
        async for printed in launcher.stdout:
            if log:
                append(log, printed)
            line = printed.decode(errors="replace").rstrip()
            last_line = line or last_line
            error = next((line.removeprefix(start) for start in _ERROR_PREFIXES if line.startswith(start)), error)
            on_line(line)
    except BaseException:
        with suppress(ProcessLookupError):
            launcher.send_signal(signal.SIGTERM)
        await launcher.communicate()
        raise
    if status := await launcher.wait():
        raise PacelineError(error or f"the launcher ended with status {status}: {last_line}")
