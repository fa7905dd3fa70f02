"""Lining up the classes of several subjects' outputs, and of the labels, by their names."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Protocol

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.components import LOGITS, NO_LABEL, Outputs
from twinlens.lens.notes import Notes

MOST_CLASSES = 1_000_000


class Classifier(Protocol):
    reordered: bool
    """Whether its classes were put in another subject's order, so that labels must name them."""

    @property
    def outputs(self) -> Outputs: ...
    @property
    def declares_classes(self) -> bool: ...
    @property
    def class_count(self) -> int:
        """The columns of its outputs; 0 if it has none."""

    @property
    def classes(self) -> Sequence[str] | None: ...
    @property
    def notes(self) -> Notes: ...
    def take_classes(self, columns: np.ndarray) -> None: ...


def match_classes(subjects: Mapping[str, Classifier], *, labelled: bool) -> None:
    """Put each subject's classes in the order of the first that has the same ones."""
    firsts: dict[frozenset[str], tuple[str, list[str]]] = {}
    for name, subject in subjects.items():
        classes = list(subject.classes or ()) if subject.outputs == "scores" else []
        lower = [each.lower() for each in classes]
        classes = lower if len(set(lower)) == len(lower) else classes
        first, order = firsts.setdefault(frozenset(classes), (name, classes))
        if classes == order or not len(order) == len(classes) == len(set(classes)):
            continue
        subject.take_classes(pd.Index(classes).get_indexer(pd.Index(order)))
        subject.notes.said.append(f"classes put in the order of {first}, by name")
        if labelled:
            subject.reordered = True
            subject.notes.said.append("labels matched to classes by name")


class ClassNumbers:
    """The number that stands for each class which a label or a prediction names.

    Beside scores it is the class's column. If every subject gives only its predictions, classes
    are numbered as they are met.
    """

    def __init__(self, subjects: Iterable[Classifier] = ()) -> None:
        predicting = [each for each in subjects if each.class_count]
        scoring = [each for each in predicting if each.outputs == "scores"]
        self.names = list(next(filter(None, (each.classes for each in scoring)), ()))
        self._count = max((each.class_count for each in scoring), default=0)
        self._open = not scoring and any(each.outputs == "classes" for each in predicting)
        self._declared = any(each.declares_classes for each in scoring)
        self._reordered = any(each.reordered for each in scoring)
        self._known = {name: number for number, name in enumerate(self.names)}
        self._met: dict[str, set[str]] = {}

    def of(self, values: np.ndarray, whose: str) -> np.ndarray:
        if self._open:
            return self._as_met(values, whose)
        places, distinct = pd.factorize(values, use_na_sentinel=False)
        named = [self._named(each, whose) for each in distinct] if self._by_name(values) else None
        if named is None and self._reordered:
            raise InputError(
                "The subjects list their classes in different orders, so the numbers in "
                f"{whose} could mean either. Give the classes' names: {listing(self.names)}."
            )
        numbers = values.astype(float) if named is None else np.array(named, float)[places]
        wrong = (numbers < 0) | (numbers != np.round(numbers)) | (numbers >= (self._count or 2**62))
        wrong &= numbers != NO_LABEL  # as beside padding
        if wrong.any():
            raise InputError(
                f"Row {wrong.argmax()} of {whose} is {values[wrong].tolist()[0]!r}. A class is "
                f"{self._allowed}."
            )
        return numbers.astype(np.int64)

    def _by_name(self, values: np.ndarray) -> bool:
        digits = self._declared and self.names[0].lstrip("-").isdecimal()
        return digits or values.dtype.kind not in "biuf"

    def _named(self, value: object, whose: str) -> int:
        """Case is overlooked only where no class is written so."""
        name = class_name(value, whose)
        alike = (number for own, number in self._known.items() if own.lower() == name.lower())
        return self._known[name] if name in self._known else next(alike, -1)

    @property
    def _allowed(self) -> str:
        named = f"one of: {listing(self.names)}"
        column = f"the number of a column of {LOGITS}, counting from 0"
        column += f" to {self._count - 1}" if self._count else ""
        if self._declared:
            return named
        return f"{column}, or {named}" if self.names else column

    def of_a_batch(self, labels: np.ndarray) -> np.ndarray:
        """Beside scores, a loader's labels are checked only by a measure that uses them."""
        return self.of(labels, "labels") if self._open or self._declared else labels

    def _as_met(self, values: np.ndarray, whose: str) -> np.ndarray:
        places, distinct = pd.factorize(values, use_na_sentinel=False)
        names = [class_name(each, whose) for each in distinct]
        for name in names:
            if self._known.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        if len(self.names) > MOST_CLASSES:
            raise InputError(f"{whose} has over {MOST_CLASSES:,} classes. Are its outputs values?")
        self._met.setdefault(whose, set()).update(names)
        return np.array([self._known[name] for name in names], np.int64)[places]

    def check_shared(self, subjects: Iterable[str]) -> None:
        """Once all predictions are in. One that is always the same class may well never agree."""
        for whose, (other, theirs) in product(subjects, self._met.items()):
            own = self._met.get(whose, set())
            constant = min(len(own), len(theirs)) == 1
            alike = len({name.isdecimal() for name in own | theirs}) == 1
            if own and own.isdisjoint(theirs) and not (constant and alike):
                raise InputError(
                    f"{whose} has the classes {listing(sorted(own), 3)} and {other} has "
                    f"{listing(sorted(theirs), 3)}, so they never agree. Name the classes alike."
                )


def class_name(value: object, whose: str) -> str:
    """`1`, `1.0` and `True` are one class."""
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode(errors="replace")
    if not (isinstance(value, int | float | np.number | np.bool_) and float(value).is_integer()):
        raise InputError(
            f"{whose} holds {value!s}, which is no class. For a regressor, pass outputs='values'."
        )
    return str(int(value))


def one_class_each(predictions: np.ndarray, whose: str) -> np.ndarray:
    if not predictions.ndim or predictions.size != len(predictions):
        raise InputError(
            f"{whose} has shape {predictions.shape}, but outputs='classes' means one class for "
            "each row. For a score for each class, leave that out."
        )
    return predictions.ravel()
