"""Reads the folder of a training run, however the run ended, and aligns the ranks' timelines on one clock."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from paceline.errors import InputError, PacelineError
from paceline.files import reading
from paceline.recording import FILE_NAME, FORMAT_VERSION, RankRecord, Timeline
from paceline.report.losses import LossCurves, find_job_logs, find_log, read_losses
from paceline.telemetry import Span

METRICS = "metrics.jsonl"
_RECORDS = TypeAdapter(list[RankRecord], config=ConfigDict(allow_inf_nan=False))
_NAMED_RANKS = 8

Metrics = dict[str, float]


@dataclass(frozen=True)
class TrainingRun:
    train: list[Metrics]
    validation: list[Metrics]
    records: list[RankRecord]  # in the order of their ranks, and each with some steps
    gaps: list[str]  # a sentence about each thing that is missing
    losses: LossCurves | None = None  # of a user's own script


def read_training_run(folder: Path, log: Path | None = None) -> TrainingRun:
    """`log` is a file with the loss of a user's own script, or a folder with Trainer's or Lightning's file."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the --out of `paceline train` or of `paceline bench`.")
    if not (log or find_log(folder) or any((folder / name).exists() for name in (METRICS, FILE_NAME))):
        raise InputError(
            f"{folder} has neither {METRICS} nor {FILE_NAME}. They are written on rank 0's host after a few steps. "
            "To record a loop of your own, set PACELINE_RECORD to a folder."
        )
    gaps: list[str] = []
    lines = [line for line in _read_objects(folder / METRICS, gaps) if "step" in _finite_numbers(line)]
    train, validation = (
        [_finite_numbers(line) for line in lines if line.get("event") == event] for event in ("train", "validation")
    )
    records = _read_records(folder / FILE_NAME, gaps)
    losses = None
    if log or not train:
        losses = _read_losses(folder, log, records[0].run_id if records else None, gaps)
    elif not validation:
        gaps.append("There is no validation: the run had no --data-val, or did not finish an epoch.")
    if records:
        gaps += _describe_coverage(records, logged_step=max((line["step"] for line in train), default=0))
    else:
        gaps.append(f"There are no step times and no timeline, since the folder has no {FILE_NAME} with steps.")
    return TrainingRun(train, validation, records, gaps, losses)


def _read_losses(folder: Path, log: Path | None, run_id: str | None, gaps: list[str]) -> LossCurves | None:
    """A log that the user has named must be readable. One that was merely found need not be."""
    if log and log.is_dir() and not find_log(log):
        raise InputError(f"--log {log} has no trainer_state.json or metrics.csv. Name the file that has the loss.")
    try:
        if path := log if log and not log.is_dir() else find_log(log or folder):
            losses = read_losses([path])
        elif run_id and (paths := find_job_logs(run_id, (folder / FILE_NAME).stat().st_mtime)):
            losses = read_losses(paths)
        else:
            gaps.append("There is no loss curve, since no log of the script was found. Name one with --log.")
            return None
    except PacelineError as error:
        if log:
            raise
        gaps.append(f"There is no loss curve, since {error}")
        return None
    gaps += losses.gaps
    return losses


