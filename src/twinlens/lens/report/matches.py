"""Which layer of the other subject each layer is read against."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.report.digits import number, with_decimals

MOST_LISTED = 60
PAIR = ["measure", "split", "model_a", "model_b"]

Cell = Mapping[Any, Any]
"""One row of a table of scores."""


def classified(scores: pd.DataFrame, measures: Declarations) -> pd.DataFrame:
    """Labelled scores, with the mirror images that a subject against itself leaves out, and:

    - `similarity`, which is higher for more similar layers, whatever the measure;
    - `crossed`, if the pair's layers each met several, and not just one;
    - `match`, if the score is the best or the only one of its `component_a`;
    - `on_curve`, if it stands for its `layer` of the deeper subject: against its namesake if both
      have the same layers, and otherwise against the most alike that it met;
    - `best_for`, the deeper subject's name if that was a choice among several.
    """
    symmetric = scores["measure"].isin([name for name in measures if measures[name]["symmetric"]])
    alone = scores["model_a"] == scores["model_b"]
    once = scores[symmetric & alone & (scores["component_a"] != scores["component_b"])]
    swap = {"component_a": "component_b", "component_b": "component_a"}
    cells = pd.concat([scores, once.rename(columns=swap)], ignore_index=True)

    namesakes = cells["component_a"] == cells["component_b"]
    others = ~namesakes | (cells["model_a"] != cells["model_b"])
    pairs = cells.assign(twins=namesakes & others).groupby(PAIR, sort=False)
    a, b = (pairs[f"component_{side}"].transform("nunique") for side in "ab")
    crossed = pairs["value"].transform("size") > np.maximum(a, b)
    same_layers = pairs["twins"].transform("sum") == np.maximum(a, b)
    distances = cells["measure"].isin([name for name in measures if is_distance(measures, name)])
    similarity = cells["value"].where(~distances, -cells["value"])
    cells = with_decimals(cells, PAIR).assign(
        similarity=similarity,
        crossed=crossed,
        layer=cells["component_a"].where(a >= b, cells["component_b"]),
        best_for=cells["model_a"].where(a >= b, cells["model_b"]).where(crossed & ~same_layers, ""),
    )

    def best(column: str) -> "pd.Series[bool]":
        rivals = similarity[others].fillna(-np.inf).groupby(_order(cells, [*PAIR, column]))
        return others & (~crossed | cells.index.isin(rivals.idxmax()))

    cells = cells.assign(
        match=best("component_a"), on_curve=namesakes.where(same_layers, best("layer"))
    )
    return _grouped(cells, [*PAIR, "layer"])


def _order(cells: pd.DataFrame, keys: list[str]) -> "pd.Series[int]":
    return cells.groupby(keys, sort=False).ngroup()


def _grouped(cells: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """With the rows that share these columns together, in the order that they first appear."""
    return cells.loc[_order(cells, keys).sort_values(kind="stable").index]


def matched(cells: pd.DataFrame) -> pd.DataFrame:
    """Each layer of the first subject with its match, in forward order."""
    return _grouped(cells, [*PAIR, "component_a"]).query("match")


def side(cell: Cell, which: str) -> str:
    return f"{cell[f'model_{which}']}/{cell[f'component_{which}']}"


def with_interval(cell: Cell) -> str:
    if pd.isna(cell["value"]):
        return f"undefined ({cell['note']})"
    score, low, high = (cell[name] for name in ("value", "low", "high"))
    places = cell["decimals"]
    interval = "" if pd.isna(low) else f" ({number(low, places)} to {number(high, places)})"
    return number(score, max(4, places)) + interval


def listed(cells: pd.DataFrame) -> pd.DataFrame:
    """Classified scores as a table to read. It has the columns of tests only if they were made."""
    rows = cells.to_dict("records")

    def optional(column: str, form: str) -> list[str]:
        return ["" if pd.isna(row[column]) else format(row[column], form) for row in rows]

    columns = {
        "Measure": cells["measure"],
        "Inputs": cells["split"],
        "Layer": [side(row, "a") for row in rows],
        "Best match" if cells["crossed"].all() else "Against": [side(row, "b") for row in rows],
        "Score (95% interval)": [with_interval(row) for row in rows],
        "Shuffled baseline": optional("floor", "z.3f"),
    }
    if "p_adjusted" in cells:
        columns["Calibrated"] = optional("calibrated", ".3g")
        columns["Adjusted p"] = optional("p_adjusted", ".3g")
    table = pd.DataFrame(columns, index=cells.index)
    return table if (cells["split"] != "").any() else table.drop(columns="Inputs")


def best_matches(table: pd.DataFrame, measures: Declarations) -> pd.DataFrame:
    """For each measure and layer, the most alike of the layers that it met."""
    cells = classified(labelled(table[table["component_a"] != LOGITS]), measures)
    return listed(_grouped(matched(cells), ["measure", "split"]))
