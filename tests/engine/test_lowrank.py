"""`compression="lowrank"` under `parallelize`: exact over many steps, and the same in every replica."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline.checkpoint import Checkpoints
from paceline.comm import communicator
from paceline.engine import exchange_state, load_exchange_state
from paceline.errors import InputError
from paceline.exchange import lowrank
from tests.engine import harness
from tests.engine.harness import STEPS, assert_same, give_each_rank_a_host, pair_the_ranks, train
from tests.engine.test_compression import distance, pair_the_ranks_on_nccl
from tests.engine.test_cuda import on_a_gpu, share_the_card_over_gloo, start_collectives_as_on_nccl
from tests.server.jobs import on_workers
from tests.support.ranks import on_ranks

LOW_RANK = {"compression": "lowrank", "compression_ratio": 64}  # By default, models this small get less.
SHAPES = [(96, 64), (40, 8, 3, 3), (64,), (200, 6)]


class Slopes(nn.Module):
    """Its gradients are its inputs: a matrix, a convolution in channels-last order, a vector and a thin matrix."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros, SHAPES))
        self.to(memory_format=torch.channels_last)

    def forward(self, slopes):
        return sum((weight * slope.to(weight)).sum() for weight, slope in zip(self.weights, slopes, strict=False))


def slopes_of(rank, step=0):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def start(dtype=torch.float32, **options):
    job = paceline.init()
    model = Slopes().to(job.device, dtype)
    return job, *paceline.parallelize(model, torch.optim.SGD(model.parameters(), 1.0), **LOW_RANK | options)


def weights_of(model):
    return [weight.detach().cpu().float().clone() for weight in model.weights]


def descend(prepare=None, steps=120, **options):
    """The mean gradient of the later half of the steps, by when the residuals have stopped growing."""
    if prepare:
        prepare()
    job, model, optimizer = start(**options)
    for step in range(steps):
        if step == steps // 2:
            halfway = weights_of(model)
        optimizer.zero_grad()
        model(slopes_of(job.rank)).backward()
        optimizer.step()
    return [(before - after) / (steps // 2) for before, after in zip(halfway, weights_of(model), strict=True)]


def check_descent(results):
    exact = [sum(slopes) / len(results) for slopes in zip(*map(slopes_of, range(len(results))), strict=True)]
    for other in results:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    assert all(0 < distance(found, expected) < 0.3 for found, expected in zip(results[0], exact, strict=True))


@pytest.mark.parametrize(
    ("world_size", "on_gloo", "on_nccl"),
    [
        (3, None, start_collectives_as_on_nccl),
        pytest.param(5, pair_the_ranks, pair_the_ranks_on_nccl, marks=pytest.mark.slow),
    ],
)
def test_the_whole_gradient_arrives_in_time_and_alike_on_either_transport(world_size, on_gloo, on_nccl):
    results = on_ranks(world_size, descend, on_gloo)
    check_descent(results)
    torch.testing.assert_close(on_ranks(world_size, descend, on_nccl), results, rtol=0, atol=0)


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_over_gloo, marks=on_a_gpu)])
def test_low_rank_on_a_gpu(prepare):
    check_descent(on_ranks(2, descend, prepare, gpu=True))


@pytest.mark.slow
def test_servers_sum_the_vectors():
    check_descent(on_workers(2, 1, descend))


def descend_in_other_types():
    with torch.autocast("cpu"):
        under_autocast = descend()
    return descend(dtype=torch.float64), descend(dtype=torch.bfloat16), under_autocast, descend()


def test_other_types_and_a_backward_under_autocast():
    double, half, under_autocast, plain = zip(*on_ranks(2, descend_in_other_types), strict=True)
    check_descent(double)
    check_descent(half)
    torch.testing.assert_close(under_autocast, plain, rtol=0, atol=0)


def descend_with_options():
    return descend(steps=2), descend(steps=2, compression_ratio=16), descend(steps=2, uncompressed="*.1")


def test_a_lower_ratio_is_more_accurate_and_an_exempt_parameter_is_exact():
    usual, finer, exempt = on_ranks(2, descend_with_options)[0]
    exact = [(first + second) / 2 for first, second in zip(slopes_of(0), slopes_of(1), strict=True)]
    assert distance(finer[0], exact[0]) < 0.8 * distance(usual[0], exact[0])
    torch.testing.assert_close(exempt[1], exact[1])
    assert distance(exempt[0], exact[0]) > 0.1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compression": "2bit", "compression_ratio": 50}, "applies only to lowrank and auto"),
        *(({"compression": "lowrank", "compression_ratio": r}, "from 16 to 1000") for r in (0, "50", float("nan"))),
        ({"uncompressed": [nn.Parameter(torch.ones(1))]}, "takes parameters' names"),
    ],
)
def test_bad_options_are_explained(options, words):
    model = Slopes()
    with pytest.raises(InputError, match=words):
        paceline.parallelize(model, torch.optim.SGD(model.parameters()), **options)


def train_clipped(run):
    layers = nn.Linear(12, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 48)
    model, optimizer, net = run.start(nn.Sequential(*layers), lambda model: torch.optim.AdamW(model.parameters()))
    for step in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if step == STEPS - 1:
            clipped = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
            assert norm > 0.01 and float(clipped.norm()) == pytest.approx(0.01, rel=1e-4)
        optimizer.step()


def train_promptly_and_held(engine):
    options = LOW_RANK | {"uncompressed": ["0.bias", "0.wieght"]}
    with mock.patch.object(harness, "hold_slices_back", partial(harness.hold_slices_back, seconds=0)):
        prompt = train(engine, train_clipped, options=options)
    return prompt, train(engine, train_clipped, options=options)


