"""What a study's figures share: names, colours, axes and tooltips."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lens.components import LOGITS
from twinlens.lens.report.marks import SOLID, colour, intervals, keyed_line, tooltip
from twinlens.lens.report.style import GREY, Chart, data, styled

NAMES = {"cka": "CKA", "pwcca": "PWCCA", "procrustes": "Procrustes"}
MEAN = "Mean"
"""A line's name in a legend."""
LEARNED, UNLEARNED = "Learned the task", "Did not learn the task"
CROSS = "M-1,-.7L-.7,-1L0,-.3L.7,-1L1,-.7L.3,0L1,.7L.7,1L0,.3L-.7,1L-1,.7L-.3,0Z"
MEAN_LINES = "Each thin line is one model, and each thick line is the mean over seeds."
LAST_POINT = (
    "The last point of a line may be measured on more examples than the others, so it can shift "
    "for that reason alone."
)
WHAT_IS_SHOWN = ["split", "step", "component", "measure"]
"""A figure's rows keep these columns even if it does not draw them, since its CSV is those rows."""


def name_of(component: str, measure: str) -> str:
    if component == LOGITS:
        return "Same prediction" if measure == "same_prediction" else measure
    return f"{NAMES.get(measure, measure)} of {component}"


def last_scores(study: StudyTables, component: str, measure: str) -> pd.DataFrame:
    """Every pair's score at the last step, with its `interval` in words."""
    scores = study.last_pairs
    if scores.empty:
        numbers = ["value", "low", "high", "interval"]
        return pd.DataFrame(columns=["model_a", "model_b", *WHAT_IS_SHOWN, *numbers])
    scores = scores[(scores["component"] == component) & (scores["measure"] == measure)]
    return scores.assign(interval=intervals(scores))


def last_steps(study: StudyTables, models: "pd.Series[str]") -> "pd.Series[int]":
    """The step at which each of these models ends its training."""
    return models.map(study.models["steps"])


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
    return {"condition": f"Models with {study.held}"}


def unlearned(study: StudyTables, models: Iterable[str]) -> list[str]:
    """Those of these models that finished without learning the task."""
    failed = set(study.has_learned.index[~study.has_learned])
    return [name for name in dict.fromkeys(models) if name in failed]


def learning_shapes(failed: Sequence[str]) -> dict[str, str]:
    """The legend's entries for models, which need none if all of them learned."""
    return {LEARNED: "circle", UNLEARNED: CROSS} if failed else {}


def model_dots(
    base: Chart,
    failed: Sequence[str],
    *,
    size: int,
    fields: Sequence[str] = ("model",),
    shapes: Mapping[str, str] | None = None,
    **mark: object,
) -> Chart:
    """A dot for each row, or a cross if one of its `fields` names a model that `failed` to learn.

    `shapes` has every entry of the figure's legend of points, if it has others.
    """
    dots = base.mark_point(**{"filled": True, "size": size, "opacity": 0.85} | mark)
    if not failed:
        return dots
    shapes = shapes or learning_shapes(failed)
    test = " || ".join(f"indexof({json.dumps(list(failed))}, datum.{x}) >= 0" for x in fields)
    key = f"{test} ? {json.dumps(UNLEARNED)} : {json.dumps(LEARNED)}"
    larger = alt.condition(alt.datum.point_key == UNLEARNED, alt.value(size + 30), alt.value(size))
    return dots.transform_calculate(point_key=key).encode(point_key(shapes), size=larger)


def point_key(shapes: Mapping[str, str]) -> alt.Shape:
    """Each row's shape by its `point_key`, which is also its name in the legend."""
    scale = alt.Scale(domain=list(shapes), range=list(shapes.values()))
    legend = alt.Legend(title=None, symbolFillColor=GREY, symbolStrokeColor=GREY, labelLimit=0)
    return alt.Shape("point_key:N", scale=scale, legend=legend)


def over_training(
    study: StudyTables,
    table: pd.DataFrame,
    y: alt.Y,
    title: str,
    *,
    width: int,
    height: int,
    dots: str | None = None,
    joined: str | None = None,
    dashes: Mapping[str, tuple[int, int]] | None = None,
) -> Chart:
    """A line for each model and each condition's mean, on a log axis with no place for step 0.

    `title` names the value in tooltips. `dots` is a filter for the rows that get a dot, and
    `joined` for those that the lines pass through. `dashes` is as in `by_level`.
    """
    decades = [10**power for power in range(len(str(study.steps)))]
    x = alt.X("step:Q", title="Training step", scale=alt.Scale(type="log", nice=False))
    base = alt.Chart(width=width, height=height).encode(
        x.axis(values=decades, format="~s"),
        y,
        condition_colour(study, table),
    )
    own = tooltip({"model": "Model", "step": "Step"}, title=title, interval=False)
    points = base.transform_filter(dots) if dots else base
    points = model_dots(points, unlearned(study, table["model"]), size=12, aria=False)

    curves = base.transform_filter(joined) if joined else base
    lines = curves.mark_line(strokeWidth=0.8, opacity=0.5).encode(detail="model:N", tooltip=own)
    whose = of_condition(study) | {"step": "Step"}
    means = curves.mark_line(strokeWidth=2.4).encode(
        y.aggregate("mean"), tooltip=mean_tooltip(whose, "Mean of the seeds")
    )
    keyed_means = keyed_line(means, MEAN, dashes or {MEAN: SOLID})
    return alt.layer(lines, keyed_means, points.encode(tooltip=own))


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
    kinds of line, with `MEAN` among them.
    """
    level, _ = names
    base = base.encode(condition_colour(study, table))
    whose = of_condition(study) | {level: names[level]}
    means = base.encode(y.aggregate("mean"), tooltip=mean_tooltip(whose, "Mean of the seeds"))
    own = tooltip({"model": "Model", **names}, title="Share", interval=False)
    failed = unlearned(study, table["model"])
    return [
        keyed_line(means.mark_line(strokeWidth=2), MEAN, dashes),
        model_dots(base, failed, size=20, opacity=0.6, aria=False).encode(y, tooltip=own),
        means.mark_tick(size=9, thickness=2, orient="horizontal", opacity=1, aria=False),
    ]


def value_axis(title: str = "Score") -> alt.Y:
    """It fits whatever is drawn, even after a user has filtered the chart."""
    return alt.Y("value:Q", title=title, scale=alt.Scale(zero=False))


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
        columns = alt.Column("panel_number:O", title=None).header(labelExpr=title)
        rows = alt.Row("split_number:O", title=None).header(
            labelExpr=f"{json.dumps(splits)}[datum.value]"
        )
        grids.append(panel(part).facet(row=rows, column=columns, data=data(part)))
    return styled(grids[0] if len(grids) == 1 else alt.vconcat(*grids))
