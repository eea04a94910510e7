"""Codecs under `parallelize`: close to DDP in each step, exact over many, and the same in every replica."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import paceline
from paceline._torch import patches
from paceline.codecs.codec import CODECS
from paceline.engine import exchange_state, load_exchange_state
from paceline.engine.registry import engine_of
from paceline.exchange import selector
from paceline.plan import choice
from tests.engine import harness
from tests.engine.harness import STEPS, assert_same, check, give_each_rank_a_host, make_sgd, pair_the_ranks, train
from tests.engine.test_cuda import on_a_gpu, share_the_card_over_gloo, start_collectives_as_on_nccl
from tests.engine.test_gradients import train_plainly
from tests.engine.test_models import follow_route, train_model
from tests.support.ranks import on_ranks, outcomes_on_ranks

# The error of one step's average, relative to its size.
ERRORS = {"bf16": 0.005, "fp16": 0.001, "int8": 0.02, "int4": 0.25, "2bit": 0.6}
WITH_RESIDUALS = [name for name, codec in CODECS.items() if codec.keeps_residual]


class Slope(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in (5000, 3, 700))

    def forward(self, slope):
        return torch.cat(list(self.weights)) @ slope

    def gradient(self):
        return torch.cat([weight.grad for weight in self.weights]).cpu()


def slope_of(rank, step=0):
    return torch.randn(5703, generator=torch.Generator().manual_seed(1000 * step + rank))


def start(compression, **options):
    job = paceline.init()
    model = Slope().to(job.device)
    return job, *paceline.parallelize(
        model, torch.optim.SGD(model.parameters(), 1.0), compression=compression, **options
    )


def average_one_slope(compression, steps):
    """Each step's average of the same gradients."""
    job, model, optimizer = start(compression)
    averages = []
    for _ in range(steps):
        optimizer.zero_grad()
        model(slope_of(job.rank).to(job.device)).backward()
        averages.append(model.gradient())
    return torch.stack(averages)


def average_with_every_codec(prepare=None, steps=40):
    if prepare:
        prepare()
    return {name: average_one_slope(name, steps) for name in CODECS}


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def check_averages(results):
    exact = sum(map(slope_of, range(len(results)))) / len(results)
    for name, averages in results[0].items():
        assert all(torch.equal(other[name], averages) for other in results)
        assert 0 < distance(averages[0], exact) < ERRORS[name]
        if name in WITH_RESIDUALS:
            # What one step leaves out, later ones deliver. Without that, every step would make the same error.
            gain = 2 if name == "2bit" else 3  # That codec feeds its residual back slowly.
            assert distance(averages[20:].mean(0), exact) < distance(averages[0], exact) / gain


def pair_the_ranks_on_nccl():
    pair_the_ranks()
    start_collectives_as_on_nccl()


@pytest.mark.parametrize(
    ("world_size", "on_gloo", "on_nccl"),
    [(2, None, start_collectives_as_on_nccl), (5, pair_the_ranks, pair_the_ranks_on_nccl)],
)
@pytest.mark.slow
def test_errors_are_small_and_fed_back_and_the_same_on_either_transport(world_size, on_gloo, on_nccl):
    results = on_ranks(world_size, average_with_every_codec, on_gloo)
    check_averages(results)
    for other in on_ranks(world_size, average_with_every_codec, on_nccl, 3):
        torch.testing.assert_close(other, {name: steps[:3] for name, steps in results[0].items()}, rtol=0, atol=0)


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_over_gloo, marks=on_a_gpu)])
def test_codecs_on_a_gpu(prepare):
    check_averages(on_ranks(2, average_with_every_codec, prepare, gpu=True))


def test_exact_sums_within_hosts_first_are_ddps():
    check(train_plainly, world_size=5, prepare=pair_the_ranks)


def test_one_worker_compresses_nothing():
    assert torch.equal(on_ranks(1, average_one_slope, "2bit", 1)[0][0], slope_of(0))


def train_with_and_without_waiting(loop, args, options):
    with mock.patch.object(harness, "hold_slices_back", partial(harness.hold_slices_back, seconds=0)):
        prompt = train("paceline", loop, args, options)
    return train("ddp", loop, args, held=False), prompt, train("paceline", loop, args, options)


@pytest.mark.parametrize(
    ("loop", "options"),
    [
        ((train_plainly,), {}),
        ((train_plainly,), {"update_in_backward": True}),
        ((train_model, "mixed types"), {}),
        ((follow_route, "different on every rank", True), {}),
    ],
    ids=["plain", "in backward", "mixed types", "unused"],
)
def test_reads_wait_for_decoded_averages(loop, options):
    results = on_ranks(3, train_with_and_without_waiting, loop[0], loop[1:], options | {"compression": "int8"})
    for ddp, prompt, held in results:
        assert_same(held, prompt, rtol=0, atol=0)
        assert_same(held, ddp, rtol=0.05, atol=0.02)
        torch.testing.assert_close(held.weights, results[0][2].weights, rtol=0, atol=0)
        assert held.deferred_share > harness.MOST


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(300, 100), nn.Parameter(torch.randn(1, 40, 100))

    def forward(self, rows):
        return (self.tokens(rows) + self.positions[0, : len(rows)]).square().sum()


