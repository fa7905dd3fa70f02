"""Moments: all that most measures need to know about two layers, whatever the number of rows.

Each row x becomes z = (x − shift, 1). The one product ZxᵀZy then holds the count,
the sums and the cross products. It adds up over batches, and
subtracting a block's share gives the moments of all the other rows. The shift is a typical row:
without it, a large offset would cancel away the digits that matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Float

from twinlens.errors import Undefined

View = Literal["columns", "geometry", "span", "directions"]
"""Which coordinates a measure needs. For a layer with more rows than features, the first three
are the same thing. A wider layer is first reduced to as many coordinates as it has rows:

- `columns`: the features themselves, never reduced.
- `geometry`: any coordinates that keep lengths and angles.
- `span`: any basis for the space of the centred columns.
- `directions`: `geometry`, with each row scaled to length 1.
"""

ONE, EXTRA = -2, -1  # the two columns that follow the features
RANK_TOLERANCE = 1e-10
"""Eigenvalues of a correlation matrix below this share of the largest are taken for rounding.
Layer norm's missing direction falls below it; trained keys have real directions at 3e-7."""

Matrix = Float[np.ndarray, "_ _"]


def squared_norm(matrix: np.ndarray) -> float:
    return float(np.vdot(matrix, matrix))


def rounding_in(sums: Matrix) -> Float[np.ndarray, " feature"]:
    """For each column, the scatter that subtracting from these sums may leave behind."""
    return np.asarray(1e-13 * np.diag(sums)[:ONE])


def principal_axes(scatter: Matrix) -> tuple[Float[np.ndarray, " rank"], Matrix]:
    """The eigenvalues that are more than rounding, largest first, and their vectors as columns."""
    values, vectors = np.linalg.eigh(scatter)
    real = np.flatnonzero(values > RANK_TOLERANCE * values[-1])[::-1]
    return values[real], vectors[:, real]


@dataclass(frozen=True)
class Frame:
    """How a view's coordinates z give back the layer's rows: x = shift + z·loadings."""

    shift: Float[np.ndarray, " feature"]
    loadings: Matrix | None = None

    def to_features(self, z: np.ndarray) -> np.ndarray:
        return z if self.loadings is None else z @ self.loadings


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's own moments. Each decomposition is made once, for every pair and measure."""

    name: str
    sums: Matrix
    frame: Frame
    noise: Float[np.ndarray, " feature"]
    """A scatter this small is only what subtracting a block left behind."""

    @property
    def n(self) -> int:
        return round(float(self.sums[ONE, ONE]))

    @cached_property
    def offset(self) -> Float[np.ndarray, " feature"]:
        """The mean of z."""
        return np.asarray(self.sums[ONE, :ONE] / self.n)

    @cached_property
    def mean(self) -> Float[np.ndarray, " feature"]:
        return np.asarray(self.frame.shift + self.frame.to_features(self.offset))

    @cached_property
    def varying(self) -> Bool[np.ndarray, " feature"]:
        """The columns that vary."""
        varying = np.diag(self.sums)[:ONE] - self.n * self.offset**2 > self.noise
        if not varying.any():
            raise Undefined(f"{self.name} is constant")
        return np.asarray(varying)

    @cached_property
    def scatter(self) -> Matrix:
        """XcᵀXc"""
        return centred(self.sums, self, self)

    @cached_property
    def variance(self) -> float:
        """‖Xc‖²"""
        return float(np.trace(self.scatter))

    @cached_property
    def column_norms(self) -> Float[np.ndarray, " feature"]:
        return np.asarray(np.sqrt(np.diag(self.scatter)))

    @cached_property
    def principal(self) -> tuple[Float[np.ndarray, " rank"], Matrix]:
        return principal_axes(self.scatter)

    @cached_property
    def whitener(self) -> Float[np.ndarray, "feature rank"]:
        """W such that Xc·W is an orthonormal basis for the centred columns.

        Rank is judged on the correlation matrix, so the units of a column do not matter.
        """
        inverse = np.divide(
            1, self.column_norms, out=np.zeros(len(self.varying)), where=self.varying
        )
        values, vectors = principal_axes(self.scatter * np.outer(inverse, inverse))
        return np.asarray(inverse[:, None] * vectors / np.sqrt(values))

    @property
    def rank(self) -> int:
        return int(self.whitener.shape[1])

    @cached_property
    def in_basis(self) -> Float[np.ndarray, "rank feature"]:
        """Each centred feature, written in that basis."""
        return self.frame.to_features(self.whitener.T @ self.scatter)


def centred(sums: Matrix, x: Layer, y: Layer) -> Matrix:
    product = np.outer(x.n * x.offset, y.offset)
    np.subtract(sums[:ONE, :ONE], product, out=product)
    product[~x.varying], product[:, ~y.varying] = 0, 0
    return np.asarray(product)


@dataclass(frozen=True, eq=False)
class Pair:
    """Two layers' joint moments in one view."""

    x: Layer
    y: Layer
    sums: Matrix

    @property
    def n(self) -> int:
        return self.x.n

    @cached_property
    def cross(self) -> Matrix:
        """XcᵀYc"""
        return centred(self.sums, self.x, self.y)

    @cached_property
    def nuclear_norm(self) -> float:
        """The sum of the singular values of XcᵀYc."""
        return float(np.linalg.svd(self.cross, compute_uv=False).sum())

    @cached_property
    def white_cross(self) -> Float[np.ndarray, "rank_x rank_y"]:
        """The product of the two orthonormal bases."""
        return np.asarray(self.x.whitener.T @ self.cross @ self.y.whitener)

    @cached_property
    def canonical(self) -> tuple[Matrix, Float[np.ndarray, " variate"], Matrix]:
        """The canonical correlations, between each side's variates as columns in its basis."""
        left, correlations, right = np.linalg.svd(self.white_cross, full_matrices=False)
        return left, np.minimum(correlations, 1), right.T

    def swapped(self) -> Self:
        """The other order, keeping the costly decomposition if it has been made."""
        other = type(self)(self.y, self.x, self.sums.T)
        made: dict[str, Any] = vars(self)
        if "canonical" in made:
            vars(other)["canonical"] = made["canonical"][::-1]
        return other


Moments = Mapping[View, Pair]
