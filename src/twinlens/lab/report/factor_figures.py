"""A figure for each swept setting, with that setting as its axis."""

from collections.abc import Iterator
from functools import partial

import altair as alt
import pandas as pd

from twinlens.errors import joined
from twinlens.lab.analysis.effects import ACCURACY, ordered_levels, outcomes
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    MEAN,
    last_steps,
    mean_tooltip,
    model_dots,
    name_of,
    score_grid,
    unlearned,
    value_axis,
)
from twinlens.lab.report.wording import panel_terms, split_terms, what_is_counted
from twinlens.lab.study.conditions import as_text, levels, short_labels, short_name, swept
from twinlens.lens.report.marks import (
    INTERVAL,
    SOLID,
    colour,
    intervals,
    keyed_line,
    keyed_point,
    tooltip,
)
from twinlens.lens.report.style import ACCENT, GREY, INK, Chart, Figure

_CELL = ["split", "component", "measure"]
_DOT = "One model, or one pair"


def _scores(study: StudyTables) -> pd.DataFrame:
    """The outcomes, each with its panel, its models and any interval."""
    table, keys = outcomes(study), ["model_a", "model_b", *_CELL]
    ends = study.seed_pairs.reindex(columns=[*keys, "low", "high"])
    table = table.merge(ends.astype(dict.fromkeys(keys, str)), on=keys, how="left")
    cells = zip(table["component"], table["measure"], strict=True)
    alone = table["model_a"] == table["model_b"]
    return table.assign(
        step=last_steps(study, table["model_a"]),
        panel=["Accuracy" if cell[1] == ACCURACY else name_of(*cell) for cell in cells],
        models=table["model_a"].where(alone, table["model_a"] + " and " + table["model_b"]),
        interval=intervals(table),
    )


def _changes(study: StudyTables, table: pd.DataFrame, factor: str) -> list[str]:
    """For each row, the effect of its value of the factor, in words."""
    effects = study["effects"]
    said = {}
    if len(effects):
        effects = effects[effects["factor"] == factor]
        for row, interval in zip(effects.to_dict("records"), intervals(effects), strict=True):
            key = (as_text(row["level"]), *(row[name] for name in _CELL))
            said[key] = f"{row['effect']:+z.3f} ({interval}) from {as_text(row['baseline'])}"
    return [said.get(key, "none") for key in table[["level", *_CELL]].itertuples(index=False)]


def _panel(study: StudyTables, factor: str, others: list[str], table: pd.DataFrame) -> Chart:
    name = short_name(factor)
    x = alt.X("level:O", title=name, sort=ordered_levels(study.models, factor))
    base = alt.Chart(width=220, height=140).encode(x.axis(labelAngle=0))
    whose, changed = {"level": f"Models with {name}"}, f"Change ({INTERVAL})"
    if others:
        title = joined(map(short_name, others))
        ordered = len(others) == 1 and study.models[others[0]].dtype.kind in "iuf"
        models = study.models.sort_values(others[0], kind="stable") if ordered else study.models
        names = list(short_labels(models, others).unique())
        base = base.encode(colour("rest", title, names, table["rest"], ordered=ordered))
        whose, changed = whose | {"rest": f"And with {title}"}, f"Change, all colours ({INTERVAL})"
    y = value_axis()
    means = base.encode(
        y.aggregate("mean"),
        tooltip=[*mean_tooltip(whose, "Mean score"), alt.Tooltip("change:N", title=changed)],
    )
    sides = ("model_a", "model_b")
    failed = unlearned(study, [*table["model_a"], *table["model_b"]])
    dots = model_dots(base, failed, size=45, fields=sides, color=ACCENT, opacity=0.7)
    dots = dots.encode(y, tooltip=tooltip({"models": "Models"}))
    return alt.layer(
        keyed_line(means.mark_line(color=INK, strokeWidth=1.5), MEAN, {MEAN: SOLID}),
        means.mark_tick(color=INK, size=20, thickness=1.5, opacity=1),
        dots if failed else keyed_point(dots, _DOT, {_DOT: "circle"}, GREY if others else ACCENT),
    )


def factors(study: StudyTables) -> Iterator[Figure]:
    if study.final.empty or not swept(study["models"]):
        return
    scores = _scores(study)
    pairs = scores[scores["measure"] != ACCURACY]
    terms = panel_terms(study, zip(pairs["component"], pairs["measure"], strict=True))
    for factor in swept(study["models"]):
        others = [name for name in study.varying if name != factor]
        table = scores.assign(
            factor=factor,
            level=scores["model_a"].map(levels(study.models, factor)),
            rest=scores["model_a"].map(short_labels(study.models, others)) if others else "",
        )
        if (table := table[table["level"] != ""]).empty:
            continue
        table = table.assign(change=_changes(study, table, factor))
        yield Figure(
            f"factor_{short_name(factor)}",
            f"The effect of {short_name(factor)} on accuracy, similarity and agreement",
            "Each row is one split, at the end of training. A dot is one model's accuracy, or the "
            "score between two models that differ only in seed. Lines join the means."
            + what_is_counted(study),
            score_grid(study, table, partial(_panel, study, factor, others)),
            terms=split_terms(study) | terms,
        )
