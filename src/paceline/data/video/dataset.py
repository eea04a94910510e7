"""Clips with one class each, from a folder of class folders or from a list.

A list has `PATH LABEL` or `FOLDER FRAMES LABEL` on each line. UCF101's lists name their classes in a `classInd.txt`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from paceline import log
from paceline.data.class_names import ClassNames, class_key
from paceline.data.files import FileFinder, PathList, Tally, from_disk, read_lines, walk
from paceline.data.images import EXTENSIONS
from paceline.data.images.dataset import MAX_CLASSES
from paceline.data.video import VIDEO_EXTENSIONS, frame_names, is_flow_folder, is_video_name, without_flow
from paceline.errors import InputError
from paceline.text import format_list

CLASS_INDEX = "classInd.txt"
MAX_LINE_CHARACTERS = 2000

_USUAL_SUBFOLDERS = ("", "UCF-101", "UCF101", "videos", "frames", "rawframes")
_ROOT_SEARCH_LINES = 10_000  # a whole list of UCF101's, for those who hold only some of its classes
_PADDING = " \t\n,;\xa0"
_SEPARATOR = f"[{_PADDING}]+"
_NUMBER = r'"?(?P<number>\d{1,18}(\.\d*)?([eE][-+]?\d\d?)?)"?'  # pandas writes 3 as 3.0, and NumPy as 3.0e+00
_FRAME_COUNT = re.compile(rf"^{_NUMBER}{_SEPARATOR}")
_LABEL = re.compile(rf'{_NUMBER}|"(?P<quoted>[^"]+)"|(?P<name>(?![-+.\d]+( |$|[eE][-+]\d))[^\t,;/"]+)')
_NUMBERED_NAME = re.compile(rf'{_NUMBER}{_SEPARATOR}"?(?P<name>.+?)"?')
_LOOKS_LIKE_ENTRY = re.compile(rf'/|{"|".join(map(re.escape, VIDEO_EXTENSIONS))}|{_SEPARATOR}"?\d+"?$', re.IGNORECASE)

_ANY_EXTENSION = ("",)


class ListedClip(NamedTuple):
    line: int
    path: str
    label: int | str | None


def read_clip_list(path: Path, *, skip_missing: bool) -> tuple[Path, list[ListedClip]]:
    """The folder that the paths start from, and at least one clip. Each of them exists."""
    fix = "Give a list with one clip on each line, or a folder of classes."
    lines = [(number, line.replace("\\", "/")) for number, line in _read_lines(path, fix)]
    finder = FileFinder()
    root = _find_root(finder, path, [line for _, line in lines[:_ROOT_SEARCH_LINES]])
    clips: list[ListedClip] = []
    missing: list[str] = []
    commented: list[int] = []
    for number, line in lines:
        if found := _split(finder, root, line):
            clip, rest = found
            clips.append(ListedClip(number, clip, _parse_label(rest, f"{path}, line {number}", line)))
        elif line.startswith("#"):
            commented += [number] if _LOOKS_LIKE_ENTRY.search(line) else []  # some of HMDB51's names start so
        elif clips or missing or _LOOKS_LIKE_ENTRY.search(line):
            missing.append(f"line {number}: {line[:80]!r}")
        else:
            log.warning(f"{path}, line {number}: {line[:80]!r} names no clip, so it is treated as a heading.")
    if commented:
        log.warning(
            f"in {path}, entries after a #, left out as comments: {len(commented)} (first on line {commented[0]})."
        )
    if missing:
        reason = f"{path} names clips that are not in {root}, {len(missing)} in all. The first is on {missing[0]}."
        if not skip_missing:
            raise InputError(f"{reason} Correct the list, or pass --skip-corrupt.")
        log.warning(f"{reason} Skipping them.")
    if len(clips) > 1 and all(_is_frame_count(root, clip) for clip in clips):
        raise InputError(f"{path} gives each folder's number of frames, but no label. Add the labels after them.")
    return root, clips


def read_class_index(path: Path) -> dict[int, str]:
    """Each class's name by its number in the lists, lowest first."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for number, line in _read_lines(path, "Give a number and a name on each line."):
        match, place = _NUMBERED_NAME.fullmatch(line), f"{path}, line {number}"
        if line.startswith("#"):
            continue
        if not (match or names):
            log.warning(f"{place}: {line[:80]!r} starts with no number, so it is treated as a heading.")
            continue
        if not match or (label := _as_integer(match["number"])) is None or label in names or match["name"] in taken:
            raise InputError(f"{place}: {line[:80]!r} must have a unique number and a unique name.")
        names[label] = match["name"]
        taken.add(match["name"])
    return dict(sorted(names.items()))


