"""From a similarity table to models × models matrices, and to the table of links between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import Undefined, listing
from twinlens.measures.choice import Declarations, is_distance, label
from twinlens.stats.mantel import FEWEST_MODELS, Design, holm
from twinlens.subjects import LOGITS

COLUMNS = [
    *("split", "component", "measure", "behaviour_split", "behaviour", "held_fixed", "among"),
    *("models", "correlation", "p_value", "p_adjusted", "low", "high", "p_least", "note"),
]


def labelled(table: pd.DataFrame) -> pd.DataFrame:
    """The table with each measure's options joined to its name, as in `mutual_knn:k=5`."""
    names = [label(*both) for both in zip(table["measure"], table["options"], strict=True)]
    return table.assign(measure=names)


def square(cells: pd.DataFrame, models: Sequence[str]) -> np.ndarray:
    """One measure's scores on one component. A pair stored in one order only is mirrored."""
    index = pd.Index(models)
    a, b = (index.get_indexer(pd.Index(cells[side])) for side in ("model_a", "model_b"))
    known = (a >= 0) & (b >= 0)
    a, b, values = a[known], b[known], cells["value"].to_numpy()[known]
    matrix = np.full((len(models), len(models)), np.nan)
    matrix[b, a] = values
    matrix[a, b] = values
    return matrix


def link_table(
    similarity: pd.DataFrame,
    measures: Declarations,
    models: Sequence[str],
    *,
    hold: Mapping[str, Sequence[Any]],
    seed: int = 0,
) -> pd.DataFrame:
    """Link every measure on every like-named component to every behavioural measure.

    Representations on a split are linked to behaviour on that split, and those on the first
    split to behaviour on all of them. Each link is given as it is, and with each covariate in
    `hold` fixed. The p-values are adjusted over the measures and components tried.
    """
    if len(models) < FEWEST_MODELS:
        return pd.DataFrame(columns=COLUMNS)
    matching = labelled(similarity[similarity["component_a"] == similarity["component_b"]])
    inside, outside = {}, {}
    for key, cells in matching.groupby(["split", "component_a", "measure"], sort=False):
        split, component, measure = map(str, key)
        matrix = square(cells, models) * (-1 if is_distance(measures, measure) else 1)
        if component == LOGITS:
            outside[split, measure] = (matrix + matrix.T) / 2
        else:
            inside[split, component, measure] = (matrix + matrix.T) / 2

    first_split = next(iter(inside), [""])[0]
    families = []
    for held, levels in {"": [0] * len(models), **hold}.items():
        designs = _Designs(models, pd.factorize(pd.Series(levels))[0], seed)
        for (behaviour_split, behaviour), behaviours in outside.items():
            for split in dict.fromkeys([first_split, behaviour_split]):
                shared = {"behaviour_split": behaviour_split, "behaviour": behaviour}
                family = pd.DataFrame(
                    {"split": split, "component": key[1], "measure": key[2], "held_fixed": held}
                    | shared
                    | designs.link(matrix, behaviours)
                    for key, matrix in inside.items()
                    if key[0] == split
                )
                if len(family):
                    families.append(family.assign(p_adjusted=holm(family["p_value"].to_numpy())))
    table = pd.concat(families, ignore_index=True) if families else pd.DataFrame()
    return table.reindex(columns=COLUMNS)


class _Designs:
    """Links among whichever models have both scores. Those with the same models share a design."""

    def __init__(self, models: Sequence[str], levels: np.ndarray, seed: int) -> None:
        self._models, self._levels, self._seed = np.array(models), levels, seed
        self._made: dict[bytes, Design] = {}

    def link(self, inside: np.ndarray, outside: np.ndarray) -> dict[str, Any]:
        missing = np.isnan(inside + outside) & ~np.eye(len(inside), dtype=bool)
        used = ~(missing | np.eye(len(inside), dtype=bool)).all(axis=1)
        among = np.ix_(used, used)
        try:
            if missing[among].any():
                raise Undefined("not every pair of models has both scores")
            if used.sum() < FEWEST_MODELS:
                raise Undefined(f"fewer than {FEWEST_MODELS} models have both scores")
            if (key := used.tobytes()) not in self._made:
                self._made[key] = Design(self._levels[used], self._seed)
            link = asdict(self._made[key].link(inside[among], outside[among]))
        except Undefined as reason:
            return {"models": int(used.sum()), "p_value": math.nan, "note": str(reason)}
        if not used.all():
            absent = f"without {listing(self._models[~used])}"
            link["note"] = "; ".join(filter(None, [link["note"], absent]))
        return link
