"""The solution of Yao et al. (2021), written by hand into the weights of an ordinary decoder.

Layer 1 works out the depth. Layer 2 attends to the latest opener at that depth, which is the one
still open, and copies its type.

The stream holds each quantity times `TINY`. Its variance is then lost beside ε, so layer norm
only subtracts the mean and rescales. One coordinate stays zero, and reading a quantity as its
difference from that coordinate puts the mean back.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from twinlens.lab.models.blueprint import START, Blueprint
from twinlens.lab.models.layers import EPSILON, Initialiser
from twinlens.lab.models.transformers import Decoder
from twinlens.lab.tasks.dyck.language import CLOSERS, end_token

TINY = 2.0**-30
RECENCY = 8.0  # the attention score gained by being one position later
CERTAINTY = 30.0  # how far below the right closer the others score


class Stream:
    """Where each quantity lives in the residual stream."""

    def __init__(self, types: int, max_depth: int) -> None:
        self.types, depths = types, max_depth + 1
        self.zero, self.one, self.position = 0, 1, 2
        self.step, self.is_start, self.is_opener = 3, 4, 5  # `step` is +1 to open, −1 to close
        self.mean_step, self.mean_start = 6, 7
        self.own_type, self.open_type, self.depth = np.split(
            8 + np.arange(2 * types + depths), [types, 2 * types]
        )


def construct(plan: Blueprint, types: int, max_depth: int) -> Decoder:
    plan = replace(plan, tied_embeddings=False)
    shell = Decoder(plan, Initialiser(np.random.default_rng(0), plan.layers))
    model = jax.tree.map(lambda weights: np.zeros(weights.shape), shell)  # NumPy, to write into
    at, (first, second) = Stream(types, max_depth), model.stack.blocks

    _embed(model.embedding, at, plan)
    _count_depth(first, at, plan)
    _find_opener(second.attention, at, plan)
    _predict(model.embedding.readout, at)

    model.stack.final_norm.scale[:] = EPSILON**0.5 / TINY
    readers = [model.embedding.readout]
    writers = [model.embedding.tokens, model.embedding.places]
    for block in (first, second):
        head = block.attention
        block.attention_norm.scale[:] = block.mlp_norm.scale[:] = EPSILON**0.5 / TINY
        readers += [layer.weight for layer in (head.query, head.key, head.value, block.mlp.up)]
        writers += [head.out.weight, block.mlp.down.weight]
    for weights in readers:
        weights[:, at.zero] = -weights.sum(axis=1)
    for weights in writers:
        weights *= TINY
    built: Decoder = jax.tree.map(lambda weights: jax.device_put(weights.astype("float32")), model)
    return built


def _embed(embedding: Any, at: Stream, plan: Blueprint) -> None:
    tokens, openers = embedding.tokens, 1 + 2 * np.arange(at.types)
    tokens[:, at.one] = 1
    tokens[START, [at.is_start, at.is_opener]] = 1  # the start stands in for an opener at depth 0
    tokens[openers, at.is_opener] = tokens[openers, at.step] = tokens[openers, at.own_type] = 1
    tokens[CLOSERS, at.step] = -1
    embedding.places[:, at.position] = np.arange(plan.max_length) / plan.max_length


def _count_depth(block: Any, at: Stream, plan: Blueprint) -> None:
    """With no queries or keys, attention averages the n tokens so far, giving depth/n and 1/n.

    The MLP cannot divide, but the sign of depth/n − (j − ½)/n says whether the depth is at least
    j. Two ReLUs make that a step from 0 to 1, and two neighbouring steps mark the depth itself.
    """
    head, mlp = block.attention, block.mlp
    head.value.weight[[0, 1], [at.step, at.is_start]] = 1
    head.out.weight[[at.mean_step, at.mean_start], [0, 1]] = 1

    steep = 4 * plan.max_length  # ½/n becomes at least 2, so every step is complete
    for depth, coordinate in enumerate(at.depth):
        units = [2 * depth, 2 * depth + 1]
        mlp.up.weight[units, at.mean_step] = steep
        mlp.up.weight[units, at.mean_start] = -steep * (depth - 0.5)
        mlp.up.bias[units] = 0, -1
        mlp.down.weight[coordinate, units] = 1, -1
        if depth:
            mlp.down.weight[coordinate - 1, units] = -1, 1


def _find_opener(head: Any, at: Stream, plan: Blueprint) -> None:
    """Being an opener and being at my depth each outweigh any position; recency breaks the tie."""
    latest = RECENCY * plan.max_length * plan.width**0.5  # attention divides by √width
    head.query.weight[at.depth, at.depth] = 2 * latest
    head.query.weight[[at.is_opener, at.position], at.one] = 2 * latest, latest
    for quantity in (at.depth, at.is_opener, at.position):
        head.key.weight[quantity, quantity] = 1
    head.value.weight[at.own_type, at.own_type] = head.out.weight[at.open_type, at.own_type] = 1


def _predict(readout: Any, at: Stream) -> None:
    """Half the odds go to the openers, and half to the right closer, or to the end at depth 0."""
    closers, end = 2 + 2 * np.arange(at.types), end_token(at.types)
    readout[:, at.one] = -CERTAINTY
    readout[closers - 1, at.one] = -np.log(at.types)
    readout[closers, at.open_type] = readout[end, at.depth[0]] = CERTAINTY
