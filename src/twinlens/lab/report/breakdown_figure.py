"""Where seeds disagree: agreement and CKA at each level of the task's breakdowns."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    WHAT_IS_SHOWN,
    condition_colour,
    last_steps,
    mean_tooltip,
    model_dots,
    name_of,
    of_condition,
    unlearned,
    value_axis,
)
from twinlens.lab.report.wording import panel_terms
from twinlens.lens.components import LOGITS
from twinlens.lens.report.breakdown_figures import level_order
from twinlens.lens.report.marks import tooltip
from twinlens.lens.report.style import INK, Chart, Figure, data, styled

_WHOLE = "All"


def breakdown(study: StudyTables) -> Iterator[Figure]:
    """A row of panels for each score and breakdown: the whole, and then each level."""
    levels, split = study["breakdown"], study.outline.shifted
    if levels.empty or study.points.empty:
        return
    levels = levels[levels["split"] == split].dropna(subset="value")
    if levels.empty:
        return
    layers = [name for name in study.focus if name in set(levels["component_a"])]
    shown = levels["component_a"].isin([LOGITS, *layers[:1]])
    levels = levels[shown].sort_values("component_a", key=lambda x: x != LOGITS, kind="stable")
    scores = levels.groupby(["component_a", "measure"], sort=False)
    rows = [_row(study, own) for _, score in scores for _, own in score.groupby("by", sort=False)]
    named = levels[["component_a", "measure"]].drop_duplicates()
    yield Figure(
        "breakdown",
        f"Where seeds disagree, on {study.outline.phrase(split)}",
        "In each row, the first panel uses all positions. Each of the others uses one group of "
        "them, and gives that group's share in parentheses. Each dot is one model's mean score "
        "against the models that differ from it only in seed, at the end of training, and a bar "
        "marks the mean of the dots. CKA on all positions can exceed CKA in every group, because "
        "it also reflects how the groups differ. This figure is exploratory: no claim rests on it.",
        styled(alt.vconcat(*rows)),
        terms=panel_terms(study, zip(named["component_a"], named["measure"], strict=True)),
    )


def _row(study: StudyTables, levels: pd.DataFrame) -> Chart:
    component, measure, by, split = levels[["component_a", "measure", "by", "split"]].iloc[0]
    order = level_order(levels)
    counts = levels.groupby("level")["rows"].max()
    titles = {name: f"{by} {name} ({counts[name] / counts.sum():.0%})" for name in order}
    both = pd.concat([levels.assign(model=levels[f"model_{side}"]) for side in "ab"])
    parts = both.groupby(["model", "level"], sort=False)["value"].mean().reset_index()
    parts = parts.assign(
        panel=parts["level"].map(titles), panel_number=parts["level"].map(order.index)
    )

    points = study.points[study.points["last"] & (study.points["split"] == split)]
    whole = points[(points["component"] == component) & (points["measure"] == measure)]
    whole = whole[whole["model"].isin(parts["model"])].assign(
        level=_WHOLE, panel=_WHOLE, panel_number=-1
    )
    table = study.with_condition(pd.concat([whole, parts]))
    step = last_steps(study, table["model"])
    table = table.assign(split=split, step=step, component=component, measure=measure, by=by)
    columns = ["model", "condition", *WHAT_IS_SHOWN, "by", "level", "panel", "panel_number"]
    table = table[[*columns, "value"]]

    conditions = [name for name in study.conditions if name in set(table["condition"])]
    x = alt.X("condition:O", title=study.condition_title, sort=conditions)
    base = alt.Chart(width=max(170, 20 * len(conditions)), height=120)
    base = base.encode(x.axis(labelAngle=0 if study.ordered else -40))
    y = value_axis(name_of(component, measure))
    means = base.encode(
        y.aggregate("mean"), tooltip=mean_tooltip(of_condition(study), "Mean score")
    )
    own = tooltip({"model": "Model"}, title="Mean score", interval=False)
    dots = model_dots(base, unlearned(study, table["model"]), size=40, aria=False)
    layers = [
        *([means.mark_line(color=INK, strokeWidth=1)] if study.ordered else []),
        means.mark_point(color=INK, shape="M-1,0H1", size=400, strokeWidth=1.5, opacity=1),
        dots.encode(y, condition_colour(study, table), tooltip=own),
    ]
    facet = alt.Facet("panel:N", sort=alt.EncodingSortField("panel_number", op="min"))
    return alt.layer(*layers).facet(facet, data=data(table), columns=6)
