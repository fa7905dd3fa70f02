"""`twinlens status`"""

from pathlib import Path
from typing import Annotated

import typer

from twinlens.support.terminal import duration, print_table


def status(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Show how far each model of a study is. Safe while the study runs.

    \b
    Example:
      twinlens status runs/demo
    """
    from twinlens.lab.runner.status import is_running, standings
    from twinlens.lab.study.folder import RunFolder
    from twinlens.support.manifest import read_manifest

    folder = folder.expanduser()
    run = RunFolder.open(folder)
    running = is_running(run)
    print_table(
        ["Model", "Step", "Loss", "State", "Time left"],
        (
            [
                each.model,
                f"{each.step:,} of {each.steps:,}",
                "" if each.loss is None else f"{each.loss:.3f}",
                each.state,
                "" if each.seconds_left is None else duration(each.seconds_left),
            ]
            for each in standings(run, running)
        ),
    )
    if running:
        print("\nThe study is running.")
    elif read_manifest(folder)["finished"]:
        print("\nThe study is finished.")
    else:
        print("\nThe study is not running. Run its command again to carry on.")
