"""Reads the loss that a user's script has logged, with Hugging Face's Trainer, Lightning's CSV logger or `print`."""

import csv
import json
import math
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from paceline.errors import InputError
from paceline.files import reading
from paceline.launch.jobs import JobFolder

# In the order of preference. The state that Trainer saves after training has more steps than any checkpoint's.
_LOG_FILES = (
    "trainer_state.json",
    "checkpoint-*/trainer_state.json",
    "metrics.csv",
    "version_*/metrics.csv",
    "*/version_*/metrics.csv",
)
_MAX_CURVES, _MAX_POINTS = 6, 1000
_MAX_LINE_CHARACTERS = 100_000
_CLOCK_SLACK_SECONDS = 60

# Such as loss, eval_loss, train_loss_step, Loss/train or "val loss", but not loss_scale.
_NAME = (
    r"(?:(?:train|training|val|valid|validation|eval|test) )?"
    r"(?:\w[\w/.-]{0,40})?loss(?:_step|_epoch|[_/](?:train|val|valid|eval|test))?"
)
_IS = r"""["']?\s{0,20}[:=]?\s{0,20}(?:["'\[]|tensor\(|np\.float\d\d\()?"""
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_LOSS = re.compile(rf"(?<!\w)({_NAME}){_IS}((?>{_NUMBER}(?:,\d+)*))(?![\w%]|\.\d)", re.IGNORECASE)
_AXES = {
    "step": re.compile(rf"\b(?:global[_ ]step|step|iter|iteration|batch){_IS}(\d+(?:,\d\d\d)*)", re.IGNORECASE),
    "epoch": re.compile(rf"\bepoch{_IS}(\d+(?:\.\d+)?)", re.IGNORECASE),
}
_TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_OTHER_RANK = re.compile(r"\[\S+ (rank [1-9]|server \d)\d*\] ")  # as `paceline logs` labels a line
_PROGRESS_BAR = re.compile(r"%\||it/s|s/it")
_SUMMARY = "train_runtime"  # Trainer's last entry, whose train_loss is the mean of the whole run

Entry = dict[str, float]
"""The losses that were logged together, by name, with the "step" and "epoch" if they were logged too."""


class LossCurves(NamedTuple):
    source: Path
    axis: str
    points: dict[str, list[tuple[float, float]]]
    """By the script's own name for each loss."""
    gaps: list[str]


def find_log(folder: Path) -> Path | None:
    """The newest file of Trainer or Lightning in `folder`."""

    def numbers(path: Path) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", path.parent.name)]

    return next((max(paths, key=numbers) for pattern in _LOG_FILES if (paths := sorted(folder.glob(pattern)))), None)


def find_job_logs(run_id: str | None, recorded_seconds: float) -> list[Path]:
    """Rank 0's output, if this machine launched the job. A job that restarted with fewer workers has several files."""
    for job in JobFolder.all():
        # A later job gets the same number if the folder of jobs has been deleted.
        if run_id == f"paceline-{socket.gethostname()}-{job.name}":
            is_earlier = job.describe().started < recorded_seconds + _CLOCK_SLACK_SECONDS
            return sorted(job.path.glob("rank-0-of-*.log"), key=lambda path: path.stat().st_mtime) if is_earlier else []
    return []


