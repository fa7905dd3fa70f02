"""`load`."""

from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.api.check_result import Check
from twinlens.api.checks_result import CANDIDATES, KIND, Checks
from twinlens.api.comparison import Comparison
from twinlens.errors import InputError
from twinlens.support.files import is_inside
from twinlens.support.manifest import NAME, read_manifest
from twinlens.support.saving import read_between_saves
from twinlens.support.tables import read_table, read_tables


def load(folder: str | PathLike[str]) -> Any:
    """Reopen a study's folder as a `Run`, or a saved `Comparison`, `Check` or `Checks`.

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
    if manifest["kind"] == KIND:
        checks = {name: _check_in(path, place) for name, place in manifest["folders"].items()}
        return Checks(checks, read_table(path / "tables" / "ranking.csv"), manifest)
    from twinlens.api.stored_run import Run

    return Run(path)


def _check_in(path: Path, place: str) -> Check:
    if not (is_inside(place) and place.startswith(f"{CANDIDATES}/")):
        raise InputError(f"{path / NAME} is damaged. Make the results again.")
    found = _opened(path / place)
    if not isinstance(found, Check):
        raise InputError(f"{path / place} no longer holds a check. Make the results again.")
    return found