def _read_lines(path: Path, fix: str) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(path, MAX_LINE_CHARACTERS, fix):
        if line.strip(_PADDING + '"'):
            yield number, line.strip(_PADDING)


def _find_root(finder: FileFinder, path: Path, lines: list[str]) -> Path:
    if not lines:
        raise InputError(f"{path} is empty. Give it a line for each clip, with its path and its label.")
    own = Path(os.path.abspath(path)).parent  # noqa: PTH100 (a link to a list stands where the link is)
    places = dict.fromkeys(base / name for base in (own, own.parent, Path.cwd()) for name in _USUAL_SUBFOLDERS)
    for root in filter(os.path.isdir, places):
        if any(_split(finder, root, line) for line in lines):
            return root
    raise InputError(
        f"none of the clips that {path} begins with, such as {lines[-1][:80]!r}, was found. Each line must start "
        "with a path that leads from the list's folder, its parent or the working folder, or from a folder or link "
        f"in one of those that is named {', '.join(_USUAL_SUBFOLDERS[1:-1])} or {_USUAL_SUBFOLDERS[-1]}."
    )


def _split(finder: FileFinder, root: Path, line: str) -> tuple[str, str] | None:
    """The longest beginning of a line that names a clip, as the disk spells it, and the rest.

    Real names hold spaces, commas and semicolons, and end in numbers, so only the disk can tell where a path ends.
    """
    for end in reversed([*(gap.start() for gap in re.finditer(_SEPARATOR, line)), len(line)]):
        name, rest = line[:end].strip('"'), line[end:].lstrip(_PADDING)
        if not is_video_name(name) and ("/" in rest or is_video_name(rest.strip('"'))):
            continue  # this is only the first word of a path
        if (file := finder.find(root, name)) and file.is_file():
            return _from_root(root, file), rest
        # UCF101's lists name video files, and serve as well for the frames that were extracted from them.
        stem = name.rpartition(".")[0] if is_video_name(name) else name
        if stem and (folder := finder.find(root, stem)) and folder.is_dir():
            return _from_root(root, folder), _FRAME_COUNT.sub("", rest)
        if is_video_name(name):
            break
    return None


def _is_frame_count(root: Path, clip: ListedClip) -> bool:
    folder = root / clip.path
    return isinstance(clip.label, int) and clip.label > 1 and folder.is_dir() and len(frame_names(folder)) == clip.label


def _from_root(root: Path, clip: Path) -> str:
    return str(clip).removeprefix(os.path.join(root, ""))  # noqa: PTH118 (a Path drops the last slash)


def _parse_label(text: str, place: str, line: str) -> int | str | None:
    if not text:
        return None
    match = _LABEL.fullmatch(text)
    label = match and (_as_integer(match["number"]) if match["number"] else match["quoted"] or match["name"])
    if label is None:
        raise InputError(
            f"{place}: {text[:80]!r} is not one label: {line[:80]!r}. After the path, give one class: "
            "a whole number from 0 up, or a name."
        )
    return label


def _as_integer(text: str) -> int | None:
    number = Decimal(text)
    return int(number) if number == int(number) else None


