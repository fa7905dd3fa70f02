"""From a similarity table to models × models matrices, and to the table of links between them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import Undefined, listing
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance, label
from twinlens.lens.stats.mantel import FEWEST_MODELS, Design, Link, holm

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


def matrices(
    similarity: pd.DataFrame, measures: Declarations, models: Sequence[str]
) -> dict[tuple[str, str, str], np.ndarray]:
    """By split, like-named component and measure: symmetric, and with higher meaning more alike."""
    matching = labelled(similarity[similarity["component_a"] == similarity["component_b"]])
    found = {}
    for key, cells in matching.groupby(["split", "component_a", "measure"], sort=False):
        split, component, measure = map(str, key)
        matrix = square(cells, models)
        if is_distance(measures, measure):
            # A root makes rounding of 1e-16 into 1e-8, which is not to be ranked.
            largest = measures[measure]["range"][1] or 0
            matrix = -np.where(matrix < 1e-7 * largest, 0, matrix)
        found[split, component, measure] = (matrix + matrix.T) / 2
    return found


def link_table(
    similarity: pd.DataFrame,
    measures: Declarations,
    models: Sequence[str],
    *,
    hold: Mapping[str, Sequence[Any]],
    seed: int = 0,
    every_split: bool = False,
) -> pd.DataFrame:
    """Link every measure on every like-named component to every behavioural measure.

    Representations on a split are linked to behaviour on that split, and those on the first
    split, or on `every_split`, to behaviour on all of them. Each link is given as it is, and with
    each covariate in `hold` fixed. The p-values are adjusted over the measures and components.
    """
    if len(models) < FEWEST_MODELS:
        return pd.DataFrame(columns=COLUMNS)
    found = matrices(similarity, measures, models)
    inside = {key: matrix for key, matrix in found.items() if key[1] != LOGITS}
    splits = [split for split, _, _ in inside]
    families = []
    for held, levels in {"": [0] * len(models), **hold}.items():
        designs = Designs(models, pd.factorize(pd.Series(levels))[0], seed)
        for behaviour_split, _, behaviour in (key for key in found if key not in inside):
            for split in dict.fromkeys(splits if every_split else [*splits[:1], behaviour_split]):
                if keys := [key for key in inside if key[0] == split]:
                    outside = found[behaviour_split, LOGITS, behaviour]
                    links = pd.DataFrame(designs.links([inside[key] for key in keys], outside))
                    family = pd.DataFrame(keys, columns=COLUMNS[:3]).join(links)
                    families.append(
                        family.assign(
                            behaviour_split=behaviour_split,
                            behaviour=behaviour,
                            held_fixed=held,
                            p_adjusted=holm(links["p_value"].to_numpy()),
                        )
                    )
    table = pd.concat(families, ignore_index=True) if families else pd.DataFrame()
    return table.reindex(columns=COLUMNS)


class Designs:
    """Links among whichever models have both scores. Those with the same models share a design."""

    def __init__(self, models: Sequence[str], levels: np.ndarray, seed: int) -> None:
        self._models, self._levels, self._seed = np.array(models), levels, seed
        self._made: dict[tuple[bytes, bool], Design] = {}

    def links(self, insides: Sequence[np.ndarray], outside: np.ndarray) -> list[dict[str, Any]]:
        alike: dict[bytes, list[int]] = defaultdict(list)
        for number, inside in enumerate(insides):
            alike[np.isnan(inside + outside).tobytes()].append(number)
        records: dict[int, dict[str, Any]] = {}
        for numbers in alike.values():
            found = self._links([insides[number] for number in numbers], outside)
            records |= dict(zip(numbers, found, strict=True))
        return [records[number] for number in range(len(insides))]

    def _links(self, insides: Sequence[np.ndarray], outside: np.ndarray) -> list[dict[str, Any]]:
        """These all have scores for the same pairs."""
        scored = ~np.isnan(insides[0] + outside) & ~np.eye(len(outside), dtype=bool)
        used = scored.any(axis=1)
        among, levels = np.ix_(used, used), self._levels[used]
        known = scored[among] | np.eye(len(levels), dtype=bool)
        within = not known.all() and np.array_equal(known, levels[:, None] == levels)
        links: Sequence[Link | Undefined]
        if not (known.all() or within):
            links = [Undefined("not every pair of models has both scores") for _ in insides]
        elif len(levels) < FEWEST_MODELS:
            too_few = Undefined(f"fewer than {FEWEST_MODELS} models have both scores")
            links = [too_few for _ in insides]
        else:
            if (key := (used.tobytes(), within)) not in self._made:
                self._made[key] = Design(levels, self._seed, within)
            links = self._made[key].links([inside[among] for inside in insides], outside[among])
        notes = ["only pairs of one kind have both scores"] if within else []
        if not used.all():
            notes.append(f"without {listing(self._models[~used])}")
        return [
            {"models": len(levels), "p_value": math.nan, "note": str(link)}
            if isinstance(link, Undefined)
            else asdict(link) | {"note": "; ".join(filter(None, [link.note, *notes]))}
            for link in links
        ]
