"""Figures of seeds against each other. A model's point is its mean against the other seeds."""

from collections.abc import Iterator, Sequence

import altair as alt
import pandas as pd

from twinlens.errors import joined
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    LAST_POINT,
    MEAN,
    MEAN_LINES,
    NAMES,
    WHAT_IS_SHOWN,
    condition_colour,
    learning_shapes,
    mean_tooltip,
    model_dots,
    name_of,
    of_condition,
    over_training,
    point_key,
    score_grid,
    unlearned,
    value_axis,
)
from twinlens.lab.report.answer import across_conditions, condition_means
from twinlens.lab.report.wording import panel_terms, score_in_words
from twinlens.lens.components import LOGITS
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.report.marks import INTERVAL, SOLID, intervals, keyed_line, tooltip
from twinlens.lens.report.style import GREY, INK, Chart, Figure, data, styled

Panel = tuple[str, str]
"""A component and a measure."""

_BASELINES = {"untrained": "Untrained networks", "floor": "Shuffled baseline"}
_SHAPES = {"untrained": "diamond", "floor": "M-1.3,0H1.3"}
_NEAR = 0.1
"""A baseline is drawn if it is this near to a panel's scores, or nearer than they span."""
_MOST_LISTED = 4
"""The most pairs that the tooltip of a model's point lists."""
_DOTS = "Each dot is one model's mean score against the models that differ from it only in seed."


def _select(study: StudyTables, panels: Sequence[Panel]) -> pd.DataFrame:
    if study.points.empty:
        return study.points
    wanted = pd.DataFrame(panels, columns=["component", "measure"])
    wanted["panel"] = [name_of(*panel) for panel in panels]
    return wanted.merge(study.points, on=["component", "measure"])


def headline_panels(study: StudyTables, *, earlier: bool = False) -> list[Panel]:
    similarity, behaviour = study.leading(earlier=earlier)
    return [*((component, similarity) for component in study.focus), (LOGITS, behaviour)]


def _terms(study: StudyTables, points: pd.DataFrame) -> dict[str, str]:
    panels = points[["component", "measure"]].drop_duplicates()
    return panel_terms(study, zip(panels["component"], panels["measure"], strict=True))


def _pairs_behind(study: StudyTables, points: pd.DataFrame) -> list[str]:
    """For each point, the scores that it averages. Those have intervals, and it has none."""
    pairs, seeds = study.seed_pairs, study.models["seed"].to_dict()
    listed: dict[tuple[object, ...], list[str]] = {}
    for pair, interval in zip(pairs.to_dict("records"), intervals(pairs), strict=True):
        for own, other in (("model_a", "model_b"), ("model_b", "model_a")):
            key = (pair[own], pair["split"], pair["component"], pair["measure"])
            said = f"seed {seeds[pair[other]]:g}: {pair['value']:z.3f} ({interval})"
            listed.setdefault(key, []).append(said)
    texts = []
    for key in points[["model", "split", "component", "measure"]].itertuples(index=False):
        more = len(listed[key]) - _MOST_LISTED
        rest = f"; and {more} more" if more > 0 else ""
        texts.append("; ".join(listed[key][:_MOST_LISTED]) + rest)
    return texts


def _baselines(study: StudyTables, base: Chart, drawn: list[str], shapes: dict[str, str]) -> Chart:
    whose = of_condition(study) | {"point_key": "Baseline"}
    return (
        base.transform_calculate(**{_BASELINES[key]: f"datum.{key}" for key in drawn})
        .transform_fold([_BASELINES[key] for key in drawn], as_=["point_key", "level"])
        .transform_filter("isValid(datum.level)")
        .mark_point(color=GREY, size=45, strokeWidth=1.3, opacity=1)
        .encode(
            alt.Y("mean(level):Q", title="Score"),
            point_key(shapes),
            tooltip=mean_tooltip(whose, "Mean score", "level"),
        )
    )


