"""Small models of every kind, and the obvious way of laying sentences out for them."""

import jax
import numpy as np

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.families import build
from twinlens.lab.models.tile import Tile
from twinlens.lab.tasks.dyck.task import DyckData, DyckTask

TYPES = 4


def dyck(types=TYPES, depth=4, deep=6, max_length=32):
    sizes = {"train_sentences": 1, "eval_sentences": 1, "seed": 0, "max_length": max_length}
    return DyckTask(DyckData(bracket_types=types, max_depth=depth, deep_max_depth=deep, **sizes))


def plan(family="decoder", width=8, max_length=32, **settings):
    return Blueprint(family, width, 2 * TYPES + 2, max_length, **settings)


PLANS = {
    "decoder": plan(),
    "encoder": plan("encoder", layers=1, heads=2),
    "encoder_decoder": plan("encoder_decoder", layers=1, heads=2, norm="after"),
    "rnn": plan("rnn"),
    "lstm": plan("lstm", layers=1, tied_embeddings=False),
    "alibi": plan(layers=1, heads=2, positions="alibi"),
    "rotary": plan(layers=1, heads=2, positions="rotary"),
    "sinusoidal": plan(layers=1, positions="sinusoidal"),
}


def shaken(blueprint):
    """A model in which no bias is 0 and no scale is 1, so that forgetting one shows."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jax.device_put(np.asarray(x) + 0.2 * rng.standard_normal(x.shape, np.float32)),
        build(blueprint, seed=0),
    )


def padded(sentences, length):
    """One sentence to a row, with a weight of 1 on each real slot."""
    inputs, targets, weights = np.zeros((3, len(sentences), length), np.int32)
    for row, brackets in enumerate(sentences):
        count = len(brackets) + 1
        inputs[row, :count], targets[row, :count] = [0, *brackets], [*brackets, 2 * TYPES + 1]
        weights[row, :count] = 1
    positions = np.tile(np.arange(length, dtype=np.int32), (len(sentences), 1))
    shares, closers = weights.astype(np.float32), (targets % 2 == 0) & (weights > 0)
    return jax.device_put(Tile(inputs, targets, positions, weights - 1, shares, closers))