def find_rows_that_moved(compression, prepare):
    prepare()
    job, model = paceline.init(), Tables()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    with ExitStack() as patches:
        harness.hold_slices_back(patches, seconds=0)
        paceline.parallelize(model, optimizer, compression=compression)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    for step in range(4):
        optimizer.zero_grad()
        model(torch.tensor([7 * job.rank, 100 + 3 * step, 299])).backward()
        optimizer.step()
    return [
        (new != old).any(-1).flatten().nonzero().flatten().tolist()
        for new, old in zip(model.parameters(), before, strict=True)
    ]


@pytest.mark.parametrize(("compression", "prepare"), [("2bit", pair_the_ranks), ("int4", start_collectives_as_on_nccl)])
def test_rows_that_no_rank_used_stay_still(compression, prepare):
    moved = [[0, 1, 2], [0, 7, 14, 100, 103, 106, 109, 299]]
    assert on_ranks(3, find_rows_that_moved, compression, prepare) == [moved] * 3


def fail_a_scaled_backward():
    def fail(_):
        raise MemoryError

    start("int8")
    inputs = torch.ones(1, requires_grad=True)
    inputs.register_hook(fail)
    with pytest.raises(MemoryError):
        torch.amp.GradScaler("cpu").scale(inputs.sum()).backward()
    return patches.current_loss_scale()


def test_a_backward_that_fails_leaves_no_loss_scale_behind():
    assert on_ranks(2, fail_a_scaled_backward) == [None, None]


def clip_what_the_codec_gave():
    job, model, optimizer = start("2bit", max_grad_norm=1.0)
    lengths = []
    for step in range(STEPS):
        before = torch.cat(list(model.weights)).detach()
        optimizer.zero_grad()
        # Large errors from the first step are still being delivered when the gradients are tiny.
        model(slope_of(job.rank) * (1e-6 if step else 1)).backward()
        optimizer.step()
        lengths.append(float((torch.cat(list(model.weights)).detach() - before).norm()))
    return lengths


def test_clipping_covers_the_codecs_error():
    assert on_ranks(2, clip_what_the_codec_gave)[0][:3] == pytest.approx([1, 1, 1], rel=1e-4)


def train_scaled(compression, growth_interval, poison=None):
    job, model, optimizer = start(compression)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=growth_interval or 1, enabled=bool(growth_interval))
    weights, scales = [], []
    for step in range(STEPS):
        slope = slope_of(job.rank, step)
        if poison is not None and (step, job.rank) == (2, 1):
            slope[4000] = poison
        optimizer.zero_grad()
        scaler.scale(model(slope)).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(torch.cat(list(model.weights)).detach())
        scales.append(scaler.get_scale())
    return torch.stack(weights), scales, exchange_state(model)["replica0"].get("residuals", {"values": {}})["values"]


def train_scaled_every_way():
    poisoned = [train_scaled(name, 100, poison) for name in CODECS for poison in (float("inf"), float("nan"))]
    return poisoned, [(train_scaled(name, 0)[0], train_scaled(name, 1)[0]) for name in WITH_RESIDUALS]


def test_overflow_reaches_the_scaler_and_residuals_follow_its_scale():
    for poisoned, rescaled in on_ranks(3, train_scaled_every_way):
        for weights, scales, residuals in poisoned:
            assert scales == [4, 4, 2, 2, 2, 2]
            assert torch.equal(weights[2], weights[1]) and not torch.equal(weights[3], weights[2])
            assert weights.isfinite().all() and all(residual.isfinite().all() for residual in residuals.values())
        for unscaled, doubled_at_every_step in rescaled:
            assert torch.equal(doubled_at_every_step, unscaled)  # powers of two round alike


def resume_midway(compression, resumed_with, same_workers):
    def run(steps, name, saved=None):
        job, model, optimizer = start(name)
        dropped = None
        if saved:
            model.load_state_dict(saved[0])
            dropped = load_exchange_state(model, saved[1], same_workers=same_workers)
        for step in steps:
            optimizer.zero_grad()
            model(slope_of(job.rank, step)).backward()
            optimizer.step()
        return model.state_dict(), exchange_state(model), dropped

    unbroken, _, _ = run(range(6), compression)
    resumed, _, dropped = run(range(3, 6), resumed_with, run(range(3), compression))
    return all(map(torch.equal, unbroken.values(), resumed.values())), dropped


def resume_every_way():
    ways = [("2bit", "2bit", True), ("bf16", "bf16", True), ("2bit", "2bit", False), ("2bit", "int8", True)]
    return [resume_midway(*way) for way in ways]


def test_saved_residuals_resume_bit_for_bit_or_are_said_to_be_dropped():
    assert on_ranks(3, resume_every_way) == [[(True, False), (True, False), (False, True), (False, True)]] * 3


