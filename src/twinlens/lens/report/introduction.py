"""The first screen of a comparison's page: what was compared, and the answer in plain words."""

import pandas as pd

from twinlens.errors import counted, listing
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.report.page import Paragraph
from twinlens.lens.report.summary import SIGNIFICANT, leading_links
from twinlens.lens.subjects import LOGITS

MOST_SETS = 3


def opening(table: pd.DataFrame) -> list[Paragraph]:
    """`table` is a table of scores whose measures are labelled with their options."""
    subjects = list(pd.unique(table[["model_a", "model_b"]].to_numpy().ravel()))
    rows = table.groupby("split", sort=False)["rows"].max()
    if len(rows) > 1:
        sets = listing(f"{name} ({counted(count, 'row')})" for name, count in rows.items())
        inputs = f"{len(rows)} sets of inputs: {sets}"
    else:
        inputs = f"{counted(rows.iloc[0], 'row')} of the same inputs"
    compared = f"{counted(len(subjects), 'subject')} ({listing(subjects)}), on {inputs}."

    scored = table.dropna(subset="value")
    outputs = scored["component_a"] == LOGITS
    how = [
        f"{part} were scored by {_measures(cells)}."
        for part, cells in (("Their layers", scored[~outputs]), ("Their outputs", scored[outputs]))
        if len(cells)
    ]
    return [
        Paragraph("What was compared", compared),
        Paragraph("How", " ".join(how) or "No score is defined."),
    ]


def _measures(cells: pd.DataFrame) -> str:
    """The others are named, and explained, in the menu."""
    first, *others = cells["measure"].unique()
    return f"{first} and {counted(len(others), 'other measure')}" if others else str(first)


def answer(table: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> list[str]:
    """A sentence each on the layers, on the outputs, and on whether one foretells the other."""
    itself = (table["model_a"] == table["model_b"]) & (table["component_a"] == table["component_b"])
    scored = table[~itself].dropna(subset="value")
    if scored.empty:
        return []
    outputs = scored["component_a"] == LOGITS
    sentences = [_inside(scored[~outputs], measures), _outside(scored[outputs]), _link(links)]
    return [sentence for sentence in sentences if sentence]


def _span(values: "pd.Series[float]", style: str = "z.3f") -> str:
    low, high = format(values.min(), style), format(values.max(), style)
    return low if low == high else f"{low} to {high}"


def _on_each_set(cells: pd.DataFrame, style: str = "z.3f", unit: str = "") -> str:
    sets = cells.groupby("split", sort=False)["value"]
    if not 1 < sets.ngroups <= MOST_SETS:
        return _span(cells["value"], style) + unit
    return ", and ".join(f"{_span(values, style)}{unit} on {name}" for name, values in sets)


def _inside(cells: pd.DataFrame, measures: Declarations) -> str:
    if cells.empty:
        return "No score compares their layers."
    measure = cells["measure"].iloc[0]
    cells = cells[cells["measure"] == measure]
    matching = cells[cells["component_a"] == cells["component_b"]]
    which = "their layers"
    if len(matching) and set(cells["component_a"]) == set(cells["component_b"]):
        if cells["component_a"].nunique() > 1:
            which = "layers of the same name"
        cells = matching
    distance = is_distance(measures, measure)
    best = measures[measure]["range"][0 if distance else 1]
    marks = [] if best is None else [f"identical layers would score {best:.3g}"]
    if cells["floor"].notna().any():
        marks.append(f"unrelated layers would score about {cells['floor'].median():z.2f}")
    least = ""
    if which == "layers of the same name":
        means = cells.groupby("component_a", sort=False)["value"].mean()
        least = f" They are least alike at {means.idxmax() if distance else means.idxmin()}."
    scale = f" For scale, {', and '.join(marks)}." if marks else ""
    return f"Inside, by {measure}, {which} score {_on_each_set(cells)}.{least}{scale}"


def _outside(cells: pd.DataFrame) -> str:
    if cells.empty:
        return "No score compares their outputs, so this does not show whether they behave alike."
    same = cells[cells["measure"] == "same_prediction"]
    if len(same):
        who = "they give" if same.groupby(["model_a", "model_b"]).ngroups == 1 else "a pair gives"
        shares = _on_each_set(same.assign(value=1 - same["value"]), ".1%", " of predictions")
        return f"In behaviour, {who} different answers for {shares}."
    measure = cells["measure"].iloc[0]
    scores = _on_each_set(cells[cells["measure"] == measure])
    return f"In behaviour, by {measure}, their outputs score {scores}."


def _link(links: pd.DataFrame) -> str:
    if (tested := leading_links(links)).empty:
        return ""
    family = ["behaviour_split", "behaviour"]
    tested = tested[(tested[family] == tested[family].iloc[0]).all(axis=1)]
    best = tested.iloc[tested["correlation"].abs().to_numpy().argmax()]
    where = f" on {best['behaviour_split']}" if best["behaviour_split"] else ""
    if len(tested) * best["p_least"] >= SIGNIFICANT:
        return "There are too few subjects to tell whether looking alike goes with behaving alike."
    if best["p_adjusted"] >= SIGNIFICANT:
        return f"There is no clear sign that pairs which look alike inside behave alike{where}."
    behave = "also behave more alike" if best["correlation"] > 0 else "behave less alike"
    return (
        f"Pairs that look more alike at {best['component']}, by {best['measure']}, {behave}{where}."
    )
