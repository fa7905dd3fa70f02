"""Each class's probability in two models, added up over the rows as their outputs come."""

import array_api_compat as compat
import numpy as np

from twinlens.lens.stats.devices import Array, to_host

_VALUES_IN_CACHE = 2**19


class ProbabilitySums:
    """It holds two numbers for each class, however many rows there are."""

    def __init__(self, classes: int) -> None:
        self.rows = 0
        self._sums = np.zeros((2, classes))

    def add(self, logits: tuple[Array, Array], log_totals: np.ndarray, counted: np.ndarray) -> None:
        """`log_totals` is rows × 2: the logarithm of each softmax's denominator."""
        self.rows += int(counted.sum())
        log_totals = np.where(counted[:, None], log_totals, np.inf)  # whose probabilities are 0
        for side, x in enumerate(logits):
            xp, device = compat.array_namespace(x), compat.device(x)
            count, classes = x.shape
            precision = np.float32 if x.dtype == xp.float32 else np.float64
            offsets = xp.asarray(log_totals[:, [side]].astype(precision), device=device)
            step = max(1, _VALUES_IN_CACHE // classes) if str(device) == "cpu" else count
            for start in range(0, count, step):
                some = slice(start, min(start + step, count))
                probabilities = xp.exp(x[some, :] - offsets[some, :])
                self._sums[side] += to_host(xp.sum(probabilities, axis=0))

    def means(self) -> np.ndarray:
        """2 × classes."""
        return self._sums / self.rows
