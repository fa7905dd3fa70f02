"""Attention cannot see order by itself. These are the fixed ways of telling it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def _angles(positions: Int[Array, "*slot"], pairs: int, width: int) -> Float[Array, "*slot pair"]:
    """θ(p, i) = p / 10000^(2i / width): a clock with one hand for each pair of features."""
    return positions[..., None] * (10_000.0 ** (-2 * np.arange(pairs) / width)).astype(np.float32)


def sinusoids(positions: Int[Array, " token"], width: int) -> Float[Array, "token width"]:
    """Features 2i and 2i + 1 are sin θ(p, i) and cos θ(p, i) (Vaswani et al. 2017)."""
    angles = _angles(positions, (width + 1) // 2, width)
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return waves.reshape(len(positions), -1)[:, :width]


def rotate(
    x: Float[Array, "row head position feature"], positions: Int[Array, "row position"]
) -> Float[Array, "row head position feature"]:
    """Turn each pair of features by θ(p, i), so a query·key sees only the gap (Su et al. 2021)."""
    first, second = jnp.split(x, 2, axis=-1)
    angles = _angles(positions[:, None], first.shape[-1], x.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def linear_bias(length: int, heads: int) -> Float[Array, "head position position"]:
    """ALiBi: head h of H loses 2^(−8h/H) for each step between two slots (Press et al. 2022)."""
    slopes = (2.0 ** (-8 * np.arange(1, heads + 1) / heads)).astype(np.float32)
    slot = jnp.arange(length)
    return -jnp.abs(slot[:, None] - slot[None, :]) * slopes[:, None, None]
