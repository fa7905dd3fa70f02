"""Figures of seeds against each other. A model's point is its mean against the other seeds."""

from collections.abc import Iterator, Sequence

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import NAMES, condition_colour, name_of, over_training
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.report.style import GREY, INK, Chart, Figure, data, score, styled
from twinlens.lens.subjects import LOGITS

Panel = tuple[str, str]
"""A component and a measure."""

_FLOORS = {"untrained": "Untrained networks", "floor": "Rows shuffled"}
_SHAPES = {"untrained": "diamond", "floor": "M-1.3,0H1.3"}


def _select(study: StudyTables, panels: Sequence[Panel]) -> pd.DataFrame:
    if study.points.empty:
        return study.points
    wanted = pd.DataFrame(panels, columns=["component", "measure"])
    wanted["panel"] = [name_of(*panel) for panel in panels]
    return wanted.merge(study.points, on=["component", "measure"])


def headline_panels(study: StudyTables, *, earlier: bool = False) -> list[Panel]:
    inside, outside = study.leading(earlier=earlier)
    return [*((component, inside) for component in study.focus), (LOGITS, outside)]


def _score_axis(table: pd.DataFrame) -> alt.Y:
    bounded = table["value"].between(0, 1).all()
    return alt.Y(
        "value:Q", title="Score", scale=alt.Scale(domain=[0, 1]) if bounded else alt.Scale()
    )


def _grid(study: StudyTables, chart: Chart, table: pd.DataFrame) -> Chart:
    """A row for each split, and a column for each panel."""
    panels = list(table["panel"].unique())
    columns = alt.Column("panel:N", sort=panels)
    if len(panels) > 3:  # narrow panels get their titles on two lines
        columns = columns.header(labelExpr="split(datum.label, ' of ')")
    grid = chart.facet(row=alt.Row("split:N", sort=study.splits), column=columns, data=data(table))
    in_own_units = not table["value"].between(-1, 1).all()
    return styled(grid.resolve_scale(y="independent") if in_own_units else grid)


def _by_condition(study: StudyTables, points: pd.DataFrame, width: int) -> Chart:
    """The last checkpoint: each model, its condition's mean, and whichever floors were scored."""
    keys = ["model", "split", "panel"]
    untrained = points[points["step"] == 0].set_index(keys)["value"].rename("untrained")
    table = points[points["last"]].join(untrained, on=keys)
    table = table[[*keys, "condition", "value", *_FLOORS]]
    scored = [key for key in _FLOORS if table[key].notna().any()]

    conditions = [
        condition for condition in study.conditions if condition in set(table["condition"])
    ]
    x = alt.X("condition:O", title=study.condition_title, sort=conditions).axis(
        labelAngle=0 if study.ordered else -40
    )
    base, y = alt.Chart(width=width, height=140).encode(x), _score_axis(table)
    floors = (
        base.transform_calculate(**{title: f"datum.{key}" for key, title in _FLOORS.items()})
        .transform_fold(list(_FLOORS.values()), as_=["floor_kind", "level"])
        .transform_filter("isValid(datum.level)")
        .mark_point(color=GREY, size=45, strokeWidth=1.3, opacity=1)
        .encode(
            alt.Y("mean(level):Q", title="Score"),
            alt.Shape("floor_kind:N", title="Floor").scale(
                domain=[_FLOORS[key] for key in scored], range=[_SHAPES[key] for key in scored]
            ),
        )
    )
    means = base.encode(y.aggregate("mean"))
    trend = (
        means.mark_line(color=INK, strokeWidth=1)
        if study.ordered
        else means.mark_tick(color=INK, size=20)
    )
    tooltip = ["model:N", score("value"), score("untrained"), score("floor", "rows shuffled")]
    models = base.mark_circle(size=50, opacity=0.85).encode(
        y, condition_colour(study).legend(None), tooltip=tooltip
    )
    return _grid(study, alt.layer(*([floors] if scored else []), trend, models), table)


def _has_last(points: pd.DataFrame) -> bool:
    return not points.empty and bool(points["last"].any())


def _curves(points: pd.DataFrame) -> pd.DataFrame:
    return points.loc[points["step"] > 0, ["model", "condition", "step", "split", "panel", "value"]]


def similarity_by_width(study: StudyTables) -> Iterator[Figure]:
    points = _select(study, headline_panels(study))
    if _has_last(points):
        yield Figure(
            "similarity_by_width",
            "Alike inside, and alike outside",
            "The last checkpoint. Each point is a model's mean score against the other seeds of "
            "its kind, and the black line is their mean. A score says little unless it is well "
            "above the floors, in grey.",
            _by_condition(study, points, width=220),
        )


def similarity_over_training(study: StudyTables) -> Iterator[Figure]:
    points = _select(study, headline_panels(study, earlier=True))
    if not points.empty:
        table = _curves(points)
        yield Figure(
            "similarity_over_training",
            "The same, over training",
            "Each line is one model's mean score against the other seeds of its kind.",
            _grid(study, over_training(study, _score_axis(table), width=230, height=140), table),
        )


def similarity_by_activation(study: StudyTables) -> Iterator[Figure]:
    inside, outside = study.leading(earlier=True)
    panels = [(component, inside) for component in study.components]
    points = _select(study, [*panels, (LOGITS, outside)])
    if points.empty or not inside:
        return
    short = points["component"].where(points["component"] != LOGITS, points["panel"])
    shifted = study.outline.shifted
    table = _curves(points.assign(panel=short)[points["split"] == shifted])
    name = NAMES.get(inside, inside)
    chart = over_training(study, _score_axis(table), width=150, height=110).facet(
        alt.Facet("panel:N", sort=list(table["panel"].unique())), data=data(table), columns=5
    )
    yield Figure(
        "similarity_by_activation",
        f"Every activation, on {study.outline.phrase(shifted)}",
        f"{name} between seeds on {shifted}. The last panel shows agreement in behaviour "
        "instead: an activation that explains it should have curves of the same shape.",
        styled(chart),
    )


def measures(study: StudyTables) -> Iterator[Figure]:
    names = [
        name
        for name in study.measures
        if kind_of(study.measures, name).on_activations and name not in study.only_ranked
    ]
    components = study.focus if len(names) <= 3 else study.focus[:1]
    points = _select(study, [(component, name) for component in components for name in names])
    if _has_last(points):
        yield Figure(
            "measures",
            "Different measures of the same models",
            "The last checkpoint, drawn as in the first comparison. A measure that is not "
            "symmetric is averaged over both orders.",
            _by_condition(study, points, width=max(125, 22 * len(study.conditions))),
        )


def roles(study: StudyTables) -> Iterator[Figure]:
    panels = [
        (component, name)
        for name in study.measures
        if kind_of(study.measures, name).runs_models
        for focus in study.focus[:1]
        for component in (focus, focus.replace("key", "attention"))
    ]
    points = _select(study, list(dict.fromkeys(panels)))
    if _has_last(points):
        yield Figure(
            "roles",
            "The same models, judged by role",
            "Measures that no change of basis between keys and queries can move. If stitching is "
            "no higher than with rows shuffled, the component does little.",
            _by_condition(study, points, width=220),
        )
