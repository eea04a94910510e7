"""Runs that are killed or told to stop, on hosts with private disks, end as if nothing had happened."""

import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from paceline import Checkpoints
from paceline.checkpoint import stopping
from paceline.comm import communicator
from paceline.data import RecordFile
from paceline.data.recordio import write_records
from paceline.exchange import selector
from paceline.recipes.classify.task import Classification
from tests.recipes.runs import metrics, on_hosts, paceline, succeeded, weights

DATA = "train classify --data-train ../train.rec --data-val ../val.rec --data-nthreads 0 --num-epochs 2"
# BatchNorm, dropout, a Linear layer that travels as factors, random crops and a rate that changes at every step.
# An epoch has 4 steps.
RICH = (
    f"{DATA} --network mobilenet_v3_small --image-shape 3,32,32 --random-resized-crop 1 --global-batch-size 7 "
    "--lr 0.01 --lr-step-epochs cosine --disp-batches 3 --checkpoint-steps 5"
)
TINY = f"{DATA} --network resnet8 --image-shape 3,8,8"


def signalling(number, step):
    return lambda done: done == step and os.kill(os.getpid(), number)


def behind_links_of(rank, bytes_per_second):
    """What --compression auto takes the network to be."""
    communicator.identify_host = lambda: str(rank)
    selector.measure_link = lambda *_: bytes_per_second


def resumed_on_faster_links(rank, command):
    behind_links_of(rank, 1e12)
    return paceline(command)


def unbroken_then_killed(rank, command):
    behind_links_of(rank, 1.0)
    succeeded(paceline(f"{command} --out unbroken"))

    def kill_once_saved(step):
        if step == 8:
            Path("arrived").touch()  # Or the other rank could learn of this one's death, and end by itself.
            for pattern in "?/run/checkpoints/step-00000005-*", "?/arrived":
                while len(list(Path("..").glob(pattern))) < 2:
                    time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    paceline(command, at_step=kill_once_saved)


def timeless(out):
    lines = metrics(out, "train") + metrics(out, "validation")
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def assert_same_run(out, unbroken):
    assert Path(out, "model.safetensors").read_bytes() == Path(unbroken, "model.safetensors").read_bytes()
    assert timeless(out) == [pytest.approx(line) for line in timeless(unbroken)]


@pytest.mark.parametrize(
    "flags",
    ["", "--compression int4 --optimizer adam", "--compression auto", "--update-on-kvstore --gc-type 2bit"],
)
@pytest.mark.slow
def test_a_killed_job_that_lost_its_first_host_ends_bit_for_bit_like_an_unbroken_one(folder, flags):
    assert on_hosts("ab", unbroken_then_killed, f"{RICH} {flags}") == [-signal.SIGKILL] * 2
    output = succeeded(*on_hosts("cb", resumed_on_faster_links, f"{RICH} {flags}", env={"PACELINE_RESTART": "1"}))
    assert "Resuming from the checkpoint of step 5" in output
    assert ("keeps lowrank" in output) == ("auto" in flags)
    assert_same_run("c/run", "a/unbroken")


def terminated_twice(rank, command):
    endings = [paceline(f"{command} --out unbroken")]
    # Ranks learn of a signal one step later. The second comes during the first validation.
    endings.append(paceline(command, at_step=signalling(signal.SIGTERM, 2) if rank == 1 else None))
    endings.append(paceline(f"{command} --resume", at_step=signalling(signal.SIGTERM, 4) if rank == 0 else None))
    return [*endings, paceline(f"{command} --resume"), paceline(f"{command} --resume")]


def test_sigterm_to_any_one_rank_makes_all_save_at_one_step(folder):
    for endings in on_hosts("ab", terminated_twice, f"{TINY} --batch-size 4 --random-mirror 1"):
        assert [ending.status for ending in endings] == [0, 143, 143, 0, 0], endings
        assert "stopped by SIGTERM after step 3. A checkpoint is saved" in endings[1].output
        assert "stopped by SIGTERM after step 4" in endings[2].output
    assert_same_run("a/run", "a/unbroken")


def terminated_again_while_exiting(rank, command):
    ending = paceline(command, at_step=signalling(signal.SIGTERM, 2))
    os.kill(os.getpid(), signal.SIGTERM)
    return ending


def test_a_second_sigterm_does_not_kill_a_worker_that_has_saved(folder):
    (ending,) = on_hosts("a", terminated_again_while_exiting, f"{TINY} --batch-size 4")
    assert ending != -signal.SIGTERM
    assert "A checkpoint is saved" in ending.output


