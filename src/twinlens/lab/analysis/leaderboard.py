"""Which measure, taken on in-distribution inputs alone, foretells disagreement on unseen depths?"""

import numpy as np
import pandas as pd

from twinlens.lens import leaderboard as ranking
from twinlens.lens.declarations import Declarations

TARGET = ("unseen_depth", "same_prediction")


def leaderboard(
    last: pd.DataFrame, measures: Declarations, models: pd.DataFrame, among: str
) -> pd.DataFrame:
    """Best first, by the link with the condition held fixed. `models` is indexed by name."""
    size = np.log2(models["width"].to_numpy(float))
    ordered = models.sort_values(["architecture", "width"])["condition"].unique()
    conditions = pd.Index(ordered).get_indexer(pd.Index(models["condition"]))
    table = ranking.leaderboard(
        last,
        measures,
        list(models.index),
        "in_distribution",
        TARGET,
        levels={"_held": conditions, "": np.zeros_like(conditions)},
        rivals={"width": size[:, None] + size},
    )
    if len(table):
        table.insert(3, "among", among)
    return table
