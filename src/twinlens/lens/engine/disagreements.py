"""The examples on which two subjects' predictions differ most."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinlens.lens.engine.reading import Chunk
from twinlens.lens.subjects import Inputs, Side, Subject, predicted

KEPT = 10
COLUMNS = [
    *("model_a", "model_b", "example", "input", "differing", "gap"),
    *("position", "prediction_a", "prediction_b", "split"),
]


class Found(NamedTuple):
    gap: float
    """The mean, over the example's rows, of how much each subject prefers its own prediction to
    the other's, in log-odds, added up over the two. It is 0 where they agree."""
    example: int
    differing: float
    position: int
    """Where the gap is widest. The predictions are the ones made there."""
    predictions: tuple[int, int]


class Disagreements:
    def __init__(self, pairs: Sequence[tuple[Side, Side]]) -> None:
        self._found: dict[tuple[Side, Side], list[Found]] = {pair: [] for pair in pairs}

    def add(self, chunk: Chunk) -> None:
        if not self._found:
            return
        batch = chunk.batch
        rows = np.arange(len(batch.ids)) if batch.scored is None else np.flatnonzero(batch.scored)
        examples = (batch.ids if batch.examples is None else batch.examples)[rows]
        numbers, which, sizes = np.unique(examples, return_inverse=True, return_counts=True)
        sides = {side for pair in self._found for side in pair}
        best = {side: predicted(chunk.values[side])[rows] for side in sides}

        def preference(own: Side, other: Side) -> np.ndarray:
            if (scores := chunk.values[own]).shape[1] == 1:
                return np.zeros(len(rows))
            return np.asarray(scores[rows, best[own]].astype(float) - scores[rows, best[other]])

        for (a, b), found in self._found.items():
            gaps = preference(a, b) + preference(b, a)
            differing = np.bincount(which, best[a] != best[b]) / sizes
            means = np.where(differing > 0, np.bincount(which, gaps) / sizes, -1)
            for index in np.argsort(-means, kind="stable")[:KEPT]:
                if differing[index]:
                    worst = np.where((which == index) & (best[a] != best[b]), gaps, -1).argmax()
                    position = 0 if batch.positions is None else batch.positions[rows[worst]]
                    predictions = (best[a][worst], best[b][worst])
                    found.append(
                        Found(means[index], numbers[index], differing[index], position, predictions)
                    )
            found[:] = sorted(found, key=lambda each: (-each.gap, each.example))[:KEPT]

    def records(self, subjects: Mapping[str, Subject], inputs: Inputs) -> Iterator[dict[str, Any]]:
        for (a, b), found in self._found.items():
            pair = subjects[a.subject], subjects[b.subject]
            names, scored = (
                pair[0].classes or pair[1].classes,
                all(s.outputs == "scores" for s in pair),
            )
            for each in found:
                first, second = (names[p] if names else str(p) for p in each.predictions)
                values = (a.subject, b.subject, each.example, inputs.describe(each.example))
                numbers = (
                    each.differing,
                    each.gap if scored else np.nan,
                    each.position,
                    first,
                    second,
                    "",
                )
                yield dict(zip(COLUMNS, (*values, *numbers), strict=True))
