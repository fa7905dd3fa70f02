"""What a study's figures share: names, colours, axes and tooltips."""

import json
from collections.abc import Callable, Mapping

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lens.components import LOGITS
from twinlens.lens.report.marks import colour, intervals, keyed_line, tooltip
from twinlens.lens.report.style import Chart, data, styled

NAMES = {"cka": "CKA", "pwcca": "PWCCA", "procrustes": "Procrustes"}
MEAN = "Mean"
"""A line's name in a legend."""
LAST_POINT = "A line's last point can be on more examples than the rest, which alone can move it."


def name_of(component: str, measure: str) -> str:
    if component == LOGITS:
        return "Same prediction" if measure == "same_prediction" else measure
    return f"{NAMES.get(measure, measure)} of {component}"


def last_scores(study: StudyTables, component: str, measure: str) -> pd.DataFrame:
    """Every pair's score at the last step, with its `interval` in words."""
    scores = study.last_pairs
    if scores.empty:
        return pd.DataFrame(
            columns=["model_a", "model_b", "split", "value", "low", "high", "interval"]
        )
    scores = scores[(scores["component"] == component) & (scores["measure"] == measure)]
    return scores.assign(interval=intervals(scores))


def condition_colour(study: StudyTables, table: pd.DataFrame) -> alt.Color:
    """Its legend names only the conditions in the table."""
    title = study.condition_title
    return colour("condition", title, study.conditions, table["condition"], ordered=study.ordered)


def mean_tooltip(names: Mapping[str, str], title: str, value: str = "value") -> list[alt.Tooltip]:
    """For a mark that averages the rows which share the fields in `names`."""
    lines = tooltip(names, f"mean({value})", title, interval=False)
    return [*lines, alt.Tooltip("count():Q", title="Number averaged")]


def of_condition(study: StudyTables) -> dict[str, str]:
    """How a tooltip names the models behind a mean."""
    return {"condition": f"Models of {study.held}"}


def over_training(
    study: StudyTables,
    table: pd.DataFrame,
    y: alt.Y,
    title: str,
    *,
    width: int,
    height: int,
    dots: str | None = None,
) -> Chart:
    """A line for each model, on a logarithmic axis that has no place for step 0.

    `title` names the value in tooltips, and `dots` is a filter for the rows that get a dot.
    """
    decades = [10**power for power in range(len(str(study.steps)))]
    x = alt.X("step:Q", title="Training step", scale=alt.Scale(type="log", nice=False))
    base = alt.Chart(width=width, height=height).encode(
        x.axis(values=decades, format="~s"),
        y,
        condition_colour(study, table),
        detail="model:N",
        tooltip=tooltip({"model": "Model", "step": "Step"}, title=title, interval=False),
    )
    # A line's tooltip is that of its first point, so it is drawn from the last step back.
    lines = base.mark_line(strokeWidth=1.3, opacity=0.8).encode(
        alt.Order("step:Q", sort="descending")
    )
    points = base.mark_circle(size=12, opacity=0.9, aria=False)
    return alt.layer(lines, points.transform_filter(dots) if dots else points)


def by_level(
    study: StudyTables,
    table: pd.DataFrame,
    base: Chart,
    y: alt.Y,
    names: Mapping[str, str],
    dashes: Mapping[str, tuple[int, int]],
) -> list[Chart]:
    """Layers over `base`'s x: a dot for each model, and a line through each condition's means.

    `names` titles x's field and then the count behind each share. `dashes` has the figure's
    kinds of line, with that of the means first.
    """
    level, _ = names
    base = base.encode(condition_colour(study, table))
    whose = of_condition(study) | {level: names[level]}
    means = base.encode(y.aggregate("mean"), tooltip=mean_tooltip(whose, "Mean share"))
    own = tooltip({"model": "Model", **names}, title="Share", interval=False)
    return [
        keyed_line(means.mark_line(strokeWidth=2), next(iter(dashes)), dashes),
        base.mark_circle(size=20, opacity=0.6, aria=False).encode(y, tooltip=own),
        means.mark_tick(size=9, thickness=2, orient="horizontal", opacity=1, aria=False),
    ]


def score_axis(values: pd.DataFrame) -> alt.Y:
    """From 0 to 1, if that holds all of the table's numbers."""
    bounded = not ((values < 0) | (values > 1)).any(axis=None)
    scale = alt.Scale(domain=[0, 1]) if bounded else alt.Scale()
    return alt.Y("value:Q", title="Score", scale=scale)


def score_grid(
    study: StudyTables, table: pd.DataFrame, panel: Callable[[pd.DataFrame], Chart]
) -> Chart:
    """A row for each split, and a column for each of the table's panels, all on one scale.

    A measure that goes outside ±1 is in units of its own, and gets a grid of its own below.
    """
    in_own_units = table["value"].abs().groupby(table["measure"]).transform("max") > 1
    grids = []
    for _, part in table.groupby(table["measure"].where(in_own_units, "")):
        panels, splits = list(part["panel"].unique()), list(study.splits)
        # By number, since Vega-Lite misplaces the panels of a sorted grid that lacks a cell.
        part = part.assign(
            panel_number=part["panel"].map(panels.index),
            split_number=part["split"].map(splits.index),
        )
        title = f"{json.dumps(panels)}[datum.value]"
        if len(panels) > 3:  # narrow panels get their titles on two lines
            title = f"split({title}, ' of ')"
        columns = alt.Column("panel_number:O").header(labelExpr=title)
        rows = alt.Row("split_number:O").header(labelExpr=f"{json.dumps(splits)}[datum.value]")
        shown = data(part.drop(columns="measure"))
        grids.append(panel(part).facet(row=rows, column=columns, data=shown))
    return styled(grids[0] if len(grids) == 1 else alt.vconcat(*grids))
