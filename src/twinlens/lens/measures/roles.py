"""Functional measures: what a network does with a representation, found by running it.

Multiply a head's queries by any invertible M and its keys by M⁻ᵀ: the network computes what it
did, but the CKA of its keys with their old values can fall to nothing. These measures stay put.
"""

from typing import Annotated

import numpy as np
import scipy
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.lens.declarations import Only, Shortcuts
from twinlens.lens.measures.linear_cka import cka
from twinlens.lens.measures.registry import measure
from twinlens.lens.stats.devices import Array
from twinlens.lens.stats.hsic import Hsic

Weights = Float[np.ndarray, "row head position"]
Predictions = Int[np.ndarray, " row"]


def _entropy(weights: np.ndarray) -> np.ndarray:
    """In bits, over the last axis."""
    logs = np.log2(np.maximum(weights, np.finfo(weights.dtype).tiny))
    return np.asarray(-np.einsum("...i,...i->...", weights, logs), np.float64)


def _best_matching(similarity: Float[np.ndarray, "head head"]) -> float:
    if not np.isfinite(similarity).all():
        raise Undefined("the attention weights hold NaN or infinity")
    return float(similarity[scipy.optimize.linear_sum_assignment(similarity, maximize=True)].mean())


@measure(
    needs="attention",
    range=(0, 1),
    symmetric=True,
    source="twinlens, after Lin 1991",
    finish=_best_matching,
)
def attention_similarity(a: Weights, b: Weights) -> Float[np.ndarray, "row head head"]:
    """One minus the mean Jensen–Shannon divergence, in bits, between two layers' attention
    weights, with heads paired by the best one-to-one matching.

    If one layer has more heads, its spare ones do not count.
    """
    mixed = np.stack([_entropy((a[:, [head]] + b) / 2) for head in range(a.shape[1])], axis=1)
    return np.asarray(1 - mixed + (_entropy(a)[:, :, None] + _entropy(b)[:, None]) / 2)


@measure(
    needs="gradients",
    range=(0, 1),
    symmetric=True,
    source="twinlens, after Amari 1998",
    shortcuts=Shortcuts(no_interval="it would treat F as known"),
)
def fisher_cka(hsic: Hsic) -> Array:
    """CKA of X·F^½, where F is the Fisher information of the network's outputs about the layer.

    Directions that the network ignores do not count. Undefined if it ignores them all.
    """
    return cka(hsic)


@measure(needs="patching", range=(0, 1), source="Lenc and Vedaldi 2015; Bansal et al. 2021")
def stitching(own: Predictions, stitched: Predictions) -> np.ndarray:
    """How often Y's network keeps its prediction when Y is replaced by the affine function of X
    that fits it best on other inputs."""
    return np.asarray(own == stitched)


@measure(needs="shared basis", range=(0, 1), source="Vig et al. 2020; Meng et al. 2022")
def patching(own: Predictions, patched: Predictions) -> np.ndarray:
    """How often Y's network keeps its prediction when X is put in place of Y as it is.

    It is for networks that share a basis: a fine-tune, a quantised copy, two checkpoints.
    Between layers that do not, it is undefined.
    """
    return np.asarray(own == patched)


def _pushed(
    x: np.ndarray,
    others: np.ndarray,
    *,
    strength: Annotated[float, Only("from 0 to 100", lambda t: 0 <= t <= 100)] = 0.5,
) -> np.ndarray:
    return np.asarray(x + strength * (x - others))


@measure(needs="stress", range=(0, 1), symmetric=True, source="twinlens", prepare=_pushed)
def stress_agreement(a: Predictions, b: Predictions) -> np.ndarray:
    """How often two networks agree when each row x of a layer is pushed away from a random other
    row x′, to x + strength·(x − x′), with the same x′ in both.

    The push takes the activations out of distribution, and no change of basis alters it.
    """
    return np.asarray(a == b)
