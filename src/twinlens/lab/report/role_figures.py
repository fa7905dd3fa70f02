"""Figures of what representations do: where models part ways, and which measures foretell it."""

from collections.abc import Iterator

import altair as alt

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.training_figures import by_depth, over_training
from twinlens.lens.report.leaderboard import leaderboard_chart
from twinlens.lens.report.parting import parting_figure
from twinlens.lens.report.style import Figure, data, styled


def parting(study: StudyTables) -> Iterator[Figure]:
    if not (table := study.parting).empty:
        panel = "Width " + table["condition"] if study.by_width else table["condition"]
        yield from parting_figure(
            table.assign(panel=panel), "Where two seeds disagree on unseen_depth"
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


def leaderboard(study: StudyTables) -> Iterator[Figure]:
    table = study["leaderboard"]
    if table.empty:
        return
    titles = {"_held": f"{study.held.capitalize()} held fixed", "": "Overall"}
    if (
        chart := leaderboard_chart(table, titles, "agreement on unseen depths", "outputs, or width")
    ) is None:
        return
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
        chart,
    )
