"""One step of training: add up the gradient tile by tile, then let AdamW move the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from twinlens.dyck.language import Sentences
from twinlens.models.blueprint import Blueprint
from twinlens.models.families import Model, build, skeleton
from twinlens.models.tile import Tile
from twinlens.training.batches import loss_weights
from twinlens.training.packing import pack, training_shapes
from twinlens.training.recipe import Recipe

Leaves = list[Array]
"""A model's arrays as a plain list, which a compiled call unpacks far faster than a module."""


class State(NamedTuple):
    weights: Leaves
    optimiser: Any


def loss(model: Model, tile: Tile) -> Float[Array, ""]:
    """This tile's part of the batch's negative log-likelihood."""
    log_odds = jax.nn.log_softmax(model(tile))
    truth = jax.nn.one_hot(tile.targets.ravel(), log_odds.shape[1])
    return -jnp.sum(tile.weights.reshape(-1, 1) * truth * log_odds)


def learning_rate(recipe: Recipe, step: Array) -> Array:
    """A straight rise to the peak at step w, then a fall as √(w/t). Steps count from 1."""
    progress = step / recipe.warmup_steps
    return recipe.learning_rate * jnp.minimum(progress, progress**-0.5)


def optimiser(recipe: Recipe) -> Any:
    return optax.chain(
        optax.clip_by_global_norm(recipe.clip_norm),
        optax.adamw(
            lambda updates_made: learning_rate(recipe, updates_made + 1),
            b1=0.9,
            b2=0.999,
            eps=1e-7,
            weight_decay=recipe.weight_decay,
        ),
    )


@dataclass(frozen=True)
class Trainer:
    """The compiled programs for one blueprint. Every seed shares them."""

    plan: Blueprint
    recipe: Recipe
    assemble: Callable[[Leaves], Model]
    add_tile: Callable[[Leaves, tuple[Array, Leaves], Tile], tuple[Array, Leaves]]
    update: Callable[[State, Leaves], State]
    zeros: Callable[[Leaves], tuple[Array, Leaves]]

    def start(self, seed: int) -> State:
        weights = jax.tree.leaves(build(self.plan, seed))
        layout = jax.eval_shape(optimiser(self.recipe).init, weights)
        blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), layout)
        return State(weights, blank)

    def gradient(self, weights: Leaves, batch: Sentences) -> tuple[Float[Array, ""], Leaves]:
        """The batch's loss and its gradient."""
        # The encoder reads its targets, so only the masked ones are worth asking for.
        closers_only = self.plan.family == "encoder"
        shares = loss_weights(batch, self.recipe.loss_average, closers_only=closers_only)
        total = self.zeros(weights)
        for tile in pack(batch, self.plan.bracket_types, training_shapes(self.plan), shares).tiles:
            total = self.add_tile(weights, total, tile)
        return total

    def step(self, state: State, batch: Sentences) -> tuple[State, Float[Array, ""]]:
        """Train on one batch. The old state's memory is reused, so it must not be read again."""
        batch_loss, gradient = self.gradient(state.weights, batch)
        return self.update(state, gradient), batch_loss


@cache
def trainer(plan: Blueprint, recipe: Recipe) -> Trainer:
    assemble = partial(jax.tree.unflatten, jax.tree.structure(skeleton(plan)))

    def zeros(weights: Leaves) -> tuple[Array, Leaves]:
        return jnp.zeros(()), [jnp.zeros_like(leaf) for leaf in weights]

    def add_tile(weights: Leaves, total: tuple[Array, Leaves], tile: Tile) -> tuple[Array, Leaves]:
        part = jax.value_and_grad(lambda leaves: loss(assemble(leaves), tile))(weights)
        return total[0] + part[0], jax.tree.map(jnp.add, total[1], part[1])

    def update(state: State, gradient: Leaves) -> State:
        changes, moments = optimiser(recipe).update(gradient, state.optimiser, state.weights)
        return State(optax.apply_updates(state.weights, changes), moments)

    return Trainer(
        plan,
        recipe,
        assemble,
        add_tile=jax.jit(add_tile, donate_argnames="total"),
        update=jax.jit(update, donate_argnames="state"),
        zeros=jax.jit(zeros),
    )
