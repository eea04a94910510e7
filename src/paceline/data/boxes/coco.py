"""COCO's `instances_*.json`, as published and as labelling tools export it.

The format names no folder for the images, and tools write paths of their own, so the images are searched for.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from paceline.data.boxes.dataset import (
    AnnotatedImage,
    AnnotationCollector,
    DetectionDataset,
    ImageHeader,
    Object,
    Size,
    read_bytes,
    read_header,
)
from paceline.data.class_names import class_key
from paceline.data.files import FileFinder, PathList
from paceline.data.images import open_image
from paceline.errors import InputError

_MAX_FILE_BYTES = 4 * 2**30
_WHOLE_NUMBER = re.compile(r"\s*(0|-?[1-9]\d{0,30})(\.0*)?\s*")

_NAMES_TO_TRY = 20
_MAX_NAME_CHARACTERS = 2000


def read_coco(path: Path, class_names: Sequence[str] | None, box_orientation: str | None) -> DetectionDataset:
    content = read_bytes(path, _MAX_FILE_BYTES)
    try:
        document = json.loads(content, object_hook=_without_mask)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Correct it, or export it again.") from error
    try:
        # Label Studio shows images upright, and states their sizes as stored.
        by_label_studio = isinstance(info := document.get("info"), dict) and info.get("contributor") == "Label Studio"
        collector = AnnotationCollector(path, class_names, "upright" if by_label_studio else box_orientation)
        images, files = _read_images(document, collector, path, by_label_studio)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not a COCO file of instances: {cause}. It needs images (id, file_name, width, height), "
            "categories (id, name) and annotations (image_id, category_id, bbox)."
        ) from error
    return collector.collect(images, lambda position: open_image(files[position]), is_coco=True)


def _without_mask(entry: dict[str, Any]) -> dict[str, Any]:
    if "segmentation" in entry:
        entry["segmentation"] = bool(entry["segmentation"])  # masks are most of the file
    return entry


def _read_images(
    document: Any, collector: AnnotationCollector, path: Path, by_label_studio: bool
) -> tuple[list[AnnotatedImage], PathList]:
    categories, entries = _by_id(document, "categories", path), _by_id(document, "images", path)
    if nameless := [
        number for number, entry in categories.items() if entry["name"] is None or not str(entry["name"]).strip()
    ]:
        raise InputError(f"{path}: the category with the id {nameless[0]!r} has no name. Give it one.")
    annotations: dict[Any, list[Any]] = {number: [] for number in entries}
    for annotation in document["annotations"]:
        for key, known in (("image_id", entries), ("category_id", categories)):
            annotation[key] = _plain_id(annotation[key])
            if annotation[key] not in known:
                raise InputError(
                    f"{path}: annotation {annotation.get('id')} has the {key} {annotation[key]!r}, which the file "
                    "does not list. Add it, or remove the annotation."
                )
        annotations[annotation["image_id"]].append(annotation)
    used = {annotation["category_id"] for annotation in document["annotations"]}
    collector.declare(_class_names(categories, used, collector))

    names = [entry["file_name"].replace("\\", "/") for entry in entries.values()]
    images, files = [], PathList()
    for (number, entry), name, file in zip(entries.items(), names, find_images(path, names, collector), strict=True):
        header, size, boxes = read_header(file), _stated_size(entry), annotations[number]
        if by_label_studio and header and size == header.stored_size:
            size, boxes = header.size, [_as_label_studio_showed(box, header) for box in boxes]
        objects = [_read_object(box, categories) for box in boxes if box.get("bbox")]
        collector.anomalies.add("objects without a box, left out", name, len(boxes) - len(objects))
        images.append(AnnotatedImage(name, header, size, objects))
        files.append(str(file))
    return images, files


def _by_id(document: Any, section: str, path: Path) -> dict[Any, Any]:
    """In the order of the ids, by which pycocotools breaks ties."""
    entries: dict[Any, Any] = {}
    for entry in document[section]:
        entry["id"] = _plain_id(entry["id"])
        if entries.setdefault(entry["id"], entry) != entry:
            raise InputError(f"{path} has two different {section} with the id {entry['id']!r}. Give each its own.")
    return {key: entries[key] for key in sorted(entries, key=lambda key: (isinstance(key, str), key))}


def _plain_id(written: Any) -> Any:
    """Converters that pass through a table write some ids as text. "007" stays text, since "7" may be another."""
    return int(number[1]) if isinstance(written, str) and (number := _WHOLE_NUMBER.fullmatch(written)) else written


def _class_names(categories: dict[Any, Any], used: set[Any], collector: AnnotationCollector) -> Iterator[str]:
    """Roboflow lists the project itself as a category, which has no boxes and is the parent of the others."""
    parents = {number: class_key(str(entry.get("supercategory") or "none")) for number, entry in categories.items()}
    roots = set(parents.values()) - {"none"}
    for number, entry in categories.items():
        if number not in used and parents[number] == "none" and class_key(str(entry["name"])) in roots:
            collector.anomalies.add("parent categories without boxes, left out", f"the category {entry['name']!r}")
        else:
            yield str(entry["name"])


def _stated_size(entry: Any) -> Size | None:
    width, height = float(entry["width"] or 0), float(entry["height"] or 0)
    return (width, height) if width and height else None


def _as_label_studio_showed(annotation: Any, header: ImageHeader) -> Any:
    """It scales a rectangle by the upright size, but a polygon by the stored one."""
    if not (annotation.get("segmentation") and annotation.get("bbox")):
        return annotation
    scales = [upright / stored for upright, stored in zip(header.size, header.stored_size, strict=True)] * 2
    return annotation | {
        "bbox": [float(value) * scale for value, scale in zip(annotation["bbox"], scales, strict=True)]
    }


def _read_object(annotation: Any, categories: dict[Any, Any]) -> Object:
    left, top, width, height = map(float, annotation["bbox"])
    crowd, area = bool(float(annotation.get("iscrowd") or 0)), float(annotation.get("area") or 0)
    name = str(categories[annotation["category_id"]]["name"])
    return Object(name, (left, top, left + width, top + height), crowd=crowd, area=area)


def find_images(path: Path, names: Sequence[str], collector: AnnotationCollector) -> list[Path]:
    """A file for each name. One that is missing is reported when it is reached."""
    if too_long := [name for name in names if len(name) > _MAX_NAME_CHARACTERS]:
        raise InputError(
            f"{path} has a file_name past the limit of {_MAX_NAME_CHARACTERS:,} characters: {too_long[0][:80]!r}. "
            "Give the path of each image's file."
        )
    finder = FileFinder()
    folder = _find_folder(finder, path, names[:_NAMES_TO_TRY])
    whole = {name: finder.find(folder, name) for name in names}
    files = {name: file for name, file in whole.items() if file}
    owners = {file: name for name, file in files.items()}
    for name in whole:
        if name not in files and (file := _find_by_end(finder, folder, name)):
            if (owner := owners.setdefault(file, name)) != name:
                raise InputError(
                    f"{path}: {file} could be the image of {owner} or of {name}. Give each file_name as a path from "
                    f"{folder}."
                )
            collector.anomalies.add("images found by the end of their path", name)
            files[name] = file
    return [files.get(name) or folder / name for name in names]


def _find_folder(finder: FileFinder, path: Path, names: Sequence[str]) -> Path:
    """`annotations/instances_val2017.json` goes with `val2017/`. Labelling tools keep theirs nearer."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    folders = [root / name for name in (split, f"images/{split}", "", "images", "data") for root in (here, here.parent)]

    def count_found(folder: Path) -> tuple[int, int]:
        whole = [finder.find(folder, name) is not None for name in names]
        by_end = [not found and _find_by_end(finder, folder, name) for name, found in zip(names, whole, strict=True)]
        return sum(whole) + sum(map(bool, by_end)), sum(whole)

    # The folder with most of them wins, since another split's folder may have images of the same names.
    folder = max(folders, key=count_found)
    if names and not any(count_found(folder)):
        raise InputError(
            f"the images of {path}, such as {names[0]}, were not found near it. "
            f"Put them in {folders[1]} or beside the file, or link their folder there."
        )
    return folder


def _find_by_end(finder: FileFinder, folder: Path, name: str) -> Path | None:
    """For a path or an address on the labelling tool's machine, such as Label Studio's /data/upload/4/a.jpg."""
    if not name.startswith(("/", "../")) and os.path.isdir((folder / name).parent):  # noqa: PTH112
        return None  # the path is right, and a file of that name elsewhere is another image
    for spelling in dict.fromkeys([name, unquote(name.rpartition("?d=")[2])]):
        parts = [part for part in spelling.split("/") if part not in ("", "..")]
        for start in range(len(parts)):
            if file := finder.find(folder, "/".join(parts[start:])):
                return file
    return None
