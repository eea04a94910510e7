"""`paceline train classify` on several workers."""

import copy
import re
import time
from io import BytesIO
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision.transforms import functional

from paceline.data import RecordFile
from paceline.data.loading import TrainingOrder
from paceline.data.recordio import write_records
from paceline.recipes.classify.network import thumbnail_resnet
from paceline.recipes.classify.task import Classification
from paceline.recipes.trainer import devices
from paceline.recipes.trainer.weights import serialize_weights
from tests.recipes.runs import (
    PACELINE,
    each,
    load_in_plain_torchvision,
    metrics,
    on_hosts,
    paceline,
    run,
    spoil_image,
    succeeded,
    weights,
)
from tests.support import needs
from tests.support.cluster import ssh_cluster

LAUNCH = [*PACELINE, "launch", "--launcher", "local"]
CLASSIFY = [*PACELINE, "train", "classify", "--image-shape", "3,32,32", "--num-epochs", "1"]
SMALL = (
    "train classify --data-train ../train.rec --network resnet8 --image-shape 3,32,32 --num-epochs 1 --data-nthreads 0"
)


def train_in_one_process(order, *, pieces=1, own_norm=None, mean_norm=None):
    """Does each rank's work in turn. Returns the weights and each step's mean loss."""
    torch.manual_seed(order.seed)
    model = thumbnail_resnet(8, 4)
    parameters = list(model.parameters())
    groups = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in parameters]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
    records = RecordFile("train.rec")
    pixels = torch.stack([functional.to_tensor(Image.open(BytesIO(record.payload))) for record in records])
    inputs = functional.normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    classes = torch.tensor([int(record.label[0]) for record in records])

    losses = []
    for step in range(order.steps_per_epoch):
        total, loss = [torch.zeros_like(weight) for weight in parameters], 0
        for rank in range(order.world_size):
            batch = torch.tensor([draw.example for draw in order.batch(step, rank)])
            buffers = {} if rank == 0 else copy.deepcopy(dict(model.named_buffers()))  # only rank 0's are kept
            scores = [torch.func.functional_call(model, buffers, inputs[piece]) for piece in batch.tensor_split(pieces)]
            optimizer.zero_grad()
            (own_loss := cross_entropy(torch.cat(scores), classes[batch])).backward()
            torch.nn.utils.clip_grad_norm_(parameters, own_norm or torch.inf)
            share = len(batch) / order.global_batch_size
            total = [sum_ + share * weight.grad for sum_, weight in zip(total, parameters, strict=True)]
            loss += share * own_loss.item()
        for weight, gradient in zip(parameters, total, strict=True):
            weight.grad = gradient
        torch.nn.utils.clip_grad_norm_(parameters, mean_norm or torch.inf)
        optimizer.step()
        losses.append(loss)
    return model.state_dict(), losses


def test_three_workers_with_uneven_shares_equal_one_process_on_every_path(folder):
    write_records(folder / "two.rec", RecordFile("val.rec")[2:4])  # one worker has nothing to validate
    command = (
        f"{SMALL} --data-val ../two.rec --global-batch-size 13 --optimizer sgd --lr 0.05 --wd 0.01 --disp-batches 1"
    )
    cases = {
        "": {},
        "--micro-batch-size 3": {"pieces": 2},
        "--max-grad-norm 0.3": {"mean_norm": 0.3},
        "--update-on-kvstore": {},
        "--update-on-kvstore --micro-batch-size 3 --max-grad-norm 0.3": {"pieces": 2, "own_norm": 0.3},
    }
    commands = [f"{command} {flags} --out {number}" for number, flags in enumerate(cases)]
    *trainings, evaluation = zip(*on_hosts("abc", each, *commands, "evaluate 4 --data-nthreads 0"), strict=True)

    for number, (endings, plainly) in enumerate(zip(trainings, cases.values(), strict=True)):
        output = succeeded(*endings)
        expected, losses = train_in_one_process(TrainingOrder(26, 13, 3, seed=0), **plainly)
        assert "4 or 5 per worker x 3 cpu workers = 13 global" in output
        assert ("clips its own gradient" in output) == ("own_norm" in plainly)
        assert [line["loss"] for line in metrics(f"a/{number}", "train")] == pytest.approx(losses, rel=1e-4)
        assert [line["examples"] for line in metrics(f"a/{number}", "validation")] == [2]
        torch.testing.assert_close(weights(f"a/{number}"), expected, rtol=1e-3, atol=1e-4)
    assert output.splitlines()[-1].endswith(succeeded(*evaluation).splitlines()[-1])


def with_little_memory(rank, command):
    measure = devices.available_memory_bytes
    devices.available_memory_bytes = lambda device: min(measure(device), 2e7 if rank == 1 else 1e9)
    return paceline(command)


