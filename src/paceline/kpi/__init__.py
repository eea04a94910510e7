"""`paceline kpi`: checks all of a run's KPIs against a baseline, or accepts the run as the baseline."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from pathlib import Path

from pydantic import AwareDatetime, BaseModel

from paceline.bench import results
from paceline.bench.results import format_table
from paceline.bench.suite import FILE_NAME, read_suite
from paceline.errors import InputError, PacelineError
from paceline.files import write_atomically
from paceline.kpi.comparison import FALSE_ALARM_RATE, Comparison, compare, find_rule, invalid_reason, matches
from paceline.text import format_count, format_list

FORMAT = 1
HISTORY = "baseline.json"
_PADDLE_BASELINE = "latest_kpis"
_SAME_RUN_SECONDS = 3600
_CLOCK_SLACK_SECONDS = 2  # Some file systems round a file's time.


class AcceptedRun(BaseModel):
    """One entry of `baseline.json`. `samples` counts the lines that the run added to each KPI's file."""

    started: AwareDatetime | None = None
    hardware: str | None = None
    versions: str | None = None
    samples: dict[str, int] = {}


class History(BaseModel):
    format: int = FORMAT
    runs: list[AcceptedRun] = []


class Baseline:
    """The folder need not exist yet. A PaddlePaddle task keeps its baseline in a subfolder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / _PADDLE_BASELINE if (folder / _PADDLE_BASELINE).is_dir() else folder
        self.files, self.history = results.find_kpis(self.folder), History()
        if (path := self.folder / HISTORY).exists():
            fix = ". Restore it, or delete it to treat the samples as one run"
            self.history = results.read_versioned(path, History, FORMAT, fix)

    def runs_of(self, name: str) -> list[list[float]]:
        """The KPI's samples, grouped by run. A file that was edited by hand counts as one run."""
        samples, counts = results.read_kpi(self.files[name]), self._counts(name)
        if sum(counts) != len(samples) or not counts:
            return [samples]
        return [samples[start:end] for start, end in pairwise([0, *accumulate(counts)])]

    def history_of(self, kept: dict[str, list[list[float]]]) -> list[AcceptedRun]:
        """The history of only these KPIs, given `runs_of` for each. Samples of unknown origin come first."""
        unknown = {name: len(runs[0]) for name, runs in kept.items() if list(map(len, runs)) != self._counts(name)}
        accepted_runs = [AcceptedRun(samples=unknown)]
        for accepted_run in self.history.runs:
            samples = {
                name: count for name, count in accepted_run.samples.items() if name in kept and name not in unknown
            }
            accepted_runs.append(accepted_run.model_copy(update={"samples": samples}))
        return [accepted_run for accepted_run in accepted_runs if accepted_run.samples]

    def write_history(self, runs: list[AcceptedRun]) -> None:
        write_atomically(self.folder / HISTORY, History(runs=runs).model_dump_json(indent=1).encode() + b"\n")

    def _counts(self, name: str) -> list[int]:
        return [accepted_run.samples[name] for accepted_run in self.history.runs if name in accepted_run.samples]


class CandidateRun:
    """The run that is checked. `record` is None unless `paceline bench` wrote the folder."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(
                f"{folder} is not a folder. Give the --out of `paceline bench`, or a folder of *{results.KPI_SUFFIX}."
            )
        self.folder, self.files = folder, results.find_kpis(folder)
        self.record = results.read_run(folder) if results.is_run(folder) else None

    @property
    def accepted_run(self) -> AcceptedRun:
        if not self.record:
            return AcceptedRun()
        hardware, versions = results.describe_machines(self.record)
        return AcceptedRun(started=self.record.started, hardware=hardware, versions=versions)

    def errors(self) -> list[str]:
        """The reasons why none of the run's metrics can be trusted."""
        if not self.record or self.record.state == "complete":
            return []
        errors = {f"{row.shape} on {row.link} links failed: {row.error}": 0 for row in self.record.rows if row.error}
        return list(errors) or ["the run is unfinished: it crashed, was stopped, or is still going."]

    def stale(self, baseline: Baseline, max_age_hours: float | None) -> dict[str, str]:
        """The KPIs whose files are left over from an earlier run, each with the evidence."""
        written = {name: _modified_time(path) for name, path in self.files.items()}
        started = self.record.started if self.record else None
        accepted = [accepted_run.started for accepted_run in baseline.history.runs if accepted_run.started]
        if max_age_hours is not None:
            limit, why = time.time() - 3600 * max_age_hours, f"more than {max_age_hours:g} h ago"
            written = {name: min(at, started.timestamp()) if started else at for name, at in written.items()}
        elif started and accepted and started < max(accepted):
            return dict.fromkeys(
                written, f"the run began at {_format_time(started.timestamp())}, before the baseline's"
            )
        elif started:
            limit, why = started.timestamp() - _CLOCK_SLACK_SECONDS, "before the run began"
        else:
            newest = max([*written.values(), *map(_modified_time, baseline.files.values())], default=0)
            limit, why = newest - _SAME_RUN_SECONDS, "over an hour before the newest KPI file; --max-age may allow it"
        return {name: f"written at {_format_time(at)}, {why}" for name, at in written.items() if at < limit}


