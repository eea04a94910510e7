"""Video classification as a task for the training loop. The network sees one frame from each segment of a clip."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.data.images import Box, Pixels
from paceline.data.loading import Batch, Example, Examples
from paceline.data.video import Frame, open_clip
from paceline.data.video.dataset import ClipDataset, open_clip_dataset, require_same_numbers
from paceline.errors import InputError
from paceline.recipes import PredictOptions
from paceline.recipes.classify import network
from paceline.recipes.classify.task import ClassifierBase, fingerprint, noise
from paceline.recipes.task import SKIPPED, MaskCorrupt, Multipliers, ReplaceCorrupt, Task, resize
from paceline.recipes.video import VideoOptions, reason_not_to_mirror
from paceline.recipes.video.tsm import TSM

Size = tuple[int, int]
"""Width and height."""

_SCALES = (1, 0.875, 0.75, 0.66)
# A window's width and height differ by at most one step, which bounds the distortion.
_TRAINING_SCALES = [(across, down) for i, across in enumerate(_SCALES) for down in _SCALES[max(i - 1, 0) : i + 2]]

_UCF101_CLASSES, _UCF101_CLIPS = 101, 9537
_HEAD = {"fc.weight": Multipliers(lr=5.0, wd=1.0), "fc.bias": Multipliers(lr=10.0, wd=0.0)}


class Window(NamedTuple):
    """By default the centre 224 of 256."""

    scales: tuple[float, float] = (0.875, 0.875)
    """Its width and height, as shares of the largest window that has the network's shape."""

    place: tuple[float, float] = (0.5, 0.5)
    """The shares of the spare room that lie to its left and above it."""

    mirrored: bool = False

    def show(self, frame: Frame, size: Size) -> Pixels:
        zoom = min(np.divide(frame.size, size))
        sides = np.maximum(np.rint(zoom * np.multiply(size, self.scales)), 1)
        corner = np.rint((frame.size - sides) * self.place)
        pixels = resize(frame.crop(Box(*map(int, (*corner, *(corner + sides)))), size), size)
        return pixels[:, ::-1] if self.mirrored else pixels


