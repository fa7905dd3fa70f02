"""Dyck sentences and the JAX step, for the fused step's tests and its benchmark."""

import jax
import numpy as np
import optax

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.tasks.dyck.splits import Language
from twinlens.lab.training.step import own_copy, trainer, unflatten

TYPES = 20
VOCABULARY = 2 * TYPES + 2


def blueprint(family="decoder", width=16, max_length=32, vocabulary=VOCABULARY, **settings):
    return Blueprint(family, width, vocabulary, max_length, **settings)


class Data:
    """Training sentences, and an order of them for each seed."""

    def __init__(self, max_length, sentences, seeds, drawn):
        drawn_sentences = Language(TYPES, 10, 20, max_length, seed=0).fresh("train", sentences)
        self.train = drawn_sentences.examples(TYPES)
        self.rows = self.train.inputs(), self.train.targets, self.train.row_counts
        rng = np.random.default_rng(0)
        self.orders = [rng.integers(sentences, size=drawn, dtype=np.int32) for _ in range(seeds)]

    def batch(self, size, seed, step):
        return self.train[self.orders[seed][step * size : (step + 1) * size]]


class Reference:
    """The JAX step on those batches."""

    def __init__(self, plan, recipe, data):
        self.plan, self.recipe, self.data = plan, recipe, data
        self._trainer = trainer(plan, recipe)
        self._gradient = jax.jit(self._trainer.gradient)

    def start(self, seed):
        return self._trainer.start(seed)

    def shaken(self, seed, margin):
        """A start in which no bias is 0 and no scale is 1, so that forgetting one shows.

        Rounding can tip a ReLU whose input is near 0, and in a tiny batch one such ReLU moves the
        gradient by several percent. Biases of ±`margin` keep the inputs away from there.
        """
        state, rng = self.start(seed), np.random.default_rng(seed)
        arrays = self._by_name(state.weights)
        for name, array in arrays.items():
            array += 0.05 * rng.standard_normal(array.shape, np.float32)
            if name.endswith("mlp.up.bias"):
                array += np.resize([margin, -margin], len(array))
        weights = np.concatenate([array.ravel() for array in arrays.values()])
        return own_copy(state._replace(weights=weights))

    def step(self, states, step):
        """Each seed's next state and its loss. `states` is keyed by seed, and is used up."""
        batches = [self.data.batch(self.recipe.batch_size, seed, step) for seed in states]
        return dict(zip(states, self._trainer.steps(list(states.values()), batches), strict=True))

    def checkpoint(self, state, losses=()):
        mean, square = (optax.tree.get(state.optimiser, name) for name in ("mu", "nu"))
        found = {"losses": np.array(losses, np.float32)}
        for part, vector in {"weights": state.weights, "mean": mean, "square": square}.items():
            found |= {f"{part}.{name}": array for name, array in self._by_name(vector).items()}
        return found

    def history(self, seed, steps, margin=4):
        """A shaken model's checkpoint at each step from 0 to `steps`."""
        state, losses = self.shaken(seed, margin), []
        found = [self.checkpoint(state)]
        for step in range(steps):
            state, loss = self.step({seed: state}, step)[seed]
            losses.append(float(loss))
            found.append(self.checkpoint(state, losses))
        return found

    def gradient(self, checkpoint, seed):
        """On the batch that follows the checkpoint."""
        weights = [x.ravel() for name, x in checkpoint.items() if name.startswith("weights.")]
        batch = self.data.batch(self.recipe.batch_size, seed, len(checkpoint["losses"]))
        (load,) = self._trainer.loads([batch])
        return self._by_name(self._gradient(np.concatenate(weights), load)[1])

    def _by_name(self, vector):
        leaves = jax.tree.leaves_with_path(unflatten(self.plan, np.array(vector)))
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
