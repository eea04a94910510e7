"""What a pod leaves for the launcher: its agent's log, and the files that its workers write outside the volumes.

The launcher runs this module in the pod with `kubectl exec`. `pack` writes the files to stdout as a tar archive, and
`unpack` restores those of the job's last attempt. `lines FIRST END` prints from the agent's own copy of the log, since
a node keeps only the last megabytes.
"""

from __future__ import annotations

import glob
import json
import os
import re
import stat
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from paceline.launch.agent import protocol

# Every pod has a /dev/shm of its own, and it is writable whatever the image.
_SEARCH = Path("/dev/shm/paceline-search.json")
UNPACKED = Path("/dev/shm/paceline-unpacked")

_NAMED_PATH = re.compile(r"/[^/]")
_SYSTEM = ("/dev", "/proc", "/sys")
_TEMPORARY = ("/tmp", "/var/tmp", "/run")

FORMAT = 2
HEARTBEAT_SECONDS = 10.0  # Less often than over a pipe, because the cluster stores each one.

_COPY_BYTES = 128 << 20  # Of each of the copy's two files. A node evicts a pod that fills its disk.


def begin_search(command: list[str], volumes: list[str]) -> None:
    """From now on, a file that is written counts as the job's."""
    draft = _SEARCH.with_suffix(".new")
    draft.write_text(json.dumps({"command": command, "volumes": volumes}))
    draft.replace(_SEARCH)


def is_within(path: str, folders: list[str]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)) for folder in folders)


def find_files() -> list[str]:
    """Caches and temporary folders are left out, unless the command names a path in one."""
    search, began_ns = json.loads(_SEARCH.read_text()), _SEARCH.stat().st_ctime_ns
    elsewhere = [*search["volumes"], *_SYSTEM]
    words = {word.rpartition("=")[2] for argument in search["command"] for word in (argument, *argument.split())}
    # A word may be only the start of the files' names, as --model-prefix is.
    named = [path for word in words if _NAMED_PATH.match(word) for path in glob.glob(f"{glob.escape(word)}*")]  # noqa: PTH207
    home = Path(os.environ.get("HOME", "/"))
    temporary = [*_TEMPORARY, tempfile.gettempdir(), *map(str, home.glob(".*"))]
    skipped = {os.path.realpath(path) for path in (*elsewhere, *temporary)}
    tops = {os.path.realpath(path) for path in ("/", ".", str(home), *named)}
    found: set[str] = set()
    for top in tops:
        if not is_within(top, elsewhere):
            found.update(_changed_files(top, began_ns, skipped))
    return sorted(found)


def extract(archive: tarfile.TarFile, folder: Path) -> None:
    """Links may point anywhere, but nothing is written outside `folder`. Python has had that check since 3.11.4."""
    archive.extraction_filter = getattr(tarfile, "tar_filter", None)
    archive.extractall(folder)


def _changed_files(path: str, since_ns: int, skipped: set[str], device: int | None = None) -> Iterator[str]:
    with suppress(FileNotFoundError, PermissionError):
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            # Unlike the time of modification, this one is not kept by a copy or by unpacking an archive.
            if status.st_ctime_ns >= since_ns and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                yield path
        elif device in (None, status.st_dev):  # What the cluster has mounted is not the container's own.
            for entry in list(os.scandir(path)):
                if entry.path not in skipped and entry.name != "__pycache__":
                    yield from _changed_files(entry.path, since_ns, skipped, status.st_dev)


def _pack() -> None:
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for path in find_files():
            with suppress(FileNotFoundError):  # The workers of a failed job may still be running.
                archive.add(path)


def _unpack() -> None:
    while not _SEARCH.exists():  # Otherwise the next `pack` would take these files for the image's.
        time.sleep(0.1)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        extract(archive, Path("/"))
    UNPACKED.touch()


class PodLog:
    """The numbers and times let a reader who was cut off go on without missing or repeating a line."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._older_copy, self._copy = _copies()
        self._number = 0
        self._written_at = 0.0
        self._withheld: dict[tuple[object, str], str] = {}
        self._writing = threading.Lock()

    def write(self, message: protocol.Message) -> None:
        with self._writing:
            if message["kind"] == "output":
                message = {**message, "data": self._mask(message["place"], message["stream"], message["data"])}
            elif message["kind"] == "exit":
                self._flush(message["place"])
            self._append(message)

    def beat(self) -> None:
        if time.monotonic() - self._written_at > HEARTBEAT_SECONDS:
            self.write({"kind": "heartbeat"})

    def _flush(self, place: object) -> None:
        for stream in "stdout", "stderr":
            if data := self._withheld.pop((place, stream), ""):
                self._append({"kind": "output", "place": place, "stream": stream, "data": data})

    def _mask(self, place: object, stream: str, data: str) -> str:
        """More people may read a pod's log than its Secret.

        Text that could be the start of the secret is held back until the rest arrives.
        """
        data = (self._withheld.pop((place, stream), "") + data).replace(self._secret, "<secret>")
        start = next(
            (len(data) - size for size in range(len(self._secret), 0, -1) if data.endswith(self._secret[:size])),
            len(data),
        )
        self._withheld[place, stream] = data[start:]
        return data[:start]

    def _append(self, message: protocol.Message) -> None:
        self._number += 1
        self._written_at = time.monotonic()
        stamp = {"format": FORMAT, "line": self._number, "time": int(time.time())}
        line = protocol.encode({**stamp, **message})
        with suppress(OSError), self._copy.open("ab") as copy:  # A full disk must not end the job.
            copy.write(line)
            if copy.tell() > _COPY_BYTES:
                self._copy.replace(self._older_copy)
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _copies() -> tuple[Path, Path]:
    """The two files of the copy, the older first."""
    return Path(tempfile.gettempdir(), "paceline-log.1"), Path(tempfile.gettempdir(), "paceline-log")


def _print_lines(first: str, end: str) -> None:
    for copy in _copies():
        with suppress(FileNotFoundError), copy.open("rb") as lines:
            for line in lines:
                if (number := protocol.decode(line)["line"]) >= int(end):
                    return
                if number >= int(first):
                    sys.stdout.buffer.write(line)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"pack": _pack, "unpack": _unpack, "lines": _print_lines}
    commands[sys.argv[1]](*sys.argv[2:])
