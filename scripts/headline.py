"""Draw the README's figure, the breakdown and the leaderboard from the published tables.

python -m scripts.headline
"""

from pathlib import Path

import altair as alt
import pandas as pd

import twinlens as tl
from scripts.publish import published
from twinlens.lab.analysis.study_tables import learned
from twinlens.lab.report.role_figures import leaderboard
from twinlens.lens.report.style import CATEGORIES, data, styled

FOLDER = Path(__file__).parents[1] / "docs/reproduction"
RUNS = {
    "laptop": "laptop: 20 kinds of bracket, 4 epochs",
    "long": "long: 8 kinds, 5 epochs",
    "repeated": "repeated: 320 epochs",
    "by_sentence": "by_sentence: paper's loss",
}
SCORES = {
    (
        "layer2.key",
        "cka",
    ): "Representational similarity between seeds (CKA of the second layer's keys)",
    (
        "logits",
        "same_prediction",
    ): "Agreement between seeds (share of predictions that are the same)",
}


def points(folder):
    """Each finished model against the other seeds of its width, on unseen depths."""
    study = published(folder)
    last = study.points.query("split == 'unseen_depth' and last")
    names = [SCORES.get(key) for key in zip(last["component"], last["measure"], strict=True)]
    table = pd.DataFrame(
        {"score": names, "width": last["condition"].astype(int), "value": last["value"]}
    )
    able = last["model"].isin(learned(study["accuracy"], study["models"], study.outline))
    return table.assign(
        learned=able.map({True: "Learned the task", False: "Did not learn the task"})
    ).dropna()


def chart():
    table = pd.concat(points(FOLDER / name).assign(run=title) for name, title in RUNS.items())
    y = alt.Y("value:Q", title="Score on sentences deeper than in training").scale(domain=[0.5, 1])
    base = alt.Chart(width=alt.Step(58), height=210).encode(
        alt.X("width:O", title="Width of the network").axis(labelAngle=0),
        alt.Color("score:N", title=None)
        .scale(range=CATEGORIES)
        .legend(orient="top", direction="vertical", labelLimit=0),
    )
    models = base.encode(y)
    layers = alt.layer(
        base.mark_line(strokeWidth=1.5).encode(y.aggregate("mean")),
        models.mark_point(size=45, filled=True, opacity=0.85).encode(
            alt.Shape("learned:N", title=None)
            .scale(domain=["Learned the task", "Did not learn the task"], range=["circle", "cross"])
            .legend(orient="top", direction="vertical")
        ),
    )
    columns = alt.Column("run:N", sort=list(RUNS.values()))
    return styled(layers.facet(column=columns, data=data(table)).resolve_scale(x="independent"))


if __name__ == "__main__":
    chart().save(FOLDER / "headline.png", scale_factor=2)
    tl.load(FOLDER / "by_sentence").plot("breakdown").save(FOLDER / "breakdown.png", scale_factor=2)
    (ranking,) = leaderboard(published(FOLDER / "population"))
    ranking.chart.save(FOLDER / "population/leaderboard.png", scale_factor=2)
