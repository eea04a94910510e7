"""`paceline report`: an HTML page that shows how a training run or a benchmark run went, and what limited its speed."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from paceline.bench import results
from paceline.bench.results import Prediction, Row, Run, describe_machines
from paceline.errors import InputError
from paceline.files import write_atomically
from paceline.recording import RankRecord, all_tracks, perfetto_trace
from paceline.report.diagnosis import (
    NOTABLE_SHARE,
    Breakdown,
    Diagnosis,
    diagnose,
    format_ms,
    format_rank,
    measure_links,
)
from paceline.report.training_run import Metrics, SharedTimeline, TrainingRun, choose_timeline, read_training_run

try:
    import jinja2
    from matplotlib.ticker import MaxNLocator

    from paceline.report.charts import Chart, Line, draw
except ModuleNotFoundError as error:
    raise InputError("a report needs Matplotlib and Jinja. Run `pip install 'paceline[report]'`.") from error

_SHOWN_PARTS = ("data", "forward", "backward", "update", "other", "network")
_NO_SCORES = {"epoch", "step", "examples", "loss"}
_DRAWN_RANKS = 4
_Series = tuple[str, Fraction]  # an engine, and its ratio of servers to workers


def write_report(folder: Path, out: Path, trace: Path | None, log: Path | None) -> list[str]:
    """Returns the diagnosis, followed by a sentence about each thing that the page cannot show."""
    if results.is_run(folder):
        template, content = "bench.html", describe_bench(results.read_run(folder))
    else:
        template, content = "training.html", describe_training(read_training_run(folder, log))
    if trace is not None and "trace" not in content:
        raise InputError(f"{folder} has no timeline to export. Leave out --trace, and the page will say why.")
    page = _environment().get_template(template).render(content, name=folder.resolve().name)
    write_atomically(out, page.encode(errors="replace"))
    if trace is not None:
        write_atomically(trace, content["trace"])
    return [content["diagnosis"].sentence, *content["gaps"]]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "ms": format_ms,
        "percent": "{:.3%}".format,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment


class Bar(NamedTuple):
    kind: str
    name: str
    seconds: float
    left: float  # both as shares of the timeline's width
    width: float


def describe_training(run: TrainingRun) -> dict[str, Any]:
    breakdown = Breakdown(run.records)
    gaps = list(run.gaps)
    charts = list(filter(None, _curves(run)))
    page: dict[str, Any] = {"diagnosis": diagnose(breakdown, run.train), "charts": charts, "gaps": gaps}
    if not breakdown.steps:
        if run.records:
            gaps.append(
                "There are no step times and no timeline, because only the first step was recorded by all ranks."
            )
        return page
    step_seconds = breakdown.mean(attrgetter("seconds"))
    slowest = breakdown.slowest(lambda step: step.seconds - step.network)
    page |= {
        "records": run.records,
        "exchanges": breakdown.exchanges,
        "step_count": len(breakdown.steps),
        "step_seconds": breakdown.by_rank(attrgetter("seconds")),
        "parts": {part: breakdown.by_rank(attrgetter(part)) for part in _SHOWN_PARTS},
        "slowest": slowest,
        "straggles": slowest.seconds - slowest.usual_seconds >= NOTABLE_SHARE * step_seconds,
        "links": measure_links(run.records),
    }
    if (timeline := choose_timeline(run.records, step_seconds)) is None:
        gaps.append("There is no timeline, because that needs at least three steps.")
        return page
    return page | _describe_timeline(timeline, run.records, slowest.record)


def _curves(run: TrainingRun) -> Iterator[Chart | None]:
    def points(lines: list[Metrics], name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in lines if name in line]

    def both(names: list[str]) -> list[Line]:
        sources = [(name, label, lines) for name in names for label, lines in stages]
        return [
            Line(f"{label} {name}", points(lines, name), colour) for colour, (name, label, lines) in enumerate(sources)
        ]

    stages = ("training", run.train), ("validation", run.validation)
    if losses := run.losses:
        lines = [Line(name, pairs, colour) for colour, (name, pairs) in enumerate(losses.points.items())]
        yield draw(f"Loss, from {Path(*losses.source.parts[-2:])}", lines, losses.axis)
    else:
        yield draw("Loss", both(["loss"]), "step")
    validated = [name for line in run.validation for name in line if name not in _NO_SCORES]
    scores = list(dict.fromkeys(validated)) or ["accuracy"]
    yield draw("Mean average precision" if "map" in scores else "Accuracy", both(scores), "step")
    if speeds := points(run.train, "samples_per_second"):
        yield draw("Speed", [Line("samples per second, of all workers", speeds, 0)], "step")
    elif run.records:
        speeds = [(step.number, 1 / step.seconds) for step in run.records[0].steps if step.seconds > 0]
        yield draw("Speed", [Line("steps per second", speeds, 0)], "step")


def _describe_timeline(timeline: SharedTimeline, records: list[RankRecord], slowest: RankRecord) -> dict[str, Any]:
    start_seconds, seconds = timeline.start_seconds, timeline.end_seconds - timeline.start_seconds
    names = {record.rank: format_rank(record) for record in records}
    drawn = sorted(sorted(timeline.spans, key=lambda rank: rank != slowest.rank)[:_DRAWN_RANKS])

    def bars(rank: int) -> Iterator[tuple[str, list[Bar]]]:
        for name, track in all_tracks(timeline.spans[rank]).items():
            shown = []
            for kind, label, _, began, ended in track:
                left, right = max((began - start_seconds) / seconds, 0), min((ended - start_seconds) / seconds, 1)
                if left < right:
                    shown.append(Bar(kind, label, ended - began, left, right - left))
            if shown:
                yield name, shown

    ticks_ms = MaxNLocator(8).tick_values(0, 1000 * seconds)
    return {
        "timeline": timeline,
        "tracks": {names[rank]: dict(bars(rank)) for rank in drawn},
        "ticks": {f"{ms:g} ms": ms / 1000 / seconds for ms in ticks_ms if 0 <= ms < 930 * seconds},
        "trace": perfetto_trace({names[rank]: spans for rank, spans in timeline.spans.items()}),
    }


def describe_bench(run: Run) -> dict[str, Any]:
    return {
        "run": run,
        "machines": describe_machines(run),
        "diagnosis": _diagnose_bench(run.rows),
        "gaps": list(_gaps(run)),
        "charts": list(filter(None, _charts(run))),
        "metrics": dict.fromkeys(metric for row in run.rows for metric in row.samples),
    }


def _gaps(run: Run) -> Iterator[str]:
    if run.state == "unfinished":
        yield "The suite is unfinished: it is still running, or was stopped."
    for row in run.rows:
        if row.error:
            yield f"{row.engine} has no results for {_format_case(row)}: {row.error}"


def _diagnose_bench(rows: list[Row]) -> Diagnosis:
    """Describes the case in which the suite's first paceline engine scales worst."""
    cases: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row.engine.startswith("paceline") and row.workers > 1 and (scaling := row.mean("scaling") or 0) > 0:
            cases[_format_case(row)][row.engine] = scaling
    if not cases:
        return Diagnosis("unknown", "No scaling of paceline was measured: run it on a model and two or more workers.")
    plain = {case: engines.get("paceline") or next(iter(engines.values())) for case, engines in cases.items()}
    case = min(plain, key=plain.__getitem__)
    if plain[case] >= 1 - NOTABLE_SHARE:
        return Diagnosis(
            "none",
            f"The network is hidden, as even {case} reaches {plain[case]:.0%} of perfect scaling: to go faster, add "
            "workers.",
        )
    best, scaling = max(cases[case].items(), key=lambda item: item[1])
    advice = f"use {best}, which reaches {scaling:.0%}"
    if scaling < (1 + NOTABLE_SHARE) * plain[case]:
        advice = "no engine of this suite does much better, so try servers or a stronger codec"
    return Diagnosis("network", f"At worst, {case} reaches {plain[case]:.0%} of perfect scaling: {advice}.")


