"""The data set that all formats are read into, and their shared rules for classes, boxes and EXIF orientation."""

import errno
import io
import math
import os
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from paceline.data.class_names import ClassNames
from paceline.data.files import Tally
from paceline.data.images import FORMATS, CorruptDataError, EncodedImage, read_orientation
from paceline.errors import InputError
from paceline.files import reading

Corners = tuple[float, float, float, float]
"""Left, top, right and bottom, as distances from the image's top left corner."""

Size = tuple[float, float]
"""Width and height."""

IN_FRACTIONS = (1, 1)
"""The size of an image whose boxes are given as fractions of it."""

# What each orientation does to the stored pixels: it swaps the axes, then mirrors left and right, then top and bottom.
_STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_PNG_TAIL_BYTES = 2**18  # holds the largest EXIF block, even as hexadecimal text

MAX_CLASSES = 10_000
MAX_BOXES = 5_000  # in one image: each is compared with every anchor

_MAX_OVERHANG = 1.05  # a box that reaches further than this past the edge was drawn on another shape


class Object(NamedTuple):
    name: str
    corners: Corners
    difficult: bool = False
    crowd: bool = False
    area: float | None = None  # COCO sorts objects by that of their masks


class Objects(NamedTuple):
    """The objects of one or more images, with a row for each."""

    corners: NDArray[np.float64]
    classes: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]


@dataclass(frozen=True)
class DetectionDataset:
    """Never empty. Images, sizes and boxes are upright.

    It holds no Python object for each image, so loader processes share its memory.
    """

    class_names: list[str]
    sizes: NDArray[np.float64]  # width and height, in the unit of the image's boxes
    anomalies: str  # a summary of the clipped and dropped boxes, for the user
    is_coco: bool
    all_objects: Objects
    _bounds: NDArray[np.int64]
    _read_image: Callable[[int], EncodedImage]

    def __len__(self) -> int:
        return len(self.sizes)

    def objects(self, position: int) -> Objects:
        rows = slice(*self._bounds[position : position + 2])
        return Objects._make(column[rows] for column in self.all_objects)

    def image(self, position: int) -> EncodedImage:
        image, (width, height) = self._read_image(position), self.sizes[position]
        if (width, height) not in (IN_FRACTIONS, image.size):
            raise CorruptDataError(
                f"{image.origin} is {image.size[0]}x{image.size[1]} when upright, but its boxes were drawn on "
                f"{width:g}x{height:g}, so they would be misplaced"
            )
        return image

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.all_objects.corners.tobytes() + self.all_objects.classes.tobytes())
        # Checkpoints store this text and compare it on resuming, so its wording must not change.
        return f"{len(self)} pictures whose boxes have checksum {checksum:08x}"


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    with reading(path):
        if (size_bytes := path.stat().st_size) > limit_bytes:
            raise InputError(f"{path} has {size_bytes:,} bytes, past the limit of {limit_bytes >> 20} MiB. Split it.")
        return path.read_bytes()


class ImageHeader(NamedTuple):
    stored_size: Size
    orientation: int

    @property
    def size(self) -> Size:
        """When upright."""
        return self.stored_size[::-1] if _STEPS[self.orientation][0] else self.stored_size

    def to_upright(self, corners: Corners, upright_size: Size) -> Corners:
        swaps, *_ = _STEPS[self.orientation]
        return self._mirror(_swap(corners) if swaps else corners, upright_size)

    def to_stored(self, corners: Corners) -> Corners:
        swaps, *_ = _STEPS[self.orientation]
        mirrored = self._mirror(corners, self.size)
        return _swap(mirrored) if swaps else mirrored

    def _mirror(self, corners: Corners, size: Size) -> Corners:
        (left, top, right, bottom), (width, height), (_, across, down) = corners, size, _STEPS[self.orientation]
        if across:
            left, right = width - right, width - left
        if down:
            top, bottom = height - bottom, height - top
        return left, top, right, bottom


def read_header(path: Path) -> ImageHeader | None:
    """None if the file is missing or is not an image."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path raises where a name is too long)
        return None
    with reading(path), path.open("rb") as file:
        return parse_header(file)


def parse_header(file: BinaryIO) -> ImageHeader | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd EXIF data, and of large images
            image = Image.open(file, formats=FORMATS)
            if isinstance(image, TiffImageFile):  # whose size Pillow has already rotated
                return ImageHeader((image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]), _orientation(image, file))
            return ImageHeader(image.size, _orientation(image, file))
    except Exception as error:  # Pillow raises half a dozen unrelated types
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        return None


def _orientation(image: Image.Image, file: BinaryIO) -> int:
    if image.format == "PNG":
        # Its metadata may follow its pixels, and Pillow decodes them all to get there. So check for it first.
        file.seek(max(0, file.seek(0, io.SEEK_END) - _PNG_TAIL_BYTES))
        if any(map(file.read().__contains__, _PNG_METADATA)):
            image.load()
    return read_orientation(image)


def _swap(corners: Corners) -> Corners:
    left, top, right, bottom = corners
    return top, left, bottom, right


class AnnotatedImage(NamedTuple):
    """One image's objects, as the file has them."""

    origin: str
    header: ImageHeader | None  # None if the image cannot be read, which is reported when it is reached
    stated_size: Size | None
    objects: Sequence[Object]

    def orientation_by_size(self) -> str | None:
        if self.header is None or self.header.size == self.header.stored_size:
            return None
        return {self.header.size: "upright", self.header.stored_size: "stored"}.get(self.stated_size or IN_FRACTIONS)

    def contradicts_its_size(self) -> bool:
        """Some tools state the size in one orientation and the boxes in the other."""
        if not (self.stated_size and self.objects and self.orientation_by_size()):
            return False
        reach = np.max([each.corners[2:] for each in self.objects], axis=0) / _MAX_OVERHANG
        return bool((reach > self.stated_size).any() and (reach <= self.stated_size[::-1]).all())


