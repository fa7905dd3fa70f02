"""Which sentences a step trains on, and how much each token counts."""

import numpy as np
from jaxtyping import Float, Int

from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.training.recipe import LossAverage
from twinlens.support.randomness import stream


class Order:
    """The order in which one seed meets the sentences. Each pass over them has its own shuffle."""

    def __init__(self, sentences: int, seed: int) -> None:
        self._sentences, self._seed = sentences, seed
        self._latest: tuple[int, np.ndarray] | None = None

    def _shuffle(self, epoch: int) -> Int[np.ndarray, " sentence"]:
        if self._latest is None or self._latest[0] != epoch:
            rng = stream("batch order", self._seed, epoch)
            self._latest = epoch, rng.permutation(self._sentences).astype(np.int32)
        return self._latest[1]

    def between(self, start: int, stop: int) -> Int[np.ndarray, " drawn"]:
        """The sentences' numbers, from the `start`-th that is drawn up to the `stop`-th."""
        size = self._sentences
        epochs = range(start // size, (stop - 1) // size + 1)
        return np.concatenate(
            [self._shuffle(n)[max(0, start - n * size) : stop - n * size] for n in epochs]
        )

    def batch(self, size: int, step: int) -> Int[np.ndarray, " drawn"]:
        """Those of one step, counted from 0."""
        return self.between(step * size, (step + 1) * size)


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
