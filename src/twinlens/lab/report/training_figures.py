"""Figures of each model alone: what it learned, and where it fails."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import condition_colour, over_training
from twinlens.lens.report.style import Figure, data, score, styled


def accuracy(study: StudyTables) -> Iterator[Figure]:
    table = study["accuracy"]
    if table.empty or (table := table[table["step"] > 0].dropna(subset="accuracy")).empty:
        return
    table = study.with_condition(table.rename(columns={"accuracy": "value"}))
    y = alt.Y("value:Q", title="Accuracy", scale=alt.Scale(domain=[0, 1]))
    chart = over_training(study, y, width=260, height=200).facet(
        column=alt.Column("split:N", sort=study.splits),
        data=data(table[["model", "condition", "step", "split", "value"]]),
    )
    yield Figure(
        "accuracy",
        "Accuracy over training",
        f"{study.outline.scoring} Each line is one model.",
        styled(chart),
    )


def breakdowns(study: StudyTables) -> Iterator[Figure]:
    """One for each that the task has, unless the paper's own figure shows it."""
    names = [name for name in study.tables if name.startswith("accuracy_by_")]
    for name in sorted(names) if not paper.applies_to(study.outline) else ():
        column = name.removeprefix("accuracy_by_")
        table = study.with_condition(study[name].rename(columns={column: "level"}))
        if table["level"].nunique() < 2:
            continue
        table = table.rename(columns={"accuracy": "value"})
        y = alt.Y("value:Q", title="Accuracy", scale=alt.Scale(domain=[0, 1]))
        x = alt.X("level:Q", title=column.capitalize(), scale=alt.Scale(zero=False, nice=False))
        base = alt.Chart(width=260, height=200).encode(
            x.axis(tickMinStep=1, format="d"), condition_colour(study)
        )
        tooltip = ["model:N", alt.Tooltip("level:Q", title=column), score("value"), "scored:Q"]
        chart = alt.layer(
            base.mark_line(strokeWidth=2).encode(y.aggregate("mean")),
            base.mark_circle(size=20, opacity=0.6).encode(y, tooltip=tooltip),
        ).facet(
            column=alt.Column("split:N", sort=study.splits),
            data=data(table[["model", "condition", "split", "level", "value", "scored"]]),
        )
        yield Figure(
            name,
            f"Accuracy by {column}",
            "The last checkpoint. Points are models, and lines their means.",
            styled(chart),
        )


def loss(study: StudyTables) -> Iterator[Figure]:
    if study["loss"].empty:
        return
    table = study.with_condition(study["loss"].rename(columns={"loss": "value"}))
    y = alt.Y("value:Q", title="Loss (nats a token)", scale=alt.Scale(zero=False))
    curves = [table.assign(panel="Training batches")]
    if "loss" in (scored := study["accuracy"]):
        held_out = scored[(scored["split"] == study.outline.familiar) & (scored["step"] > 0)]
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
