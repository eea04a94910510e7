"""Images with one class each, from a `.rec` file or from a folder of class folders.

Validation data gets the class numbers of the training data. Classes are matched by name, and refused if ambiguous.
"""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paceline import log
from paceline.data.class_names import ClassNames, class_key
from paceline.data.files import PathList, from_disk, list_folder
from paceline.data.images import EncodedImage, ImageFinder, open_image
from paceline.data.recordio import RecordFile
from paceline.data.recordio.lists import CLASS_FILE_LAYOUT, MAX_CLASSES, classes_path, find_names
from paceline.errors import InputError
from paceline.text import format_list

_PACK_AS_TRAINED = "Pack the images from a list that gives each class the number that it had in training."


class ImageDataset(Protocol):
    """Never empty. It holds no Python object for each image, so loader processes share its memory."""

    classes: NDArray[np.int64]
    class_names: list[str] | None

    def __len__(self) -> int: ...
    def image(self, position: int) -> EncodedImage: ...


def open_image_dataset(
    path: Path, num_classes: int | None, *, index: Path | None = None, class_names: Sequence[str] | None = None
) -> ImageDataset:
    """Checks every label, against `num_classes` if that is given.

    `index` is the `.idx` of a `.rec`, if it is not beside it. With `class_names`, classes that have names get the
    numbers that they have there, and any other name is refused.
    """
    if num_classes is not None and num_classes > MAX_CLASSES:
        raise InputError(f"--num-classes {num_classes} is past the limit of {MAX_CLASSES:,}. Use fewer classes.")
    if not path.is_dir():
        records = RecordDataset(path, index)
        records.number_as(class_names, num_classes)
        return records
    if index is not None:
        raise InputError(f"{path} is a folder, but the index {index} can only belong to a .rec file. Remove the flag.")
    return _FolderDataset(path, num_classes, class_names)


class _FolderDataset:
    def __init__(self, root: Path, num_classes: int | None, known_names: Sequence[str] | None) -> None:
        self._root = root.absolute()
        self._paths = PathList()
        counts = self._add_images(root)
        classes = _FolderClasses(known_names)
        fix = "Rename or remove that folder."
        numbers = [classes.of_folder(from_disk(folder), str(root), fix) for folder in counts]
        classes.warn_of_merges(root)
        if num_classes is not None and max(numbers) >= num_classes:
            raise InputError(
                f"{root} has {len(classes.names)} classes, but --num-classes is {num_classes}. "
                "Raise --num-classes, or omit it to take it from the data."
            )
        self.class_names: list[str] | None = classes.names
        self.classes = np.repeat(np.array(numbers, np.int64), list(counts.values()))

    def __len__(self) -> int:
        return len(self._paths)

    def image(self, position: int) -> EncodedImage:
        return open_image(f"{self._root}/{self._paths[position]}")

    def _add_images(self, root: Path) -> dict[str, int]:
        """Returns the number of images in each folder."""
        finder, counts = ImageFinder(root), {}
        for folder, names in finder.walk():
            if not folder.parts:
                finder.skipped.add_files("outside the class folders", folder, names)
                continue
            counts[prefix := str(folder)] = len(names)
            for name in names:
                self._paths.append(f"{prefix}/{name}")
        if not counts:
            raise InputError(
                f"{root} has no class folders with images. Give a .rec file, or a folder laid out as CLASS/IMAGE, "
                f"with images such as .jpg or .png files. {finder.describe_skipped()}".rstrip()
            )
        finder.warn_of_skipped()
        if empty := sorted(set(list_folder(root, ())[1]) - {_top(folder) for folder in counts}):
            log.warning(
                f"{len(empty)} of the folders in {root} have no images, and are left out: {format_list(empty)}."
            )
        return counts


