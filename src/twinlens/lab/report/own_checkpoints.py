"""A user's own checkpoints as a study's tables, so that the study's figures can be drawn."""

from dataclasses import replace
from functools import cached_property

import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import LAST_POINT
from twinlens.lab.report import similarity_figures
from twinlens.lab.tasks.outline import Outline, Split
from twinlens.lens.declarations import Declarations
from twinlens.lens.report.style import Figure, drawable, label_of
from twinlens.support.patterns import natural

_UNNAMED = "the inputs"


class _OwnTables(StudyTables):
    """Its conditions are in words already."""

    @cached_property
    def models(self) -> pd.DataFrame:
        return self["models"].set_index("model")

    @cached_property
    def varying(self) -> list[str]:
        return ["condition"]

    @property
    def condition_title(self) -> str:
        return "Condition"

    @property
    def held(self) -> str:
        return "condition"

    @cached_property
    def conditions(self) -> list[str]:
        return sorted(self.models["condition"].unique(), key=natural)


def figures_over_training(
    scores: pd.DataFrame, checkpoints: pd.DataFrame, measures: Declarations
) -> list[Figure]:
    """`checkpoints` has each `subject`'s `seed`, `step` and `condition`."""
    scores, checkpoints = drawable(scores), drawable(checkpoints)
    names = checkpoints["condition"] + ", seed " + checkpoints["seed"].astype(str).map(label_of)
    known = checkpoints.assign(model=names).set_index("subject")
    for side in "ab":
        own = known.loc[scores[f"model_{side}"]]
        columns = {f"{name}_{side}": own[name].to_numpy() for name in ("model", "step")}
        scores = scores.assign(**columns)
    scores = scores.assign(split=scores["split"].replace("", _UNNAMED))
    models = known.groupby(["model", "condition"], sort=False)["step"].max()
    tables = {"similarity": scores, "models": models.rename("steps").reset_index()}
    study = _OwnTables(tables, measures, _outline(list(scores["split"].unique())))
    drawn = [
        *similarity_figures.similarity_over_training(study),
        *similarity_figures.similarity_by_activation(study),
    ]
    # Every step is on the same inputs here.
    note = "The axis is logarithmic, so step 0 is not drawn." if (known["step"] == 0).any() else ""
    return [
        replace(each, caption=each.caption.replace(LAST_POINT, note), section="Over training")
        for each in drawn
    ]


def _outline(splits: list[str]) -> Outline:
    """No task is known, only the sets of inputs. The last counts as out of distribution."""
    return Outline(
        name="",
        title="",
        description="",
        example="",
        vocabulary=[],
        answers=[],
        scoring="",
        mean_rows=0,
        splits={name: Split(name, name, 0) for name in splits},
        familiar=splits[0],
        learned_on=splits[0],
        shifted=splits[-1],
    )
