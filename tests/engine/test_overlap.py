"""On one host whose cores are never idle, gradients are sent after backward."""

import os
import random
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import paceline
from paceline import telemetry
from paceline.engine import busy_cores, guard
from paceline.engine.overlap import Overlap, OverlapPolicy
from paceline.engine.registry import engine_of
from tests.engine.harness import assert_same, check, give_each_rank_a_host, make_sgd, train
from tests.engine.test_cuda import LOOPS
from tests.engine.test_untimed_steps import CASES
from tests.support.ranks import on_ranks

FULL, NONE = Overlap.FULL, Overlap.NONE
EVERY_LOOP = {name: case for name, case in (LOOPS | CASES).items() if name != "in backward"}


def never_overlap():
    mock.patch.object(OverlapPolicy, "choose", lambda *_, **__: NONE).start()


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_LOOP)
def test_ddps_numbers_without_overlap(name):
    loop, options = EVERY_LOOP[name]
    check(*loop, prepare=never_overlap, overlaps=False, note=..., **options)


def train_with_and_without_changes_of_mind(loop, options):
    choices = random.Random(paceline.init().rank)
    steady = train("paceline", *loop, options=options, held=False)
    with mock.patch.object(OverlapPolicy, "choose", lambda *_, **__: choices.choice([FULL, NONE])):
        return steady, train("paceline", *loop, options=options, held=False)


@pytest.mark.parametrize("compression", ["none", "int4"])
def test_each_rank_may_choose_anew_in_each_step_without_changing_a_bit(compression):
    loop, _ = LOOPS["many steps"]
    for steady, changing in on_ranks(3, train_with_and_without_changes_of_mind, loop, {"compression": compression}):
        assert_same(changing, steady, rtol=0, atol=0)


class Clocks:
    """A step takes a second, in which each of two ranks uses some share of its half of the cores."""

    def __init__(self):
        self.seconds = self.cpu_seconds = 0.0
        clocks = SimpleNamespace(perf_counter=lambda: self.seconds, process_time=lambda: self.cpu_seconds)
        mock.patch.object(busy_cores, "time", clocks).start()

    def pass_a_step(self, busy_share):
        self.seconds += 1
        self.cpu_seconds += busy_share * len(os.sched_getaffinity(0)) / 2


def choose_overlaps(busy_share, steps=6, width=1024, prepare=None, options=None):
    """`busy_share` is given the rank, the step and the last choice."""
    if prepare:
        prepare()
    mock.patch.object(busy_cores, "_STEPS_BETWEEN_TRIES", 10).start()
    clocks, rank, chosen = Clocks(), paceline.init().rank, [FULL]
    model = nn.Linear(width, width)
    model, optimizer = paceline.parallelize(model, make_sgd(model), **options or {})
    for step in range(steps):
        clocks.pass_a_step(busy_share(rank, step, chosen[-1]))
        optimizer.zero_grad()
        model(torch.ones(width)).sum().backward()
        chosen.append(engine_of(model).step.overlap)
        optimizer.step()
    return chosen[1:]


def always_busy(*_):
    return 0.95


def half_idle(*_):
    return 0.5


def one_rank_waits(rank, *_):
    return 0.7 if rank else 1.0


def pauses_once(_rank, step, _last):
    return 0.0 if step == 4 else 0.95


def grows_a_little_idle(_rank, step, _last):
    return 0.95 if step < 3 else 0.85


def busy_only_with_overlap(_rank, _step, last):
    return 0.95 if last is FULL else 0.6


@pytest.mark.parametrize("busy_share", [always_busy, pauses_once, grows_a_little_idle])
def test_busy_cores_end_the_overlap(busy_share):
    assert on_ranks(2, choose_overlaps, busy_share, 8) == [[FULL] * 3 + [NONE] * 5] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param((half_idle,), id="spare cores"),
        pytest.param((one_rank_waits,), id="uneven ranks"),
        pytest.param((always_busy, 6, 64), id="small model"),
        pytest.param((always_busy, 6, 1024, give_each_rank_a_host), id="two hosts"),
        pytest.param((always_busy, 6, 1024, None, {"update_in_backward": True}), id="update_in_backward"),
    ],
)
def test_the_overlap_stays(arguments):
    assert on_ranks(2, choose_overlaps, *arguments) == [[FULL] * 6] * 2


def test_the_overlap_comes_back_for_a_while_if_cores_are_idle_without_it():
    expected = [FULL] * 3 + [NONE] * 5 + [FULL] * 11 + [NONE]
    assert on_ranks(2, choose_overlaps, busy_only_with_overlap, 20) == [expected] * 2


def watch_a_backward(clips):
    """Whether any slice went before the last gradient was ready or after backward, and any gradient was guarded."""
    never_overlap()
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    model, optimizer = paceline.parallelize(model, make_sgd(model), max_grad_norm=1.0 if clips else None)
    ready_seconds = []
    model[0].weight.register_hook(lambda _: ready_seconds.append(time.perf_counter()))
    for _ in range(4):
        telemetry.keep_spans()
        optimizer.zero_grad()
        model(torch.ones(1024)).sum().backward()
        end_seconds, guarded = time.perf_counter(), any(guard.is_guarded(p.grad) for p in model.parameters())
        optimizer.step()
    paceline.synchronize()
    slices = [span for span in telemetry.spans if span.kind == "exchange"]
    assert len(slices) > 1
    early = any(span.start_seconds < ready_seconds[-1] for span in slices)
    return early, any(span.end_seconds > end_seconds for span in slices), guarded


@pytest.mark.parametrize("clips", [False, True])
def test_without_overlap_the_exchange_runs_at_the_end_of_backward(clips):
    assert on_ranks(2, watch_a_backward, clips) == [(False, False, clips)] * 2


def train_two_models_in_each_ranks_own_order():
    clocks, rank = Clocks(), paceline.init().rank
    models = [nn.Linear(1024, 1024) for _ in range(2)]
    optimizers = [paceline.parallelize(model, make_sgd(model))[1] for model in models]
    for step in range(8):
        clocks.pass_a_step(0.95)
        sum(model(torch.ones(1024)).sum() for model in (models[::-1] if rank and step > 4 else models)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [engine_of(model).step.overlap for model in models]


def test_two_models_never_wait_for_each_other():
    assert on_ranks(2, train_two_models_in_each_ranks_own_order, seconds=30) == [[FULL, FULL]] * 2
