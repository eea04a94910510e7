import struct
from io import BytesIO
from random import Random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from paceline.data.images import EXTENSIONS, Box, CorruptDataError, EncodedImage
from paceline.recipes.task import resize
from tests.support import needs
from tests.support.images import blotches, encode, whole

pytestmark = pytest.mark.filterwarnings("error")
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 83, 3), np.uint8))
JPEG = encode(NOISE, "JPEG")


def pillow(data):
    return ImageOps.exif_transpose(Image.open(BytesIO(data))).convert("RGB")


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def claiming(width, height):
    return JPEG.replace(struct.pack(">HH", 61, 83), struct.pack(">HH", height, width), 1)


def difference(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(int) - np.asarray(theirs))


@pytest.mark.parametrize(
    ("data", "rgb"),
    [
        (encode(Image.new("RGBA", (2, 2), (10, 20, 30, 0))), (10, 20, 30)),
        (encode(Image.new("LA", (2, 2), (10, 0))), (10, 10, 10)),
        (encode(Image.new("L", (2, 2), 77), "JPEG"), (77, 77, 77)),
        (encode(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (encode(Image.new("I;16", (2, 2), 100 * 257)), (100, 100, 100)),
        (encode(Image.new("I;16B", (2, 2), 100 * 257), "TIFF"), (100, 100, 100)),
        (encode(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode(Image.new("P", (2, 2), (10, 20, 30)), transparency=b"\x80"), (132, 137, 142)),
        (encode(Image.new("L", (2, 2), 77), "JPEG", exif=b"Exif\0\0junk junk"), (77, 77, 77)),
        (encode(Image.new("L", (2, 2), 77), "JPEG") + b"a trailer", (77, 77, 77)),
    ],
    ids=["rgba", "gray alpha", "gray", "1-bit", "16-bit", "big-endian", "cmyk", "palette", "bad exif", "trailer"],
)
def test_colours_survive_conversion(data, rgb):
    assert tuple(whole(EncodedImage(data, "here"))[0, 0]) == rgb


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(file_format):
    for orientation in range(1, 9):
        data = encode(NOISE, file_format, exif=oriented(orientation))
        image = EncodedImage(data, "here")
        assert image.size == ((61, 83) if orientation > 4 else (83, 61))
        assert (image.orientation, image.stored_size) == (orientation, (83, 61))
        assert not difference(whole(image), pillow(data)).any()


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"subsampling": 1}, {"restart_marker_blocks": 2}, {"progressive": True}],
    ids=str,
)
def test_a_plain_jpeg_has_pillows_pixels(options):
    data, box = encode(NOISE, "JPEG", **options), Box(5, 0, 70, 33)
    assert not difference(EncodedImage(data, "here").crop(box, box.size), pillow(data).crop(box)).any()


@pytest.mark.parametrize("ending", [".jfif", ".jpe", ".jp2", ".tga", ".pcx", ".pnm", ".dib", ".sgi", ".dds"])
def test_any_format_that_pillow_decodes_is_read(ending):
    data = encode(NOISE, Image.registered_extensions()[ending])
    assert ending in EXTENSIONS
    assert not difference(whole(EncodedImage(data, "here")), pillow(data)).any()


def test_a_jpeg_that_has_lost_pixels_is_named_once(capsys):
    harmless, damaged = JPEG[:-2] + bytes(40) + JPEG[-2:], JPEG[:-900] + JPEG[-2:]
    for _ in range(2):
        whole(EncodedImage(harmless, "padded.jpg"))
        whole(EncodedImage(damaged, "cut.jpg"))
    (line,) = capsys.readouterr().err.splitlines()
    assert "cut.jpg is damaged" in line


def test_crops_of_real_photographs_are_pillows():
    for path in sorted(needs.shared("data/ants_bees/val/bees").iterdir()):
        image = EncodedImage(path.read_bytes(), "here")
        box = Box(20, 10, image.size[0] - 30, image.size[1] - 40)
        expected = pillow(image.data).crop(box).resize((224, 224), Image.Resampling.BILINEAR)
        assert difference(resize(image.crop(box, (224, 224)), (224, 224)), expected).max() <= 2


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("side", [100, 50, 20])
def test_a_large_photo_is_decoded_small(orientation, side):
    data, box = encode(blotches(603, 501), "JPEG", exif=oriented(orientation)), Box(80, 40, 480, 440)
    cropped = EncodedImage(data, "here").crop(box, (side, side))
    assert 1.5 * side <= len(cropped) < 3 * side
    expected = pillow(data).crop(box).resize((side, side), Image.Resampling.BILINEAR)
    # The crop's edges move to whole reduced pixels, by less than one final pixel.
    assert difference(resize(cropped, (side, side)), expected).mean() < 3


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "is not an image"),
        (b"<html>404", "is not an image"),
        (encode(NOISE, "EPS"), "is not an image"),
        (JPEG[:-200], "cannot be decoded.*truncated"),
        (encode(NOISE)[:-200], "cannot be decoded.*truncated"),
        (b"P5 20000 20000 255 ", "is past the limit of 150,000,000 pixels"),
        (claiming(13000, 12000), "is past the limit"),
    ],
    ids=["empty", "text", "postscript", "truncated jpeg", "truncated png", "huge", "huge jpeg"],
)
def test_a_bad_image_is_named_even_if_the_crop_misses_the_damage(data, complaint):
    with pytest.raises(CorruptDataError, match=f"^here {complaint}.*--skip-corrupt"):
        EncodedImage(data, "here").crop(Box(0, 0, 4, 4), (4, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_gets_pillows_verdict_whatever_the_crop(progressive):
    random, refused, sound = Random(0), 0, encode(NOISE, "JPEG", progressive=progressive)
    for _ in range(300):
        place = random.randrange(len(sound) - 4)
        damage = random.choice([random.randbytes(2), b"\xff" + random.randbytes(1)])
        data = sound[:place] + damage + sound[place + 2 :]
        box = Box(0, 0, 10, random.choice([5, 50]))
        try:
            expected = np.asarray(pillow(data))[: box.bottom, : box.right]
        except (OSError, Image.DecompressionBombError):
            refused += 1
            with pytest.raises(CorruptDataError):
                EncodedImage(data, "here").crop(box, box.size)
        else:
            assert not difference(EncodedImage(data, "here").crop(box, box.size), expected).any()
    assert 30 < refused < 270
