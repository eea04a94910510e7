"""Torch's own clipping and loss scaling give DDP's numbers, and wait for no gather."""

import math
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

import paceline
from paceline.codecs.codec import CODECS
from paceline.engine import registry
from paceline.exchange.all_reduce import ShareMessages
from tests.engine.harness import (
    STEPS,
    WIDTH,
    Run,
    check,
    give_each_rank_a_host,
    make_mlp,
    make_sgd,
    pair_the_ranks,
    train,
)
from tests.engine.test_gradients import train_plainly
from tests.engine.test_models import ROUTES, Routed
from tests.support.ranks import on_ranks


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


CLIPS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.05),
    "nothing to clip": lambda model: clip_grad_norm_(model.parameters(), math.inf, foreach=False),
    "maximum": lambda model: clip_grad_norm_(model.parameters(), 0.005, "inf", error_if_nonfinite=True),
    "one layer": lambda model: clip_grad_norm_(model[2].parameters(), 0.01),
    "one tensor": lambda model: clip_grad_norm_(model[2].weight, 0.01),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.003),
    "logged": lambda model: get_total_norm(gradients_of(model)),
    "twice": lambda model: (CLIPS["norm"](model), CLIPS["one layer"](model), CLIPS["logged"](model)),
    "norm, then value": lambda model: (CLIPS["norm"](model), CLIPS["value"](model)),
    "value, then norm": lambda model: (CLIPS["value"](model), CLIPS["norm"](model)),
    "sum of magnitudes": lambda model: clip_grad_norm_(model.parameters(), 0.05, 1),
    "zeroed": lambda model: (model[0].zero_grad(set_to_none=False), CLIPS["norm"](model)),
}


def clip(run, how, dtype=torch.float32):
    model, optimizer, net = run.start(make_mlp().to(dtype))
    for step in range(STEPS + 2):
        optimizer.zero_grad()
        run.backward(net, batch=run.batch().to(dtype))
        run.see(CLIPS[how](model))
        if step == 4:
            run.see(model[4].weight.grad)
        optimizer.step()
        if step == 5:
            run.see(model[2].weight.grad)


@pytest.mark.parametrize("how", list(CLIPS)[:-3])
def test_stock_clipping_keeps_the_overlap(how):
    check(clip, how, world_size=3)


@pytest.mark.parametrize("how", list(CLIPS)[-3:])
def test_a_norm_that_was_not_measured_waits(how):
    check(clip, how, overlaps="some" if how == "zeroed" else False, note="uses gradients")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_norm_has_the_gradients_type(dtype):
    check(clip, "norm", dtype)


def clip_with_layers_left_out(run, route):
    model, optimizer, net = run.start(Routed(), unused=True)
    for step in range(3 * STEPS):
        optimizer.zero_grad()
        run.backward(net, ROUTES[route](step, run.rank))
        run.see(clip_grad_norm_(model.parameters(), 0.001))
        optimizer.step()


@pytest.mark.parametrize("route", ["unused on one rank", "different on every rank"])
def test_a_gradient_that_only_other_ranks_computed_has_their_norm(route):
    check(clip_with_layers_left_out, route, world_size=3)


def clip_while_no_gather_can_run(options):
    """A gather that the norm waited for would never be let go."""
    give_each_rank_a_host()  # Their first three steps are trials, which send all gathers last whatever the timing.
    may_gather, gather = threading.Event(), ShareMessages.gather

    def gather_when_allowed(messages):
        assert may_gather.wait(20)
        gather(messages)

    run, scaler = Run("paceline", options), torch.amp.GradScaler("cpu")
    model, optimizer, net = run.start()
    with mock.patch.object(ShareMessages, "gather", gather_when_allowed):
        for step in range(3):
            optimizer.zero_grad()
            loss = net(run.batch()).square().mean()
            may_gather.clear() if step else may_gather.set()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = float(clip_grad_norm_(model.parameters(), math.inf))
            may_gather.set()
            expected = float(torch.cat([gradient.flatten() for gradient in gradients_of(model)]).norm())
            scaler.step(optimizer)
            scaler.update()
    return norm, expected


@pytest.mark.parametrize("compression", ["none", "bf16", "2bit"])
def test_the_norm_is_known_before_any_gather(compression):
    results = on_ranks(3, clip_while_no_gather_can_run, {"compression": compression})
    assert results == [results[0]] * 3
    assert results[0][0] == pytest.approx(results[0][1], rel=1e-6)


