"""Figures of all the models at once, at the last checkpoint."""

from collections.abc import Iterator

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.similarity_figures import name_of
from twinlens.lab.report.training_figures import SPLIT_ORDER, condition_colour
from twinlens.lens.declarations import is_distance
from twinlens.lens.links import square
from twinlens.lens.report.style import GREY, Figure, data, palette, score, styled
from twinlens.lens.subjects import LOGITS


def _last(study: StudyTables, component: str, measure: str) -> pd.DataFrame:
    scores = study.scores
    wanted = (scores["component"] == component) & (scores["measure"] == measure)
    return scores[wanted & (scores["step"] == study.steps)].dropna(subset="value")


def link(study: StudyTables) -> Iterator[Figure]:
    if not study.focus:
        return
    inside, outside = (study.focus[0], study.inside), (LOGITS, study.outside)
    keys = ["model_a", "model_b", "split"]
    table = _last(study, *inside).merge(_last(study, *outside), on=keys, suffixes=("", "_outside"))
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
        column=alt.Column("split:N", sort=SPLIT_ORDER), data=data(table)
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
    if study.by_width or not study.focus:
        return
    panels = []
    for component, measure in ((study.focus[0], study.inside), (LOGITS, study.outside)):
        cells = _last(study, component, measure).query("split == 'unseen_depth'")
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
            "Models that score as alike on unseen_depth lie close together: classical scaling of "
            "√(1 − score). Only distances have meaning, and a plane cannot keep them all.",
            styled(alt.hconcat(*panels, spacing=30)),
        )


def construction(study: StudyTables) -> Iterator[Figure]:
    built = study.models.index[study.models["family"] == "construction"]
    if built.empty or study.scores.empty:
        return
    panels = [(name, study.inside) for name in ("layer2.key", "layer2.query", "final")]
    table = pd.concat(
        _last(study, *panel).assign(panel=name_of(*panel))
        for panel in (*panels, (LOGITS, study.outside))
    )
    first = table["model_a"] == built[0]
    table = table.assign(model=table["model_b"].where(first, table["model_a"]))
    table = study.with_condition(table[first | (table["model_b"] == built[0])])
    if table.empty:
        return
    chart = (
        alt.Chart(data(table[["model", "condition", "split", "panel", "value"]]), width=170)
        .mark_circle(size=45, opacity=0.85)
        .encode(
            alt.X("value:Q", title="Score against construction"),
            alt.Y("condition:N", title=None, sort=study.conditions).axis(grid=True),
            alt.Color("split:N", title="Split", scale=palette(SPLIT_ORDER, ordered=False)),
            alt.YOffset("split:N", sort=SPLIT_ORDER),
            tooltip=["model:N", "split:N", score("value")],
        )
        .properties(height=alt.Step(10))
        .facet(column=alt.Column("panel:N", sort=list(table["panel"].unique())))
    )
    yield Figure(
        "construction",
        "Likeness to the hand-built solution",
        "Each point is a trained model against the construction of Yao et al. (2021), which is "
        "always right. Recurrent networks have no keys or queries.",
        styled(chart),
    )
