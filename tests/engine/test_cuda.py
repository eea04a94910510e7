"""The CUDA path on one card: two processes over Gloo, and NCCL with one. NCCL's call order is also run on CPUs."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn

import paceline
from paceline.comm import communicator, streams
from paceline.engine import guard, overlap
from tests.engine.harness import (
    STEPS,
    WIDTH,
    check,
    make_layers,
    make_mlp,
    make_sgd,
    plan_for_a_fast_link,
    plan_for_a_slow_link,
)
from tests.engine.test_averaging import keep_an_average
from tests.engine.test_clipping import clip, edit_one_gradient, scale_groups_of_a_partly_frozen_model, scale_the_loss
from tests.engine.test_equivalence import train_convolutions
from tests.engine.test_gradients import accumulate, train_plainly, use_autocast, zero_gradients
from tests.engine.test_models import Routed, follow_route, train_channels_last, train_checkpointed, train_model
from tests.engine.test_optimizers import use_stock_optimizer
from tests.support.fake_cuda import FakeCuda
from tests.support.ranks import on_ranks

on_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def train_for_long(run):
    """Most of its steps are not timed, and reuse the updates of the step before."""
    model, optimizer, net = run.start(nn.Sequential(*make_layers(6), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)))
    for step in range(28):
        optimizer.zero_grad()
        run.backward(net, batch=run.batch(16, WIDTH))
        if step > 18:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


LOOPS = {
    "many steps": ((train_for_long,), {}),
    "convolutions": ((train_convolutions,), {}),
    "in backward": ((train_convolutions,), {"update_in_backward": True}),
    "fused adam": ((use_stock_optimizer, "AdamW", {"fused": True}), {}),
    "tensor rate": ((use_stock_optimizer, "AdamW", {"fused": True, "lr": torch.tensor(0.01)}), {}),
    "default adam": ((use_stock_optimizer, "Adam", {}), {}),
    "no clipping": ((train_plainly,), {"max_grad_norm": 100.0}),
    "clipping": ((train_plainly,), {"max_grad_norm": 0.01}),
    "stock clipping": ((clip, "twice"), {}),
    "edited between clippings": ((edit_one_gradient, 1), {}),
    "accumulation": ((accumulate, True), {}),
    "lasting gradients": ((zero_gradients, "optimizer", False, True), {}),
    "autocast": ((use_autocast,), {}),
    "scaler": ((scale_the_loss, True, False), {}),
    "scaler with groups": ((scale_groups_of_a_partly_frozen_model, False), {}),
    "unused": ((follow_route, "different on every rank", True), {}),
    "lstm": ((train_model, "lstm"), {}),
    "channels last": ((train_channels_last,), {}),
    "checkpointing": ((train_checkpointed, False), {}),
    "ema": ((keep_an_average, "ema"), {}),
}


def share_the_card_over_gloo():
    dist.init_process_group("gloo")
    use_the_card()


def share_the_card_over_nccl():
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    use_the_card()


def use_the_card():
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    assert paceline.init("cuda:0").device.type == "cuda"


def start_collectives_as_on_nccl():
    """With stand-ins for CUDA's streams, and Gloo's groups for NCCL's."""
    new_group = dist.new_group
    FakeCuda().install()
    mock.patch.object(communicator, "has_nccl", lambda *_: True).start()
    mock.patch.object(dist, "new_group", lambda ranks, backend, timeout: new_group(ranks, backend="gloo")).start()


TRANSPORTS = [
    pytest.param(share_the_card_over_gloo, 2, id="gloo", marks=on_a_gpu),
    pytest.param(use_the_card, 1, id="nccl", marks=on_a_gpu),
    pytest.param(start_collectives_as_on_nccl, 2, id="emulated"),
]


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(("prepare", "world_size"), TRANSPORTS)
def test_ddps_numbers(prepare, world_size, name):
    loop, options = LOOPS[name]
    job = {"gpu": prepare is not start_collectives_as_on_nccl}
    held = prepare is share_the_card_over_gloo
    check(*loop, world_size=world_size, prepare=prepare, job=job, held=held, overlaps=None, note=..., **options)


def test_nccls_equal_shares_leave_out_no_value():
    check(clip, "twice", world_size=3, prepare=start_collectives_as_on_nccl, held=False, overlaps=None, note=...)


def see_which_gradients_are_guarded(memory_bytes, plan):
    """For each step: whether any is, the first layer's, and the last layer's. From the fourth on, the loop clips."""
    start_collectives_as_on_nccl()
    FakeCuda.total_memory = memory_bytes
    plan()
    model = nn.Sequential(*make_layers(4))
    weights = model[0].weight, model[-1].weight
    model, optimizer = paceline.parallelize(model, make_sgd(model))
    guarded = []
    for step in range(6):
        optimizer.zero_grad()
        model(torch.ones_like(model[0].weight)).sum().backward()
        any_is = any(guard.is_guarded(parameter.grad) for parameter in model.parameters())
        guarded.append((any_is, *(guard.is_guarded(weight.grad) for weight in weights)))
        if step >= 3:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return guarded


ALL = (True, True, True)


@pytest.mark.parametrize(("plan", "late"), [(plan_for_a_fast_link, False), (plan_for_a_slow_link, True)])
def test_on_nccl_a_gradient_is_guarded_only_if_it_is_late_or_its_norm_is_measured(plan, late):
    expected = [ALL, *[(late, late, False)] * 3, ALL, ALL]
    assert on_ranks(2, see_which_gradients_are_guarded, 2**30, plan) == [expected] * 2


