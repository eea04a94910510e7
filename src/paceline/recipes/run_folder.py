"""The --out folder: a run's metrics, checkpoints and final weights."""

import fcntl
import tempfile
from pathlib import Path
from typing import TextIO

from paceline import recording
from paceline.errors import InputError, file_error
from paceline.files import write_atomically, writing

METRICS, WEIGHTS, CHECKPOINTS, TENSORBOARD = "metrics.jsonl", "model.safetensors", "checkpoints", "tensorboard"
_GITIGNORE = ".gitignore"
WHEN_FULL = "Make room, then pass --resume."


def check_writable(flag: str, folder: Path) -> None:
    """Make the folder if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise file_error(f"{flag} {folder} is not a writable folder", error, "Choose another.") from error


def hide_from_git(out: Path) -> None:
    """Git then ignores the run's files, and so do launchers, which would send them over a host's newer ones."""
    # Names, and not "*", since --out may hold the user's own files too.
    names = (_GITIGNORE, METRICS, WEIGHTS, CHECKPOINTS, TENSORBOARD, recording.FILE_NAME)
    if not (out / _GITIGNORE).exists():
        write_atomically(out / _GITIGNORE, "".join(f"/{name}\n" for name in names).encode(), WHEN_FULL)


def contains_run(out: Path) -> bool:
    return (out / WEIGHTS).exists() or (out / METRICS).exists() or any((out / CHECKPOINTS).glob("step-*"))


def epoch_weights(prefix: Path, epochs_done: int) -> Path:
    return Path(f"{prefix}-{epochs_done:04d}.safetensors")


class MetricsFile:
    """Begins with `earlier`, a resumed run's lines. No file appears before a line, so a failed start leaves none."""

    def __init__(self, out: Path, earlier: str) -> None:
        self._path = out / METRICS
        self._file: TextIO | None = None
        if earlier or self._path.exists():
            self.append(earlier)

    def append(self, text: str) -> None:
        with writing(self._path, WHEN_FULL):
            self._file = self._file or self._claim()
            self._file.write(text)
            self._file.flush()

    def close(self) -> None:
        if self._file:
            with writing(self._path, WHEN_FULL):  # Closing tries again to write what a full disk refused.
                self._file.close()

    def _claim(self) -> TextIO:
        file = self._path.open("a")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            file.close()
            raise InputError(f"another job is training in {self._path.parent}. Stop it, or change --out.") from error
        file.truncate(0)
        return file
