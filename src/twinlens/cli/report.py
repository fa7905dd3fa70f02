"""`twinlens report`"""

from pathlib import Path
from typing import Annotated

import typer

from twinlens.support.terminal import print_paragraphs


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run or a saved comparison.")],
) -> None:
    """Redraw the figures and the page from a folder's tables. A study need not have finished.

    \b
    Example:
      twinlens report runs/demo
    """
    from twinlens.support.manifest import read_manifest
    from twinlens.support.saving import exclusive, require_writable

    manifest = read_manifest(folder := folder.expanduser())
    require_writable(folder)
    if manifest["kind"] == "study":
        from twinlens.lab.report.results import draw
        from twinlens.lab.study.folder import RunFolder

        findings = draw(RunFolder.open(folder))
    else:
        from twinlens.api.checks_result import Checks
        from twinlens.api.loading import load
        from twinlens.lens.report.folder import redraw

        with exclusive(folder):
            result = load(folder)
            for name, place in result._folders.items() if isinstance(result, Checks) else ():
                redraw(folder / place, result[name]._page())
            page = result._page()
            redraw(folder, page)
        findings = page.findings
    print_paragraphs([*findings, f"Report: {folder / 'report.html'}"])
