"""What paceline needs from its own process: the main thread's frame, callbacks at exit, and the C allocator."""

import ctypes
import gc
import multiprocessing.process
import multiprocessing.util
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from torch import Tensor

from paceline.runtime import sitehook

_pausing_collector = threading.Lock()

_CHILD_MAIN = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__
_child_frames: dict[int, FrameType] = {}  # by process id, since a forked child inherits this

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_LARGEST_HEAP_BLOCK_BYTES = 32 * 2**20  # where glibc's own threshold ends up; setting the other one freezes it


def main_frame() -> FrameType | None:
    """Let go of the result soon: a frame keeps its variables alive, tensors included, after its function returns."""
    # Python 3.11 deadlocks if it collects garbage while it lists the frames: python/cpython#106883.
    with _pausing_collector:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            # No variable may hold the frames. They include this one, and the cycle would keep every thread's alive.
            return sys._current_frames().get(threading.main_thread().ident or 0)
        finally:
            if was_enabled:
                gc.enable()


def at_exit(callback: Callable[[], object], *, priority: int) -> None:
    """Run `callback` as this process exits, highest priority first. Unlike atexit, it works in multiprocessing."""
    for frame, _ in traceback.walk_stack(main_frame()):
        if frame.f_code is _CHILD_MAIN:
            _child_frames.setdefault(os.getpid(), frame)
    multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def uncaught_exception() -> BaseException | None:
    """The exception that is ending this process, if any. Call it from a callback of `at_exit`."""
    # A child of multiprocessing runs its callbacks while the exception is still being raised.
    if error := sys.exception():
        # torch's `spawn` catches a worker's exception, and calls `sys.exit(1)` from the handler.
        return (error.__context__ if error.code else None) if isinstance(error, SystemExit) else error
    # From Python 3.13 it runs them later, when only the exit status is left.
    if child := _child_frames.get(os.getpid()):
        return SystemExit(1) if child.f_locals.get("exitcode") == 1 else None
    # Prompts, notebooks and test runners also set `last_value`, for errors that the process survives.
    error = getattr(sys, "last_value", None)
    reached_top = error and error.__traceback__ and error.__traceback__.tb_frame.f_back is None
    return error if reached_top and not hasattr(sys, "ps1") else None


def fail_exit(error: BaseException) -> NoReturn:
    """Print `error` and end with status 1, from a callback of `at_exit`, where Python would ignore an exception."""
    try:
        sitehook.report_failure(error)
        print(f"paceline: error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)


def keep_freed_memory() -> None:
    """Every backward frees its activations, and a server its messages. Those who tune the allocator are left alone."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def is_outside_heap(tensor: Tensor) -> bool:
    """The system hands out such a tensor, and takes it back, page by page, which is slow."""
    return tensor.nbytes > _LARGEST_HEAP_BLOCK_BYTES and tensor.is_cpu


def free_in_background(tensors: list[Tensor]) -> None:
    threading.Thread(target=tensors.clear, name="paceline free").start()
