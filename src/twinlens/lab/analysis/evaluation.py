"""A model's accuracy and loss on each split."""

import numpy as np
import scipy

from twinlens.lab.analysis.network import BATCH_ROWS, Network, as_inputs
from twinlens.lab.analysis.records import Records
from twinlens.lab.models.passes import SCORES
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import trained_rows

_SMALL_VOCABULARY = 128
"""Only the scores are kept. With so few for each row, more rows fit, and they pack more tightly."""


def evaluate(network: Network, split: str, sentences: Examples) -> tuple[Records, np.ndarray]:
    """Its accuracy, and the place among the task's answers of the one that it picks on each row."""
    tally, surprises, picked = network.task.tally(), np.zeros(2), []
    at_once = BATCH_ROWS * (8 if network.plan.vocabulary <= _SMALL_VOCABULARY else 1)
    for _, piece, packed in as_inputs([network], sentences).pieces(at_once):
        scores = network.activations(packed, [SCORES])[SCORES]
        of_answers = network.of_answers(scores)
        tally.add(piece, of_answers)
        surprises += _surprise(network, piece, scores)
        picked.append(of_answers.argmax(axis=1).astype(np.min_scalar_type(of_answers.shape[1])))
    overall = {
        "split": split,
        **tally.shares,
        "loss": round(surprises[0] / surprises[1], 6),
        tally.unit: tally.scored,
        "sentences": len(sentences),
    }
    records = {"accuracy": [overall]}
    for column, count in tally.breakdowns.items():
        records[f"accuracy_by_{column}"] = [
            {"split": split, column: value, "accuracy": share, tally.unit: rows}
            for value, share, rows in count.shares()
        ]
    return records, np.concatenate(picked)


def _surprise(network: Network, sentences: Examples, scores: np.ndarray) -> tuple[float, int]:
    """The summed negative log-likelihood of the tokens that training asks for, and their number."""
    asked = trained_rows(sentences.scored, network.plan, network.task.outline.trains_on_all)
    rows, logs = np.flatnonzero(asked), scipy.special.log_softmax(scores, axis=1)
    return -float(logs[rows, sentences.targets[rows]].sum(dtype=np.float64)), len(rows)