def _without_distant_baselines(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """A baseline far from its panel's scores would flatten them, so it goes in the caption."""
    scores = table.groupby("panel")["value"]
    low, high = scores.transform("min"), scores.transform("max")
    reach = (high - low).clip(lower=_NEAR)
    caption = ""
    for key, name in _BASELINES.items():
        distant = []
        near = table[key].between(low - reach, high + reach)
        drawn = near.groupby(table["panel"]).transform("any")
        for panel, levels in table[key][~drawn].dropna().groupby(table["panel"], sort=False):
            ends = dict.fromkeys(f"{end:z.2f}" for end in (levels.min(), levels.max()))
            distant.append(f"{' to '.join(ends)} for “{panel!s}”")
        if distant:
            subject = "untrained networks score" if key == "untrained" else f"{name.lower()} is"
            caption += f" Off the scale, the {subject} {joined(distant)}."
        table = table.assign(**{key: table[key].where(drawn)})
    return table, caption


def _by_condition(
    study: StudyTables, points: pd.DataFrame, width: int, height: int = 140
) -> tuple[Chart, str]:
    """The last checkpoint: each model, its condition's mean, and whichever baselines were scored.

    It also gives a sentence for the caption, on any baselines that are not drawn.
    """
    keys = ["model", "split", "panel"]
    untrained = points[points["step"] == 0].set_index(keys)["value"].rename("untrained")
    table = points[points["last"]].join(untrained, on=keys)
    table = table.assign(against=_pairs_behind(study, table))
    table = table[["model", "condition", *WHAT_IS_SHOWN, "panel", "value", *_BASELINES, "against"]]
    table, undrawn = _without_distant_baselines(table)
    drawn = [key for key in _BASELINES if table[key].notna().any()]
    failed = unlearned(study, table["model"])
    shapes = learning_shapes(failed) | {_BASELINES[key]: _SHAPES[key] for key in drawn}

    conditions = [
        condition for condition in study.conditions if condition in set(table["condition"])
    ]
    x = alt.X("condition:O", title=study.condition_title, sort=conditions).axis(
        labelAngle=0 if study.ordered else -40
    )
    base = alt.Chart(width=width, height=height).encode(x)
    own = tooltip({"model": "Model"}, title="Mean score", interval=False)
    own.append(alt.Tooltip("against:N", title=f"Against ({INTERVAL})"))

    y = value_axis()
    layers = [_baselines(study, base, drawn, shapes)] if drawn else []
    means = base.encode(
        y.aggregate("mean"), tooltip=mean_tooltip(of_condition(study), "Mean score")
    )
    if study.ordered:
        layers.append(means.mark_line(color=INK, strokeWidth=1))
    ticks = means.mark_point(color=INK, shape="M-1,0H1", size=400, strokeWidth=1.5, opacity=1)
    models = model_dots(base, failed, size=50, shapes=shapes, aria=False)
    models = models.encode(y, condition_colour(study, table), tooltip=own)
    panel = alt.layer(*layers, keyed_line(ticks, MEAN, {MEAN: SOLID}), models)
    return score_grid(study, table, lambda _: panel), undrawn


def _has_last(points: pd.DataFrame) -> bool:
    return not points.empty and bool(points["last"].any())


def _curves(points: pd.DataFrame) -> pd.DataFrame:
    columns = ["model", "condition", *WHAT_IS_SHOWN, "panel", "value"]
    return points.loc[points["step"] > 0, columns]


def _lines(study: StudyTables, table: pd.DataFrame, *, width: int, height: int) -> Chart:
    return over_training(study, table, value_axis(), "Mean score", width=width, height=height)


def overview(study: StudyTables) -> Iterator[Figure]:
    if panels := list(condition_means(study)):
        points = _select(study, panels)
        points = points[points["split"] == study.outline.shifted]
        scores = joined(score_in_words(*panel) for panel in panels)
        examples = study.outline.splits[study.outline.shifted].meaning
        chart, undrawn = _by_condition(study, points, width=370, height=330)
        yield Figure(
            "overview",
            across_conditions(study),
            f"This shows {scores}, on {examples}. {_DOTS}{undrawn}",
            chart,
            terms=_terms(study, points),
        )


def similarity_by_width(study: StudyTables) -> Iterator[Figure]:
    points = _select(study, headline_panels(study))
    if _has_last(points):
        chart, undrawn = _by_condition(study, points, width=220)
        yield Figure(
            "similarity_by_width",
            "Representational similarity and agreement between seeds, at the end of training",
            f"{_DOTS} A bar marks the mean of the dots. A score means little unless it is well "
            f"clear of its baselines, which are grey.{undrawn}",
            chart,
            terms=_terms(study, points),
        )


def similarity_over_training(study: StudyTables) -> Iterator[Figure]:
    points = _select(study, headline_panels(study, earlier=True))
    if not points.empty and len(table := _curves(points)):
        steps = table.groupby(["split", "panel"])["step"].nunique()
        lone = " A panel with no lines has scores for one step only." if steps.min() == 1 else ""
        yield Figure(
            "similarity_over_training",
            "Representational similarity and agreement between seeds, over training",
            "A model's score is its mean against the models that differ from it only in seed. "
            f"{MEAN_LINES} {LAST_POINT}{lone}",
            score_grid(study, table, lambda part: _lines(study, part, width=230, height=140)),
            terms=_terms(study, points),
        )


def similarity_by_activation(study: StudyTables) -> Iterator[Figure]:
    similarity, behaviour = study.leading(earlier=True)
    panels = [(component, similarity) for component in study.components]
    points = _select(study, [*panels, (LOGITS, behaviour)])
    if points.empty or not similarity:
        return
    short = points["component"].where(points["component"] != LOGITS, points["panel"])
    shifted = study.outline.shifted
    table = _curves(points.assign(panel=short)[points["split"] == shifted])
    if table.empty:
        return
    name = NAMES.get(similarity, similarity)
    chart = _lines(study, table, width=150, height=110).facet(
        alt.Facet("panel:N", sort=list(table["panel"].unique())), data=data(table), columns=5
    )
    yield Figure(
        "similarity_by_activation",
        f"The similarity of every activation over training, on {study.outline.phrase(shifted)}",
        f"A model's score is its mean {name} against the models that differ from it only in seed. "
        "The last panel compares their predictions instead. If an activation explains those, its "
        f"curves should have the same shape. {MEAN_LINES} {LAST_POINT}",
        styled(chart),
        terms=_terms(study, points),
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
        chart, undrawn = _by_condition(study, points, max(125, 22 * len(study.conditions)))
        yield Figure(
            "measures",
            "The same models under different similarity measures",
            f"{_DOTS} The scores are from the end of training, and a measure that is not "
            f"symmetric is averaged over both directions.{undrawn}",
            chart,
            terms=_terms(study, points),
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
        chart, undrawn = _by_condition(study, points, width=220)
        yield Figure(
            "roles",
            "The same models under functional measures",
            "Functional measures compare what activations do in a network, rather than their "
            f"geometry. {_DOTS} If stitching scores no higher than its shuffled baseline, the "
            f"component has little effect on predictions.{undrawn}",
            chart,
            terms=_terms(study, points),
        )
