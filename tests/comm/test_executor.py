import threading
import time

import pytest
import torch

from paceline.comm import executor
from tests.support.ranks import on_ranks


def drain_while_freeing():
    freed = []

    class SlowToFree:
        def __call__(self):
            time.sleep(0.1)

        def __del__(self):
            time.sleep(0.3)
            freed.append(threading.current_thread().name)

    kept, dropped = (executor.SerialExecutor(kind, torch.device("cpu"), threaded=True) for kind in ("kept", "dropped"))
    for each in kept, dropped:
        each.submit(SlowToFree())
    dropped.close()
    return executor.drain(), sorted(freed)


def test_a_drained_executor_has_nothing_left_to_do_as_python_shuts_down():
    assert on_ranks(1, drain_while_freeing) == [(None, ["paceline dropped 0", "paceline kept 0"])]


def test_a_polled_task_runs_on_the_thread_that_waits_for_it_or_for_a_later_one():
    polling, has_arrived, ran = executor.PollingExecutor("report"), threading.Event(), []
    first, second, third = (
        polling.submit_on_arrival(has_arrived.wait, lambda n=n: ran.append((n, threading.current_thread())))
        for n in range(3)
    )
    assert first.is_pending()
    threading.Timer(0.25, has_arrived.set).start()
    second.wait()
    assert ran == [(0, threading.current_thread()), (1, threading.current_thread())]
    assert not third.is_pending()
    third.wait()


def test_a_failure_ends_the_wait_for_a_message_that_never_comes():
    polling = executor.PollingExecutor("report")
    work = polling.submit_on_arrival(threading.Event().wait, pytest.fail)
    threading.Timer(0.05, polling.fail, [TimeoutError("named by the watchdog")]).start()
    with pytest.raises(TimeoutError, match="watchdog"):
        work.wait()


def test_a_closed_executor_still_takes_in_its_messages():
    polling, has_arrived, has_run = executor.PollingExecutor("report"), threading.Event(), threading.Event()
    polling.submit_on_arrival(has_arrived.wait, has_run.set)
    polling.close()
    has_arrived.set()
    assert has_run.wait(30)


def test_a_wait_within_a_wait_runs_the_task_once():
    polling, ran, interrupted = executor.PollingExecutor("report"), [], []

    def interrupt_once(_seconds):
        """As a signal's handler would."""
        if not interrupted:
            interrupted.append(True)
            work.wait()
        return True

    work = polling.submit_on_arrival(interrupt_once, lambda: ran.append(True))
    work.wait()
    assert ran == [True]


def drain_an_unread_failure():
    polling, has_arrived = executor.PollingExecutor("report"), threading.Event()
    polling.submit_on_arrival(has_arrived.wait, lambda: 1 / 0)
    threading.Timer(0.25, has_arrived.set).start()
    return type(executor.drain())


def test_a_process_takes_in_its_last_message_before_it_ends():
    assert on_ranks(1, drain_an_unread_failure) == [ZeroDivisionError]
