from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

from paceline.data.images import CorruptDataError, EncodedImage
from paceline.data.images.dataset import open_image_dataset
from paceline.data.loading import TrainingOrder, load_batches, validation_batches
from paceline.errors import InputError
from paceline.recipes.classify import Augmentation
from paceline.recipes.classify.transforms import (
    centre_fraction,
    prepare_file,
    random_colours,
    random_view,
    shift_hls,
    training_examples,
    validation_examples,
)
from paceline.recipes.task import SKIPPED, Normalizer
from tests.support.images import blotches, encode, make_tree

CPU = torch.device("cpu")
SMALL, IMAGENET = (3, 24, 32), (3, 224, 224)
EVERYTHING = Augmentation(use_imagenet_data_augmentation=True, max_random_rotate_angle=20, pad_size=2, max_random_h=9)

# In the ramps, red tells a pixel's column and green its row.
y, x = np.mgrid[:48, :64]
LARGE = np.dstack([4 * x, 5 * y, 0 * x + 255])
FITTING = np.dstack([8 * x, 10 * y, 0 * x + 255])[:24, :32]
HALVES = np.where(x[:24, :32, None] < 16, [170, 110, 60], [60, 40, 130])

# The means and deviations of two pixels over 1,500 images from MXNet 1.9.1's ImageRecordIter.
FROM_MXNET = [
    (LARGE, {"random_crop": True}, [80, 80, 255, 172, 155, 255], [37.5, 36.1, 0.0, 37.5, 36.1, 0.0]),
    (
        FITTING,
        {"random_crop": True, "pad_size": 4, "fill_value": 30},
        [32, 40, 255, 216, 190, 255],
        [20.4, 25.9, 0.0, 20.4, 25.9, 0.0],
    ),
    (
        LARGE,
        {"min_crop_size": 16, "max_crop_size": 40},
        [85, 72, 255, 165, 160, 255],
        [10.5, 11.6, 0.0, 10.5, 11.3, 0.0],
    ),
    (
        LARGE,
        {"min_crop_size": 16, "max_crop_size": 40, "random_crop": True},
        [88, 74, 255, 168, 161, 255],
        [45.8, 33.5, 0.0, 45.5, 33.6, 0.0],
    ),
    (LARGE, {"random_resized_crop": True}, [73, 65, 255, 177, 173, 255], [39.8, 29.0, 0.0, 39.6, 27.8, 0.0]),
    (
        LARGE,
        {
            "random_resized_crop": True,
            "min_random_area": 0.1,
            "max_random_area": 0.3,
            "min_random_aspect_ratio": 1.5,
            "max_random_aspect_ratio": 2,
        },
        [89, 79, 255, 163, 158, 255],
        [48.0, 38.6, 0.0, 47.6, 37.6, 0.0],
    ),
    (FITTING, {"max_random_rotate_angle": 40}, [47, 71, 234, 204, 169, 239], [38.7, 42.1, 44.4, 32.7, 37.3, 38.3]),
    (FITTING, {"max_random_shear_ratio": 0.4}, [32, 40, 255, 217, 190, 255], [14.9, 0.0, 0.0, 13.1, 0.0, 0.0]),
    (FITTING, {"max_random_aspect_ratio": 0.4}, [32, 38, 255, 216, 192, 255], [11.0, 10.4, 0.0, 10.1, 9.1, 0.0]),
    (
        LARGE,
        {"random_crop": True, "min_random_scale": 0.3, "max_random_scale": 1.5},
        [66, 69, 255, 179, 161, 255],
        [40.1, 36.5, 0.0, 39.3, 34.2, 0.0],
    ),
    (HALVES, {"brightness": 0.4}, [169, 109, 60, 60, 40, 129], [39.1, 25.3, 13.8, 13.8, 9.2, 29.9]),
    (HALVES, {"contrast": 0.4}, [169, 110, 60, 60, 40, 130], [19.2, 5.6, 5.8, 5.8, 10.3, 10.1]),
    (HALVES, {"pca_noise": 0.1}, [170, 110, 60, 60, 40, 130], [3.1, 3.2, 3.2, 3.1, 3.2, 3.2]),
    (HALVES, {"max_random_h": 36}, [165, 113, 60, 72, 52, 129], [12.8, 43.7, 0.0, 33.6, 20.2, 4.5]),
    (HALVES, {"max_random_s": 50}, [170, 111, 60, 61, 40, 130], [10.8, 0.8, 10.8, 4.3, 8.0, 8.0]),
    (HALVES, {"max_random_l": 50}, [164, 111, 64, 60, 40, 129], [28.7, 23.2, 19.5, 17.0, 11.2, 35.9]),
]


