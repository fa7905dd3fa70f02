"""The table of each layer's best match."""

from typing import Any

import pandas as pd

from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.report.summary import with_interval
from twinlens.lens.subjects import LOGITS

MOST_LISTED = 60


def best_matches(table: pd.DataFrame, measures: Declarations) -> pd.DataFrame:
    """For each measure and layer, the most alike layer of the other subject."""
    layers = labelled(table[table["component_a"] != LOGITS])
    own = layers["model_a"] == layers["model_b"]
    if own.any() and (others := layers["component_a"] != layers["component_b"]).any():
        swap = {"component_a": "component_b", "component_b": "component_a"}
        symmetric = layers["measure"].map(lambda name: measures[name]["symmetric"])
        mirrored = layers[own & others & symmetric].rename(columns=swap)
        layers = pd.concat([layers[~own | others], mirrored], ignore_index=True)
    rows, choice = [], False
    for (measure, split), scores in layers.groupby(["measure", "split"], sort=False):
        for _, cells in scores.groupby(["model_a", "model_b", "component_a"], sort=False):
            choice = choice or len(cells) > 1
            best = cells.sort_values("value", ascending=is_distance(measures, str(measure))).iloc[0]
            a, b = (f"{best[f'model_{side}']}/{best[f'component_{side}']}" for side in "ab")
            floor = "" if pd.isna(best["floor"]) else f"{best['floor']:z.3f}"
            rows.append((measure, split, a, b, with_interval(best), floor, *_tested(best)))
    other = "Best match" if choice else "Against"
    columns = ["Measure", "Inputs", "Layer", other, "Score (95% interval)", "Shuffled"]
    columns += ["Calibrated", "Adjusted p"] if "p_adjusted" in table else []
    matches = pd.DataFrame(rows, columns=columns)
    return matches if (matches["Inputs"] != "").any() else matches.drop(columns="Inputs")


def _tested(cell: "pd.Series[Any]") -> list[str]:
    names = [name for name in ("calibrated", "p_adjusted") if name in cell]
    return ["" if pd.isna(cell[name]) else f"{cell[name]:.3g}" for name in names]
