"""Runs a suite and writes its results.

The engines alternate within one job for each shape and link. Each repeat of a script is a job of its own.
"""

import asyncio
import itertools
import signal
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from paceline import log
from paceline.bench import results
from paceline.bench.emulation import check_emulation
from paceline.bench.jobs import JobConfig, run_job
from paceline.bench.results import MAX_PART_BYTES, Machine, Row, Run, escape, kpi_name, mean, this_machine
from paceline.bench.suite import FILE_NAME, Link, Suite, parse_suite
from paceline.bench.trials import (
    SCRIPT,
    Trial,
    TrialPlan,
    empty_row,
    predict_larger,
    read_metrics,
    read_trial,
    rows_of_trials,
)
from paceline.errors import InputError, PacelineError, file_error
from paceline.files import replacing, write_atomically
from paceline.text import read_small_text

_LOGS, _EARLIER = "logs", "earlier"
_OWN_NAMES = (results.TABLE, results.PREDICTIONS, FILE_NAME, _LOGS, "report.html")
_WORKER = ["python3", "-m", "paceline.bench.worker"]
_MAX_SCRIPT_METRICS = 1000
_WORKER_LINE_PREFIX = "["  # The launcher's own lines may quote a command that prints metrics.


class ResultsFolder:
    """The `--out` folder. It is marked as unfinished and cleared of earlier results before anything can fail."""

    def __init__(self, path: Path, suite_path: Path) -> None:
        self.path = path
        started = datetime.now(UTC).replace(microsecond=0)
        self.run = Run(suite=suite_path.stem, started=started, state="unfinished", launched_from=this_machine())
        try:
            text = read_small_text(suite_path, "`paceline bench`")  # It may be the copy in this folder.
        finally:
            self._archive_earlier_run()
            results.write_run(path, self.run)
        self.suite: Suite = parse_suite(text, suite_path)
        write_atomically(path / FILE_NAME, text.encode())

    def open_log(self, job: JobConfig) -> Path:
        log_path = self.path / _LOGS / f"{escape(job.shape)}.{job.link}.log"
        with replacing(log_path):
            return log_path

    def add(self, rows: list[Row], machines: Sequence[Machine] = ()) -> None:
        for row in rows:
            for metric, samples in row.samples.items():
                results.write_kpi(self.path, kpi_name(metric, row.model, row.shape, row.link, row.engine), samples)
        shapes = list(self.suite.shapes)
        rows = sorted([*self.run.rows, *rows], key=lambda row: shapes.index(row.shape))
        new_machines = [machine for machine in machines if machine not in self.run.machines]
        self._update(rows=rows, machines=self.run.machines + new_machines, predictions=predict_larger(self.suite, rows))

    def finish(self) -> None:
        self._update(state="failed" if any(row.error for row in self.run.rows) else "complete")

    def _update(self, **changes: object) -> None:
        self.run = self.run.model_copy(update=changes)
        results.write_run(self.path, self.run)

    def _archive_earlier_run(self) -> None:
        found = [*results.find_kpis(self.path).values(), *filter(Path.exists, map(self.path.joinpath, _OWN_NAMES))]
        if not results.is_run(self.path):
            if found:
                raise InputError(
                    f"--out {self.path} holds {found[0].name}, but is not a benchmark run. Choose another folder."
                )
            return
        results.read_run(self.path)
        candidates = (self.path / _EARLIER / str(number) for number in itertools.count(1))
        earlier = next(folder for folder in candidates if not folder.exists())
        try:
            earlier.mkdir(parents=True)
            for path in *found, self.path / results.RESULTS:
                path.rename(earlier / path.name)
        except OSError as error:
            raise file_error(f"cannot move the last run to {earlier}", error, "Choose another --out.") from error


