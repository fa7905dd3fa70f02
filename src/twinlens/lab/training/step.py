"""One step of training: add up the gradient tile by tile, then let the optimiser move the
weights."""

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.compiling import compiled
from twinlens.lab.models.families import Model, build, skeleton
from twinlens.lab.models.tap import Tap, untapped
from twinlens.lab.models.tile import Tile
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import loss_weights, trained_rows
from twinlens.lab.training.dropout import Key, dropping
from twinlens.lab.training.packing import Shape, pack, training_shapes
from twinlens.lab.training.recipe import Recipe
from twinlens.lab.training.rounding import rounded

Loss = Float[Array, ""]
Vector = Float[Array, " weight"]
"""All of a model's arrays end to end, so that the optimiser is a few passes over one array."""

_ROOM = 2**14
"""A batch is sent in this many slots, or a power of two more, so that its shape rarely changes."""


class State(NamedTuple):
    weights: Vector
    optimiser: Any


class Load(NamedTuple):
    """A packed batch, as the compiled step takes it."""

    columns: Tile
    counts: Int[Array, " shape"]
    """How many tiles of each shape lie in the columns."""
    key: Any = None
    """For dropout."""


def loss(model: Model, tile: Tile, tap: Tap = untapped) -> Loss:
    """This tile's part of the batch's negative log-likelihood."""
    log_odds = jax.nn.log_softmax(model(tile, tap))
    truth = jax.nn.one_hot(tile.targets.ravel(), log_odds.shape[1])
    return -jnp.sum(tile.weights.reshape(-1, 1) * truth * log_odds)


def learning_rate(recipe: Recipe, step: Array) -> Array:
    """A straight rise to the peak at step w, then a fall as √(w/t). Steps count from 1."""
    progress = step / recipe.warmup_steps
    return recipe.learning_rate * jnp.minimum(progress, progress**-0.5)


def optimiser(recipe: Recipe) -> Any:
    def rate(updates_made: Array) -> Array:
        return learning_rate(recipe, updates_made + 1)

    if recipe.optimiser == "sgd":  # the decay joins the gradient, as in PyTorch's SGD
        decay = optax.add_decayed_weights(recipe.weight_decay)
        update = optax.chain(decay, optax.sgd(rate, momentum=recipe.momentum))
    else:
        update = optax.adamw(rate, b1=0.9, b2=0.999, eps=1e-7, weight_decay=recipe.weight_decay)
    return optax.chain(optax.clip_by_global_norm(recipe.clip_norm), update)


def flatten(model: Model) -> Vector:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(model)])


def unflatten(plan: Blueprint, weights: Any) -> Model:
    leaves, structure = jax.tree.flatten(skeleton(plan))
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = (
        weights[end - x.size : end].reshape(x.shape) for x, end in zip(leaves, ends, strict=True)
    )
    model: Model = jax.tree.unflatten(structure, parts)
    return model


class Trainer:
    """The compiled programs for one blueprint. Every seed shares them."""

    def __init__(self, plan: Blueprint, recipe: Recipe, *, large: bool) -> None:
        self.plan, self.recipe = plan, recipe
        self._shapes = training_shapes(plan, large=large)
        self._compiled = compiled(self._steps, donate_argnames="states")

    def start(self, seed: int) -> State:
        leaves = jax.tree.leaves(build(self.plan, seed))
        weights: Any = np.concatenate([np.ravel(np.asarray(leaf)) for leaf in leaves])
        layout = jax.eval_shape(optimiser(self.recipe).init, weights)
        blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), layout)
        return own_copy(State(weights, blank))

    def step(self, state: State, batch: Examples, key: Key | None = None) -> tuple[State, Loss]:
        """Train on one batch. The old state's memory is reused, so it must not be read again."""
        return self.steps([state], [batch], [key])[0]

    def steps(
        self, states: Sequence[State], batches: Sequence[Examples], keys: Sequence[Key | None] = ()
    ) -> list[tuple[State, Loss]]:
        """The same for several seeds at once, each on its own batch. Dropout needs the keys."""
        loads = self.loads(batches)
        if self.recipe.dropout:
            loads = [load._replace(key=key) for load, key in zip(loads, keys, strict=True)]
        return list(self._compiled(list(states), loads))

    def loads(self, batches: Sequence[Examples]) -> list[Load]:
        packs = []
        for batch in batches:
            asked = trained_rows(batch.scored, self.plan, self.recipe.on_all_rows)
            shares = loss_weights(batch, asked, self.recipe.loss_average)
            packs.append(pack(batch, self._shapes, shares, share_rows=self.plan.shares_rows))
        room = max(_ROOM, *(1 << len(packed.columns.inputs).bit_length() for packed in packs))

        def widened(column: Any) -> Any:
            return np.concatenate([column, np.zeros(room - len(column), column.dtype)])

        def counts(used: list[Shape]) -> Any:
            return np.array([used.count(shape) for shape in self._shapes], np.int32)

        return [Load(Tile(*map(widened, each.columns)), counts(each.shapes)) for each in packs]

    def gradient(self, weights: Vector, load: Load) -> tuple[Loss, Vector]:
        """The batch's loss and its gradient, added up over as many tiles as it has."""
        model = unflatten(self.plan, weights)
        if self.recipe.products == "bfloat16":
            model = rounded(model)
        # Left to itself, a GPU would round to TF32.
        precision = "tensorfloat32" if self.recipe.products == "tf32" else "highest"

        def add_tile(shape: Shape, first: Array, number: Array, total: Any) -> Any:
            at, size = first + number * prod(shape), prod(shape)
            slots = (jax.lax.dynamic_slice_in_dim(x, at, size).reshape(shape) for x in load.columns)
            tap = dropping(self.recipe.dropout, load.key, at) if self.recipe.dropout else untapped
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(model, Tile(*slots), tap))

        total, first = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, model)), jnp.int32(0)
        for shape, count in reversed(list(zip(self._shapes, load.counts, strict=True))):
            with jax.default_matmul_precision(precision):
                total = jax.lax.fori_loop(0, count, partial(add_tile, shape, first), total)
            first += count * prod(shape)
        return total[0], flatten(total[1])

    def update(self, state: State, gradient: Vector) -> State:
        changes, moments = optimiser(self.recipe).update(gradient, state.optimiser, state.weights)
        return State(optax.apply_updates(state.weights, changes), moments)

    def _steps(self, states: list[State], loads: list[Load]) -> list[tuple[State, Loss]]:
        def one(state: State, load: Load) -> tuple[State, Loss]:
            batch_loss, gradient = self.gradient(state.weights, load)
            return self.update(state, gradient), batch_loss

        if len(states) == 1:
            return [one(states[0], loads[0])]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *zip(states, loads, strict=True))
        results = jax.vmap(one)(*stacked)  # clipping is inside, so each seed has its own norm
        return [jax.tree.map(itemgetter(seed), results) for seed in range(len(states))]


def own_copy(state: State) -> State:
    """A step reuses its state's memory, so each array must have memory of its own."""
    copied: State = jax.device_put(state, may_alias=False)
    return copied


@cache
def trainer(plan: Blueprint, recipe: Recipe) -> Trainer:
    return Trainer(plan, recipe, large=jax.default_backend() != "cpu")