def find_in_class_folders(root: Path) -> list[tuple[str, str]]:
    """Each clip's path and class. One line counts the files that belong to no clip."""
    clips: list[tuple[str, str]] = []
    skipped = Tally()
    loose_images: list[str] = []

    def count_hidden(path: Path) -> None:
        if is_video_name(path.name) or os.path.isdir(path):  # noqa: PTH112 (Path raises where it may not look)
            skipped.add("videos and folders whose names start with a dot", path.relative_to(root))

    for folder, files in walk(root, _ANY_EXTENSION, count_hidden):
        videos = [file for file in files if is_video_name(file)]
        frames = [file for file in files if file.lower().endswith(EXTENSIONS)]
        if not folder.parts:
            skipped.add_files("videos and images in no class folder", folder, videos + frames)
            continue
        name, *below = folder.parts
        skipped.add_files("files of other kinds", folder, sorted({*files} - {*videos, *frames}))
        if videos:
            clips += [(str(folder / video), from_disk(name)) for video in videos]
            skipped.add_files("images beside videos", folder, frames)
        elif frames and not below:
            loose_images.append(name)
            skipped.add_files("images in no clip's folder", folder, frames)
        elif is_flow_folder(Path(*below)):
            skipped.add_files("images of optical flow", folder, frames)
        elif frames:
            clips.append((str(folder), from_disk(name)))
            skipped.add_files("images of optical flow", folder, sorted({*frames} - {*without_flow(frames)}))

    classes = {name for _, name in clips}
    lacking = [name for name in loose_images if from_disk(name) not in classes]
    if lacking or not classes:
        reason = f"{root / lacking[0]} has images but no clips" if lacking else f"{root} has no classes with clips"
        raise InputError(
            f"{reason}. Give a list, or a folder laid out as CLASS/CLIP/FRAME or as CLASS/VIDEO, whose videos end in "
            f"{', '.join(VIDEO_EXTENSIONS)}."
        )
    if kinds := skipped.describe("first is"):
        log.warning(f"left out of {root} are {kinds}.")
    return clips


class ClipDataset:
    """Never empty. It holds no Python object for each clip, so loader processes share its memory."""

    def __init__(
        self, source: Path, root: Path, paths: Iterable[str], classes: list[int], class_names: list[str] | None
    ) -> None:
        self.source, self._root, self._paths = source, root.absolute(), PathList(paths)
        self.classes, self.class_names = np.array(classes, np.int64), class_names

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, position: int) -> Path:
        return self._root / self._paths[position]


def open_clip_dataset(path: Path, *, skip_missing: bool, class_names: Sequence[str] | None = None) -> ClipDataset:
    """`class_names` numbers the classes as the training data did, even where some are missing."""
    classes = ClassNames(class_names or None)
    if path.is_dir():
        return _named(path, path, find_in_class_folders(path), classes)
    root, clips = read_clip_list(path, skip_missing=skip_missing)
    if (index := path.with_name(CLASS_INDEX)).is_file():
        names = read_class_index(index)
        for name in () if classes.is_fixed else names.values():
            classes.number(name, str(index))
        return _named(path, root, list(_look_up(path, clips, names, str(index))), classes)
    if not _has_numbers(path, clips):
        return _named(path, root, [(clip.path, str(clip.label or _folder_of(clip))) for clip in clips], classes)
    if class_names:
        return _named(path, root, _name_numbers(path, clips, classes), classes)
    return ClipDataset(path, root, (clip.path for clip in clips), [_check_number(path, clip) for clip in clips], None)


def require_same_numbers(train: ClipDataset, val: ClipDataset) -> None:
    """Lists that were each numbered from their own class folders disagree if one lacks a class."""
    expected = _numbers_of_class_folders(train)
    for folder, number in _numbers_of_class_folders(val).items():
        if expected.get(folder, number) != number:
            raise InputError(
                f"{val.source} gives the clips in the folder {folder} the label {number}, but {train.source} gives "
                f"them {expected[folder]}. Number both alike, or leave the labels out, so that the folders name them."
            )


def _numbers_of_class_folders(clips: ClipDataset) -> dict[str, int]:
    """Empty unless folders and classes correspond one to one."""
    folders = (class_key(from_disk(clips.path(position).parent.name)) for position in range(len(clips)))
    pairs = sorted(set(zip(folders, clips.classes.tolist(), strict=True)))
    numbers = dict(pairs)
    return numbers if len(pairs) == len(set(numbers.values())) else {}


