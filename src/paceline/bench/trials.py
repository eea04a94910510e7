"""What workers measure, and how that becomes rows of results and predictions for larger clusters.

Workers get their plan as an argument and print each result as a line, which works under every launcher.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict

from paceline.bench.jobs import JobConfig
from paceline.bench.results import METRICS, Machine, Prediction, Row, mean
from paceline.bench.suite import SOLO, Engine, Link, Model, Suite
from paceline.plan import cost

TRIAL_PREFIX = "**paceline_trial: "
_METRICS_PREFIX = "**metrics_data:"
# A comma may be within a number or a list, so only one that a new key follows ends a value.
_NEXT_METRIC = re.compile(r"[,;](?=[^,;=]*=)")
SCRIPT = "script"
"""The engine's name in the row of a script, which chooses its engine itself."""

Samples = dict[str, list[float]]


class TrialPlan(BaseModel):
    models: dict[str, Model]
    engines: list[str]
    repeats: int
    warmup: int
    steps: int


class Trial(BaseModel):
    """One repeat of one model under one engine."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    model: str
    engine: str
    metrics: dict[str, float]
    gradient_bytes: int
    hosts: int
    machines: list[Machine]


def read_trial(line: str) -> Trial | None:
    _, found, text = line.partition(TRIAL_PREFIX)
    return Trial.model_validate_json(text) if found else None


def read_metrics(line: str) -> list[tuple[str, float]]:
    """The pairs of a line `**metrics_data: k = v, k = v`. Raises ValueError if one is not of that form."""
    pairs = []
    for pair in filter(str.strip, _NEXT_METRIC.split(line.partition(_METRICS_PREFIX)[2])):
        key, _, value = pair.partition("=")
        try:
            number = float(value.strip().rstrip(",;"))
        except ValueError:
            key = ""
        if not key.strip():
            raise ValueError(f"{pair.strip()[:80]!r} in a {_METRICS_PREFIX} line is not `name = number`")
        pairs.append((key.strip(), number))
    return pairs


def rows_of_trials(suite: Suite, job: JobConfig, trials: list[Trial]) -> Iterator[Row]:
    """`trials` must be all of the job's trials, in the order of their repeats."""
    measured: defaultdict[tuple[str, str], Samples] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        for metric, value in trial.metrics.items():
            measured[trial.model, trial.engine][metric].append(value)
    for name, trial in {trial.model: trial for trial in trials}.items():
        batch, alone = suite.models[name].batch, measured[name, SOLO]["step_seconds"]
        workload = cost.Workload(trial.gradient_bytes, batch, mean(alone))
        for engine in suite.all_engines:
            row = empty_row(suite, job, name, engine, batch=batch, gradient_bytes=trial.gradient_bytes)
            samples, seconds = measured[name, engine], measured[name, engine]["step_seconds"]
            samples["speed"] = [row.workers * batch / each for each in seconds]
            if engine != SOLO:
                samples["scaling"] = _ratios(alone, seconds)
                samples["speedup"] = [row.workers * each for each in samples["scaling"]]
            if engine not in (SOLO, "ddp") and "ddp" in suite.engines:
                samples["versus_ddp"] = _ratios(measured[name, "ddp"]["step_seconds"], seconds)
            predicted = _predict(suite, row, workload, trial.hosts, row.workers, row.servers)
            in_order = {metric: samples[metric] for metric in METRICS if metric in samples}
            yield row.model_copy(update={"samples": in_order, "predicted_step_ms": predicted and 1000 * predicted})


def empty_row(suite: Suite, job: JobConfig, model: str, engine: str, **more: Any) -> Row:
    return Row(
        model=model,
        shape=job.shape,
        link=job.link,
        engine=engine,
        workers=1 if engine == SOLO else job.workers,
        servers=job.servers if engine.startswith(("paceline", SCRIPT)) else 0,
        emulated_bits_per_second=job.emulated_bits_per_second,
        arithmetic=suite.models[model].arithmetic,
        **more,
    )


def predict_larger(suite: Suite, rows: list[Row]) -> list[Prediction]:
    """Predictions for larger clusters, with each shape's ratio of servers to workers."""
    solo_seconds = {(row.model, row.link): row.mean("step_seconds") for row in rows if row.engine == SOLO}
    predictions = []
    for row in rows:
        if not (row.batch and row.gradient_bytes and (alone := solo_seconds.get((row.model, row.link)))):
            continue
        workload = cost.Workload(row.gradient_bytes, row.batch, alone)
        for workers in cost.PREDICTED_HOSTS:
            servers = round(workers * row.servers / row.workers)
            if seconds := _predict(suite, row, workload, workers, workers, servers):
                predictions.append(
                    Prediction(
                        model=row.model,
                        link=row.link,
                        engine=row.engine,
                        workers=workers,
                        servers=servers,
                        predicted_step_ms=1000 * seconds,
                        predicted_speed=workers * row.batch / seconds,
                        predicted_scaling=alone / seconds,
                    )
                )
    return list(dict.fromkeys(predictions))


def _predict(suite: Suite, row: Row, workload: cost.Workload, hosts: int, workers: int, servers: int) -> float | None:
    engine = Engine.parse(row.engine)
    name = row.link if row.emulated_bits_per_second else suite.link_rate
    if not name or engine.library == SOLO or engine.compression in ("auto", "powersgd") or "factors" in engine.options:
        return None
    link = Link.parse(name)
    latency_seconds = link.round_trip_ms / 2000 or cost.USUAL_LATENCY_SECONDS
    cluster = cost.Cluster(hosts, workers, link.bits_per_second * cost.PAYLOAD_SHARE, servers, latency_seconds)
    seconds = cost.ddp_seconds if engine.library == "ddp" else cost.paceline_seconds
    return seconds(workload, cluster, engine.compression)


def _ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]
