"""Two models' softmax outputs side by side, in the logits' own library, device and precision."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import array_api_compat as compat
import numpy as np
import scipy

from twinlens.lens.stats.devices import Array, to_host
from twinlens.support.cores import threads

_VALUES_AT_ONCE = {"cpu": 2**19}
"""So few stay in a processor's cache. Any other device takes all the rows at once."""
_MOST_THREADS = 8
"""Each holds about 10 MB."""


class SoftmaxPair(NamedTuple):
    """For each row, in float64."""

    divergence: np.ndarray
    """KL(p ‖ q), in nats. It is NaN if q rules out a class that p does not."""
    log_totals: np.ndarray
    """Rows × 2: the logarithm of each side's sum of exponentials."""


def softmax_pair(a: Array, b: Array) -> SoftmaxPair:
    """With d = b − a centred under p, KL = log E_p[exp d]. Every term of expm1(d) − d is positive,
    so nothing cancels, and float32 is good to three digits even at a KL of 5e-9."""
    xp, count = compat.array_namespace(a, b), a.shape[0]
    step = max(1, _VALUES_AT_ONCE.get(str(compat.device(a)), count * a.shape[1]) // a.shape[1])
    starts = range(0, count, step)

    def sums_from(start: int) -> Array:
        return _sums(a[start : start + step, :], b[start : start + step, :])

    if compat.is_numpy_array(a) and len(starts) > 1:  # other libraries use every core themselves
        with ThreadPoolExecutor(min(threads(), _MOST_THREADS)) as pool:
            parts = list(pool.map(sums_from, starts))
    else:
        parts = [sums_from(start) for start in starts]
    with np.errstate(all="ignore"):
        highest, total, shift, excess = to_host(xp.concat(parts, axis=1)).astype(np.float64)
        divergence = np.log1p(excess / total)
        ours = highest + np.log(total)
        found = SoftmaxPair(divergence, np.column_stack([ours, ours + shift + divergence]))
    for row in np.flatnonzero(~np.isfinite(divergence)).tolist():
        x, y = (to_host(z[row, :]).astype(np.float64) for z in (a, b))
        found.divergence[row], found.log_totals[row] = _by_definition(x, y)
    return found


def _sums(a: Array, b: Array) -> Array:
    """4 × rows: a's maximum, and with w = exp(a − that), Σw, E_p[b − a] and Σw·(expm1(d) − d)."""
    xp = compat.array_namespace(a, b)
    with np.errstate(all="ignore"):
        highest = xp.max(a, axis=1, keepdims=True)
        weights = xp.exp(a - highest)
        total = xp.sum(weights, axis=1)
        gaps = b - a
        shift = xp.sum(weights * gaps, axis=1) / total
        gaps -= shift[:, None]
        terms = xp.expm1(gaps)
        terms -= gaps
        terms *= weights
        return xp.stack([highest[:, 0], total, shift, xp.sum(terms, axis=1)])


def _by_definition(a: np.ndarray, b: np.ndarray) -> tuple[float, list[float]]:
    """For a row where d overflows, or a class is ruled out."""
    log_totals = [float(scipy.special.logsumexp(z)) for z in (a, b)]
    log_p, log_q = a - log_totals[0], b - log_totals[1]
    possible = np.exp(log_p) > 0
    divergence = float(np.exp(log_p[possible]) @ (log_p[possible] - log_q[possible]))
    return max(0, divergence) if math.isfinite(divergence) else math.nan, log_totals
