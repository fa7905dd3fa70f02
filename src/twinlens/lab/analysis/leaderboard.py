"""Which measure, taken on in-distribution inputs alone, foretells disagreement on unseen depths?"""

import numpy as np
import pandas as pd

from twinlens.lens.declarations import Declarations
from twinlens.lens.links import Designs, matrices
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.stats.mantel import FEWEST_MODELS, holm
from twinlens.lens.subjects import LOGITS

NUMBERS = ["correlation", "low", "high", "p_value", "p_adjusted", "p_least"]
TARGET = ("unseen_depth", LOGITS, "same_prediction")


def leaderboard(
    last: pd.DataFrame, measures: Declarations, models: pd.DataFrame, among: str
) -> pd.DataFrame:
    """Best first, by the link with the condition held fixed. `models` is indexed by name."""
    names = list(models.index)
    found = matrices(last, measures, names)
    if len(names) < FEWEST_MODELS or TARGET not in found:
        return pd.DataFrame()
    tried = {key[1:]: matrix for key, matrix in found.items() if key[0] == "in_distribution"}
    size = np.log2(models["width"].to_numpy(float))
    tried["", "width"] = size[:, None] + size

    table = pd.DataFrame(list(tried), columns=["component", "measure"])
    table = table.assign(kind=[_kind(name, measures) for name in table["measure"]], among=among)
    ordered = models.sort_values(["architecture", "width"])["condition"].unique()
    conditions = pd.Index(ordered).get_indexer(pd.Index(models["condition"]))
    for suffix, levels in (("_held", conditions), ("", np.zeros_like(conditions))):
        links = pd.DataFrame(
            Designs(names, levels, seed=0).links(list(tried.values()), found[TARGET])
        )
        links = links.assign(p_adjusted=holm(links["p_value"].to_numpy()))
        table = table.join(links.reindex(columns=[*NUMBERS, "note"]).add_suffix(suffix))
    table = table.sort_values(["correlation_held", "correlation"], ascending=False, kind="stable")
    return table.assign(models=len(names))


def _kind(measure: str, measures: Declarations) -> str:
    if measure not in measures or kind_of(measures, measure).behavioural:
        return "rival"
    return "role" if kind_of(measures, measure).runs_models else "classic"
