"""A property of the rows, such as a text's topic or a token's position, and its levels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from twinlens.errors import InputError, Undefined
from twinlens.lens.components import NO_LABEL
from twinlens.lens.row_index import Inputs, RowIndex

NO_LEVEL = -1
BINS = 10
"""Numbers that take more values than this are put in so many bins, or fewer."""
MOST_LEVELS = 1000
DOUBLING = tuple(2**power for power in range(24))
"""Where the bins of positions begin. They need no look at the inputs, which may be a stream."""


@dataclass(frozen=True)
class Property:
    """What scores are broken down by. Its levels are numbered in the order that they are shown."""

    name: str
    level_name: Callable[[int], str]
    source: Literal["given", "positions", "labels"] = "given"
    """The last two are read from the rows themselves."""
    given: np.ndarray | None = None
    """The level of each example, or of each row."""
    cuts: Sequence[float] = ()
    """Of positions."""

    @staticmethod
    def of(name: str, values: Any, cuts: Sequence[float] | None = None) -> "Property":
        """A missing value is in no level. Numbers are cut, and anything else is a category."""
        values = pd.Series(values).infer_objects()
        if values.isna().all():
            raise InputError(f"{name} has no value for any input. Choose something else for by.")
        if values.dtype.kind not in "iuf":
            if cuts is not None:
                raise InputError(f"{name} is not numbers, so it cannot be cut. Leave out its cuts.")
            return _of_categories(name, values)
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        known = numbers[~np.isnan(numbers)]
        if not np.isfinite(known).all():
            raise InputError(f"{name} holds infinity. Give finite numbers.")
        whole = not (known % 1).any()
        if cuts is None and len(np.unique(known)) <= BINS:
            return _of_categories(name, values.astype("Int64") if whole else values)
        cuts = equal_cuts(known) if cuts is None else cuts
        names = _bin_names(cuts, known.min() if whole and len(known) else None)
        # In float32, 0.7 lies just under the 0.7 of float64, so the cuts are rounded likewise.
        edges = np.array(cuts, values.to_numpy().dtype if values.dtype.kind == "f" else float)
        levels = np.where(np.isnan(numbers), NO_LEVEL, np.searchsorted(edges, numbers, "right"))
        return Property(name, names.__getitem__, given=levels.astype(np.int16))

    @staticmethod
    def of_positions(name: str, cuts: Sequence[float] | None) -> "Property":
        cuts = DOUBLING if cuts is None else cuts
        return Property(name, _bin_names(cuts, 0).__getitem__, "positions", cuts=cuts)

    def require_fit(self, inputs: Inputs) -> None:
        """Refuse it if it says nothing of these inputs' rows. They must have been counted."""
        counts = inputs.example_count, inputs.rows, inputs.output_rows
        if self.given is not None and len(self.given) not in counts:
            rows = " or ".join(f"{count:,}" for count in dict.fromkeys(counts[1:]))
            examples = "" if counts[0] in counts[1:] else f"{counts[0]:,} examples, or each of "
            raise InputError(
                f"There are {len(self.given):,} values of {self.name}. Give one for each of "
                f"{examples}{rows} rows."
            )

    def levels(self, rows: RowIndex, inputs: Inputs, *, of_outputs: bool) -> np.ndarray:
        """Each row's level. It is `Undefined` if the property is one of some other rows."""
        total = inputs.output_rows if of_outputs else inputs.rows
        if of_outputs and inputs.one_prediction_each:
            total = inputs.example_count or 0
        if self.source == "positions":
            pooled = rows.examples is not None and total == inputs.example_count
            if rows.positions is None or pooled:
                raise Undefined("these rows are whole examples, which have no position")
            return np.searchsorted(self.cuts, rows.positions, "right")
        if self.source == "labels":
            if rows.labels is None:
                raise Undefined("these rows have no labels")
            return np.where(rows.labels == NO_LABEL, NO_LEVEL, rows.labels)
        if self.given is not None and inputs.example_count in (None, len(self.given)):
            if rows.example_numbers.max(initial=0) < len(self.given):
                return np.asarray(self.given[rows.example_numbers])
        elif self.given is not None and len(self.given) == total and rows.ids.min(initial=0) >= 0:
            return np.asarray(self.given[rows.ids])
        raise Undefined(f"{self.name} was given for other rows than these")

    def on_a_sample(self, whole: Inputs, sample: Inputs) -> "Property":
        """For some of the examples, which are numbered afresh."""
        if self.given is None:
            return self
        origins = sample.origins
        if origins is None:  # the first batches of a stream
            origins = np.arange(sample.example_count or 0)
        if whole.example_count in (None, len(self.given)):
            return replace(self, given=self.given[origins[origins < len(self.given)]])
        if (index := whole.index) is None:
            return replace(self, given=None)
        return replace(self, given=self.given[np.isin(index.example_numbers, origins)])


def _of_categories(name: str, values: "pd.Series[Any]") -> Property:
    categories = pd.Categorical(values).remove_unused_categories()
    names = [str(each) for each in categories.categories]
    require_few(name, len(names))
    return Property(name, names.__getitem__, given=categories.codes)


def require_few(name: str, levels: int) -> None:
    if levels > MOST_LEVELS:
        raise InputError(
            f"{name} has {levels:,} levels, and the limit is {MOST_LEVELS:,}. Merge some of them."
        )


def equal_cuts(numbers: np.ndarray) -> list[float]:
    """Where to begin bins of nearly equal counts. Equal numbers always share a bin."""
    rest, cuts = np.sort(numbers), []
    for bins in range(BINS, 1, -1):
        taken = np.searchsorted(rest, rest[max(1, len(rest) // bins) - 1], "right")
        if taken == len(rest):  # the greatest number alone would fill the last bin
            taken = np.searchsorted(rest, rest[-1])
        if not taken:
            break
        rest = rest[taken:]
        cuts.append(float(rest[0]))
    if not (numbers % 1).any():
        return cuts
    # With few enough digits that a level's name says exactly where it begins.
    gap = np.diff([numbers.min(), *cuts]).min()
    return [round(cut, 1 - int(np.floor(np.log10(gap)))) for cut in cuts]


def _bin_names(cuts: Sequence[float], least: float | None) -> list[str]:
    """`least` is the least value, if all are whole numbers. A bin then names its last one."""
    if least is None:
        ends = [f"{cut:.15g}" for cut in cuts]
        between = [f"{start} to under {stop}" for start, stop in pairwise(ends)]
        return [f"under {ends[0]}", *between, f"{ends[-1]} or more"]
    starts = [int(least), *(int(np.ceil(cut)) for cut in cuts)]
    spans = [
        str(start) if stop - start == 1 else f"{start} to {stop - 1}"
        for start, stop in pairwise(starts)
    ]
    return [*spans, f"{starts[-1]} or more"]


def by_level(levels: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each level's rows."""
    places = pd.Series(levels).groupby(levels).indices
    return {int(level): np.asarray(own) for level, own in places.items() if level != NO_LEVEL}  # type: ignore[call-overload]
