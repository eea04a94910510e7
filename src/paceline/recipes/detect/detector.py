"""Runs a trained SSD, draws its detections, and scores them by VOC's and COCO's average precision."""

import colorsys
import contextlib
import io
import itertools
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from paceline.data.boxes import DetectionDataset, open_detection_dataset
from paceline.data.boxes.dataset import ImageHeader, Objects
from paceline.data.images import EncodedImage, open_image, to_rgb
from paceline.data.loading import Batch, Example, Examples
from paceline.errors import InputError
from paceline.files import replacing
from paceline.recipes import PredictOptions
from paceline.recipes.detect.network import Ssd, decode_boxes
from paceline.recipes.detect.transforms import whole_view
from paceline.recipes.task import SKIPPED, MaskCorrupt, Normalizer, Predictor
from paceline.recipes.trainer.progress import print_progress

_COCO_NAMES = ("map_coco", "map_50", "map_75", "map_small", "map_medium", "map_large")

_MIN_SCORE = 0.01
_CANDIDATES_PER_CLASS = 400
_NMS_IOU = 0.45
_MAX_DETECTIONS = 200
_DIGITS = 6  # of what travels between ranks

_GOLDEN_RATIO = 0.618  # keeps the hues of any few classes apart


class Detections(NamedTuple):
    """One image's, in the unit of its objects' corners."""

    corners: NDArray[np.float64]
    classes: NDArray[np.int64]
    scores: NDArray[np.float64]


Evaluated = Sequence[tuple[Objects, Detections]]
"""Of detections with equal scores, those in earlier images count first."""


class Precision(NamedTuple):
    area: float
    eleven_point: float


def voc_precisions(images: Evaluated, min_iou: float = 0.5) -> dict[int, Precision]:
    """By class, for those that have a box which is not difficult."""
    counts = Counter(number for objects, _ in images for number in objects.classes[~objects.difficult].tolist())
    classes = np.concatenate([found.classes for _, found in images])
    scores = np.concatenate([found.scores for _, found in images])
    outcomes = np.concatenate([_voc_outcomes(objects, found, min_iou) for objects, found in images])
    order = np.argsort(-scores, kind="stable")
    classes, outcomes = classes[order], outcomes[order]
    return {
        number: _precision(outcomes[(classes == number) & (outcomes != 0)] > 0, count)
        for number, count in sorted(counts.items())
    }


def _voc_outcomes(objects: Objects, found: Detections, min_iou: float) -> NDArray[np.int64]:
    """1 for the first hit on a box, 0 for any hit on a difficult one, and -1 for the rest."""
    outcomes = np.full(len(found.scores), -1)
    if not len(objects.classes):
        return outcomes
    overlaps = box_iou(torch.tensor(found.corners), torch.tensor(objects.corners)).numpy()
    overlaps[found.classes[:, None] != objects.classes] = -1
    order = np.argsort(-found.scores, kind="stable")
    hits = order[overlaps.max(axis=1)[order] >= min_iou]
    boxes = overlaps.argmax(axis=1)[hits]
    outcomes[hits[np.unique(boxes, return_index=True)[1]]] = 1
    outcomes[hits[objects.difficult[boxes]]] = 0
    return outcomes


def _precision(is_right: NDArray[np.bool_], boxes: int) -> Precision:
    right_so_far = is_right.cumsum()
    envelope = np.maximum.accumulate((right_so_far / np.arange(1, len(is_right) + 1))[::-1])[::-1]
    # In whole numbers, since three times 0.1 is more than a recall of 0.3.
    points = [envelope[10 * right_so_far >= tenths * boxes].max(initial=0) for tenths in range(11)]
    return Precision(float(envelope[is_right].sum() / boxes), float(np.mean(points)))


def coco_precisions(images: Evaluated, num_classes: int) -> dict[str, float]:
    """Object sizes that do not occur in the data are omitted."""
    from pycocotools.cocoeval import COCOeval

    ground_truth, found = [], []
    for image, (objects, detections) in enumerate(images):
        for corners, number, _, crowd, area in zip(*(column.tolist() for column in objects), strict=True):
            ground_truth.append(_coco_entry(image, corners, number) | {"iscrowd": int(crowd), "area": area})
        for corners, number, score in zip(*(column.tolist() for column in detections), strict=True):
            found.append(_coco_entry(image, corners, number) | {"score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*(_coco_index(side, len(images), num_classes) for side in (ground_truth, found)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(value) for name, value in zip(_COCO_NAMES, evaluation.stats, strict=False) if value >= 0}


def _coco_entry(image: int, corners: list[float], number: int) -> dict[str, Any]:
    left, top, right, bottom = corners
    width, height = right - left, bottom - top
    return {"image_id": image, "category_id": number, "bbox": [left, top, width, height], "area": width * height}


def _coco_index(entries: list[dict[str, Any]], num_images: int, num_classes: int) -> Any:
    from pycocotools.coco import COCO

    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(num_images)],
        "categories": [{"id": number} for number in range(num_classes)],
        # An id of 0 would be taken for no match.
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, start=1)],
    }
    index.createIndex()
    return index


