"""Packs a list of images into a `.rec` and its `.idx`. The bytes do not depend on the number of processes."""

import multiprocessing
import os
import signal
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageOps

from paceline import log
from paceline.data.boxes import is_detection_label
from paceline.data.files import FileFinder
from paceline.data.images import (
    ALL_EXTENSIONS,
    MAX_PIXELS,
    CorruptDataError,
    EncodedImage,
    read_image_file,
    reduction_for,
    to_rgb,
)
from paceline.data.recordio import Record, write_records
from paceline.data.recordio.lists import (
    Entry,
    check_user_written_names,
    names_in_list,
    normalize_path,
    read_list,
    write_names,
)
from paceline.errors import InputError, PacelineError
from paceline.flags import flag

_MAX_JPEG_SIDE = 65500
_MAX_PNG_LEVEL = 9
_INVERSE_ORIENTATION = {6: 8, 8: 6}  # every other orientation undoes itself

_ENTRIES_PER_TASK = 16


@dataclass(frozen=True, kw_only=True)
class Reencoder:
    """Resizes and re-encodes an image for packing."""

    resize: int = flag(0, "The shorter side; 0 leaves it.", 0, 8192)
    center_crop: bool = flag(False, "Keep the central square.", bare=True)
    quality: int = flag(95, "JPEG quality to 100, or PNG compression to 9.", 0, 100)
    encoding: str = flag(".jpg", "The packed format: .jpg or .png.")
    color: int = flag(1, "1 for RGB, 0 for gray, -1 for each image's own.", -1, 1)

    def __post_init__(self) -> None:
        if self.encoding not in (".jpg", ".png"):
            raise InputError(f"--encoding must be .jpg or .png, but got {self.encoding!r}.")

    def apply(self, image: EncodedImage, *, as_stored: bool = False) -> bytes:
        """The result is upright, and carries no metadata.

        `as_stored` keeps the image's EXIF orientation instead, for boxes that may have been drawn either way.
        """
        size = self._final_size(image)
        decoded = self._in_colour_mode(image.decode(reduction_for(min(image.size) / min(size))))
        if self.center_crop:
            side = min(decoded.size)
            left, top = (decoded.width - side) // 2, (decoded.height - side) // 2
            decoded = decoded.crop((left, top, left + side, top + side))
        decoded = decoded.resize(size, Image.Resampling.BILINEAR)
        decoded.info.clear()
        file, exif = BytesIO(), Image.Exif()
        if as_stored and image.orientation != 1:
            exif[ExifTags.Base.Orientation] = image.orientation
            decoded.getexif()[ExifTags.Base.Orientation] = _INVERSE_ORIENTATION.get(
                image.orientation, image.orientation
            )
            ImageOps.exif_transpose(decoded, in_place=True)
        if self.encoding == ".png":
            decoded.save(file, "PNG", compress_level=min(self.quality, _MAX_PNG_LEVEL), exif=exif or b"")
        else:
            decoded.save(file, "JPEG", quality=self.quality, exif=exif or b"")
        return file.getvalue()

    def _final_size(self, image: EncodedImage) -> tuple[int, int]:
        shorter = min(image.size)
        width, height = (shorter, shorter) if self.center_crop else image.size
        if self.resize:
            width, height = width * self.resize // shorter, height * self.resize // shorter
        if width * height > MAX_PIXELS or (self.encoding == ".jpg" and max(width, height) > _MAX_JPEG_SIDE):
            raise CorruptDataError(f"{image.origin} would be packed at {width} x {height} pixels, which is too large")
        return width, height

    def _in_colour_mode(self, decoded: Image.Image) -> Image.Image:
        if self.color == -1 and self.encoding == ".png":
            if decoded.mode == "I;16":
                return decoded
            # Resizing would blacken an image whose unused fourth channel is all 0.
            if decoded.has_transparency_data and (with_alpha := decoded.convert("RGBA")).getbbox():
                return with_alpha
        gray = self.color == 0 or (self.color == -1 and Image.getmodebase(decoded.mode) == "L")
        return to_rgb(decoded).convert("L") if gray else to_rgb(decoded)


class CheckedList(NamedTuple):
    path: Path
    length: int
    class_names: dict[int, str]


