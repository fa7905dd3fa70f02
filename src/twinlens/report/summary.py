"""A comparison in brief: which layers match, whether the subjects behave alike, and the link."""

from typing import Any

import pandas as pd

from twinlens.comparison.links import labelled
from twinlens.comparison.parting import READOUT, blame
from twinlens.measures.choice import Declarations, is_distance
from twinlens.report.link_words import strongest
from twinlens.subjects import LOGITS

MOST_PAIRS = 6


def _score(cell: "pd.Series[Any]") -> str:
    if pd.isna(cell["value"]):
        return f"undefined ({cell['note']})"
    interval = "" if pd.isna(cell["low"]) else f" ({cell['low']:z.3f} to {cell['high']:z.3f})"
    return f"{cell['value']:z.4f}{interval}"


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
    for measure, scores in layers.groupby("measure", sort=False):
        for _, cells in scores.groupby(["model_a", "model_b", "component_a"], sort=False):
            choice = choice or len(cells) > 1
            best = cells.sort_values("value", ascending=is_distance(measures, str(measure))).iloc[0]
            a, b = (f"{best[f'model_{side}']}/{best[f'component_{side}']}" for side in "ab")
            floor = "" if pd.isna(best["floor"]) else f"{best['floor']:z.3f}"
            rows.append((measure, a, b, _score(best), floor))
    columns = [
        "Measure",
        "Layer",
        "Best match" if choice else "Against",
        "Score (95% interval)",
        "Shuffled",
    ]
    return pd.DataFrame(rows, columns=columns)


def behaviour(table: pd.DataFrame) -> list[str]:
    sentences = []
    for measure, cells in labelled(table[table["component_a"] == LOGITS]).groupby(
        "measure", sort=False
    ):
        if len(cells) > MOST_PAIRS and cells["value"].notna().any():
            low, high = cells["value"].min(), cells["value"].max()
            sentences.append(
                f"In behaviour, {measure} runs from {low:z.3f} to {high:z.3f} over the pairs."
            )
            continue
        for _, cell in cells.head(MOST_PAIRS).iterrows():
            floor = (
                "" if pd.isna(cell["floor"]) else f"; with rows shuffled it is {cell['floor']:z.3f}"
            )
            pair = f"{cell['model_a']} and {cell['model_b']}"
            sentences.append(f"In behaviour, {measure} between {pair} is {_score(cell)}{floor}.")
    return sentences


def partings(parting: pd.DataFrame) -> list[str]:
    sentences = []
    for (a, b), stitches in list(parting.groupby(["model_a", "model_b"], sort=False))[:MOST_PAIRS]:
        if len(shares := blame(stitches)):
            sentences.append(
                f"Stitching {a} into {b}, they part ways most at {shares.index[0]}, which accounts "
                f"for {shares.iloc[0]:.0%} of the {stitches['disagreements'].max():,} predictions "
                "on which they disagree."
                + " That includes any earlier difference that an affine map undoes."
                * (shares.index[0] == READOUT)
                + " So few settle nothing: raise examples."
                * int(stitches["disagreements"].max() < 50)
            )
    return sentences


def link_findings(links: pd.DataFrame) -> list[str]:
    families = links.groupby("behaviour", sort=False)
    return [
        f"As a predictor of {name}, {best}"
        for name, family in families
        if (best := strongest(family))
    ]
