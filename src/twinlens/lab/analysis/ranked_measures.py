"""Which measure, taken in distribution, predicts disagreement out of distribution?"""

import numpy as np
import pandas as pd

from twinlens.lab.tasks.outline import Outline
from twinlens.lens import leaderboard as ranking
from twinlens.lens.declarations import Declarations


def leaderboard(
    last: pd.DataFrame, measures: Declarations, outline: Outline, models: pd.DataFrame, among: str
) -> pd.DataFrame:
    """Best first, by the link with the condition held fixed. `models` is indexed by name."""
    size = np.log2(models["width"].to_numpy(float))
    ordered = models.sort_values(["architecture", "width"])["condition"].unique()
    conditions = pd.Index(ordered).get_indexer(pd.Index(models["condition"]))
    table = ranking.leaderboard(
        last,
        measures,
        list(models.index),
        outline.familiar,
        (outline.shifted, "same_prediction"),
        levels={"_held": conditions, "": np.zeros_like(conditions)},
        rivals={"width": size[:, None] + size},
    )
    if len(table):
        table.insert(3, "among", among)
    return table
