"""One job at a time has a folder. `disks` names each rank's; ranks with the same letter share one."""

import multiprocessing
import os
import signal
from contextlib import contextmanager

import pytest
import torch.distributed as dist

import paceline
from paceline import checkpoint
from paceline.checkpoint import lock
from paceline.errors import InputError
from tests.checkpoint.states import Box
from tests.support.ranks import on_ranks


@contextmanager
def first_job(folder, host=None):
    """Gives a job that has saved step 1, and kills it afterwards."""
    context = multiprocessing.get_context("forkserver")
    saved = context.Event()
    job = context.Process(target=save_and_keep_running, args=(folder, host, saved))
    job.start()
    try:
        assert saved.wait(120)
        yield job
    finally:
        job.kill()
        job.join()


def save_and_keep_running(folder, host, saved):
    if host:
        lock.socket.gethostname, lock._HEARTBEAT_SECONDS = lambda: host, 0.05
    checkpoints = paceline.Checkpoints(folder)
    checkpoints.save(1, model=Box("first"), optimizer=Box())
    checkpoints.wait()
    del checkpoints
    saved.set()
    signal.pause()


def intrude(root, disks, holder):
    lock._WAIT_SECONDS = 0
    checkpoints, model = paceline.Checkpoints(root / disks[paceline.init().rank]), Box("second")
    for call in checkpoints.restore, lambda **stateful: checkpoints.save(2, **stateful):
        with pytest.raises(InputError, match=f"another job is using {root}/a: process {holder}"):
            call(model=model, optimizer=Box())
    assert model.value == "second"
    assert lock.Lock.find(root / "b") is None
    return checkpoints.restore(model=model), model.value


def resume(root, disks):
    """With a new object for each call."""
    folder, model = root / disks[paceline.init().rank], Box()
    first_step = paceline.Checkpoints(folder).restore(model=model, optimizer=Box())
    for step in range(first_step + 1, first_step + 4):
        checkpoints = paceline.Checkpoints(folder)
        checkpoints.save(step, model=model, optimizer=Box())
        checkpoints.wait()
    dist.barrier()
    return first_step, model.value


@pytest.mark.slow
def test_a_second_job_can_read_a_running_jobs_folder_but_resume_only_once_that_has_died(tmp_path):
    with first_job(tmp_path / "a") as job:
        for disks in "aa", "ba":
            assert on_ranks(2, intrude, tmp_path, disks, job.pid) == [(1, "first")] * 2
        assert checkpoint.read(tmp_path / "a", "model") == "first"
    assert on_ranks(4, resume, tmp_path, "baaa") == [(1, "first")] * 4


def resume_with_a_short_timeout(root):
    lock._STALE_SECONDS = 0.5
    return resume(root, "a")


@pytest.mark.slow
def test_the_lock_of_another_host_counts_only_while_that_host_sends_heartbeats(tmp_path):
    with first_job(tmp_path / "a", host="elsewhere") as job:
        on_ranks(1, intrude, tmp_path, "a", f"{job.pid} on elsewhere")
        os.kill(job.pid, signal.SIGSTOP)  # It keeps its lock, as a dead host can on NFS.
        assert on_ranks(1, resume_with_a_short_timeout, tmp_path) == [(1, "first")]
