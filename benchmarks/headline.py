"""Draw the README's figure from the published tables.

python -m benchmarks.headline
"""

from pathlib import Path

import altair as alt
import pandas as pd

from benchmarks.publish import published
from twinlens.lab.analysis.study_tables import learned
from twinlens.lens.report.style import CATEGORIES, data, styled

FOLDER = Path(__file__).parents[1] / "docs/reproduction"
RUNS = {".": "laptop: 3.8 passes", "long": "long: 5.1 passes", "long-320": "long-320: 320 passes"}
SCORES = {
    ("layer2.key", "cka"): "Inside: CKA of layer 2's keys",
    ("logits", "same_prediction"): "Outside: the same prediction",
}


def points(folder):
    """Each finished model against the other seeds of its width, on unseen depths."""
    study = published(folder)
    last = study.points.query("split == 'unseen_depth' and last")
    names = [SCORES.get(key) for key in zip(last["component"], last["measure"], strict=True)]
    table = pd.DataFrame(
        {"score": names, "width": last["condition"].astype(int), "value": last["value"]}
    )
    table["learned"] = last["model"].isin(
        learned(study["accuracy"], study["models"], study.outline)
    )
    return table.dropna()


def chart():
    table = pd.concat(points(FOLDER / name).assign(run=title) for name, title in RUNS.items())
    y = alt.Y("value:Q", title="Between seeds, on unseen depths").scale(domain=[0.15, 1])
    base = alt.Chart(width=alt.Step(52), height=210).encode(
        alt.X("width:O", title="Width").axis(labelAngle=0),
        alt.Color("score:N", title=None).scale(range=CATEGORIES).legend(orient="top", labelLimit=0),
    )
    models = base.encode(y)
    layers = alt.layer(
        base.mark_line(strokeWidth=1.5).encode(y.aggregate("mean")),
        models.transform_filter("datum.learned").mark_circle(size=50, opacity=0.85),
        models.transform_filter("!datum.learned").mark_point(size=40, fill="white", opacity=1),
    )
    columns = alt.Column("run:N", sort=list(RUNS.values()))
    return styled(layers.facet(column=columns, data=data(table)).resolve_scale(x="independent"))


if __name__ == "__main__":
    chart().save(FOLDER / "headline.png", scale_factor=2)
