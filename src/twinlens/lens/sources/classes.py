"""Lining up the classes of several subjects' outputs by their names."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from twinlens.lens.notes import Notes


class Classifier(Protocol):
    @property
    def classes(self) -> Sequence[str] | None: ...
    @property
    def notes(self) -> Notes: ...
    def take_classes(self, columns: np.ndarray) -> None: ...


def match_classes(subjects: Mapping[str, Classifier], *, labelled: bool) -> None:
    """Put each subject's classes in the order of the first that has the same ones."""
    firsts: dict[frozenset[str], tuple[str, list[str]]] = {}
    for name, subject in subjects.items():
        classes = list(subject.classes or ())
        lower = [each.lower() for each in classes]
        classes = lower if len(set(lower)) == len(lower) else classes
        first, order = firsts.setdefault(frozenset(classes), (name, classes))
        if classes == order or not len(order) == len(classes) == len(set(classes)):
            continue
        subject.take_classes(pd.Index(classes).get_indexer(pd.Index(order)))
        subject.notes.said.append(f"classes put in the order of {first}, by name")
        if labelled:
            text = (
                f"{name} and {first} list their classes in different orders. Labels that are "
                f"numbers were read as columns of {first}: if they are not, list the other first."
            )
            subject.notes.warn("classes", name, text)
