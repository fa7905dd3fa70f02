"""What several kernels share: addressing, the matrix product and the layer norm."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

jit: Callable[[Callable[..., Any]], Any] = triton.jit  # Triton declares no types of its own


@jit
def at(rows: Block, columns: Block, STRIDE: tl.constexpr) -> Block:
    """The offsets of a block of a matrix whose rows are `STRIDE` long."""
    return rows[:, None] * STRIDE + columns[None, :]


@jit
def standardise(x: Block, WIDTH: tl.constexpr) -> Any:
    """Each row at mean 0 and variance 1, and the gain 1/√(variance + ε) that made it so."""
    centred = x - (tl.sum(x, 1) / WIDTH)[:, None]
    gain = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + 1e-5)[:, None]
    return centred * gain, gain


@jit
def product(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    rows: Block,
    columns: Block,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    BACK: tl.constexpr,
) -> Block:
    """A block of X·Wᵀ, or of X·W on the way `BACK`. X has `INNER` columns."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for first in range(0, INNER, BLOCK_INNER):
        inner = first + tl.arange(0, BLOCK_INNER)
        if BACK:
            weight = tl.load(weight_ptr + at(inner, columns, COLUMNS))
        else:
            weight = tl.trans(tl.load(weight_ptr + at(columns, inner, INNER)))
        total = tl.dot(tl.load(x_ptr + at(rows, inner, INNER)), weight, total)
    return total
