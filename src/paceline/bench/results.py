"""The results of a benchmark run, as `results.json`, CSV files, KPI files and tables for a terminal.

KPI files have the format of PaddlePaddle's continuous evaluation: each line of `NAME_factor.txt` is a JSON record,
usually `[value]`.
"""

import csv
import io
import json
import math
import os
import platform
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.errors import InputError
from paceline.files import reading, replacing
from paceline.text import read_small_text

FORMAT = 1
RESULTS, TABLE, PREDICTIONS = "results.json", "results.csv", "predictions.csv"

METRICS = ("step_seconds", "speed", "speedup", "scaling", "versus_ddp", "sent_bytes", "memory_bytes", "accuracy")
"""In the order of the tables' columns. docs/benchmarks.md defines them."""

KPI_SUFFIX = "_factor.txt"
MAX_PART_BYTES = 50
"""The limit for each of the five parts of a KPI's name, which must fit into one file name."""

_UNLIMITED_WIDTH = 100_000  # Rich would otherwise wrap or shorten names and numbers to fit the terminal.
# The heading, the unit and the number of decimals of each metric.
_COLUMNS = {
    "step_seconds": ("step ms", 1e-3, 0),
    "speed": ("samples/s", 1, 1),
    "speedup": ("speed-up", 1, 2),
    "scaling": ("scaling", 1, 2),
    "versus_ddp": ("vs DDP", 1, 2),
    "sent_bytes": ("MB sent", 1e6, 1),
    "memory_bytes": ("MB held", 1e6, 0),
    "accuracy": ("accuracy", 1, 3),
}

_Model = TypeVar("_Model", bound=BaseModel)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Machine(_Frozen):
    processor: str
    cores: int
    memory_bytes: int
    gpu: str | None = None
    versions: dict[str, str]


class Row(_Frozen):
    """One model on one shape, over one kind of link, under one engine."""

    model: str
    shape: str
    link: str
    """The rate of an emulated link, such as "1gbit", or "real" for the hosts' own network."""
    engine: str
    workers: int
    servers: int
    emulated_bits_per_second: float | None
    arithmetic: Literal["real", "replayed", "script"]
    batch: int | None = None
    """The batch size of one worker. For a script, this and `gradient_bytes` are unknown."""
    gradient_bytes: int | None = None
    predicted_step_ms: float | None = None
    """The cost model's prediction, if it covers the engine and the link's rate is known."""
    samples: dict[str, list[float]] = {}
    """The `METRICS` that apply, or a script's own. Accuracy has one value, and the others one for each repeat."""
    error: str | None = None
    """Why there are no samples."""

    def mean(self, metric: str) -> float | None:
        return mean(values) if (values := self.samples.get(metric)) else None


class Prediction(_Frozen):
    """The cost model's figures for a cluster that was not measured, with one worker on each host."""

    model: str
    link: str
    engine: str
    workers: int
    servers: int
    predicted_step_ms: float
    predicted_speed: float
    predicted_scaling: float


class Run(_Frozen):
    suite: str
    started: AwareDatetime
    state: Literal["unfinished", "failed", "complete"]
    launched_from: Machine
    machines: list[Machine] = []
    """Each kind of machine on which a worker ran. It is unknown for scripts."""
    rows: list[Row] = []
    predictions: list[Prediction] = []


def mean(values: list[float]) -> float:
    """Unlike `statistics.fmean`, this accepts infinities of both signs."""
    return sum(values) / len(values)


def is_run(folder: Path) -> bool:
    return (folder / RESULTS).is_file()


def read_run(folder: Path) -> Run:
    return read_versioned(
        folder / RESULTS, Run, FORMAT, ", or was not written by `paceline bench`. Run the suite again"
    )


def read_versioned(path: Path, model: type[_Model], version: int, if_damaged: str) -> _Model:
    """Reads a JSON file that has its version under "format". `if_damaged` continues the sentence that says so."""
    with reading(path):
        content = path.read_bytes()
    try:
        if (found := (fields := json.loads(content))["format"]) == version:
            return model.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged{if_damaged}.") from error
    raise InputError(f"{path} has format {found}, but this version reads format {version}. Upgrade paceline.")


def write_run(folder: Path, run: Run) -> None:
    fields = {"format": FORMAT, **json.loads(run.model_dump_json())}
    with replacing(folder / RESULTS, folder / TABLE, folder / PREDICTIONS) as (results, table, predictions):
        results.write(json.dumps(fields, indent=1).encode() + b"\n")
        table.write(as_csv(_tabulate(run)))
        predictions.write(as_csv([Prediction.model_fields, *(dict(line).values() for line in run.predictions)]))


