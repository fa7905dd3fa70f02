"""Figures of what representations do: where models part ways, and which measures foretell it."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.comparison.parting import READOUT
from twinlens.report.comparison_figures import MOST_PANELS
from twinlens.report.study_tables import StudyTables
from twinlens.report.style import ACCENT, CATEGORIES, GREY, INK, Chart, Figure, data, score, styled
from twinlens.report.training_figures import kin_colour, over_training

KINDS = {"role": "a layer's role", "classic": "activations", "rival": "outputs, or width"}
MOST_CLASSIC = 10
_TOTAL, _PART = "Running total", "This part alone"


def _parting_panel(table: pd.DataFrame) -> Chart:
    """Each panel has an axis of its own, since each model has its own layers."""
    order = sorted(table["component_b"].unique(), key=lambda name: name == READOUT)
    table = table.assign(kind=table["kind"].map({"total": _TOTAL, "part": _PART}))
    colours = alt.Scale(domain=[_TOTAL, _PART], range=[ACCENT, CATEGORIES[1]])
    x = alt.X("component_b:N", title="Component stitched in", scale=alt.Scale(domain=order))
    base = alt.Chart(width=max(200, 26 * len(order)), height=190).encode(
        x.axis(labelAngle=-45), alt.Color("kind:N", title=None, scale=colours)
    )
    y = alt.Y("share:Q", title="Share of disagreements turned", scale=alt.Scale(domain=[0, 1]))
    means = base.encode(y.aggregate("mean"))
    tooltip = ["model_a:N", "model_b:N", "component_a:N", score("share"), "disagreements:Q"]
    return alt.layer(
        means.transform_filter(alt.datum.kind == _PART).mark_bar(opacity=0.45),
        means.transform_filter(alt.datum.kind == _TOTAL).mark_line(strokeWidth=2),
        base.mark_circle(size=24, opacity=0.8).encode(y, tooltip=tooltip),
        data=data(table),
        title=table["panel"].iloc[0],
    )


def _parting(table: pd.DataFrame, whose: str) -> Iterator[Figure]:
    groups = table.dropna(subset="share").groupby("panel", sort=False)
    if not (panels := [_parting_panel(part) for _, part in groups]):
        return
    chart = alt.concat(*panels, columns=2)
    yield Figure(
        "parting",
        "Where they part ways",
        f"{whose}, one component of A is stitched into B. Its share is how often B then takes A's "
        "side. A layer that carries all that came before it gives a running total, and what the "
        "last one leaves goes to the readout, with any difference that an affine map undoes.",
        styled(chart),
    )


def of_pairs(table: pd.DataFrame) -> Iterator[Figure]:
    panel = table["model_a"] + " into " + table["model_b"]
    shown = table.assign(panel=panel)[panel.isin(panel.unique()[:MOST_PANELS])]
    return _parting(shown, "Where two subjects disagree")


def parting(study: StudyTables) -> Iterator[Figure]:
    if not (table := study.parting).empty:
        panel = f"{study.kin_title} " * study.by_width + table["kin"]
        yield from _parting(table.assign(panel=panel), "Where two seeds disagree on unseen_depth")


def algorithm(study: StudyTables) -> Iterator[Figure]:
    table = study["algorithm"]
    if table.empty:
        return
    names = table["reading"].map({"probe": "Depth read from ", "match": "On the opener: "})
    table = study.with_kin(
        table.assign(panel=names + table["component"], right=table["value"] * table["rows"])
    )
    columns = alt.Column("panel:N", sort=list(table["panel"].unique()))
    y = alt.Y("value:Q", title="Share", scale=alt.Scale(domain=[0, 1]))

    sums = table[table["step"] > 0].groupby(["model", "kin", "step", "panel"], sort=False)
    curves = (sums["right"].sum() / sums["rows"].sum()).rename("value").reset_index()
    last = table[table["step"] == table["model"].map(study.models["steps"])]
    base = alt.Chart(width=240, height=160).encode(
        alt.X("depth:Q", title="Depth", scale=alt.Scale(nice=False)).axis(tickMinStep=1, format="d")
    )
    tooltip = ["model:N", "depth:Q", score("value"), "rows:Q"]
    by_depth = alt.layer(
        base.transform_calculate(depth=str(study.max_depth + 0.5)).mark_rule(
            color=GREY, strokeDash=[4, 3], strokeWidth=0.5
        ),
        base.mark_line(strokeWidth=2).encode(y.aggregate("mean"), kin_colour(study)),
        base.mark_circle(size=18, opacity=0.6).encode(y, kin_colour(study), tooltip=tooltip),
    )
    rows = [
        chart.facet(column=columns, data=data(shown))
        for chart, shown in (
            (over_training(study, y, width=240, height=160), curves),
            (by_depth, last[["model", "kin", "panel", "depth", "value", "rows"]]),
        )
        if len(shown)
    ]
    yield Figure(
        "algorithm",
        "Reading the algorithm",
        "On unseen_depth: how often a linear probe names the depth from keys and from queries, and "
        "how much of the best head's attention falls on the opener that is to be closed. Above, "
        "over training; below, the last checkpoint by depth. Training stops at the dashed line.",
        styled(alt.vconcat(*rows)),
    )


def leaderboard(study: StudyTables) -> Iterator[Figure]:
    table = study["leaderboard"]
    if table.empty:
        return
    table = table.assign(
        label=table["measure"] + (" of " + table["component"]).where(table["kind"] != "rival", "")
    )
    best = table.drop_duplicates("measure")
    classic = (best["kind"] == "classic") & (best["measure"] != "cka")
    best = best[~classic | (classic.cumsum() <= MOST_CLASSIC)]
    titles = {"_held": f"{study.held.capitalize()} held fixed", "": "Overall"}
    ends = ("correlation", "low", "high")
    shown = pd.concat(
        best[["label"]].assign(
            kind=best["kind"].map(KINDS), panel=title, **{end: best[end + suffix] for end in ends}
        )
        for suffix, title in titles.items()
    ).dropna(subset="correlation")
    if shown.empty:
        return
    scale, title = alt.Scale(domain=[-1, 1]), "Spearman's ρ with agreement on unseen depths"
    axis = alt.Axis(values=[-1, -0.5, 0, 0.5, 1])
    kinds = alt.Scale(domain=list(KINDS.values()), range=[CATEGORIES[1], ACCENT, INK])
    base = alt.Chart(width=300, height=alt.Step(18)).encode(
        alt.Y("label:N", title=None, sort=list(best["label"])).axis(grid=True, labelLimit=320),
        alt.Color("kind:N", title="It looks at", scale=kinds),
        tooltip=["label:N", *map(score, ends)],
    )
    chart = alt.layer(
        base.mark_rule().encode(
            alt.X("low:Q", title=title, scale=scale, axis=axis), alt.X2("high:Q")
        ),
        base.mark_circle(size=55, opacity=1).encode(
            alt.X("correlation:Q", title=title, scale=scale, axis=axis)
        ),
    ).facet(column=alt.Column("panel:N", sort=list(titles.values())), data=data(shown))
    models = int(table["models"].max())
    among = (
        "that learned the task"
        if table["among"].iloc[0] == "learned"
        else "whether or not they learned"
    )
    yield Figure(
        "leaderboard",
        "Which measure foretells disagreement?",
        f"Each measure is taken on in-distribution inputs alone, for pairs of the {models} models "
        f"{among}, and shown at its best component with a 95% interval that resamples models. The "
        f"best of {len(table)} tries is flattered by luck: tables/leaderboard.csv has them all, "
        "with p-values that allow for that.",
        styled(chart),
    )
