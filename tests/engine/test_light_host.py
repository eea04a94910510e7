"""What a step asks of a GPU's host, and what a worker holds, in counts that no machine's noise affects."""

import os
import sys
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import paceline
from paceline import _torch
from paceline.comm import communicator
from paceline.engine import guard
from tests.engine.harness import Run
from tests.engine.test_equivalence import train_convolutions
from tests.support import light_host
from tests.support.ranks import on_ranks

# The most that each may be. "Operations" are torch's, beyond those of a lone worker.
COUNTED = ("operations", "collectives", "events", "timed events", "stream waits", "host waits", "calls")
BUDGETS = {
    ("ResNet-50", "deferred"): (42, 29, 38, 1, 34, 0, 1550),
    ("ResNet-50", "fast link"): (18, 29, 10, 1, 6, 0, 800),
    ("ResNet-50", "fast link", "average"): (24, 29, 10, 1, 6, 0, 870),
    ("ResNet-50", "fast link", "early"): (56, 29, 38, 1, 36, 0, 11200),
    ("GPT-2 medium", "deferred"): (45, 36, 46, 1, 34, 0, 1950),
    ("GPT-2 medium", "fast link"): (18, 36, 12, 1, 8, 0, 1000),
    ("GPT-2 medium", "deferred", "accumulate", "scale", "clip"): (115, 37, 72, 2, 54, 0, 3700),
    ("GPT-2 medium", "fast link", "accumulate", "scale", "clip"): (54, 37, 18, 2, 12, 0, 2100),
    ("GPT-2 medium", "fast link", "log", "clip"): (360, 37, 18, 1, 11, 0, 3100),
}


class CountingOperations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if not func.is_view and func.overloadpacket.__name__ != "is_set_to":  # Those launch nothing.
            self.counts["collectives" if func.namespace == "c10d" else "operations"] += 1
        with guard.bypassed():
            return func(*args, **kwargs or {})


def count_in_one_step(cuda, step):
    """`calls` are those of paceline's own functions on the training thread."""
    for _ in range(20):  # Then no step is timed or checked for a while.
        step()
    counts, source = Counter(), str(Path(paceline.__file__).parent)

    def count_calls(frame, event, _argument):
        is_function = not frame.f_code.co_name.startswith("<")  # Python 3.12 inlines comprehensions.
        counts["calls"] += event == "call" and is_function and frame.f_code.co_filename.startswith(source)

    cuda.calls.clear()
    sys.setprofile(count_calls)
    step()
    sys.setprofile(None)
    counts += cuda.calls
    with CountingOperations(counts):
        step()
    return counts


def count_for_each_model():
    mock.patch.object(_torch, "backend_of", lambda group, _: group).start()  # so that the dispatcher sees collectives
    cuda, found = light_host.join_fake_job(), {}
    for model, engine, *extras in BUDGETS:
        steps = (light_host.make_step(cuda, model, name, extras) for name in ("alone", engine))
        alone, ours = (count_in_one_step(cuda, step) for step in steps)
        found[model, engine, *extras] = tuple(ours[name] - alone[name] for name in COUNTED)
    return found


@pytest.mark.slow
def test_a_step_stays_within_its_budget():
    (found,) = on_ranks(1, count_for_each_model)
    over = {
        (*key, name): (count, budget)
        for key in BUDGETS
        for name, count, budget in zip(COUNTED, found[key], BUDGETS[key], strict=True)
        if count > budget
    }
    assert over == {}


def count_calls_that_paceline_adds_to_ddp():
    def count_calls(step):
        events = []
        for _ in range(2):  # The first fills caches.
            events.clear()
            sys.setprofile(lambda _frame, event, _argument: events.append(event))
            step()
            sys.setprofile(None)
        return events.count("call")

    cuda = light_host.join_fake_job()
    under_ddp = light_host.make_step(cuda, "ResNet-50", "ddp")
    under_ddp()
    before = count_calls(under_ddp)
    _another_model = light_host.make_step(cuda, "ResNet-50", "fast link")
    return count_calls(under_ddp) - before


def test_torchs_ddp_does_no_work_for_each_parameter_because_another_model_is_parallelized():
    (added,) = on_ranks(1, count_calls_that_paceline_adds_to_ddp)
    assert 0 < added < 30


def count_sockets_and_threads(ranks_per_host):
    mock.patch.object(communicator, "identify_host", lambda: str(int(os.environ["RANK"]) // ranks_per_host)).start()
    run = Run("paceline", {})
    train_convolutions(run)
    paceline.synchronize()
    torch.distributed.barrier()
    files = [str(path.readlink()) for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
    counts = sum(name.startswith("socket:") for name in files), len(list(Path("/proc/self/task").iterdir()))
    torch.distributed.barrier()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("ranks_per_host", [1, 2, 4])
def test_each_of_eight_workers_holds_few_sockets_and_threads(ranks_per_host):
    sockets, threads = map(max, zip(*on_ranks(8, count_sockets_and_threads, ranks_per_host), strict=True))
    assert sockets <= 35 and threads <= 11


def list_threads_that_wait_their_turn():
    train_convolutions(Run("paceline", {}))
    names = {thread.native_id: thread.name.rstrip(" 0123456789") for thread in threading.enumerate()}
    return {
        names.get(int(thread.name)) or (thread / "comm").read_text().strip()
        for thread in Path("/proc/self/task").iterdir()
        if os.sched_getscheduler(int(thread.name)) == os.SCHED_BATCH
    }


def test_on_a_cpu_the_threads_that_move_gradients_do_not_interrupt_the_training():
    gloos = {"gloo_tcp_loop"} if torch.__version__ >= "2.13" else set()  # Earlier ones do not name it.
    for names in on_ranks(2, list_threads_that_wait_their_turn):
        assert {*gloos, "paceline exchange", "paceline update"} <= names and "MainThread" not in names
