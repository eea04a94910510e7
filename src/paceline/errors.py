"""Failures that paceline can explain. A message names the cause and the fix."""

import errno
import operator
import os
import re
from typing import SupportsIndex

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# These say that the path or its permissions are wrong, so that another try would fail in the same way.
_WRONG_PATH = {
    errno.EACCES,
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENODEV,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.ENXIO,
    errno.EPERM,
    errno.EROFS,
}


class PacelineError(RuntimeError):
    """The commands print the message without a traceback, and exit with `status`."""

    status = 1


class InputError(PacelineError, ValueError):
    """Bad usage or bad input."""

    status = 2


class PeerLostError(PacelineError):
    """This process lost its connection to another process of the job. The launcher looks for the cause elsewhere."""


class DiskError(PacelineError):
    """A disk is full, or failed to read or write. Unlike bad input this may pass, so a launcher restarts the job."""


def file_error(what: str, error: OSError, fix: str, *, when_full: str = "Make room on that disk.") -> PacelineError:
    """An `InputError` that ends with `fix` if the path is at fault, or a `DiskError` if the disk is."""
    # Libraries in Rust, such as safetensors, give the number only in the text.
    in_text = re.search(r"\(os error (\d+)\)", str(error))
    number = error.errno or (int(in_text[1]) if in_text else None)
    cause = f"{what}: {os.strerror(number) if number else error}."
    if number is None or number in _WRONG_PATH:
        return InputError(f"{cause} {fix}")
    if number in _FULL:
        return DiskError(f"{cause} {when_full}")
    return DiskError(f"{cause} Try again, and if this repeats, check that disk or its file server.")


def require_integer(name: str, value: SupportsIndex, minimum: int) -> int:
    if not isinstance(value, SupportsIndex) or operator.index(value) < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}, but got {value!r}.")
    return operator.index(value)