class _Outcome(NamedTuple):
    record: Record | None
    warning: str | None = None


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Without a `reencoder`, files are packed as they are."""

    root: Path
    reencoder: Reencoder | None
    pack_label: bool
    skip_corrupt: bool
    processes: int

    def check(self, list_path: Path) -> CheckedList:
        """Finds a list's errors before any time is spent on images."""
        count, most_labels = 0, 0
        for entry in read_list(list_path):
            count, most_labels = count + 1, max(most_labels, len(entry.labels))
            if self.reencoder and self.reencoder.center_crop and self._has_boxes(entry):
                raise InputError(
                    f"--center-crop would crop the images of {list_path} and not its boxes. Remove the flag."
                )
        if not count:
            raise InputError(f"{list_path} lists no images. Remove it, or make it again with --list.")
        if most_labels > 1 and not self.pack_label:
            log.warning(
                f"{list_path} has up to {most_labels} labels an image. Only the first is kept without --pack-label."
            )
        names = {} if most_labels > 1 and self.pack_label else names_in_list(read_list(list_path))
        check_user_written_names(list_path.with_suffix(".rec"), names)
        return CheckedList(list_path, count, names)

    def pack(self, checked: CheckedList, advance: Callable[[], None]) -> tuple[int, Path | None]:
        """Writes beside the list, or leaves everything as it was. Returns the count, and any file of class names."""
        path, labels = checked.path.with_suffix(".rec"), array("d")

        def records(outcomes: Iterable[_Outcome]) -> Iterator[Record]:
            for record, warning in outcomes:
                advance()
                if warning:
                    log.warning(warning)
                if record:
                    labels.append(record.label[0])
                    yield record

        with closing(self._in_parallel(read_list(checked.path))) as outcomes:
            count = write_records(path, records(outcomes))
        return count, write_names(path, checked.class_names, labels)

    def _in_parallel(self, entries: Iterator[Entry]) -> Generator[_Outcome]:
        pool = ProcessPoolExecutor(self.processes, multiprocessing.get_context("fork"), _exit_with_parent)
        # Only a few tasks are out at once, so that a slow disk cannot fill the memory with finished records.
        pending: deque[Future[list[_Outcome]]] = deque()
        finder = FileFinder()
        try:
            while task := [(entry, self._locate(entry.path, finder)) for entry in islice(entries, _ENTRIES_PER_TASK)]:
                pending.append(pool.submit(self._prepare_all, task))
                if len(pending) > 2 * self.processes:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except BrokenProcessPool as error:
            raise PacelineError("a packing process was killed. If memory ran out, lower --num-thread.") from error
        finally:
            pool.shutdown(cancel_futures=True)

    def _prepare_all(self, task: list[tuple[Entry, Path]]) -> list[_Outcome]:
        return [self._prepare(entry, path) for entry, path in task]

    def _prepare(self, entry: Entry, path: Path) -> _Outcome:
        warning = None
        try:
            payload = read_image_file(path)
            if self.reencoder:
                payload = self.reencoder.apply(EncodedImage(payload, str(path)), as_stored=self._has_boxes(entry))
            elif path.suffix.lower() in ALL_EXTENSIONS:
                warning = self._inspect(payload, path)
        except CorruptDataError as error:
            if not self.skip_corrupt:
                raise
            return _Outcome(None, f"{error.reason}. Skipping it.")
        labels = entry.labels if self.pack_label else entry.labels[:1]
        return _Outcome(Record(entry.key, entry.key, 0, labels, payload), warning)

    def _has_boxes(self, entry: Entry) -> bool:
        return self.pack_label and is_detection_label(entry.labels)

    def _inspect(self, payload: bytes, path: Path) -> str | None:
        try:
            EncodedImage(payload, str(path)).decode(reduction=8)
        except CorruptDataError as error:
            if self.skip_corrupt:
                raise
            return f"{error.reason}. Packing it as it is; --skip-corrupt would leave it out."
        return None

    def _locate(self, listed: str, finder: FileFinder) -> Path:
        # A name may really be spelled as a spreadsheet or Windows would respell it.
        return finder.find(self.root, listed) or finder.find(self.root, normalize_path(listed)) or self.root / listed


def _exit_with_parent() -> None:
    """The parent alone decides when packing stops. A pool's process would not notice its death."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
