"""What `recording.jsonl` holds for `paceline report`, which is a line for each rank.

The spans of a run of any length are reduced to a bounded sample of steps, and a few timelines.
"""

import json
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paceline import telemetry
from paceline.plan.order import busy_seconds
from paceline.telemetry import EXECUTOR_PREFIX, Span

FILE_NAME = "recording.jsonl"
FORMAT_VERSION = 2
# Where spans of several parts overlap, the time counts towards the first of these.
PARTS = ("pause", "network", "data", "update", "backward", "forward")
# `step()` counts as updating only where nothing else does, because it may run forward and backward in a closure.
_PART_OF_PRIORITY = (*PARTS, "update")
_PRIORITIES = {kind: priority for priority, kind in enumerate((*PARTS, "step"))} | {"wait": PARTS.index("network")}
_LANE_TRACKS = {"exchange": "slices", "factors": "factors", "update": "updates"}

MAX_STEPS = 256
_MAX_TIMELINES = 3
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Step(NamedTuple):
    """An optimizer step, timed from the end of the previous one's last backward to the end of its own, in seconds."""

    number: int
    pause: float  # validation and checkpoints, which do not count towards the step
    network: float  # waiting for the exchange, and so for other ranks
    data: float
    update: float
    backward: float
    forward: float
    other: float
    wire: float  # with communication in flight, which overlaps all of the above
    exchanges: int = 1  # how often one model's gradients were averaged. Format 1 counted each time as a step.

    @property
    def seconds(self) -> float:
        return self.data + self.forward + self.backward + self.update + self.network + self.other


class Timeline(NamedTuple):
    """The spans of a step and of the next step, with times relative to the boundary between them."""

    step: int
    wall_seconds: float  # that boundary, by this host's clock
    spans: list[Span]


class Flow(NamedTuple):
    """What a rank has sent to another host, and for how long its connections had data in flight."""

    source: str
    destination: str
    sent_bytes: int
    busy_seconds: float


@dataclass
class RankRecord:
    rank: int
    world_size: int
    host: str
    device: str
    servers: int = 0
    first_step: int = 0  # the step from which the job resumed
    last_step: int = 0
    planned_steps: int | None = None  # known only to a recipe
    state: Literal["running", "failed", "ended"] = "running"
    updater: Literal["engine", "store", "asynchronous store"] = "engine"
    compression: str = "none"
    steps: list[Step] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    run_id: str | None = None  # the launcher's name for the job; from format 2 on
    format_version: int = FORMAT_VERSION


def training_track(spans: Iterable[Span]) -> list[Span]:
    """What the training thread was doing at each moment. Each span's kind is one of `PARTS`."""
    changes: list[tuple[float, int, int]] = []
    for kind, _, thread, start_seconds, end_seconds in spans:
        if kind in _PRIORITIES and not thread.startswith(EXECUTOR_PREFIX):
            changes += (start_seconds, _PRIORITIES[kind], 1), (end_seconds, _PRIORITIES[kind], -1)
    track, depths = [], [0] * len(_PART_OF_PRIORITY)
    part, since_seconds = None, 0.0
    for seconds, priority, change in sorted(changes):
        depths[priority] += change
        if (first := next((_PART_OF_PRIORITY[each] for each, depth in enumerate(depths) if depth > 0), None)) != part:
            if part is not None:
                track.append(Span(part, "", "", since_seconds, seconds))
            part, since_seconds = first, seconds
    return track


def all_tracks(spans: list[Span]) -> dict[str, list[Span]]:
    by_thread = defaultdict(list)
    for span in spans:
        # An executor without a thread of its own only queues work for a GPU, which takes negligible time.
        if span.thread.startswith(EXECUTOR_PREFIX) and span.kind in _LANE_TRACKS:
            by_thread[span.thread].append(span)
    tracks = {"training": training_track(spans), "layers": [span for span in spans if span.kind.endswith(" layer")]}
    for kind, name in _LANE_TRACKS.items():
        alike = [track for _, track in sorted(by_thread.items()) if track[0].kind == kind]
        tracks |= {f"{name} {number}" if len(alike) > 1 else name: track for number, track in enumerate(alike, 1)}
    return {name: track for name, track in tracks.items() if track}


