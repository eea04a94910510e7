"""Gives back the memory that compiling the CPU's kernels took."""

import ctypes
import mmap
import re
from contextlib import suppress
from pathlib import Path

# In /proc/self/smaps: a read-only part of LLVM's library, and how much of it differs from the file.
_LLVM_MAPPING = re.compile(rb"^(\w+)-(\w+) r-.p .*/libllvmlite[^/\n]*\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE)


def release_compiler() -> None:
    """LLVM's code takes 60 MB, and is not needed again. If it is, the system maps its pages back from the file."""
    with suppress(FileNotFoundError):  # Some kernels are built without this file.
        for start, stop, changed in _LLVM_MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
            if not int(changed):
                address, size_bytes = int(start, 16), int(stop, 16) - int(start, 16)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), mmap.MADV_DONTNEED)
