"""What `capture` gives: arrays by name, which keep what is known of their rows."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.components import LOGITS, Outputs
from twinlens.lens.io.features import Table
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import Notes
from twinlens.support.patterns import from_the_end

SCORED = "scored"
"""The array that marks the rows whose outputs count. It is saved and sliced with the others."""

_KNOWN_OF: dict[int, dict[str, Any]] = {}
"""By the identity of a captured array, for as long as it lives: what is known of its rows."""


class Captured(dict[str, np.ndarray]):
    """Activations by name, with what is known of their rows, which `compare` then uses."""

    groups: np.ndarray | None = None
    labels: np.ndarray | None = None
    scored: np.ndarray | None = None
    reading = ""
    _shuffle: list[int] | None = None
    _positions: np.ndarray | None = None
    _classes: Sequence[str] | None = None
    _outputs: Outputs | None = None
    _declares_classes = False
    _first_predictions_apart = False
    _after_opening: np.ndarray | None = None

    def __missing__(self, name: str) -> np.ndarray:
        if (own := from_the_end(str(name), list(self))) == str(name):
            raise KeyError(name)
        return self[own]

    def follow_arrays(self) -> None:
        """From now on, any other dictionary that holds these arrays is read as this one is."""
        for array in self.values():
            _KNOWN_OF[id(array)] = vars(self)
            weakref.finalize(array, _KNOWN_OF.pop, id(array), None)


def as_captured(named: Any) -> Any:
    """A copy, on the rows that the model itself would have been scored on, if these arrays are from
    `capture`. Anything else is given back as it is."""
    if not isinstance(named, Mapping):
        return named
    known = [vars(named)] if isinstance(named, Captured) else []
    known = known or [_KNOWN_OF[id(x)] for x in named.values() if id(x) in _KNOWN_OF]
    if not known or any(len(x) != len(known[0]["groups"]) for x in named.values() if np.ndim(x)):
        return dict(named)
    captured = Captured({name: x for name, x in named.items() if name != SCORED})
    vars(captured).update(known[0])
    if (kept := captured._after_opening) is not None:
        captured.update({name: x[kept] for name, x in captured.items()})
        vars(captured).update({k: x[kept] for k, x in known[0].items() if hasattr(x, "shape")})
    return captured


def take_scored(named: dict[str, Any], subject: str, notes: Notes) -> np.ndarray | None:
    """Take out the array that says which rows' outputs count, if there is one."""
    if SCORED not in named:
        return None
    given = named.pop(SCORED)
    marks = to_numpy(given.values if isinstance(given, Table) else given, subject)
    if marks.size != len(marks) or not np.isin(marks, (0, 1)).all():
        raise InputError(
            f"{subject}/{SCORED} must be true or false for each row, to say whose {LOGITS} count. "
            "If it is a layer, rename it."
        )
    notes.said.append(f"outputs only on the rows that {SCORED!r} marks")
    return np.asarray(marks.ravel() != 0)
