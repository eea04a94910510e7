"""Images with boxes, from a VOC split file, a COCO `.json` or MXNet's detection `.rec`.

A record's label holds the header's length, an object's length, the rest of the header, and then the objects.
"""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from paceline.data.boxes.coco import read_coco
from paceline.data.boxes.dataset import (
    IN_FRACTIONS,
    MAX_CLASSES,
    AnnotatedImage,
    AnnotationCollector,
    DetectionDataset,
    Object,
    parse_header,
)
from paceline.data.boxes.voc import read_voc
from paceline.data.images import EncodedImage
from paceline.data.recordio import RecordFile
from paceline.data.recordio.lists import CLASS_FILE_LAYOUT, classes_path, read_names
from paceline.errors import InputError
from paceline.text import format_list

_KINDS = "Give a VOC split file such as ImageSets/Main/train.txt, a COCO .json or a detection .rec."

_PADDING = -1  # the class of a row that only pads a label
_MAX_FRACTION = 3  # beyond this, the corners are pixels


def open_detection_dataset(
    path: Path,
    *,
    index: Path | None = None,
    class_names: Sequence[str] | None = None,
    box_orientation: str | None = None,
) -> DetectionDataset:
    """Reads and checks every box and every image's header.

    `class_names` numbers the classes as the training data did. `box_orientation`, upright or stored, says how the
    boxes were drawn on images with EXIF rotation, where the stated size does not tell.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path; every host of a job needs the data.")
    if not path.is_file() or suffix not in (".txt", ".json", ".rec"):
        raise InputError(f"{path} is not a detection data set. {_KINDS}")
    if suffix == ".rec":
        return read_records(path, index, class_names, box_orientation)
    if index is not None:
        raise InputError(f"the index {index} can only belong to a .rec file, but got {path}. Remove the flag.")
    return (read_coco if suffix == ".json" else read_voc)(path, class_names, box_orientation)


def read_records(
    path: Path, index: Path | None, class_names: Sequence[str] | None, box_orientation: str | None
) -> DetectionDataset:
    records, collector = RecordFile(path, index=index), AnnotationCollector(path, class_names, box_orientation)
    names = _names_of_numbers(path, class_names)
    images = []
    for position, record in enumerate(records):
        objects = []
        for number, left, top, right, bottom, *more in _rows(record.label, f"{path}: record {position}"):
            if names and number not in names:
                raise InputError(
                    f"{classes_path(path)} has no name for the class {number:.0f}. Give it {CLASS_FILE_LAYOUT}."
                )
            name = names.get(int(number), str(int(number)))
            objects.append(Object(name, (left, top, right, bottom), difficult=more[:1] == [1]))
        header = parse_header(BytesIO(record.payload))
        images.append(AnnotatedImage(f"record {position} of {path.name}", header, IN_FRACTIONS, objects))
    if names:
        collector.declare(names[number] for number in sorted(names))
    else:
        largest = max((int(each.name) for image in images for each in image.objects), default=0)
        collector.declare(map(str, range(largest + 1)))
    return collector.collect(
        images, lambda position: EncodedImage(records[position].payload, f"{records.path}: record {position}")
    )


def is_detection_label(label: tuple[float, ...]) -> bool:
    header, width = label[:2] if len(label) >= 2 else (0.0, 0.0)
    whole = header.is_integer() and width.is_integer()
    return whole and 2 <= header <= len(label) and width >= 5 and (len(label) - header) % width == 0


def _names_of_numbers(path: Path, class_names: Sequence[str] | None) -> dict[int, str]:
    """Records hold only numbers. Empty if those are to be the classes' names."""
    names = read_names(classes_path(path))[0] if classes_path(path).exists() else {}
    if class_names and all(map(str.isdecimal, class_names)):
        return names if all(map(str.isdecimal, names.values())) else {}
    if class_names and not names:
        raise InputError(
            f"{path} has only numbers for its classes, and nothing says which of the training data's "
            f"({format_list(class_names)}) each stands for. Write {classes_path(path)}, with {CLASS_FILE_LAYOUT}."
        )
    return names


def _rows(label: tuple[float, ...], origin: str) -> list[tuple[float, ...]]:
    if not is_detection_label(label):
        raise InputError(
            f"{origin} has no detection label: its {len(label)} values start with {label[:4]}. It needs 2, 5 and then "
            "class, xmin, ymin, xmax and ymax for each object. Pack such a list with --pack-label."
        )
    header, width = map(int, label[:2])
    rows = [label[start : start + width] for start in range(header, len(label), width) if label[start] != _PADDING]
    for number, *corners in (row[:5] for row in rows):
        if not (number.is_integer() and 0 <= number < MAX_CLASSES):
            raise InputError(
                f"{origin} has the class {number:g}, but a class is a whole number from 0 to {MAX_CLASSES - 1:,}. "
                "Correct it and pack the file again."
            )
        if max(corners) > _MAX_FRACTION:
            raise InputError(
                f"{origin} has a corner at {max(corners):g}, but corners are fractions of the image. "
                "Divide them by its width and height, and pack the file again."
            )
    return rows
