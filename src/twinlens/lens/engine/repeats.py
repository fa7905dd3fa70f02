"""Finding examples that come more than once. They are not independent evidence, and each would be
its own copy's nearest neighbour in any two models."""

from typing import NamedTuple

import numpy as np

from twinlens.lens.engine.activations import FINGERPRINTS, Predictions
from twinlens.lens.row_index import RowIndex
from twinlens.support.randomness import scramble

_TELLING = 0.9
"""The share of the distinct rows that one subject alone must tell apart."""


class Fingerprints(NamedTuple):
    rows: RowIndex
    values: np.ndarray
    """A random number for each row, which is equal in identical examples."""


def of_examples(rows: RowIndex, identities: np.ndarray) -> Fingerprints:
    """The examples themselves are compared where possible, since batching can round them apart."""
    return Fingerprints(rows, scramble(identities, "texts", 0)[rows.example_numbers])


def of_outputs(outputs: Predictions) -> Fingerprints | None:
    """None for coarse outputs, such as a tree's, which different examples share by chance. Those
    coincide in one subject far more often than in all at once."""
    if FINGERPRINTS not in outputs.readers or not len(outputs.rows):
        return None
    by_side = outputs.readers[FINGERPRINTS](outputs.rows.ids)
    telling = by_side.any(axis=1)
    together = np.zeros(len(by_side), np.uint64)
    for own in by_side.T:
        together = together * np.uint64(3) + own
    if max(len(np.unique(own)) for own in by_side.T) < _TELLING * len(np.unique(together)):
        return None
    return Fingerprints(outputs.rows[telling], together[telling])


def identical_groups(prints: Fingerprints, groups: int) -> np.ndarray | None:
    """For each group, the first that is identical to it. None if no two are."""
    return _first_identical(prints.rows.groups, prints.values, groups)


def repeated_rows(prints: Fingerprints) -> np.ndarray:
    """The ids of the rows whose example came earlier too."""
    rows = prints.rows
    captured_tokens = rows.examples is None and rows.positions is not None
    examples = rows.groups if captured_tokens else rows.example_numbers
    firsts = _first_identical(examples, prints.values, 0)
    return rows.ids[:0] if firsts is None else rows.ids[firsts[examples] != examples]


def _first_identical(units: np.ndarray, prints: np.ndarray, count: int) -> np.ndarray | None:
    ordered = np.sort(prints)
    if not (ordered[1:] == ordered[:-1]).any():  # the usual case, in little memory
        return None
    of_units = np.zeros(max(count, units.max() + 1), np.uint64)
    np.add.at(of_units, units, prints)
    _, firsts, which = np.unique(of_units, return_index=True, return_inverse=True)
    own = np.arange(len(of_units))
    first_of = np.where(of_units == 0, own, firsts[which])
    return first_of if (first_of != own).any() else None
