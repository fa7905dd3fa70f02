"""What a study's figures share: names, colours and axes."""

import altair as alt
import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lens.report.style import Chart, palette, score
from twinlens.lens.subjects import LOGITS

NAMES = {"cka": "CKA", "pwcca": "PWCCA", "procrustes": "Procrustes"}


def name_of(component: str, measure: str) -> str:
    if component == LOGITS:
        return "Same prediction" if measure == "same_prediction" else measure
    return f"{NAMES.get(measure, measure)} of {component}"


def last_scores(study: StudyTables, component: str, measure: str) -> pd.DataFrame:
    scores = study.scores
    wanted = (scores["component"] == component) & (scores["measure"] == measure)
    return scores[wanted & scores["last"]].dropna(subset="value")


def condition_colour(study: StudyTables) -> alt.Color:
    scale = palette(study.conditions, ordered=study.ordered)
    return alt.Color("condition:N", title=study.condition_title, scale=scale)


def over_training(study: StudyTables, y: alt.Y, *, width: int, height: int) -> Chart:
    """A line for each model, on a logarithmic axis that has no place for step 0."""
    decades = [10**power for power in range(len(str(study.steps)))]
    x = alt.X("step:Q", title="Training step", scale=alt.Scale(type="log", nice=False))
    base = alt.Chart(width=width, height=height).encode(
        x.axis(values=decades, format="~s"), y, condition_colour(study), detail="model:N"
    )
    marks = base.mark_circle(size=12, opacity=0.9)
    tooltip = ["model:N", alt.Tooltip("step:Q", format=","), score("value")]
    return alt.layer(base.mark_line(strokeWidth=1.3, opacity=0.8), marks.encode(tooltip=tooltip))
