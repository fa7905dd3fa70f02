"""The tokens or classes to which the candidate gives more probability overall, and less."""

from collections.abc import Sequence

import numpy as np

from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.rounding import ROW_ERROR, agree_to_rounding
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Opened

COLUMNS = ["split", "class_id", "name", "probability_a", "probability_b", "change"]
_KEPT = 10
"""Of the gains, and of the losses."""
_LEAST_CHANGE = 1e-9


def largest(scored: Sequence[Request], outcome: Outcome, opened: Opened) -> list[Record]:
    """From the greatest gain to the greatest loss, leaving out what rounding could cause."""
    request = next((each for each in scored if each.choice.label == "kl_divergence"), None)
    if request is None or agree_to_rounding(request.a, request.b, outcome):
        return []
    outputs = outcome.collected.outputs
    sums = outputs.probability_sums
    if sums is None or sums.rows != len(outputs.rows):  # some rows turned out to be padding
        return []

    before, after = sums.means()
    change = after - before
    changed = np.flatnonzero(np.abs(change) > np.maximum(ROW_ERROR * before, _LEAST_CHANGE))
    in_order = changed[np.argsort(-change[changed], kind="stable")]
    gains = in_order[change[in_order] > 0][:_KEPT]
    losses = in_order[change[in_order] < 0][-_KEPT:]

    reference, candidate = opened.subjects[REFERENCE], opened.subjects[CANDIDATE]
    namer = candidate if candidate.info.classes and not reference.info.classes else reference
    return [
        {
            "class_id": class_id,
            "name": namer.answer(class_id),
            "probability_a": before[class_id],
            "probability_b": after[class_id],
            "change": change[class_id],
        }
        for class_id in [*gains.tolist(), *losses.tolist()]
    ]
