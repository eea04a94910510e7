"""Turns a labelled image into the network's input, with MXNet's augmentation.

The order is warp, pad, crop, colour jitter, hue-lightness-saturation shift, PCA noise and mirror. The crop is chosen
first, so that only its pixels are computed. Colours use numpy, because torch's sums round differently with the number
of threads.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from paceline.data.images import Box, EncodedImage, Pixels, open_image, to_rgb
from paceline.data.images.dataset import ImageDataset
from paceline.data.loading import Example, Examples
from paceline.recipes.classify import Augmentation
from paceline.recipes.task import SKIPPED, MaskCorrupt, ReplaceCorrupt, resize

Size = tuple[int, int]
"""Width and height."""

_CROP_ATTEMPTS = 10

Planes = NDArray[np.float32]
"""Red, green and blue, one after another, from 0 to 255."""

# The principal components of ImageNet's pixels (Krizhevsky et al., 2012), as columns scaled by their eigenvalues.
_COMPONENTS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]) * np.array(
    [55.46, 4.794, 1.148]
)


class _Warp(NamedTuple):
    """Takes the image's centre to the centre of a canvas of `size`, and offsets from it through `matrix`."""

    matrix: NDArray[np.float64]
    size: Size


def centre_view(image: EncodedImage, size: Size, fraction: float) -> Pixels:
    """The largest centred window of the shape of `size`, narrowed to `fraction` of each side."""
    window = _centred(_fit(size, image.size, fraction), image.size)
    return resize(image.crop(window, size), size)


def random_view(image: EncodedImage, size: Size, flags: Augmentation, random: Random) -> Pixels:
    warp = _draw_warp(image.size, flags, random)
    (width, height), pad = warp.size if warp else image.size, flags.pad_size
    window = _draw_window((width + 2 * pad, height + 2 * pad), image.size, size, flags, random)
    if not (warp or pad):
        return resize(image.crop(window, size), size)

    left, top, right, bottom = (edge - pad for edge in window)
    inner = Box(max(left, 0), max(top, 0), min(right, width), min(bottom, height))
    pixels = np.full((bottom - top, right - left, 3), flags.fill_value, np.uint8)
    if min(inner.size) > 0:
        shown = _warped(image, warp, inner, flags.fill_value) if warp else image.crop(inner, inner.size)
        pixels[inner.top - top : inner.bottom - top, inner.left - left : inner.right - left] = shown
    return resize(pixels, size)


def _draw_warp(size: Size, flags: Augmentation, random: Random) -> _Warp | None:
    scales = flags.min_random_scale, flags.max_random_scale
    ratios = (1, 1) if flags.random_resized_crop else flags.aspect_ratios
    if not (flags.max_random_rotate_angle or flags.max_random_shear_ratio) and scales == ratios == (1, 1):
        return None
    shear = random.uniform(-flags.max_random_shear_ratio, flags.max_random_shear_ratio)
    angle = math.radians(random.randint(-flags.max_random_rotate_angle, flags.max_random_rotate_angle))
    scale, ratio = random.uniform(*scales), random.uniform(*ratios)
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    stretch = 2 * scale / (1 + ratio) * np.array([[1, shear * ratio], [0, ratio]])
    return _Warp(stretch @ rotation, (max(1, int(scale * size[0])), max(1, int(scale * size[1]))))


def _warped(image: EncodedImage, warp: _Warp, part: Box, fill: int) -> Pixels:
    back = np.linalg.inv(warp.matrix)
    origin = np.divide(image.size, 2) + back @ (part[:2] - np.divide(warp.size, 2))
    coefficients = np.column_stack([back, origin]).ravel().tolist()
    whole = to_rgb(image.decode())
    return np.asarray(
        whole.transform(
            part.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor=(fill,) * 3
        )
    )


def _draw_window(canvas: Size, original: Size, size: Size, flags: Augmentation, random: Random) -> Box:
    if flags.random_resized_crop and (drawn := _draw_area(canvas, flags, random)):
        return _anywhere(drawn, canvas, random)
    if flags.max_crop_size > 0:
        side = random.randint(flags.min_crop_size, flags.max_crop_size)
        wanted = side, side
    else:
        wanted = size if flags.random_crop else _fit(size, original)
    if wanted[0] > canvas[0] or wanted[1] > canvas[1]:
        wanted = _fit(wanted, canvas)
    return _anywhere(wanted, canvas, random) if flags.random_crop else _centred(wanted, canvas)


def _draw_area(canvas: Size, flags: Augmentation, random: Random) -> Size | None:
    for _ in range(_CROP_ATTEMPTS):
        area = canvas[0] * canvas[1] * random.uniform(*flags.areas)
        ratio = random.uniform(*flags.aspect_ratios) ** random.choice((1, -1))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= canvas[0] and 0 < height <= canvas[1]:
            return width, height
    return None


def _fit(shape: Size, canvas: Size, fraction: float = 1) -> Size:
    scale = fraction * min(canvas[0] / shape[0], canvas[1] / shape[1])
    return max(1, round(scale * shape[0])), max(1, round(scale * shape[1]))


def _centred(size: Size, canvas: Size) -> Box:
    left, top = (canvas[0] - size[0]) // 2, (canvas[1] - size[1]) // 2
    return Box(left, top, left + size[0], top + size[1])


def _anywhere(size: Size, canvas: Size, random: Random) -> Box:
    left, top = random.randint(0, canvas[0] - size[0]), random.randint(0, canvas[1] - size[1])
    return Box(left, top, left + size[0], top + size[1])