def measure_norms_with_every_codec():
    for compression in CODECS:
        run = Run("paceline", {"compression": compression})
        model = nn.Sequential(nn.Embedding(90, WIDTH), nn.Linear(WIDTH, 200)).bfloat16()
        model, optimizer, net = run.start(model)
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(net, batch=torch.tensor([run.rank, 70]))
            found = [get_total_norm(gradient) for gradient in gradients_of(model)]
            torch.testing.assert_close(found, [gradient.norm() for gradient in gradients_of(model)])
            optimizer.step()
        paceline.synchronize()
        torch.distributed.barrier()
    return True


def measure_norms_on_hosts_of_two():
    pair_the_ranks()
    return measure_norms_with_every_codec()


def test_the_norm_is_that_of_the_decoded_average_with_several_workers_a_host():
    assert all(on_ranks(4, measure_norms_on_hosts_of_two))


def look_on_one_rank(run, how):
    model, optimizer, net = run.start(nn.Sequential(nn.Linear(WIDTH, 3000), nn.Linear(3000, WIDTH)))
    for step in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        for limit in 0.3, 0.07:
            if run.rank == 1 and step % 2:
                if how == "gradients":
                    run.see(*gradients_of(model))
                elif how == "synchronize":
                    paceline.synchronize()
                else:
                    run.see(get_total_norm(gradients_of(model), math.inf))
            run.see(clip_grad_norm_(model.parameters(), limit))
        optimizer.step()


@pytest.mark.parametrize("how", ["gradients", "synchronize", "norm"])
def test_one_rank_that_looks_alone_neither_hangs_nor_parts_the_replicas(how):
    check(look_on_one_rank, how, world_size=3, held=False, overlaps=None, note=...)


def clip_by_maximum_after_scalings(run, dtype):
    model, optimizer, net = run.start(nn.Linear(WIDTH, WIDTH).to(dtype))
    for _ in range(30):
        optimizer.zero_grad()
        run.backward(net, batch=5 * run.batch().to(dtype))
        if run.rank == 1:
            model.weight.grad.norm()
        clip_grad_norm_(model.parameters(), 1.1)
        for limit in 0.13, 0.07:
            clip_grad_norm_(model.weight, limit, "inf")
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_maximum_has_the_same_bits_whether_or_not_the_gradient_was_read(dtype):
    first, second = on_ranks(2, train, "paceline", clip_by_maximum_after_scalings, (dtype,), None, False)
    assert all(map(torch.equal, first.weights, second.weights))


def list_what_torch_is_given(change):
    """A GPU sums a list and a vector in different orders, so all ranks must give torch the same form."""
    run, lists = Run("paceline", {}), []
    model, optimizer, net = run.start()
    for _ in range(3):
        optimizer.zero_grad()
        run.backward(net)
        if run.rank == 1:
            model[4].bias.grad.norm()
        if change == "zero":
            model[4].weight.grad.zero_()
        else:
            clip_grad_value_(model[4].weight, 100.0)
        given = registry.engine_of(model).step.norms.replace(gradients_of(model), 2.0)
        lists.append([tensor.tolist() for tensor in given])
        optimizer.step()
    return lists


@pytest.mark.parametrize("change", ["zero", "clamp"])
def test_all_ranks_give_torch_the_same_norms_after_a_change(change):
    first, second = on_ranks(2, list_what_torch_is_given, change)
    assert first == second


def edit_one_gradient(run, when):
    """The edit must reach the norm, and must leave that of the bucket's other gradients as all ranks know it."""
    model, optimizer, net = run.start()
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        run.backward(net)
        if run.rank == step - 3:
            run.see(model[4].bias.grad.norm())
        for point, part in enumerate([model[2], model, model[0], model]):
            if point == when and step in (3, 4, 5):
                model[2].bias.grad.data.mul_(50)
            run.see(clip_grad_norm_(part.parameters(), 0.2 / (1 + point)))
        optimizer.step()


@pytest.mark.parametrize("when", [0, 1, 2, 3])
@pytest.mark.parametrize("in_one_bucket", [False, True])
def test_a_gradient_that_is_edited_between_clippings(when, in_one_bucket):
    check(edit_one_gradient, when, world_size=3, held=not in_one_bucket, overlaps=None, note=...)


class OfTwoTypes(nn.Sequential):
    def forward(self, batch):
        return self[1](self[0](batch).double())


def log_and_clip_two_types(run):
    model, optimizer, net = run.start(OfTwoTypes(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).double()))
    for _ in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        if run.rank == 0:
            paceline.synchronize()
        run.see(*(gradient.norm().float() for gradient in gradients_of(model)))
        run.see(clip_grad_norm_(model.parameters(), 0.05).float())
        optimizer.step()


def test_gradients_of_two_types_that_are_logged_and_then_clipped():
    check(log_and_clip_two_types, held=False, overlaps=None, note=...)


