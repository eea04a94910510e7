"""Runs one training loop under DDP and under paceline, and compares everything that the loop saw."""

import logging
import math
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import paceline
from paceline import _torch
from paceline._torch import checks
from paceline.comm import communicator
from paceline.comm.channels import Channel
from paceline.comm.executor import Work
from paceline.engine import busy_cores, oracle, overlap, partial_step
from paceline.exchange import topology
from paceline.plan import order
from tests.support.ranks import on_ranks

WIDTH = 12
STEPS = 6
MOST = 0.5  # The first step is never deferred, so the share cannot reach 1.
TINY_SLICE_BYTES = 512


def make_layers(count=3):
    return [nn.Linear(WIDTH, WIDTH) for _ in range(count)]


def make_mlp():
    first, second, third = make_layers()
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), third)


def make_sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01} | settings)


class Run:
    """What a loop needs in order to be the same under every engine."""

    def __init__(self, engine, options):
        self.engine, self.options = engine, options
        job = paceline.init()
        self.rank, self.world_size, self.device = job.rank, job.world_size, job.device
        self.seen = []
        self.models = []
        self._batches = torch.Generator().manual_seed(100 + self.rank)
        torch.manual_seed(self.rank)  # so that rank 0's weights have to win

    def parallelize(self, model, optimizer, unused=False):
        """Returns what to call for a forward."""
        self.models.append((model, optimizer))
        if self.engine == "paceline":
            assert paceline.parallelize(model, optimizer, **self.options) == (model, optimizer)
            self.no_sync = optimizer.no_sync
            return model
        if self.engine != "wrapper" and (limit := self.options.get("max_grad_norm")):
            optimizer.register_step_pre_hook(lambda *_: _clip(optimizer, limit))
        if self.engine == "oracle":
            oracle.start(model)
            self.no_sync = partial(mock.patch.object, oracle, "after_backward")
            return model
        return self.wrap(model, find_unused_parameters=unused)

    def wrap(self, model, **arguments):
        """In torch's DDP, or in paceline's."""
        if self.engine == "wrapper":
            wrapped = paceline.DistributedDataParallel(model, **arguments, **self.options)
        else:
            wrapped = DistributedDataParallel(model, **arguments)
        self.no_sync = wrapped.no_sync
        return wrapped

    def start(self, model=None, make_optimizer=make_sgd, unused=False):
        model = (make_mlp() if model is None else model).to(self.device)
        optimizer = make_optimizer(model)
        return model, optimizer, self.parallelize(model, optimizer, unused)

    def batch(self, *shape):
        return torch.randn(shape or (4, WIDTH), generator=self._batches).to(self.device)

    def backward(self, net, *args, batch=None):
        loss = net(self.batch() if batch is None else batch, *args).float().square().mean()
        self.see(loss)
        loss.backward()
        if self.engine == "oracle":
            oracle.after_backward(net)
        return loss

    def step(self, net, optimizer, *args, batch=None):
        optimizer.zero_grad()
        self.backward(net, *args, batch=batch)
        optimizer.step()

    def see(self, *values):
        for value in values:
            self.seen.append(value.detach().clone() if isinstance(value, torch.Tensor) else value)


def _clip(optimizer, limit):
    nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], limit)


def hold_slices_back(patches, seconds=0.25):
    """Slices are tiny, and move only while this rank waits for one, so a read that fails to wait sees old values.

    The deadline only serves ranks that do not read when another does.
    """
    waiting = threading.Event()
    wait, submit = Work.wait, Channel.submit

    def wait_with_open_gate(work):
        if not work.future.done():
            waiting.set()
        try:
            wait(work)
        finally:
            waiting.clear()

    def submit_behind_gate(channel, collective, name="", after=()):
        deadline = time.monotonic() + seconds

        def held(group):
            waiting.wait(max(0, deadline - time.monotonic()))
            return collective(group)

        return submit(channel, held, name, after)

    patches.enter_context(mock.patch.object(Work, "wait", wait_with_open_gate))
    patches.enter_context(mock.patch.object(Channel, "submit", submit_behind_gate))
    patches.enter_context(mock.patch.object(topology, "choose_slice_bytes", lambda *_, **__: TINY_SLICE_BYTES))
    patches.enter_context(mock.patch.dict(overlap._DEFERRAL_SECONDS, cpu=0, cuda=0))
    patches.enter_context(mock.patch.object(busy_cores, "_MOST_IDLE_SHARE", -math.inf))


def plan_for_a_slow_link(slice_bytes=None):
    """From now on, whatever the timing, a third of the slices go during backward, and the others after it."""
    planning_for(slowdown=3).start()
    mock.patch.object(topology, "choose_slice_bytes", lambda *_, **__: slice_bytes or TINY_SLICE_BYTES).start()


