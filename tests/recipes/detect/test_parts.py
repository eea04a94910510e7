"""SSD's networks, loss, augmentation and scores, each beside something simpler or published."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import timm
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder

from paceline.data.boxes import open_detection_dataset
from paceline.data.boxes.dataset import Objects
from paceline.data.loading import Sample, load_batches
from paceline.recipes.detect import network
from paceline.recipes.detect.detector import Detections, coco_precisions, voc_precisions
from paceline.recipes.detect.network import Ssd, describe
from paceline.recipes.detect.transforms import training_examples
from tests.support import needs
from tests.support.boxes import write_voc
from tests.support.multibox import ours, torchvisions, unpadded


def build(backbone, side, for_coco=False):
    return Ssd(describe(backbone, side, for_coco=for_coco) | {"class_names": ["a", "b"]})


@pytest.mark.parametrize(
    ("backbone", "side", "for_coco", "count", "first", "last"),
    [
        ("vgg16", 300, False, 8732, (4, 30), 264),
        ("resnet50", 512, False, 6132, (8, 51.2), 450.6),
        ("resnet18", 300, True, 8732, (4, 21), 261),
        ("resnet18", 64, False, 390, (4, 6.4), 56.32),
    ],
)
def test_anchors_are_as_published(backbone, side, for_coco, count, first, last):
    model = build(backbone, side, for_coco)
    anchors = torchvision.ops.box_convert(model.anchors, "xyxy", "cxcywh")
    assert len(anchors) == count
    assert anchors[0].tolist() == pytest.approx([first[0], first[0], first[1], first[1]], abs=1e-3)
    assert anchors[-4].tolist() == pytest.approx([side / 2, side / 2, last, last], abs=1e-3)
    offsets, scores = model.to("meta")(torch.zeros(1, 3, side, side, device="meta"))
    assert (offsets.shape, scores.shape) == ((1, count, 4), (1, count, 3))


@pytest.mark.parametrize("make", [torchvision.models.vgg16, lambda: timm.create_model("vgg16")])
def test_all_of_vgg_but_its_last_layer_goes_into_the_backbone(make):
    with torch.device("meta"):
        shapes = make().state_dict()
    classifier = {name: torch.tensor(float(n)).expand(each.shape) for n, (name, each) in enumerate(shapes.items())}
    model = build("vgg16", 300)
    model.load_state_dict(model.with_backbone(classifier))
    layers = [layer for layer in model.backbone.modules() if isinstance(layer, torch.nn.Conv2d)][:15]
    assert [tensor.unique().item() for layer in layers for tensor in layer.parameters()] == list(range(30))


@pytest.fixture(scope="module")
def batch():
    """Offsets, scores, boxes, labels and anchors. One image is empty, and one has a box twice."""
    source = open_detection_dataset(needs.shared("data/bccd/ImageSets/Main/val.txt"))
    samples = [[Sample(n, n) for n in range(8)]]
    with load_batches(training_examples(source, 300), samples, processes=0, device=torch.device("cpu")) as batches:
        _, boxes, labels = next(batches)
    boxes[1], labels[1] = 0, 0
    boxes[2, :2], labels[2, :2] = torch.tensor([3.0, 3, 5, 6]), torch.tensor([1, 3])
    random = torch.Generator().manual_seed(0)
    outputs = [torch.randn(8, 8732, 4, generator=random).requires_grad_() for _ in range(2)]
    return *outputs, boxes, labels, build("resnet18", 300).anchors


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("images", [slice(None), slice(1, 2)])
def test_the_loss_and_its_gradients_are_torchvisions(batch, images, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(network, "_largest", lambda counts, bound: bound)
        monkeypatch.setattr(network, "_VALUES_ON_A_CPU", 2**26)
    offsets, scores, boxes, labels = (tensor[images] for tensor in batch[:4])
    own = ours(offsets, scores, boxes, labels, batch[4])
    theirs = torchvisions(offsets, scores, unpadded(boxes, labels), batch[4])
    torch.testing.assert_close(own, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), batch[:2]) for values in (own, theirs)))


def test_the_loss_reads_no_value_off_its_device(batch):
    """A meta tensor has no values, so any read, mask or search raises."""
    offsets, *rest = (tensor.to("meta") for tensor in batch)
    (gradient,) = torch.autograd.grad(ours(offsets, *rest).sum(), offsets)
    assert gradient.shape == offsets.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_loss_on_a_gpu_is_the_same_and_never_waits():
    random = torch.Generator().manual_seed(0)
    outputs = [torch.randn(8, 8732, 4, generator=random).requires_grad_() for _ in range(2)]
    boxes = (10 + 140 * torch.rand(8, 5, 2, 2, generator=random)).cumsum(2).flatten(2)
    labels = torch.randint(4, (8, 5), generator=random).sort(descending=True).values
    boxes[labels == 0] = 0  # Padding is zeros, and comes last.
    batch = *outputs, boxes, labels, build("resnet18", 300).anchors
    moved = [tensor.cuda() for tensor in batch]
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = ours(*moved)
        torch.autograd.grad(values.sum(), moved[:2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(values.cpu(), ours(*batch), rtol=1e-2, atol=0)  # equal overlaps may round apart


def test_augmented_boxes_stay_on_their_objects(tmp_path):
    source = open_detection_dataset(
        write_voc(tmp_path, {"a": [("dog", 3, 5, 16, 34), ("cat", 25, 9, 38, 20)], "empty": []})
    )
    samples = [[Sample(0, seed) for seed in range(100)], [Sample(1, seed) for seed in range(20)]]
    with load_batches(training_examples(source, 160), samples, processes=0, device=torch.device("cpu")) as batches:
        full, empty = batches
    assert not empty[2].any()
    widths, orders = [], set()
    for pixels, boxes, labels in zip(*full, strict=True):
        assert labels.any()
        for box, label in zip(boxes[labels > 0], labels[labels > 0], strict=True):
            own, other = (2, 0) if label == 1 else (0, 2)
            excess = pixels[..., own].int() - pixels[..., other]
            coloured = excess > excess.max() / 2
            assert torchvision.ops.masks_to_boxes(coloured[None])[0].tolist() == pytest.approx(box.tolist(), abs=8)
            widths.append(box[2] - box[0])
        if labels[:2].all():
            orders.add(bool(boxes[0, 0] < boxes[1, 0]))
    assert orders == {True, False} and min(widths) < 25 and max(widths) > 90


def objects_of(corners, classes, difficult=False):
    zeros = np.zeros(len(classes))
    return Objects(np.array(corners, float), np.array(classes), (zeros + difficult) > 0, zeros > 0, zeros)


def test_voc_precision_is_the_published_one():
    def read(kind, number):
        lines = needs.shared(f"data/voc_ap_case/{kind}/{number:05}.txt").read_text().splitlines()
        rows = np.array([line.split()[1:] for line in lines if line], float)
        corner, sides = rows[:, -4:-2], rows[:, -2:]
        return np.hstack([corner - 1, corner + sides]), np.zeros(len(rows), int), rows[:, 0]

    images = [(objects_of(*read("groundtruths", n)[:2]), Detections(*read("detections", n))) for n in range(1, 8)]
    assert voc_precisions(images, 0.3)[0] == pytest.approx((0.245687, 0.268398), abs=1e-6)
    assert voc_precisions(images)[0] == pytest.approx((0.022222, 0.030303), abs=1e-6)


def test_difficult_boxes_count_neither_way_and_a_second_hit_is_false():
    a, b, c = [0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]
    truth = objects_of([a, b, c, c, a], [0, 0, 0, 1, 2], difficult=[1, 0, 0, 0, 1])
    found = Detections(np.array([a, a, b, b, c], float), np.zeros(5, int), np.array([0.9, 0.8, 0.7, 0.6, 0.5]))
    assert voc_precisions([(truth, found)]) == {0: pytest.approx((5 / 6, (6 + 5 * 2 / 3) / 11)), 1: (0, 0)}


def test_a_recall_of_exactly_three_tenths_counts_at_that_point():
    boxes = np.array([[n, 0, n + 1, 1] for n in range(10)], float)
    found = Detections(boxes[:3], np.zeros(3, int), np.ones(3))
    assert voc_precisions([(objects_of(boxes, [0] * 10), found)])[0] == pytest.approx((0.3, 4 / 11))


def test_coco_precision_is_the_published_one(tmp_path):
    truth_file = shutil.copy(needs.shared("data/coco_eval_100/ground_truth.json"), tmp_path)
    document = json.loads((tmp_path / "ground_truth.json").read_text())
    images = sorted(document["images"], key=lambda image: image["id"])
    (tmp_path / images[0]["file_name"]).touch()
    source, categories = (
        open_detection_dataset(tmp_path / truth_file),
        sorted(each["id"] for each in document["categories"]),
    )
    rows = defaultdict(list)
    for result in json.loads(needs.shared("data/coco_eval_100/results.json").read_text()):
        x, y, width, height = result["bbox"]
        rows[result["image_id"]].append(
            [x, y, x + width, y + height, categories.index(result["category_id"]), result["score"]]
        )
    tables = [np.array(rows[image["id"]]).reshape(-1, 6) for image in images]
    evaluated = [(source.objects(n), Detections(t[:, :4], t[:, 4].astype(int), t[:, 5])) for n, t in enumerate(tables)]
    published = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363]
    assert list(coco_precisions(evaluated, 80).values()) == pytest.approx(published, abs=1e-6)


def test_boxes_are_decoded_as_torchvision_decodes_them():
    torch.manual_seed(0)
    offsets, anchors = 20 * torch.randn(500, 4), torch.rand(500, 2, 2).cumsum(dim=1).flatten(1) * 150
    expected = BoxCoder((10.0, 10.0, 5.0, 5.0)).decode_single(offsets, anchors)
    torch.testing.assert_close(network.decode_boxes(offsets, anchors), expected)