def read_beside_an_early_update(run):
    """The optimizer leaves out the first layer, so the bucket's update does not guard that layer's gradients."""
    model, optimizer, net = run.start(make_optimizer=lambda model: make_sgd(model[1:]))
    for step in range(STEPS + 2):
        model.zero_grad()
        run.backward(net)
        run.see(get_total_norm(gradients_of(model)))
        if step >= STEPS:
            run.see(model[0].bias.grad)
        optimizer.step()


def test_reading_a_gradient_leaves_the_guards_of_early_updates_in_its_bucket():
    check(read_beside_an_early_update, held=False, overlaps=None, note=..., update_in_backward=True)


def spike_on_one_rank(run):
    model, optimizer, net = run.start(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)))
    for step in range(STEPS + 2):
        optimizer.zero_grad()
        run.backward(net, batch=run.batch() * (30 if (step, run.rank) == (3, 2) else 1))
        if step == 5:
            model[0].weight.grad.data.mul_(1000)
        expected = get_total_norm(gradients_of(model))
        optimizer.step()
        run.see(optimizer.grad_norm if run.engine == "paceline" else expected)


def test_max_grad_norm_catches_one_ranks_spike_and_an_edited_gradient_and_gives_the_norm():
    check(spike_on_one_rank, world_size=3, max_grad_norm=5.0)


@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_max_grad_norm_keeps_the_overlap(limit):
    check(train_plainly, max_grad_norm=limit)


def scale_the_loss(run, fused, unscale, clips=False):
    model, optimizer, net = run.start(make_optimizer=lambda model: make_sgd(model, fused=fused))
    scaler = torch.amp.GradScaler(run.device.type, init_scale=300.0, growth_interval=2)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(run.device.type, torch.float16):
            loss = net(run.batch()).float().square().mean()
        scaler.scale(loss * (1e30 if (step, run.rank) == (3, 1) else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        if clips:
            run.see(clip_grad_norm_(model.parameters(), 0.05).nan_to_num(0, 0, 0))
        scaler.step(optimizer)
        scaler.update()
        run.see(loss, scaler.get_scale())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(fused, clips):
    check(scale_the_loss, fused, clips, clips)


def scale_groups_of_a_partly_frozen_model(run, looks):
    model = make_mlp()
    model[2].weight.requires_grad_(False)
    groups = [{"params": [model[4].bias, model[2].bias, model[0].bias]}, {"params": [model[4].weight, model[0].weight]}]
    model, optimizer, net = run.start(model, lambda _: torch.optim.SGD(groups, lr=0.1, momentum=0.9))
    scaler = torch.amp.GradScaler(run.device.type, init_scale=300.0)
    for step in range(STEPS + 4):
        optimizer.zero_grad()
        scaler.scale(net(run.batch()).square().mean() * (1e38 if (step, run.rank) == (4, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        if looks and run.rank == step % 3:
            run.see(model[4].weight.grad.isfinite().all())
        run.see(clip_grad_norm_(model.parameters(), 0.05).nan_to_num(0, 0, 0))
        scaler.step(optimizer)
        scaler.update()
        run.see(scaler.get_scale())


@pytest.mark.parametrize("looks", [False, True])
def test_a_scaler_with_groups_and_a_frozen_weight(looks):
    check(scale_groups_of_a_partly_frozen_model, looks, overlaps="some", note=...)


def scale_and_clip(run):
    # The reference clips in a hook, where a fused optimizer's gradients would still be scaled.
    scale_the_loss(run, fused=True, unscale=run.engine != "paceline")


def test_max_grad_norm_applies_to_the_unscaled_gradient():
    check(scale_and_clip, max_grad_norm=0.1)


def compare_norms_of_a_large_gradient():
    run = Run("paceline", {})
    model, _, net = run.start(nn.Linear(2000, 4000, bias=False))
    net(run.batch(8, 2000)).square().mean().backward()
    found = get_total_norm(model.weight.grad)
    return float(found), float(model.weight.grad.norm()), float(model.weight.grad.double().norm())


def test_a_large_norm_is_rounded_as_torch_rounds_it_on_a_cpu():
    found, torchs, exact = on_ranks(2, compare_norms_of_a_large_gradient)[0]
    assert abs(found - torchs) < max(abs(exact - torchs) / 10, 1e-6 * exact)


def train_with_a_restart(restart_step):
    run = Run("paceline", {})
    model, optimizer, net = run.start(nn.Sequential(nn.Linear(WIDTH, 3000), nn.Linear(3000, WIDTH)))
    for step in range(STEPS):
        if step == restart_step:
            paceline.parallelize(model, optimizer)
        optimizer.zero_grad()
        run.backward(net)
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def test_a_run_that_starts_again_clips_by_the_same_bits():
    assert on_ranks(3, train_with_a_restart, 3) == on_ranks(3, train_with_a_restart, None)
