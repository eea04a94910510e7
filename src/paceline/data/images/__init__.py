"""Finds image files, and decodes any that Pillow reads to upright 8-bit RGB.

A JPEG is decoded no larger than the caller needs.
"""

import math
import os
import re
import stat
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from paceline import log
from paceline.data.files import Tally, list_folder, walk
from paceline.errors import InputError, PacelineError, file_error
from paceline.text import format_list

MAX_FILE_BYTES = 250 * 2**20  # leaves room in a record for the labels
MAX_PIXELS = 150_000_000

# Pillow recognises these, but leaves their pixels to outside programs or cannot decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_FORMAT_OF_EXTENSION = Image.registered_extensions() | {".jif": "JPEG", ".mpo": "JPEG", ".pjpeg": "JPEG"}
FORMATS = tuple(dict.fromkeys(name for name in ("JPEG", "PNG", *Image.ID) if name not in _NOT_DECODED))

PLACEHOLDER_EXTENSIONS = (".cur", ".gif", ".icns", ".ico")
"""Images too, but a few of them among others are placeholders, previews or a folder's icon."""
EXTENSIONS = tuple(
    sorted(
        ending
        for ending, name in _FORMAT_OF_EXTENSION.items()
        if name in FORMATS and ending not in PLACEHOLDER_EXTENSIONS
    )
)

Pixels = NDArray[np.uint8]
"""Rows of columns of red, green and blue."""

_SWAPS_AXES = (5, 6, 7, 8)
_DAMAGED_EXIF = (SyntaxError, TypeError, ValueError, struct.error)  # which says nothing about the pixels
_LOST_PIXELS = re.compile("premature end of data segment|bad (Huffman|arithmetic) code|instead of RST")
# A reduced decode leaves this many pixels for each one wanted, so that the final filter decides the sharpness.
_OVERSAMPLING = 1.5

# No file says which value is white: cameras write 12 bits into 16, and floats run to 1 or to 255.
_WHITES = (1, 255, 4095, 65535)
_OVERSHOOT = 0.1  # of a float's range, as resampling leaves it
_DARK, _FLAT = 16, 2  # of 255: the brightest value of an image that looks black, and the contrast of a blank one
_NEARLY_WHITE = 224
_SAMPLE_FORMAT, _UNSIGNED, _GDAL_NO_DATA = 339, (1,), 42113
_OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}

ALL_EXTENSIONS = EXTENSIONS + PLACEHOLDER_EXTENSIONS

_ANY_EXTENSION = ("",)
_METADATA_EXTENSIONS = (".csv", ".db", ".idx", ".ini", ".json", ".lst", ".md", ".rec", ".txt", ".xml", ".yaml")
_MAX_PLACEHOLDER_SHARE = 0.1


class CorruptDataError(InputError):
    """An image or clip that will never load, however often it is tried. `reason` is the message without the fix."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}. Replace it, remove it, or pass --skip-corrupt."


class Box(NamedTuple):
    """Whole pixels. `right` and `bottom` are the first column and row outside."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top