class AnnotationCollector:
    """Collects each image's objects, clips or drops invalid boxes, and counts those.

    `box_orientation`, upright or stored, is how the boxes were drawn where the stated size does not tell.
    """

    def __init__(self, path: Path, known_names: Sequence[str] | None, box_orientation: str | None) -> None:
        self._path, self._box_orientation = path, box_orientation
        self._classes = ClassNames(known_names)
        self._rows, self._sizes, self._bounds = array("d"), array("d"), array("q", [0])
        self.anomalies = Tally()

    def declare(self, names: Iterable[str]) -> None:
        """Number these classes next, unless the classes are known."""
        for name in () if self._classes.is_fixed else names:
            self._number_of(name, self._path.name)

    def collect(
        self, images: Sequence[AnnotatedImage], read_image: Callable[[int], EncodedImage], *, is_coco: bool = False
    ) -> DetectionDataset:
        if not images:
            raise InputError(f"{self._path} lists no images. Check that it is the right file.")
        contradiction = next((image.origin for image in images if image.contradicts_its_size()), None)
        for image in images:
            self._add(image.origin, *self._upright(image, contradiction))
        rows = np.array(self._rows).reshape(-1, 8)
        anomalies = "; ".join(filter(None, [self.anomalies.describe("first in"), self._classes.describe_merges()]))
        if rows[:, 6].all():
            raise InputError(f"{self._path} has no usable box; {anomalies}. Correct the annotations.")
        objects = Objects(rows[:, :4], rows[:, 4].astype(np.int64), rows[:, 5] > 0, rows[:, 6] > 0, rows[:, 7])
        sizes = np.array(self._sizes).reshape(-1, 2)
        return DetectionDataset(
            self._classes.names, sizes, anomalies, is_coco, objects, np.array(self._bounds), read_image
        )

    def _upright(self, image: AnnotatedImage, contradiction: str | None) -> tuple[Size, Sequence[Object]]:
        """`contradiction` names an image which shows that this file's sizes tell nothing of its boxes."""
        origin, header, stated_size, objects = image
        if header is None or stated_size not in (None, IN_FRACTIONS, header.size, header.stored_size):
            if stated_size is None:
                raise InputError(f"{origin} gives no size, and its image cannot be read. Replace or remove it.")
            return stated_size, objects
        size = IN_FRACTIONS if stated_size == IN_FRACTIONS else header.size
        if header.orientation == 1 or not objects:
            return size, objects
        drawn_on = (None if contradiction else image.orientation_by_size()) or self._box_orientation
        if drawn_on is None:
            cause = (
                f"the boxes of {contradiction} do not fit its stated size"
                if contradiction
                else "the stated size does not tell which"
            )
            raise InputError(
                f"{self._path}: the image of {origin} has EXIF orientation {header.orientation}, which rotates or "
                f"mirrors it. Its boxes may have been drawn before or after that, and {cause}. Pass --box-orientation "
                "upright if the labelling tool showed it as a photo viewer does, or --box-orientation stored if the "
                "tool ignored EXIF."
            )
        if drawn_on == "upright":
            self.anomalies.add("images rotated by EXIF, whose boxes were drawn upright", origin)
            return size, objects
        self.anomalies.add("images rotated by EXIF, with their boxes", origin)
        return size, [each._replace(corners=header.to_upright(each.corners, size)) for each in objects]

    def _add(self, origin: str, size: Size, objects: Sequence[Object]) -> None:
        if len(objects) > MAX_BOXES:
            raise InputError(f"{origin} has {len(objects):,} boxes, past the limit of {MAX_BOXES:,}. Split the image.")
        kept = 0
        for name, corners, difficult, crowd, area in objects:
            number = self._number_of(name, origin)
            if inside := self._clip_to_image(corners, size, origin):
                left, top, right, bottom = inside
                self._rows.extend([*inside, number, difficult, crowd, area or (right - left) * (bottom - top)])
                self.anomalies.add("crowds, neither learned nor scored", origin, crowd)
                self.anomalies.add("difficult boxes, learned but not scored", origin, difficult)
                kept += 1
        self.anomalies.add("images without objects", origin, not kept)
        self._sizes.extend(size)
        self._bounds.append(self._bounds[-1] + kept)

    def _number_of(self, name: str, origin: str) -> int:
        number = self._classes.number(
            name, origin, "Rename or remove those objects, or add the class to the training data."
        )
        if number >= MAX_CLASSES:
            raise InputError(f"{self._path} has more than {MAX_CLASSES:,} classes. Merge some, or correct the names.")
        return number

    def _clip_to_image(self, corners: Corners, size: Size, origin: str) -> Corners | None:
        (left, top, right, bottom), (width, height) = corners, size
        if not all(map(math.isfinite, corners)):
            raise InputError(f"{origin} has a box at {corners}, but corners must be finite. Correct or remove it.")
        if right <= left or bottom <= top:
            self.anomalies.add("empty or inverted boxes, dropped", origin)
            return None
        if right <= 0 or bottom <= 0 or left >= width or top >= height:
            self.anomalies.add("boxes outside their image, dropped", origin)
            return None
        # Tools disagree on whether pixels count from 0 or 1, and the official scores take such boxes as they are.
        slack = 0.002 if size == IN_FRACTIONS else 1
        if max(-left, -top, right - width, bottom - height) <= slack:
            return corners
        self.anomalies.add("boxes over their image's edge, clipped", origin)
        return max(left, 0), max(top, 0), min(right, width), min(bottom, height)