class RecordDataset:
    """`own_names` are those that came with the file, by its own numbers."""

    def __init__(self, path: Path, index: Path | None) -> None:
        self._records = RecordFile(path, index=index)
        self._positions: NDArray[np.int64] | None = None  # of the images, unless every record is one
        ids, labels = self._read_labels()
        self.classes = self._as_classes(labels)
        self.own_names = find_names(self._records.path, ids, self.classes)
        self.class_names = in_order(self.own_names.by_number, int(self.classes.max()) + 1) if self.own_names else None

    def __len__(self) -> int:
        return len(self.classes)

    def image(self, position: int) -> EncodedImage:
        position = self._in_file(position)
        return EncodedImage(self._records[position].payload, self._origin(position))

    def number_as(self, known_names: Sequence[str] | None, num_classes: int | None) -> None:
        """Renumber the classes to match `known_names`. A file without class names keeps its numbers."""
        if known_names is not None:
            if self.own_names:
                known, (names, origin) = _FolderClasses(known_names), self.own_names
                fix = f"Pack it without that class, or correct the name in {origin}."
                own, places = np.unique(self.classes, return_inverse=True)
                numbers = [known.of_folder(names[number], str(self._records.path), fix) for number in own.tolist()]
                self.classes = np.array(numbers, np.int64)[places]
            self.class_names = list(known_names)
        if num_classes is not None and self.classes.max() >= num_classes:
            position = int(np.argmax(self.classes >= num_classes))
            raise InputError(
                f"{self._origin(self._in_file(position))} has label {self.classes[position]}, but --num-classes "
                f"{num_classes} allows only 0 to {num_classes - 1}. Raise --num-classes, or omit it to take it "
                "from the data."
            )

    def _read_labels(self) -> tuple[NDArray[np.uint64], NDArray[np.float32]]:
        """Each image's id and label.

        InsightFace adds a record with the id 0 and one for each person, which hold a range of ids and no image.
        It also takes the first of an image's labels for its class.
        """
        ids, labels, ranges = array("Q"), array("f"), array("q")
        is_insightface, first_with_several = False, None
        for position, (record_id, own, payload_bytes) in enumerate(self._records.headers()):
            if len(own) > 1:
                first_with_several = first_with_several or f"{self._origin(position)} has {len(own)} labels"
            if len(own) == 2 and not payload_bytes:
                ranges.append(position)
                is_insightface |= record_id == 0
            else:
                ids.append(record_id)
                labels.append(own[0])
        if first_with_several and not (is_insightface and labels):
            raise InputError(
                f"{first_with_several}, but classification needs one. Pack the images with one class number each."
            )
        if ranges:
            self._positions = np.delete(np.arange(len(self._records)), np.asarray(ranges))
        return np.asarray(ids), np.asarray(labels)

    def _as_classes(self, labels: NDArray[np.float32]) -> NDArray[np.int64]:
        if (invalid := np.flatnonzero(~((labels == labels.round()) & (labels >= 0) & (labels < MAX_CLASSES)))).size:
            raise InputError(
                f"{self._origin(self._in_file(int(invalid[0])))} has label {labels[invalid[0]]:.9g}, but a class is a "
                f"whole number from 0 to {MAX_CLASSES - 1:,}. Correct the label and pack the file again."
            )
        return labels.astype(np.int64)

    def _in_file(self, position: int) -> int:
        return position if self._positions is None else int(self._positions[position])

    def _origin(self, position: int) -> str:
        return f"{self._records.path}: record {position}"


def in_order(names: dict[int, str], count: int) -> list[str]:
    return [names.get(number, f"class {number}") for number in range(count)]


class _FolderClasses(ClassNames):
    """A class folder has all images below it, but in a list that im2rec.py or `pack` made, each folder is a class."""

    def __init__(self, known: Sequence[str] | None) -> None:
        super().__init__(known)
        self._nested: dict[str, list[str]] = {}
        for name in self.names:
            if "/" in name:
                self._nested.setdefault(class_key(_top(name)), []).append(name)

    def of_folder(self, folder: str, origin: str, fix: str) -> int:
        nested = self._nested.get(class_key(_top(folder)))
        if not nested:
            return self.number(_top(folder), origin, fix)
        is_only_child = len(nested) == 1 and "/" not in folder and self.find(folder) is None  # as in ants/images
        return self.number(nested[0] if is_only_child else folder, origin, fix)