def perfetto_trace(spans_by_process: Mapping[str, list[Span]]) -> bytes:
    """The spans in the Trace Event format, which Perfetto and chrome://tracing open."""
    origin_seconds = min((span.start_seconds for spans in spans_by_process.values() for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    for pid, (process, spans) in enumerate(spans_by_process.items(), 1):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}})
        for name, track in all_tracks(spans).items():
            where = {"pid": pid, "tid": len(spans_by_process) + len(events)}  # Perfetto needs unique ids.
            events.append(where | {"ph": "M", "name": "thread_name", "args": {"name": name}})
            for span in track:
                start, end = (round(1e6 * (at - origin_seconds)) for at in (span.start_seconds, span.end_seconds))
                label = {"name": span.name or span.kind, "cat": span.kind}
                events.append(where | label | {"ph": "X", "ts": start, "dur": end - start})
    return json.dumps({"traceEvents": events}, separators=(",", ":")).encode()


class StepEnd(NamedTuple):
    step: int
    seconds: float
    wire_seconds: float = 0.0  # timed on a GPU, whose host cannot see the communication
    exchanges: int = 1


def has_timeline(steps_taken: int) -> bool:
    """True at powers of two, so that all ranks choose the same steps without communicating."""
    return steps_taken > 1 and steps_taken.bit_count() == 1


class StepSampler:
    def __init__(self, start: StepEnd) -> None:
        self.steps: list[Step] = []
        self.timelines: deque[Timeline] = deque(maxlen=_MAX_TIMELINES)
        self._first_step = start.step
        self._sampled_share = 1.0
        self._boundaries = deque([start], maxlen=2)
        self._earlier: list[Span] = []  # the spans that ended between the two boundaries
        self._later: deque[Span] = deque(maxlen=telemetry.spans.maxlen)

    def add(self, spans: Iterable[Span]) -> None:
        self._later.extend(spans)

    def end_step(self, boundary: StepEnd) -> None:
        """Summarizes the previous step, whose deferred updates have only now ended."""
        spans = []
        while self._later and self._later[0].end_seconds <= boundary.seconds:
            spans.append(self._later.popleft())
        if len(self._boundaries) == 2:
            self._summarize(self._earlier + spans, has_next_step=boundary.step > self._boundaries[1].step)
        self._earlier = spans
        self._boundaries.append(boundary)

    def finish(self) -> None:
        self.end_step(self._boundaries[-1]._replace(seconds=math.inf))

    def _summarize(self, spans: list[Span], *, has_next_step: bool) -> None:
        start, end = self._boundaries
        if end.step != start.step + 1:
            return
        if has_next_step and has_timeline(end.step - self._first_step):
            wall_seconds = time.time() - time.perf_counter() + end.seconds
            self.timelines.append(Timeline(end.step, wall_seconds, [span.later_by(-end.seconds) for span in spans]))
        if self._is_sampled(end.step):
            self.steps.append(_split(spans, start, end))
        if len(self.steps) > MAX_STEPS:
            self._sampled_share /= 2
            self.steps = [step for step in self.steps if self._is_sampled(step.number)]

    def _is_sampled(self, step: int) -> bool:
        # Taking every nth step would be biased, because a loader with n processes stalls in every nth step.
        return step * _GOLDEN_RATIO % 1 < self._sampled_share


def _split(spans: list[Span], start: StepEnd, end: StepEnd) -> Step:
    def within(span: Span) -> tuple[float, float]:
        return max(span.start_seconds, start.seconds), min(span.end_seconds, end.seconds)

    parts = dict.fromkeys(PARTS, 0.0)
    for span in training_track(spans):
        began, ended = within(span)
        parts[span.kind] += max(ended - began, 0.0)
    parts["other"] = max(end.seconds - start.seconds - sum(parts.values()), 0.0)
    exchanging_seconds = busy_seconds(within(span) for span in spans if span.kind in ("exchange", "factors"))
    parts["wire"] = max(exchanging_seconds, end.wire_seconds)
    return Step(end.step, exchanges=end.exchanges, **{name: round(seconds, 6) for name, seconds in parts.items()})