def _named(source: Path, root: Path, clips: list[tuple[str, str]], classes: ClassNames) -> ClipDataset:
    classes.add_sorted(label for _, label in clips)
    numbers = [classes.number(label, f"{source}: {path}", "Rename it, or remove the clip.") for path, label in clips]
    classes.warn_of_merges(source)
    return ClipDataset(source, root, (path for path, _ in clips), numbers, classes.names)


def _name_numbers(path: Path, clips: list[ListedClip], classes: ClassNames) -> list[tuple[str, str]]:
    """Numbers do not say in what order they count the classes. They must be the names, or the folders must confirm."""
    by_label = [classes.find(str(clip.label)) for clip in clips]
    by_folder = [classes.find(_folder_of(clip)) for clip in clips]
    if None not in by_label and all(folder in (None, label) for folder, label in zip(by_folder, by_label, strict=True)):
        return [(clip.path, str(clip.label)) for clip in clips]
    named = list(_look_up(path, clips, dict(enumerate(classes.names)), "the training data, counting from 0"))
    confirmed = {clip.label for clip, folder in zip(clips, by_folder, strict=True) if folder is not None}
    if unconfirmed := next((clip for clip in clips if clip.label not in confirmed), None):
        raise InputError(
            f"{path}, line {unconfirmed.line}: nothing says which of the training data's classes "
            f"({format_list(classes.names)}) the number {unconfirmed.label} stands for. Give the classes by name, or "
            f"put a {CLASS_INDEX}, with lines of NUMBER NAME, beside the list."
        )
    return named


def _look_up(path: Path, clips: list[ListedClip], names: dict[int, str], origin: str) -> Iterator[tuple[str, str]]:
    """Each clip's path and class. A number must not contradict the folder that the clip is in."""
    numbers = {class_key(name): number for number, name in names.items()}
    folders = [class_key(_folder_of(clip)) for clip in clips]
    # UCF101's own lists count from 1. Those that TSM's and MMAction's tools make of them count from 0.
    filed = [(numbers[folder], clip.label) for clip, folder in zip(clips, folders, strict=True) if folder in numbers]
    shifts = {number - label for number, label in filed if isinstance(label, int)}
    shift = int(shifts == {1} and 0 not in names)
    for clip, folder_key in zip(clips, folders, strict=True):
        folder, place = _folder_of(clip), f"{path}, line {clip.line}"
        name = names.get(clip.label + shift) if isinstance(clip.label, int) else clip.label or folder
        if name is None or class_key(name) not in numbers:
            what = f"the folder {folder!r}" if clip.label is None else f"the label {clip.label!r}"
            raise InputError(f"{place}: {what} is not among the {len(names)} classes of {origin}. Correct the line.")
        if isinstance(clip.label, int) and folder_key in numbers and folder_key != class_key(name):
            raise InputError(
                f"{place}: {clip.path} is in the folder {folder}, but {clip.label} stands for {name} in {origin}. "
                "Correct the label, or give the class by name."
            )
        yield clip.path, name


def _has_numbers(path: Path, clips: list[ListedClip]) -> bool:
    """Whether the labels are numbers, and not names or folders. They must all be of one kind."""
    first = clips[0]
    for clip in clips:
        if type(clip.label) is not type(first.label):
            raise InputError(
                f"{path} has {_label_text(first)} on line {first.line}, but {_label_text(clip)} on line {clip.line}. "
                "Give every clip a number, or every clip a name."
            )
        if clip.label is None and not _folder_of(clip):
            raise InputError(f"{path}, line {clip.line}: {clip.path} has no label and no class folder. Add its label.")
    return isinstance(first.label, int)


def _check_number(path: Path, clip: ListedClip) -> int:
    if not isinstance(clip.label, int) or clip.label >= MAX_CLASSES:
        raise InputError(
            f"{path}, line {clip.line}: {_label_text(clip)} is past the limit of {MAX_CLASSES - 1:,}. "
            "Number the classes from 0."
        )
    return clip.label


def _folder_of(clip: ListedClip) -> str:
    return from_disk(PurePath(clip.path).parent.name)


def _label_text(clip: ListedClip) -> str:
    return "no label" if clip.label is None else f"the label {clip.label!r}"
