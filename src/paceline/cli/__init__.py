"""The `paceline` command. Each subcommand is a thin function, which imports its machinery only when it runs."""

import errno
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from paceline import __version__
from paceline.cli import ec2, jobs, performance, training
from paceline.errors import PacelineError, file_error
from paceline.runtime import sitehook

app = typer.Typer(
    help="Data-parallel PyTorch training on ordinary Ethernet.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add_lazily(name: str, **settings: Any) -> None:
    """Add a command whose flags are declared beside its machinery, which other commands should not have to import."""

    class Placeholder(TyperCommand):
        def make_context(self, *arguments: Any, **options: Any) -> Any:
            real = typer.Typer(add_completion=False, rich_markup_mode=None)
            real.command(name, **settings)(getattr(import_module(f"{__name__}.{name}"), name))
            return typer.main.get_command(real).make_context(*arguments, **options)

    app.command(name, cls=Placeholder, **settings)(lambda: None)


_add_lazily(
    "launch",
    help="Run a command as the workers of one job, here or on a cluster.",
    context_settings={"allow_interspersed_args": False},
    no_args_is_help=True,
)
_add_lazily("doctor", help="Check the hosts, or this machine, and give a fix for each problem.")
app.command()(jobs.jobs)
app.command()(jobs.logs)
app.command()(jobs.stop)
app.command()(training.serve)
app.command()(training.demo)
_add_lazily("pack", help="Pack each PREFIX*.lst into a .rec file, or with --list make the lists, as im2rec.py does.")
app.command()(training.evaluate)
app.command()(training.predict)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(performance.bench)
app.command()(performance.report)
app.add_typer(training.app, name="train")
app.add_typer(performance.kpi, name="kpi")
app.add_typer(ec2.app, name="ec2")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="paceline")
    except PacelineError as error:
        _fail(error)
    except OSError as error:
        # An error on a file that is open already, such as a redirected standard output, carries no name.
        if error.filename is None and error.errno not in (errno.EDQUOT, errno.EIO, errno.ENOSPC, errno.ESTALE):
            raise
        what = f"cannot use {error.filename or 'a file or the standard output'}"
        _fail(file_error(what, error, "Check the path and its permissions."))


def _fail(error: PacelineError) -> NoReturn:
    sitehook.report_failure(error)
    print(f"paceline: error: {error}", file=sys.stderr)
    sys.exit(error.status)
