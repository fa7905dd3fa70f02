"""Which sentences a step trains on, and how much each token counts."""

import numpy as np
from jaxtyping import Bool, Float, Int

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.tasks.examples import Examples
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


def trained_rows(
    scored: Bool[np.ndarray, " row"], plan: Blueprint, on_all: bool
) -> Bool[np.ndarray, " row"]:
    """The rows that the loss counts. An encoder reads its targets, so only the masked ones do."""
    return np.ones_like(scored) if on_all and plan.family != "encoder" else scored


def loss_weights(
    examples: Examples, asked: Bool[np.ndarray, " row"], average: LossAverage
) -> Float[np.ndarray, " row"]:
    """Each row's share of the batch's loss. They sum to 1, so tiles' gradients simply add up."""
    weights = asked.astype(np.float64)
    if average == "sentence":
        weights /= np.repeat(np.add.reduceat(weights, examples.starts), examples.row_counts)
    return np.asarray(weights / weights.sum(), np.float32)