def read_losses(paths: Sequence[Path]) -> LossCurves:
    """Raises `InputError` if the files, which continue each other, hold no loss."""
    entries = [entry for path in paths for entry in _read_entries(path)]
    by_name = defaultdict(list)
    for entry in entries:
        for name in entry.keys() - _AXES:
            by_name[name].append(entry)
    if not by_name:
        raise InputError(f"{paths[0]} has no loss. Log it under a name that ends in loss, as in `step 10 loss 1.23`.")
    names = sorted(by_name, key=lambda name: (-len(by_name[name]), name))
    axis = _choose_axis(by_name[names[0]])
    count = 0
    for entry in entries:
        count += names[0] in entry
        entry["log entry"] = count

    points, gaps = {}, []
    for name in names[:_MAX_CURVES]:
        pairs = [(entry[axis], entry[name]) for entry in by_name[name] if axis in entry]
        points[name] = _thin([(x, loss) for x, loss in pairs if math.isfinite(loss)])
        if diverged := [x for x, loss in pairs if not math.isfinite(loss)]:
            gaps.append(f"The curve of {name} leaves out NaN and infinity, which begin at {axis} {diverged[0]:.10g}.")
    if names[_MAX_CURVES:]:
        gaps.append(f"Only {_MAX_CURVES} of the {len(names)} losses in {paths[0].name} are drawn.")
    return LossCurves(paths[0], axis, points, gaps)


def _choose_axis(entries: list[Entry]) -> str:
    """Steps may start again in each epoch, and many entries may share one epoch."""
    if all("step" in entry for entry in entries) and all(a["step"] <= b["step"] for a, b in pairwise(entries)):
        return "step"
    if all("epoch" in entry for entry in entries) and all(a["epoch"] < b["epoch"] for a, b in pairwise(entries)):
        return "epoch"
    return "log entry"


def _thin(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Means of neighbouring points, so that the page's size does not depend on the run's length."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], fmean(loss for _, loss in run)) for run in runs]


def _read_entries(path: Path) -> list[Entry]:
    with reading(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            if path.suffix.lower() == ".json":
                history = json.load(file)["log_history"]
                return [_entry(fields.items()) for fields in history if _SUMMARY not in fields]
            lines = iter(lambda: file.readline(_MAX_LINE_CHARACTERS), "")
            return list(_table_entries(lines) if path.suffix.lower() in (".csv", ".tsv") else _printed_entries(lines))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, csv.Error) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"the loss cannot be read from {path}: {cause}. Give --log a trainer_state.json, a metrics.csv or the "
                "script's output, in UTF-8 and as it was written."
            ) from error


def _entry(fields: Iterable[tuple[str, object]]) -> Entry:
    """Keeps the losses and the axes."""
    entry = {}
    for name, value in fields:
        key = name.strip().lower() if name.strip().lower() in _AXES else name.strip()
        if (key in _AXES or re.fullmatch(_NAME, key, re.IGNORECASE)) and str(value).strip() not in ("", "None"):
            try:
                entry[key] = float(str(value))
            except ValueError:
                raise ValueError(f"{key} must be a number such as 1.5, but got {str(value)[:40]!r}") from None
    return entry


def _table_entries(lines: Iterator[str]) -> Iterator[Entry]:
    for line in lines:  # A title may stand above the header.
        delimiter = max(",;\t", key=line.count)
        header = next(csv.reader([line], delimiter=delimiter), [])
        if any(name.strip().lower() in _AXES for name in header):
            break
    else:
        raise ValueError("it has no column named step or epoch")
    for row in csv.reader(lines, delimiter=delimiter):
        # Spreadsheets that separate with semicolons write a decimal comma.
        cells = [cell.replace(",", ".") for cell in row] if delimiter == ";" else row
        if row != header:
            yield _entry(zip(header, cells, strict=False))


def _printed_entries(lines: Iterator[str]) -> Iterator[Entry]:
    shown: dict[str, str] = {}
    for line in lines:
        if "loss" not in line.lower() or _SUMMARY in line or _OTHER_RANK.match(line):
            continue
        line = _TERMINAL_CODE.sub("", line)
        losses = dict(_LOSS.findall(line))
        if _PROGRESS_BAR.search(line):  # It is drawn again and again with the same losses.
            losses = {name: text for name, text in losses.items() if shown.get(name) != text}
            shown |= losses
        axes = ((axis, found[1].replace(",", "")) for axis, pattern in _AXES.items() if (found := pattern.search(line)))
        if losses:
            yield _entry(chain(losses.items(), axes))