class Runner:
    def __init__(self, suite: Suite, jobs: list[JobConfig]) -> None:
        if not (suite.models and suite.shapes):
            raise InputError("the suite has nothing to run. Add an entry under both [models] and [shapes].")
        self._suite, self._jobs = suite, jobs
        self._networks = {name: model for name, model in suite.models.items() if not model.command}
        self._scripts = {name: model.command for name, model in suite.models.items() if model.command}

    def check(self) -> list[str]:
        """Raises `InputError` for a model or shape that cannot run. Returns the lines of a dry run."""
        if self._networks:
            from paceline.bench.worker import check_network

            for name, model in self._networks.items():
                check_network(name, model)
        if self._suite.links:
            check_emulation(max(map(Link.parse, self._suite.links), key=lambda link: link.round_trip_ms))
        lines = []
        for job in self._jobs:
            lines.append(f"# {job}: {', '.join(self._suite.models)}")
            if not self._suite.links:
                command = job.launch_command([*self._scripts.values(), _WORKER][0], dry_run=True)
                try:
                    asyncio.run(run_job(command, None, lines.append))
                except PacelineError as error:
                    raise InputError(f"shape {job.shape} cannot be launched: {error}") from error
        return lines

    def run(self, folder: ResultsFolder) -> None:
        try:
            asyncio.run(self._run_all(folder))
        except (asyncio.CancelledError, KeyboardInterrupt) as error:
            raise PacelineError(f"the suite was stopped. The finished results are in {folder.path}.") from error

    async def _run_all(self, folder: ResultsFolder) -> None:
        this_task, host_locks = asyncio.current_task(), defaultdict[str, asyncio.Lock](asyncio.Lock)
        assert this_task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this_task.cancel)
        slots = asyncio.Semaphore(self._suite.at_once)

        async def run_when_free(job: JobConfig) -> None:
            async with AsyncExitStack() as held:
                for host in sorted(job.hosts):  # A fixed order keeps two jobs from deadlocking.
                    await held.enter_async_context(host_locks[host])
                await held.enter_async_context(slots)
                log_path = folder.open_log(job)
                log.warning(f"{job}: started, with its output in {log_path}")
                if self._networks:
                    await self._run_networks(job, log_path, folder)
                if self._scripts:
                    await self._run_scripts(job, log_path, folder)

        # Wait for every job to clean up, even if another job's results could not be written.
        for outcome in await asyncio.gather(*map(run_when_free, self._jobs), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _run_networks(self, job: JobConfig, log_path: Path, folder: ResultsFolder) -> None:
        suite, trials = self._suite, list[Trial]()
        plan = TrialPlan(
            models=self._networks,
            engines=suite.all_engines,
            repeats=suite.repeats,
            warmup=suite.warmup,
            steps=suite.steps,
        )
        expected = len(plan.models) * len(plan.engines) * plan.repeats

        def on_line(line: str) -> None:
            with suppress(ValueError):  # A garbled line is caught by the count below.
                if trial := read_trial(line):
                    trials.append(trial)
                    step = f"{1000 * trial.metrics['step_seconds']:,.0f} ms per step"
                    log.warning(f"{job}: {len(trials)} of {expected}: {trial.model}, {trial.engine}, {step}")

        try:
            await run_job(
                job.launch_command([*_WORKER, plan.model_dump_json(exclude_defaults=True)]), log_path, on_line
            )
            if len(trials) != expected:
                raise PacelineError(f"only {len(trials)} of {expected} trials gave a result. See {log_path}.")
        except PacelineError as error:
            log.warning(f"{job}: failed: {error}")
            cases = [(name, engine) for name in plan.models for engine in plan.engines]
            folder.add([empty_row(suite, job, *case, error=str(error)) for case in cases])
        else:
            folder.add(list(rows_of_trials(suite, job, trials)), trials[0].machines)

    async def _run_scripts(self, job: JobConfig, log_path: Path, folder: ResultsFolder) -> None:
        repeats: dict[str, list[dict[str, float]]] = {name: [] for name in self._scripts}
        errors = {}
        for repeat in range(1, self._suite.repeats + 1):
            for name in [name for name in self._scripts if name not in errors]:
                try:
                    repeats[name].append(await _run_script(job.launch_command(self._scripts[name]), log_path))
                    if differing := repeats[name][0].keys() ^ repeats[name][-1].keys():
                        raise PacelineError(f"the script printed {min(differing)} in only some of its repeats.")
                    log.warning(f"{job}: {repeat} of {self._suite.repeats}: {name}")
                except PacelineError as error:
                    errors[name] = str(error)
                    log.warning(f"{job}: {name} failed: {error}")

        def row(name: str) -> Row:
            keys = [] if name in errors else repeats[name][0]
            samples = {key: [metrics[key] for metrics in repeats[name]] for key in keys}
            return empty_row(self._suite, job, name, SCRIPT, samples=samples, error=errors.get(name))

        folder.add(list(map(row, self._scripts)))


async def _run_script(command: list[str], log_path: Path) -> dict[str, float]:
    """Runs a script, and returns the mean of the values that its ranks print for each key."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    parse_error = ""

    def on_line(line: str) -> None:
        nonlocal parse_error
        try:
            pairs = read_metrics(line) if line.startswith(_WORKER_LINE_PREFIX) else []
        except ValueError as error:  # It may be part of a traceback, and then the job's own error matters more.
            parse_error = parse_error or f"{error}. Print plain numbers, with a point for decimals."
            return
        for key, value in pairs:
            values[key].append(value)
            if len(escape(key).encode()) > MAX_PART_BYTES or len(values) > _MAX_SCRIPT_METRICS:
                raise PacelineError(
                    f"the script may print up to {_MAX_SCRIPT_METRICS:,} names of up to {MAX_PART_BYTES} bytes, "
                    f"but {key[:80]!r} exceeds that."
                )

    await run_job(command, log_path, on_line)
    if parse_error:
        raise PacelineError(parse_error)
    if not values:
        raise PacelineError("the script printed no metrics. Print lines such as `**metrics_data: speed = 12.5`.")
    return {key: mean(seen) for key, seen in values.items()}