def plan_for_a_fast_link():
    """From now on, whatever the timing, slices go as soon as they are ready, and no update is worth deferring."""
    planning_for(slowdown=0.5).start()
    mock.patch.object(topology, "choose_slice_bytes", lambda *_, **__: TINY_SLICE_BYTES).start()
    mock.patch.object(overlap, "is_worth_hiding", lambda *_: False).start()


def planning_for(slowdown):
    """A context in which the plan takes each slice to need `slowdown` seconds, and one to be ready each second."""

    def next_plan(tuner, gather_share=0.0):
        tuner.is_trying = False
        count, channels = len(tuner._sizes_bytes), tuner._channel_choices
        return order.plan_sends(range(count, 0, -1), [slowdown] * count, channels[0], max(channels), gather_share)

    return mock.patch.object(order.Tuner, "next_plan", next_plan)


def give_each_rank_a_host():
    mock.patch.object(communicator, "identify_host", lambda: str(dist.get_rank())).start()


def pair_the_ranks():
    mock.patch.object(communicator, "identify_host", lambda: str(dist.get_rank() // 2)).start()


def count_updates(patches):
    """Two lists, which grow by the number of parameters in each deferred update, and in each update of any kind."""
    deferred, every = [], []
    run, step = partial_step.PartialStep.run, _torch.step_without_hooks

    def counted_run(self, *arguments):
        deferred.append(len(self.parameters))
        run(self, *arguments)

    def counted_step(optimizer, groups, state):
        every.append(sum(p.grad is not None for group in groups for p in group["params"]))
        return step(optimizer, groups, state)

    checks.support()  # Its self-check takes a step too.
    patches.enter_context(mock.patch.object(partial_step.PartialStep, "run", counted_run))
    patches.enter_context(mock.patch.object(_torch, "step_without_hooks", counted_step))
    return deferred, every


@dataclass
class Result:
    seen: list
    weights: list
    notes: list
    deferred_share: float
    """Of all updates of a parameter, the share that ran outside `step()`."""


def train(engine, loop, args=(), options=None, held=True):
    """Call on every rank."""
    run = Run(engine, options or {})
    notes = []
    handler = logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    with ExitStack() as patches:
        logging.getLogger("paceline").addHandler(handler)
        patches.callback(logging.getLogger("paceline").removeHandler, handler)
        if held:
            hold_slices_back(patches)
        deferred, every = count_updates(patches) if engine in ("paceline", "wrapper") else ([], [])
        loop(run, *args)
        weights = [p.detach().cpu().clone() for model, _ in run.models for p in model.parameters()]
        for _, optimizer in run.models:
            run.see(*(value for state in optimizer.state_dict()["state"].values() for value in state.values()))
        paceline.synchronize()
    dist.barrier()
    seen = [value.cpu() if isinstance(value, torch.Tensor) else value for value in run.seen]
    return Result(seen, weights, notes, sum(deferred) / max(1, sum(every)))


def _train_both(prepare, reference, engine, loop, args, options, held):
    if prepare:
        prepare()
    return train(reference, loop, args, options, held=False), train(engine, loop, args, options, held)


def assert_same(found, expected, **tolerance):
    ours, theirs = (tree_leaves([result.seen, result.weights]) for result in (found, expected))
    assert [value for value in ours if not torch.is_tensor(value)] == [v for v in theirs if not torch.is_tensor(v)]
    ours, theirs = (list(filter(torch.is_tensor, values)) for values in (ours, theirs))
    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)


def check(
    loop,
    *args,
    world_size=2,
    overlaps=True,
    note=None,
    reference="ddp",
    engine="paceline",
    held=True,
    job=None,
    prepare=None,
    **options,
):
    """Every rank sees what it would see under the reference, and the replicas end equal to the last bit.

    `engine` is "paceline" for `parallelize`, or "wrapper" for paceline's DistributedDataParallel.
    `prepare` runs first on each rank, and `job` holds arguments of `on_ranks`.
    `overlaps` says how many updates must have run outside `step()`: most of them (True), "some", none (False), or any
    number (None). `note` is part of the one warning that the user gets.
    """
    results = on_ranks(world_size, _train_both, prepare, reference, engine, loop, args, options, held, **job or {})
    first = results[0][1]
    for expected, found in results:
        assert_same(found, expected)
        torch.testing.assert_close(found.weights, first.weights, rtol=0, atol=0, equal_nan=True)
    if overlaps is not None:
        least = MOST if overlaps is True else 0
        assert first.deferred_share > least if overlaps else first.deferred_share == 0, first.deferred_share
    if note is not ...:
        assert len(first.notes) == bool(note) and all(note in said for said in first.notes), first.notes
    return first
