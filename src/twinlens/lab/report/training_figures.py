"""Figures of each model alone: what it learned, and where it fails."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    LAST_POINT,
    MEAN,
    MEAN_LINES,
    by_level,
    last_steps,
    over_training,
    value_axis,
)
from twinlens.lab.report.wording import split_terms
from twinlens.lab.tasks.outline import TRAIN
from twinlens.lens.report.marks import SOLID
from twinlens.lens.report.style import Figure, data, styled

_LOSS_DOTS = 8
"""On a curve of training loss, one point in this many gets a dot."""


def accuracy(study: StudyTables) -> Iterator[Figure]:
    table = study["accuracy"]
    if table.empty or (table := table[table["step"] > 0].dropna(subset="accuracy")).empty:
        return
    last = table["step"] == last_steps(study, table["model"])
    # A line to a point on more examples would show a change that training did not make.
    apart = bool((table["accuracy"] != table["accuracy_on_fewer"])[last].any())
    caveat = ""
    if apart:
        caveat = (
            " The last dots are the final accuracies in the table of models, on each whole split. "
            "They are not joined to the lines, which are measured on a sample of the split."
        )
    table = table.assign(measure="accuracy", value=table["accuracy"], joined=~(last & apart))
    table = study.with_condition(table)
    y = value_axis("Accuracy")
    lines = over_training(study, table, y, "Accuracy", width=260, height=200, joined="datum.joined")
    chart = lines.facet(
        column=alt.Column("split:N", sort=study.splits),
        data=data(table[["model", "condition", "split", "step", "measure", "value", "joined"]]),
    )
    scoring = study.outline.scoring[:1].lower() + study.outline.scoring[1:]
    yield Figure(
        "accuracy",
        "Accuracy over training",
        f"Accuracy is {scoring} Each panel is a split. {MEAN_LINES}{caveat}",
        styled(chart),
        terms=split_terms(study),
    )


def breakdowns(study: StudyTables) -> Iterator[Figure]:
    """One for each that the task has, unless the paper's own figure shows it."""
    names = [name for name in study.tables if name.startswith("accuracy_by_")]
    for name in sorted(names) if not paper.applies_to(study.outline) else ():
        column = name.removeprefix("accuracy_by_")
        table = study.with_condition(study[name].rename(columns={column: "level"}))
        if table["level"].nunique() < 2:
            continue
        table = table.rename(columns={"accuracy": "value"}).assign(measure="accuracy", by=column)
        columns = ["model", "condition", "split", "step", "measure", "by", "level", "value"]
        y = value_axis("Accuracy")
        x = alt.X("level:Q", title=column.capitalize(), scale=alt.Scale(zero=False, nice=False))
        base = alt.Chart(width=260, height=200).encode(x.axis(tickMinStep=1, format="d"))
        titles = {"level": column.capitalize(), "scored": "Predictions"}
        chart = alt.layer(*by_level(study, table, base, y, titles, {MEAN: SOLID})).facet(
            column=alt.Column("split:N", sort=study.splits),
            data=data(table[[*columns, "scored"]]),
        )
        yield Figure(
            name,
            f"Accuracy by {column}",
            "Each dot is one model at the end of training, and lines join the means over seeds.",
            styled(chart),
        )


def loss(study: StudyTables) -> Iterator[Figure]:
    if study["loss"].empty:
        return
    table = study.with_condition(study["loss"].rename(columns={"loss": "value"}))
    y = value_axis("Loss (nats per token)")
    curves = [table.assign(split=TRAIN, panel="Training batches")]
    if "loss" in (scored := study["accuracy"]):
        held_out = scored[(scored["split"] == study.outline.familiar) & (scored["step"] > 0)]
        curves.append(
            study.with_condition(held_out.assign(value=held_out["loss"], panel="Held out"))
        )
    table = pd.concat(curves).assign(measure="loss")
    table = table[["model", "condition", "split", "step", "measure", "value", "panel"]]
    table = table[table["step"] >= study.steps / 100]
    from_the_end = table.groupby(["model", "panel"]).cumcount(ascending=False)
    table = table.assign(dot=(from_the_end % _LOSS_DOTS == 0) | (table["panel"] == "Held out"))
    chart = over_training(study, table, y, "Loss", width=340, height=240, dots="datum.dot")
    yield Figure(
        "loss",
        "Training loss and held-out loss",
        f"{MEAN_LINES} The first hundredth of training is left out, and later points average more "
        "batches. If a model overfits, its training loss falls while its held-out loss rises. "
        f"{LAST_POINT}",
        styled(chart.facet(column=alt.Column("panel:N", sort="descending"), data=data(table))),
    )
