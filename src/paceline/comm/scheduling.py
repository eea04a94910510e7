"""Keeps the threads that move gradients on a CPU from interrupting the training and each other.

A thread that wakes usually takes a core at once. Gloo's then spins for as long as the thread that it displaced holds a
connection's lock. Under `SCHED_BATCH` a thread has the same share of the cores, but waits for its turn.
"""

import os
from contextlib import suppress
from pathlib import Path


def schedule_as_batch(thread_id: int) -> None:
    """A policy that the user has chosen stays."""
    with suppress(OSError):  # Some sandboxes refuse it.
        if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


def schedule_gloo_as_batch() -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread may have ended.
            if (thread / "comm").read_bytes() == b"gloo_tcp_loop\n":
                schedule_as_batch(int(thread.name))