@pytest.mark.parametrize("engine", ["paceline", "wrapper"])
def test_clipping_sees_the_decoded_gradient_and_updates_are_deferred(engine):
    results = on_ranks(2, train_promptly_and_held, engine)
    for prompt, held in results:
        assert_same(held, prompt, rtol=0, atol=0)
        torch.testing.assert_close(held.weights, results[0][1].weights, rtol=0, atol=0)
    assert results[0][1].deferred_share > harness.MOST
    (note,) = results[0][1].notes
    assert "'0.wieght', which matches no parameter" in note and "'0.weight'" in note


def train_scaled(growth_interval, poison=None):
    job, model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=growth_interval or 1, enabled=bool(growth_interval))
    history = []
    for step in range(STEPS):
        slopes = slopes_of(job.rank, step)
        if poison is not None and (step, job.rank) == (2, 1):
            slopes[0][7, 7] = poison
        optimizer.zero_grad()
        scaler.scale(model(slopes)).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append(weights_of(model)[0])
    return torch.stack(history), scaler.get_scale()


def train_scaled_every_way():
    return [train_scaled(100, float(poison)) for poison in ("inf", "nan")], train_scaled(0)[0], train_scaled(1)[0]


def test_overflow_reaches_the_scaler_and_the_state_follows_its_scale():
    for poisoned, unscaled, doubled_at_every_step in on_ranks(2, train_scaled_every_way):
        for history, scale in poisoned:
            assert scale == 2 and history.isfinite().all()
            assert torch.equal(history[2], history[1]) and not torch.equal(history[3], history[2])
        assert torch.equal(doubled_at_every_step, unscaled)


def train_with_a_checkpoint(folder, frozen_steps):
    job, model, optimizer = start()
    checkpoints = Checkpoints(folder)
    for step in range((checkpoints.restore(model=model, optimizer=optimizer) or 0) + 1, 8):
        model.weights[0].requires_grad_(step not in frozen_steps)
        optimizer.zero_grad()
        model(slopes_of(job.rank, step)).backward()
        optimizer.step()
        if step == 4:
            checkpoints.save(step, model=model, optimizer=optimizer)
    checkpoints.wait()
    dist.barrier()
    return weights_of(model), exchange_state(model)


def resume(folder, frozen_steps):
    pair_the_ranks()
    (unbroken, state), (resumed, _) = (train_with_a_checkpoint(folder, frozen_steps) for _ in range(2))
    changes = {"compression_ratio": 16}, {"uncompressed": "*.0"}
    return unbroken, resumed, [load_exchange_state(start(**new)[1], state, same_workers=True) for new in changes]


@pytest.mark.parametrize("frozen_steps", [(), (3, 4, 5)])
def test_a_resume_repeats_bit_for_bit_and_residuals_outlast_a_change_of_ratio(tmp_path, frozen_steps):
    for unbroken, resumed, drops_residuals in on_ranks(3, resume, tmp_path, frozen_steps):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert drops_residuals == [False, True]


def find_rows_that_moved():
    job, model = paceline.init(), nn.Embedding(300, 100)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    paceline.parallelize(model, optimizer, **LOW_RANK)
    before = model.weight.detach().clone()
    for step in range(5):
        optimizer.zero_grad()
        model(torch.tensor([7 * job.rank, 100 + step])).square().sum().backward()
        optimizer.step()
    return (model.weight != before).any(1).nonzero().flatten().tolist()


def test_rows_that_no_rank_has_used_stay_still():
    assert on_ranks(2, find_rows_that_moved) == [[0, 7, 100, 101, 102, 103, 104]] * 2


def descend_on_processors_that_round_differently():
    mm, rank = torch.mm, paceline.init().rank

    def sum_backwards(first, second, out):
        return mm(first.flip(1), second.flip(0), out=out)

    with mock.patch.object(torch, "mm", sum_backwards if rank else mm):
        return descend()


def test_replicas_stay_equal_when_processors_sum_in_different_orders():
    check_descent(on_ranks(2, descend_on_processors_that_round_differently))


def count_threads(model_bytes_for_a_thread):
    """Those that send and those that compute, on a link with a long round trip."""
    senders, computers = set(), set()

    def note_thread(owner, name, threads):
        method = getattr(owner, name)

        def noted(*arguments, **options):
            threads.add(threading.get_ident())
            return method(*arguments, **options)

        mock.patch.object(owner, name, noted).start()

    note_thread(lowrank.LowRank, "_step", senders)
    for name in "measure", "project", "keep_the_rest", "expand", "update_bases":
        note_thread(lowrank.LowRankCoder, name, computers)
    mock.patch.object(lowrank, "_MODEL_BYTES_FOR_A_THREAD", model_bytes_for_a_thread).start()
    give_each_rank_a_host()
    mock.patch.object(communicator, "LONG_ROUND_TRIP_SECONDS", 0).start()
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8)))
    paceline.parallelize(model, torch.optim.SGD(model.parameters()), **LOW_RANK)
    for _ in range(2):
        model(torch.ones(1024)).sum().backward()
    paceline.synchronize()
    return len(senders), len(computers)


@pytest.mark.parametrize(("model_bytes_for_a_thread", "computers"), [(2**26, 1), (2**24, 2), (1, 4)])
def test_the_models_size_sets_how_many_threads_keep_working_memory(model_bytes_for_a_thread, computers):
    for sending, computing in on_ranks(2, count_threads, model_bytes_for_a_thread):
        assert sending > 4 and computing == computers
