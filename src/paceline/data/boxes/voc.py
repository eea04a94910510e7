"""PASCAL VOC's layout: a split file that lists names, `Annotations/NAME.xml` and `JPEGImages/NAME.jpg`."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from paceline.data.boxes.dataset import (
    AnnotatedImage,
    AnnotationCollector,
    Corners,
    DetectionDataset,
    Object,
    Size,
    read_bytes,
    read_header,
)
from paceline.data.class_names import class_key, normalize_name
from paceline.data.files import PathList, from_disk, list_folder, read_lines, walk
from paceline.data.images import EXTENSIONS, open_image
from paceline.errors import InputError

_MAX_XML_BYTES = 64 * 2**20
_MAX_LINE_CHARACTERS = 2000
_ONE_NAME_A_LINE = "Each line must hold one image's name and nothing else."
_DECLARATION = re.compile(rb"""(\xef\xbb\xbf)?\s*<\?xml[^>]*encoding\s*=\s*["']([-\w.]+)""")
# As in browsers. Windows calls its Chinese and Japanese text by these names, and adds characters to them.
_WIDER_ENCODINGS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932"}
_FLAGS = dict.fromkeys(("", "0", "false", "no", "unspecified"), False) | dict.fromkeys(("1", "true", "yes"), True)
_PRESENCE = re.compile(r"\s+(-1|0|1)$")  # the second column of VOC's lists for one class


class Annotation(NamedTuple):
    """As in the file, where pixels count from 1 and a box includes its last."""

    size: Size | None
    objects: list[Object]
    parts: int
    without_box: int


def read_voc(split: Path, class_names: Sequence[str] | None, box_orientation: str | None) -> DetectionDataset:
    xml_folder = _Folder(split, ["Annotations"], [".xml"])
    image_folder = _Folder(split, ["JPEGImages", "images"], EXTENSIONS)
    collector, paths, seen = AnnotationCollector(split, class_names, box_orientation), PathList(), set()
    images: list[AnnotatedImage] = []
    for place, name in _listed_names(split):
        xml, image = xml_folder.find(name, place), image_folder.find(name, place)
        if image is None:
            folder = image_folder if xml else xml_folder
            fix = "Add the image, or remove the line." if xml else _ONE_NAME_A_LINE
            raise InputError(f"{place}: {folder.path} has no file for {name[:80]!r}. {fix}")
        xml = xml or xml_folder.find(from_disk(str(image.relative_to(image_folder.path))), place)
        origin = (xml or image).name
        if image in seen:
            collector.anomalies.add("images listed again, taken once", origin)
            continue
        seen.add(image)
        size, objects, parts, without_box = read_annotation(xml) if xml else Annotation(None, [], 0, 0)
        collector.anomalies.add("images with no XML file, taken to have no objects", origin, not xml)
        collector.anomalies.add("parts of objects, left out", origin, parts)
        collector.anomalies.add("objects without a box, left out", origin, without_box)
        objects = [found._replace(corners=_from_zero(found.corners)) for found in objects]
        images.append(AnnotatedImage(origin, read_header(image), size, objects))
        paths.append(str(image))
    # By name, so that the order of the images does not matter.
    spellings = dict.fromkeys(found.name for image in images for found in image.objects)
    collector.declare(sorted(spellings, key=lambda name: (class_key(name).casefold(), class_key(name))))
    return collector.collect(images, lambda position: open_image(paths[position]))


def read_annotation(path: Path) -> Annotation:
    root = _parse_xml(path)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path} holds <{root.tag}>, not VOC's <annotation>. Export the labels as PASCAL VOC.")
    width, height = (_number(root, tag, path) if _text(root, tag) else 0 for tag in ("size/width", "size/height"))
    objects = [_read_object(element, path) for element in root.iterfind("object[bndbox]")]
    parts, without_box = len(root.findall("object//part")), len(root.findall("object")) - len(objects)
    return Annotation((width, height) if width > 0 and height > 0 else None, objects, parts, without_box)


