"""The `twinlens` command. Each module parses, calls and prints, and imports its work only when run.

Results go to standard output, and progress and warnings to standard error. The exit status is 0
when done, 2 for bad input, 3 for a check that is not passed, and 1 for any other failure.
"""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import twinlens
from twinlens.cli import check, compare, dyck, measures, record, report, status, study
from twinlens.errors import Failure, InputError, explain_os_error
from twinlens.support.terminal import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    compare.compare,
    check.check,
    record.record,
    study.study,
    status.status,
    report.report,
    measures.measures,
):
    app.command()(command)
app.add_typer(dyck.app, name="dyck")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"twinlens {twinlens.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Do networks that look alike inside also behave alike?"""


def _fail(message: str, exit_status: int) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    sys.path.append(str(Path.cwd()))  # last, for measures named by import path
    # As an exit, so that whatever is half written is cleared away.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="twinlens")
    except InputError as error:
        _fail(str(error), 2)
    except Failure as error:
        _fail(str(error), 1)
    except OSError as error:
        _fail(explain_os_error(error), 1)
