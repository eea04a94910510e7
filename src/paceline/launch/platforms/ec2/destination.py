"""Where fetched files go on this machine, and the record of them that lets `paceline ec2 fetch` continue."""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from paceline.errors import PacelineError
from paceline.launch.jobs import JobFolder, read_versioned, write_versioned

FORMAT = 1

IN_CHECKPOINT = re.compile(r"(?P<folder>(?:.*/)?)(?P<rest>step-\d+-save-(?P<number>\d+)/[^/]+)", re.DOTALL)
MANIFEST = "paceline-manifest.json"


class Stamp(NamedTuple):
    """A file's time and size, which rsync also uses to detect a change."""

    seconds: int
    size: int


class Copy(NamedTuple):
    """A file that was fetched."""

    instance_id: str
    stamp: Stamp


@dataclass
class FetchRecord:
    flags: dict[str, Any]
    """The fields of the job's `Ec2Options`."""
    folder: str
    """The job's folder on the instances."""
    roles: dict[str, str]
    """For each instance's id, a name such as rank-0. The lowest rank is first."""
    unfetched: list[str]
    """The instances that may hold results which are not here. Nothing terminates them unless the user insists."""
    sent: dict[str, Stamp]
    fetched: dict[str, Copy] = field(default_factory=dict)
    fetched_outside: dict[str, Copy] = field(default_factory=dict)
    occupied: list[str] = field(default_factory=list)
    """The job's folders of checkpoints that, on this machine, hold another run's."""

    def __post_init__(self) -> None:
        # JSON has lists in the place of tuples.
        self.sent = {name: Stamp(*stamp) for name, stamp in self.sent.items()}
        for copies in self.fetched, self.fetched_outside:
            copies.update({name: Copy(source, Stamp(*stamp)) for name, (source, stamp) in copies.items()})

    @classmethod
    def load(cls, file: Path) -> Self | None:
        """None for a job that never started."""
        return read_versioned(file, FORMAT, cls, "Copy the results by hand, and delete it.") if file.exists() else None

    def save(self, file: Path) -> None:
        try:
            write_versioned(file, FORMAT, vars(self))
        except OSError as error:
            raise PacelineError(f"cannot write {file} ({error.strerror}). Make room on that disk.") from error


def stamp(tracked: Iterable[str], extra: Iterable[str]) -> dict[str, Stamp]:
    stamps = {name: _stamp_of(Path(name)) for name in tracked}
    stamps |= {name: _stamp_of(Path(name).resolve()) for name in extra}
    return {name: found for name, found in stamps.items() if found}


