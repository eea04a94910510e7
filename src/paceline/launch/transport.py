"""Running commands, on a job's hosts or on this machine. Nothing here knows about jobs."""

import asyncio
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, TypeVar

from paceline.errors import InputError, PacelineError
from paceline.launch.hosts import Host

Result = TypeVar("Result")

# The launcher's own Python where the host has it, else any, so that the agent can say what is missing.
# `:=` needs 3.8, as the agent does.
_START_PYTHON = (
    'cd 2>/dev/null; python=$1; shift; [ -x "$python" ] || for python in python3 python3.11 python3.12 python3.13 '
    'python3.14 python3; do $python -Sc "(x := 0)" 2>/dev/null && break; done; exec "$python" "$@"'
)
# rsync would read a login script's output as its own protocol. So the host prints this mark just before its
# rsync starts, and all output up to the mark is dropped.
_RSYNC_MARK = "paceline-rsync-starts"
_SKIP_TO_MARK = f"while read -r line; do case $line in *{_RSYNC_MARK}*) exec cat;; esac; done"
MARKED_RSYNC = f"echo {_RSYNC_MARK}; exec rsync"
_ANSWER_SECONDS = 120
_PR_SET_PDEATHSIG = 1


class Transport(ABC):
    """The part of a launcher that runs a command on a host, with pipes attached."""

    is_local = False
    """The commands that it starts have the launcher's variables, files and software."""
    is_scheduled = False
    """A scheduler lends the hosts, and signals what runs on them before it takes them back."""
    can_reconnect = False
    """A command goes on running when the connection to it breaks, and the host can be reached again."""
    stdin_window_bytes: int | None = None
    """The most input that may be in flight to a command, if the transport corrupts larger amounts."""

    @abstractmethod
    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        """A command that runs Python on `host`, passing stdin and stdout through."""

    @abstractmethod
    def rsync_destination(self, host: Host, folder: str) -> list[str]:
        """The arguments that end an rsync command which copies to `folder` on `host`."""

    @abstractmethod
    def suggest_fix(self, host: Host, error_text: str) -> str:
        """What to try when Python did not start on `host`, given what the command printed."""

    def error_line(self, error_lines: list[str]) -> str:
        """The line that explains the failure, among those that the command printed."""
        return error_lines[-1]

    def is_outage(self, error_line: str) -> bool:
        """Whether a command ended because the network failed, so that it may still be running on its host."""
        return False

    def was_dropped(self, error_text: str) -> bool:
        """Whether a busy server closed the connection before the command ran, so that another try may succeed."""
        return False


def remote_python(arguments: list[str]) -> list[str]:
    """A command that runs Python on whichever host it is sent to, from the home folder."""
    return ["sh", "-c", _START_PYTHON, "sh", sys.executable, *arguments]


def rsync_through(command: list[str], folder: str) -> list[str]:
    """An `rsync_destination` for a `command` that runs its further arguments on the host."""
    marked = shlex.join([*command, "sh", "-c", f'{MARKED_RSYNC} "$@"'])
    return [*rsync_shell(["sh", "-c", f'exec {marked} "$@"']), f"host:{folder}"]


def rsync_shell(command: list[str]) -> list[str]:
    """rsync's options to reach a host by `command`, which must run MARKED_RSYNC there."""
    shell = ["sh", "-c", f'"$@" | {_SKIP_TO_MARK}', "sh", *command]
    return ["--blocking-io", "--rsh", shlex.join(shell)]  # cat cannot write to a socket that does not block.


def split_words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag} {text!r}: {error}. Quote it as for a shell.") from error


def require_programs(launcher: str, names: list[str], fix: str) -> None:
    if missing := [name for name in names if not shutil.which(name)]:
        raise InputError(f"--launcher {launcher} needs {', '.join(missing)} on PATH. {fix}")


def die_with_parent() -> Callable[[], object]:
    """A `preexec_fn` by which the kernel sends the child SIGTERM when this thread ends, even by SIGKILL."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)


def run_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Run one of a cluster's own commands, in a new session so that Ctrl-C does not reach it."""
    try:
        return subprocess.run(
            command,
            stdin=DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired as error:
        raise PacelineError(f"{command[0]} has not answered in {_ANSWER_SECONDS} s. Check the cluster.") from error


@asynccontextmanager
async def running(
    *command: str, stdin: int | IO[bytes] = PIPE, stdout: int | IO[bytes] = PIPE, end_with: int = signal.SIGTERM
) -> AsyncIterator[Process]:
    """Start a command that Ctrl-C does not reach. Leaving the block ends it, and what it has started."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=stdin, stdout=stdout, stderr=PIPE, start_new_session=True, limit=1 << 23
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, end_with)
            if process.stdout:
                await process.stdout.read()
            await process.wait()


async def capture(command: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    async with running(*command) as process:
        stdout, stderr = await process.communicate(stdin)
    return subprocess.CompletedProcess(command, await process.wait(), stdout, stderr)


@asynccontextmanager
async def in_background(*actions: Awaitable[Result]) -> AsyncIterator[list[asyncio.Future[Result]]]:
    """Run these until the block ends."""
    tasks: list[asyncio.Future[Result]] = [asyncio.ensure_future(action) for action in actions]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def run_all(actions: Iterable[Awaitable[Result]]) -> list[Result]:
    """The first failure ends the others."""
    async with in_background(*actions) as tasks:
        return await asyncio.gather(*tasks)


def last_line(text: bytes) -> str:
    """What a command printed last, for use inside a message."""
    line = text.decode(errors="replace").strip().rpartition("\n")[2]
    return line.strip().removeprefix("error: ").rstrip(".") or "no error message"
