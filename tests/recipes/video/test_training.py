"""`paceline train video`, with `evaluate` and `predict`."""

import contextlib
import itertools
import re
import shutil

import pytest
import torch
import torch.distributed as dist
import torchvision
from PIL import Image

from benchmarks.video_clips import write_ordered_clips
from paceline.recipes.video import VideoOptions, reason_not_to_mirror
from paceline.recipes.video.task import VideoClassification
from paceline.recipes.video.tsm import TSM
from tests.recipes.runs import each, facts, metrics, on_hosts, paceline, succeeded, weights
from tests.support import needs
from tests.support.images import blotches, encode, make_tree

TINY = "train video --network resnet18 --image-shape 3,16,16 --num-segments 2 --num-epochs 1 --data-nthreads 0 --gpus="


def alone(words, **options):
    try:
        return paceline(words, **options)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Four clips of two classes, a ResNet's weights, and a run of one step from those."""
    data = tmp_path_factory.mktemp("video")
    write_ordered_clips(data / "clips", scenes=2, seed=0, classes=["down", "up"])
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), data / "resnet.pth")
    with contextlib.chdir(data):
        succeeded(alone(f"{TINY} {one_step(data)} --out run"))
    yield data
    shutil.rmtree(data)


def one_step(data):
    files = f"--data-train {data}/clips --data-val {data}/clips --weights {data}/resnet.pth"
    return f"{files} --global-batch-size 4 --dropout 0 --lr 0.01"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)  # a checkpoint takes 90 MB


def test_from_trained_weights_only_the_first_batch_norm_changes(data):
    before, after = torch.load(data / "resnet.pth"), weights(data / "run")
    changed = {name for name in before if not name.startswith("fc") and not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("bn1") or before[name].ndim == 4}
    assert facts(data / "run")["class_names"] == ["down", "up"]