def test_a_batch_that_does_not_fit_on_one_worker_is_split_by_all(folder):
    output = succeeded(*on_hosts("ab", with_little_memory, f"{SMALL} --batch-size 48"))
    pieces, size = map(
        int, re.search(r"48 does not fit in memory.* (\d+) micro-batches of up to (\d+)", output).groups()
    )
    assert 10 <= size <= 24  # forward saves 0.6 MB for each image
    assert "For 48 in all, pass --global-batch-size" in output
    assert weights("a/run")["1.num_batches_tracked"] == pieces


def with_a_straggler(rank, command):
    """Rank 1 stands still in its first batch until rank 0 has reached the end of the epoch."""
    seen, tasks, loss = [], [], Classification.loss

    def noting_loss(task, batch):
        tasks.append(task)
        seen.extend(image.numpy().tobytes() for image in batch[0])
        Path("begun").touch()
        while not Path("../a/through" if rank == 1 else "../b/begun").exists():
            time.sleep(0.01)
        return loss(task, batch)

    Classification.loss = noting_loss
    ending = paceline(command, at_step=lambda step: step == 6 and Path("through").touch())
    return ending, seen, serialize_weights(tasks[0].predictor)


@pytest.mark.slow
def test_asynchronous_workers_take_over_a_stragglers_batches_and_end_with_one_model(folder):
    write_records(folder / "24.rec", RecordFile("train.rec")[:24])
    command = f"{SMALL} --data-train ../24.rec --batch-size 2 --kv-store dist_async --max-staleness 3"
    endings, (fast_saw, slow_saw), models = zip(*on_hosts("ab", with_a_straggler, command), strict=True)
    assert "--max-staleness has dropped 1.0 batches" in succeeded(*endings)
    assert (len(slow_saw), len(fast_saw), len({*fast_saw, *slow_saw})) == (2, 22, 24)
    assert set(models) == {Path("a/run/model.safetensors").read_bytes()}


@pytest.mark.slow
def test_a_launched_asynchronous_job_with_a_server_ends_well(folder):
    flags = "--data-train train.rec --global-batch-size 26 --num-epochs 3 --data-nthreads 4 --kv-store dist_async"
    result = run(*LAUNCH, "-n", 2, "-s", 1, *PACELINE, *SMALL.split(), *flags.split())
    assert result.returncode == 0, result.stdout
    assert [line["step"] for line in metrics("run", "train")] == [1, 2, 3]


@pytest.mark.slow
def test_a_bad_image_in_one_workers_loader_ends_the_job_with_one_message(folder):
    spoil_image(folder / "train.rec", 7)
    flags = [*SMALL.split(), "--data-train", "train.rec", "--data-nthreads", 1, "--batch-size", 4]
    result = run(*LAUNCH, "-n", 2, *PACELINE, *flags)
    assert (result.returncode, result.stdout.count("train.rec: record 7 is not an image")) == (2, 1), result.stdout
    assert "Traceback" not in result.stdout


def test_workers_with_different_copies_of_the_data_are_stopped(folder):
    for host, count in [("a", 26), ("b", 12)]:
        Path(host).mkdir()
        write_records(folder / host / "copy.rec", RecordFile("train.rec")[:count])
    for ((status, output),) in on_hosts("ab", each, f"{SMALL} --data-train copy.rec"):
        assert status == 2
        assert re.search("disagree on --data-train: rank 0 .* has 26 pictures.* rank 1 .* has 12 pictures", output)


@pytest.mark.timeout(600)
@pytest.mark.cluster
def test_six_ssh_hosts_train_resnet50_and_validate_each_example_once(tmp_path):
    chars = needs.shared("data/rec/chars")
    flags = "--network resnet --num-layers 50 --batch-size 192 --kv-store dist_sync --num-classes 35"
    with ssh_cluster(6, tmp_path) as cluster:
        launcher = [*PACELINE, "launch", "--launcher", "ssh", *cluster.flags(), "-n", 6, "--p3"]
        files = ["--data-train", chars / "train.rec", "--data-val", chars / "val.rec", "--out", cluster.scratch / "run"]
        result = run(*cluster.on(0, *launcher, *CLASSIFY, *files, *flags.split()), cwd=tmp_path)
        assert result.returncode == 0, result.stdout
        assert cluster.processes() == {}
        listings = [run(*cluster.on(host, "ls", cluster.scratch / "run")).stdout for host in range(1, 6)]
        assert listings == ["checkpoints\n"] * 5
        run(*cluster.on(0, "cp", "-r", cluster.scratch / "run", tmp_path), check=True)

    assert "192 per worker x 6 cpu workers = 1152 global" in result.stdout
    assert "For 192 in all, pass --global-batch-size" in result.stdout
    assert [(line["step"], line["examples"]) for line in metrics(tmp_path / "run", "validation")] == [(2, 392)]
    model, facts = load_in_plain_torchvision(tmp_path / "run")
    assert (facts["network"], model.fc.out_features) == ("resnet50", 35)
