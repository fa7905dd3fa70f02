"""Figures of each model alone: what it learned, and what its attention does."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.tasks.dyck.splits import EVALUATION
from twinlens.lens.report.style import ACCENT, GREY, Chart, Figure, data, palette, score, styled

SPLIT_ORDER = list(EVALUATION)


def condition_colour(study: StudyTables) -> alt.Color:
    scale = palette(study.conditions, ordered=study.by_width)
    return alt.Color("condition:N", title=study.condition_title, scale=scale)


def over_training(study: StudyTables, y: alt.Y, *, width: int, height: int) -> Chart:
    """A line for each model, on a logarithmic axis that has no place for step 0."""
    decades = [10**power for power in range(len(str(study.steps)))]
    x = alt.X("step:Q", title="Training step", scale=alt.Scale(type="log", nice=False))
    base = alt.Chart(width=width, height=height).encode(
        x.axis(values=decades, format="~s"), y, condition_colour(study), detail="model:N"
    )
    marks = base.mark_circle(size=12, opacity=0.9)
    tooltip = ["model:N", alt.Tooltip("step:Q", format=","), score("value")]
    return alt.layer(base.mark_line(strokeWidth=1.3, opacity=0.8), marks.encode(tooltip=tooltip))


def by_depth(study: StudyTables, y: alt.Y, count: str, *, width: int, height: int) -> Chart:
    """A point for each model and a line for each condition. Training stops at the dashed line."""
    x = alt.X("depth:Q", title="Depth", scale=alt.Scale(zero=False, nice=False))
    base = alt.Chart(width=width, height=height).encode(x.axis(tickMinStep=1, format="d"))
    limit = base.transform_calculate(depth=str(study.max_depth + 0.5))
    tooltip = ["model:N", "depth:Q", score("value"), f"{count}:Q"]
    return alt.layer(
        limit.mark_rule(color=GREY, strokeDash=[4, 3], strokeWidth=0.5),
        base.mark_line(strokeWidth=2).encode(y.aggregate("mean"), condition_colour(study)),
        base.mark_circle(size=20, opacity=0.6).encode(y, condition_colour(study), tooltip=tooltip),
    )


def accuracy(study: StudyTables) -> Iterator[Figure]:
    table = study["accuracy"]
    if table.empty or (table := table[table["step"] > 0].dropna(subset="accuracy")).empty:
        return
    table = study.with_condition(table.rename(columns={"accuracy": "value"}))
    y = alt.Y("value:Q", title="Closing-bracket accuracy", scale=alt.Scale(domain=[0, 1]))
    chart = over_training(study, y, width=260, height=200).facet(
        column=alt.Column("split:N", sort=SPLIT_ORDER),
        data=data(table[["model", "condition", "step", "split", "value"]]),
    )
    yield Figure(
        "accuracy",
        "Accuracy over training",
        "How often the right closer is the likeliest, where its opener is at least 10 positions "
        "back. Each line is one model.",
        styled(chart),
    )


def accuracy_by_depth(study: StudyTables) -> Iterator[Figure]:
    if study["accuracy_by_depth"].empty:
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


def loss(study: StudyTables) -> Iterator[Figure]:
    if study["loss"].empty:
        return
    table = study.with_condition(study["loss"].rename(columns={"loss": "value"}))
    y = alt.Y("value:Q", title="Loss (nats a token)", scale=alt.Scale(zero=False))
    curves = [table.assign(panel="Training batches")]
    if "loss" in (scored := study["accuracy"]):
        held_out = scored.query("split == 'in_distribution' and step > 0")
        curves.append(
            study.with_condition(held_out.assign(value=held_out["loss"], panel="Held out"))
        )
    table = pd.concat(curves)[["model", "condition", "step", "value", "panel"]]
    late = table["step"] >= study.steps / 100
    lines, _ = over_training(study, y, width=340, height=240).layer
    yield Figure(
        "loss",
        "Loss in training, and on held-out sentences",
        "Each line is one model, without the first hundredth of its training. Later points average "
        "more batches. A model that overfits has a training loss that falls while the other rises. "
        "The last held-out point can be on more sentences than the rest.",
        styled(
            lines.encode(tooltip=["model:N"]).facet(
                column=alt.Column("panel:N", sort="descending"), data=data(table[late])
            )
        ),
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
        f"training sentences. Those stop at depth {study.max_depth}.",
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