def test_a_step_is_plain_sgd_with_the_published_multipliers_and_a_gradient_clipped_at_20(data, tmp_path):
    # Two frames of one colour each, so that no sampling, crop or flip changes what the network sees.
    colours = torch.randint(256, (4, 2, 3), generator=torch.Generator().manual_seed(0))
    for clip, frame in itertools.product(range(4), range(2)):
        image = Image.new("RGB", (20, 20), tuple(colours[clip, frame].tolist()))
        make_tree(tmp_path, {f"plain/{clip % 2}/{clip}/{frame}.png": encode(image)})
    first = weights(data / "run")
    first["fc.weight"], first["fc.bias"] = torch.linspace(-1, 1, 1024).view(2, 512), torch.tensor([1.0, -1.0])
    torch.save(first, "first.pth")
    flags = "--global-batch-size 4 --dropout 0 --lr 0.01 --lr-step-epochs 9 --wd 0.1"
    succeeded(alone(f"{TINY} --data-train plain --weights first.pth {flags}"))

    model = TSM("resnet18", 2, num_segments=2, temporal_shift=True).double().eval()
    model.load_state_dict(first)
    model.bn1.train()
    pixels = (colours / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    scores = model(pixels.double().view(8, 3, 1, 1).expand(-1, -1, 16, 16))
    torch.nn.functional.cross_entropy(scores, torch.arange(4) % 2).backward()
    multipliers = {name: (1, 1) for name in first if first[name].ndim == 4}
    multipliers |= {"bn1.weight": (1, 0), "bn1.bias": (1, 0), "fc.weight": (5, 1), "fc.bias": (10, 0)}
    assert torch.nn.utils.clip_grad_norm_(map(model.get_parameter, multipliers), 20) > 40
    after = weights("run")
    for name, (rate, decay) in multipliers.items():
        step = 0.01 * rate * (model.get_parameter(name).grad + 0.1 * decay * first[name])
        assert (first[name] - after[name] - step).norm() < 0.02 * step.norm(), name


def test_evaluate_repeats_the_runs_score_and_predict_takes_videos_and_frames(data):
    accuracy = metrics(data / "run", "validation")[-1]["accuracy"]
    assert f"Validation-accuracy={accuracy:f}\texamples=4" in succeeded(alone(f"evaluate {data}/run --data-nthreads 1"))
    make_tree(data, {"frames/1.png": encode(blotches(20, 30)), "junk.mp4": b"junk"})
    status, output = alone(f"predict {data}/run {data}/clips/up/0.mp4 {data}/junk.mp4 {data}/frames")
    video, junk, frames = output.splitlines()
    for line in (video, frames):
        _, *answer = line.split("\t")
        assert sorted(answer[::2]) == ["down", "up"]
        assert sum(map(float, answer[1::2])) == pytest.approx(1, abs=1e-3)
    assert status == 2 and "junk.mp4 cannot be decoded as a video" in junk


def test_the_authors_checkpoints_load(data):
    own = weights(data / "run")
    wrapped = {re.sub(r"(layer.*conv1)", r"\1.net", f"module.base_model.{name}"): own[name] for name in own}
    theirs = {name.replace("base_model.fc", "new_fc"): tensor for name, tensor in wrapped.items()}
    torch.save({"epoch": 50, "state_dict": theirs}, "tsm.pth")
    output = succeeded(alone(f"{TINY} {one_step(data)} --weights tsm.pth --lr 1e-12"))
    assert "new head" not in output
    for name in ("layer2.1.conv1.weight", "fc.weight"):
        torch.testing.assert_close(weights("run")[name], own[name])


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(data):
    command = f"{TINY} {one_step(data)} --dropout 0.5 --lr-step-epochs 9"
    succeeded(alone(f"{command} --num-epochs 2 --save-period 2 --out unbroken"), alone(command))
    assert "Resuming from the checkpoint of step 1" in succeeded(alone(f"{command} --num-epochs 2 --resume"))
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert "has partial_bn True" in alone(f"{command} --num-epochs 3 --resume --partial-bn 0").output


@pytest.mark.slow
def test_a_resumed_run_keeps_its_classes_where_the_data_alone_would_give_others(data, tmp_path):
    (tmp_path / "clips").symlink_to(data / "clips")
    make_tree(tmp_path, {"list.txt": b"clips/up/0.mp4\nclips/down/0.mp4", "classInd.txt": b"1 up\n2 unused\n3 down"})
    succeeded(alone(f"{TINY} --data-train list.txt"))
    (tmp_path / "classInd.txt").unlink()
    assert "Resuming from" in succeeded(alone(f"{TINY} --data-train list.txt --num-epochs 2 --resume"))
    assert facts("run")["class_names"] == ["up", "unused", "down"]


@pytest.mark.slow
def test_two_workers_update_alike_by_the_engine_by_the_store_and_with_compression(data):
    command = f"{TINY} {one_step(data)} --max-grad-norm 1e9"
    ways = {"engine": "", "store": "--update-on-kvstore", "codec": "--compression fp16"}
    for endings in on_hosts(["a", "b"], each, *(f"{command} --out {out} {flags}" for out, flags in ways.items())):
        succeeded(*endings)
    first, engine = torch.load(data / "resnet.pth"), weights("a/engine")
    assert not torch.allclose(first["conv1.weight"], engine["conv1.weight"], rtol=0, atol=1e-5)
    for out in ("store", "codec"):
        torch.testing.assert_close(weights(f"a/{out}"), engine, rtol=0, atol=1e-5)
        assert metrics(f"a/{out}", "validation")[-1]["examples"] == 4


def test_a_corrupt_clip_stops_the_run_or_is_skipped(data, tmp_path):
    shutil.copytree(data / "clips", "clips")
    (tmp_path / "clips/up/1.mp4").write_bytes(b"junk")
    command = f"{TINY} --data-train clips --data-val clips --batch-size 4"
    status, output = alone(command)
    assert status == 2 and re.search(r"up/1.mp4 cannot be decoded as a video.*--skip-corrupt", output)
    assert "Skipping it" in succeeded(alone(f"{command} --skip-corrupt"))
    assert metrics("run", "validation")[-1]["examples"] == 3


@pytest.mark.slow
def test_every_real_clip_is_read():
    assert "Speed" in succeeded(alone(f"{TINY} --data-train {needs.shared('data/videos')} --test-io 1"))


@pytest.mark.parametrize(
    ("names", "given", "flips"),
    [
        ("Left Right", None, False),
        ("Left Right", True, True),
        ("bright up", None, True),
        ("down up", False, False),
        (None, None, False),
        (None, True, True),
    ],
)
def test_clips_are_flipped_unless_their_classes_may_depend_on_direction(tmp_path, names, given, flips):
    ramp = encode(Image.linear_gradient("L").rotate(90).resize((20, 20)))
    make_tree(tmp_path, {f"Swipe{name}/clip/1.png": ramp for name in (names or "A B").split()})
    data = tmp_path
    if names is None:
        (data := tmp_path / "list.txt").write_text("SwipeA/clip 1 0\nSwipeB/clip 1 1")
    options = VideoOptions(data_train=data, network="resnet18", image_shape=(3, 8, 8), random_mirror=given)
    task, directions = VideoClassification(options, torch.device("cpu")), set()
    for seed in range(10):
        torch.manual_seed(seed)
        row = task.training_set[0][0][0, 0, :, 0]
        directions.add(bool(row[0] < row[-1]))
    assert len(directions) == 1 + flips
    assert bool(task.notes) == (given is None and not flips)


@pytest.mark.parametrize(
    ("names", "flips"),
    [
        (None, False),
        ("0 1", False),
        ("A001 A002", False),
        ("class_0 class_1", False),
        ("左 右", False),
        ("swipeleft swiperight", False),
        ("turn_L turn_R", False),
        ("nach_links nach_rechts", False),
        ("TurningClockwise TurningCounterclockwise", False),
        ("ApplyEyeMakeup HandstandPushups YoYo", True),
    ],
)
def test_only_names_that_show_no_direction_allow_a_flip(names, flips):
    assert (reason_not_to_mirror(names and names.split()) is None) == flips


def test_benchmark_needs_no_data():
    assert "one batch of noise" in succeeded(alone(f"{TINY} --benchmark 1 --num-examples 2 --batch-size 2"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--network vgg16", "TSM is not built on 'vgg16'"),
        ("--num-layers 50", "contradicts --network resnet18"),
        ("--image-shape 224,224", "must be 3,HEIGHT,WIDTH"),
        ("--network resnet18.nothing --pretrained", "timm has none for 'resnet18.nothing'"),
        ("--partial-bn 1", "have learned nothing yet"),
        ("--num-segments 1 --batch-size 1", "BatchNorm would see a single value"),
        ("--data-train numbers.txt --num-classes 2", "has 3 classes, counting from 0, but --num-classes is 2"),
        ("--data-train numbers.txt --data-val clips", "the training data had only numbers"),
        ("--data-train numbers.txt --data-val shifted.txt", "folder up the label 0, but numbers.txt gives them 1"),
        ("--data-train one.txt", "has only one class"),
    ],
)
def test_what_cannot_work_is_refused_before_training(data, tmp_path, flags, complaint):
    (tmp_path / "clips").symlink_to(data / "clips")
    make_tree(tmp_path, {"numbers.txt": b"clips/up/0.mp4 1\nclips/down/0.mp4 2", "one.txt": b"clips/up/0.mp4 up"})
    make_tree(tmp_path, {"shifted.txt": b"clips/up/1.mp4 0"})
    status, output = alone(f"{TINY} --data-train clips {flags}")
    assert status == 2 and complaint in output