def _parse_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path, _MAX_XML_BYTES)
    try:
        if not (declared := _DECLARATION.match(content)):
            return ElementTree.fromstring(content.lstrip())
        # Python decodes it, because the parser knows few encodings. A byte-order mark overrules the declaration.
        encoding = "utf-8-sig" if declared[1] else declared[2].decode().lower()
        return ElementTree.fromstring(content.decode(_WIDER_ENCODINGS.get(encoding, encoding)).lstrip())
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"{path} is not in the encoding that it declares: {error}. Save it as UTF-8, and declare that."
        ) from error
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is not well-formed XML: {error}. Correct it, and save it as UTF-8.") from error


def _read_object(element: ElementTree.Element, path: Path) -> Object:
    if not (name := _text(element, "name")):
        raise InputError(f"{path} has an object without a <name>. Name its class, or remove it.")
    if (difficult := _FLAGS.get(_text(element, "difficult").lower())) is None:
        raise InputError(f"{path} has {_text(element, 'difficult')!r} in <difficult>. Write 0 or 1.")
    left, top, right, bottom = (_number(element, f"bndbox/{tag}", path) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return Object(name, (left, top, right, bottom), difficult)


def _text(element: ElementTree.Element, tag: str) -> str:
    return " ".join(element.findtext(tag, "").split())


def _number(element: ElementTree.Element, tag: str, path: Path) -> float:
    try:
        number = float(_text(element, tag))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{path} has {_text(element, tag)!r} in <{tag}>. Write a number such as 45 or 45.7.")
    return number


def _from_zero(corners: Corners) -> Corners:
    """Convert from VOC's inclusive pixels, which count from 1. A box with no area stays empty."""
    left, top, right, bottom = corners
    return (left - 1, top - 1, right, bottom) if left < right and top < bottom else corners


def _listed_names(split: Path) -> Iterator[tuple[str, str]]:
    for number, line in read_lines(split, _MAX_LINE_CHARACTERS, _ONE_NAME_A_LINE):
        if name := line.strip().strip(',;"'):
            yield f"{split}, line {number}", name.replace("\\", "/")


class _Folder:
    """The files of one of the layout's folders, found by what a split file calls them."""

    def __init__(self, split: Path, names: Sequence[str], extensions: Collection[str]) -> None:
        folders = (
            root / each
            for name in names
            for root in split.absolute().parents[:3]
            for each in list_folder(root, ())[1]
            if each.lower() == name.lower()
        )
        if (folder := next(folders, None)) is None:
            raise InputError(
                f"no {names[0]} folder was found near {split}. Lay VOC data out as ROOT/ImageSets/Main/{split.name}, "
                "ROOT/Annotations and ROOT/JPEGImages."
            )
        self.path = folder
        self._files: dict[str, list[Path]] = {}
        for subfolder, files in walk(folder, extensions):
            for file in files:
                self._files.setdefault(_file_key(_stem(subfolder / file)), []).append(subfolder / file)

    def find(self, listed: str, place: str) -> Path | None:
        """Lists hold bare names, or those with a second column, an extension or the folder."""
        bare = _PRESENCE.sub("", listed)
        stem = bare.rpartition(".")[0] if bare.lower().endswith((*EXTENSIONS, ".xml")) else bare
        for name in (listed, bare, stem, re.sub(r"(?i)^(.*/)?(JPEGImages|images|Annotations)/", "", stem)):
            files = self._files.get(_file_key(name), [])
            match [file for file in files if _stem(file) == name] or files:
                case [file]:
                    return self.path / file
                case [first, second, *_]:
                    raise InputError(f"{place}: {listed!r} could be {first} or {second} in {self.path}. Remove one.")
        return None


def _stem(file: Path) -> str:
    return from_disk(str(file.with_suffix("")))


def _file_key(name: str) -> str:
    return normalize_name(name).casefold()
