"""`paceline train detect`, with `evaluate` and `predict`."""

import math
import shutil
import sys
from pathlib import Path
from random import Random

import pytest
import torch
import torch.distributed as dist
import torchvision
from PIL import Image
from safetensors.torch import save_file

from paceline.data.boxes import open_detection_dataset
from paceline.data.loading import TrainingOrder, load_batches
from paceline.recipes.classify.network import IMAGENET_NORMALIZATION
from paceline.recipes.detect import DetectOptions
from paceline.recipes.detect.detector import Detector
from paceline.recipes.detect.network import describe
from paceline.recipes.detect.task import Detection
from paceline.recipes.detect.transforms import training_examples
from paceline.recipes.trainer.weights import serialize_weights
from tests.recipes.runs import PACELINE, each, facts, metrics, on_hosts, paceline, run, succeeded, weights
from tests.support import needs
from tests.support.boxes import write_voc
from tests.support.multibox import torchvisions, unpadded

TINY = "train detect --network resnet18 --image-shape 3,64,64 --data-nthreads 0 --gpus="


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.slow
def test_three_workers_one_without_boxes_take_the_step_of_one_process_on_the_whole_batch(folder):
    order = TrainingOrder(7, 7, 3, seed=0)
    empty = {draw.example for draw in order.batch(0, 1)}
    boxes = [("dog", 3, 5, 16, 34), ("cat", 25, 9, 38, 20), ("dog", 20, 24, 36, 38)]
    split = write_voc(folder / "voc", {str(n): [] if n in empty else boxes[n % 3 :] for n in range(7)})
    data = f"{TINY} --data-train {split} --num-epochs 1"
    succeeded(paceline(f"{data} --batch-size 2 --out start"))

    command = f"{data} --global-batch-size 7 --weights ../start --freeze-bn 1 --optimizer sgd --wd 0 --lr 0.01"
    command += " --lr-step-epochs 9 --warmup-epochs 0"
    cases = ["", "--micro-batch-size 2", "--update-on-kvstore"]
    commands = [f"{command} {flags} --out {number}" for number, flags in enumerate(cases)]
    evaluate = f"evaluate {folder}/start --data-val {split} --data-nthreads 0 --batch-size 1"
    *trainings, evaluation = zip(*on_hosts("abc", each, *commands, evaluate), strict=True)

    detector = Detector(facts("start"), torch.device("cpu"))
    detector.model.eval().load_state_dict(start := weights("start"))
    samples, examples = (
        [TrainingOrder(7, 7, 1, seed=0).batch(0, 0)],
        training_examples(open_detection_dataset(split), 64),
    )
    with load_batches(examples, samples, processes=0, device=torch.device("cpu")) as batches:
        pixels, *targets = next(batches)
    (loss := torchvisions(*detector.run(pixels), unpadded(*targets), detector.anchors).sum()).backward()
    for number, endings in enumerate(trainings):
        assert "In --data-train, images without objects: 2" in succeeded(*endings)
        assert metrics(f"a/{number}", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
        ended = weights(f"a/{number}")
        for name, parameter in detector.model.named_parameters():
            torch.testing.assert_close((start[name] - ended[name]) / 0.01, parameter.grad, rtol=1e-3, atol=1e-4)
        assert all(torch.equal(buffer, ended[name]) for name, buffer in detector.model.named_buffers())
    assert "examples=7" in succeeded(*evaluation) == succeeded(paceline(evaluate))


def scatter(count, seed):
    random = Random(seed)
    corners = ((random.randint(1, 20), random.randint(1, 20), random.randint(14, 20)) for _ in range(count))
    return {str(n): [(("dog", "cat")[n % 2], x, y, x + side, y + side)] for n, (x, y, side) in enumerate(corners)}


@pytest.mark.slow
def test_it_learns_from_a_pretrained_backbone(folder):
    train, val = write_voc(folder / "train", scatter(96, 0)), write_voc(folder / "val", scatter(20, 1))
    output = succeeded(paceline(f"{TINY} --data-train {train} --data-val {val} --pretrained --num-epochs 4"))
    assert "Loaded the backbone from timm/resnet18.a1_in1k" in output
    last = metrics("run", "validation")[-1]
    assert last["examples"] == 20 and last["map"] == last["map_area"] > 0.2
    assert {"map_11_point", "ap/cat", "ap/dog"} < last.keys()
    assert f"Validation-map={last['map']:f}" in succeeded(paceline("evaluate run --data-nthreads 0"))


@pytest.mark.slow
def test_predict_places_and_draws_boxes_in_the_images_own_pixels(folder):
    planted = describe("resnet18", 64, for_coco=False) | {"task": "detect", "class_names": ["cat", "dog"]}
    detector = Detector(planted | IMAGENET_NORMALIZATION, torch.device("cpu"))
    for parameter in detector.model.head.parameters():
        parameter.data *= parameter.ndim == 1
    # The last level's first anchor is the middle 88% of the image. It becomes a dog, half as wide and further right.
    detector.model.head.classification_head.module_list[-1].bias.data[2] = 20
    detector.model.head.regression_head.module_list[-1].bias.data[:4] = torch.tensor([1, 0, 5 * math.log(0.5), 0])
    Path("dog.safetensors").write_bytes(serialize_weights(detector))
    for name in ("a.png", "a.jpg"):
        Image.new("L", (1000, 200)).save(name)

    status, output = paceline("predict dog.safetensors a.png a.jpg missing.jpg")
    first, second, complaint = output.splitlines()
    assert first == "a.png\tpredictions/a.boxes.jpg\tdog\t1.0000\t368.0,12.0,808.0,188.0"
    assert second.startswith("a.jpg\tpredictions/a-2.boxes.jpg\tdog")
    assert status == 2 and "missing.jpg does not exist" in complaint
    drawn = Image.open("predictions/a.boxes.jpg").convert("L").point(lambda value: value > 60)
    assert drawn.getbbox() == pytest.approx((368, 12, 809, 189), abs=1)

    (exif := Image.Exif())[0x112] = 6
    Image.new("L", (200, 1000)).save("turned.jpg", exif=exif)
    assert succeeded(paceline("predict dog.safetensors turned.jpg")).split()[-1] == "368.0,12.0,808.0,188.0"
    assert Image.open("predictions/turned.boxes.jpg").size == (1000, 200)
    output = succeeded(paceline("predict dog.safetensors turned.jpg --box-orientation stored"))
    assert output.split()[-1] == "12.0,192.0,188.0,632.0"


@pytest.mark.slow
def test_an_image_that_exif_turns_needs_the_flag_which_evaluate_remembers(folder):
    split = write_voc(folder / "voc", scatter(2, 0))
    (exif := Image.Exif())[0x112] = 3
    Image.open("voc/JPEGImages/1.jpg").copy().save("voc/JPEGImages/1.jpg", exif=exif)
    command = f"{TINY} --data-train {split} --data-val {split} --num-epochs 1 --batch-size 2"
    status, output = paceline(f"{command} --skip-corrupt")
    assert status == 2 and "1.xml has EXIF orientation 3" in output
    counted = "In --data-val, images rotated by EXIF, with their boxes: 1"
    assert counted in succeeded(paceline(f"{command} --box-orientation stored"))
    assert counted in succeeded(paceline("evaluate run --data-nthreads 0"))
    evaluate = f"evaluate run --data-val {split} --data-nthreads 0"
    assert "Pass --box-orientation" in paceline(evaluate).output
    assert "were drawn upright: 1" in succeeded(paceline(f"{evaluate} --box-orientation upright"))


@pytest.mark.slow
def test_coco_data_trains_on_a_server_and_gets_cocos_scores(folder):
    annotations = needs.shared("data/tiny_coco/annotations")
    data = f"--data-train {annotations}/instances_train2017.json --data-val {annotations}/instances_val2017.json"
    flags = f"{TINY} {data} --num-epochs 1 --batch-size 6 --update-on-kvstore"
    job = run(*PACELINE, "launch", "-n", 2, "-s", 1, *PACELINE, *flags.split(), timeout=170)
    assert job.returncode == 0, job.stdout
    assert "crowds, neither learned nor scored: 2" in job.stdout and "sooner with --pretrained" in job.stdout
    (line,) = metrics("run", "validation")
    assert line["examples"] == 10 and line["map"] == line["map_coco"] <= line["map_50"]


@pytest.mark.slow
def test_records_resume_to_the_same_bits_from_a_classifiers_weights(folder):
    save_file(classifier := torchvision.models.resnet18().state_dict(), "classifier.safetensors")
    logos, dogs = needs.shared("data/rec/det_logo/train.rec"), needs.shared("data/rec/det_dog/val.rec")
    command = f"{TINY} --data-train {dogs} --batch-size 2 --lr-step-epochs 9 --warmup-epochs 0 --lr 1e-5"
    command += " --weights classifier.safetensors"
    succeeded(paceline(f"{command} --num-epochs 2 --out whole"), paceline(f"{command} --num-epochs 1"))
    succeeded(paceline(f"{command} --num-epochs 2 --resume"))
    assert Path("run/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    torch.testing.assert_close(
        weights("run")["backbone.trunk.conv1.weight"], classifier["conv1.weight"], atol=1e-3, rtol=0
    )
    output = succeeded(
        paceline(f"{TINY} --data-train {logos} --num-epochs 1 --batch-size 12 --weights run --out logos")
    )
    assert "with a new head because the classes differ" in output


def test_num_classes_adds_the_last_classes_that_records_lack():
    dogs = needs.shared("data/rec/det_dog/val.rec")
    options = DetectOptions(data_train=dogs, network="resnet18", image_shape=(3, 64, 64), num_classes=5)
    assert Detection(options, torch.device("cpu")).predictor.facts["class_names"] == list("01234")


def test_a_corrupt_image_is_named_or_skipped(folder):
    split = write_voc(folder / "voc", scatter(4, 0))
    Path("voc/JPEGImages/2.jpg").write_bytes(b"junk")
    command = f"{TINY} --data-train {split} --data-val {split} --num-epochs 1 --batch-size 4"
    status, output = paceline(command)
    assert status == 2 and "2.jpg is not an image" in output
    shutil.rmtree("run")
    succeeded(paceline(f"{command} --skip-corrupt --voc-metric 11-point"))
    (line,) = metrics("run", "validation")
    assert line["examples"] == 3 and line["map"] == line["map_11_point"]


def test_a_benchmark_needs_no_data(folder):
    assert "20 classes on one batch of noise" in succeeded(
        paceline(f"{TINY} --benchmark 1 --num-examples 8 --num-epochs 1")
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--network mobilenet", "SSD has no backbone 'mobilenet'"),
        ("--network vgg --num-layers 19", "SSD has no backbone 'vgg19'"),
        ("--network vgg", "a side from 300 to 2048 for vgg16"),
        ("--image-shape 3,300,400", "must be 3,SIDE,SIDE"),
        ("--freeze-bn 1", "needs statistics to keep"),
        ("--num-classes 3", "--num-classes is 3, but"),
        ("--box-orientation exif", "Use one of upright, stored"),
        ("--voc-metric 2007", "Use one of area, 11-point"),
    ],
)
def test_bad_flags_are_named(folder, flags, complaint):
    status, output = paceline(f"{TINY} --data-train {write_voc(folder, scatter(2, 0))} {flags}")
    assert status == 2 and complaint in output


def test_coco_without_pycocotools_is_refused_before_training(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    coco = needs.shared("data/tiny_coco/annotations/instances_val2017.json")
    status, output = paceline(f"{TINY} --data-train {coco} --data-val {coco}")
    assert status == 2 and "pip install 'paceline[detect]'" in output and "Epoch" not in output
