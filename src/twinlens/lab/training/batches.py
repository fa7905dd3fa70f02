"""Which sentences a step trains on, and how much each token counts."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int

from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.training.recipe import LossAverage
from twinlens.support.randomness import stream


@lru_cache(maxsize=2)
def _order(sentences: int, seed: int, epoch: int) -> Int[np.ndarray, " sentence"]:
    return stream("batch order", seed, epoch).permutation(sentences)


def batch(train: Sentences, size: int, seed: int, step: int) -> Sentences:
    """The sentences of one step, counted from 0. Each pass over the data has its own shuffle."""
    epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(train))
    chosen = [
        _order(len(train), seed, epoch)[places[epochs == epoch]]
        for epoch in range(epochs[0], epochs[-1] + 1)
    ]
    return train[np.concatenate(chosen)]


def loss_weights(
    sentences: Sentences, average: LossAverage, *, closers_only: bool
) -> Float[np.ndarray, " row"]:
    """Each row's share of the batch's loss. They sum to 1, so tiles' gradients simply add up."""
    asked = ~sentences.opens if closers_only else np.ones(len(sentences.brackets), bool)
    weights = sentences.by_row(asked, at_end=not closers_only).astype(np.float64)
    if average == "sentence":
        counts = sentences.lengths // 2 if closers_only else sentences.row_counts
        weights /= np.repeat(counts, sentences.row_counts)
    return np.asarray(weights / weights.sum(), np.float32)
