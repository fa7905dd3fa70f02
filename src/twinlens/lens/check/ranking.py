"""Several candidates in order, as one table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd

from twinlens.errors import Undefined
from twinlens.lens.check import CANDIDATE, REFERENCE, paired
from twinlens.lens.engine.scores import Record

PASSED, NOT_PASSED, NO_VERDICT = "passed", "not passed", "no verdict"
_VERDICTS = {True: PASSED, False: NOT_PASSED, None: NO_VERDICT}
_MEASURES = (*paired.MEASURES, "mutual_knn")
"""Embeddings of different widths, with no corpus, have only the last."""
_DISTANCES = ("kl_divergence", "rms_difference")
LEADING = ["candidate", "size", "verdict", "unsettled"]
TRAILING = [
    *("measure", "split", "low", "high"),
    *("next_best", "difference", "difference_low", "difference_high", "note"),
]
"""The columns before the scores, and after them."""


@dataclass(frozen=True)
class Entry:
    """What a ranking needs of one candidate's check."""

    name: str
    size: int | None
    passed: bool | None
    unsettled: bool
    """Whether it is not passed, though nothing has failed."""
    scores: pd.DataFrame
    """Of its result: rows of the similarity table, with each measure's options in its name."""
    accuracy: pd.DataFrame
    totals: Mapping[str, Mapping[str, paired.Totals]]
    """By set of inputs, and by measure."""


def shortfall(measure: str, score: Any) -> Any:
    """How far a score that candidates are ranked by falls short of an exact copy's."""
    return score if measure in _DISTANCES else 1 - score


def rank(entries: Sequence[Entry]) -> pd.DataFrame:
    """The closest to the reference comes first, but one that is not passed comes after all that
    are. With several sets of inputs, the scores are those of the set where most is lost."""
    measure = _measure(entries)
    split = _hardest_set(entries, measure)
    rows = {each.name: _row(each, measure, split) for each in entries}

    def place(entry: Entry) -> tuple[bool, float, float]:
        lost = shortfall(measure, rows[entry.name][measure])
        return entry.passed is False, math.inf if math.isnan(lost) else lost, entry.size or math.inf

    in_order = sorted(entries, key=place)
    records = [
        rows[own.name] | _against(own, other, rows, measure, split)
        for own, other in zip_longest(in_order, in_order[1:])
    ]
    table = pd.DataFrame(records)
    scores = table.columns.difference([*LEADING, *TRAILING], sort=False)
    return table.reindex(columns=[*LEADING, *scores, *TRAILING])


def _measure(entries: Sequence[Entry]) -> str:
    """The first that every candidate has. One that breaks down has none, and has no say."""
    known = [set(each.scores.dropna(subset="value")["measure"]) for each in entries]
    if any("kl_divergence" in each for each in known):  # where it is undefined, it is infinite
        return "kl_divergence"
    asked = [name for name in _MEASURES if any(name in set(x.scores["measure"]) for x in entries)]
    shared = [name for name in asked if all(name in each for each in known if each)]
    return next(iter([*shared, *asked]), _MEASURES[0])


def _hardest_set(entries: Sequence[Entry], measure: str) -> str:
    scores = pd.concat(each.scores for each in entries)
    scores = scores[scores["measure"] == measure]
    lost = shortfall(measure, scores.groupby("split", sort=False)["value"].median())
    return str(lost.fillna(-math.inf).idxmax()) if len(lost) else ""


def _row(entry: Entry, measure: str, split: str) -> Record:
    cells = entry.scores[entry.scores["split"] == split].set_index("measure")
    own = cells.reindex([measure]).iloc[0]
    row: Record = {
        "candidate": entry.name,
        "size": entry.size or math.nan,
        "verdict": _VERDICTS[entry.passed],
        "unsettled": entry.unsettled,
        measure: math.nan,
    }
    row |= {str(name): value for name, value in cells["value"].items()}
    accuracy = entry.accuracy[entry.accuracy["split"] == split].set_index("model")["accuracy"]
    if len(accuracy):
        row |= {"accuracy": accuracy[CANDIDATE], "reference_accuracy": accuracy[REFERENCE]}
    return row | {"measure": measure, "split": split, "low": own["low"], "high": own["high"]}


def _against(
    own: Entry, other: Entry | None, rows: Mapping[str, Record], measure: str, split: str
) -> Record:
    if other is None:
        return {}
    difference = rows[own.name][measure] - rows[other.name][measure]
    found = {"next_best": other.name, "difference": difference}
    if not math.isfinite(difference):
        return found | {"difference": math.nan, "note": f"one of the two has no finite {measure}"}
    try:
        low, high = paired.interval(measure, *(x.totals[split].get(measure) for x in (own, other)))
    except Undefined as reason:
        return found | {"note": str(reason)}
    return found | {"difference_low": low, "difference_high": high}
