"""Measures that compare the two layers' tables of distances between rows."""

import math
from functools import partial
from typing import Annotated, Literal

import numpy as np
import scipy

from twinlens.errors import BadRow, Undefined
from twinlens.lens.components import PairTable
from twinlens.lens.declarations import Only, Shortcuts
from twinlens.lens.measures.distances import (
    Activations,
    distinct_directions,
    squared_distance_triangle,
    standardised,
    unit_vector,
)
from twinlens.lens.measures.registry import SHAPE, measure
from twinlens.lens.stats.triangles import Triangle, reordered, triangle_rows

Method = Literal["spearman", "pearson", "kendall"]


def _double_centred(triangle: Triangle, n: int) -> np.ndarray:
    """H·K·H for a symmetric K with a zero diagonal, as a unit vector with the same dot products."""
    means = np.zeros(n)
    for i, values in triangle_rows(triangle, n):
        means[i] += values.sum() / n
        means[i + 1 :] += values / n
    means -= means.mean() / 2
    for i, values in triangle_rows(triangle, n):
        values -= means[i] + means[i + 1 :]
    return unit_vector(np.concatenate([triangle, -2 * means / math.sqrt(2)]))


def _rbf_kernel(
    x: Activations, *, bandwidth: Annotated[float, Only("above 0", lambda v: v > 0)] = 1.0
) -> np.ndarray:
    n, squared = len(x), squared_distance_triangle(x)
    # Sorted, all n² distances are the diagonal's n zeros, then each of the triangle's twice.
    middle = [(place - n) // 2 for place in ((n * n - 1) // 2, n * n // 2) if place >= n]
    median = np.partition(squared, middle)[middle].sum() / 2
    if median == 0:
        raise Undefined("most of its rows are identical, so the kernel has no width")
    # Centring removes any constant, so the kernel less 1 will do, and its diagonal is zero.
    return _double_centred(np.expm1(squared / (-2 * bandwidth**2 * median), out=squared), n)


_on_distances = partial(
    measure,
    needs="rows",
    symmetric=True,
    invariant_to=SHAPE,
    shortcuts=Shortcuts(reorder=reordered),
)


@_on_distances(range=(0, 1), source="Kornblith et al. 2019", prepare=_rbf_kernel)
def cka_rbf(x: np.ndarray, y: np.ndarray) -> float:
    """CKA with the kernel exp(−d²/2σ²), where σ is `bandwidth` times the median distance."""
    return float(x @ y)


def _distances(x: Activations) -> Triangle:
    squared = squared_distance_triangle(x)
    np.sqrt(squared, out=squared)
    return squared


def _centred_distances(x: Activations) -> np.ndarray:
    return _double_centred(_distances(x), len(x))


@_on_distances(range=(0, 1), source="Székely et al. 2007", prepare=_centred_distances)
def distance_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """The root of the cosine between the two double-centred tables of Euclidean distances."""
    return math.sqrt(max(0, x @ y))


def _correlation_distances(x: Activations, constant_rows: str) -> Triangle:
    """2 − 2r, where r is the correlation between two rows."""
    constant = np.ptp(x, axis=1) == 0
    if constant.any() and constant_rows == "refuse":
        fix = "remove it, or set constant_rows=zero to count its correlations as 0"
        raise BadRow(int(constant.argmax()), f"is constant, so it has no correlation; {fix}")
    centred = np.where(constant[:, None], 1, x - x.mean(axis=1, keepdims=True))
    triangle = squared_distance_triangle(distinct_directions(centred))
    for i, values in triangle_rows(triangle, len(x)):
        values[constant[i] | constant[i + 1 :]] = 2
    return triangle


def _dissimilarities(
    x: Activations,
    *,
    distance: Literal["correlation", "cosine", "euclidean", "manhattan"] = "correlation",
    method: Method = "spearman",
    constant_rows: Literal["refuse", "zero"] = "refuse",
) -> Triangle:
    if distance == "manhattan":
        triangle = scipy.spatial.distance.pdist(x, "cityblock")
    elif distance == "euclidean":
        triangle = _distances(x)
    elif distance == "cosine":  # between unit rows, d² is twice one minus the cosine
        triangle = squared_distance_triangle(distinct_directions(x))
    else:
        triangle = _correlation_distances(x, constant_rows)
    return standardised(triangle, method)


def _as_it_is(
    table: PairTable, rows: np.ndarray, *, distance: str, method: str, constant_rows: str
) -> Triangle | None:
    """Inner products are negated, unless a distance is asked for that follows from them."""
    if table.kind == "gram" and distance in ("cosine", "euclidean"):
        return None
    return standardised(table.dissimilarities(rows), method)


@measure(
    needs="rows",
    range=(-1, 1),
    symmetric=True,
    invariant_to=("permutation", "scaling"),
    source="Kriegeskorte et al. 2008",
    prepare=_dissimilarities,
    shortcuts=Shortcuts(reorder=reordered, from_table=_as_it_is),
)
def rsa(x: Triangle, y: Triangle, *, method: Method = "spearman") -> float:
    """The correlation between the two layers' dissimilarities, taking each pair of rows once.

    Kendall's is τ-b. With the default distance it is undefined if a row is constant. The ReSi
    benchmark counts such a row's correlations as 0, as `constant_rows="zero"` does.
    """
    return float(scipy.stats.kendalltau(x, y).statistic if method == "kendall" else x @ y)


@measure(
    needs="rows",
    range=(0, math.inf),
    direction="distance",
    symmetric=True,
    invariant_to=("permutation", "rotation", "translation"),
    source="Yin and Shen 2018",
    prepare=_distances,
    grows=1,
    shortcuts=Shortcuts(reorder=reordered),
)
def rsm_distance(x: Triangle, y: Triangle) -> float:
    """The spectral norm of the difference between the two tables of Euclidean distances."""
    difference = scipy.spatial.distance.squareform(x - y)
    if not (scale := np.linalg.norm(difference)):
        return 0.0
    difference /= scale
    start = np.random.default_rng(0).random(len(difference))
    largest = scipy.sparse.linalg.eigsh(difference, k=1, v0=start, return_eigenvectors=False)
    return float(scale * abs(largest[0]))
