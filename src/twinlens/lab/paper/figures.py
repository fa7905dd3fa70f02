"""The figures that are about brackets: depth, openers, and the hand-built solution."""

import json
from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import LAST_POINT, by_level, last_scores, name_of, over_training
from twinlens.lab.paper.evidence import trained_depth
from twinlens.lens.components import LOGITS
from twinlens.lens.report.marks import DASHED, SOLID, colour, keyed_line, keyed_point, tooltip
from twinlens.lens.report.style import ACCENT, GREY, Chart, Figure, data, score, styled

TERMS = {
    "depth": "how many brackets are open at a position.",
    "out of distribution": "on unseen depths.",
    "keys and queries": "attention looks at the tokens whose keys best match the query.",
    "head": "one pattern of attention in a layer.",
    "probe": "a linear classifier, fitted to tell the depth from a model's activations.",
    "opener": "the opening bracket that is to be closed.",
}
"""What these figures, and the paper's claims, take as known."""
_LIMIT, _OPENER = "Deepest in training", "The opener"


def by_depth(
    study: StudyTables, table: pd.DataFrame, y: alt.Y, count: str, *, width: int, height: int
) -> Chart:
    """A dot for each model and a line for each condition. Training stops at the dashed line."""
    x = alt.X("depth:Q", title="Depth", scale=alt.Scale(zero=False, nice=False))
    base = alt.Chart(width=width, height=height).encode(x.axis(tickMinStep=1, format="d"))
    deepest = trained_depth(study)
    limit = (
        base.transform_aggregate(rows="count()")
        .transform_calculate(depth=str(deepest + 0.5), deepest=str(deepest), models="'all'")
        .mark_rule(color=GREY, strokeWidth=1.5)
        .encode(
            tooltip=[
                alt.Tooltip("models:N", title="Models"),
                alt.Tooltip("deepest:Q", title=_LIMIT),
            ]
        )
    )
    names = {"depth": "Depth", count: "Predictions"}
    dashes = {"Mean at each depth": SOLID, _LIMIT: DASHED}
    return alt.layer(
        keyed_line(limit, _LIMIT, dashes),
        *by_level(study, table, base, y, names, dashes),
    )


def accuracy_by_depth(study: StudyTables) -> Iterator[Figure]:
    if not paper.applies_to(study.outline) or study["accuracy_by_depth"].empty:
        return
    table = study.with_condition(study["accuracy_by_depth"].query("split == 'unseen_depth'"))
    table = table.assign(value=table["accuracy"])[
        ["model", "condition", "depth", "value", "closers"]
    ]
    y = alt.Y("value:Q", title="Closing-bracket accuracy", scale=alt.Scale(domain=[0, 1]))
    chart = by_depth(study, table, y, "closers", width=480, height=240)
    yield Figure(
        "accuracy_by_depth",
        "Accuracy by depth",
        "On unseen depths, at the end of training. Dots are models, and lines join their means. "
        "Depths to the right of the dashed line never occur in training.",
        styled(chart.properties(data=data(table))),
    )


def projections(study: StudyTables) -> Iterator[Figure]:
    table = study["projections"]
    if table.empty:
        return
    models = study.models.loc[table["model"].unique()]
    name = models[models["architecture"] == models["architecture"].iloc[0]]["width"].idxmax()
    table = table[table["model"] == name].sort_values("depth", kind="stable")
    chart = (
        alt.Chart(data(table.drop(columns="model")), width=280, height=220)
        .transform_calculate(model=json.dumps(name))
        .mark_circle(size=14, opacity=0.7, aria=False)
        .encode(
            alt.X("x:Q", title="First singular vector").axis(grid=False, tickCount=5),
            alt.Y("y:Q", title="Second singular vector").axis(grid=False, tickCount=5),
            alt.Color("depth:Q", title="Depth").scale(scheme="viridis"),
            tooltip=[
                *tooltip({"model": "Model", "depth": "Depth"}, "x", "First", interval=False),
                score("y", "Second"),
            ],
        )
    )
    rows = [
        chart.transform_filter(alt.FieldEqualPredicate(field="component", equal=component)).facet(
            column=alt.Column("split:N"), row=alt.Row("component:N")
        )
        for component in table["component"].unique()
    ]
    yield Figure(
        "projections",
        "Keys and queries, coloured by depth",
        f"Each dot is one position in a sentence, as {name} represents it. The axes are the two "
        "directions in which its activations vary most on training sentences (train), which stop "
        f"at depth {trained_depth(study)}. If the colours separate, the model tracks depth.",
        styled(alt.vconcat(*rows)),
    )


