"""What a check's scores show of the damage, for attribution; and what is blamed for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from twinlens.lens.check import CANDIDATE, DIVERGENCES
from twinlens.lens.check.paired import Totals
from twinlens.lens.check.planning import result_pair
from twinlens.lens.check.rounding import ROW_DIVERGENCE
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.subjects import Opened, Revisit

NOT_ASKED = "none was sought"
_ROUNDING = 1e-5
"""A relative error that float32 arithmetic in another order can give."""
_SMALL_ERROR = 0.01


class Blame(NamedTuple):
    culprit: str | None
    share: float | None = None
    """Of the divergence, that goes with the culprit."""
    reason: str = ""
    """Why there is no culprit."""
    split: str = ""
    """The set of inputs on which it was found."""
    restored: bool = False
    """Whether the share is of restoring its block, and not of patching in the block's output."""
    second: str | None = None
    """A later block that is damaged too. The share is then that of both."""


@dataclass(frozen=True)
class Damage:
    result: str
    errors: Mapping[str, float]
    """The relative error of each layer that both models have, in forward order."""
    divergences: pd.Series
    """Of each example's result."""
    distance: float
    """About how far the candidate's result lies from the reference's, as a share of its size."""
    skip_first: bool
    revisit: Revisit | None
    obstacle: str
    """Why there is nothing to attribute, if that is so."""

    def jumps_at(self, name: str) -> bool:
        """Whether the error before a component is small beside its own."""
        layers = list(self.errors)
        before = layers[: layers.index(name)] if name in layers else layers
        so_far = self.errors[before[-1]] if before else 0
        return so_far <= (self.errors[name] / 2 if name in layers else _SMALL_ERROR)


def damage_of(
    opened: Opened,
    outcome: Outcome,
    totals: Mapping[str, Totals],
    first_predictions: Sequence[Record],
    revisit: Revisit | None,
) -> Damage:
    result, other = result_pair(opened)
    values = {
        (request.choice.label, request.a.component, request.b.component): own[0]["value"]
        for request, own in outcome.records.items()
    }
    errors = {
        a: value
        for (measure, a, b), value in values.items()
        if measure == "relative_error" and a == b and not math.isnan(value)
    }
    keys = ((measure, result, other) for measure in DIVERGENCES)
    moved = next((values[key] for key in keys if key in values), 1)
    limit = _ROUNDING ** (2 if ("kl_divergence", result, other) in values else 1)

    obstacle = ""
    if moved <= 10 * limit and max(errors.values(), default=0) <= _ROUNDING:
        firsts = (row.get("kl_divergence", 0) for row in first_predictions)
        but = (
            "" if all(x <= ROW_DIVERGENCE for x in firsts) else "apart from the first predictions, "
        )
        obstacle = f"{but}they differ by no more than rounding"
    elif revisit is None or opened.subjects[CANDIDATE].info.saved:
        obstacle = "saved activations cannot be put back into a model"
    elif not math.isfinite(moved):
        obstacle = "the divergence is infinite"
    elif result != other or any(each.position_fault for each in opened.subjects.values()):
        obstacle = "the models have no layers in common to search"
    elif any(each.outputs == "classes" for each in opened.subjects.values()):
        obstacle = "predicted classes have no divergence to share out"
    skip_first = bool(first_predictions)
    return Damage(
        result, errors, _by_example(totals), _distance(values), skip_first, revisit, obstacle
    )


def _by_example(totals: Mapping[str, Totals]) -> pd.Series:
    for measure in ("kl_divergence", "rms_difference"):
        if own := totals.get(measure):
            return pd.Series(own.sums, own.examples)
    if own := totals.get("cosine"):
        return pd.Series(own.rows - own.sums, own.examples)
    return pd.Series(dtype=float)


def _distance(values: Mapping[tuple[str, str, str], float]) -> float:
    """A small KL divergence is half the variance of the change in the logits."""
    known = [0.0]
    for (measure, *_), value in values.items():
        if measure == "relative_error":
            known.append(value)
        elif measure in ("kl_divergence", "concordance"):
            known.append(math.sqrt(2 * abs(value if measure == "kl_divergence" else 1 - value)))
    return float(np.nanmax(known))