def noting_saves(rank, command):
    """Rank 0's clock leaps a quarter of an hour after step 5, and rank 1's after every step."""
    steps, save, clock = [], Checkpoints.save, SimpleNamespace(monotonic=lambda: 0)
    Checkpoints.save = lambda self, step, **things: (steps.append(step), save(self, step, **things))
    stopping.time = clock

    def tell_time(step):
        clock.monotonic = lambda: 15 * 60 * (step if rank else step >= 5)

    return paceline(command, at_step=tell_time), steps


@pytest.mark.parametrize("flags", ["", "--kv-store dist_async"])
def test_all_ranks_save_at_one_step_once_the_last_checkpoint_is_15_minutes_old(folder, flags):
    command = f"{TINY} --num-epochs 1 --batch-size 1 {flags}"
    endings, (steps, other_steps) = zip(*on_hosts("ab", noting_saves, command), strict=True)
    succeeded(*endings)
    assert steps == other_steps
    if flags:  # Asynchronous ranks go on to the step that the furthest has reached, which may be the last.
        assert 5 <= steps[0] <= steps[-1] == 13 and len(steps) <= 2
    else:
        assert steps == [6, 13]


def noting_images(rank, command, stop_step):
    seen, loss = [], Classification.loss

    def noting_loss(task, batch):
        seen.extend(image.numpy().tobytes() for image in batch[0])
        return loss(task, batch)

    Classification.loss = noting_loss
    return paceline(command, at_step=signalling(signal.SIGTERM, stop_step)), seen


@pytest.mark.parametrize("flags", ["--compression int8", "--update-on-kvstore", "--kv-store dist_async"])
@pytest.mark.slow
def test_another_number_of_workers_keeps_the_global_batch_and_visits_each_example_once(folder, flags):
    command = f"{TINY} --data-train ../24.rec --num-epochs 1 --batch-size 2 --disp-batches 1 --resume {flags}"
    write_records(folder / "24.rec", RecordFile("train.rec")[:24])
    before = on_hosts("abc", noting_images, f"{command} --checkpoint-steps 3", 1)
    after = on_hosts("cb", noting_images, f"{command} --micro-batch-size 3", None)

    assert [ending.status for ending, _ in before] == [143] * 3
    assert "The global batch stays 6, as it was with 3 workers" in succeeded(*(ending for ending, _ in after))
    seen = [image for _, images in before + after for image in images]
    assert len(seen) == len(set(seen)) == 24
    assert [line["step"] for line in metrics("c/run", "train")] == [1, 2, 3, 4]


def test_a_restart_before_the_first_checkpoint_keeps_the_global_batch(classify, monkeypatch):
    monkeypatch.setenv("PACELINE_RESTART", "1")
    monkeypatch.setenv("PACELINE_FIRST_WORLD_SIZE", "3")
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"event": "train", "step": 1}\n')
    assert "= 12 global" in succeeded(classify("--batch-size 4"))
    assert [line["step"] for line in metrics("run", "train")] == [3]


@pytest.mark.parametrize("path", ["", "--update-on-kvstore"])
def test_a_finished_run_can_be_lengthened_and_obeys_its_new_flags(classify, path):
    succeeded(classify(f"{path} --batch-size 13 --num-epochs 2 --out unbroken"), classify(f"{path} --batch-size 13"))
    assert "--num-epochs has changed from 1 to 2" in succeeded(
        classify(f"{path} --batch-size 13 --num-epochs 2 --resume")
    )
    assert_same_run("run", "unbroken")
    succeeded(classify(f"{path} --batch-size 13 --num-epochs 3 --resume --lr 1e-30 --mom 0"))
    assert torch.equal(weights("run")["0.weight"], weights("unbroken")["0.weight"])


def test_a_used_folder_is_left_alone_unless_the_same_run_is_resumed(classify, folder):
    succeeded(classify("--num-epochs 2"))
    files = {path: path.read_bytes() for path in folder.glob("run/**/*.*") if path.is_file()}
    for flags, complaint in {
        "": "already holds a run. Pass --resume",
        "--resume --network resnet14": "has network resnet8, but this command has resnet14",
        "--resume --data-train val.rec": "has --data-train 26 pictures",
        "--resume --seed 1": "has --seed 0",
        "--resume --update-on-kvstore": "has --update-on-kvstore False",
        "--resume --batch-size 8": "Resume with --global-batch-size 32",
        "--resume --num-epochs 1": "already past --num-epochs 1",
    }.items():
        status, output = classify(f"--num-epochs 2 {flags}")
        assert (status, complaint in output) == (2, True), output
    assert {path: path.read_bytes() for path in files} == files
    shutil.rmtree("run/checkpoints")
    assert "holds a finished run, but no checkpoint" in classify("--resume").output
