"""The figure of where two networks part ways."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lens.report.figures import MOST_PANELS
from twinlens.lens.report.marks import colour, tooltip
from twinlens.lens.report.style import Chart, Figure, data, drawable, styled
from twinlens.lens.roles.parting import READOUT

_TOTAL, _PART = "Running total", "This part alone"


def _parting_panel(table: pd.DataFrame, kinds: alt.Color) -> Chart:
    """Each panel has an axis of its own, since each model has its own layers."""
    order = sorted(table["component_b"].unique(), key=lambda name: name == READOUT)
    x = alt.X("component_b:N", title="Component put in", scale=alt.Scale(domain=order))
    base = alt.Chart(width=max(200, 26 * len(order)), height=190).encode(
        x.axis(labelAngle=-45), kinds
    )
    y = alt.Y("share:Q", title="Share of disagreements turned", scale=alt.Scale(domain=[0, 1]))
    of_all = {"panel": "Models", "component_b": "Component"}
    means = base.encode(
        y.aggregate("mean"), tooltip=tooltip(of_all, "mean(share)", "Mean share", interval=False)
    )
    of_one = {"model_a": "From", "component_a": "Component", "model_b": "Into"}
    of_one |= {"disagreements": "Disagreements"}
    return alt.layer(
        means.transform_filter(alt.datum.kind == _PART).mark_bar(opacity=0.45),
        means.transform_filter(alt.datum.kind == _TOTAL).mark_line(strokeWidth=2),
        base.mark_circle(size=24, opacity=0.8).encode(
            y, tooltip=tooltip(of_one, "share", "Share", interval=False)
        ),
        data=data(table),
        title=table["panel"].iloc[0],
    )


def parting_figure(table: pd.DataFrame, whose: str) -> Iterator[Figure]:
    table = table.dropna(subset="share")
    table = table.assign(kind=table["kind"].map({"total": _TOTAL, "part": _PART}))
    kinds = colour("kind", "", [_TOTAL, _PART], table["kind"])
    groups = table.groupby("panel", sort=False)
    if not (panels := [_parting_panel(part, kinds) for _, part in groups]):
        return
    chart = alt.concat(*panels, columns=2)
    yield Figure(
        "parting",
        "Where they part ways",
        f"{whose}, one component of A is put into B. Its share is how often B then takes A's "
        "side. A layer that carries all that came before it gives a running total, and what the "
        "last one leaves goes to the readout, with any difference that stitching's map undoes. "
        "Each dot is one pair of models, and lines and bars are their means.",
        styled(chart),
    )


def parting_of_pairs(table: pd.DataFrame) -> Iterator[Figure]:
    table = drawable(table)
    on = (" on " + table["split"]).where(table["split"] != "", "")
    panel = table["measure"] + " " + table["model_a"] + " into " + table["model_b"] + on
    shown = table.assign(panel=panel)[panel.isin(panel.unique()[:MOST_PANELS])]
    return parting_figure(shown, "Where two subjects disagree")
