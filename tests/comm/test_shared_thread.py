import threading
import weakref

import pytest
import torch

from paceline.comm.shared_thread import SharedThread


def test_a_call_that_fails_raises_in_its_caller_and_later_calls_run():
    shared = SharedThread("test")
    with pytest.raises(ZeroDivisionError):
        shared.call(lambda: 1 / 0)
    assert shared.call(threading.current_thread).name == "paceline test"


def test_an_idle_thread_keeps_no_tensor():
    shared, freed = SharedThread("test"), threading.Event()
    tensor = torch.ones(3)
    weakref.finalize(tensor, freed.set)
    assert shared.call(tensor.neg_) is tensor
    del tensor
    assert freed.wait(10)


def test_the_thread_ends_with_its_owner():
    thread = SharedThread("test").call(threading.current_thread)
    thread.join(10)
    assert not thread.is_alive()