def augmented(pixels, flags, count):
    image, random = EncodedImage(encode(Image.fromarray(pixels.astype(np.uint8))), "here"), Random(0)
    flags = Augmentation(**flags).resolved(SMALL)
    return np.stack([random_colours(random_view(image, (32, 24), flags, random), flags, random) for _ in range(count)])


def load(examples, samples, processes=0):
    with load_batches(examples, samples, processes=processes, device=CPU) as batches:
        return list(batches)


@pytest.fixture
def folder(tmp_path):
    make_tree(tmp_path, {f"{n % 3}/{n}.jpg": encode(blotches(50, 40, seed=n), "JPEG") for n in range(9)})
    return tmp_path


@pytest.mark.parametrize(
    ("pixels", "flags", "means", "deviations"), FROM_MXNET, ids=[",".join(c[1]) for c in FROM_MXNET]
)
def test_each_flag_varies_an_image_as_in_mxnet(pixels, flags, means, deviations):
    probes = augmented(pixels, flags, 600)[:, [4, 19], [4, 27]].reshape(-1, 6)
    assert (np.abs(probes.mean(axis=0) - means) < 2 + 0.15 * np.array(deviations)).all()
    np.testing.assert_allclose(probes.std(axis=0), deviations, rtol=0.2, atol=1)


def test_saturation_is_torchvisions():
    # MXNet's gray has red and blue mixed up.
    original = Image.fromarray(HALVES.astype(np.uint8))
    found = augmented(HALVES, {"saturation": 0.4}, 200)
    for factor, choose in [(0.6, np.argmin), (1.4, np.argmax)]:
        extreme = found[choose(found[:, 0, 0, 0])]
        np.testing.assert_allclose(extreme, np.asarray(functional.adjust_saturation(original, factor), int), atol=2)


def test_hue_lightness_and_saturation_give_back_any_colour():
    planes = np.random.default_rng(0).choice([0, 1, 60, 128, 200, 255], (3, 40, 40)).astype(np.float32)
    np.testing.assert_allclose(shift_hls(planes, 0, 0, 0), planes, atol=0.01)


def test_the_preset_does_what_mxnet_intended_unless_a_flag_says_otherwise():
    found = Augmentation(use_imagenet_data_augmentation=True, contrast=0).resolved(SMALL)
    assert found.random_resized_crop and found.random_mirror
    assert (found.areas, found.aspect_ratios) == ((0.08, 1), (3 / 4, 4 / 3))
    assert (found.brightness, found.contrast, found.saturation, found.pca_noise) == (0.4, 0, 0.4, 0.1)
    assert found.resolved(SMALL) == found


@pytest.mark.parametrize(
    ("flags", "shape", "acting", "fraction"),
    [
        ({}, SMALL, "no augmentation", 1),
        ({}, IMAGENET, "--random-mirror 1 --random-resized-crop 1 --min-random-area 0.08", 0.875),
        ({"random_crop": True}, IMAGENET, "--random-mirror 1 --random-crop 1", 0.875),
        ({"random_crop": True, "pad_size": 4}, SMALL, "--random-crop 1 --pad-size 4", 1),
        ({"random_resized_crop": False, "random_mirror": False, "min_random_area": 1}, IMAGENET, "--min-random", 1),
    ],
)
def test_defaults_suit_the_size_of_the_images(flags, shape, acting, fraction):
    assert str(Augmentation(**flags).resolved(shape)).startswith(acting)
    assert centre_fraction(Augmentation(**flags), shape) == fraction


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"random_resized_crop": True, "random_crop": True}, "--random-crop 1 conflicts with"),
        ({"random_resized_crop": True, "min_random_scale": 0.5}, "--min-random-scale 0.5 conflicts with"),
        ({"min_random_area": 0.5}, "--min-random-area 0.5 needs --random-resized-crop 1"),
        ({"max_crop_size": 20}, "Give both"),
        ({"min_crop_size": 20}, "--min-crop-size 20 is above --max-crop-size -1"),
        ({"min_random_scale": 2}, "--min-random-scale 2 is above --max-random-scale 1"),
        ({"max_random_aspect_ratio": 1.33}, "a distance from 1"),
        ({"min_random_aspect_ratio": 0.75}, "Give both"),
    ],
)
def test_flags_that_cannot_act_are_refused(flags, complaint):
    with pytest.raises(InputError, match=complaint):
        Augmentation(**flags).resolved(SMALL)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (31, 23)])
