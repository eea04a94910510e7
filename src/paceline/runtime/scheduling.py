"""Keeps the threads that move gradients from interrupting the training and each other, where cores are few.

A thread that wakes usually takes a core at once. Under `SCHED_BATCH` it has the same share of the cores, but waits for
its turn, and then has more messages to handle in one go.
"""

import os
from contextlib import suppress
from pathlib import Path


def schedule_as_batch(thread_id: int = 0) -> None:
    """By default the calling thread. Threads that it starts inherit this. A policy that the user has chosen stays."""
    with suppress(OSError):  # Some sandboxes refuse it.
        if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


def schedule_gloo_as_batch() -> None:
    """Gloo's thread would otherwise spin for as long as a thread that it has displaced holds a connection's lock."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread may have ended.
            if (thread / "comm").read_bytes() == b"gloo_tcp_loop\n":
                schedule_as_batch(int(thread.name))