def _tabulate(run: Run) -> Iterator[list[object]]:
    """A line of means for each row. Each line repeats the conditions, so that several runs can be concatenated."""
    labels = [name for name in Row.model_fields if name != "samples"]
    metrics = list(dict.fromkeys([*METRICS, *(metric for row in run.rows for metric in row.samples)]))
    hardware, versions = describe_machines(run)
    conditions = {"started": run.started.isoformat(), "hardware": hardware, "versions": versions}
    yield [*labels, *(f"{name} (metric)" if name in {*labels, *conditions} else name for name in metrics), *conditions]
    for row in run.rows:
        yield [*(getattr(row, name) for name in labels), *map(row.mean, metrics), *conditions.values()]


def as_csv(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to read UTF-8.


def describe_machines(run: Run) -> tuple[str, str]:
    """The workers' hardware and their versions, or else those of the machine that launched them."""
    machines = run.machines or [run.launched_from]
    hardware, versions = (
        "; ".join(dict.fromkeys(map(of, machines))) for of in (_describe_hardware, _describe_versions)
    )
    return hardware, versions


def _describe_hardware(machine: Machine) -> str:
    parts = [machine.gpu, f"{machine.cores} cores of {machine.processor}", f"{machine.memory_bytes / 2**30:.0f} GiB"]
    return ", ".join(filter(None, parts))


def _describe_versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions.items())


def _cell(value: object) -> object:
    """Escapes text that a spreadsheet would run as a formula."""
    if isinstance(value, float) and not math.isfinite(value):
        value = str(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def this_machine(gpu: str | None = None) -> Machine:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = {name: version(name) for name in ("paceline", "torch", "torchvision")}
    return Machine(
        processor=named[1] if named else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        gpu=gpu,
        versions=versions | {"Python": platform.python_version(), "Linux": platform.release()},
    )


def find_kpis(folder: Path) -> dict[str, Path]:
    """The folder's KPI files, by the KPIs' names."""
    paths = sorted(folder.glob("*")) if folder.is_dir() else []
    return {path.name[: -len(KPI_SUFFIX)]: path for path in paths if path.name.lower().endswith(KPI_SUFFIX)}


def read_kpi(path: Path) -> list[float]:
    """A record of several numbers counts as their mean."""
    text = read_small_text(path, "`paceline kpi`")
    samples = []
    for number, line in enumerate(text.splitlines(), start=1):
        if line.strip():
            try:
                samples.append(mean(list(_numbers(line))))
            except (ValueError, TypeError, ZeroDivisionError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: expected a record such as [12.5], but got {line[:80]!r}."
                ) from error
    return samples


def write_kpi(folder: Path, name: str, samples: list[float]) -> None:
    with replacing(folder / f"{name}{KPI_SUFFIX}") as (file,):
        file.writelines(f"{json.dumps([sample])}\n".encode() for sample in samples)


def _numbers(line: str) -> Iterator[float]:
    # Python prints nan and inf, where JSON's readers expect NaN and Infinity.
    records = [json.loads(line.replace("nan", "NaN").replace("inf", "Infinity"), parse_int=float)]
    while records:
        if isinstance(record := records.pop(), list):
            records += record
        elif isinstance(record, float):
            yield record
        else:
            raise TypeError(record)


def escape(part: str) -> str:
    """Percent-encodes dots and whatever a file name cannot hold."""
    return re.sub(r"[%./\\\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", part)


def kpi_name(metric: str, *case: str) -> str:
    return ".".join(map(escape, (metric, *case)))


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Container[int] = (0,)) -> str:
    """Text is aligned to the left, and numbers to the right. Brackets in a cell are not read as markup."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if index in text_columns else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    lines = Console(width=_UNLIMITED_WIDTH).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def format_run(run: Run) -> str:
    """A table for each combination of model, shape and link."""
    cases = defaultdict(list)
    for row in run.rows:
        emulated = "emulated " if row.emulated_bits_per_second else ""
        arithmetic = "a script" if row.arithmetic == "script" else f"{row.arithmetic} arithmetic"
        cases[f"{row.model} ({arithmetic}), {row.shape}, {emulated}{row.link} links"].append(row)
    return "".join(f"\n{title}\n{_format_case(rows)}\n" for title, rows in cases.items())


def _format_case(rows: list[Row]) -> str:
    if rows[0].error:
        return f"failed: {rows[0].error}"
    if rows[0].arithmetic == "script":
        return format_table(["metric", "mean"], ([key, f"{rows[0].mean(key):.6g}"] for key in rows[0].samples))
    columns = {"engine": [row.engine for row in rows]}
    for metric in METRICS:
        heading, unit, decimals = _COLUMNS[metric]
        means = (row.mean(metric) for row in rows)
        columns[heading] = ["" if mean is None else f"{mean / unit:,.{decimals}f}" for mean in means]
    columns["predicted ms"] = [f"{row.predicted_step_ms:,.0f}" if row.predicted_step_ms else "" for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return format_table(list(columns), zip(*columns.values(), strict=True))
