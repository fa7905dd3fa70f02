"""The examples on which two subjects' predictions differ most."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from twinlens.lens.components import Side
from twinlens.lens.engine.activations import CHUNK_ROWS, Predictions
from twinlens.lens.engine.scores import Record
from twinlens.lens.row_index import RowIndex
from twinlens.lens.subjects import Opened

KEPT = 10
COLUMNS = [
    *("model_a", "model_b", "example", "input", "differing", "gap"),
    *("position", "prediction_a", "prediction_b", "context", "split"),
]


class Disagreement(NamedTuple):
    gap: float
    """The mean, over the example's rows, of how much each subject prefers its own prediction to
    the other's, in log-odds, added up over the two. It is 0 where they agree."""
    example: int
    differing: float
    position: int
    """Where the gap is widest. The predictions are the ones made there."""
    predictions: tuple[int, int]


def disagreements(
    pairs: Iterable[tuple[Side, Side]], outputs: Predictions, opened: Opened
) -> Iterator[Record]:
    for a, b in pairs:
        subjects = opened.subjects[a.subject], opened.subjects[b.subject]
        if not {a, b} <= outputs.readers.keys():  # a regressor predicts no class
            continue
        namer = subjects[0] if subjects[0].info.classes else subjects[1]
        found: list[Disagreement] = []
        for rows in _whole_examples(outputs.rows):
            found += _widest(a, b, rows, outputs)
            found = sorted(found, key=lambda each: (-each.gap, each.example))[:KEPT]
        for each in found:
            text = opened.inputs.describe(each.example)
            yield {
                "model_a": a.subject,
                "model_b": b.subject,
                "example": opened.input_row(each.example),
                "input": text,
                "differing": each.differing,
                "gap": each.gap if (a, b) in outputs.readers else np.nan,
                "position": each.position,
                "prediction_a": namer.answer(each.predictions[0]),
                "prediction_b": namer.answer(each.predictions[1]),
                "context": namer.context(text, each.position),
                "split": "",
            }


def _whole_examples(rows: RowIndex) -> Iterator[RowIndex]:
    examples, start = rows.example_numbers, 0
    while start < len(rows):
        last = examples[min(start + CHUNK_ROWS, len(rows)) - 1]
        yield rows[start : (start := int(np.searchsorted(examples, last, side="right")))]


def _widest(a: Side, b: Side, rows: RowIndex, outputs: Predictions) -> Iterator[Disagreement]:
    first, second = (outputs.readers[side](rows.ids)[:, 0] for side in (a, b))
    gaps = np.zeros(len(rows))
    if (a, b) in outputs.readers:
        gaps = outputs.readers[a, b](rows.ids)[:, 0]
    numbers, which, sizes = np.unique(rows.example_numbers, return_inverse=True, return_counts=True)
    differing = np.bincount(which, first != second) / sizes
    means = np.where(differing > 0, np.bincount(which, gaps) / sizes, -1)
    for index in np.argsort(-means, kind="stable")[:KEPT]:
        if differing[index]:
            worst = np.where((which == index) & (first != second), gaps, -1).argmax()
            position = 0 if rows.positions is None else int(rows.positions[worst])
            predictions = (int(first[worst]), int(second[worst]))
            yield Disagreement(
                means[index], int(numbers[index]), differing[index], position, predictions
            )
