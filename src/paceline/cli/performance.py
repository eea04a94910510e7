"""The commands that measure and explain performance: `bench`, `kpi` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from paceline.errors import InputError, PacelineError

kpi = Typer(help="Compare a run's KPIs with a baseline's.", no_args_is_help=True, rich_markup_mode=None)

_Run = Annotated[Path, Argument(metavar="RUN", help="The --out of `bench`, or any folder of NAME_factor.txt.")]
_Baseline = Annotated[Path, Argument(metavar="BASELINE", help="The baseline's folder.")]
_Suite = Annotated[
    Path | None, Option(metavar="FILE", help="Read [kpis] from this suite instead of RUN's or BASELINE's.")
]
_MaxAge = Annotated[float | None, Option(metavar="HOURS", help="Results are stale if older than this.")]


def bench(
    context: Context,
    suite: Annotated[Path, Argument(metavar="SUITE.toml [LAUNCH FLAGS]", help="Models, shapes, links and engines.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The folder for the results.  [default: bench-runs/SUITE]")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check the suite, and print what would be run.")] = False,
) -> None:
    """Run a suite of benchmarks. Other flags after its name, such as -H hosts, go to `paceline launch`."""
    from paceline.bench.jobs import list_jobs
    from paceline.bench.results import format_run
    from paceline.bench.runner import ResultsFolder, Runner
    from paceline.bench.suite import read_suite

    if str(suite).startswith("-"):
        raise InputError(f"expected a suite's file, but got {suite}. Put the launcher's flags after the suite.")
    folder = None if dry_run else ResultsFolder(out or Path("bench-runs", suite.stem), suite)
    matrix = folder.suite if folder else read_suite(suite)
    runner = Runner(matrix, list_jobs(matrix, context.args))
    plan = runner.check()
    if folder is None:
        print(*plan, sep="\n")
        return
    runner.run(folder)
    folder.finish()
    print(format_run(folder.run), f"The results are in {folder.path}", sep="\n")
    if folder.run.state == "failed":
        raise PacelineError(f"some of the suite's jobs failed. Their output is in {folder.path / 'logs'}.")


@kpi.command()
def check(
    run: _Run,
    baseline: _Baseline,
    suite: _Suite = None,
    max_age: _MaxAge = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as CSV.")] = None,
) -> None:
    """Exit with status 1 if a KPI is worse than its threshold and its noise allow, or is missing, stale or NaN."""
    from paceline.kpi import Gate

    if out is not None and out.suffix and out.suffix.lower() != ".csv":
        raise InputError(f"--out must be a .csv file or a folder, but got {out}.")
    result = Gate(run, baseline, suite, max_age).check()
    print(*result.lines(), sep="\n")
    if out is not None:
        result.write_csv(out if out.suffix else out / "kpis.csv")
    raise Exit(int(result.fails))


@kpi.command()
def accept(
    run: _Run,
    baseline: _Baseline,
    add: Annotated[
        bool, Option("--add", help="Keep the earlier runs, so that their variance counts as noise.")
    ] = False,
    suite: _Suite = None,
    max_age: _MaxAge = None,
) -> None:
    """Make a run's KPIs the baseline."""
    from paceline.kpi import Gate

    print(*Gate(run, baseline, suite, max_age).accept(add=add), sep="\n")


def report(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The --out of `train` or `bench`, or a loop's PACELINE_RECORD.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The page, or a folder for it.  [default: DIR/report.html]")
    ] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Also write the timeline as JSON, for Perfetto.")] = None,
    log: Annotated[
        Path | None, Option(metavar="PATH", help="Your script's loss: its output, trainer_state.json or metrics.csv.")
    ] = None,
) -> None:
    """Write an HTML page that shows how a run went and what limited its speed."""
    from paceline.report import write_report

    page = out or folder
    if out is None or page.is_dir() or not page.suffix:
        page /= "report.html"
    # A mistaken path must not overwrite the run's metrics or weights.
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must be an .html file or a folder, but got {out}.")
    if trace is not None and trace.suffix.lower() != ".json":
        raise InputError(f"--trace must be a .json file, but got {trace}.")
    for line in write_report(folder, page, trace, log):
        print(line)
    print(f"Wrote {page}" + (f" and {trace}" if trace else ""))
