"""Runs a function on every rank of a job of real processes, joined over loopback."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import time
import traceback
from collections import deque

from paceline.launch.agent.network import Prober

# Forking from a server that has imported these takes milliseconds, where importing them takes seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torchvision",
        "paceline.checkpoint",
        "paceline.cli",
        "paceline.engine",
        "paceline.kvstore",
        "paceline.server",
        "paceline.recipes.trainer",
        "paceline.recipes.classify.task",
        "paceline.recipes.detect.task",
        "paceline.recipes.video.task",
        "tensorboard.summary",
        "pytest",
    ]
)
_port_claims = deque(maxlen=16)


class Failure:
    """An exception that a rank raised."""

    def __init__(self, error):
        self.type, self.message, self.traceback = type(error).__name__, str(error), traceback.format_exc()


def job_variables(world_size, gpu=False):
    """The environment of each rank of a new job."""
    # A port that the kernel chose could be taken, by a test that runs beside this one, before rank 0 listens on it.
    _port_claims.append(Prober())
    port = _port_claims[-1].claim_port("127.0.0.1")
    job = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    return [job | {"RANK": str(rank)} for rank in range(world_size)]


def outcomes_on_ranks(world_size, function, *args, seconds=120, env=None, gpu=False):
    """What `function(*args)` returned on each rank, or its `Failure`."""
    pipes, workers = [], []
    for variables in job_variables(world_size, gpu):
        receiver, sender = _context.Pipe(duplex=False)
        workers.append(_context.Process(target=_work, args=(variables | (env or {}), sender, function, args, seconds)))
        workers[-1].start()
        sender.close()
        pipes.append(receiver)
    deadline = time.monotonic() + seconds
    try:
        outcomes = []
        for rank, pipe in enumerate(pipes):
            assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
            outcomes.append(pickle.loads(pipe.recv_bytes()))
        for rank, worker in enumerate(workers):
            worker.join(max(0, deadline - time.monotonic()))
            assert worker.exitcode is not None, f"rank {rank} hangs as it exits"
            assert worker.exitcode == 0 or any(isinstance(outcome, Failure) for outcome in outcomes)
        return outcomes
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def on_ranks(world_size, function, *args, **options):
    """What `function(*args)` returned on each rank. No rank may raise."""
    outcomes = outcomes_on_ranks(world_size, function, *args, **options)
    failures = [f"rank {rank}: {o.traceback}" for rank, o in enumerate(outcomes) if isinstance(o, Failure)]
    assert not failures, "\n".join(failures)
    return outcomes


def _work(variables, pipe, function, args, seconds):
    import torch

    gc.freeze()  # or every collection would copy and walk all that the server had imported
    os.environ.update(variables)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(seconds - 1)  # shows where a rank hangs
    try:
        outcome = function(*args)
    except BaseException as error:
        outcome = Failure(error)
    pipe.send_bytes(pickle.dumps(outcome))