class Detector(Predictor):
    model: Ssd
    box_orientation: str | None = None  # of the boxes that `open_validation` reads
    _ground_truth: DetectionDataset  # of the validation examples last opened

    def __init__(self, facts: dict[str, Any], device: torch.device) -> None:
        self.facts, self.side, self._device = facts, facts["image_shape"][-1], device
        self.model = Ssd(facts).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.anchors = self.model.anchors.to(device)
        self.normalize = Normalizer.from_facts(facts, device)
        self._drawings: set[Path] = set()

    def run(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        offsets, scores = self.model(self.normalize(pixels))
        return offsets, scores

    def examples_of(self, source: DetectionDataset, *, skip_corrupt: bool) -> Examples:
        if source.is_coco and find_spec("pycocotools") is None:
            raise InputError("COCO data is scored by pycocotools. Install it with `pip install 'paceline[detect]'`.")
        self._ground_truth = source

        def load(position: int) -> Example:
            return whole_view(source.image(position), self.side), torch.tensor(position)

        blank = torch.zeros(self.side, self.side, 3, dtype=torch.uint8), torch.tensor(SKIPPED)
        return MaskCorrupt(len(source), load, skip_corrupt, blank)

    def open_validation(self, path: Path, *, skip_corrupt: bool) -> Examples:
        source = open_detection_dataset(
            path, class_names=self.facts["class_names"], box_orientation=self.box_orientation
        )
        if source.anomalies:
            print_progress(f"In --data-val, {source.anomalies}")
        return self.examples_of(source, skip_corrupt=skip_corrupt)

    def evaluate_batch(self, batch: Batch) -> list[Any]:
        pixels, positions = batch
        pairs = zip(positions.tolist(), self._detect(pixels), strict=True)
        return [[position, rows.round(decimals=_DIGITS).tolist()] for position, rows in pairs if position != SKIPPED]

    def score(self, results: list[Any]) -> dict[str, float]:
        """The images are put back in their own order, which decides between equal scores."""
        ground_truth, names = self._ground_truth, self.facts["class_names"]
        evaluated = [
            (ground_truth.objects(position), _scaled(rows, ground_truth.sizes[position]))
            for position, rows in sorted(results)
        ]
        if all((objects.difficult | objects.crowd).all() for objects, _ in evaluated):
            raise InputError("--data-val has no box to score. It needs one that is neither difficult nor a crowd.")
        if ground_truth.is_coco:
            precisions_by_name = coco_precisions(evaluated, len(names))
            return {"map": precisions_by_name["map_coco"]} | precisions_by_name
        precisions = voc_precisions(evaluated)
        area, eleven_point = np.mean(list(precisions.values()), axis=0).tolist()
        which = ("area", "11-point").index(self.facts["voc_metric"])
        by_class = {f"ap/{names[number]}": precision[which] for number, precision in precisions.items()}
        return {"map": (area, eleven_point)[which], "map_area": area, "map_11_point": eleven_point} | by_class

    def predict(self, path: Path, options: PredictOptions) -> str:
        image, names = open_image(path), self.facts["class_names"]
        (rows,) = self._detect(whole_view(image, self.side)[None].to(self._device))
        found = _scaled(rows[rows[:, 5] >= options.min_score].tolist(), image.size)
        draw_detections(image, found, names, drawing := self._name_drawing(path, options.out))
        boxes = found.corners.tolist()
        if options.box_orientation == "stored":
            boxes = list(map(ImageHeader(image.stored_size, image.orientation).to_stored, boxes))
        return str(drawing) + "".join(
            f"\t{names[number]}\t{score:.4f}\t{','.join(f'{edge:.1f}' for edge in corners)}"
            for corners, number, score in zip(boxes, found.classes, found.scores, strict=True)
        )

    def _detect(self, pixels: Tensor) -> list[Tensor]:
        """For each image, the best first: corners as fractions of it, class and score."""
        return [self._choose(offsets, scores) for offsets, scores in zip(*self.run(pixels), strict=True)]

    def _choose(self, offsets: Tensor, scores: Tensor) -> Tensor:
        probabilities, anchors = scores.softmax(dim=1).T[1:].topk(min(_CANDIDATES_PER_CLASS, len(scores)))
        classes, places = (probabilities > _MIN_SCORE).nonzero(as_tuple=True)
        probabilities, anchors = probabilities[classes, places], anchors[classes, places]
        corners = (decode_boxes(offsets[anchors], self.anchors[anchors]) / self.side).clamp_(0, 1)
        kept = batched_nms(corners, probabilities, classes, _NMS_IOU)[:_MAX_DETECTIONS]
        return torch.column_stack([corners, classes, probabilities])[kept].double().cpu()

    def _name_drawing(self, path: Path, folder: Path) -> Path:
        """Images from different folders may share a name."""
        names = (folder / f"{path.stem}{f'-{copy}' * (copy > 1)}.boxes.jpg" for copy in itertools.count(1))
        self._drawings.add(free := next(name for name in names if name not in self._drawings))
        return free


def _scaled(rows: list[list[float]], size: Any) -> Detections:
    table = np.array(rows).reshape(-1, 6)
    return Detections(table[:, :4] * np.tile(size, 2), table[:, 4].astype(np.int64), table[:, 5])


def draw_detections(image: EncodedImage, found: Detections, class_names: Sequence[str], path: Path) -> None:
    canvas = to_rgb(image.decode()).copy()
    drawing, width = ImageDraw.Draw(canvas), max(1, min(canvas.size) // 200)
    font = ImageFont.load_default(max(10, 7 * width))
    for corners, number, score in reversed(list(zip(*(column.tolist() for column in found), strict=True))):
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.6, 1))
        caption, place = f"{class_names[number]} {score:.2f}", (corners[0] + width, corners[1] + width)
        drawing.rectangle(corners, outline=colour, width=width)
        drawing.rectangle(drawing.textbbox(place, caption, font, "lt"), fill=colour)
        drawing.text(place, caption, "black", font, "lt")
    with replacing(path, fix="Name another folder with --out.") as (file,):
        canvas.save(file, "JPEG", quality=92)
