"""The kinds of measure that are scored on what was collected: what each must provide."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.components import Side
from twinlens.lens.engine.activations import Activations, Predictions
from twinlens.lens.engine.budget import Progress, Settings
from twinlens.lens.engine.scores import Score
from twinlens.lens.measure_kind import Kind
from twinlens.lens.requests import Request
from twinlens.lens.row_index import RowIndex


class Level(NamedTuple):
    """Some of the layers' rows, in the blocks that they have among all of them."""

    rows: RowIndex
    worked_out: dict[Hashable, Any]
    """What a kind found for these rows while it scored them all."""


@dataclass(frozen=True)
class Collected:
    """What a kind is given to score its requests on."""

    layers: Activations
    outputs: Predictions
    settings: Settings
    room: int
    """The bytes that it may work in."""
    first_outputs: Predictions | None = None
    """The first prediction of each text, if a check keeps those apart from the `outputs`."""
    levels: Sequence[Level] = ()
    """Those that will be scored next, so that a kind can do their work along with the whole's."""
    worked_out: Mapping[Hashable, Any] = field(default_factory=dict)
    """That work, if these rows are such a level."""


Scores = Mapping[Request, Sequence[Score]]
"""One for each of a request's orders."""
Cell = tuple[Request, int]
"""A request, and which of its orders."""
InAnyOrder = Callable[[np.ndarray], Sequence[float] | np.ndarray]
"""Some cells' scores, with the rows of each request's second side in this order."""


def or_nan(compute: Callable[..., float], *arguments: Any) -> float:
    try:
        return float(compute(*arguments))
    except (Undefined, np.linalg.LinAlgError):
        return math.nan


class CollectedKind(Kind):
    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        """Give each score its value, and its floor and its value without each block if it asks."""
        raise NotImplementedError

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        """For a permutation test of one measure. Whatever no order changes is done once."""
        raise NotImplementedError

    def least_bytes(
        self, request: Request, widths: Mapping[Side, int], rows: int, sample: int
    ) -> int:
        """What this one request needs, however the work is divided."""
        return 0