def attention(study: StudyTables) -> Iterator[Figure]:
    table = study["attention"]
    if table.empty:
        return
    table = table.assign(
        panel=table["component"] + ", head " + table["head"].astype(str),
        predicts=table["position"].astype(str) + "  " + table["predicts"],
        token=table["looks_at"].astype(str) + "  " + table["token"],
    ).drop(columns=["component", "head"])
    controls = {
        field: alt.param(
            name=field,
            value=table[field].iloc[0],
            bind=alt.binding_select(options=list(table[field].unique()), name=f"{title} "),
        )
        for field, title in (("model", "Model"), ("split", "Sentence from"))
    }
    names = {"model": "Model", "predicts": "To predict", "token": "Looks at"}
    base = alt.Chart(width=alt.Step(14), height=alt.Step(14)).encode(
        alt.X("token:O", title="Token looked at", sort=alt.EncodingSortField("looks_at", "min")),
        alt.Y(
            "predicts:O", title="Token to predict", sort=alt.EncodingSortField("position", "min")
        ),
        tooltip=tooltip(names, "weight", "Weight", interval=False),
    )
    weight = alt.Opacity("weight:Q", title="Weight").scale(domain=[0, 1], range=[0, 1])
    matches = base.transform_filter("datum.match").mark_point(color="#e8590c", size=70, opacity=1)
    layers = [base.mark_rect(color=ACCENT).encode(weight)]
    if table["match"].any():
        layers.append(keyed_point(matches, _OPENER, {_OPENER: "circle"}, "transparent"))
    chart = (
        alt.layer(*layers)
        .facet(alt.Facet("panel:N"), data=data(table), columns=2)
        .add_params(*controls.values())
        .transform_filter("datum.model == model && datum.split == split")
    )
    yield Figure(
        "attention",
        "Where each head looks",
        "Attention weights at the end of training, for the first seed. Letters tell the kinds of "
        "bracket apart: “(a” opens one, and “a)” closes it. Where a closing bracket is to be "
        "predicted, a ring marks its opener.",
        styled(chart),
        interactive=True,
    )


def algorithm(study: StudyTables) -> Iterator[Figure]:
    table = study["algorithm"]
    if table.empty:
        return
    names = table["reading"].map({"probe": "Depth read from ", "match": "On the opener: "})
    table = study.with_condition(
        table.assign(panel=names + table["component"], right=table["value"] * table["rows"])
    )
    columns = alt.Column("panel:N", sort=list(table["panel"].unique()))
    y = alt.Y("value:Q", title="Share", scale=alt.Scale(domain=[0, 1]))

    sums = table[table["step"] > 0].groupby(["model", "condition", "step", "panel"], sort=False)
    curves = (sums["right"].sum() / sums["rows"].sum()).rename("value").reset_index()
    last = table[table["step"] == table["model"].map(study.models["steps"])]
    rows = [
        chart.facet(column=columns, data=data(shown))
        for chart, shown in (
            (over_training(study, curves, y, "Share", width=240, height=160), curves),
            (
                by_depth(study, last, y, "rows", width=240, height=160),
                last[["model", "condition", "panel", "depth", "value", "rows"]],
            ),
        )
        if len(shown)
    ]
    yield Figure(
        "algorithm",
        "Reading the algorithm",
        "One way to solve the task is to track depth, and attend to the latest bracket opened at "
        "that depth. On unseen depths: how often a probe names the depth from keys and from "
        "queries, and how much of the best head's attention falls on the opener. Above, each model "
        f"over training; below, by depth at the end of training. {LAST_POINT}",
        styled(alt.vconcat(*rows)),
    )


def construction(study: StudyTables) -> Iterator[Figure]:
    built = study.models.index[study.models["family"] == "construction"]
    if built.empty or study.scores.empty:
        return
    panels = [(name, study.inside) for name in ("layer2.key", "layer2.query", "final")]
    table = pd.concat(
        last_scores(study, *panel).assign(panel=name_of(*panel))
        for panel in (*panels, (LOGITS, study.outside))
    )
    first = table["model_a"] == built[0]
    table = table.assign(model=table["model_b"].where(first, table["model_a"]))
    table = study.with_condition(table[first | (table["model_b"] == built[0])])
    if table.empty:
        return
    columns = ["model", "condition", "split", "panel", "value", "low", "high", "interval"]
    chart = (
        alt.Chart(data(table[columns]), width=170)
        .mark_circle(size=45, opacity=0.85)
        .encode(
            alt.X("value:Q", title="Score against construction"),
            alt.Y("condition:N", title=None, sort=study.conditions).axis(grid=True),
            colour("split", "Split", study.splits, table["split"]),
            alt.YOffset("split:N", sort=study.splits),
            tooltip=tooltip({"model": "Model", "split": "Split"}),
        )
        .properties(height=alt.Step(10))
        .facet(column=alt.Column("panel:N", sort=list(table["panel"].unique())))
    )
    yield Figure(
        "construction",
        "Likeness to the hand-built solution",
        "Each dot is a trained model's score against “construction”, a Transformer whose weights "
        "were set by hand so that it is always right (Yao et al. 2021). Recurrent networks have no "
        "keys or queries.",
        styled(chart),
    )
