"""A model's accuracy and loss on each split."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from twinlens.lab.analysis.network import Network, as_inputs
from twinlens.lab.models.passes import SCORES
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import trained_rows

Records = dict[str, list[dict[str, Any]]]
"""Rows for each of several tables."""


def accuracy(network: Network, splits: Mapping[str, Examples], most: int | None) -> Records:
    records: Records = defaultdict(list)
    for split in network.task.outline.splits:
        sentences = network.task.fewer(splits[split], most)
        tally, surprises = network.task.tally(), np.zeros(2)
        for _, piece, packed in as_inputs([network], sentences).pieces():
            scores = network.activations(packed, [SCORES])[SCORES]
            tally.add(piece, network.of_answers(scores))
            surprises += _surprise(network, piece, scores)
        records["accuracy"].append(
            {
                "split": split,
                **tally.shares,
                "loss": round(surprises[0] / surprises[1], 6),
                tally.unit: tally.scored,
                "sentences": len(sentences),
            }
        )
        for column, count in tally.breakdowns.items():
            records[f"accuracy_by_{column}"] += [
                {"split": split, column: value, "accuracy": share, tally.unit: rows}
                for value, share, rows in count.shares()
            ]
    return dict(records)


def _surprise(network: Network, sentences: Examples, scores: np.ndarray) -> tuple[float, int]:
    """The summed negative log-likelihood of the tokens that training asks for, and their number."""
    asked = trained_rows(sentences.scored, network.plan, network.task.outline.trains_on_all)
    rows, logs = np.flatnonzero(asked), scipy.special.log_softmax(scores, axis=1)
    return -float(logs[rows, sentences.targets[rows]].sum(dtype=np.float64)), len(rows)