class Destination:
    """The folder that gets the files of one folder on the instances. Names start at that folder.

    No version of a file is lost, except one that the job itself has replaced or deleted.
    """

    def __init__(
        self, path: Path, record: FetchRecord, job: JobFolder, notify: Callable[[str], None], is_outside: bool = False
    ) -> None:
        self.path, subfolder = path, "outside" * is_outside
        self._sent, self.fetched = ({}, record.fetched_outside) if is_outside else (record.sent, record.fetched)
        self._record, self._job, self._notify = record, job, notify
        self.replaced = job.path / "replaced" / subfolder
        """Where this machine's files go when a result takes their place."""
        self.by_host = job.path / "by-host" / subfolder
        """Where a result goes when it cannot have its place."""
        self._checksums: dict[Path, tuple[Stamp | None, str]] = {}

    def find_new(self, instance_id: str, present: dict[str, Stamp]) -> dict[str, Stamp]:
        """The instance's files that were not sent to it and have not been fetched yet."""
        changed = {name: found for name, found in present.items() if found != self._sent.get(name)}
        for folder in {match["folder"] for match in map(IN_CHECKPOINT.fullmatch, changed) if match}:
            self._avoid_another_run(folder)
        return {
            name: found
            for name, found in changed.items()
            if self.fetched.get(name) != (instance_id, found) or not os.path.lexists(self._target(name))
        }

    def find_possible_duplicates(self, files: dict[str, Stamp]) -> list[str]:
        """The files that may equal the final version from another host, as every checkpoint does."""
        return [
            name
            for name, found in files.items()
            if (copy := self.fetched.get(name)) and self._is_final(copy) and copy.stamp.size == found.size
        ]

    def checksum(self, name: str) -> str | None:
        path = self._target(name)
        with suppress(OSError):
            if path not in self._checksums or self._checksums[path][0] != _stamp_of(path):
                with path.open("rb") as file:
                    self._checksums[path] = _stamp_of(path), hashlib.file_digest(file, "sha256").hexdigest()
            return self._checksums[path][1]
        return None

    def inbox(self, instance_id: str, name: str) -> Path:
        """Where a file arrives. A folder here may be a link to a larger disk, and then that must be on the same one."""
        folders = (self.path / parent for parent in Path(name).parents)
        root = next((folder for folder in folders if folder.is_symlink() and folder.is_dir()), self.path)
        # One for each instance, so that rsync cannot reuse a partial file from another instance.
        return root / f".fetching-{instance_id}"

    def place(self, instance_id: str, name: str, arrival: Path) -> None:
        target, earlier = self._target(name), self.fetched.get(name)
        here, arrived = _stamp_of(target), _stamp_of(arrival)
        if not arrived or (arrival.is_symlink() and target.is_symlink() and arrival.readlink() == target.readlink()):
            return
        if not self._may_place(name, arrival, arrived):
            _move(arrival, self.by_host / self._record.roles[instance_id] / name)
            return
        if here and not (earlier and earlier.stamp == here):
            _move(target, _unused(self.replaced / name))
        elif here and earlier and earlier.instance_id != instance_id and not _are_equal(target, arrival):
            _move(target, self.by_host / self._record.roles[earlier.instance_id] / name)
        _move(arrival, target)
        self.fetched[name] = Copy(instance_id, arrived)

    def drop_deleted(self, instance_id: str, present: Collection[str], suffixes: set[str] | None = None) -> None:
        """Delete the fetched files that the job has deleted, so that old checkpoints do not pile up here."""
        for name, copy in list(self.fetched.items()):
            path = self._target(name)
            is_deleted = copy.instance_id == instance_id and name not in present and name not in self._sent
            if is_deleted and _stamp_of(path) == copy.stamp and (suffixes is None or path.suffix in suffixes):
                del self.fetched[name]
                with suppress(OSError):
                    path.unlink()
                    if path.parent != self.path:
                        path.parent.rmdir()

    def _target(self, name: str) -> Path:
        if (match := IN_CHECKPOINT.fullmatch(name)) and match["folder"] in self._record.occupied:
            return self.path / match["folder"] / f"job-{self._job.name}" / match["rest"]
        return self.path / name

    def _avoid_another_run(self, folder: str) -> None:
        """From a folder with the checkpoints of two runs, the next job would restore whichever had saved more often."""
        if folder in self._record.occupied:
            return
        for manifest in (self.path / folder).glob(f"step-*-save-*/{MANIFEST}"):
            name = str(manifest.relative_to(self.path))
            copy = self.fetched.get(name)
            if _stamp_of(manifest.resolve()) not in (self._sent.get(name), copy and copy.stamp):
                self._record.occupied.append(folder)
                self._notify(
                    f"warning: {self.path / folder} holds checkpoints that this job never had, so its own go to "
                    f"job-{self._job.name} in there. To resume from a folder that git ignores, launch with --send."
                )
                return

    def _is_final(self, copy: Copy) -> bool:
        return copy.instance_id not in self._record.unfetched

    def _may_place(self, name: str, arrival: Path, arrived: Stamp) -> bool:
        target, earlier = self._target(name), self.fetched.get(name)
        if arrival.is_symlink() and os.path.normpath(Path(name).parent / arrival.readlink()).startswith(("/", "../")):
            return False  # Here it would point at something else.
        if target.is_dir() and not (target.is_symlink() and arrival.is_symlink()):
            return False
        if any(os.path.lexists(folder) and not folder.is_dir() for folder in target.parents):
            return False
        if not (here := _stamp_of(target)):
            return True
        if earlier and earlier.stamp == here:
            return not self._is_final(earlier)
        return here == self._sent.get(name) or here.seconds <= arrived.seconds  # A later run may have written it.


def _stamp_of(path: Path) -> Stamp | None:
    try:
        stat = path.lstat()
    except OSError:
        return None
    return Stamp(int(stat.st_mtime), stat.st_size)


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _unused(path: Path) -> Path:
    names = itertools.chain([path], (path.with_name(f"{path.name}~{number}") for number in itertools.count(1)))
    return next(name for name in names if not os.path.lexists(name))


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_symlink():
        target.unlink()
    shutil.move(path, target)
