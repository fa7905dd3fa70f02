"""Bringing what an earlier release stored up to today's format, as it is read.

Nothing on disk is changed, and no other code knows that there were earlier formats. Format 1 gained
keys and columns over its life, so each step adds only what is missing.
"""

import csv
import io
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a training worker reads manifests, and needs no pandas
    import pandas as pd

_TABLES_OF_FORMAT_1 = {
    "comparison": (
        "similarity",
        "disagreements",
        "parting",
        "noise_ceiling",
        "link",
        "leaderboard",
    ),
    "study": (
        *("models", "accuracy", "effects", "loss", "similarity", "link", "claims", "leaderboard"),
        *("parting", "algorithm", "projections", "attention", "warnings"),
    ),
}
_KEYS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "comparison": {"readings": {}, "layers": {}, "origins": {}, "texts": 0, "figures": []},
    "study": {"task": None, "networks": {}, "engines": [], "only_ranked": []},
}


def upgraded_manifest(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    if manifest["format"] == 1:
        manifest = _from_format_1(manifest, folder)
    if manifest["format"] == 2:
        manifest = _from_format_2(manifest, folder)
    return manifest


def _from_format_2(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A check kept its perplexities only in a note, and could not be of a candidate with NaN."""
    if "check" not in manifest:
        return manifest | {"format": 3}
    perplexities, table = {}, folder / "tables" / "similarity.csv"
    text = table.read_text(encoding="utf-8", errors="replace") if table.is_file() else ""
    for row in csv.DictReader(io.StringIO(text)):
        if found := re.match(r"perplexity goes from (\S+) to ([^;]+)", row.get("note") or ""):
            perplexities[row["split"].removeprefix("'")] = [float(found[1]), float(found[2])]
    check = manifest["check"] | {"breakdowns": [], "perplexities": perplexities}
    return manifest | {"format": 3, "check": check}


def _from_format_1(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    kind, tables = manifest["kind"], folder / "tables"
    names = [name for name in _TABLES_OF_FORMAT_1[kind] if (tables / f"{name}.csv").is_file()]
    for path in sorted(tables.glob("accuracy_by_*.csv")) if kind == "study" else ():
        with path.open("rb") as file:
            names += [path.stem] if file.readline().startswith(b"model,architecture,width,") else []
    return _KEYS_OF_FORMAT_1[kind] | manifest | {"format": 2, "tables": names}


def upgraded_table(name: str, table: "pd.DataFrame") -> "pd.DataFrame":
    gained: dict[str, Any] = {}
    if name == "models":
        gained["condition"] = table["architecture"] + "-w" + table["width"].astype(str)
    elif name == "accuracy":
        gained["accuracy_on_fewer"] = math.nan
    elif name == "parting":
        gained["measure"] = "stitching"
    return table.assign(**{column: x for column, x in gained.items() if column not in table})


def upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    """Of one of a study's comparisons."""
    parting = [
        each | {"measure": each.get("measure", "stitching")} for each in result.get("parting", [])
    ]
    warnings = result.get("warnings", [])
    for cause, about, text in result.get("cautions", []):  # each ended with its fix
        warnings.append([cause, about, text.removesuffix(".").rsplit(". ", 1)[0] + "."])
    levels = result.get("levels", {})
    return {"cells": result["cells"], "levels": levels, "warnings": warnings, "parting": parting}