def _format_case(row: Row) -> str:
    servers = f" and {row.servers} server{'s' * (row.servers > 1)}" if row.servers else ""
    return f"{row.model} on {row.workers} worker{'s' * (row.workers > 1)}{servers} over {row.link} links"


def _charts(run: Run) -> Iterator[Chart | None]:
    rows = [row for row in run.rows if row.engine != "solo"]
    colours = {series: colour for colour, series in enumerate(dict.fromkeys(map(_series_of, rows)))}
    for model, link in dict.fromkeys((row.model, row.link) for row in rows):
        measured = [row for row in rows if (row.model, row.link) == (model, link)]
        predicted = [line for line in run.predictions if (line.model, line.link) == (model, link)]
        for metric, title in ("speed", "samples per second"), ("scaling", "share of perfect scaling"):
            lines = list(_lines(measured, predicted, metric, colours))
            yield draw(f"{model}, {link} links: {title}", lines, "workers", log2_x=True)


def _lines(rows: list[Row], predictions: list[Prediction], metric: str, colours: dict[_Series, int]) -> Iterator[Line]:
    measured, predicted = defaultdict(list), defaultdict(list)
    for row in rows:
        if (value := row.mean(metric)) is not None:
            measured[_series_of(row)].append((row.workers, value))
    for line in predictions:
        # A prediction's number of servers is rounded, so find the measured series with the nearest ratio.
        engine, share = _series_of(line)
        if alike := [series for series in measured if series[0] == engine]:
            nearest = min(alike, key=lambda series: abs(series[1] - share))
            predicted[nearest].append((line.workers, getattr(line, f"predicted_{metric}")))
    for series, points in measured.items():
        engine, share = series
        label = f"{engine}, servers {share.numerator}:{share.denominator}" if share else engine
        yield Line(label, points, colours[series])
        yield Line(f"{label}, predicted", predicted[series], colours[series], dashed=True)


def _series_of(row: Row | Prediction) -> _Series:
    return row.engine, Fraction(row.servers, max(row.workers, 1))
