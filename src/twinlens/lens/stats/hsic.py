"""HSIC, from which CKA is made: the inner product of two layers' kernels K = XXᵀ and L = YYᵀ.

The biased HSIC centres each kernel first. The unbiased one drops every pair of rows from one group,
and takes from each kernel its least-squares fit by aᵢ + aⱼ over the pairs that remain. Between
unrelated layers its mean is then 0, whatever the groups' sizes. With one row in each group it is
that of Song et al. (2012).

Both follow from ⟨K, L⟩ and the kernels' row sums. Everything here is for all pairs of layers and
for several *variants* at once, such as all the rows and the rows without each block. It is written
on the array API and branches on no value, so it also runs on a device and has a gradient.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from twinlens.lens.stats.devices import Array

FEWEST_GROUPS = 4


class Hsic(NamedTuple):
    """Between two layers, and of each with itself. Their common factor is left out."""

    xy: Array
    xx: Array
    yy: Array


def gram(x: Array) -> Array:
    """The inner products of the vectors along the last axis."""
    return x @ x.mT


def kernel_products(layers: Sequence[Array]) -> Array:
    """⟨K, L⟩ within each group, as groups × layers × layers, from groups × rows × features."""
    xp, (groups, rows, _) = array_namespace(*layers), layers[0].shape
    if rows == 1:
        lengths = xp.concat([xp.vecdot(x, x) for x in layers], axis=1)
        return lengths[:, :, None] * lengths[:, None, :]
    if rows <= max(256, *(x.shape[2] for x in layers)):
        return gram(xp.stack([xp.reshape(gram(x), (groups, -1)) for x in layers], axis=1))
    squares = [[xp.sum((x.mT @ y) ** 2, axis=(1, 2)) for y in layers] for x in layers]
    return xp.stack([xp.stack(row, axis=1) for row in squares], axis=1)


class RowSums:
    """What the kernels' row sums take away from ⟨K, L⟩. They are added a few groups at a time.

    With r each row's sum over the other groups, the fit by aᵢ + aⱼ takes away 2·rᵀM⁻¹r, where
    M = diag(rows − the size of the row's group) + [the rows are in different groups]. M is made of
    a diagonal and blocks of ones, so its inverse has a closed form.
    """

    def __init__(self, rows: np.ndarray, dtype: Any) -> None:
        """`rows` is how many each variant keeps. The pieces' results are added up in `dtype`."""
        self._rows, self._dtype = rows.astype(float), dtype
        self._squares: Array = 0  # of the sums over all rows
        self._total: Array = 0
        self._fit: Array = 0
        self._common: Array = 0
        self._denominator = np.ones(len(rows))
        # The closed form has a removable pole where one group is exactly half of the rows.
        self._half: Array = 0
        self._has_half = np.zeros(len(rows), bool)

    def add(self, pieces: Iterable[tuple[Array, Array]], kept: np.ndarray, size: int) -> None:
        """Groups of one size. `kept` is variants × groups.

        A piece is some rows of each group. It has their sums over all that each variant keeps, as
        variants × layers × groups × rows; and over their own group, without the first axis.
        """
        outside, gap = np.maximum(self._rows - size, 1), self._rows - 2 * size
        inverse = np.divide(1, gap, out=np.zeros_like(gap), where=gap != 0)
        by_group: Array = 0
        for sums, own in pieces:
            xp, flat = array_namespace(sums), (*sums.shape[:2], -1)
            exact, mask = partial(_as, self._dtype), like(sums, kept[:, None, :, None])
            everyone, others = xp.reshape(sums * mask, flat), (sums - own) * mask
            self._squares = self._squares + exact(gram(everyone))
            self._total = self._total + exact(xp.sum(everyone, axis=2, keepdims=True))
            of_rows = exact(gram(xp.reshape(others, flat)))
            self._fit = self._fit + _each(1 / outside, of_rows)
            by_group = by_group + _sum_of_last(others)
        of_groups = exact(gram(by_group)) if size > 1 else of_rows
        self._fit = self._fit + _each((inverse - 1 / outside) / size, of_groups)
        total = exact(xp.sum(by_group, axis=2, keepdims=True))
        self._common = self._common + _each(inverse, total)
        self._denominator += kept.sum(axis=1) * size * inverse
        self._half = self._half + _each(gap == 0, total)
        self._has_half |= (gap == 0) & kept.any(axis=1)

    def biased(self, products: Array) -> Array:
        """From ⟨K, L⟩ over all pairs of rows, as variants × layers × layers."""
        rows = np.maximum(self._rows, 1)
        return products - _each(2 / rows, self._squares) + _each(rows**-2, gram(self._total))

    def unbiased(self, products: Array) -> Array:
        """From ⟨K, L⟩ over the pairs of rows from different groups."""
        common, half, size = self._common, self._half, np.maximum(self._rows, 1) / 2
        usual = ~self._has_half & (self._denominator != 0)
        weight = np.divide(1, self._denominator, out=np.zeros_like(size), where=usual)
        at_pole = _each(self._denominator / size, gram(half)) - common @ half.mT - half @ common.mT
        return products - 2 * (self._fit - _each(weight, gram(common)) + _each(1 / size, at_pole))


def _sum_of_last(x: Array) -> Array:
    """As a product, which is much the quicker along a short axis."""
    xp, length = array_namespace(x), x.shape[-1]
    return xp.reshape(xp.reshape(x, (-1, length)) @ like(x, np.ones(length)), x.shape[:-1])


def _as(dtype: Any, x: Array) -> Array:
    return array_namespace(x).astype(x, dtype)


def like(x: Array, values: np.ndarray) -> Array:
    return array_namespace(x).asarray(values.astype(float), dtype=x.dtype, device=device(x))


def _each(factors: np.ndarray, x: Array) -> Array:
    """Multiply each variant by its own factor."""
    return x * like(x, factors[:, None, None])
