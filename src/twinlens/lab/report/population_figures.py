"""Figures of all the models at once, at the last checkpoint."""

from collections.abc import Iterator

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import condition_colour, last_scores, name_of
from twinlens.lens.declarations import is_distance
from twinlens.lens.links import square
from twinlens.lens.report.style import GREY, Figure, data, score, styled
from twinlens.lens.subjects import LOGITS


def link(study: StudyTables) -> Iterator[Figure]:
    if not study.focus:
        return
    inside, outside = (study.focus[0], study.inside), (LOGITS, study.outside)
    keys = ["model_a", "model_b", "split"]
    table = last_scores(study, *inside).merge(
        last_scores(study, *outside), on=keys, suffixes=("", "_outside")
    )
    if table.empty:
        return
    a, b = (table[side].map(study.models["condition"]) for side in ("model_a", "model_b"))
    table = table[[*keys, "value", "value_outside"]].assign(condition=a.where(a == b))
    base = alt.Chart(width=260, height=220).encode(
        alt.X("value:Q", title=name_of(*inside)).scale(zero=False, padding=10).axis(tickCount=5),
        alt.Y("value_outside:Q", title=name_of(*outside)).scale(zero=False, padding=10),
        tooltip=[
            *("model_a:N", "model_b:N"),
            *(score("value", name_of(*inside)), score("value_outside", name_of(*outside))),
        ],
    )
    across = base.transform_filter("!isValid(datum.condition)").mark_point(size=30, color=GREY)
    seeds = base.transform_filter("isValid(datum.condition)").mark_circle(size=70, opacity=0.9)
    chart = alt.layer(across, seeds.encode(condition_colour(study))).facet(
        column=alt.Column("split:N", sort=study.splits), data=data(table)
    )
    yield Figure(
        "link",
        "Does likeness inside predict likeness outside?",
        "Each point is a pair of models: coloured if they differ only in seed, and a grey ring "
        "otherwise. If the answer were yes, the points of each colour would rise to the right.",
        styled(chart),
    )


def _plane(distances: np.ndarray) -> np.ndarray:
    """Classical scaling: the points in a plane whose distances come closest to these."""
    centring = np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    return np.asarray(vectors[:, :-3:-1] * np.sqrt(np.maximum(values[:-3:-1], 0)))


def maps(study: StudyTables) -> Iterator[Figure]:
    if "architecture" not in study.varying or not study.focus:
        return
    panels = []
    for component, measure in ((study.focus[0], study.inside), (LOGITS, study.outside)):
        cells = last_scores(study, component, measure)
        cells = cells[cells["split"] == study.outline.shifted]
        names = list(dict.fromkeys([*cells["model_a"], *cells["model_b"]]))
        if len(names) < 3 or len(cells) < len(names) * (len(names) - 1) // 2:
            continue
        matrix = square(cells, names)
        apart = matrix if is_distance(study.measures, measure) else np.sqrt(np.abs(1 - matrix))
        table = pd.DataFrame(_plane(np.nan_to_num(apart)), columns=["x", "y"]).assign(model=names)
        reach = 1.1 * float(np.abs(table[["x", "y"]].to_numpy()).max())
        scale, axis = alt.Scale(domain=[-reach, reach]), alt.Axis(tickCount=5)
        panels.append(
            alt.Chart(data(study.with_condition(table)), width=300, height=300)
            .mark_circle(size=90, opacity=0.85)
            .encode(
                alt.X("x:Q", title="First principal coordinate", scale=scale, axis=axis),
                alt.Y("y:Q", title="Second principal coordinate", scale=scale, axis=axis),
                condition_colour(study),
                tooltip=["model:N"],
            )
            .properties(title=name_of(component, measure))
        )
    if panels:
        yield Figure(
            "maps",
            "A map of the models, by representation and by behaviour",
            f"Models that score as alike on {study.outline.shifted} lie close together: "
            "classical scaling of "
            "√(1 − score). Only distances have meaning, and a plane cannot keep them all.",
            styled(alt.hconcat(*panels, spacing=30)),
        )
