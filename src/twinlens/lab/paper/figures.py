"""The figures that are about brackets: depth, openers, and the hand-built solution."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import condition_colour, last_scores, name_of, over_training
from twinlens.lab.paper.evidence import trained_depth
from twinlens.lens.report.style import ACCENT, GREY, Chart, Figure, data, palette, score, styled
from twinlens.lens.subjects import LOGITS


def by_depth(study: StudyTables, y: alt.Y, count: str, *, width: int, height: int) -> Chart:
    """A point for each model and a line for each condition. Training stops at the dashed line."""
    x = alt.X("depth:Q", title="Depth", scale=alt.Scale(zero=False, nice=False))
    base = alt.Chart(width=width, height=height).encode(x.axis(tickMinStep=1, format="d"))
    limit = base.transform_calculate(depth=str(trained_depth(study) + 0.5))
    tooltip = ["model:N", "depth:Q", score("value"), f"{count}:Q"]
    return alt.layer(
        limit.mark_rule(color=GREY, strokeDash=[4, 3], strokeWidth=0.5),
        base.mark_line(strokeWidth=2).encode(y.aggregate("mean"), condition_colour(study)),
        base.mark_circle(size=20, opacity=0.6).encode(y, condition_colour(study), tooltip=tooltip),
    )


def accuracy_by_depth(study: StudyTables) -> Iterator[Figure]:
    if not paper.applies_to(study.outline) or study["accuracy_by_depth"].empty:
        return
    table = study.with_condition(study["accuracy_by_depth"].query("split == 'unseen_depth'"))
    table = table.assign(value=table["accuracy"])[
        ["model", "condition", "depth", "value", "closers"]
    ]
    y = alt.Y("value:Q", title="Closing-bracket accuracy", scale=alt.Scale(domain=[0, 1]))
    chart = by_depth(study, y, "closers", width=480, height=240)
    yield Figure(
        "accuracy_by_depth",
        "Accuracy by depth",
        "The last checkpoint on unseen_depth. Points are models, and lines their means. Depths to "
        "the right of the dashed line never occur in training.",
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
        .mark_circle(size=14, opacity=0.7)
        .encode(
            alt.X("x:Q", title="First singular vector").axis(grid=False, tickCount=5),
            alt.Y("y:Q", title="Second singular vector").axis(grid=False, tickCount=5),
            alt.Color("depth:Q", title="Depth").scale(scheme="turbo"),
            tooltip=["depth:Q"],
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
        f"Positions of {name}, on the first two singular vectors of its centred activations on "
        f"training sentences. Those stop at depth {trained_depth(study)}.",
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
            name=f"shown_{field}",
            value=table[field].iloc[0],
            bind=alt.binding_select(options=list(table[field].unique()), name=f"{title} "),
        )
        for field, title in (("model", "Model"), ("split", "Sentence from"))
    }
    base = alt.Chart(width=alt.Step(14), height=alt.Step(14)).encode(
        alt.X("token:O", title="Token looked at", sort=alt.EncodingSortField("looks_at", "min")),
        alt.Y(
            "predicts:O", title="Token to predict", sort=alt.EncodingSortField("position", "min")
        ),
        tooltip=["predicts:N", alt.Tooltip("token:N", title="looks at"), score("weight")],
    )
    shades = alt.Scale(domain=[0, 1], range=["white", ACCENT], interpolate="rgb")
    weight = alt.Color("weight:Q", title="Weight", scale=shades)
    matches = base.transform_filter("datum.match").mark_point(color="#e8590c", size=70, opacity=1)
    chart = (
        alt.layer(base.mark_rect().encode(weight), matches)
        .facet(alt.Facet("panel:N"), data=data(table), columns=2)
        .add_params(*controls.values())
        .transform_filter("datum.model == shown_model && datum.split == shown_split")
    )
    yield Figure(
        "attention",
        "Where each head looks",
        "Attention weights at the last checkpoint, for the first seed. Where a closer is to be "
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
            (over_training(study, y, width=240, height=160), curves),
            (
                by_depth(study, y, "rows", width=240, height=160),
                last[["model", "condition", "panel", "depth", "value", "rows"]],
            ),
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
    chart = (
        alt.Chart(data(table[["model", "condition", "split", "panel", "value"]]), width=170)
        .mark_circle(size=45, opacity=0.85)
        .encode(
            alt.X("value:Q", title="Score against construction"),
            alt.Y("condition:N", title=None, sort=study.conditions).axis(grid=True),
            alt.Color("split:N", title="Split", scale=palette(study.splits, ordered=False)),
            alt.YOffset("split:N", sort=study.splits),
            tooltip=["model:N", "split:N", score("value")],
        )
        .properties(height=alt.Step(10))
        .facet(column=alt.Column("panel:N", sort=list(table["panel"].unique())))
    )
    yield Figure(
        "construction",
        "Likeness to the hand-built solution",
        "Each point is a trained model against the construction of Yao et al. (2021), which is "
        "always right. Recurrent networks have no keys or queries.",
        styled(chart),
    )
