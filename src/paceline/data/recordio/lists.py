"""The text files beside a `.rec`.

im2rec.py's `.lst` has a line for each image, with its index, its labels and its path, separated by tabs. RecordIO
stores only class numbers, so the names of the classes are kept in a `.classes.txt`.
"""

import csv
import io
import math
import os
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paceline import log
from paceline.data.class_names import ClassNames, class_key, normalize_name
from paceline.data.files import list_folder, read_lines
from paceline.data.images import ImageFinder
from paceline.errors import InputError
from paceline.files import replacing, write_atomically, writing
from paceline.flags import flag, option

_MAX_LIST_LINE_CHARACTERS = 1_000_000  # room for the labels of thousands of boxes

_LIST_LAYOUT = "Each line needs an index, one or more labels and a path, with tabs between."
_SHUFFLE_SEED = 100  # im2rec.py's, so that both make the same splits
_MAX_LABEL = 3.4e38  # labels are stored as float32

# A stray label such as 1e9 must not be taken for a class count, and size a layer that no machine can hold.
MAX_CLASSES = 1_000_000
_MAX_CLASS_LINE_CHARACTERS = 10_000
CLASS_FILE_LAYOUT = "a line for each class, with its number and then its name"

_SIGNATURE = "# paceline pack, version 1: {} records whose labels have checksum {:08x}"
_SIGNATURE_PATTERN = re.compile(r"# paceline pack, version 1: \d+ records whose labels have checksum \w{8}")
_ENTRY = re.compile(r'"?(?P<number>\d{1,9})(\.0*)?"?\s*?(?P<separator>[\t,;]|\s(?!\s*[\t,;]))\s*(?P<rest>.+)')
_PADDING = ' \t,;"\xa0'


class Entry(NamedTuple):
    key: int
    labels: tuple[float, ...]
    path: str


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    recursive: bool = flag(False, "List subfolders too, each as a class.", bare=True)
    chunks: int = flag(1, "Cut the list into this many.", 1)
    train_ratio: float = option("The share for PREFIX_train.lst; the rest goes to _val.", default=1.0)
    test_ratio: float = option("The share for PREFIX_test.lst.", default=0.0)
    no_shuffle: bool = flag(False, "List in sorted order.", bare=True)


def list_images(root: Path, options: ListOptions, extensions: tuple[str, ...] = ()) -> tuple[list[Entry], list[str]]:
    """The images under `root`, and the folder that each class number stands for."""
    finder, classes = ImageFinder(root, extensions), ClassNames()
    entries: list[Entry] = []
    for folder, names in finder.walk() if options.recursive else finder.walk_root():
        prefix, labels = f"{folder}/".removeprefix("./"), (float(classes.number(str(folder), str(root))),)
        entries += [Entry(key, labels, prefix + name) for key, name in enumerate(names, len(entries))]
    if not entries:
        fix = "Check the path and --exts" if options.recursive else "Pass --recursive to look in its folders"
        raise InputError(f"{root} has no images. {fix}. {finder.describe_skipped()}".rstrip())
    finder.warn_of_skipped()
    classes.warn_of_merges(root)
    if classes.names[0] == "." and len(classes.names) > 1:
        log.warning(f"the images in {root} itself are class 0, as in im2rec.py. Move them if they are not a class.")
    if invalid := [entry.path for entry in entries if any(mark in entry.path for mark in "\t\n\r")]:
        raise InputError(f"{str(root / invalid[0])!r} has a tab or a line break, which a list cannot hold. Rename it.")
    if not options.no_shuffle:
        Random(_SHUFFLE_SEED).shuffle(entries)
    return entries, classes.names


def write_lists(prefix: Path, entries: Sequence[Entry], options: ListOptions) -> dict[Path, int]:
    """Returns each list with its length."""
    lists = {}
    for ending, part in _split(entries, options):
        path = Path(f"{prefix}{ending}.lst")
        if not part:
            raise InputError(
                f"{path} would get none of the {len(entries)} images. Change --chunks, --train-ratio or --test-ratio."
            )
        lists[path] = part
    for path, part in lists.items():
        with replacing(path) as (file,):
            file.writelines(os.fsencode(f"{entry.key}\t{entry.labels[0]:f}\t{entry.path}\n") for entry in part)
    return {path: len(part) for path, part in lists.items()}