def resume_with_one_codec_for_all():
    def run(steps, saved):
        job, model, optimizer = start("2bit")
        dropped = load_exchange_state(model, saved, same_workers=True)
        for step in steps:
            optimizer.zero_grad()
            model(slope_of(job.rank, step)).backward()
        methods = [each.method for each in engine_of(model).settled_selector().context.compression.treatments]
        return model.gradient(), exchange_state(model), dropped, methods

    first_format = exchange_state(start("2bit")[1])
    del first_format["replica0"]["finer_vectors"], first_format["replica0"]["residuals"]["other_methods"]
    resumed, _, dropped, methods = run([2, 3], run([0, 1], first_format)[1])
    return torch.equal(run(range(4), first_format)[0], resumed), dropped, methods, run([0], {})[-1]


def test_residuals_of_the_first_format_keep_one_codec_for_all_tensors():
    assert on_ranks(2, resume_with_one_codec_for_all)[0] == (True, False, ["2bit"] * 3, ["2bit", "int8", "2bit"])


def freeze_for_a_while():
    job, model, optimizer = start("int8")
    total = 0
    for step in range(12):
        model.weights[1].requires_grad_(step % 3 != 1)
        optimizer.zero_grad()
        model(slope_of(job.rank)).backward()
        total += model.weights[0].grad
    return total / 12


def test_residuals_stay_with_their_parameters_when_the_layout_changes():
    exact = (slope_of(0) + slope_of(1))[:5000] / 2
    assert distance(on_ranks(2, freeze_for_a_while)[0], exact) < ERRORS["int8"] / 12


def freeze_while_the_scale_falls(scales):
    job, model, optimizer = start("2bit")
    for step, scale in enumerate(scales):
        model.weights[0].requires_grad_(step not in (1, 2))
        optimizer.zero_grad()
        torch.amp.GradScaler("cpu", scale).scale(model(slope_of(job.rank, step))).backward()
        load_exchange_state(model, exchange_state(model), same_workers=True)
    return model.gradient() / scale


def freeze_with_and_without_scales():
    return freeze_while_the_scale_falls([1024.0, 512.0, 8.0, 2.0]), freeze_while_the_scale_falls([1.0] * 4)


def test_a_frozen_parameters_residual_follows_the_loss_scale():
    assert torch.equal(*on_ranks(2, freeze_with_and_without_scales)[0])


def train_automatically(bytes_per_second, saved=None, steps=STEPS):
    def loop(run):
        model, optimizer, net = run.start(nn.Sequential(nn.Linear(12, 400), nn.Linear(400, 400)))
        if saved:
            load_exchange_state(model, saved, same_workers=False)
        for _ in range(steps):
            run.step(net, optimizer)
        run.see(engine_of(model).settled_selector().context.compression.name, exchange_state(model))

    with mock.patch.object(selector, "measure_link", return_value=bytes_per_second):
        result = train("paceline", loop, options={"compression": "auto"}, held=False)
    return *result.seen[steps : steps + 2], result.notes


def choose_every_way():
    on_one_host = train_automatically(1.0)
    give_each_rank_a_host()
    slow = train_automatically(1.0)
    undecided = [train_automatically(1.0, saved=run[1]) for run in (train_automatically(1.0, steps=0), on_one_host)]
    return on_one_host, slow, train_automatically(1e12), train_automatically(1e12, saved=slow[1]), *undecided


def test_auto_follows_the_link_says_so_and_keeps_a_resumed_choice():
    results = on_ranks(2, choose_every_way)
    for ways in results:
        assert [chosen for chosen, _, _ in ways] == ["none", "lowrank", "none", "lowrank", "lowrank", "lowrank"]
    said = [
        "one host",
        "lowrank, which is lossy (in our tests",
        "chose none",
        "keeps lowrank",
        *["chose lowrank"] * 2,
    ]
    for (_, _, notes), words in zip(results[0], said, strict=True):
        assert len(notes) == 1 and words in notes[0]


def disagree():
    start(["int8", "2bit"][paceline.init().rank])


def test_ranks_with_different_codecs_are_named():
    for failure in outcomes_on_ranks(2, disagree):
        assert (
            "rank 1" in failure.message and "disagree on compression" in failure.message and "'2bit'" in failure.message
        )


def choose_with_and_without_factors():
    def choose(factors):
        model = nn.Linear(2048, 2048, bias=False)
        paceline.parallelize(model, make_sgd(model), compression="auto", factors=factors)
        model(torch.ones(1, 2048)).sum().backward()
        return engine_of(model).settled_selector().context.compression.name

    give_each_rank_a_host()
    paceline.init()
    # In 2 ms this link carries the factors, but not the gradient in any form.
    with (
        mock.patch.object(selector, "measure_link", return_value=1e7),
        mock.patch.object(choice, "_HIDDEN_PER_BACKWARD", 0),
    ):
        return choose(False), choose(True)


def test_auto_counts_what_factors_save():
    assert on_ranks(2, choose_with_and_without_factors) == [("lowrank", "none")] * 2