@pytest.mark.parametrize("plan", [plan_for_a_fast_link, plan_for_a_slow_link])
def test_a_model_that_takes_much_of_its_gpu_never_has_its_gradients_twice(plan):
    assert on_ranks(2, see_which_gradients_are_guarded, 4 * WIDTH * WIDTH * 20, plan) == [[ALL] * 6] * 2


def share_the_card_on_a_fast_link():
    share_the_card_over_nccl()
    plan_for_a_fast_link()


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_on_a_fast_link, marks=on_a_gpu)])
def test_a_backward_that_waits_for_its_averages(prepare):
    check(train_convolutions, prepare=prepare, job={"gpu": True}, held=False, overlaps=False, note=...)


def train_with_sync_batch_norm(run):
    first, second, _ = make_layers()
    _, optimizer, net = run.start(nn.Sequential(first, nn.SyncBatchNorm(WIDTH), nn.Tanh(), second))
    for _ in range(STEPS):
        run.step(net, optimizer)


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_over_gloo, marks=on_a_gpu)])
def test_sync_batch_norm(prepare):
    check(train_with_sync_batch_norm, prepare=prepare, job={"gpu": True})


def run_different_layers_beside_sync_batch_norm(run):
    model = Routed()
    model.norm = nn.SyncBatchNorm(WIDTH, affine=False)
    _, optimizer, net = run.start(model, unused=True)
    for _ in range(STEPS):
        run.step(net, optimizer, [0, 1 + run.rank, 3])


def test_uneven_graphs_beside_sync_batch_norm_are_sent_after_backward_on_nccl():
    loop = run_different_layers_beside_sync_batch_norm
    check(loop, prepare=start_collectives_as_on_nccl, reference="oracle", held=False, overlaps=None, note="SyncBatch")


def read_on_a_second_stream(run):
    model, optimizer, net = run.start()
    cuda = streams.cuda_for(run.device) or FakeCuda()
    side = cuda.Stream()
    for step in range(STEPS):
        run.step(net, optimizer)
        if step < 2:
            continue  # A weight that is read after every step is never deferred.
        side.wait_stream(cuda.current_stream())
        first_touch = model[2].weight.sum()
        with cuda.stream(side):
            run.see(model[2].weight)
        cuda.current_stream().wait_stream(side)
        run.see(first_touch)


def read_gradients_on_two_streams(run, how):
    """Paceline scales, zeroes and measures gradients later than the loop expects, on whichever stream comes first."""
    model, optimizer, net = run.start()
    cuda = streams.cuda_for(run.device) or FakeCuda()
    side = cuda.Stream()

    def read_on_the_side():
        with cuda.stream(side):
            run.see(model[0].weight.grad)

    for step in range(STEPS + 2):
        optimizer.zero_grad()
        run.backward(net)
        if how == "logged" and step == 4:
            side.wait_stream(cuda.current_stream())
            read_on_the_side()
            for parameter in model.parameters():
                if parameter is not model[0].weight:
                    parameter.grad.mul_(0.5)
            cuda.current_stream().wait_stream(side)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        side.wait_stream(cuda.current_stream())
        if how == "clipped" and step == 4:
            read_on_the_side()
        optimizer.step()
        if how == "stepped" and step == 4:
            with cuda.stream(side):
                run.see(*(parameter.grad for parameter in model.parameters()))
        if how == "zeroed" and step == 4:
            optimizer.zero_grad(set_to_none=False)
            side.wait_stream(cuda.current_stream())
            read_on_the_side()
            run.see(model[0].weight.grad)
        cuda.current_stream().wait_stream(side)


def read_first_on_a_second_stream(run, what):
    """The first use of a buffer takes in rank 0's values, and that of a weight may copy it for a check in step()."""
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), make_mlp())
    model.register_buffer("constant", torch.ones(3))
    model, optimizer, net = run.start(model)
    cuda = streams.cuda_for(run.device) or FakeCuda()
    side = cuda.Stream()
    for step in range(STEPS + 2):
        optimizer.zero_grad()
        run.backward(net)
        if step == STEPS:
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                (model.constant if what == "buffer" else model[1][4].weight).sum()
        optimizer.step()
        if step == STEPS:
            model[0].running_mean.sum()
            cuda.current_stream().wait_stream(side)


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_over_gloo, marks=on_a_gpu)])
def test_a_second_stream_reads_updated_weights(prepare):
    check(read_on_a_second_stream, prepare=prepare, job={"gpu": True}, overlaps=None, note=...)


def host_waits_in_each_step(options):
    use_the_card()
    overlap._DEFERRAL_SECONDS["cuda"] = 0
    model = torchvision.models.resnet18().cuda()
    model, optimizer = paceline.parallelize(model, make_sgd(model, lr=1e-3), **options)
    images = torch.randn(8, 3, 64, 64, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    waits = []
    for _ in range(10):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
        waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
    return waits[2:]


@pytest.mark.parametrize(
    "options",
    [pytest.param(options, marks=on_a_gpu) for options in [{}, {"update_in_backward": True}, {"max_grad_norm": 0.01}]],
)
def test_the_host_never_waits_for_the_card(options):
    assert on_ranks(1, host_waits_in_each_step, options, gpu=True) == [[0] * 8]
