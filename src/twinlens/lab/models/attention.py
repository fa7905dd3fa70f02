"""Attention: each token asks a question, and takes a blend of the answers that fit it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from twinlens.lab.models.blueprint import Blueprint, Positions
from twinlens.lab.models.layers import Initialiser, Linear
from twinlens.lab.models.positions import linear_bias, rotate
from twinlens.lab.models.tap import Tap
from twinlens.lab.models.tile import Tile

Heads = Float[Array, "row head position feature"]
QUERIES_AT_ONCE = 128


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
        tile: Tile,
        tap: Tap,
        *,
        causal: bool,
    ) -> Float[Array, "token width"]:
        queries = self._split(tap("query", self.query(x)), tile)
        keys = self._split(tap("key", self.key(source)), tile)
        values = self._split(tap("value", self.value(source)), tile)
        queries /= queries.shape[-1] ** 0.5
        if self.positions == "rotary":
            queries, keys = rotate(queries, tile.positions), rotate(keys, tile.positions)

        bias = jnp.where(tile.past() if causal else tile.same_sentence(), 0, -jnp.inf)[:, None]
        if self.positions == "alibi":
            bias += linear_bias(bias.shape[-1], self.heads)

        weights = jax.nn.softmax(queries @ keys.mT + bias)
        if (tapped := tap("attention", weights)) is weights:
            blended = _blend_quickly(queries, keys, values, bias, causal=causal)
        else:
            blended = tapped @ values
        return tap("attention_out", self.out(blended.swapaxes(1, 2).reshape(x.shape)))

    def _split(self, x: Float[Array, "token width"], tile: Tile) -> Heads:
        """Give each head its own slice of the features."""
        return x.reshape(*tile.inputs.shape, self.heads, -1).swapaxes(1, 2)


def _blend_quickly(
    queries: Heads, keys: Heads, values: Heads, bias: Array, *, causal: bool
) -> Heads:
    """`weights @ values` by a shorter way. Weights that nobody keeps are then never computed.

    A run of queries skips the keys that lie wholly in its future, and the softmax's division waits
    until after the product, where there are fewer numbers to divide.
    """
    length, blends = queries.shape[2], []
    size = QUERIES_AT_ONCE if causal else length
    for start in range(0, length, size):
        now, past = slice(start, start + size), slice(start + size)
        scores = queries[:, :, now] @ keys[:, :, past].mT + bias[:, :, now, past]
        odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        blends.append(odds @ values[:, :, past] / odds.sum(axis=-1, keepdims=True))
    return jnp.concatenate(blends, axis=2)
