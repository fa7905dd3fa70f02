"""Scores that come from a few terms for each row: their mean, or a quantile of them."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.declarations import Measure, Value
from twinlens.lens.engine.activations import Activations
from twinlens.lens.engine.collected_kind import Cell
from twinlens.lens.engine.scores import Score, Variant
from twinlens.lens.requests import Request
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats import gaffke, jackknife

VALUES_AT_ONCE = 2**17
"""Of one side's that a measure is given, in float64. So few stay in the processor's cache."""

Terms = Iterable[tuple[RowIndex, np.ndarray]]
"""Some rows at a time, with their terms."""


def terms_of(
    request: Request, swapped: int, a: np.ndarray, b: np.ndarray, labels: np.ndarray | None
) -> np.ndarray:
    """A measure's terms for some rows of the request's two sides, as rows × terms."""
    measure, options = request.choice.measure, dict(request.choice.values)
    if measure.needs_labels:
        options["labels"] = labels
    a, b = (_read_only(x) for x in ((b, a) if swapped else (a, b)))
    terms = np.asarray(measure(a, b, **options))
    if terms.shape[:1] != (len(a),) or (terms.ndim > 1 and not measure.finish):
        raise InputError(
            f"{measure.name} returned shape {terms.shape} for {len(a)} rows. "
            "Return one number for each row."
        )
    return terms.reshape(len(a), -1)


def _read_only(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64, copy=False).view()
    x.flags.writeable = False
    return x


def terms_in_order(
    cell: Cell, arrays: Activations, order: np.ndarray | None = None
) -> Iterator[tuple[RowIndex, np.ndarray]]:
    """With the rows of the second side in this order, if one is given."""
    (request, swapped), done = cell, 0
    for chunk in arrays.rows.chunks(max(1, VALUES_AT_ONCE // arrays.widths[request.a])):
        partners = chunk.ids if order is None else arrays.rows.ids[order[done : done + len(chunk)]]
        a, b = arrays.on_host(request.a, chunk.ids), arrays.on_host(request.b, partners)
        yield chunk, terms_of(request, swapped, a, b, chunk.labels)
        done += len(chunk)


def finished(measure: Measure, means: np.ndarray) -> float:
    return measure.finish(means) if measure.finish else float(means[0])


class RowMeans:
    """A measure's terms, added up by block. Those of a quantile are kept."""

    def __init__(self, request: Request, terms: Terms = ()) -> None:
        self._measure, self._quantile = request.choice.measure, request.choice.quantile
        self._counts = np.zeros(jackknife.BLOCKS, np.int64)
        self._sums: dict[int, np.ndarray] = {}
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._is_share = False
        self._damage: gaffke.GroupSums | None = None
        for rows, own in terms:
            self.add(own, rows.blocks, rows.groups)

    def add(self, terms: np.ndarray, blocks: np.ndarray, groups: np.ndarray | None = None) -> None:
        """With the rows' `groups`, the interval allows for skew."""
        self._is_share = terms.dtype == bool and not self._measure.finish
        counts = np.bincount(blocks, minlength=len(self._counts))
        for block in np.flatnonzero(counts).tolist():
            own = np.atleast_1d(terms[blocks == block].sum(axis=0, dtype=np.float64))
            self._sums[block] = self._sums.get(block, 0) + own
        self._counts += counts
        if self._quantile is not None:
            self._kept.append((terms[:, 0], blocks))
        elif groups is not None and self._measure.damage and not self._is_share:
            self._damage = self._damage or gaffke.GroupSums()
            self._damage.add(self._measure.damage.of_rows(terms.astype(np.float64)), groups)

    def rows(self, variant: Variant) -> int:
        return int(self._counts.sum() - (self._counts[variant] if isinstance(variant, int) else 0))

    def score(self, variant: Variant) -> float:
        if not self.rows(variant):
            raise Undefined("no row has a prediction that counts")
        if self._quantile is not None:
            values, blocks = map(np.concatenate, zip(*self._kept, strict=True))
            values = values[blocks != variant] if isinstance(variant, int) else values
            return float(np.quantile(values, self._quantile))
        value = finished(self._measure, self._means(variant))
        return Value(value, getattr(value, "note", ""), is_share=self._is_share)

    def _means(self, variant: Variant) -> np.ndarray:
        sums = [x for block, x in sorted(self._sums.items()) if block != variant]
        return np.asarray(np.sum(sums, axis=0) / self.rows(variant))

    def fill(self, score: Score) -> None:
        variants: list[Variant] = ["whole", *score.blocks]
        for variant in variants:
            score.fill(variant, self.rows(variant), partial(self.score, variant))
        if not score.blocks or score.failed:
            return
        if self._damage and (damage := self._measure.damage):
            ends = [damage.score_at(end, self._means("whole")) for end in self._damage.interval()]
            low, high = np.clip(sorted(ends), *self._measure.range).tolist()
            score.skewed_ends, score.concentration = (low, high), self._damage.concentration()
        if self._quantile is not None:
            values, blocks = map(np.concatenate, zip(*self._kept, strict=True))
            score.ends = jackknife.of_a_quantile(values, blocks, self._quantile)
