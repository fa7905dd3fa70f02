"""Which measure, taken on one set of inputs, predicts agreement on another?"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations
from twinlens.lens.links import Designs, matrices
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.stats.mantel import FEWEST_MODELS, holm

NUMBERS = ["correlation", "low", "high", "p_value", "p_adjusted", "p_least"]


def leaderboard(
    similarity: pd.DataFrame,
    measures: Declarations,
    models: Sequence[str],
    split: str,
    target: tuple[str, str],
    *,
    levels: Mapping[str, np.ndarray],
    rivals: Mapping[str, np.ndarray],
    seed: int = 0,
) -> pd.DataFrame:
    """Every measure on `split`, and any `rivals`, against the `target` split's target measure.

    Each of `levels` is held fixed in turn, and its key ends the names of its columns. The table is
    sorted by the first, best first.
    """
    found, aim = matrices(similarity, measures, models), (target[0], LOGITS, target[1])
    tried = {key[1:]: matrix for key, matrix in found.items() if key[0] == split and key != aim}
    tried |= {("", name): matrix for name, matrix in rivals.items()}
    if len(models) < FEWEST_MODELS or aim not in found or not tried:
        return pd.DataFrame()
    table = pd.DataFrame(list(tried), columns=["component", "measure"])
    table = table.assign(kind=[_kind(name, measures) for name in table["measure"]])
    for suffix, own in levels.items():
        links = pd.DataFrame(Designs(models, own, seed).links(list(tried.values()), found[aim]))
        links = links.assign(p_adjusted=holm(links["p_value"].to_numpy()))
        table = table.join(links.reindex(columns=[*NUMBERS, "note"]).add_suffix(suffix))
    order = [f"correlation{suffix}" for suffix in levels]
    return table.sort_values(order, ascending=False, kind="stable").assign(models=len(models))


def _kind(measure: str, measures: Declarations) -> str:
    if measure not in measures or kind_of(measures, measure).behavioural:
        return "rival"
    return "role" if kind_of(measures, measure).runs_models else "classic"


def across_sets(
    similarity: pd.DataFrame, measures: Declarations, models: Sequence[str], seed: int
) -> pd.DataFrame:
    """From a comparison's first set of inputs to each other, or to itself if it is alone."""
    first, *others = similarity["split"].unique()
    behaviours = [name for name in measures if kind_of(measures, name).behavioural]
    nothing_held = {"": np.zeros(len(models), np.int64)}
    tables = [
        leaderboard(
            similarity,
            measures,
            models,
            first,
            (split, behaviour),
            levels=nothing_held,
            rivals={},
            seed=seed,
        ).assign(split=first, behaviour_split=split, behaviour=behaviour)
        for split in others or [first]
        for behaviour in behaviours[:1]
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
