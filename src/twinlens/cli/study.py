"""`twinlens study`"""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinlens.errors import InputError, counted
from twinlens.support.sizes import in_bytes
from twinlens.support.terminal import duration, print_paragraphs, print_table, printable

if TYPE_CHECKING:
    from twinlens.lab.runner.engines import Engine
    from twinlens.lab.study.folder import RunFolder
    from twinlens.support.progress import Observer


def study(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PRESET|FILE",
            help="A preset, such as quick, laptop or paper; or a study file.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default, runs/NAME.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting: training.steps=8000."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes. By default, one for each core or GPU.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the models, disk and time; write nothing.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the work to Slurm.")] = False,
) -> None:
    """Train a population of small networks on a task, compare it, and write a report.

    Running the same command again carries on from wherever it stopped.

    \b
    Example:
      twinlens study quick --out runs/mine --set training.steps=8000
    """
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise InputError(
            "A study needs POSIX locks and signals: use Linux, macOS or WSL."
        ) from None
    if slurm and (workers or dry_run):
        raise InputError("--workers and --dry-run are about this machine. Drop them or --slurm.")
    from twinlens.lab.runner.signals import Stopped, stoppable

    try:
        with stoppable():
            from twinlens.lab.runner.machine import leave_cards_to_workers
            from twinlens.lab.study.folder import OURS, RunFolder
            from twinlens.lab.study.study_file import load_config
            from twinlens.support.manifest import earlier_results
            from twinlens.support.progress import observer
            from twinlens.support.saving import require_writable

            leave_cards_to_workers()  # before any of a user's code is imported
            path = out.expanduser() if out else Path("runs") / Path(source).stem
            if not dry_run:
                require_writable(path)
            earlier = earlier_results(path, "study", OURS)
            folder = RunFolder(path, load_config(source, assignments or (), earlier))
            with observer() as shown:
                _name_splits(folder, shown)
                if slurm:
                    _submit(folder, shown)
                elif dry_run:
                    _preview(folder, *_fitted(folder, workers, shown), shown)
                else:
                    _run(folder, *_fitted(folder, workers, shown), shown)
    except Stopped as stop:
        command = printable(shlex.join(["twinlens", *sys.argv[1:]]))
        print(f"\nStopped. To carry on, run:\n  {command}", file=sys.stderr)
        raise typer.Exit(128 + stop.number) from None


def _name_splits(folder: "RunFolder", observer: "Observer") -> None:
    """Their order in the study file gave them these roles, so a slip should show at once."""
    config, outline = folder.config, folder.config.outline
    if config.data.task == "tokens" and len(outline.splits) > 1:
        observer.say(
            f"The in-distribution split is {outline.familiar}, and the out-of-distribution one "
            f"is {outline.shifted}."
        )


def _fitted(folder: "RunFolder", workers: int | None, observer: "Observer") -> tuple["Engine", int]:
    """The engine, and the number of workers, that suit this machine."""
    from twinlens.lab.runner.engines import choose_engine, keeps_to_the_cores
    from twinlens.lab.runner.estimates.resources import workers_that_fit

    engine = choose_engine(folder)
    workers = workers_that_fit(folder.config, workers, on_cpu=keeps_to_the_cores(engine, folder))
    if engine.reason:
        observer.say(engine.reason)
    return engine, workers


def _run(folder: "RunFolder", engine: "Engine", workers: int, observer: "Observer") -> None:
    from twinlens.lab.runner.run_study import run_study

    findings = run_study(folder, engine, workers, observer)
    print_paragraphs([*findings, f"Report: {folder.path / 'report.html'}"])


def _preview(folder: "RunFolder", engine: "Engine", workers: int, observer: "Observer") -> None:
    from twinlens.lab.models.size import parameters
    from twinlens.lab.runner.checks import check
    from twinlens.lab.runner.estimates.forecast import forecast

    manifest, splits = check(folder)
    for warning in manifest["warnings"]:
        observer.warn(warning)
    expected = forecast(folder, splits, engine, workers, observer)
    print_table(
        ["Model", "Weights", "Steps", "Checkpoints", "A step takes"],
        (
            [
                member.name,
                f"{parameters(member.plan):,}",
                f"{member.steps:,}",
                len(member.checkpoints),
                f"{1000 * expected.seconds_per_step[member.condition]:,.1f} ms",
            ]
            for member in folder.config.members.values()
        ),
    )
    print(f"\nDisk: about {in_bytes(expected.disk_bytes)}")
    print(
        f"Time: about {duration(expected.seconds)} with "
        f"{counted(workers, 'worker')} on this machine "
        f"({duration(expected.training_seconds)} to train, "
        f"{duration(expected.analysis_seconds)} to analyse, in jobs of up to "
        f"{duration(expected.longest_job)})"
    )


def _submit(folder: "RunFolder", observer: "Observer") -> None:
    from twinlens.lab.runner.slurm import submit

    for title, job in submit(folder, observer).items():
        print(f"Submitted job {job}: {title}")
    print(f"Follow it with: twinlens status {printable(shlex.quote(str(folder.path)))}")
