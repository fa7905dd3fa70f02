"""`load`."""

from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.api.check_result import Check
from twinlens.api.comparison import Comparison
from twinlens.errors import InputError
from twinlens.support.manifest import read_manifest
from twinlens.support.saving import read_between_saves
from twinlens.support.tables import read_table, read_tables


def load(folder: str | PathLike[str]) -> Any:
    """Reopen a study's folder as a `Run`, or a saved `Comparison` or `Check`.

    No code in the folder, or named by it, is run.

    Example:
        >>> import twinlens as tl
        >>> run = tl.load("runs/demo")
        >>> run.config["data"]["task"]
        'dyck'
    """
    path = Path(folder).expanduser().absolute()
    return read_between_saves(path, lambda: _opened(path))


def _opened(path: Path) -> Any:
    manifest = read_manifest(path)
    if manifest["kind"] == "record":
        raise InputError(f"{path} holds a record. Pass it to check or compare, as a model.")
    if manifest["kind"] == "comparison":
        tables = {"similarity": read_table(path / "tables" / "similarity.csv")}
        kind = Check if "check" in manifest else Comparison
        return kind(read_tables(path / "tables", manifest["tables"]) | tables, manifest)
    from twinlens.api.stored_run import Run

    return Run(path)