def test_images_of_any_shape_survive_any_flags(size):
    pixels = np.full((*size, 3), 127)
    extremes = [
        {"random_resized_crop": True, "max_random_shear_ratio": 10},
        {"random_crop": True, "pad_size": 100, "min_random_scale": 0.01, "max_random_scale": 0.02},
        {"min_random_scale": 100, "max_random_scale": 100, "max_random_rotate_angle": 360},
        {"min_crop_size": 1, "max_crop_size": 5000},
    ]
    for flags in extremes:
        np.testing.assert_array_equal(augmented(pixels, flags, 10), np.full((10, 24, 32, 3), 127))


def test_about_half_of_the_images_are_mirrored(folder):
    examples = training_examples(
        open_image_dataset(folder, None), SMALL, Augmentation(random_mirror=True), skip_corrupt=False
    )
    plain = prepare_file(folder / "0/0.jpg", SMALL, 1.0)
    found = [pixels[0] for pixels, _ in load(examples, TrainingOrder(1, 1, 1, 0).batches(0, range(60)))]
    mirrored = sum(torch.equal(pixels, plain.flip(1)) for pixels in found)
    assert 20 < mirrored < 40
    assert sum(torch.equal(pixels, plain) for pixels in found) == 60 - mirrored


def test_validation_sees_torchvisions_centre_crop(tmp_path):
    photo = blotches(500, 375)
    photo.save(tmp_path / "photo.png")
    expected = functional.pil_to_tensor(functional.center_crop(functional.resize(photo, 256), 224))
    found = prepare_file(tmp_path / "photo.png", IMAGENET, 224 / 256)
    assert (found.permute(2, 0, 1).float() - expected).abs().mean() < 1.5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_bytes_are_normalised_as_torchvision_would(device, layout):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    pixels, mean, std = (
        torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8, device=device),
        [120, 110, 100],
        [58, 57, 56],
    )
    found = Normalizer(torch.device(device), mean, std, layout == torch.channels_last)(pixels)
    torch.testing.assert_close(found, functional.normalize(pixels.permute(0, 3, 1, 2).float(), mean, std))
    assert found.is_contiguous(memory_format=layout)


def test_a_run_with_a_corrupt_image_resumes_exactly_on_other_workers(folder, capfd):
    (folder / "1/4.jpg").write_bytes((folder / "1/4.jpg").read_bytes()[:-50])
    examples = training_examples(open_image_dataset(folder, None), SMALL, EVERYTHING, skip_corrupt=True)
    order = TrainingOrder(9, global_batch_size=5, world_size=1, seed=3)
    unbroken = load(examples, order.batches(0, range(6)))
    assert [len(classes) for _, classes in unbroken] == [5] * 6
    assert capfd.readouterr().err.count("1/4.jpg cannot be decoded") == 1

    shares = [load(examples, replace(order, world_size=2).batches(rank, range(1, 6)), processes=2) for rank in (0, 1)]
    resumed = [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*shares, strict=True)]
    torch.testing.assert_close(resumed, unbroken[1:], rtol=0, atol=0)


def test_a_replacement_brings_its_own_class(tmp_path):
    make_tree(tmp_path, {"a/1.png": b"junk", "b/1.png": encode(Image.new("L", (4, 4), 9))})
    examples = training_examples(open_image_dataset(tmp_path, None), SMALL, Augmentation(), skip_corrupt=True)
    pixels, label = examples[0]
    assert (pixels.unique().tolist(), label) == ([9], 1)

    (tmp_path / "b/1.png").write_bytes(b"junk")
    with pytest.raises(InputError, match="100 examples in a row are corrupt"):
        examples[0]


def test_a_corrupt_image_stops_the_run_or_is_not_scored(folder):
    (folder / "1/4.jpg").write_bytes(b"")
    source = open_image_dataset(folder, None)
    for strict in (
        training_examples(source, SMALL, Augmentation(), skip_corrupt=False),
        validation_examples(source, SMALL, 1.0, skip_corrupt=False),
    ):
        with pytest.raises(
            CorruptDataError, match=r"1/4\.jpg is not an image: its 0 bytes start with b''\. Replace it, [^.]*\.$"
        ):
            load(strict, validation_batches(9, 9, 0, 1), processes=1)
    lenient = validation_examples(source, SMALL, 1.0, skip_corrupt=True)
    ((_, classes),) = load(lenient, validation_batches(9, 9, 0, 1))
    assert classes.tolist() == [0, 0, 0, 1, SKIPPED, 1, 2, 2, 2]
