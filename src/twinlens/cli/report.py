"""`twinlens report`"""

from pathlib import Path
from typing import Annotated

import typer

from twinlens.terminal import print_paragraphs


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run or a saved comparison.")],
) -> None:
    """Redraw the figures and the page from a folder's tables. A study need not have finished."""
    from twinlens.manifest import read_manifest

    if read_manifest(folder)["kind"] == "study":
        from twinlens.study.folder import RunFolder
        from twinlens.study.results import draw

        findings = draw(RunFolder.open(folder))
    else:
        from twinlens.api.loading import load
        from twinlens.report.page import publish

        publish(folder, page := load(folder)._page())
        findings = page.findings
    print_paragraphs([*findings, f"Report: {folder / 'report.html'}"])
