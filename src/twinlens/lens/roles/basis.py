"""Whether two layers share a basis, so that one can stand in for the other as it is."""

import math

import numpy as np

from twinlens.lens.row_index import Rows

NO_SHARED_BASIS = "the layers share no basis, as in models trained apart; use stitching"
_PLAINLY_THE_SAME = 0.9
_LEAST_LEAD, _STANDARD_ERRORS = 0.1, 4
_FEWEST_FEATURES = 8
"""With fewer, the standard error is itself too uncertain to test by."""


class BasisTest:
    """They do if features of the same number correlate more than others do. They also do if the
    patched network makes exactly the donor's predictions, as when its own layer is ruined and all
    that follows is intact."""

    def __init__(self) -> None:
        self._rows = 0
        self._origins: tuple[np.ndarray, np.ndarray] | None = None
        self._sums = np.zeros(())
        self._disagreements = self._unlike_donor = 0

    def add_layers(self, x: np.ndarray, y: np.ndarray) -> None:
        if not len(x):
            return
        if self._origins is None:  # about a row of its own, a constant feature is exactly zero
            self._origins = x[0].astype(np.float64), y[0].astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            x, y = x - self._origins[0], y - self._origins[1]
            products = ((x, x), (y, y), (x, y), (x, _renumbered(y)))
            sums = [x.sum(axis=0), y.sum(axis=0), *(np.einsum("ij,ij->j", *p) for p in products)]
            self._sums = self._sums + np.stack(sums)
        self._rows += len(x)

    def add_predictions(self, donor: Rows, host: Rows, patched: np.ndarray) -> None:
        if donor.lines_up_with(host):
            self._disagreements += int((donor.values != host.values).sum())
            self._unlike_donor += int((donor.values != patched).sum())

    @property
    def passed(self) -> bool:
        restores_donor = self._disagreements > 0 and self._unlike_donor == 0
        return restores_donor or self._features_line_up()

    def _features_line_up(self) -> bool:
        if not self._rows:
            return False
        with np.errstate(all="ignore"):
            x, y, xx, yy, xy, crossed = self._sums / self._rows
            spread_x, spread_y = np.sqrt(xx - x**2), np.sqrt(yy - y**2)
            matched = (xy - x * y) / (spread_x * spread_y)
            others = (crossed - x * _renumbered(y)) / (spread_x * _renumbered(spread_y))
        matched, others = matched[np.isfinite(matched)], others[np.isfinite(others)]
        if not len(matched):  # nothing varies in both, as with a layer that is constant
            return self._origins is not None and np.array_equal(*self._origins)
        if matched.mean() >= _PLAINLY_THE_SAME:
            return True
        if len(others) < _FEWEST_FEATURES:
            return False
        # Between unrelated layers, the two means differ only by chance.
        error = math.sqrt((matched.var() + others.var()) / len(matched))
        return bool(matched.mean() - others.mean() > max(_LEAST_LEAD, _STANDARD_ERRORS * error))


def _renumbered(features: np.ndarray) -> np.ndarray:
    """With each feature in the place of a distant one, since neighbours may be alike."""
    return np.roll(features, features.shape[-1] // 2, axis=-1)
