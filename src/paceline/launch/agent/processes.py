"""Ending all of a job's processes on this host, whichever process is killed first.

The agent is two processes, a reaper and its child. Each adopts the orphans below it, and ends them all when
the other dies. Should both be killed at once, the kernel ends each worker's process group. Only Linux offers
adoption and that last resort; elsewhere a living agent ends its workers' groups.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from paceline.launch.agent import protocol

# A scheduler sends these before it takes a host back.
PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, *PREEMPTION_SIGNALS)

_PR_SET_CHILD_SUBREAPER = 36
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT


def fork_reaper(scratch: Path) -> int:
    """Only the child returns, with the reaper's process id. The reaper waits for the child, cleans up and exits."""
    reaper = os.getpid()
    adopt_orphans()
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)  # So that one signal to a process group cannot kill both.
        adopt_orphans()
        return reaper
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(child, number))
    _, status = os.waitpid(child, 0)
    end_descendants([])
    shutil.rmtree(scratch, ignore_errors=True)
    if os.WIFSIGNALED(status):
        os.write(2, f"its agent was killed by {signal.Signals(os.WTERMSIG(status)).name}\n".encode())
    os._exit(0 if status == 0 else 1)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_group_on_hangup(pipe_reader: int, group: int) -> None:
    """Have the kernel kill `group`, which holds this end of a pipe, when the other end closes."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe_reader, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe_reader, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe_reader, fcntl.F_SETFL, os.O_ASYNC)


def end_descendants(groups: Collection[int]) -> None:
    """End these process groups and every other descendant, with SIGTERM and then SIGKILL.

    Parents go first: a script whose child ended first might exit before the signal came, and so not save.
    """

    def survivors() -> list[int]:
        if sys.platform == "linux":
            return _descendants()
        return [-group for group in groups if _send(-group, 0)]

    for signals, seconds in ([signal.SIGTERM, signal.SIGCONT], protocol.GRACE_SECONDS), ([signal.SIGKILL], 2):
        deadline = time.monotonic() + seconds
        signalled: set[int] = set()
        while (targets := survivors()) and time.monotonic() < deadline:
            for target in filterfalse(signalled.__contains__, targets):
                for number in signals:
                    _send(target, number)
            signalled.update(targets)
            time.sleep(0.05)
        if not targets:
            return


def reap_orphans(own_children: Collection[int]) -> None:
    """Collect adopted processes that have ended, or a long job would fill the process table with them."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, _PEEK)) and ended.si_pid not in own_children:
                os.waitpid(ended.si_pid, 0)


def state_and_parent(pid: int) -> tuple[str, int]:
    """The state is a letter, as `ps` shows it, or empty if it cannot be known."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return "", 0
    return state.decode(), int(parent)


def ignores(pid: int, number: int) -> bool:
    return _is_in_mask(pid, b"SigIgn", number)


def handles(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal."""
    return _is_in_mask(pid, b"SigCgt", number)


def _is_in_mask(pid: int, name: bytes, number: int) -> bool:
    with suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(b"\n" + name + b":")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def _descendants() -> list[int]:
    """Each comes after its parent."""
    try:
        os.waitid(os.P_ALL, 0, _PEEK)
    except ChildProcessError:
        return []  # Orphans would have become children, so there is no need to read every process's state.
    children = defaultdict(list)
    for pid in (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()):
        state, parent = state_and_parent(pid)
        children[parent].append((pid, state))
    family = [(os.getpid(), "")]
    for pid, _ in family:
        family.extend(children.pop(pid, []))
    return [pid for pid, state in family[1:] if state != "Z"]


def _send(target: int, number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)
        return True
    return False
