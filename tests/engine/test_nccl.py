"""How the engine treats NCCL and a GPU's host, with stand-ins for both."""

import gc
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline.comm import streams
from paceline.comm.groups import NcclGroup
from paceline.engine.overlap import Overlap
from paceline.engine.registry import engine_of
from paceline.exchange import selector
from paceline.exchange.layout import Layout
from paceline.exchange.reducer import Reduction
from tests.engine.harness import (
    STEPS,
    WIDTH,
    Run,
    check,
    give_each_rank_a_host,
    make_sgd,
    pair_the_ranks,
    plan_for_a_fast_link,
    plan_for_a_slow_link,
    train,
)
from tests.engine.test_cuda import start_collectives_as_on_nccl
from tests.engine.test_ddp import use_buffers
from tests.engine.test_equivalence import train_convolutions
from tests.engine.test_errors import count_steps_until_the_error
from tests.engine.test_gradients import train_plainly
from tests.engine.test_models import follow_route
from tests.support.ranks import on_ranks, outcomes_on_ranks


def on_a_slow_link():
    start_collectives_as_on_nccl()
    give_each_rank_a_host()
    plan_for_a_slow_link()


def note_collectives():
    """A list that grows by the name and the group's size of each collective."""
    calls = []

    def note(name):
        original = getattr(NcclGroup, name)

        def noted(group, *args):
            calls.append((name, group.size))
            original(group, *args)

        mock.patch.object(NcclGroup, name, noted).start()

    for name in "broadcast", "reduce", "reduce_scatter", "all_gather_into", "all_to_all":
        note(name)
    return calls


def list_a_late_steps_collectives(engine):
    on_a_slow_link()
    run, calls = Run(engine, {}), note_collectives()
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(6)]
    _, optimizer, net = run.start(nn.Sequential(layers[0], nn.BatchNorm1d(WIDTH), *layers[1:]))
    for _ in range(4):
        calls.clear()
        run.step(net, optimizer)
    return [name for name, _ in calls if name != "all_gather_into"]


@pytest.mark.parametrize("engine", ["paceline", "wrapper"])
def test_buffers_go_once_and_ahead_of_the_slices_that_overlap_forward(engine):
    for calls in on_ranks(2, list_a_late_steps_collectives, engine):
        assert calls.count("broadcast") == 1
        assert 0 < calls.index("broadcast") < len(calls) / 2


@pytest.mark.parametrize("how", ["plainly", "accumulate", "written on rank 0"])
def test_the_wrappers_buffers_are_ddps(how):
    check(use_buffers, how, prepare=on_a_slow_link, engine="wrapper", held=False, overlaps=None, note=...)


def synchronize_on_rank_1(run):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    net, optimizer = run.wrap(model), make_sgd(model)
    for _ in range(STEPS):
        run.step(net, optimizer)
        if run.rank == 1:
            paceline.synchronize()
            run.see(*model.buffers())


def test_a_rank_that_alone_synchronizes_still_gets_rank_0s_buffers():
    check(synchronize_on_rank_1, prepare=on_a_slow_link, engine="wrapper", held=False, overlaps=None, note=...)


def list_timed_steps():
    """By their own timings, one rank would skip several steps and the other none."""
    start_collectives_as_on_nccl()
    run, measure, timed = Run("paceline", {}), Reduction.measure, []

    def measure_by_rank(*arguments):
        timing = measure(*arguments)
        return timing and timing._replace(ready_seconds=[0.01 + 0.2 * run.rank] * len(timing.ready_seconds))

    mock.patch.object(Reduction, "measure", measure_by_rank).start()
    model, optimizer, net = run.start()
    for _ in range(20):
        streams.cuda_for(run.device).catch_up()
        run.step(net, optimizer)
        timed.append(engine_of(model).sync._reducer._steps_untimed == 0)
    return timed


def test_all_ranks_time_the_same_steps():
    first, second = on_ranks(2, list_timed_steps)
    assert first == second and 8 < sum(first) < 15


def test_ranks_that_run_different_layers_keep_one_order():
    loop = follow_route, "different on every rank", True
    check(*loop, world_size=3, prepare=on_a_slow_link, held=False, overlaps="some", note=...)


def count_new_groups():
    start_collectives_as_on_nccl()
    run, calls, counts = Run("paceline", {}), note_collectives(), []
    with mock.patch.object(dist, "new_group", side_effect=dist.new_group) as new_group:
        for _ in range(3):
            run.start()
            counts.append((new_group.call_count, {name for name, _ in calls}))
            train_plainly(run)
            paceline.synchronize()
            run.models.clear()
            del run.no_sync
            gc.collect()
    return counts


def test_a_model_has_one_communicator_which_connects_at_once_and_serves_a_later_model():
    for (first, connected), *later in on_ranks(2, count_new_groups):
        assert (first, connected) == (1, {"broadcast", "reduce", "reduce_scatter", "all_gather_into"})
        assert [count for count, _ in later] == [2, 2]  # Two models were alive at once.


def list_collectives_under_auto(bytes_per_second):
    start_collectives_as_on_nccl()
    pair_the_ranks()
    run, calls = Run("paceline", {"compression": "auto"}), note_collectives()
    with mock.patch.object(selector, "measure_link", return_value=bytes_per_second):
        _, optimizer, net = run.start()
    for _ in range(STEPS):
        calls.clear()
        run.step(net, optimizer)
    return set(calls)