def random_colours(pixels: Pixels, flags: Augmentation, random: Random) -> Pixels:
    asked = (_brighten, flags.brightness), (_add_contrast, flags.contrast), (_saturate, flags.saturation)
    jitters = [(jitter, strength) for jitter, strength in asked if strength]
    shifts = flags.max_random_h, flags.max_random_l, flags.max_random_s
    if not (jitters or any(shifts) or flags.pca_noise):
        return pixels

    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    random.shuffle(jitters)
    for jitter, strength in jitters:
        jitter(planes, 1 + random.uniform(-strength, strength))
        planes.clip(0, 255, out=planes)
    if any(shifts):
        # MXNet's mix of two uniform draws, which makes the extremes rarer.
        planes = shift_hls(
            planes, *(int(most * (0.4 * random.random() + 1.6 * random.random() - 1)) for most in shifts)
        )
    if flags.pca_noise:
        noise = _COMPONENTS @ [random.gauss(0, flags.pca_noise) for _ in range(3)]
        planes += noise.astype(np.float32)[:, None, None]
    rounded = np.rint(planes, out=planes).clip(0, 255, out=planes).astype(np.uint8)
    return np.stack(tuple(rounded), axis=-1)


def shift_hls(planes: Planes, hue_shift: int, lightness_shift: int, saturation_shift: int) -> Planes:
    """In OpenCV's units: hue to 180 and the others to 255. As in MXNet, hue stops at its ends and does not wrap."""
    red, green, blue = planes
    high, low = planes.max(axis=0), planes.min(axis=0)
    chroma, lightness = high - low, (high + low) / 2
    saturation = chroma / np.maximum(_widest_chroma(lightness), 1e-6)
    step = 30 / np.maximum(chroma, 1e-6)
    hue = np.select(
        [high == red, high == green],
        [(green - blue) * step + (green < blue) * np.float32(180), (blue - red) * step + 60],
        (red - green) * step + 120,
    )

    hue = (hue + hue_shift).clip(0, 180)
    lightness = (lightness + lightness_shift).clip(0, 255)
    chroma = (saturation + saturation_shift / 255).clip(0, 1) * _widest_chroma(lightness)
    distance = np.abs(hue - np.array([0, 60, 120], np.float32)[:, None, None])  # from each primary's hue
    shifted: Planes = lightness + chroma * (1.5 - np.minimum(distance, 180 - distance) / 30).clip(-0.5, 0.5)
    return shifted


def _widest_chroma(lightness: NDArray[np.float32]) -> NDArray[np.float32]:
    return 255 - np.abs(2 * lightness - 255)


def _brighten(planes: Planes, factor: float) -> None:
    planes *= factor


def _add_contrast(planes: Planes, factor: float) -> None:
    gray = _gray(planes.mean(axis=(1, 2)))
    planes *= factor
    planes += (1 - factor) * gray


def _saturate(planes: Planes, factor: float) -> None:
    gray = _gray(planes)
    planes *= factor
    planes += (1 - factor) * gray


def _gray(planes: Planes) -> NDArray[np.float32]:
    gray: NDArray[np.float32] = 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]
    return gray


def training_examples(
    source: ImageDataset, image_shape: Sequence[int], augmentation: Augmentation, *, skip_corrupt: bool
) -> Examples:
    """Bytes of shape [height, width, 3], and a class. A skipped image is replaced, as by `ReplaceCorrupt`."""
    size, flags = _size(image_shape), augmentation.resolved(image_shape)

    def load(position: int) -> Example:
        random = Random(torch.initial_seed())  # the sample's seed
        view = random_view(source.image(position), size, flags, random)
        pixels = torch.from_numpy(random_colours(view, flags, random))
        return pixels.flip(1) if flags.random_mirror and random.random() < 0.5 else pixels, _class_of(source, position)

    return ReplaceCorrupt(len(source), load, skip_corrupt)


def validation_examples(
    source: ImageDataset, image_shape: Sequence[int], centre_fraction: float, *, skip_corrupt: bool
) -> Examples:
    """As for training, but nothing is random, and a skipped image is black and has the class `SKIPPED`."""

    def load(position: int) -> Example:
        pixels = centre_view(source.image(position), _size(image_shape), centre_fraction)
        return torch.from_numpy(pixels), _class_of(source, position)

    blank = torch.zeros(*image_shape[1:], 3, dtype=torch.uint8), torch.tensor(SKIPPED)
    return MaskCorrupt(len(source), load, skip_corrupt, blank)


def prepare_file(path: Path, image_shape: Sequence[int], centre_fraction: float) -> Tensor:
    """The bytes that validation would make of this image."""
    return torch.from_numpy(centre_view(open_image(path), _size(image_shape), centre_fraction))


def centre_fraction(augmentation: Augmentation, image_shape: Sequence[int]) -> float:
    # Crops enlarge what they show, so a network trained on them is tested on the centre 224 of 256. A crop from a
    # padded image only shifts it.
    flags = augmentation.resolved(image_shape)
    crops = flags.random_crop or flags.max_crop_size > 0
    return 224 / 256 if flags.random_resized_crop or (crops and not flags.pad_size) else 1.0


def _class_of(source: ImageDataset, position: int) -> Tensor:
    return torch.from_numpy(source.classes[position, ...])


def _size(image_shape: Sequence[int]) -> Size:
    _, height, width = image_shape
    return width, height
