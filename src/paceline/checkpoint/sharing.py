"""Lets every rank read a file or folder that only rank 0's host has, such as a framework's own checkpoint."""

import hashlib
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from paceline.checkpoint.copies import CheckpointGroup
from paceline.errors import DiskError
from paceline.files import writing
from paceline.runtime import job, process

_PIECE_BYTES = 64 * 2**20


def share(path: str | os.PathLike[str] | None) -> Path | None:
    """A path at which this rank can read the file or folder that rank 0 has at `path`, or None if rank 0 has none.

    Every rank must call it. A rank that lacks the same contents gets a temporary copy, which lasts until it exits.
    The copy of a folder also has the files that only this rank's has, such as its random state. No original is changed.
    """
    job.init()
    group, own = CheckpointGroup(), None if path is None else Path(path).expanduser().absolute()
    listings = group.gather_results(lambda: {} if own is None else _list_digests(own))
    if not (wanted := listings[0]):
        return None
    copy = None
    if not wanted.items() <= listings[group.rank].items():
        copy = _temporary_folder() / (own.name if own else "shared")
    for name, digest in wanted.items():
        ranks = [0, *(rank for rank, listing in enumerate(listings) if listing.get(name) != digest)]
        file = copy or own
        if len(ranks) > 1:
            group.gather_results(partial(_relay, group, ranks, file / name) if file and group.rank in ranks else list)
    if own is not None and copy is not None and not copy.is_file():
        for name in (name for name in listings[group.rank] if not (copy / name).exists()):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).symlink_to(own / name)
    return copy or own


def _list_digests(path: Path) -> dict[str, str]:
    """Of each file, by its name within `path`. That of `path` itself is "."."""
    digests = {}
    within = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    for found in filter(Path.is_file, [path, *sorted(within)]):
        with found.open("rb") as file:
            digests[str(found.relative_to(path))] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="paceline-")
    process.at_exit(partial(shutil.rmtree, folder, ignore_errors=True), priority=0)
    return Path(folder)


def _relay(group: CheckpointGroup, ranks: list[int], path: Path) -> None:
    """Rank 0 reads its `path`, and the other ranks write theirs."""
    if group.rank == 0:
        with path.open("rb") as file:
            while group.relay(ranks, file.read(_PIECE_BYTES)):
                pass
        return
    pieces = iter(partial(group.relay, ranks, b""), b"")
    try:
        with writing(path, "Set TMPDIR to a folder with more room."):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                copy.writelines(pieces)
    except DiskError:
        all(pieces)  # The other ranks still need the rest passed on.
        raise