def test_auto_leaves_the_hosts_to_nccl_unless_it_chooses_a_codec():
    assert on_ranks(4, list_collectives_under_auto, 1e12)[0] == {("reduce_scatter", 4), ("all_gather_into", 4)}
    assert on_ranks(4, list_collectives_under_auto, 1.0)[0] == {("reduce", 2), ("all_to_all", 2), ("broadcast", 2)}


@pytest.mark.parametrize("slow_round", range(8))
def test_one_slow_round_of_the_probe_does_not_pass_for_a_slow_link(slow_round):
    rounds = iter(range(100))

    def time_probe(_context, size_bytes):
        return size_bytes / 1e9 + (next(rounds) == slow_round)

    with mock.patch.object(selector, "_time_probe", time_probe):
        assert selector.measure_link(mock.Mock(**{"topology.links.load.return_value": 1})) == pytest.approx(1e9)


def find_deferral_beside_a_late_rank():
    """The plan is told of a link that takes no time, as the least of the ranks' timings would tell it."""
    start_collectives_as_on_nccl()
    plan_next_step = Layout.plan_next_step

    def on_a_fast_link(layout, timing, **options):
        plan_next_step(layout, timing and timing._replace(seconds_per_byte=1e-15), **options)

    mock.patch.object(Layout, "plan_next_step", on_a_fast_link).start()
    run = Run("paceline", {})
    model, optimizer, net = run.start()
    for _ in range(STEPS):
        time.sleep(0.1 * run.rank)
        streams.cuda_for(run.device).catch_up()
        run.step(net, optimizer)
    return engine_of(model).step.defers


def test_a_rank_that_always_waits_for_another_defers_its_updates():
    assert on_ranks(2, find_deferral_beside_a_late_rank)[0]


class Fused(nn.Module):
    """Its layers' gradients are parts of one tensor, as those of a cuDNN LSTM are."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(9))

    def forward(self, x):
        for weight in torch.cat(list(self.weights)).chunk(len(self.weights)):
            x = (x @ weight).tanh()
        return x


def train_fused(run):
    _, optimizer, net = run.start(Fused())
    for _ in range(2 * STEPS):
        run.step(net, optimizer)


def test_gradients_that_share_a_storage_are_no_aliases_of_each_other():
    check(train_fused, prepare=on_a_slow_link, held=False, overlaps="some")


def choose_overlaps_for_two_models(plan):
    start_collectives_as_on_nccl()
    plan()
    models = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
    optimizers, chosen = [paceline.parallelize(model, make_sgd(model))[1] for model in models], []
    for _ in range(4):
        for model in models:
            model(torch.ones(WIDTH)).sum().backward()
        chosen.append([engine_of(model).step.overlap for model in models])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return chosen[1:]  # The first step measures norms, so it never waits.


@pytest.mark.parametrize("plan", [plan_for_a_slow_link, plan_for_a_fast_link])
def test_no_stream_waits_in_backward_for_one_of_two_models(plan):
    """The other rank might be waiting for the other model."""
    assert on_ranks(2, choose_overlaps_for_two_models, plan) == [[[Overlap.FULL] * 2] * 3] * 2


def count_host_waits():
    on_a_slow_link()
    run = Run("paceline", {"max_grad_norm": 0.1})
    calls = streams.cuda_for(run.device).calls
    train_convolutions(run)
    in_steps = calls["host waits"]
    paceline.synchronize()
    return in_steps, calls["host waits"]


def test_only_synchronize_makes_the_host_wait_for_the_gpu():
    assert on_ranks(2, count_host_waits) == [(0, 1)] * 2


def train_while_capturing():
    start_collectives_as_on_nccl()
    streams.cuda_for(torch.device("cpu")).is_current_stream_capturing = lambda: True
    train("paceline", train_plainly, held=False)


def test_capturing_a_cuda_graph_is_refused():
    assert all("CUDA graph" in failure.message for failure in outcomes_on_ranks(2, train_while_capturing))


def use_adafactor(run):
    _, optimizer, net = run.start(make_optimizer=lambda model: torch.optim.Adafactor(model.parameters()))
    for _ in range(STEPS):
        run.step(net, optimizer)


def test_what_costs_the_overlap_on_a_gpu_is_named():
    common = {"prepare": on_a_slow_link, "held": False, "overlaps": None}
    check(use_adafactor, note="Adafactor reads numbers back", **common)
    check(train_plainly, note="MAX_CONNECTIONS=1", job={"env": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}, **common)


def run_out_of_batches_and_wait_for_the_gpu():
    start_collectives_as_on_nccl()
    run = Run("paceline", {})
    # NCCL returns at once from any collective.
    mock.patch.multiple(NcclGroup, reduce_scatter=mock.DEFAULT, all_gather_into=mock.DEFAULT).start()
    _, optimizer, net = run.start()
    for _ in range(3 - run.rank):
        run.step(net, optimizer)
    paceline.synchronize()
    work = dist.all_reduce(torch.zeros(1), async_op=True)
    while not work.is_completed():  # in place of `.item()`
        time.sleep(0.1)


@pytest.mark.slow
def test_a_rank_that_went_on_to_a_collective_is_named_wherever_it_waits():
    failure, _ = outcomes_on_ranks(2, run_out_of_batches_and_wait_for_the_gpu, seconds=60)
    assert "rank 0 took 3, but rank 1 took 2 and went on to a collective" in failure.message


def as_on_nccl(function, *args):
    start_collectives_as_on_nccl()
    return function(*args)


def test_a_backward_on_one_rank_alone_is_noticed_without_a_thread():
    assert on_ranks(2, as_on_nccl, count_steps_until_the_error, True) == [3, 3]
