"""Turns an image with boxes into the network's input, with SSD's augmentation.

The window is chosen from the boxes alone, so no canvas is drawn at the image's full size.
"""

from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.boxes import DetectionDataset
from paceline.data.images import Box, EncodedImage, Pixels
from paceline.data.loading import Example, Examples
from paceline.recipes.classify import Augmentation
from paceline.recipes.classify.transforms import random_colours
from paceline.recipes.task import ReplaceCorrupt, resize

_BOXES_IN_NOISE = 8

Fractions = NDArray[np.float64]
"""Left, top, right and bottom along the last axis, as fractions of an image."""

_MEAN_COLOUR = (124, 116, 104)
_JITTERS: dict[str, Any] = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5, "max_random_h": 18}
_MAX_ZOOM_OUT = 4
_MIN_IOUS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.0)
_TRIES = 50
_MIN_CROP, _MAX_ASPECT = 0.3, 2


def training_examples(source: DetectionDataset, side: int, *, skip_corrupt: bool = False) -> Examples:
    """Pixels, boxes in pixels, and labels from 1. A last row of zeros gives every image at least one."""

    def load(position: int) -> Example:
        objects = source.objects(position)
        boxes = (objects.corners[~objects.crowd] / np.tile(source.sizes[position], 2)).clip(0, 1)
        pixels, moved, shown = random_view(source.image(position), boxes, side, torch.initial_seed())
        corners = (moved * side).astype(np.float32)
        shown &= (corners[:, 2:] > corners[:, :2]).all(axis=1)  # rounding can take a sliver's last area
        return (
            torch.from_numpy(pixels),
            torch.from_numpy(np.pad(corners[shown], [(0, 1), (0, 0)])),
            torch.from_numpy(np.pad(objects.classes[~objects.crowd][shown] + 1, (0, 1))),
        )

    return ReplaceCorrupt(len(source), load, skip_corrupt)


def noise_example(side: int, num_classes: int) -> Example:
    corners, sides = torch.rand(2, _BOXES_IN_NOISE, 2) * (side / 2 - 1) + 1
    pixels = torch.randint(256, (side, side, 3), dtype=torch.uint8)
    return pixels, torch.cat([corners, corners + sides], dim=1), torch.randint(num_classes, (_BOXES_IN_NOISE,)) + 1


def random_view(
    image: EncodedImage, boxes: Fractions, side: int, seed: int
) -> tuple[Pixels, Fractions, NDArray[np.bool_]]:
    """A square of pixels, where in it the boxes lie, and which of them it shows."""
    random = np.random.default_rng(seed)
    window = _random_crop(_random_canvas(random), boxes, random)
    pixels = _render(image, window, side, random)
    moved = ((boxes - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)).clip(0, 1)
    if random.random() < 0.5:
        pixels, moved = pixels[:, ::-1].copy(), np.abs([1, 0, 1, 0] - moved[:, [2, 1, 0, 3]])
    return pixels, moved, _are_centred_in(window[None], boxes)[0]


def whole_view(image: EncodedImage, side: int) -> Tensor:
    return torch.from_numpy(resize(image.crop(Box(0, 0, *image.size), (side, side)), (side, side)))


def _random_canvas(random: np.random.Generator) -> Fractions:
    zoom = random.uniform(1, _MAX_ZOOM_OUT) if random.random() < 0.5 else 1
    corner = (1 - zoom) * random.random(2)
    return np.concatenate([corner, corner + zoom])


def _random_crop(canvas: Fractions, boxes: Fractions, random: np.random.Generator) -> Fractions:
    """Each least overlap offers its first crop that meets it. One of those is taken, or the whole canvas."""
    shape = len(_MIN_IOUS) * _TRIES, 1
    scales = random.uniform(_MIN_CROP, 1, shape)
    aspects = random.uniform(np.maximum(1 / _MAX_ASPECT, scales**2), np.minimum(_MAX_ASPECT, scales**-2))
    room = canvas[2:] - canvas[:2]
    sides = room * scales * aspects ** [0.5, -0.5]
    corners = canvas[:2] + (room - sides) * random.random(sides.shape)
    crops = np.hstack([corners, corners + sides])

    shared = (np.minimum(crops[:, None, 2:], boxes[:, 2:]) - np.maximum(crops[:, None, :2], boxes[:, :2])).clip(0)
    shared_areas, box_areas = shared.prod(axis=2), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    overlaps = shared_areas / (sides.prod(axis=1, keepdims=True) + box_areas - shared_areas)
    best = np.where(_are_centred_in(crops, boxes), overlaps, -1).max(axis=1, initial=-1).reshape(-1, _TRIES)
    fits = best >= np.array(_MIN_IOUS)[:, None]
    offers = [canvas, *(crops[row * _TRIES + tries.argmax()] for row, tries in enumerate(fits) if tries.any())]
    return offers[random.integers(len(offers))]


def _are_centred_in(windows: Fractions, boxes: Fractions) -> NDArray[np.bool_]:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    inside: NDArray[np.bool_] = (windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])
    return inside[..., 0] & inside[..., 1]


def _render(image: EncodedImage, window: Fractions, side: int, random: np.random.Generator) -> Pixels:
    shown = window.clip(0, 1)
    source = _whole_pixels(shown, image.size)
    target = _whole_pixels((shown - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2), (side, side))
    jitters = Augmentation(**{name: strength for name, strength in _JITTERS.items() if random.random() < 0.5})
    part = resize(image.crop(source, target.size), target.size)
    pixels = np.full((side, side, 3), _MEAN_COLOUR, np.uint8)
    pixels[target.top : target.bottom, target.left : target.right] = random_colours(
        part, jitters, Random(random.random())
    )
    return pixels


def _whole_pixels(box: Fractions, size: tuple[int, int]) -> Box:
    left, top = np.minimum(np.rint(box[:2] * size), np.subtract(size, 1)).astype(int).tolist()
    right, bottom = np.rint(box[2:] * size).astype(int).tolist()
    return Box(left, top, max(right, left + 1), max(bottom, top + 1))
