"""Writing files so that they appear whole or not at all, and errors that name the file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from paceline.errors import PacelineError, file_error


@contextmanager
def replacing(*paths: Path, fix: str | None = None) -> Iterator[list[BinaryIO]]:
    """Files that take the place of `paths` if the block ends well. Old and new ones never stand side by side."""
    # Not the process id: workers on several hosts may write the same file to a shared disk.
    drafts = [path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial") for path in paths]
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(draft.open("wb")) for draft in drafts]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for path in paths[1:]:
            path.unlink(missing_ok=True)
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:
        raise writing_error(paths[0], error, fix) from error
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def writing(path: Path, fix: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise writing_error(path, error, fix) from error


def writing_error(path: Path, error: OSError, fix: str | None = None) -> PacelineError:
    fix = fix or "Check the folder, its permissions and its free space."
    return file_error(f"{path} cannot be written", error, fix, when_full=fix)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(f"{path} cannot be read", error, "Check the path and its permissions.") from error


def write_atomically(path: Path, content: bytes, fix: str | None = None) -> None:
    with replacing(path, fix=fix) as (file,):
        file.write(content)
