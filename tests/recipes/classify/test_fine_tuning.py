"""A run that starts from trained weights on a small data set has defaults of its own, and keeps them."""

import re
from pathlib import Path

import pytest
import torch

from paceline.recipes.classify import ClassifyOptions
from paceline.recipes.classify.network import thumbnail_resnet
from paceline.recipes.classify.task import fine_tuning_defaults, is_fine_tuning
from paceline.recipes.trainer.progress import Progress
from tests.recipes.conftest import TINY
from tests.recipes.runs import each, metrics, on_hosts, succeeded, weights

TUNED = {
    "optimizer": "adam",
    "lr": 3e-4,
    "head_lr_mult": 33,
    "lr_step_epochs": "cosine",
    "warmup_epochs": 1,
    "batch_size": 16,
    "freeze_bn": True,
}
UNTUNED = dict.fromkeys(TUNED) | {"optimizer": "nag", "lr_step_epochs": "30,60,80"}


@pytest.fixture
def first(folder):
    torch.manual_seed(0)
    torch.save(tensors := thumbnail_resnet(8, num_classes=4).state_dict(), "first.pth")
    return tensors


def settled(weight_size=0.24, num_images=500, **flags):
    options, model = ClassifyOptions(data_train=Path("train"), pretrained=True, **flags), torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, weight_size)
    options = options.with_defaults(fine_tuning_defaults(options, model, num_images))
    return {name: getattr(options, name) for name in TUNED}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, TUNED),
        ({"optimizer": "adam"}, TUNED),
        ({"optimizer": "adam", "lr": 1e-3}, TUNED | {"lr": 1e-3, "head_lr_mult": 10}),
        ({"num_epochs": 5}, TUNED | {"warmup_epochs": 0.5}),
        ({"freeze_bn": False, "warmup_epochs": 0}, TUNED | {"freeze_bn": False, "warmup_epochs": 0}),
        ({"batch_size": 4, "head_lr_mult": 1}, TUNED | {"batch_size": 4, "head_lr_mult": 1}),
        ({"lr_step_epochs": ""}, TUNED | {"lr_step_epochs": ""}),
        ({"lr_factor": 0.5}, TUNED | {"lr_step_epochs": "30,60,80"}),
        ({"global_batch_size": 64}, TUNED | {"batch_size": None}),
        ({"gpus": (0, 1, 2)}, TUNED | {"batch_size": None}),
        ({"lr": 0.01}, UNTUNED | {"lr": 0.01}),
        ({"optimizer": "nag"}, UNTUNED),
        ({"optimizer": "sgd", "freeze_bn": True}, UNTUNED | {"optimizer": "sgd", "freeze_bn": True}),
    ],
)
def test_given_flags_win(flags, expected):
    assert settled(**flags) == expected


def test_the_rate_follows_the_size_of_the_weights_and_of_the_data_within_bounds():
    assert [settled(size)["lr"] for size in (0, 0.024, 0.24, 100)] == [1e-6, 3e-5, 3e-4, 1e-3]
    assert [settled(num_images=count)["lr"] for count in (50, 500, 5000)] == [3e-6, 3e-4, 3e-4]


def test_only_small_data_and_trained_weights_are_fine_tuned():
    starts = [{"pretrained": True}, {"weights": Path("first.pth")}, {}]
    options = [ClassifyOptions(data_train=Path("train"), **start) for start in starts]
    assert [is_fine_tuning(one, 10_000) for one in options] == [True, True, False]
    assert not is_fine_tuning(options[0], 10_001)


@pytest.mark.parametrize("path", ["", "--update-on-kvstore"])
def test_the_head_learns_faster_and_the_statistics_stay(classify, first, path):
    flags = f"--weights first.pth --batch-size 26 --optimizer adam --lr 1e-4 --lr-step-epochs= {path}"
    assert "--head-lr-mult 100" in succeeded(classify(flags))
    moved = {name: (tensor - first[name]).abs().max().item() for name, tensor in weights("run").items()}
    # Adam's first step is as long as its rate.
    assert (moved["0.weight"], moved["8.weight"]) == pytest.approx((1e-4, 1e-2), rel=0.01)
    assert not any(distance for name, distance in moved.items() if "running" in name)


def test_the_printed_flags_repeat_the_run(classify, first, monkeypatch):
    flags = re.search(r"Fine-tuning with (.*)", succeeded(classify("--weights first.pth --num-epochs 2")))[1]
    monkeypatch.setattr("paceline.recipes.classify.task.is_fine_tuning", lambda *_: False)
    succeeded(classify(f"--weights first.pth --num-epochs 2 --out again {flags}"))
    torch.testing.assert_close(weights("again"), weights("run"), rtol=0, atol=0)


def test_two_workers_share_the_defaults_and_resume_with_them_without_the_first_weights(first):
    Path("a").mkdir()
    Path("first.pth").rename("a/first.pth")
    command = f"train classify {TINY} --data-train ../train.rec --data-val ../val.rec --weights first.pth"
    command += " --lr-step-epochs 1 --warmup-epochs 0 --num-epochs 2"
    commands = [f"{command} --out unbroken", f"{command} --num-epochs 1", f"{command} --resume --weights gone.pth"]
    rank_zero, rank_one = on_hosts("ab", each, *commands)
    assert "16 per worker x 2" in succeeded(*rank_zero, *rank_one)
    torch.testing.assert_close(weights("a/run"), weights("a/unbroken"), rtol=0, atol=0)


def test_a_run_saved_without_defaults_goes_on_with_sgd(classify, first, monkeypatch):
    succeeded(classify("--weights first.pth --num-epochs 2 --optimizer nag --out unbroken"))
    with monkeypatch.context() as release:
        state_dict = Progress.state_dict
        release.setattr(
            Progress, "state_dict", lambda run: {k: v for k, v in state_dict(run).items() if k != "defaults"}
        )
        succeeded(classify("--weights first.pth --optimizer nag"))
    assert "Fine-tuning" not in succeeded(classify("--weights first.pth --num-epochs 2 --resume"))
    assert [line["lr"] for line in metrics("run", "train")] == [0.0125, 0.0125]
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