def _read_objects(path: Path, gaps: list[str]) -> list[dict[str, Any]]:
    with reading(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    parsed = {number: _parse(line) for number, line in enumerate(lines, 1) if line.strip()}
    if broken := [number for number, fields in parsed.items() if not isinstance(fields, dict)]:
        more = f", as are {len(broken) - 1} more" if broken[1:] else ""
        gaps.append(f"Line {broken[0]} of {path.name} is cut short or damaged and is left out{more}.")
    return [fields for fields in parsed.values() if isinstance(fields, dict)]


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None


def _finite_numbers(line: dict[str, Any]) -> Metrics:
    return {name: value for name, value in line.items() if isinstance(value, float) and math.isfinite(value)}


def _read_records(path: Path, gaps: list[str]) -> list[RankRecord]:
    objects = _read_objects(path, gaps)
    if (
        version := max((_finite_numbers(fields).get("format_version", 0) for fields in objects), default=0)
    ) > FORMAT_VERSION:
        raise InputError(f"{path} has format {version:g}, but this version reads {FORMAT_VERSION}. Upgrade paceline.")
    try:
        records = _RECORDS.validate_python(objects)
    except ValueError:
        gaps.append(f"{path.name} is left out, because it is damaged or was not written by paceline.")
        return []
    return sorted((record for record in records if record.steps), key=lambda record: record.rank)


def _describe_coverage(records: list[RankRecord], logged_step: float) -> Iterator[str]:
    first = records[0]
    # Asynchronous ranks count their own batches.
    counts_steps = first.updater != "asynchronous store"
    reached = f" after step {first.last_step}" if counts_steps else ""
    reached += f" of {first.planned_steps}" if counts_steps and first.planned_steps else ""
    if first.state == "failed":
        yield f"The run is unfinished: it failed or was stopped{reached}."
    elif first.state == "running":
        yield f"The run is unfinished: it is still running, or was killed. Its recording was last written{reached}."
    elif counts_steps and logged_step > first.last_step:
        yield f"The recording ends{reached}, so the later steps, which another job took, are only in the curves."
    if first.first_step:
        yield f"The run was resumed after step {first.first_step}. The earlier steps are only in the curves."
    if (absent := first.world_size - len(records)) > 0:
        present = {record.rank for record in records}
        ranks = [rank for rank in range(len(present) + min(absent, _NAMED_RANKS)) if rank not in present]
        named = ", ".join(map(str, ranks)) + (f" and {absent - len(ranks)} more" if absent > len(ranks) else "")
        yield f"There is no recording from rank{'s' * (absent > 1)} {named}, so the diagnosis may miss the cause."
    if first.device == "cuda":
        yield "Times are measured on the CPU, which runs ahead of the GPU, so a wait may appear in the wrong part."
    if first.updater != "engine":
        yield "The timeline has no slices or updates, since the key-value store does not record them."
    if not any(step.forward for step in first.steps):
        yield "Forward was not seen, as with torch.compile, so it counts as other, along with loading data."


class SharedTimeline(NamedTuple):
    step: int
    spans: dict[int, list[Span]]  # each rank's spans of this step and the next
    # The interval from the step's backward to the next one, which holds all of its slices and updates.
    start_seconds: float
    end_seconds: float


def choose_timeline(records: list[RankRecord], usual_step_seconds: float) -> SharedTimeline | None:
    """Among the timelines that the most ranks recorded, the one whose length is nearest to the usual step time."""
    steps = {timeline.step for record in records for timeline in record.timelines}
    found = [timeline for step in sorted(steps, reverse=True) if (timeline := _merge(records, step))]
    return min(
        found,
        key=lambda timeline: (-len(timeline.spans), abs(_step_seconds(timeline) - usual_step_seconds)),
        default=None,
    )


def _merge(records: list[RankRecord], step: int) -> SharedTimeline | None:
    own = {record.rank: each for record in records for each in record.timelines if each.step == step}
    own = {rank: timeline for rank, timeline in own.items() if _backward_starts(timeline.spans)}
    if not own:
        return None
    spans, starts, ends = {}, [], []
    for (rank, timeline), offset_seconds in zip(own.items(), _offsets_seconds(list(own.values())), strict=True):
        spans[rank] = [span.later_by(offset_seconds) for span in timeline.spans]
        backwards = _backward_starts(timeline.spans)
        starts.append(offset_seconds + max((start for start in backwards if start < 0), default=0.0))
        ends.append(offset_seconds + backwards[-1])
    return SharedTimeline(step, spans, min(starts), max(ends)) if max(ends) > min(starts) else None


def _backward_starts(spans: list[Span]) -> list[float]:
    return sorted(span.start_seconds for span in spans if span.kind == "backward")


def _step_seconds(timeline: SharedTimeline) -> float:
    return timeline.end_seconds - timeline.start_seconds


def _offsets_seconds(timelines: list[Timeline]) -> list[float]:
    """How much later than the first each timeline starts. The hosts' clocks are used where they are plausible."""
    collectives = list(filter(None, map(_metadata_span, timelines)))
    if len(collectives) == len(timelines):
        # All ranks end that collective together, to within its duration on the last rank to arrive.
        estimates = [collectives[0].end_seconds - span.end_seconds for span in collectives]
        tolerance_seconds = min(span.end_seconds - span.start_seconds for span in collectives)
    else:  # The key-value store has no such collective, but its ranks stay within a step of each other.
        estimates, tolerance_seconds = [0.0] * len(timelines), max(span.end_seconds for span in timelines[0].spans)
    by_clocks = [timeline.wall_seconds - timelines[0].wall_seconds for timeline in timelines]
    return [
        offset if abs(offset - estimate) <= tolerance_seconds else estimate
        for offset, estimate in zip(by_clocks, estimates, strict=True)
    ]


def _metadata_span(timeline: Timeline) -> Span | None:
    collectives = (span for span in timeline.spans if span.kind == "report")
    return min(collectives, key=lambda span: abs(span.start_seconds), default=None)
