"""Finding and reading the files of a data set, in an order that is the same on every host."""

import os
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from unicodedata import normalize

from paceline.errors import InputError, file_error
from paceline.files import reading

# What archivers and NAS boxes leave beside the data. Names that start with a dot are left out too.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
_RESOURCE_FORK = "._"

OnHidden = Callable[[Path], None] | None
"""Told of each file or folder that is left out only because its name starts with a dot."""


def list_folder(folder: Path, extensions: Collection[str], on_hidden: OnHidden = None) -> tuple[list[str], list[str]]:
    """The sorted names of the files with one of the lower-case `extensions`, in any case, and of the subfolders."""
    files, folders, suffixes = [], [], tuple(extensions)
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    if on_hidden and not entry.name.startswith((_RESOURCE_FORK, *_SYSTEM_FOLDERS)):
                        on_hidden(folder / entry.name)
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(suffixes):
                    files.append(entry.name)
    except OSError as error:
        raise file_error(
            f"{error.filename or folder} cannot be listed", error, "Check the path and its permissions."
        ) from error
    return sorted(files), sorted(folders)


def walk(root: Path, extensions: Collection[str], on_hidden: OnHidden = None) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with such files, relative to `root`, and their names. Parents come first; links are followed."""
    pending: list[tuple[Path, tuple[Path, ...]]] = [(Path(), ())]
    while pending:
        folder, ancestors = pending.pop()
        files, subfolders = list_folder(root / folder, extensions, on_hidden)
        if subfolders:
            real = (root / folder).resolve()
            if real in ancestors:
                raise InputError(f"{root / folder} leads back to {real}, which holds it. Remove that link.")
            pending += [(folder / name, (*ancestors, real)) for name in reversed(subfolders)]
        if files:
            yield folder, files


class Tally:
    """Counts what a reader leaves out or changes, by kind, and remembers where each kind was first seen."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, Path | str] = {}

    def add(self, kind: str, origin: Path | str, count: int = 1) -> None:
        if count:
            self.counts[kind] += count
            self.firsts.setdefault(kind, origin)

    def add_files(self, kind: str, folder: Path, names: list[str]) -> None:
        if names:
            self.add(kind, folder / names[0], len(names))

    def describe(self, first: str) -> str:
        return "; ".join(f"{kind}: {count} ({first} {self.firsts[kind]})" for kind, count in self.counts.items())


class PathList:
    """Paths in two flat buffers, which forked processes share. Merely reading a list of strings would copy it."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._bounds = array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._text += os.fsencode(path)
        self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, position: int) -> str:
        return os.fsdecode(bytes(self._text[self._bounds[position] : self._bounds[position + 1]]))


def read_lines(path: Path, max_characters: int, fix: str) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line end. `fix` says what the file should hold.

    Bytes that are not UTF-8 become surrogate escapes, since a path may hold any bytes.
    """
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(max_characters + 1), ""), start=1):
            line = line.removesuffix("\n")
            if "\0" in line:
                raise InputError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8. {fix}")
            if len(line) > max_characters:
                raise InputError(f"{path}, line {number} is past the limit of {max_characters:,} characters. {fix}")
            yield number, line


class FileFinder:
    """Finds what a list names, even if the disk has the name in another Unicode form, as after a copy from macOS."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, root: Path, listed: str) -> Path | None:
        """The file or folder as the disk spells it. `listed` was read as UTF-8, with surrogate escapes."""
        # os.path answers False where a name is too long, and Path raises.
        if os.path.lexists(path := root / _for_disk(listed)):
            return path
        if listed.isascii():
            return None
        path = root
        for part in PurePath(listed).parts:
            name = _for_disk(part)
            if not os.path.lexists(path / name):
                name = self._listing(path).get(normalize("NFC", part), name)
            path /= name
        return path if os.path.lexists(path) else None

    def _listing(self, folder: Path) -> dict[str, str]:
        """The names that are not ASCII, by their composed form."""
        if folder not in self._listings:
            names: list[str] = []
            with suppress(OSError, ValueError):  # then the file is missing, which the caller reports
                names = sorted(name for name in os.listdir(folder) if not name.isascii())  # noqa: PTH208
            self._listings[folder] = {normalize("NFC", from_disk(name)): name for name in names}
        return self._listings[folder]


def from_disk(name: str) -> str:
    """A file's name read as UTF-8, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _for_disk(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))
