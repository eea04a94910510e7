"""`parallelize` in a job that has servers."""

import os
import signal

import pytest
import torch

import paceline
from paceline.codecs.codec import CODECS
from paceline.engine import exchange_state
from tests.engine.harness import assert_same, train
from tests.engine.test_clipping import clip, measure_norms_with_every_codec
from tests.engine.test_compression import (
    average_with_every_codec,
    check_averages,
    pair_the_ranks,
    resume_midway,
    slope_of,
    start,
    train_scaled,
)
from tests.engine.test_gradients import train_plainly
from tests.engine.test_models import train_model
from tests.server.jobs import on_workers, running, server_pids

pytestmark = pytest.mark.slow


def train_exactly_and_with_codecs(prepare):
    if prepare:
        prepare()
    # Only between two ranks is a sum in bfloat16 the same in any order.
    loops = [(train_plainly, ()), (clip, ("twice",))] + [(train_model, ("mixed types",))] * (
        paceline.init().world_size == 2
    )
    exact = [(train("ddp", *loop, held=False), train("paceline", *loop)) for loop in loops]
    measure_norms_with_every_codec()
    return exact, average_with_every_codec()


@pytest.mark.parametrize(("workers", "servers", "prepare"), [(2, 3, None), (3, 1, None), (4, 1, pair_the_ranks)])
def test_ddps_numbers_and_every_codec(workers, servers, prepare):
    results = on_workers(workers, servers, train_exactly_and_with_codecs, prepare)
    for exact, _ in results:
        for (expected, found), (_, first) in zip(exact, results[0][0], strict=True):
            assert_same(found, expected)
            torch.testing.assert_close(found.weights, first.weights, rtol=0, atol=0)
    check_averages([averages for _, averages in results])


def count_the_servers_residuals(frozen_by_step):
    job, model, optimizer = start("2bit")
    for frozen in frozen_by_step:
        for index, weight in enumerate(model.weights):
            weight.requires_grad_(index != frozen)
        optimizer.zero_grad()
        model(slope_of(job.rank)).backward()
    return [sum(map(len, kept.values())) for kept in exchange_state(model)["replica0"]["servers"].values()]


def scale_and_resume():
    assert count_the_servers_residuals([0, 1, 2, None]) == count_the_servers_residuals([None])
    overflows = [train_scaled(name, 100, float("inf"))[:2] for name in CODECS]
    rescaled = torch.equal(train_scaled("2bit", 0)[0], train_scaled("2bit", 1)[0])
    return overflows, rescaled, resume_midway("2bit", "2bit", True)


def test_the_servers_residuals_follow_the_loss_scale_and_are_saved():
    for overflows, rescaled, resumed in on_workers(3, 2, scale_and_resume):
        assert all(weights.isfinite().all() and scales == [4, 4, 2, 2, 2, 2] for weights, scales in overflows)
        assert rescaled and resumed == (True, False)


def lose_a_server_in_step_three():
    job, model, optimizer = start("none")
    for step in range(6):
        if (step, job.rank) == (3, 0):
            os.kill(server_pids()[1], signal.SIGKILL)
        optimizer.zero_grad()
        model(slope_of(job.rank)).backward()
        optimizer.step()


def test_a_dead_server_is_an_error_that_names_it():
    with running(2, 2, lose_a_server_in_step_three, seconds=60) as job:
        messages = [job.outcome(rank).message for rank in range(2)]
    assert all("lost its connection to the job" in message for message in messages)
    assert any("server 1" in message for message in messages)
