"""Ranks with disks of their own. `disks` names each rank's folder; ranks with the same letter share one."""

import itertools
import logging
import os
import random
import re
import resource
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline
from paceline.checkpoint.folder import CheckpointWriter
from tests.checkpoint.states import Box, assert_same
from tests.server.jobs import on_workers
from tests.support.ranks import on_ranks, outcomes_on_ranks


class RankBox(Box):
    def rank_state_dict(self):
        return dist.get_rank()

    def load_rank_state_dict(self, state, *, same_workers):
        self.own = state, same_workers


def join(root, disks):
    return paceline.Checkpoints(root / disks[paceline.init().rank])


def train(root, disks, last_step, options, device="cpu"):
    """Resume if possible, draw on all three generators, and save at every other step."""
    rank = paceline.init(device).rank
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(rank)
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 1)).to(device)
    model, optimizer = paceline.parallelize(model, torch.optim.Adam(model.parameters()), **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    stateful = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = join(root, disks)
    first_step = checkpoints.restore(**stateful) or 0
    for step in range(first_step + 1, last_step + 1):
        optimizer.zero_grad()
        inputs = torch.randn(8, 64, device=device) + np.random.normal()
        (model(inputs) - random.random()).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if step % 2 == 0:
            checkpoints.save(step, **stateful)
    checkpoints.wait()
    return first_step, {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def save(root, disks, steps):
    checkpoints = join(root, disks)
    with mock.patch.object(CheckpointWriter, "publish", autospec=True, side_effect=CheckpointWriter.publish) as publish:
        for step in steps:
            # Several of the chunks in which files are sent.
            box = RankBox(torch.arange(300_000) + step + dist.get_rank())
            checkpoints.save(step, score=-step, box=box)
        draw = random.random()
        checkpoints.wait()
    return publish.call_count, draw


def restore(root, disks):
    box = RankBox()
    random.seed(0)
    with mock.patch.object(logging.getLogger("paceline"), "handle") as logged:
        step = join(root, disks).restore(box=box)
    assert_same(box.value, torch.arange(300_000) + step)
    return step, box.own, random.random(), [call.args[0].getMessage() for call in logged.call_args_list]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}


@pytest.mark.parametrize(("compression", "servers"), [("none", 0), ("2bit", 1)])
@pytest.mark.slow
def test_a_run_resumed_from_one_surviving_disk_ends_with_the_bits_of_an_unbroken_one(tmp_path, compression, servers):
    options = {"compression": compression}
    unbroken = on_workers(2, servers, train, tmp_path, "uu", 9, options)
    on_workers(2, servers, train, tmp_path, "ab", 5, options)
    shutil.rmtree(tmp_path / "a")
    for rank, (first_step, weights) in enumerate(on_workers(2, servers, train, tmp_path, "ab", 9, options)):
        assert first_step == 4
        assert_same(weights, unbroken[rank][1])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_resumes_with_its_random_state(tmp_path):
    [(_, unbroken)] = on_ranks(1, train, tmp_path, "u", 9, {}, "cuda", gpu=True)
    on_ranks(1, train, tmp_path, "a", 5, {}, "cuda", gpu=True)
    [(first_step, weights)] = on_ranks(1, train, tmp_path, "a", 9, {}, "cuda", gpu=True)
    assert first_step == 4
    torch.testing.assert_close(weights, unbroken)


def test_each_distinct_folder_has_one_writer_and_a_whole_copy(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "A").symlink_to("a")
    writes = [count for count, _ in on_ranks(5, save, tmp_path, "abAbc", [1])]
    assert (writes[0], writes[2], writes[1] + writes[3], writes[4]) == (1, 0, 1, 1)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


def test_disks_that_are_new_behind_or_damaged_get_the_newest_and_the_best(tmp_path):
    draws = [draw for _, draw in on_ranks(4, save, tmp_path, "abcc", [1, 2, 3])]
    shutil.rmtree(tmp_path / "a/step-00000003-save-3")
    (tmp_path / "b/step-00000003-save-3/rank-0.safetensors").write_text("")
    outcomes = on_ranks(4, restore, tmp_path, "nabc")
    assert [outcome[:3] for outcome in outcomes] == [(3, (rank, True), draws[rank]) for rank in range(4)]
    ((line,), *silence) = (outcome[3] for outcome in outcomes)
    assert "b/step-00000003-save-3 is damaged (rank-0.safetensors" in line and "is replaced by the copy" in line
    assert not any(silence)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")
    assert contents(tmp_path / "n") == {p: data for p, data in contents(tmp_path / "c").items() if "-2/" not in str(p)}


@pytest.mark.parametrize("disks", ["b", "nbm"])
def test_another_number_of_workers_resumes_and_says_that_residuals_are_reset(tmp_path, disks):
    draws = [draw for _, draw in on_ranks(2, save, tmp_path, "ab", [1])] + [random.Random(0).random()]
    outcomes = on_ranks(len(disks), restore, tmp_path, disks)
    assert [outcome[:3] for outcome in outcomes] == [(1, (0, False), draws[rank]) for rank in range(len(disks))]
    (line,) = outcomes[0][3]
    assert f"workers has changed from 2 to {len(disks)}, so any compression residuals are reset" in line


def read_batches(root, count):
    """Resume if possible, read `count` batches of this rank's own shuffle, and save."""
    checkpoints = join(root, "ab")
    torch.manual_seed(dist.get_rank())
    loader = StatefulDataLoader(range(40), batch_size=2, shuffle=True)
    checkpoints.restore(loader=loader)
    batches = [batch.tolist() for batch in itertools.islice(loader, count)]
    checkpoints.save(1, loader=loader)
    with pytest.raises(paceline.errors.InputError, match="Use torchdata's StatefulDataLoader"):
        checkpoints.save(2, loader=DataLoader(range(40)))
    return batches


def test_each_ranks_loader_resumes_at_its_own_position(tmp_path):
    unbroken = on_ranks(2, read_batches, tmp_path / "unbroken", 7)
    before, after = (on_ranks(2, read_batches, tmp_path, count) for count in (3, 4))
    assert [before[rank] + after[rank] for rank in range(2)] == unbroken
    (failure,) = outcomes_on_ranks(1, read_batches, tmp_path, 1)
    assert "position of loader was saved by 2 workers" in failure.message


def test_folders_of_different_runs_are_not_mixed(tmp_path):
    on_ranks(1, save, tmp_path, "a", [1])
    on_ranks(1, save, tmp_path, "b", [8, 9])
    for failure in outcomes_on_ranks(2, restore, tmp_path, "ab"):
        assert failure.type == "InputError"
        assert "(step 1), and another on" in failure.message


def go_wrong_on_rank_1(root):
    checkpoints, faulty, messages = join(root, "abc"), dist.get_rank() == 1, []
    if faulty:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    unsavable = RankBox()
    unsavable.rank_state_dict = lambda: print if faulty else None
    for step, box in (1 + faulty, Box()), (3, unsavable), (4, Box(torch.zeros(100_000))):
        with pytest.raises(paceline.errors.PacelineError) as caught:
            checkpoints.save(step, box=box)
            checkpoints.wait()
        messages.append(str(caught.value))
    return messages


def test_one_ranks_error_is_raised_on_all(tmp_path):
    for other_step, unsavable, full_disk in on_ranks(3, go_wrong_on_rank_1, tmp_path):
        assert re.search(r"rank 0 .* has save\(step=1, box\), but rank 1 .* has save\(step=2, box\)", other_step)
        assert "cannot save rank-1['things']['box']" in unsavable
        assert f"cannot write {tmp_path}/b/step-00000004-save-1: File too large" in full_disk
    assert not list((tmp_path / "b").glob("*/"))
    assert contents(tmp_path / "a") == contents(tmp_path / "c") != {}


def save_on_request(folder):
    job, model = paceline.init(), torch.nn.Linear(1, 1)
    checkpoints = paceline.Checkpoints(folder)
    with pytest.raises(SystemExit) as ending:
        for step in range(1, 100):
            if (job.rank, step) == (1, 4):
                os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.save_if_stopped(step, model=model)
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM, "a fork has kept the handler"
    return ending.value.code, step, checkpoints.restore(model=model)


def test_sigterm_to_one_rank_makes_all_save_at_one_step_and_exit(tmp_path):
    assert on_ranks(3, save_on_request, tmp_path) == [(143, 5, 5)] * 3
