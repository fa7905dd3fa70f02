"""A figure for each swept setting, with that setting as its axis."""

from collections.abc import Iterator

import altair as alt

from twinlens.errors import joined
from twinlens.lab.analysis.effects import ACCURACY, ordered_levels, outcomes
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import name_of
from twinlens.lab.study.conditions import levels, short_labels, short_name, swept
from twinlens.lens.report.style import ACCENT, Figure, data, palette, score, styled


def factors(study: StudyTables) -> Iterator[Figure]:
    if study.final.empty:
        return
    for factor in swept(study["models"]):
        models, table = study.models, outcomes(study)
        others = [name for name in study.varying if name != factor]
        cells = zip(table["component"], table["measure"], strict=True)
        alone = table["model_a"] == table["model_b"]
        table = table.assign(
            panel=["Accuracy" if cell[1] == ACCURACY else name_of(*cell) for cell in cells],
            models=table["model_a"].where(alone, table["model_a"] + " and " + table["model_b"]),
            level=table["model_a"].map(levels(models, factor)),
            rest=table["model_a"].map(short_labels(models, others)) if others else "",
        )
        table = table[table["level"] != ""]
        x = alt.X("level:O", title=short_name(factor), sort=ordered_levels(models, factor))
        base = alt.Chart(width=220, height=140).encode(x.axis(labelAngle=0))
        if others:
            scale = palette(list(table["rest"].unique()), ordered=others == ["width"])
            title = joined(map(short_name, others))
            base = base.encode(alt.Color("rest:N", title=title, scale=scale))
        bounded = table["value"].between(0, 1).all()
        y = alt.Y(
            "value:Q", title="Score", scale=alt.Scale(domain=[0, 1]) if bounded else alt.Scale()
        )
        chart = alt.layer(
            base.mark_line(color=ACCENT, strokeWidth=1.5).encode(y.aggregate("mean")),
            base.mark_circle(color=ACCENT, size=45, opacity=0.7).encode(
                y, tooltip=["models:N", score("value")]
            ),
        ).facet(
            row=alt.Row("split:N", sort=study.splits),
            column=alt.Column("panel:N", sort=list(table["panel"].unique())),
            data=data(table[["models", "level", "rest", "split", "panel", "value"]]),
        )
        yield Figure(
            f"factor_{short_name(factor)}",
            f"What {short_name(factor)} does",
            "The last checkpoint. A point is a model's accuracy, or the score of two seeds against "
            "each other. Lines join their means.",
            styled(chart),
        )
