"""A job's folder on the launching machine: its description, its logs and its journal.

The launcher writes all output to the journal and the terminal shows it from there. A blocked terminal therefore
cannot hold up a job, and `paceline logs` shows exactly what `paceline launch` did.
"""

import fcntl
import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

from paceline.errors import InputError, PacelineError
from paceline.launch.agent import protocol
from paceline.runtime.ranks import RankInfo, ServerInfo
from paceline.text import format_speed

Result = TypeVar("Result")

FORMAT = 1

_STDOUT, _STDERR = 1, 2
_ERASE_LINE = b"\r\x1b[K"
_TERMINAL_BACKLOG_BYTES = 4 << 20


@dataclass(frozen=True)
class JobInfo:
    command: list[str]
    folder: str
    hosts: list[str]
    workers: int
    started: float
    machine: str
    pid: int
    ended: float | None = None
    status: int | None = None
    stopped: bool = False


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.journal = path / "journal.jsonl"
        self._lock: int | None = None

    @classmethod
    def create(cls, command: list[str], workers: int) -> Self:
        """Make the next job's folder. The job counts as running while this process, or a fork of it, holds it."""
        try:
            job = cls(_make_next_folder())
            job.journal.touch()
            job._lock = os.open(job.path / "lock", os.O_WRONLY | os.O_CREAT)
            fcntl.flock(job._lock, fcntl.LOCK_EX)
            machine = socket.gethostname()
            job._save(JobInfo(command, str(Path.cwd()), [], workers, time.time(), machine, os.getpid()))
        except OSError as error:
            fix = "Set XDG_STATE_HOME to a writable folder."
            raise InputError(f"cannot keep the job's logs in {state_folder()}: {error.strerror}. {fix}") from error
        return job

    @classmethod
    def all(cls) -> list[Self]:
        paths = (file.parent for file in state_folder().glob("*/job.json") if file.parent.name.isdecimal())
        return [cls(path) for path in sorted(paths, key=lambda path: int(path.name))]

    @classmethod
    def find(cls, name: str) -> Self:
        for job in cls.all():
            if job.name == name:
                return job
        raise InputError(f"there is no job {name!r} in {state_folder()}. `paceline jobs` lists them.")

    def describe(self) -> JobInfo:
        return read_versioned(self.path / "job.json", FORMAT, JobInfo, "Delete its folder.")

    def is_running(self) -> bool:
        # A lock, unlike a process id, cannot outlive its holder or be reused by another process.
        with suppress(FileNotFoundError), (self.path / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def state(self) -> str:
        running = self.is_running()
        job = self.describe()
        if job.status is None:
            return "running" if running else "killed"
        return "stopped" if job.stopped else f"failed ({job.status})" if job.status else "done"

    def stop(self, notify: Callable[[str], None]) -> None:
        """Ask the job's launcher to stop it, and wait until its workers have saved and exited."""
        job = self.describe()
        if job.machine != socket.gethostname():
            raise InputError(f"job {self.name} was launched on {job.machine}. Run `paceline stop {self.name}` there.")
        with suppress(ProcessLookupError):
            os.kill(job.pid, signal.SIGTERM)
            os.kill(job.pid, signal.SIGCONT)
        hint_time = time.monotonic() + 15
        while self.is_running():
            if time.monotonic() > hint_time:
                notify(f"job {self.name} has not ended yet, and may be saving. `kill -9 {job.pid}` ends it at once.")
                hint_time = math.inf
            time.sleep(0.05)

    def log_file(self, place: RankInfo | ServerInfo) -> Path:
        if isinstance(place, ServerInfo):
            return self.path / f"server-{place.rank}-of-{place.servers}.log"
        return self.path / f"rank-{place.rank}-of-{place.world_size}.log"

    def record(self, kind: str, **details: object) -> None:
        append(self.journal, protocol.encode({"kind": kind, **details}))

    def notify(self, text: str) -> None:
        self.record("note", text=text)

    def take_over(self) -> None:
        """Name this process, a fork, as the job's launcher."""
        self._save(replace(self.describe(), pid=os.getpid()))

    def set_hosts(self, hosts: list[str]) -> None:
        self._save(replace(self.describe(), hosts=hosts))

    def finish(self, status: int, error: str | None, stopped: bool) -> None:
        try:
            self.record("end", status=status, error=error)
            self._save(replace(self.describe(), ended=time.time(), status=status, stopped=stopped))
        finally:
            self.unlock()

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _save(self, description: JobInfo) -> None:
        write_versioned(self.path / "job.json", FORMAT, asdict(description))


def read_versioned(file: Path, version: int, build: Callable[..., Result], fix: str) -> Result:
    """`build` gets the fields that `write_versioned` was given. `fix` is the advice for a damaged file."""
    try:
        fields = json.loads(file.read_bytes())
        if (found := fields.pop("format")) == version:
            return build(**fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PacelineError(f"{file} is damaged ({error}). {fix}") from error
    raise PacelineError(f"{file} has format {found}, and this paceline reads format {version}. Upgrade paceline.")


def write_versioned(file: Path, version: int, fields: dict[str, Any]) -> None:
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps({"format": version, **fields}, indent=2))
    draft.replace(file)


def append(file: Path, data: bytes) -> None:
    # Opened each time, since a large job has more logs than a process may hold open.
    try:
        with file.open("ab") as writer:
            writer.write(data)
    except OSError as error:
        raise PacelineError(
            f"cannot write {file}: {error.strerror}. Make room, or set XDG_STATE_HOME to another folder."
        ) from error


def state_folder(name: str = "jobs") -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "paceline", name).absolute()


