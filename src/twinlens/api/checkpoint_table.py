"""The table that says which of a user's checkpoints is which seed, at which step."""

import io
from collections.abc import Sequence
from itertools import combinations
from os import PathLike
from typing import Any

import pandas as pd

from twinlens.errors import InputError, first_line, listing, unknown
from twinlens.support.text import TextFile, encodable

COLUMNS = ["subject", "seed", "step", "condition"]
_NEEDED = COLUMNS[:3]


def read_checkpoints(given: Any, subjects: Sequence[str], encoding: str | None) -> pd.DataFrame:
    """A row for each subject, whose `condition` puts all its other columns into words."""
    try:
        if isinstance(given, str | PathLike):
            text = io.StringIO(TextFile(given, encoding).read())
            given = pd.read_csv(text, dtype=str, keep_default_na=False, na_values=[""])
        table = pd.DataFrame(given)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"checkpoints is not a table: {first_line(error)}") from None
    if "subject" not in table and set(map(str, table.index)) & set(subjects):
        table = table.reset_index(names="subject")
    if absent := [name for name in _NEEDED if name not in table]:
        raise InputError(
            f"checkpoints has no column {absent[0]!r}. Give it subject, seed and step, and any "
            "conditions, such as width."
        )
    if empty := [name for name in table if table[name].isna().any()]:
        raise InputError(f"A value of {empty[0]} is missing in checkpoints. Fill it in.")
    names = table["subject"].map(str).map(encodable)
    if strange := [name for name in names if name not in subjects]:
        raise unknown("subject in checkpoints:", strange[0], subjects)
    if odd := [*names[names.duplicated()], *pd.Index(subjects).difference(pd.Index(names))]:
        raise InputError(f"checkpoints needs one row for {listing(odd)}. List each subject once.")
    steps = pd.to_numeric(table["step"], errors="coerce").astype(float)
    if not ((steps % 1 == 0) & (steps >= 0)).all():
        raise InputError("Each step in checkpoints must be a whole number, at least 0.")

    others = [name for name in table if name not in _NEEDED]
    conditions = [
        encodable(", ".join(f"{name} {row[name]}" for name in others)) or "all models"
        for row in table.to_dict("records")
    ]
    found = table.assign(subject=names, step=steps.astype(int), condition=conditions)[COLUMNS]
    if (twice := found.duplicated(COLUMNS[1:], keep=False)).any():
        raise InputError(
            f"{listing(found['subject'][twice])} share a seed and a step with another subject. "
            "Add a column to checkpoints that tells them apart, such as width."
        )
    return found


def seed_pairs(table: pd.DataFrame) -> tuple[list[tuple[str, str]], list[str]]:
    """The subjects that differ only in seed, and a warning if some have no partner."""
    groups = [list(own) for _, own in table.groupby(["condition", "step"], sort=False)["subject"]]
    pairs = [pair for own in groups for pair in combinations(own, 2)]
    fix = "Every column of checkpoints but subject, seed and step is taken for a condition."
    if not pairs:
        raise InputError(
            f"No two seeds share a step and a condition. {fix} Remove any that is not."
        )
    alone = [own[0] for own in groups if len(own) == 1]
    warning = f"Left out, as no other seed shares their step and condition: {listing(alone)}. {fix}"
    return pairs, [warning] if alone else []
