"""The named arrays that a model gives, which are its *components*."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

LOGITS = "logits"
"""The component that holds a subject's output scores, rows × classes."""

NO_LABEL = -100
"""The label of a row that has none, such as a text's last token. It is PyTorch's too."""

EMBEDDING = "embedding"
"""The one vector that a model gives for a whole text."""

LAST_STATE = "last_hidden_state"
"""All that an exported model gives of its hidden states."""

UNNAMED = "activations"
"""The component of a subject that is a single array."""

Outputs = Literal["scores", "classes", "values"]
"""What that component holds: scores, one column with the predicted class's number, or the values
of a regressor."""


class Side(NamedTuple):
    """One component of one subject."""

    subject: str
    component: str

    def __str__(self) -> str:
        return f"{self.subject}/{self.component}" if self.component else self.subject


def by_subject(sides: Iterable[Side]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for side in dict.fromkeys(sides):
        found.setdefault(side.subject, []).append(side.component)
    return found


Shape = tuple[int, ...]
TableKind = Literal["distances", "gram"]


@dataclass(frozen=True, eq=False)
class PairTable:
    """A component that was given as distances or inner products between its rows."""

    kind: TableKind
    values: np.ndarray
    caveat: str = ""
    """Why the coordinates that stand in for it do so only roughly, if that is so."""

    def dissimilarities(self, rows: np.ndarray) -> np.ndarray:
        """For each pair of these rows, in the order of SciPy's condensed vector."""
        pairs = self.values[np.ix_(rows, rows)][~np.tri(len(rows), dtype=bool)]
        return np.asarray(pairs if self.kind == "distances" else -pairs)


def predicted(outputs: np.ndarray) -> np.ndarray:
    """One column holds the predicted class itself."""
    return np.asarray(outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0], np.int64)


def look_like_probabilities(scores: np.ndarray) -> bool:
    return scores.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.03)


def look_like_sigmoids(scores: np.ndarray) -> bool:
    """A probability for each label, of which several may hold, so that none is the answer."""
    spans = len(scores) >= 8 and 0 <= scores.min() < 0.2 and 0.6 < scores.max() <= 1
    return bool(spans and scores.sum(1).max() > 1.1)


def only_numbered(classes: Sequence[str] | None) -> bool:
    """Such as `V1`, `V2`, … or `logit_0`, `logit_1`, …, which say no more than their order."""
    stem = (classes or [""])[0][:-1]
    return any(
        all(name == f"{stem}{n}" for n, name in enumerate(classes or (), start)) for start in (0, 1)
    )
