"""Measures of how far two layers' columns span the same space. ρ are the canonical correlations.

Dead and duplicated columns add nothing to a span, so they change none of these scores.
"""

import math
from functools import partial
from typing import Annotated

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Only, Shortcuts
from twinlens.lens.measures.registry import SHAPE, SPAN, measure
from twinlens.lens.stats.moments import Layer, Matrix, Moments, Pair, squared_norm


def _require_room(*layers: Layer) -> None:
    for layer in layers:
        if layer.rank >= layer.n - 1:
            raise _too_few_rows(layer)


def _too_few_rows(layer: Layer) -> Undefined:
    return Undefined(
        f"{layer.name} can fit any {layer.n:,} rows exactly, so every canonical correlation "
        "would be 1; use more rows than features, or cka_debiased"
    )


def _span(moments: Moments) -> Pair:
    pair = moments["span"]
    _require_room(pair.x, pair.y)
    return pair


_on_spans = partial(measure, needs="moments", range=(0, 1), views=("span",))


@_on_spans(symmetric=True, invariant_to=SPAN, source="Hotelling 1936")
def cca(moments: Moments) -> float:
    """The mean canonical correlation, over the smaller rank."""
    return float(_span(moments).canonical[1].mean())


@_on_spans(symmetric=True, invariant_to=SPAN, source="Yanai 1974")
def cca_r2(moments: Moments) -> float:
    """The mean squared canonical correlation, over the smaller rank."""
    pair = _span(moments)
    return squared_norm(pair.white_cross) / min(pair.x.rank, pair.y.rank)


@measure(
    needs="moments", range=(0, 1), symmetric=True, invariant_to=SHAPE, source="Raghu et al. 2017"
)
def svcca(
    moments: Moments,
    *,
    variance: Annotated[float, Only("above 0 and at most 1", lambda v: 0 < v <= 1)] = 0.99,
) -> float:
    """`cca` of the principal components that hold most of each side's variance."""
    pair = moments["geometry"]
    x, y = (_leading_components(layer, variance) for layer in (pair.x, pair.y))
    for layer in (pair.x, pair.y):
        # Dropping components rescues a wide layer only if the two sets are not forced to overlap.
        if len(layer.principal[0]) >= pair.n - 1 and x.shape[1] + y.shape[1] > pair.n - 1:
            raise _too_few_rows(layer)
    return float(np.linalg.svd(x.T @ pair.cross @ y, compute_uv=False).mean())


def _leading_components(layer: Layer, share: float) -> Matrix:
    """The map to the fewest whitened components that hold this share of the variance."""
    values, vectors = layer.principal
    count = np.searchsorted(np.cumsum(values) / values.sum(), share) + 1
    return np.asarray(vectors[:, :count] / np.sqrt(values[:count]))


@_on_spans(
    invariant_to=("permutation", "scaling", "translation"),
    source="Morcos et al. 2018",
    shortcuts=Shortcuts(no_interval="its weights are too unstable"),
)
def pwcca(moments: Moments) -> float:
    """Σ αᵢρᵢ, where αᵢ is how much of X's columns lies along its i-th canonical variate.

    αᵢ ∝ Σⱼ |⟨hᵢ, xⱼ⟩|. The weights always come from X; Morcos et al.'s code takes them from the
    narrower side, so there the order of the arguments matters only between equal widths.
    """
    pair = _span(moments)
    variates, correlations, _ = pair.canonical
    weights = np.abs(variates.T @ pair.x.in_basis).sum(axis=1)
    return float(weights @ correlations / weights.sum())


@_on_spans(invariant_to=SHAPE, source="Kornblith et al. 2019")
def regression_r2(moments: Moments) -> float:
    """The share of X's variance that a linear map from Y explains."""
    pair = moments["span"]
    _require_room(pair.y)
    return squared_norm(pair.white_cross.T @ pair.x.in_basis) / squared_norm(pair.x.in_basis)


@measure(
    needs="moments",
    range=(0, math.inf),
    direction="distance",
    symmetric=True,
    invariant_to=SPAN,
    source="Boix-Adserà et al. 2022",
    views=("span", "geometry"),
)
def gulp_distance(
    moments: Moments, *, ridge: Annotated[float, Only("0 or more", lambda v: v >= 0)] = 0.0
) -> float:
    """How far ridge regressions on the two layers can differ; with no ridge, √(ranks − 2Σρ²).

    The ridge λ applies after each layer is scaled so that its rows' mean squared length is 1.
    """
    if ridge == 0:
        pair = _span(moments)
        return math.sqrt(max(0, pair.x.rank + pair.y.rank - 2 * squared_norm(pair.white_cross)))
    pair = moments["geometry"]
    x, y = (
        layer.principal[1] / np.sqrt(layer.principal[0] + ridge * layer.variance)
        for layer in (pair.x, pair.y)
    )
    own = squared_norm(x.T @ pair.x.scatter @ x) + squared_norm(y.T @ pair.y.scatter @ y)
    return math.sqrt(max(0, own - 2 * squared_norm(x.T @ pair.cross @ y)))


@_on_spans(
    symmetric=True,
    invariant_to=("permutation", "rotation", "linear", "scaling"),
    source="May et al. 2019",
    shortcuts=Shortcuts(needs_features=lambda options: True),
)
def eigenspace_overlap(moments: Moments) -> float:
    """‖UxᵀUy‖² over the larger width, where U is an orthonormal basis of the uncentred columns.

    It divides by width, not rank, so a layer with dead columns scores below 1 against itself.
    """
    pair = _span(moments)
    cross = np.pad(pair.white_cross, (0, 1))
    cross[-1, -1] = 1  # the constant column, which is orthogonal to every centred one
    overlap = squared_norm(_uncentred_basis(pair.x).T @ cross @ _uncentred_basis(pair.y))
    return overlap / max(len(pair.x.mean), len(pair.y.mean))


def _uncentred_basis(layer: Layer) -> Matrix:
    """The span of the raw columns, within that of the centred ones and the constant column."""
    norms = np.linalg.norm(layer.in_basis, axis=0)
    live, whole = norms > 0, np.eye(layer.rank + 1)
    if layer.mean[~live].any():
        return whole
    columns = layer.in_basis[:, live] / norms[live]
    means = math.sqrt(layer.n) * layer.mean[live] / norms[live]
    tilt = np.linalg.lstsq(columns.T, means)[0]
    # Some mix of the columns is a non-zero constant unless their means share their dependencies.
    if np.linalg.norm(tilt @ columns - means) > 1e-5 * (1 + np.linalg.norm(means)):
        return whole
    return np.asarray(np.linalg.qr(np.vstack([whole[:-1, :-1], tilt])).Q)
