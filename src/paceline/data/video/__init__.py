"""A clip is a video file, or a folder with an image for each frame."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from paceline.data.files import list_folder
from paceline.data.images import EXTENSIONS, Box, CorruptDataError, Pixels, open_image

VIDEO_EXTENSIONS = (
    *(".mp4", ".avi", ".mkv", ".webm", ".mov", ".m4v", ".mpg", ".mpeg", ".ts", ".flv", ".wmv", ".ogv"),
    *(".3gp", ".3g2", ".mts", ".m2ts", ".vob", ".asf"),
)

_DIGITS = re.compile(r"(\d+)")
_WORDS = re.compile(r"[^\W\d_]+")
_FLOW_WORDS = {"flow", "flows", "flowx", "flowy", "optflow", "opticalflow", "tvl"}
_FLOW_FOLDER = re.compile(r"(opt|optical|tvl1)?[-_ ]?flows?[-_ ]?[xyuv]?")
_OTHER_AXIS = {"x": "y", "y": "x", "u": "v", "v": "u"}


class Frame(Protocol):
    """An `EncodedImage`, or a decoded frame."""

    @property
    def size(self) -> tuple[int, int]: ...
    def crop(self, box: Box, final_size: tuple[int, int]) -> Pixels: ...


class Clip(Protocol):
    """Never empty. One that will never load raises `CorruptDataError`."""

    def __len__(self) -> int: ...

    def frames(self, numbers: Sequence[int]) -> Iterator[Frame]:
        """One at a time, for `numbers` in non-decreasing order."""


def open_clip(path: Path) -> AbstractContextManager[Clip]:
    if path.is_dir():
        return nullcontext(_FrameFolder(path))
    if not path.is_file():
        raise CorruptDataError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    from paceline.data.video.decoding import open_video

    return open_video(path)


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)


def frame_names(folder: Path) -> list[str]:
    return without_flow(list_folder(folder, EXTENSIONS)[0])


def without_flow(names: list[str]) -> list[str]:
    """Leaves out optical flow, which tools write beside the frames as flow_x_1.jpg, as x_1.jpg and y_1.jpg, and so on.

    A video's own title may hold such words too. So an axis counts only with the other, and "flow" only beside others.
    """
    words = {name: tuple(_WORDS.findall(name.lower())) for name in names}
    series = set(words.values())
    series -= {each for each in series if not series.isdisjoint(_with_other_axis(each))}
    series = {each for each in series if _FLOW_WORDS.isdisjoint(each)} or series
    return [name for name in names if words[name] in series]


def is_flow_folder(in_class: Path) -> bool:
    """For a path from a class's folder, such as CLIP/flow_x, CLIP/u or flow/CLIP. One name alone is a clip's own."""
    parts = [part.lower() for part in in_class.parts]
    return len(parts) > 1 and (parts[-1] in _OTHER_AXIS or any(map(_FLOW_FOLDER.fullmatch, parts)))


def _with_other_axis(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for place, word in enumerate(words):
        if word in _OTHER_AXIS:
            yield (*words[:place], _OTHER_AXIS[word], *words[place + 1 :])


class _FrameFolder:
    def __init__(self, folder: Path) -> None:
        order = {name: _by_number(name) for name in frame_names(folder)}
        if not order:
            raise CorruptDataError(f"{folder} is a folder with no frames, such as JPEG or PNG files")
        self._folder, self._names = folder, sorted(order, key=order.__getitem__)
        for one, other in pairwise(self._names):
            if order[one][0] != order[other][0]:
                raise CorruptDataError(
                    f"{folder} has images in no clear order: {one} and {other} are not numbered alike"
                )
            if order[one][1::2] == order[other][1::2]:
                raise CorruptDataError(f"{folder} has images in no clear order: {one} and {other} have the same number")

    def __len__(self) -> int:
        return len(self._names)

    def frames(self, numbers: Sequence[int]) -> Iterator[Frame]:
        return (open_image(self._folder / self._names[number]) for number in numbers)


def _by_number(name: str) -> list[str | int]:
    """So that 2.jpg comes before 10.jpg."""
    return [int(part) if part.isdecimal() else part for part in _DIGITS.split(name.lower())]
