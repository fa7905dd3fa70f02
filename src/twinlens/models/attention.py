"""Attention: each token asks a question, and takes a blend of the answers that fit it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from twinlens.models.blueprint import Blueprint, Positions
from twinlens.models.layers import Initialiser, Linear
from twinlens.models.positions import linear_bias, rotate
from twinlens.models.tap import Tap
from twinlens.models.tile import Tile


class Attention(eqx.Module):
    """softmax(Q·Kᵀ / √d)·V for each head, side by side, then one more linear map.

    Queries come from `x`, and keys and values from `source`. In self-attention the two are the
    same; in cross-attention the source is the encoder's output.
    """

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    heads: int = eqx.field(static=True)
    positions: Positions = eqx.field(static=True)

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        self.query, self.key, self.value, self.out = (
            Linear(plan.width, plan.width, init) for _ in range(4)
        )
        self.heads, self.positions = plan.heads, plan.positions

    def __call__(
        self,
        x: Float[Array, "token width"],
        source: Float[Array, "token width"],
        visible: Bool[Array, "row position position"],
        tile: Tile,
        tap: Tap,
    ) -> Float[Array, "token width"]:
        queries = self._split(tap("query", self.query(x)), tile)
        keys = self._split(tap("key", self.key(source)), tile)
        values = self._split(tap("value", self.value(source)), tile)
        if self.positions == "rotary":
            queries, keys = rotate(queries, tile.positions), rotate(keys, tile.positions)

        scores = (queries / queries.shape[-1] ** 0.5) @ keys.mT
        if self.positions == "alibi":
            scores += linear_bias(scores.shape[-1], self.heads)
        weights = tap("attention", jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)))

        blended = (weights @ values).swapaxes(1, 2).reshape(x.shape)
        return tap("attention_out", self.out(blended))

    def _split(
        self, x: Float[Array, "token width"], tile: Tile
    ) -> Float[Array, "row head position feature"]:
        """Give each head its own slice of the features."""
        return x.reshape(*tile.inputs.shape, self.heads, -1).swapaxes(1, 2)
