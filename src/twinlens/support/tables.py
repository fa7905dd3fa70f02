"""Tables as CSV files that read back exactly, and that no spreadsheet takes for formulas."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.support.files import write_whole
from twinlens.support.upgrade import upgraded_table

TEXT_COLUMNS = {
    *("model", "model_a", "model_b", "split"),
    *("architecture", "condition", "family", "state"),
    *("component", "component_a", "component_b", "measure", "options", "note", "warning"),
    *("behaviour", "behaviour_split", "held_fixed", "among", "predicts", "token"),
    *("input", "prediction_a", "prediction_b", "kind", "reading", "note_held"),
    *("text", "context", "requirement", "outcome", "candidate", "next_best"),
    *("claim", "verdict", "effect_name", "evidence", "figure", "paper"),
    *("verdict_all_models", "effect_name_all_models", "evidence_all_models"),
    *("left_out", "why_left_out"),
    *("factor", "baseline", "level", "name", "detail", "module", "keep"),
    *("by", "subject"),
}
"""Read as text even if they look like numbers, as a layer named `007` or `NA` does."""

_RISKY = re.compile(r"['=+\-@\t\r]")  # the apostrophe too, so that the escape can always be undone


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """The types that a table has in memory: empty text is "", and an empty number is NaN."""
    columns = {
        name: values.astype(object).where(values.notna(), "").astype(str)
        if name in TEXT_COLUMNS
        else values.infer_objects()
        for name, values in table.items()
    }
    return pd.DataFrame(columns, columns=table.columns).reset_index(drop=True)


def write_table(path: Path, table: pd.DataFrame) -> None:
    table = tidy(table)
    for name in table.select_dtypes(include=["object", "string"]):
        table[name] = table[name].astype(object).map(_escaped)
    text = table.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # Python's writer quotes only the line ends that it is itself writing
        text = table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    write_whole(path, text)


def _escaped(cell: Any) -> Any:
    """pandas would end a cell at a NUL, so that is written out."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\\x00")
    return f"'{text}" if _RISKY.match(text) else text


def read_table(path: Path) -> pd.DataFrame:
    try:
        data = path.read_bytes()
        # A lone carriage return is text, which format 2 left unquoted; unless the file has been
        # saved again with other line ends, as its header shows.
        line_end = None if b"\r" in data.partition(b"\n")[0] else "\n"
        cells = pd.read_csv(
            io.BytesIO(data), dtype=str, keep_default_na=False, lineterminator=line_end
        )
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Make the results again to restore it.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {str(error).strip()}. Make it again.") from None
    return tidy(pd.DataFrame({name: _typed(str(name), texts) for name, texts in cells.items()}))


def _typed(name: str, texts: "pd.Series[str]") -> Any:
    """Numbers go through Python's own parser, because that of pandas can be one digit out."""
    if name not in TEXT_COLUMNS:
        values = texts.to_numpy(object)
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                return np.where(values == "", "nan", values).astype(kind)
        if set(values) <= {"True", "False"}:
            return values == "True"
    return texts.str.removeprefix("'")


def read_tables(folder: Path, names: Iterable[str]) -> dict[str, pd.DataFrame]:
    """Those of these tables that are there, in today's format. Any other file is the user's own."""
    paths = {name: folder / f"{Path(name).name}.csv" for name in names}
    return {
        name: tidy(upgraded_table(name, read_table(path)))
        for name, path in paths.items()
        if path.exists()
    }
