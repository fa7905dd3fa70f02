"""Figures of all the models at once, at the last checkpoint."""

import json
from collections.abc import Iterator

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    WHAT_IS_SHOWN,
    condition_colour,
    last_scores,
    learning_shapes,
    model_dots,
    name_of,
    point_key,
    unlearned,
)
from twinlens.lab.study.conditions import swept
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import is_distance
from twinlens.lens.links import square
from twinlens.lens.report.marks import INTERVAL, tooltip
from twinlens.lens.report.style import GREY, Figure, data, score, styled

_OTHER_PAIRS = "Differ in more than seed"


def link(study: StudyTables) -> Iterator[Figure]:
    if not study.focus:
        return
    similarity, behaviour = (study.focus[0], study.inside), (LOGITS, study.outside)
    sides, numbers = ["model_a", "model_b"], ["value", "low", "high", "interval"]
    keys = [*sides, "split"]
    behaviours = last_scores(study, *behaviour)[[*keys, "measure", *numbers]]
    behaviours = behaviours.rename(columns={name: f"behaviour_{name}" for name in numbers})
    behaviours = behaviours.rename(columns={"measure": "behaviour"})
    table = last_scores(study, *similarity)[[*sides, *WHAT_IS_SHOWN, *numbers]]
    table = table.merge(behaviours, on=keys)
    if table.empty:
        return
    a, b = (table[side].map(study.models["condition"]) for side in sides)
    table = table.assign(condition=a.where(a == b))
    base = alt.Chart(width=260, height=220).encode(
        alt.X("value:Q", title=name_of(*similarity)).scale(zero=False).axis(tickCount=5),
        alt.Y("behaviour_value:Q", title=name_of(*behaviour)).scale(zero=False),
        tooltip=[
            *tooltip({"model_a": "Model", "model_b": "Other model"}, title="Similarity"),
            score("behaviour_value", "Behaviour"),
            alt.Tooltip("behaviour_interval:N", title=f"Its {INTERVAL}"),
        ],
    )
    layers, failed = [], unlearned(study, [*table["model_a"], *table["model_b"]])
    shapes = learning_shapes(failed)
    if (a != b).any():
        shapes[_OTHER_PAIRS] = "diamond"
        others = base.transform_filter("!isValid(datum.condition)").mark_point(
            size=30, color=GREY, filled=True, opacity=0.6, aria=False
        )
        others = others.transform_calculate(point_key=json.dumps(_OTHER_PAIRS))
        layers.append(others.encode(point_key(shapes)))
    if (a == b).any():
        seeds = base.transform_filter("isValid(datum.condition)")
        seeds = model_dots(seeds, failed, size=70, fields=sides, shapes=shapes)
        layers.append(seeds.encode(condition_colour(study, table)))
    chart = alt.layer(*layers).facet(
        column=alt.Column("split:N", sort=study.splits), data=data(table)
    )
    averaged = " The correlation in the text first averages each pair of seeds over the settings."
    yield Figure(
        "link",
        "Does representational similarity predict behaviour?",
        "Each point is a pair of models. It is coloured if they differ only in seed, and grey "
        "otherwise. If similarity predicts agreement, the points of each colour rise to the right."
        + (averaged if swept(study.models) else ""),
        styled(chart),
    )


def _plane(distances: np.ndarray) -> np.ndarray:
    """Classical scaling: the points in a plane whose distances come closest to these."""
    centring = np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    return np.asarray(vectors[:, :-3:-1] * np.sqrt(np.maximum(values[:-3:-1], 0)))


def _map(study: StudyTables, component: str, measure: str) -> pd.DataFrame:
    """Each model's place, and its score against the model most similar to it."""
    cells = last_scores(study, component, measure)
    cells = cells[cells["split"] == study.outline.shifted]
    names = list(dict.fromkeys([*cells["model_a"], *cells["model_b"]]))
    if len(names) < 3 or len(cells) < len(names) * (len(names) - 1) // 2:
        return pd.DataFrame()
    matrix, distance = square(cells, names), is_distance(study.measures, measure)
    apart = matrix if distance else np.sqrt(np.abs(1 - matrix))
    table = pd.DataFrame(_plane(np.nan_to_num(apart)), columns=["x", "y"]).assign(model=names)
    both = pd.concat(
        cells.assign(model=cells[own], nearest=cells[other])
        for own, other in (("model_a", "model_b"), ("model_b", "model_a"))
    )
    nearest = both.sort_values("value", ascending=distance, kind="stable").drop_duplicates("model")
    table = table.merge(
        nearest[["model", *WHAT_IS_SHOWN, "nearest", "value", "interval"]], on="model"
    )
    return study.with_condition(table).assign(panel=name_of(component, measure))


def maps(study: StudyTables) -> Iterator[Figure]:
    if "architecture" not in study.varying or not study.focus:
        return
    scores = ((study.focus[0], study.inside), (LOGITS, study.outside))
    table = pd.concat(_map(study, *each) for each in scores)
    if table.empty:
        return
    reach = 1.1 * float(np.abs(table[["x", "y"]].to_numpy()).max())
    scale, axis = alt.Scale(domain=[-reach, reach]), alt.Axis(tickCount=5)
    chart = (
        model_dots(alt.Chart(width=300, height=300), unlearned(study, table["model"]), size=90)
        .encode(
            alt.X("x:Q", title="First principal coordinate", scale=scale, axis=axis),
            alt.Y("y:Q", title="Second principal coordinate", scale=scale, axis=axis),
            condition_colour(study, table),
            tooltip=tooltip({"model": "Model", "nearest": "Most similar to"}, title="Their score"),
        )
        .facet(column=alt.Column("panel:N", sort=list(table["panel"].unique())), data=data(table))
    )
    yield Figure(
        "maps",
        "A map of the models, by representations and by predictions",
        "Each dot is a model, and those that are similar on "
        f"{study.outline.phrase(study.outline.shifted)} lie close together. The map is a classical "
        "multidimensional scaling of √(1 − score), so only its distances have meaning, and they "
        "are approximate.",
        styled(chart),
    )
