"""Saving a folder of results: its tables, figures, page and manifest, together or not at all."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from twinlens.lens.report.page import Page, figures_in, files_of, publish
from twinlens.support.manifest import write_manifest
from twinlens.support.saving import replacing
from twinlens.support.tables import write_table


def save_results(
    folder: Path,
    kind: str,
    tables: Mapping[str, pd.DataFrame],
    manifest: Mapping[str, Any],
    make_page: Callable[[], Page],
    earlier: Mapping[str, Any],
) -> Page:
    """`earlier` is the manifest of what the folder holds, read under the same `exclusive` lock.

    If the page cannot be made, the tables are saved without it and the error is then raised. But a
    failed write never costs an earlier result its page: the folder then stays as it was.
    """
    old_tables = [f"tables/{name}.csv" for name in earlier.get("tables", ())]
    old_figures = {*earlier.get("figures", ()), *figures_in(folder)}
    page: Page | Exception
    with replacing(folder, [*old_tables, *files_of(old_figures)]) as staged:
        for name, table in tables.items():
            write_table(staged / "tables" / f"{name}.csv", table)
        try:
            page = make_page()
            publish(staged, page)
        except Exception as error:
            if isinstance(error, OSError) and old_tables:
                raise
            page = error
        figures = sorted({path.stem for path in staged.glob("figures/*")})
        write_manifest(staged, kind, {**manifest, "tables": list(tables), "figures": figures})
    if isinstance(page, Exception):
        raise page
    return page


def redraw(folder: Path, page: Page) -> None:
    """Replace the figures and the page, and leave the tables."""
    with replacing(folder, files_of(figures_in(folder))) as staged:
        publish(staged, page)
