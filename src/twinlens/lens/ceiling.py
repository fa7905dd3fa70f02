"""The noise ceiling: how well any model could match several people's tables (Nili et al. 2014)."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.rows import prepared
from twinlens.lens.measures.distances import standardised
from twinlens.lens.measures.geometry import rsa
from twinlens.lens.stats.ranks import ranks
from twinlens.lens.subjects import Opened, Subject

COLUMNS = ["model", "split", "measure", "options", "lower", "upper", "tables"]


def noise_ceilings(
    sets: Mapping[str, Opened], choices: Sequence[Choice]
) -> Iterator[dict[str, Any]]:
    """For each subject that holds several tables, and each form of `rsa` that was asked for."""
    asked = [choice for choice in choices if choice.measure is rsa]
    for (split, opened), choice in product(sets.items(), asked):
        for name, subject in opened.subjects.items():
            if len(subject.info.tables) > 1:
                with suppress(Undefined):  # and so are that table's scores, with the reason
                    bounds = _bounds(list(_as_rsa_sees(subject, choice)), choice.values["method"])
                    values = (
                        name,
                        split,
                        rsa.name,
                        choice.options,
                        *bounds,
                        len(subject.info.tables),
                    )
                    yield dict(zip(COLUMNS, values, strict=True))


def _as_rsa_sees(subject: Subject, choice: Choice) -> Iterator[np.ndarray]:
    for name, table in subject.info.tables.items():
        ids = np.arange(len(table.values))
        yield prepared(choice, subject.take(name, ids), ids, ids, table)


def _bounds(own: Sequence[np.ndarray], method: str) -> tuple[float, float]:
    """Each table's mean score against the mean of the others, and against the mean of all."""
    pooled = own if method == "pearson" else [ranks(each, 0) for each in own]
    total = np.sum(pooled, axis=0)
    whole = standardised(total, method)
    lower = [
        rsa(x, standardised(total - part, method), method=method)
        for x, part in zip(own, pooled, strict=True)
    ]
    return float(np.mean(lower)), float(np.mean([rsa(x, whole, method=method) for x in own]))
