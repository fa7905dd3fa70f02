"""The effect of each swept setting on accuracy, and on the seeds' agreement and similarity."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.study.conditions import levels, swept
from twinlens.lens.components import LOGITS
from twinlens.lens.stats.jackknife import CONFIDENCE

ACCURACY = "accuracy"
_CELL = ["split", "component", "measure"]


def outcomes(study: StudyTables) -> pd.DataFrame:
    """At the last step: each model's accuracy, as a pair with itself, and the report's leading
    scores for each pair of seeds."""
    own = study.final.rename_axis(index="model_a").reset_index().melt("model_a", var_name="split")
    table = own.assign(component=LOGITS, measure=ACCURACY)
    parts = [table.assign(model_b=table["model_a"])]
    if len(scores := study.scores):
        condition = study["models"].set_index("model")["condition"]
        seeds = scores["model_a"].map(condition) == scores["model_b"].map(condition)
        leading = [(LOGITS, study.outside), *((name, study.inside) for name in study.focus[:1])]
        for component, measure in leading:
            cell = (scores["component"] == component) & (scores["measure"] == measure)
            parts.append(scores[seeds & cell & scores["last"]])
    return pd.concat(parts)[["model_a", "model_b", *_CELL, "value"]].dropna(subset="value")


def ordered_levels(models: pd.DataFrame, factor: str) -> list[str]:
    """Numbers from the least, and anything else in the order of the sweep."""
    having = models[levels(models, factor) != ""]
    if having[factor].dtype.kind in "iuf":
        having = having.sort_values(factor)
    return list(levels(having, factor).unique())


def effects_table(study: StudyTables) -> pd.DataFrame:
    """Each value of each factor against the factor's first, with all else held fixed."""
    if study.final.empty or not swept(study["models"]):
        return pd.DataFrame()
    found = outcomes(study)
    return pd.DataFrame(
        record for factor in swept(study["models"]) for record in _effects(study, found, factor)
    )


def _effects(study: StudyTables, table: pd.DataFrame, factor: str) -> Iterator[dict[str, Any]]:
    models = study.models
    others = ["architecture", "width", *(name for name in swept(models) if name != factor)]
    if factor == "training.optimiser" and "training.momentum" in others:
        others.remove("training.momentum")  # only one side has it, so it is averaged over
    rest = pd.concat([levels(models, name) for name in others], axis=1).agg("|".join, axis=1)
    table = table.assign(
        level=table["model_a"].map(levels(models, factor)),
        rest=table["model_a"].map(rest),
        seed_a=table["model_a"].map(models["seed"]),
        seed_b=table["model_b"].map(models["seed"]),
    )
    baseline, *compared = ordered_levels(models, factor)
    for cell, rows in table.groupby(_CELL, sort=False):
        span = _span(study, str(cell[-1]))
        keys = ["rest", "seed_a", "seed_b"]
        by_level = rows.groupby([*keys, "level"])["value"].mean().unstack("level")
        for level in compared:
            both = by_level.reindex(columns=[baseline, level]).dropna()
            if len(both):
                names = {"factor": factor, "baseline": baseline, "level": level}
                yield names | dict(zip(_CELL, cell, strict=True)) | _difference(both, span)


def _span(study: StudyTables, measure: str) -> float:
    """The length of the score's range, which no change in it can exceed."""
    low, high = (0, 1) if measure == ACCURACY else study.measures[measure]["range"]
    return math.inf if low is None or high is None else float(high - low)


def _difference(both: pd.DataFrame, span: float) -> dict[str, Any]:
    """A seed starts alike under every value, so the jackknife leaves each out of both sides. For
    accuracy that is the paired t interval."""
    before, after = both.to_numpy(float).T
    changes, effect = after - before, float(np.mean(after - before))
    a, b = (both.index.get_level_values(side).to_numpy(np.int64) for side in ("seed_a", "seed_b"))
    seeds = np.union1d(a, b)
    without = [changes[(a != seed) & (b != seed)] for seed in seeds]
    reach, note = math.nan, "too few seeds for an interval"
    if all(len(rest) for rest in without):
        variance = (len(seeds) - 1) * np.var([rest.mean() for rest in without])
        quantile = scipy.special.stdtrit(len(seeds) - 1, (1 + CONFIDENCE) / 2)
        reach, note = float(quantile * math.sqrt(variance)), ""
    numbers = {"before": before.mean(), "after": after.mean(), "effect": effect}
    # It is not cut at the room above and below `before`, which is itself an estimate: where the
    # score then reaches the end of its range, that would cover only half of the time.
    low, high = np.clip([effect - reach, effect + reach], -span, span)
    numbers |= {"low": low, "high": high}
    rounded = {name: round(float(value), 6) for name, value in numbers.items()}
    return rounded | {"seeds": len(seeds), "note": note}