def segment_frames(length: int, num_segments: int, random: Random | None = None) -> list[int]:
    """A frame of each of a clip's equal parts: the middle one, or with `random` any. They never go back in time.

    Parts share a frame only if the clip is too short, and it is then stretched evenly.
    """
    if random is None or length < num_segments:
        return [(2 * segment + 1) * length // (2 * num_segments) for segment in range(num_segments)]
    starts = [segment * length // num_segments for segment in range(num_segments + 1)]
    return [random.randrange(start, end) for start, end in pairwise(starts)]


class FrameSampler(NamedTuple):
    """Makes bytes of shape [segments, height, width, 3], and holds one frame of full size at a time."""

    num_segments: int
    size: Size

    def centre_view(self, path: Path) -> Tensor:
        return self._view(path, Window(), None)

    def random_view(self, path: Path, random: Random, *, may_mirror: bool) -> Tensor:
        place, mirrored = (random.random(), random.random()), random.random() < 0.5 and may_mirror
        return self._view(path, Window(random.choice(_TRAINING_SCALES), place, mirrored), random)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.num_segments, *self.size[::-1], 3

    def _view(self, path: Path, window: Window, random: Random | None) -> Tensor:
        with open_clip(path) as clip:
            frames = clip.frames(segment_frames(len(clip), self.num_segments, random))
            return torch.from_numpy(np.stack([window.show(frame, self.size) for frame in frames]))


class ClipClassifier(ClassifierBase):
    model: TSM
    input_description = "a video file, or of a folder of frames"

    def __init__(self, facts: dict[str, Any], device: torch.device) -> None:
        super().__init__(TSM(facts["network"], **facts["arguments"]), facts, device)
        _, height, width = facts["image_shape"]
        self.sampler = FrameSampler(self.model.num_segments, (width, height))

    def examples_of(self, clips: ClipDataset, *, skip_corrupt: bool) -> Examples:
        if clips.class_names and not self.facts["class_names"]:
            raise InputError(
                f"{clips.source} gives its classes by name or by folder, but the training data had only numbers. "
                "Give a list with the same numbers, or put a classInd.txt, with lines of NUMBER NAME, beside each."
            )
        if (largest := clips.classes.max()) >= self.num_classes:
            raise InputError(
                f"{clips.source} has the label {largest}, but the model's {self.num_classes} classes count from 0. "
                "Correct the label, or train with a larger --num-classes."
            )

        def load(position: int) -> Example:
            return self.sampler.centre_view(clips.path(position)), torch.tensor(clips.classes[position])

        blank = torch.zeros(self.sampler.shape, dtype=torch.uint8), torch.tensor(SKIPPED)
        return MaskCorrupt(len(clips), load, skip_corrupt, blank)

    def open_validation(self, path: Path, *, skip_corrupt: bool) -> Examples:
        clips = open_clip_dataset(path, skip_missing=skip_corrupt, class_names=self.facts["class_names"])
        return self.examples_of(clips, skip_corrupt=skip_corrupt)

    def predict(self, path: Path, options: PredictOptions) -> str:
        return self.top_classes(self.sampler.centre_view(path))


class VideoClassification(Task):
    predictor: ClipClassifier

    def __init__(self, options: VideoOptions, device: torch.device, class_names: list[str] | None = None) -> None:
        self._options, skips = options, options.skip_corrupt
        train, val = _open_clips(options, class_names)
        num_classes = _count_classes(options, train, val)
        arguments = {"num_segments": options.num_segments, "temporal_shift": options.temporal_shift}
        facts = network.IMAGENET_NORMALIZATION | {
            "task": "video",
            "network": options.resnet,
            "arguments": {"num_classes": num_classes} | arguments,
            "partial_bn": options.freezes_batch_norms,  # it decides what the optimizer holds, so a resume must keep it
            "image_shape": options.image_shape,
            "class_names": train.class_names if train else None,
        }
        self.predictor = ClipClassifier(facts, device)
        model, sampler = self.predictor.model, self.predictor.sampler
        model.dropout.p = options.dropout
        if options.freezes_batch_norms:
            model.freeze_later_batch_norms()

        if train:
            may_mirror = options.random_mirror is not False
            if options.random_mirror is None and (reason := reason_not_to_mirror(train.class_names)):
                may_mirror = False
                self.notes = [f"{reason}, so no clip is flipped. Pass --random-mirror 1 if a flip changes no class."]
            self.training_set: Examples = ReplaceCorrupt(
                len(train), partial(_augmented, train, sampler, may_mirror), skips
            )
            data = f"{len(train)} clips, validating on {len(val or ())}"
        else:
            self.training_set = noise(options.num_examples or _UCF101_CLIPS, sampler.shape, num_classes)
            data = "one batch of noise"
        self.validation_set = self.predictor.examples_of(val, skip_corrupt=skips) if val else None
        self.summary = (
            f"Training {'TSM' if options.temporal_shift else 'TSN'} on {options.resnet} for {num_classes} classes on "
            f"{data}; {options.num_segments} segments; {'partial' if options.freezes_batch_norms else 'full'} BatchNorm"
        )
        self.metric_names = ["loss", *self.predictor.metrics]
        self.data_facts = {"--data-train": fingerprint(train, "clips"), "--data-val": fingerprint(val, "clips")}

    def load_pretrained(self) -> str:
        origin, _, weights = network.download(
            {"library": "timm", "network": self._options.timm_name, "arguments": {"num_classes": 0}}
        )
        self.predictor.model.load_state_dict(self.predictor.model.state_dict() | weights)
        return f"Loaded the weights of {origin}, with a new head"

    def convert_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The authors' code wraps the ResNet and each shifted convolution, and has its own name for the head."""
        return {
            name.removeprefix("base_model.").removeprefix("new_").replace(".conv1.net.", ".conv1."): tensor
            for name, tensor in tensors.items()
        }

    def check_batch_size(self, examples: int) -> None:
        if examples * self._options.num_segments == 1:
            network.check_input_fits(self.predictor.model, self._options.resnet, 1, self._options.image_shape)

    def multipliers(self, name: str, parameter: nn.Parameter) -> Multipliers:
        return _HEAD.get(name, super().multipliers(name, parameter))

    def reset_head(self) -> set[str]:
        return set(_HEAD)  # it starts tiny in any case

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {name: values.mean() for name, values in self.predictor.measure(batch).items()}


def _augmented(clips: ClipDataset, sampler: FrameSampler, may_mirror: bool, position: int) -> Example:
    random = Random(torch.initial_seed())  # the sample's seed
    pixels = sampler.random_view(clips.path(position), random, may_mirror=may_mirror)
    return pixels, torch.tensor(clips.classes[position])


def _open_clips(options: VideoOptions, names: list[str] | None) -> tuple[ClipDataset | None, ClipDataset | None]:
    if options.benchmark or options.data_train is None:
        return None, None
    train = open_clip_dataset(options.data_train, skip_missing=options.skip_corrupt, class_names=names)
    if options.data_val is None:
        return train, None
    val = open_clip_dataset(options.data_val, skip_missing=options.skip_corrupt, class_names=train.class_names)
    if not (train.class_names or val.class_names):
        require_same_numbers(train, val)
    return train, val


def _count_classes(options: VideoOptions, train: ClipDataset | None, val: ClipDataset | None) -> int:
    if train is None:
        return options.num_classes or _UCF101_CLASSES
    found = len(train.class_names or ()) or max(int(clips.classes.max()) for clips in (train, val) if clips) + 1
    if options.num_classes and options.num_classes < found:
        counted = "" if train.class_names else ", counting from 0"
        raise InputError(
            f"the data has {found} classes{counted}, but --num-classes is {options.num_classes}. "
            "Raise --num-classes, or omit it to take it from the data."
        )
    if (options.num_classes or found) < 2:
        raise InputError(f"{train.source} has only one class, but classification needs at least two.")
    return options.num_classes or found
