"""On NCCL, `compression="lowrank"` replays CUDA graphs. They must do just what its kernels do one by one."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import paceline
from paceline.codecs import codec
from paceline.comm import streams
from paceline.exchange import lowrank
from tests.engine.test_cuda import on_a_gpu, share_the_card_over_nccl, start_collectives_as_on_nccl
from tests.engine.test_lowrank import resume, slopes_of, start, weights_of
from tests.support.ranks import on_ranks

STEPS = 10


def train(dtype=torch.float32, *, scales=False, keeps_gradients=False):
    """The weights after each step, the gradients that the loop has kept, and the next random number."""
    torch.manual_seed(0)
    job, model, optimizer = start(dtype)
    scaler, seen = torch.amp.GradScaler(job.device.type, 4.0, growth_interval=2, enabled=scales), []
    for step in range(STEPS):
        slopes = [slope.to(job.device) * torch.rand((), device=job.device) for slope in slopes_of(job.rank, step)]
        if scales and (step, job.rank) == (5, 1):
            slopes[0][7, 7] = math.inf
        optimizer.zero_grad()
        scaler.scale(model(slopes)).backward()
        if keeps_gradients:  # Their bucket then moves to new memory.
            seen.append(model.weights[0].grad)
        scaler.step(optimizer)
        scaler.update()
        seen += weights_of(model)
    return [tensor.cpu() for tensor in (*seen, torch.rand(1, device=job.device))]


def train_every_way():
    return [train(), train(torch.bfloat16), train(scales=True), train(keeps_gradients=True)]


def train_with_and_without_graphs(prepare, has_triton):
    prepare()
    graph = streams.cuda_for(paceline.init().device).CUDAGraph
    with nullcontext() if has_triton else mock.patch.object(codec, "for_cuda", lambda kind, _: codec.Reference(kind)):
        with mock.patch.object(lowrank._CapturedSteps, "capture"):
            expected = train_every_way()
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replays:
            return expected, train_every_way(), replays.call_count


@pytest.mark.parametrize(
    ("prepare", "has_triton"),
    [
        pytest.param(share_the_card_over_nccl, True, marks=on_a_gpu),
        pytest.param(share_the_card_over_nccl, False, marks=on_a_gpu),
        (start_collectives_as_on_nccl, False),
    ],
)
def test_graphs_give_the_same_bits(prepare, has_triton):
    results = on_ranks(2, train_with_and_without_graphs, prepare, has_triton, gpu=prepare is share_the_card_over_nccl)
    for expected, found, replays in results:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.testing.assert_close(found, results[0][1], rtol=0, atol=0)
        assert replays >= len(found) * (STEPS - 1)


def resume_on_nccl(folder, frozen_steps):
    share_the_card_over_nccl()
    return resume(folder, frozen_steps)


@pytest.mark.parametrize("frozen_steps", [pytest.param((3, 4, 5), marks=on_a_gpu)])
def test_a_resume_repeats_bit_for_bit(tmp_path, frozen_steps):
    for unbroken, resumed, _ in on_ranks(3, resume_on_nccl, tmp_path, frozen_steps, gpu=True):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
