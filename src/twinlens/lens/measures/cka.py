"""Linear centred kernel alignment. Xc is X with each column centred."""

import math
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Shortcuts
from twinlens.lens.measures.registry import SHAPE, measure
from twinlens.lens.stats.moments import EXTRA, ONE, Layer, Moments, Pair, squared_norm

_alignment = partial(measure, needs="moments", symmetric=True, invariant_to=SHAPE)


def _kernel(x: np.ndarray, *, debiased: bool = False) -> np.ndarray:
    """The centred Gram matrix as a unit vector. Debiased, its diagonal counts for nothing."""
    n, centred = len(x), x - x.mean(axis=0)
    gram = centred @ centred.T
    if debiased:
        np.fill_diagonal(gram, 0)
        means = gram.sum(axis=0) / max(n - 2, 1)
        gram -= means[:, None] + means - means.sum() / (n - 1)
        np.fill_diagonal(gram, 0)
    pairs = np.concatenate([math.sqrt(2) * gram[~np.tri(n, dtype=bool)], np.diag(gram)])
    if not (length := np.linalg.norm(pairs)):
        raise Undefined("a layer is constant")
    return np.asarray(pairs / length)


@_alignment(
    range=(0, 1),
    source="Kornblith et al. 2019",
    shortcuts=Shortcuts(bears_float32=True, kernel=_kernel),
)
def cka(moments: Moments) -> float:
    """Linear CKA: ‖XcᵀYc‖² / (‖XcᵀXc‖ ‖YcᵀYc‖).

    It weighs each direction by its variance, and tends to 1 when features outnumber rows.
    """
    pair = moments["geometry"]
    return squared_norm(pair.cross) / (pair.x.scatter_norm * pair.y.scatter_norm)


@_alignment(
    range=(-1, 1),
    source="Song et al. 2012; Kornblith et al. 2019",
    shortcuts=Shortcuts(kernel=partial(_kernel, debiased=True)),
)
def cka_debiased(moments: Moments) -> float:
    """CKA with the unbiased HSIC, so unrelated layers score about 0 however wide they are.

    It is unbiased only for independent rows. Undefined below four rows, and where all the
    variance comes from one row.
    """
    pair = moments["geometry"]
    if pair.n < 4:
        raise Undefined(f"it needs at least 4 rows, and there are {pair.n}")
    return _hsic(pair) / (_hsic_norm(pair.x) * _hsic_norm(pair.y))


def _hsic(pair: Pair) -> float:
    """‖XcᵀYc‖² − n/(n−2)·Σab + Σa·Σb/((n−1)(n−2)), with a = ‖xc‖² and b = ‖yc‖² for each row."""
    n = pair.n
    sum_ab = _centred_norm(pair.x) @ pair.sums @ _centred_norm(pair.y)
    totals = pair.x.variance * pair.y.variance
    return float(squared_norm(pair.cross) - n / (n - 2) * sum_ab + totals / ((n - 1) * (n - 2)))


def _centred_norm(layer: Layer) -> np.ndarray:
    """The mix of a row's columns that gives ‖z − m‖² = ‖z‖² − 2·m·z + ‖m‖²."""
    mix = np.empty(len(layer.sums))
    mix[:ONE], mix[ONE], mix[EXTRA] = -2 * layer.offset, squared_norm(layer.offset), 1
    return mix


def _hsic_norm(layer: Layer) -> float:
    own = _hsic(Pair(layer, layer, layer.sums))
    if own <= 1e-13 * layer.variance**2:
        raise Undefined(f"{layer.name} has no structure beyond its single rows")
    return float(np.sqrt(own))
