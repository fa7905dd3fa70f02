"""Rows of outputs that are no predictions: padding, and values that are not numbers."""

from collections.abc import Mapping

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.subjects import NO_LABEL, Side, Subject


def is_filler(
    outputs: Mapping[Side, np.ndarray], subjects: Mapping[str, Subject], ids: np.ndarray
) -> np.ndarray:
    """Rows that every subject fills with −100, as transformers' `Trainer` pads them; or whose
    scores are all 0 in every subject, as `pad_sequence` leaves them."""
    marked = {side: _is_marked(x, subjects[side.subject]) for side, x in outputs.items()}
    everywhere = np.logical_and.reduce(list(marked.values()))
    for side, own in marked.items():
        if (alone := own & ~everywhere).any():
            raise InputError(
                f"Row {ids[alone].min()} of {side} is all {NO_LABEL}, as padding is, but that row "
                "of another subject is not. Pad them alike, or remove the padding from all."
            )
    if all(subjects[side.subject].outputs == "scores" for side in outputs):
        everywhere |= np.logical_and.reduce([_filled_with(x, 0) for x in outputs.values()])
    return np.asarray(everywhere)


def _is_marked(x: np.ndarray, subject: Subject) -> np.ndarray:
    """A regressor's one value may really be −100."""
    if subject.outputs != "classes":
        return _filled_with(x, NO_LABEL)
    names = list(subject.classes or ())
    number = names.index(str(NO_LABEL)) if str(NO_LABEL) in names else NO_LABEL
    return np.asarray(x[:, 0] == number)


def _filled_with(x: np.ndarray, filler: float) -> np.ndarray:
    found = (x[:, 0] == filler) & (x.shape[1] > 1)
    found[found] = (x[found] == filler).all(axis=1)
    return np.asarray(found)


def is_not_finite(x: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
    """For each row. −∞ is how a class is ruled out, so it is allowed unless every class is; or
    unless the `reference` gives that class a chance."""
    broken = ~np.isfinite(x.max(axis=1))
    if reference is not None and reference.shape == x.shape:
        rows = np.flatnonzero(np.isneginf(x.min(axis=1)))
        theirs = reference[rows].astype(np.float64)
        with np.errstate(invalid="ignore"):
            possible = np.exp(theirs - theirs.max(axis=1, keepdims=True)) > 0
        broken[rows] |= (np.isneginf(x[rows]) & possible).any(axis=1)
    return np.asarray(broken)