def _modified_time(path: Path) -> float:
    return (path.stat() if path.exists() else path.lstat()).st_mtime


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True)
class GateResult:
    comparisons: list[Comparison]
    errors: list[str]  # of the run as a whole
    warnings: list[str]

    @property
    def fails(self) -> bool:
        return bool(self.errors) or any(comparison.fails for comparison in self.comparisons)

    def lines(self) -> Iterator[str]:
        headings = ["KPI", "baseline", "run", "change", "threshold", "noise", "verdict"]
        # Failures come last, where the end of a CI log shows them.
        in_order = sorted(self.comparisons, key=lambda comparison: comparison.fails)
        yield format_table(headings, map(_cells, in_order), text_columns=(0, 6))
        yield from (f"warning: {warning}" for warning in self.warnings)
        yield from (f"FAILS: {error}" for error in self.errors)
        counts = Counter(comparison.outcome for comparison in self.comparisons)
        failing = sum(comparison.fails for comparison in self.comparisons)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        ending = "Failed" if self.fails else "Passed"
        yield f"{ending}: {failing} of {format_count(len(self.comparisons), 'KPI')} fail ({tally})."

    def write_csv(self, path: Path) -> None:
        write_atomically(path, results.as_csv([Comparison._fields, *self.comparisons]))


class Gate:
    def __init__(self, run: Path, baseline: Path, suite: Path | None, max_age_hours: float | None) -> None:
        if max_age_hours is not None and not max_age_hours > 0:
            raise InputError(f"--max-age must be a positive number of hours or inf, but got {max_age_hours:g}.")
        self._run, self._baseline = CandidateRun(run), Baseline(baseline)
        copies = (folder / FILE_NAME for folder in (run, self._baseline.folder))
        self._suite = suite or next(filter(Path.exists, copies), None)
        self._patterns = read_suite(self._suite).kpis if self._suite else {}
        self._rules = {name: find_rule(name, self._patterns) for name in self._baseline.files | self._run.files}
        self._stale = self._run.stale(self._baseline, max_age_hours)

    def check(self) -> GateResult:
        run, baseline = self._run, self._baseline
        if not baseline.files:
            raise InputError(
                f"{baseline.folder} has no *{results.KPI_SUFFIX}. Make a baseline with `paceline kpi accept`."
            )
        probability = FALSE_ALARM_RATE / max(sum(self._rules[name].gate for name in baseline.files), 1)
        comparisons = []
        for name, rule in self._rules.items():
            if name not in run.files:
                comparisons.append(Comparison(name, "missing", fails=True, remark="the run has no file for it"))
            elif name in self._stale:
                comparisons.append(Comparison(name, "stale", fails=True, remark=self._stale[name]))
            else:
                earlier = baseline.runs_of(name) if name in baseline.files else []
                comparisons.append(compare(name, results.read_kpi(run.files[name]), earlier, rule, probability))
        return GateResult(comparisons, run.errors(), list(self._warnings()))

    def accept(self, *, add: bool) -> Iterator[str]:
        """Writes nothing unless every KPI is valid. Yields lines that say what was done."""
        run, baseline = self._run, self._baseline
        samples = {name: results.read_kpi(path) for name, path in run.files.items()}
        reasons = [
            f"{name} {reason}" for name in samples if (reason := invalid_reason(samples[name], self._rules[name]))
        ]
        reasons += [f"{name} is stale ({why})" for name, why in self._stale.items()]
        if problems := run.errors() or reasons or [f"it has no *{results.KPI_SUFFIX}"] * (not samples):
            raise PacelineError(
                f"{run.folder} cannot be a baseline: {format_list(problems, 3).rstrip('.')}. Run it again."
            )
        if results.is_run(baseline.folder) or run.folder.resolve() == baseline.folder.resolve():
            raise InputError(f"{baseline.folder} holds a run. Give the run first, and then the baseline's folder.")
        accepted_run = run.accepted_run.model_copy(
            update={"samples": {name: len(values) for name, values in samples.items()}}
        )
        if add and accepted_run.started and accepted_run.started in (each.started for each in baseline.history.runs):
            raise InputError(
                f"{baseline.folder} already has this run, and a copy would understate the noise. Run the suite again."
            )
        kept = {name: baseline.runs_of(name) for name in baseline.files if add or name not in samples}
        for name, values in samples.items():
            results.write_kpi(
                baseline.folder, name, [*(each for earlier in kept.get(name, []) for each in earlier), *values]
            )
        baseline.write_history([*baseline.history_of(kept), accepted_run])
        if self._suite:
            write_atomically(baseline.folder / FILE_NAME, self._suite.read_bytes())
        yield f"{'Added' if add else 'Wrote'} {format_count(len(samples), 'KPI')} to {baseline.folder}"
        if absent := [path.name for name, path in baseline.files.items() if name not in samples]:
            yield f"warning: the run lacks {format_list(absent)}. Delete those from the baseline, or checks will fail."

    def _warnings(self) -> Iterator[str]:
        for pattern in self._patterns:
            if not any(matches(name, pattern) for name in self._rules):
                yield f"no KPI matches {pattern!r} in {self._suite}."
        earlier = {accepted_run.hardware for accepted_run in self._baseline.history.runs if accepted_run.hardware}
        if (hardware := self._run.accepted_run.hardware) and earlier and hardware not in earlier:
            yield f"the run used {hardware}, but the baseline used {min(earlier)}, so times may not be comparable."


def _cells(comparison: Comparison) -> list[str]:
    formats = "{:.6g}", "{:.6g}", "{:+.1%}", "{:.1%}", "{:.1%}"
    figures = comparison.baseline, comparison.value, comparison.change, comparison.threshold, comparison.noise
    cells = ["" if figure is None else form.format(figure) for form, figure in zip(formats, figures, strict=True)]
    verdict = (
        "FAILS: " * comparison.fails + comparison.outcome + (f" ({comparison.remark})" if comparison.remark else "")
    )
    return [comparison.name, *cells, verdict]
