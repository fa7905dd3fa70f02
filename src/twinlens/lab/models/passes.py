"""Three compiled ways to study a model, each a different tap: record, patch, differentiate."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.compiling import compiled
from twinlens.lab.models.families import Model, skeleton
from twinlens.lab.models.tap import Recorder, Tap, is_attention
from twinlens.lab.models.tile import Tile

SCORES = "scores"
Keep = Literal["scores", "layers", "attention"]


class Parts(NamedTuple):
    """A model's arrays as a plain list, which a compiled call unpacks far faster than a module."""

    weights: list[Array]
    structure: Any

    @staticmethod
    def of(model: Model) -> "Parts":
        weights, structure = jax.tree.flatten(model)
        return Parts(weights, _Structure(structure))

    def __call__(self, tile: Tile, tap: Tap) -> Float[Array, "token vocab"]:
        model: Model = jax.tree.unflatten(self.structure.tree, self.weights)
        with jax.default_matmul_precision("highest"):  # or a GPU would round products to TF32
            return model(tile, tap)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Structure:
    tree: Any


@cache
def shapes(plan: Blueprint) -> dict[str, tuple[int, ...]]:
    """Every activation's name, in forward order, and its shape for two tokens."""
    found = {}

    def note(name: str, x: Array) -> Array:
        found[name] = x.shape
        return x

    tile = Tile(*np.zeros((len(Tile._fields), 1, 2), np.int32))
    jax.eval_shape(lambda model, tile: model(tile, note), skeleton(plan), tile)
    return found


def _record(model: Parts, tile: Tile, *, attention: bool = False) -> dict[str, Array]:
    """The activations and `SCORES`; or else the attention weights, as tokens × heads × slots."""
    recorded = Recorder()
    recorded[SCORES] = model(tile, recorded)
    return _of_one_kind(recorded, attention=attention)


def _of_one_kind(recorded: Recorder, *, attention: bool) -> dict[str, Array]:
    return {
        name: x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) if attention else x
        for name, x in recorded.items()
        if is_attention(name) == attention
    }


record = compiled(_record, static_argnames="attention")


def _patch(
    model: Parts,
    tile: Tile,
    patches: list[tuple[int, Array]],
    *,
    keep: Keep,
) -> dict[str, Array]:
    """The `SCORES` alone, or what `record` gives, with some activations replaced. Each is given by
    its number, so one program serves all that have its shape."""
    recorded = Recorder()

    def replace(name: str, x: Array) -> Array:
        for which, values in patches:
            if x.shape == values.shape:
                x = jnp.where(which == len(recorded), values, x)
        return recorded(name, x)

    recorded[SCORES] = model(tile, replace)
    if keep == "scores":
        return {SCORES: recorded[SCORES]}
    return _of_one_kind(recorded, attention=keep == "attention")


patch = compiled(_patch, static_argnames="keep")


@compiled
def slopes(
    model: Parts, tile: Tile, draws: Float[Array, " token"], asked: Float[Array, " token"]
) -> dict[str, Array]:
    """The gradient at each activation of Σ log p(t), for tokens t drawn from p where `asked`."""

    def log_probability(nudges: dict[str, Array]) -> Array:
        logs = jax.nn.log_softmax(
            model(tile, lambda name, x: x + nudges[name] if name in nudges else x)
        )
        below = jnp.exp(logs).cumsum(axis=1)[:, :-1] < draws[:, None]
        return jnp.sum(asked[:, None] * jax.nn.one_hot(below.sum(axis=1), logs.shape[1]) * logs)

    layout = jax.eval_shape(_record, model, tile)
    zeros = {name: jnp.zeros(x.shape) for name, x in layout.items() if name != SCORES}
    gradient: dict[str, Array] = jax.grad(log_probability)(zeros)
    return gradient
