"""Dropout, as a tap: on the embedding, and on whatever a layer hands on (Vaswani et al. 2017)."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from twinlens.lab.models.tap import Tap

DROPPED = ("embedding", "attention_out", "mlp_out", "hidden")
"""The endings of the activations' names."""

Key = UInt32[np.ndarray, "2"]


def key_at(seed: int, step: int) -> Key:
    """A step's masks depend on nothing else, so resuming is exact."""
    return np.array([seed, step], np.uint32)


def dropping(rate: float, key: Array, first_slot: Array) -> Tap:
    """The tap for the tile that begins at that slot."""
    own = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), first_slot)

    def tap(name: str, x: Array) -> Array:
        if not name.endswith(DROPPED):
            return x
        kept = jax.random.bernoulli(
            jax.random.fold_in(own, zlib.crc32(name.encode())), 1 - rate, x.shape
        )
        return jnp.where(kept, x / (1 - rate), 0)

    return tap
