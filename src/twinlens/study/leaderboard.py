"""Which measure, taken on in-distribution inputs alone, foretells disagreement on unseen depths?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from twinlens.comparison.links import Designs, matrices
from twinlens.measures.choice import Declarations
from twinlens.measures.registry import LIVE
from twinlens.stats.mantel import FEWEST_MODELS, holm
from twinlens.subjects import LOGITS

NUMBERS = ["correlation", "low", "high", "p_value", "p_adjusted", "p_least"]
TARGET = ("unseen_depth", LOGITS, "same_prediction")


def leaderboard(
    last: pd.DataFrame, measures: Declarations, models: pd.DataFrame, among: str
) -> pd.DataFrame:
    """Best first, by the link with the models' kind held fixed. `models` is indexed by name."""
    names = list(models.index)
    found = matrices(last, measures, names)
    if len(names) < FEWEST_MODELS or TARGET not in found:
        return pd.DataFrame()
    tried = {key[1:]: matrix for key, matrix in found.items() if key[0] == "in_distribution"}
    size = np.log2(models["width"].to_numpy(float))
    tried["", "width"] = size[:, None] + size

    table = pd.DataFrame(list(tried), columns=["component", "measure"])
    table = table.assign(kind=list(_kinds(table, measures)), among=among)
    kins = models.groupby(["architecture", "width"]).ngroup().to_numpy()
    for suffix, levels in (("_held", kins), ("", 0 * kins)):
        links = pd.DataFrame(
            Designs(names, levels, seed=0).links(list(tried.values()), found[TARGET])
        )
        links = links.assign(p_adjusted=holm(links["p_value"].to_numpy()))
        table = table.join(links.reindex(columns=[*NUMBERS, "note"]).add_suffix(suffix))
    table = table.sort_values(["correlation_held", "correlation"], ascending=False, kind="stable")
    return table.assign(models=len(names))


def _kinds(table: pd.DataFrame, measures: Declarations) -> Iterator[str]:
    for measure in table["measure"]:
        needs = measures.get(measure, {}).get("needs", "outputs")
        yield "rival" if needs == "outputs" else "role" if needs in LIVE else "classic"
