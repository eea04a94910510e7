"""Detection as a task for the training loop."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import telemetry
from paceline.data.boxes import DetectionDataset, open_detection_dataset
from paceline.data.loading import Batch
from paceline.errors import InputError
from paceline.recipes.classify.network import IMAGENET_NORMALIZATION, download
from paceline.recipes.detect import DetectOptions, network
from paceline.recipes.detect.detector import Detector
from paceline.recipes.detect.network import NO_BOX, match_anchors, summed_losses
from paceline.recipes.detect.transforms import noise_example, training_examples
from paceline.recipes.task import LazyExamples, Task
from paceline.runtime import sitehook

_VOC_CLASSES, _VOC_IMAGES = 20, 16_551


class Detection(Task):
    predictor: Detector

    def __init__(self, options: DetectOptions, device: torch.device, class_names: list[str] | None = None) -> None:
        train, val = _open_images(options, class_names)
        names = train.class_names if train else _numbers(options.num_classes or _VOC_CLASSES)
        facts = network.describe(options.backbone, options.side, for_coco=bool(train and train.is_coco))
        facts |= {"task": "detect", "class_names": names, "voc_metric": options.voc_metric} | IMAGENET_NORMALIZATION
        self.predictor = Detector(facts, device)
        self.predictor.model.freezes_statistics = options.freeze_bn
        self._is_synchronous = not options.asynchronous
        self._counting: dist.Work | None = None

        if train:
            self.training_set = training_examples(train, options.side, skip_corrupt=options.skip_corrupt)
            data = f"{len(train)} images with {len(train.all_objects.classes)} boxes, validating on {len(val or ())}"
        else:
            count = options.num_examples or _VOC_IMAGES
            self.training_set = LazyExamples(count, lambda _: noise_example(options.side, len(names)))
            data = "one batch of noise"
        self.validation_set = self.predictor.examples_of(val, skip_corrupt=options.skip_corrupt) if val else None
        self.summary = (
            f"Training SSD{options.side} on {options.backbone}, with {len(self.predictor.anchors)} anchors, "
            f"for {len(names)} classes on {data}"
        )
        sources = {"--data-train": train, "--data-val": val}
        self.notes = [
            f"In {flag}, {source.anomalies}" for flag, source in sources.items() if source and source.anomalies
        ]
        if train and not (options.pretrained or options.weights or options.load_epoch):
            self.notes += ["The backbone starts from random weights. SSD learns far sooner with --pretrained."]
        self.metric_names = ["loss", "cross_entropy", "smooth_l1"]
        self.data_facts = {flag: source and source.fingerprint() for flag, source in sources.items()}

    def load_pretrained(self) -> str:
        origin, _, weights = download({"library": "timm", "network": self.predictor.facts["network"], "arguments": {}})
        self.predictor.model.load_state_dict(self.convert_weights(weights))
        return f"Loaded the backbone from {origin}"

    def convert_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        is_detector = any(name.startswith("backbone.") for name in tensors)
        return tensors if is_detector else self.predictor.model.with_backbone(tensors)

    def published_normalization(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """torchvision's SSD300 on VGG-16 was trained as in Caffe, on pixels that are not scaled."""
        is_whole_vgg_ssd = "backbone.scale_weight" in tensors
        return {"rgb_mean": [0.48235, 0.45882, 0.40784], "rgb_std": [1 / 255] * 3} if is_whole_vgg_ssd else {}

    def reset_head(self) -> set[str]:
        return {name for name in self.predictor.model.state_dict() if name.startswith("head.classification_head.")}

    def prepare(self, batch: Batch) -> Batch:
        """The loss is divided by the positives of the global batch, or else it would depend on how that is split."""
        _, boxes, labels = batch
        matches = match_anchors(boxes, labels, self.predictor.anchors)
        self._totals = torch.stack([(matches != NO_BOX).sum(), labels.new_full((), len(labels))])
        if self._is_synchronous:
            self._counting = dist.all_reduce(self._totals, async_op=True)
        return [*batch, matches]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        pixels, boxes, labels, matches = batch
        offsets, scores = self.predictor.run(pixels)
        class_loss, box_loss = summed_losses(offsets, scores, boxes, labels, matches, self.predictor.anchors)
        if self._counting is not None:
            with telemetry.waiting():
                self._counting.wait()
        positives, images = self._totals
        # The loop weighs each part by its share of the images.
        weight = images / len(pixels) / positives.clamp(min=1)
        return {
            "loss": (class_loss + box_loss) * weight,
            "cross_entropy": class_loss * weight,
            "smooth_l1": box_loss * weight,
        }


def _open_images(
    options: DetectOptions, names: list[str] | None
) -> tuple[DetectionDataset | None, DetectionDataset | None]:
    if options.benchmark or options.data_train is None:
        return None, None
    open_data = partial(open_detection_dataset, box_orientation=options.box_orientation)
    train = open_data(options.data_train, index=options.data_train_idx, class_names=names)
    found = len(train.class_names)
    if options.data_train.suffix.lower() == ".rec" and train.class_names == _numbers(found):  # the last may be missing
        train = replace(train, class_names=_numbers(max(found, options.num_classes or 0)))
    if options.num_classes not in (None, len(train.class_names)):
        raise InputError(
            f"--num-classes is {options.num_classes}, but {options.data_train} has {len(train.class_names)}, not "
            "counting the background. Remove the flag: the classes come from the data."
        )
    if options.data_val is None:
        return train, None
    return train, open_data(options.data_val, index=options.data_val_idx, class_names=train.class_names)


def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))


sitehook.declare_communication_code(__file__)
