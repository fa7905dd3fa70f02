"""The figure of patching attribution: where two networks' disagreements arise."""

import altair as alt
import pandas as pd

from twinlens.lens.report.figures import ROWS, filled
from twinlens.lens.report.marks import colour, tooltip
from twinlens.lens.report.style import Chart, Figure, drawable
from twinlens.lens.roles.parting import READOUT

TITLE = "Patching attribution: where the disagreements arise"
CAPTION = (
    "Where models A and B disagree{where}, one component's activations are taken from A and put "
    "into B. The chart shows how often B then makes A's prediction. A layer that carries all the "
    "earlier ones, such as a residual stream, gives a running total. What remains after the last "
    "such layer is attributed to the readout, as is any difference that stitching's linear map "
    "undoes. Each dot is one pair of models, and the lines and bars are their means."
)
_TOTAL, _PART = "Running total", "This part alone"


def parting_rows(table: pd.DataFrame) -> pd.DataFrame:
    """With each component's place in its `panel`, which is by default one pair on one set."""
    table = drawable(table.dropna(subset="share"))
    if "panel" not in table:
        on = (" on " + table["split"]).where(table["split"] != "", "")
        into = table["model_a"] + " into " + table["model_b"]
        table = table.assign(panel=table["measure"] + " " + into + on)
    order = table.groupby(["panel", "component_b"], sort=False).ngroup()
    return table.assign(
        kind=table["kind"].map({"total": _TOTAL, "part": _PART}),
        order=order.where(table["component_b"] != READOUT, len(table)),
    )


def parting_chart(rows: pd.DataFrame) -> Chart:
    """Each panel has an axis of its own, since each model has its own layers."""
    layers = rows.groupby("panel")["component_b"].nunique().max()
    forward = alt.EncodingSortField("order", "min")
    base = alt.Chart(ROWS, width=max(300, 26 * int(layers)), height=190).encode(
        alt.X("component_b:N", title="Component taken from A", sort=forward).axis(labelAngle=-45),
        colour("kind", "", [_TOTAL, _PART], rows["kind"]),
    )
    y = alt.Y("share:Q", title="Share of disagreements resolved", scale=alt.Scale(domain=[0, 1]))
    of_all = {"panel": "Models", "component_b": "Component"}
    means = base.encode(
        y.aggregate("mean").stack(None),
        tooltip=tooltip(of_all, "mean(share)", "Mean share", interval=False),
    )
    of_one = {"model_a": "From", "component_a": "Component", "model_b": "Into"}
    of_one |= {"disagreements": "Disagreements"}
    chart = alt.layer(
        means.transform_filter(alt.datum.kind == _PART).mark_bar(opacity=0.45),
        means.transform_filter(alt.datum.kind == _TOTAL).mark_line(strokeWidth=2),
        base.mark_circle(size=24, opacity=0.8).encode(
            y, tooltip=tooltip(of_one, "share", "Share", interval=False)
        ),
    )
    panels = alt.Facet("panel:N", sort=forward)
    return chart.facet(panels, columns=2).resolve_scale(x="independent")


def parting_figure(rows: pd.DataFrame, where: str = "") -> Figure:
    return Figure("parting", TITLE, CAPTION.format(where=where), filled(parting_chart(rows), rows))
