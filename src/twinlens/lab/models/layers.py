"""The parts that treat every token alone, and how their weights start."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

EPSILON = 1e-5
_SPREAD_AFTER_CUT = 0.87962566103423978  # of a unit normal cut at ±2


@dataclass(frozen=True)
class Initialiser:
    """Draws weights as Haiku's Transformer example does.

    It uses NumPy because JAX's normal draws differ from one version of JAX to the next.
    """

    rng: np.random.Generator
    layers: int

    def table(self, rows: int, width: int) -> Float[Array, "vocab width"]:
        return self._cut_normal((rows, width), sigma=0.02)

    def matrix(self, inputs: int, outputs: int) -> Float[Array, "output input"]:
        """Weights of variance 2 / (layers · inputs)."""
        spread = (2 / (self.layers * inputs)) ** 0.5
        return self._cut_normal((outputs, inputs), sigma=spread / _SPREAD_AFTER_CUT)

    def _cut_normal(self, shape: tuple[int, int], sigma: float) -> Array:
        values = self.rng.standard_normal(shape)
        while (outside := np.abs(values) > 2).any():
            values[outside] = self.rng.standard_normal(outside.sum())
        return jnp.asarray((sigma * values).astype(np.float32))


def filled(size: int, value: float) -> Float[Array, " width"]:
    return jnp.asarray(np.full(size, value, np.float32))


class Linear(eqx.Module):
    """y = W·x + b"""

    weight: Float[Array, "output input"]
    bias: Float[Array, " output"]

    def __init__(self, inputs: int, outputs: int, init: Initialiser) -> None:
        self.weight, self.bias = init.matrix(inputs, outputs), filled(outputs, 0)

    def __call__(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        return x @ self.weight.T + self.bias


class LayerNorm(eqx.Module):
    """y = γ · (x − mean) / √(variance + ε) + β, over each token's own features."""

    scale: Float[Array, " width"]
    shift: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.scale, self.shift = filled(width, 1), filled(width, 0)

    def __call__(self, x: Float[Array, "token width"]) -> Float[Array, "token width"]:
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return self.scale * centred * jax.lax.rsqrt(variance + EPSILON) + self.shift


class FeedForward(eqx.Module):
    """y = W₂·max(0, W₁·x + b₁) + b₂"""

    up: Linear
    down: Linear

    def __init__(self, width: int, ratio: int, init: Initialiser) -> None:
        self.up, self.down = Linear(width, ratio * width, init), Linear(ratio * width, width, init)

    def __call__(self, x: Float[Array, "token width"]) -> Float[Array, "token width"]:
        return self.down(jax.nn.relu(self.up(x)))
