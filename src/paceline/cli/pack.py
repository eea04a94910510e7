"""`paceline pack`: lists of images, and `.rec` files from them."""

import os
import re
import signal
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Argument, Option

from paceline import log
from paceline.data.recordio.lists import ListOptions, find_lists, list_images, write_lists
from paceline.data.recordio.packing import Packer, Reencoder
from paceline.errors import InputError
from paceline.flags import command, flag_name

_EXTENSION = re.compile(r"\.\w+")


@command
def pack(
    places: Annotated[
        list[str], Argument(metavar="PREFIX ROOT", help="The start of the lists' paths, and the folder of images.")
    ],
    listing: ListOptions,
    reencoder: Reencoder,
    make_list: Annotated[bool, Option("--list", help="Write PREFIX.lst, and pack nothing.")] = False,
    exts: Annotated[
        list[str] | None, Option(metavar=".EXT...", help="The extensions to list.  [default: all images]")
    ] = None,
    pass_through: Annotated[bool, Option("--pass-through", help="Pack each file's bytes as they are.")] = False,
    pack_label: Annotated[bool, Option("--pack-label", help="Keep all of a line's labels.")] = False,
    num_thread: Annotated[int | None, Option(min=1, max=256, help="Processes.  [default: one for each core]")] = None,
    skip_corrupt: Annotated[bool, Option("--skip-corrupt", help="Skip missing and corrupt images.")] = False,
) -> None:
    prefix, root, endings = _parse_arguments(places, exts or [])
    if make_list or pass_through:
        _warn_of_unused(reencoder, "with --list" if make_list else "with --pass-through")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))  # so that partial files are removed
    if make_list:
        _make_lists(prefix, root, listing, endings)
        return
    if endings:
        log.warning("--exts has no effect without --list.")
    _warn_of_unused(listing, "without --list")
    packer = Packer(
        root=root,
        reencoder=None if pass_through else reencoder,
        pack_label=pack_label,
        skip_corrupt=skip_corrupt,
        processes=num_thread or len(os.sched_getaffinity(0)),
    )
    _pack_lists(prefix, packer)


def _parse_arguments(places: list[str], exts: list[str]) -> tuple[Path, Path, tuple[str, ...]]:
    # im2rec.py's --exts takes several words. Typer gives it the first, and the others arrive as arguments.
    if exts and len(places) > 2:
        exts = exts + [word for word in places if _EXTENSION.fullmatch(word)]
        places = [word for word in places if not _EXTENSION.fullmatch(word)]
    if len(places) != 2:
        raise InputError(
            f"expected PREFIX and ROOT, but got {places}. Quote a path with spaces, start each of --exts with a dot, "
            "and give flags such as --list no value."
        )
    prefix, root = map(Path, places)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder of images after PREFIX.")
    endings = tuple(f".{word.lower()}" for word in re.findall(r"[^\s,.*][^\s,]*", " ".join(exts)))
    return prefix.resolve() if prefix.name in ("", "..") else prefix, root, endings


def _make_lists(prefix: Path, root: Path, options: ListOptions, extensions: tuple[str, ...]) -> None:
    entries, folders = list_images(root, options, extensions)
    lengths = write_lists(prefix, entries, options)
    if options.recursive:
        for number, folder in enumerate(folders):
            _print_escaped(f"{folder} {number}")
    for path, length in lengths.items():
        _print_escaped(f"Listed {length} images in {path}")


def _pack_lists(prefix: Path, packer: Packer) -> None:
    name = TextColumn("{task.description}", markup=False)
    for checked in [packer.check(path) for path in find_lists(prefix)]:
        path, length, class_names = checked
        with Progress(
            name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=Console(stderr=True)
        ) as bar:
            count, names_path = packer.pack(checked, partial(bar.advance, bar.add_task(path.name, total=length)))
        skipped = f", and skipped {length - count}" if count < length else ""
        _print_escaped(f"Packed {count} images in {path.with_suffix('.rec')}{skipped}")
        if names_path:
            _print_escaped(f"Named their {len(class_names)} classes in {names_path}; keep it beside the .rec")


def _warn_of_unused(options: Any, condition: str) -> None:
    for field in fields(options):
        if getattr(options, field.name) != field.default:
            log.warning(f"{flag_name(field.name)} has no effect {condition}.")


def _print_escaped(text: str) -> None:
    print(text.encode(errors="backslashreplace").decode())  # a file's name need not be valid UTF-8