def _top(folder: str) -> str:
    return folder.partition("/")[0]


def open_for_training(
    path: Path, train: ImageDataset, train_path: Path, num_classes: int | None, index: Path | None
) -> ImageDataset:
    """Open validation data with the class numbers of `train`, adding the names of any classes that it lacks."""
    train_is_unnamed = isinstance(train, RecordDataset) and not train.class_names
    if path.is_dir():
        if train_is_unnamed:
            raise _unmatched(path, train_path, f"{train_path} has only numbers", [train_path])
        return open_image_dataset(path, num_classes, index=index, class_names=train.class_names)
    val = RecordDataset(path, index)
    if not isinstance(train, RecordDataset):
        if not val.own_names:
            raise _unmatched(path, train_path, f"{path} has only numbers", [path])
    elif train.own_names and val.own_names:
        _share_names(train, val)
    elif conflict := _numbering_conflict(val, int(train.classes.max()) + 1):
        unnamed = [each for each, source in ((train_path, train), (path, val)) if not source.own_names]
        raise _unmatched(path, train_path, conflict, unnamed)
    elif train.own_names or val.own_names:
        _warn_of_numbers(path, train_path)
    val.number_as(train.class_names, num_classes)
    return val


def open_for_model(path: Path, num_classes: int, class_names: Sequence[str] | None) -> ImageDataset:
    if path.is_dir():
        if not class_names:
            raise _unmatched(path, "the model", "its training data had only numbers", [], _PACK_AS_TRAINED)
        return open_image_dataset(path, num_classes, class_names=class_names)
    val = RecordDataset(path, None)
    conflict = _numbering_conflict(val, len(class_names or ()) or num_classes)
    if conflict and class_names and not val.own_names:
        raise _unmatched(path, "the model", conflict, [path])
    if conflict and val.own_names and not class_names:
        fix = f"{_PACK_AS_TRAINED} If it has them, move {val.own_names.origin} away, and they are used as they are."
        raise _unmatched(path, "the model", conflict, [], fix)
    if not (class_names and val.own_names) and (conflict or class_names or val.own_names):
        _warn_of_numbers(path, "the model")
    val.number_as(class_names or None, num_classes)
    return val


def _numbering_conflict(val: RecordDataset, trained_classes: int) -> str | None:
    """Where folders are listed one split at a time, a missing or extra one shifts all later numbers."""
    count = len(np.unique(val.classes))
    if count != trained_classes and count == val.classes.max() + 1:
        return f"it numbers {count} classes from 0 where training had {trained_classes}, so its numbers may be shifted"
    return None


def _share_names(train: RecordDataset, val: RecordDataset) -> None:
    """If the two agree wherever both have a number or a name, they are parts of one numbering."""
    assert train.own_names and val.own_names and train.class_names
    own, others = train.own_names.by_number, val.own_names.by_number
    keys = set(map(class_key, own.values()))
    agree = all(
        class_key(own[number]) == class_key(name) if number in own else class_key(name) not in keys
        for number, name in others.items()
    )
    if agree and train.class_names == in_order(own, len(train.class_names)):  # a resumed run may have other numbers
        train.class_names = in_order(others | own, max(len(train.class_names), int(val.classes.max()) + 1))


def _warn_of_numbers(path: Path, other: Path | str) -> None:
    log.warning(f"{path} and {other} do not both name their classes, so equal numbers are treated as the same class.")


def _unmatched(path: Path, other: Path | str, cause: str, unnamed: list[Path], fix: str | None = None) -> InputError:
    files = " and ".join(str(classes_path(each)) for each in unnamed)
    fix = (
        fix
        or f"Copy or write {files}: {CLASS_FILE_LAYOUT}. `paceline pack` writes it if each class has its own folder."
    )
    return InputError(f"the classes of {path} cannot be matched with those of {other}: {cause}. {fix}")
