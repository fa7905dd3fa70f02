"""A study's tables as arrays over its decoders, and intervals that resample their seeds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float

from twinlens.errors import Undefined
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.study.conditions import condition_of
from twinlens.lens.stats.jackknife import CONFIDENCE, binomial_interval

FEWEST_SEEDS = 3

Chosen = Bool[np.ndarray, " model"]


def trained_depth(study: StudyTables) -> int:
    return int(study.facts["deepest"]["train"])


class Evidence:
    """The finished models of the paper's architecture, with each swept setting at the study's own
    value. What the tables lack is `Undefined`."""

    def __init__(self, study: StudyTables) -> None:
        self.study = study
        usual = [condition_of("decoder", width) for width in study.models["width"]]
        decoders = study.models[study["models"]["condition"].to_numpy() == usual]
        models = decoders.query("state == 'finished'")
        self.unfinished = list(decoders.index.difference(models.index, sort=False))
        self.names, self.widths = models.index, models["width"].to_numpy()
        self._scores: dict[tuple[str, str, str], np.ndarray] = {}

    @cached_property
    def steps(self) -> np.ndarray:
        """The checkpoints after step 0."""
        table = self.study["accuracy"]
        steps = table["step"][table["model"].isin(self.names)].unique()
        return np.sort(steps[steps > 0])

    def accuracy(self, split: str, column: str = "accuracy") -> Float[np.ndarray, "step model"]:
        table = self.study["accuracy"]
        table = table[table["split"] == split].pivot(index="step", columns="model", values=column)
        return table.reindex(index=self.steps, columns=self.names).to_numpy(float)

    @property
    def components(self) -> list[str]:
        """The activations that were scored between decoders."""
        scores = self.study.scores
        if scores.empty:
            return []
        ours = scores["model_a"].isin(self.names) & scores["model_b"].isin(self.names)
        scored = set(scores["component"][ours])
        return [name for name in self.study.components if name in scored]

    def similarity(
        self, chosen: Chosen, split: str, component: str, measure: str
    ) -> Float[np.ndarray, "step width"]:
        """The mean score between the chosen seeds of each width, narrowest first."""
        if (key := (split, component, measure)) not in self._scores:
            self._scores[key] = self._pairs(*key)
        means = []
        for width in np.unique(self.widths[chosen]):
            seeds = np.flatnonzero(chosen & (self.widths == width))
            a, b = np.triu_indices(len(seeds), k=1)
            means.append(self._scores[key][:, seeds[a], seeds[b]].mean(axis=1))
        return np.column_stack(means)

    def _pairs(self, split: str, component: str, measure: str) -> np.ndarray:
        cells = self.study.scores
        if len(cells):
            cells = cells[
                (cells[["split", "component", "measure"]] == [split, component, measure]).all(
                    axis=1
                )
            ]
        if cells.empty:
            raise Undefined(f"the study has no {measure} of {component}")
        a, b = (self.names.get_indexer(pd.Index(cells[side])) for side in ("model_a", "model_b"))
        step = pd.Index(self.steps).get_indexer(pd.Index(cells["step"]))
        known = (a >= 0) & (b >= 0) & (step >= 0)
        found = np.full((len(self.steps), len(self.names), len(self.names)), np.nan)
        found[step[known], a[known], b[known]] = cells["value"].to_numpy()[known]
        return found

    def reading(self, component: str, *, deep: bool) -> Float[np.ndarray, " model"]:
        """At the last step, averaged over the depths that training had, or over the `deep` ones."""
        table = self.study["algorithm"]
        if table.empty or component not in set(table["component"]):
            raise Undefined(f"the study has no reading of {component}")
        table = table[(table["component"] == component) & (table["step"] == self.steps[-1])]
        table = table[(table["depth"] > 0) & ((table["depth"] > trained_depth(self.study)) == deep)]
        return np.asarray(table.groupby("model")["value"].mean().reindex(self.names), float)

    def enough(self, among: Iterable[str]) -> Chosen:
        """Those of these models whose width has enough of them."""
        chosen = self.names.isin(list(among))
        counts = np.array([chosen[self.widths == width].sum() for width in self.widths])
        return np.asarray(chosen & (counts >= FEWEST_SEEDS))


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


_MISSING = "some of the scores that it needs are missing, or do not vary"


def estimate(
    effect: Callable[[Chosen], float], chosen: Chosen, widths: np.ndarray, together: int = 1
) -> Estimate:
    """A jackknife over models, width by width, with Welch's degrees of freedom.

    A bootstrap of three seeds would be far too sure of itself. The interval is widened so that
    so many of them hold `together` (Bonferroni).
    """
    value, variances, seeds = float(effect(chosen)), [], []
    for width in np.unique(widths[chosen]):
        members = np.flatnonzero(chosen & (widths == width))
        left_out = [effect(chosen & (np.arange(len(chosen)) != each)) for each in members]
        variances.append((len(members) - 1) * np.var(left_out))
        seeds.append(len(members))
    if not math.isfinite(value + sum(variances)):
        raise Undefined(_MISSING)
    if (variance := sum(variances)) < 1e-30:
        return Estimate(value, value, value)
    freedom = variance**2 / np.sum(np.square(variances) / (np.array(seeds) - 1))
    reach = float(
        scipy.special.stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / together) * math.sqrt(variance)
    )
    return Estimate(value, value - reach, value + reach)


def lowest(
    shares: Float[np.ndarray, " model"], trials: Float[np.ndarray, " model"], widths: np.ndarray
) -> Estimate:
    """The worst model's accuracy, allowing for the noise of the test set and of the seeds.

    Each model gets the binomial interval of so many `trials`, and the low end is the least of
    theirs. A jackknife cannot follow a minimum, so the high end is from the exact bootstrap of each
    width's seeds, on their high ends: the minimum exceeds x only if every model drawn does.
    """
    if not np.isfinite(shares + trials).all():
        raise Undefined(_MISSING)
    lows, highs = np.array([binomial_interval(*x) for x in zip(shares, trials, strict=True)]).T

    def chance_above(x: float) -> float:
        each = [highs[widths == width] > x for width in np.unique(widths)]
        return math.prod(float(above.mean()) ** len(above) for above in each)

    high = next(x for x in np.sort(highs) if chance_above(x) <= (1 - CONFIDENCE) / 2)
    return Estimate(float(shares.min()), float(lows.min()), float(high))