def _make_next_folder() -> Path:
    state_folder().mkdir(parents=True, exist_ok=True)
    number = max((int(path.name) for path in state_folder().iterdir() if path.name.isdecimal()), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (state_folder() / str(number)).mkdir(mode=0o700)
            return state_folder() / str(number)


def show_journal(job: JobFolder, follow: bool = True, until: str = "end") -> int | None:
    """Print the journal up to an entry of kind `until`. Return the job's status, if it got as far as the end."""
    has_bar = follow and os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"
    bar = b""
    try:
        for entry in _entries(job, follow):
            if entry["kind"] == until and until != "end":
                return None
            if bar:
                _write(_STDERR, _ERASE_LINE)
            match entry["kind"]:
                case "stdout" if until == "end":  # With --detach, stdout has only the job's number.
                    _write(_STDOUT, protocol.unpack_bytes(entry["data"]))
                case "stdout" | "stderr":
                    _write(_STDERR, protocol.unpack_bytes(entry["data"]))
                case "note":
                    _write(_STDERR, os.fsencode(f"paceline: {entry['text']}\n"))
                case "progress" if has_bar:
                    bar = _progress_bar(entry, os.get_terminal_size(_STDERR).columns or 80).encode()
                case "end":
                    if entry["error"]:
                        _write(_STDERR, os.fsencode(f"paceline: error: {entry['error']}\n"))
                    return int(entry["status"])
            _write(_STDERR, bar)
    finally:
        if bar:
            _write(_STDERR, _ERASE_LINE)
    return None


def _entries(job: JobFolder, follow: bool) -> Iterator[protocol.Message]:
    may_skip = os.isatty(_STDOUT)
    with job.journal.open("rb") as journal:
        running = True
        while True:
            position = journal.tell()
            backlog_bytes = os.fstat(journal.fileno()).st_size - position
            # Skip ahead, so that an error is not delayed behind megabytes of output.
            if may_skip and backlog_bytes > _TERMINAL_BACKLOG_BYTES:
                journal.seek(backlog_bytes - _TERMINAL_BACKLOG_BYTES // 8, os.SEEK_CUR)
                if journal.readline().endswith(b"\n"):
                    yield {"kind": "note", "text": f"skipping ahead; all output is in {job.path}"}
                    continue
                journal.seek(position)
            if (line := journal.readline()).endswith(b"\n"):
                yield protocol.decode(line)
            elif running:
                journal.seek(position)
                running = follow and job.is_running()  # If not, look once more: it may have just ended.
                time.sleep(0.05)
            else:
                return


def _progress_bar(entry: protocol.Message, columns: int) -> str:
    fraction = min(max(entry["done"] / entry["total"], 0), 1)
    figures = f" {fraction:4.0%}  {entry['done']}/{entry['total']}  {format_speed(entry['samples_per_second'])}"
    if entry["seconds_left"] is not None:
        figures += f"  {timedelta(seconds=round(entry['seconds_left']))} left"
    width = min(40, max(0, columns - 1 - len(figures)))
    return (("━" * round(fraction * width)).ljust(width, "·") + figures)[: columns - 1]


def _write(descriptor: int, data: bytes) -> None:
    # This avoids sys.stdout, because a blocked thread that held its lock would keep the launcher from exiting.
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