class EncodedImage:
    """Knows its upright `size`, as width and height, before it is decoded. Errors start with `origin`.

    `orientation` is EXIF's, from 1 for an image that is stored upright to 8.
    """

    def __init__(self, data: bytes, origin: str) -> None:
        self.data, self.origin = data, origin
        self._decoded: Image.Image | None = None
        with self._translating_errors():
            self._stored = stored = self._open()
            if stored.format == "PNG":
                stored.load()
            self.orientation = read_orientation(stored)
            if stored.format in ("JPEG", "MPO"):
                self.size = (stored.height, stored.width) if self.orientation in _SWAPS_AXES else stored.size
            else:
                self._decoded = self._decode_other(stored)
                self.size = self._decoded.size

    @property
    def stored_size(self) -> tuple[int, int]:
        """As a program sees it that ignores the orientation."""
        return self.size[::-1] if self.orientation in _SWAPS_AXES else self.size

    def decode(self, reduction: int = 1) -> Image.Image:
        """In the file's own colour mode. A JPEG comes 1, 2, 4 or 8 times smaller, as `reduction` says."""
        if self._decoded is not None:
            return self._decoded
        pixels = self._decode_plain_jpeg(reduction)
        return self._decode_jpeg(reduction) if pixels is None else Image.fromarray(pixels).convert(self._stored.mode)

    def crop(self, box: Box, final_size: tuple[int, int]) -> Pixels:
        """What is in `box`, at a lower resolution if that loses nothing once it is resized to `final_size`."""
        if self._decoded is not None:
            with self._translating_errors():
                return np.array(to_rgb(self._decoded).crop(box))
        reduction = reduction_for(min(box.size[0] / final_size[0], box.size[1] / final_size[1]))
        if (pixels := self._decode_plain_jpeg(reduction)) is None:
            pixels = np.array(to_rgb(self._decode_jpeg(reduction)))
        left, top, right, bottom = (round(edge / reduction) for edge in box)
        return pixels[top:bottom, left:right]

    def _decode_plain_jpeg(self, reduction: int) -> Pixels | None:
        """Straight into an array, which saves Pillow's two copies. None means that Pillow must decode it."""
        if self.orientation != 1 or self._stored.mode == "CMYK":
            return None
        width, height = (math.ceil(side / reduction) for side in self.size)
        least = {"min_height": height, "min_width": width} if reduction > 1 else {}
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, strict=True, **least)
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                _warn_once(f"{self.origin} is damaged, so part of it may be gray or garbled: {error}.")
            return None
        return pixels if pixels.shape[:2] == (height, width) else None

    def _decode_jpeg(self, reduction: int) -> Image.Image:
        with self._translating_errors():
            stored = self._open()
            stored.draft(None, (max(1, stored.width // reduction), max(1, stored.height // reduction)))
            return _upright(stored)

    def _decode_other(self, stored: Image.Image) -> Image.Image:
        upright = _upright(stored)
        if stored.format in ("PNG", "TIFF") and may_lack_low_bytes(upright) and swap_byte_order(again := self._open()):
            return join_bytes(upright, _upright(again))
        return upright

    def _open(self) -> ImageFile.ImageFile:
        stored = Image.open(BytesIO(self.data), formats=FORMATS)
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return stored

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # of odd EXIF data, and of sizes under our own limit
                yield
        except UnidentifiedImageError as error:
            start = f"its {len(self.data)} bytes start with {self.data[:8]!r}"
            if self.data.startswith((b"II*", b"MM\0")):
                kind = "is damaged, or a kind of TIFF that Pillow cannot read, such as float colour or many bands"
                raise CorruptDataError(f"{self.origin} {kind}") from error
            raise CorruptDataError(f"{self.origin} is not an image: {start}") from error
        except Image.DecompressionBombError as error:
            raise CorruptDataError(f"{self.origin} is past the limit of {MAX_PIXELS:,} pixels") from error
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise half a dozen unrelated types
            raise CorruptDataError(f"{self.origin} cannot be decoded: {str(error).rstrip('.')}") from error


def reduction_for(shrinkage: float) -> int:
    """How much smaller a JPEG may be decoded, if its sides will end up `shrinkage` times shorter."""
    return next((factor for factor in (8, 4, 2) if factor * _OVERSAMPLING <= shrinkage), 1)


def open_image(path: str | Path) -> EncodedImage:
    return EncodedImage(read_image_file(path), str(path))


def read_image_file(path: str | Path) -> bytes:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path would cost more than the call)
        if not stat.S_ISREG(status.st_mode):
            raise CorruptDataError(f"{path} is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise CorruptDataError(f"{path} has {status.st_size:,} bytes, past the limit of {MAX_FILE_BYTES >> 20} MiB")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except FileNotFoundError as error:
        raise CorruptDataError(f"{path} does not exist") from error
    except OSError as error:
        # Not a CorruptDataError: skipping files that a failing disk cannot read would silently lose data.
        raise file_error(f"{path} cannot be read", error, "Check the file and its permissions.") from error


def _upright(stored: Image.Image) -> Image.Image:
    stored.load()
    with suppress(*_DAMAGED_EXIF):
        ImageOps.exif_transpose(stored, in_place=True)
    return stored


def read_orientation(image: Image.Image) -> int:
    """It decodes no pixels, so a PNG whose EXIF data follows them must be loaded first."""
    with suppress(*_DAMAGED_EXIF):
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(orientation)
    return 1


_warn_once = cache(log.warning)


def to_rgb(image: Image.Image) -> Image.Image:
    """Eight bits each of red, green and blue."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_to_bytes(_samples(image)))
    elif image.has_transparency_data:
        image = _remove_transparency(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def may_lack_low_bytes(image: Image.Image) -> bool:
    """Pillow keeps only the high bytes of 16-bit colour, which are all but black if 12 bits or fewer are in use."""
    return image.mode in ("RGB", "RGBA") and bool(np.array(image.getextrema())[:3].max() < _DARK)


def swap_byte_order(unread: ImageFile.ImageFile) -> bool:
    """Makes a file of 16-bit colour yield its low bytes. False for any other file."""
    tiles, unread.tile = unread.tile, [tile._replace(args=_in_other_byte_order(tile.args)) for tile in unread.tile]
    return tiles != unread.tile


def join_bytes(high: Image.Image, low: Image.Image) -> Image.Image:
    colours = 256 * np.asarray(high, np.uint16)[..., :3] + np.asarray(low)[..., :3]
    return Image.fromarray(np.dstack([_to_bytes(colours), np.asarray(high)[..., 3:]]))


def _in_other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return tuple(map(_in_other_byte_order, arguments))
    if isinstance(arguments, str) and arguments[-4:] in _OTHER_BYTE_ORDER:
        return arguments[:-4] + _OTHER_BYTE_ORDER[arguments[-4:]]
    return arguments


def _samples(image: Image.Image) -> NDArray[Any]:
    """NaN where a map's TIFF has its mark for no data."""
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags and image.mode == "I" and tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        samples = samples.view(np.uint32)  # Pillow takes them for signed
    with suppress(KeyError, TypeError, ValueError), np.errstate(over="ignore"):
        samples = np.where(samples == float(tags[_GDAL_NO_DATA]), np.nan, samples)
    return samples


def _to_bytes(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """On a usual scale, so that images stay comparable, unless this one does not fit it or would be blank on it."""
    known = samples[np.isfinite(samples)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0, 0)
    slack = _OVERSHOOT * (samples.dtype.kind == "f")
    white = next((white for white in _WHITES if high <= white * (1 + slack)), high)
    fits = white in _WHITES and low >= -slack * white
    is_visible = 256 * high / white >= _DARK - 1 and 256 * (high - low) / white >= _FLAT
    black, white = (0, white) if low == high or (fits and is_visible) else (low, high)
    levels = (samples.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite on white, as viewers do, or on black if white would hide the content."""
    colours, opacity = image.convert("RGB"), image.getchannel("A")
    if opacity.getextrema() in ((255, 255), (0, 0)):  # some programs fill an unused fourth channel with 0
        return colours
    on_white, on_black = (
        Image.composite(colours, Image.new("RGB", image.size, background), opacity) for background in ("white", "black")
    )
    darkest, lightest = np.asarray(on_white).min(), np.asarray(on_black).max()
    return on_black if darkest >= _NEARLY_WHITE and lightest > 255 - darkest else on_white


class ImageFinder:
    """Finds the images under a folder, and counts the skipped files. `extensions` replace all that can be read."""

    def __init__(self, root: Path, extensions: tuple[str, ...] = ()) -> None:
        self._root, self._extensions = root, extensions
        self.skipped = Tally()

    def walk(self) -> Iterator[tuple[Path, list[str]]]:
        """Each folder with images, relative to the root, and their names."""
        for folder, files in walk(self._root, _ANY_EXTENSION, on_hidden=self._count_hidden):
            if names := self._choose(folder, files):
                yield folder, names

    def walk_root(self) -> Iterator[tuple[Path, list[str]]]:
        """As `walk`, but the images in subfolders are only counted."""
        if names := self._choose(Path(), list_folder(self._root, _ANY_EXTENSION, self._count_hidden)[0]):
            yield Path(), names
        for name in list_folder(self._root, ())[1]:
            with suppress(PacelineError):  # such as lost+found
                for folder, files in walk(self._root / name, self._extensions or ALL_EXTENSIONS):
                    self.skipped.add_files("in subfolders, without --recursive", name / folder, files)

    def describe_skipped(self) -> str:
        """A sentence that counts the skipped files, or an empty string."""
        counts, firsts = self.skipped.counts, self.skipped.firsts
        reasons = [f"{count} {why} (first: {firsts[why]})" for why, count in counts.most_common()]
        return f"Left out {counts.total()} of the files in {self._root}: {format_list(reasons)}." if reasons else ""

    def warn_of_skipped(self) -> None:
        if sentence := self.describe_skipped():
            log.warning(sentence[0].lower() + sentence[1:])

    def _choose(self, folder: Path, files: list[str]) -> list[str]:
        names = []
        for name in files:
            if (lower := name.lower()).endswith(self._extensions or ALL_EXTENSIONS):
                names.append(name)
            elif not lower.endswith(_METADATA_EXTENSIONS):
                ending = os.path.splitext(lower)[1]  # noqa: PTH122 (making a Path would cost more than the rest)
                why = "not among --exts" if self._extensions else "not a format that Pillow reads"
                self.skipped.add_files(
                    f"ending in {ending}, which is {why}" if ending else "with no extension", folder, [name]
                )
        placeholders = [name for name in names if name.lower().endswith(PLACEHOLDER_EXTENSIONS)]
        if self._extensions or not 0 < len(placeholders) < _MAX_PLACEHOLDER_SHARE * len(names):
            return names
        self.skipped.add_files("treated as placeholders, as GIFs or icons among other images", folder, placeholders)
        return [name for name in names if not name.lower().endswith(PLACEHOLDER_EXTENSIONS)]

    def _count_hidden(self, path: Path) -> None:
        folder, names = path.parent, [path.name] * path.name.lower().endswith(ALL_EXTENSIONS)
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
            folder, names = path, []
            with suppress(PacelineError):  # such as another user's .Trash
                names = list_folder(path, ALL_EXTENSIONS)[0]
        self.skipped.add_files("hidden by a name that starts with a dot", folder.relative_to(self._root), names)