def _split(entries: Sequence[Entry], options: ListOptions) -> Iterator[tuple[str, Sequence[Entry]]]:
    train, test = options.train_ratio, options.test_ratio
    if not (train > 0 and test >= 0 and train + test <= 1):
        raise InputError(
            "--train-ratio must be positive, --test-ratio must not be negative, and their sum must be at most 1, "
            f"but got {train:g} and {test:g}. The rest is used for validation."
        )
    size = math.ceil(len(entries) / options.chunks)
    for number in range(options.chunks):
        chunk, ending = entries[number * size : (number + 1) * size], f"_{number}" if options.chunks > 1 else ""
        if train == 1:
            yield ending, chunk
            continue
        train_start = int(size * test)
        # Where there is no validation list, im2rec.py loses the image that rounding leaves over.
        train_end = train_start + int(size * train) if train + test < 1 else size
        yield f"{ending}_train", chunk[train_start:train_end]
        if train + test < 1:
            yield f"{ending}_val", chunk[train_end:]
        if test:
            yield f"{ending}_test", chunk[:train_start]


def find_lists(prefix: Path) -> list[Path]:
    """The lists in the folder `prefix`, or else those whose paths start with it."""
    names = list_folder(prefix, [".lst"])[0] if prefix.is_dir() else []
    found = [prefix / name for name in names] or [
        prefix.with_name(name) for name in list_folder(prefix.parent, [".lst"])[0] if name.startswith(prefix.name)
    ]
    if not found:
        raise InputError(f"no list matches {prefix}*.lst. Make one first, with the same command and --list.")
    return found


def read_list(path: Path) -> Iterator[Entry]:
    """Raises at an invalid line, which im2rec.py would skip."""
    for number, line in read_lines(path, _MAX_LIST_LINE_CHARACTERS, _LIST_LAYOUT):
        if line.strip():
            yield _parse_entry(line.rstrip(), f"{path}, line {number}")


def normalize_path(listed: str) -> str:
    """Remove the padding, quotes and backslashes that editors, spreadsheets and Windows add."""
    path = listed.strip()
    return (path.strip('"') if path.endswith('"') else path).replace("\\", "/")


def _parse_entry(line: str, place: str) -> Entry:
    def line_error(cause: str) -> InputError:
        return InputError(f"{place}: {cause}: {line[:80]!r}. {_LIST_LAYOUT}")

    *numbers, path = line.lstrip().split("\t")
    if len(numbers) < 2:
        raise line_error("found only one tab" if numbers else "found no tab")
    key, *words = (word.strip(' "') for word in numbers)
    key = key.removesuffix(".0")  # as pandas writes a row that holds floats
    if not (key.isdecimal() and len(key) < 20 and int(key) < 2**63):
        raise line_error("the index is not a whole number from 0 up")
    try:
        labels = tuple(map(float, words))
    except ValueError:
        raise line_error("a label is not a number such as 3 or 0.25") from None
    if not all(map(math.isfinite, labels)):
        raise line_error("a label is NaN or infinite")
    if any(abs(label) > _MAX_LABEL for label in labels):
        raise line_error("a label is too large to store")
    return Entry(int(key), labels, path)


class NamedClasses(NamedTuple):
    by_number: dict[int, str]
    origin: Path


def classes_path(records: Path) -> Path:
    return records.with_suffix(".classes.txt")


def find_names(records: Path, ids: NDArray[np.uint64], labels: NDArray[np.int64]) -> NamedClasses | None:
    """From the file of classes, or else from the list that was packed, as im2rec.py leaves it."""
    if (path := classes_path(records)).exists():
        names, signature = read_names(path)
        if signature not in (None, _signature(labels)):
            raise InputError(
                f"{path} was written for other records than the {len(labels)} of {records.name}, which was replaced "
                f"or is truncated. Copy or pack both files again, or delete {path.name}."
            )
        if unnamed := sorted(set(np.unique(labels).tolist()) - names.keys()):
            raise InputError(
                f"{path} has no name for the label {unnamed[0]} of {records.name}. Give it {CLASS_FILE_LAYOUT}."
            )
        return NamedClasses(names, path)
    if (path := records.with_suffix(".lst")).is_file():
        with suppress(InputError):  # InsightFace's lists, for one, have other columns
            if (names := names_in_list(read_list(path))) and _was_packed(path, ids, labels):
                return NamedClasses(names, path)
    return None


