"""A network of your own: a GRU. From this folder, run:

twinlens study quick --out runs/gru --set 'models.architectures=[decoder,own_network.GRU]'
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class GRU(eqx.Module):
    embedding: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    readout: eqx.nn.Linear

    def __init__(self, vocabulary: int, width: int, max_length: int, *, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.embedding = eqx.nn.Embedding(vocabulary, width, key=keys[0])
        self.cell = eqx.nn.GRUCell(width, 2 * width, key=keys[1])
        self.readout = eqx.nn.Linear(2 * width, vocabulary, key=keys[2])

    def __call__(self, tokens: Array, tap: Callable[[str, Array], Array]) -> Array:
        """From one example's tokens to each position's scores for the token that comes next."""

        def step(state: Array, x: Array) -> tuple[Array, Array]:
            state = self.cell(x, state)
            return state, state

        x = tap("embedding", jax.vmap(self.embedding)(tokens))
        _, states = jax.lax.scan(step, jnp.zeros(self.cell.hidden_size), x)
        return jax.vmap(self.readout)(tap("final", states))
