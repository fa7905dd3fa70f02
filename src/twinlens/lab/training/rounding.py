"""Opt-in bfloat16: the linear layers' products take rounded factors, and add up in float32.

Weights, attention and the optimiser stay in float32. The factors are rounded here, by hand,
because XLA on a CPU ignores a request for lower precision.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from twinlens.lab.models.families import Model
from twinlens.lab.models.layers import Linear


def _dot(a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _product(x: Array, weight: Array) -> Array:
    return _dot(x, weight.T)


_product.defvjp(
    lambda x, weight: (_product(x, weight), (x, weight)),
    lambda kept, slope: (_dot(slope, kept[1]), _dot(slope.T, kept[0])),
)


class _Rounded(eqx.Module):
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return _product(x, self.weight) + self.bias


def rounded(model: Model) -> Model:
    def swap(part: Any) -> Any:
        return _Rounded(part.weight, part.bias) if isinstance(part, Linear) else part

    swapped: Model = jax.tree.map(swap, model, is_leaf=lambda part: isinstance(part, Linear))
    return swapped