def names_in_list(entries: Iterable[Entry]) -> dict[int, str]:
    """Each class is named after the folder of its images, if each has one of its own. Otherwise there are none."""
    folders: dict[float, set[str]] = defaultdict(set)
    for _, (label, *_), path in entries:
        if not (label.is_integer() and 0 <= label < MAX_CLASSES):
            return {}
        folders[label].add(normalize_path(path).rpartition("/")[0])
    parts = {int(label): [_parts(folder) for folder in sorted(folders[label])] for label in sorted(folders)}
    class_folders = {number: _common_prefix(each) for number, each in parts.items()}
    parents = {
        parts_of_folder[:length] for parts_of_folder in class_folders.values() for length in range(len(parts_of_folder))
    }
    is_scattered = any(
        parts_of_folder in parents and len(parts_of_folder) < max(map(len, parts[number]))
        for number, parts_of_folder in class_folders.items()
    )
    if is_scattered or len(set(class_folders.values())) < len(class_folders) or not any(class_folders.values()):
        return {}
    # In train/ants and train/bees, the classes are ants and bees.
    start = len(_common_prefix([parts_of_folder[:-1] for parts_of_folder in class_folders.values()]))
    return {number: "/".join(parts_of_folder[start:]) or "." for number, parts_of_folder in class_folders.items()}


def check_user_written_names(records: Path, names: dict[int, str]) -> None:
    """Packing leaves a file of the user's own alone, so the list must not contradict it."""
    if _is_user_written(path := classes_path(records)):
        numbers = {class_key(name): number for number, name in names.items()}
        for number, name in read_names(path)[0].items():
            if name != names.get(number) and (listed := numbers.get(class_key(name), number)) != number:
                raise InputError(
                    f"{path} gives {name!r} the number {number}, but the list gives it {listed}. Correct or delete it."
                )


def write_names(records: Path, names: dict[int, str], labels: ArrayLike) -> Path | None:
    """Replaces or removes what an earlier packing wrote. Returns the file, if it wrote one."""
    if _is_user_written(path := classes_path(records)):
        return None
    if not names:
        with writing(path):
            path.unlink(missing_ok=True)
        return None
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows([[_signature(labels)], *names.items()])
    write_atomically(path, text.getvalue().encode(errors="surrogateescape"))
    return path


def _signature(labels: ArrayLike) -> str:
    numbers = np.asarray(labels).astype("<i8")
    return _SIGNATURE.format(len(numbers), zlib.crc32(numbers.tobytes()))


def _is_user_written(path: Path) -> bool:
    return path.exists() and read_names(path)[1] is None


def read_names(path: Path) -> tuple[dict[int, str], str | None]:
    """The names, and the line in which `pack` says what it wrote them for."""
    names: dict[int, str] = {}
    numbers: dict[str, int] = {}
    signature, fix = None, f"Give it {CLASS_FILE_LAYOUT}."
    for line_number, line in read_lines(path, _MAX_CLASS_LINE_CHARACTERS, fix):
        place = f"{path}, line {line_number}"
        if (bare := line.strip(_PADDING)).startswith("#") or not bare:
            signature = signature or (found[0] if (found := _SIGNATURE_PATTERN.match(bare)) else None)
            continue
        # A folder's name may hold any bytes, but in what a person saved they mean another encoding.
        if not signature and line != line.encode(errors="replace").decode():
            raise InputError(f"{place} is not UTF-8 text. Save the file as UTF-8.")
        if not (entry := _parse_class(line.strip())) or entry[0] >= MAX_CLASSES:
            raise InputError(f"{place}: {line[:80]!r} is not a number below {MAX_CLASSES:,} and one name. {fix}")
        number, name = entry
        if names.setdefault(number, name) != name or numbers.setdefault(name, number) != number:
            raise InputError(f"{place}: {line[:80]!r} repeats an earlier number or name. {fix}")
    return names, signature


def _parse_class(line: str) -> tuple[int, str] | None:
    if not (match := _ENTRY.fullmatch(line)):
        return None
    delimiter = match["separator"] if match["separator"] in ",;" else "\t"
    cells = [name for cell in next(csv.reader([match["rest"]], delimiter=delimiter)) if (name := normalize_name(cell))]
    return (int(match["number"]), cells[0]) if len(cells) == 1 else None


def _was_packed(path: Path, ids: NDArray[np.uint64], labels: NDArray[np.int64]) -> bool:
    """Whether the list has each record, with its label. It may have more, which were skipped."""
    pairs = np.frombuffer(array("Q", (_pair(entry.key, int(entry.labels[0])) for entry in read_list(path))), np.uint64)
    if not (is_same := bool(np.isin(ids * MAX_CLASSES + labels.astype(np.uint64), pairs).all())):
        log.warning(f"{path} is not the list that {path.stem}.rec was packed from, so it does not name its classes.")
    return is_same


def _pair(key: int, label: int) -> int:
    return (key * MAX_CLASSES + label) % 2**64


def _parts(folder: str) -> tuple[str, ...]:
    return tuple(normalize_name(part) for part in folder.split("/") if part.strip() not in ("", "."))


def _common_prefix(paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    """As the first of them spells it."""
    shared = takewhile(lambda parts: len(set(map(class_key, parts))) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in shared)
