"""A comparison in brief: which layers match, whether the subjects behave alike, and the link."""

from typing import Any

import pandas as pd

from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.roles.parting import READOUT, blame
from twinlens.lens.subjects import LOGITS

MOST_PAIRS = 6
MOST_LISTED = 60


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
    other = "Best match" if choice else "Against"
    return pd.DataFrame(
        rows, columns=["Measure", "Layer", other, "Score (95% interval)", "Shuffled"]
    )


def findings_on_behaviour(
    table: pd.DataFrame, parting: pd.DataFrame, links: pd.DataFrame
) -> list[str]:
    return [*behaviour(table), *partings(parting), *link_findings(links)]


def behaviour(table: pd.DataFrame) -> list[str]:
    sentences = []
    outputs = labelled(table[table["component_a"] == LOGITS])
    for measure, cells in outputs.groupby("measure", sort=False):
        if len(cells) > MOST_PAIRS and cells["value"].notna().any():
            low, high = cells["value"].min(), cells["value"].max()
            sentences.append(
                f"In behaviour, {measure} runs from {low:z.3f} to {high:z.3f} over the pairs."
            )
            continue
        for _, cell in cells.head(MOST_PAIRS).iterrows():
            floor = "" if pd.isna(cell.floor) else f"; with rows shuffled it is {cell.floor:z.3f}"
            pair = f"{cell['model_a']} and {cell['model_b']}"
            sentences.append(f"In behaviour, {measure} between {pair} is {_score(cell)}{floor}.")
    return sentences


def partings(parting: pd.DataFrame) -> list[str]:
    sentences = []
    for (a, b), stitches in list(parting.groupby(["model_a", "model_b"], sort=False))[:MOST_PAIRS]:
        if (shares := blame(stitches)).empty:
            continue
        count = stitches["disagreements"].max()
        sentences.append(
            f"Stitching {a} into {b}, they part ways most at {shares.index[0]}, which accounts "
            f"for {shares.iloc[0]:.0%} of the {count:,} predictions on which they disagree."
        )
        if shares.index[0] == READOUT:
            sentences[-1] += " That includes any earlier difference that an affine map undoes."
        if count < 50:
            sentences[-1] += " So few settle nothing: raise examples."
    return sentences


def link_findings(links: pd.DataFrame) -> list[str]:
    tested = links.dropna(subset="correlation").groupby("behaviour", sort=False)
    return [f"As a predictor of {name}, {strongest(family)}" for name, family in tested]


SIGNIFICANT = 0.05


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def in_numbers(link: "pd.Series[Any]") -> str:
    interval = (
        "" if pd.isna(link["low"]) else f"95% interval {link['low']:.2f} to {link['high']:.2f}, "
    )
    return f"ρ = {link['correlation']:.2f} ({interval}{_p(link['p_value'])})"


def adjusted(link: "pd.Series[Any]") -> str:
    verdict = "still holds" if link["p_adjusted"] < SIGNIFICANT else "could be chance"
    return f"Allowing for the number tried, it {verdict}"


def strongest(tested: pd.DataFrame) -> str:
    """The best of the links tried against one behaviour, judged with the others in mind."""
    best = tested.iloc[tested["correlation"].abs().to_numpy().argmax()]
    if len(tested) == 1:
        return f"{best['measure']} of {best['component']} gives {in_numbers(best)}."
    judgement = f"{adjusted(best)} ({_p(best['p_adjusted'])})."
    if len(tested) * best["p_least"] >= SIGNIFICANT:
        judgement = "With so many tried on so few models, no link could be told from chance."
    return (
        f"the strongest of {len(tested)} links tried is {best['measure']} of {best['component']}, "
        f"at {in_numbers(best)}. {judgement}"
    )
