"""The kinds of measure that are scored as the batches pass: what each must provide."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.engine.reading import Chunk
from twinlens.lens.engine.snapshots import Stateful
from twinlens.lens.kind import Kind
from twinlens.lens.requests import Request
from twinlens.lens.subjects import PairTable, Side

FLOAT_BYTES = 8


@dataclass(frozen=True)
class Sizes:
    widths: Mapping[Side, int]
    rows: int
    blocks: int
    """Of the jackknife."""
    sample: int
    tables: Mapping[Side, PairTable] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    """Requests that fit in memory together."""

    requests: list[Request]
    blocks: int
    """How many of the jackknife's blocks fit at once. The rest need further passes."""
    batch_rows: int
    spare_bytes: int


Variant = Literal["whole", "shuffled"] | int
"""Which rows a score is taken on: all, all with one side shuffled, or all but this block."""


class Scorer(Stateful, Protocol):
    """One kind's running state through one pass."""

    postponed: Sequence[Request] = ()
    """The requests whose blocks did not fit, and need further passes."""

    def add(self, chunk: Chunk) -> None: ...
    def rows(self, request: Request, variant: Variant) -> int: ...
    def score(self, request: Request, variant: Variant, swapped: bool) -> float: ...

    def restart(self, kept: range) -> None:
        """Get ready for a further pass, over these blocks."""
        return


@dataclass(frozen=True)
class Held:
    """Rows in memory, for a permutation test."""

    values: Mapping[Side, np.ndarray]
    ids: np.ndarray
    blocks: np.ndarray
    tables: Mapping[Side, PairTable]
    spare_bytes: float


Cell = tuple[Request, int]
"""A request, and which of its orders."""
InAnyOrder = Callable[[np.ndarray], Sequence[float] | np.ndarray]
"""Some cells' scores, with the rows of each request's second side in this order."""


def or_nan(compute: Callable[..., float], *arguments: Any) -> float:
    try:
        return float(compute(*arguments))
    except (Undefined, np.linalg.LinAlgError):
        return math.nan


class StreamedKind(Kind):
    def scorer(self, work: Pass, sizes: Sizes, blocks: range, seed: int) -> Scorer:
        """For a pass whose requests are all of this kind. Intervals leave out these `blocks`."""
        raise NotImplementedError

    def in_any_order(self, cells: Sequence[Cell], held: Held) -> InAnyOrder:
        """For cells of one measure. Whatever no order changes is done once."""
        raise NotImplementedError

    def costs(self, request: Request, sizes: Sizes, blocks: int) -> Iterable[tuple[Hashable, int]]:
        """Bytes for each thing that it holds, under a key that is equal where requests share it."""
        return ()

    def needs_all_rows(self, requests: Sequence[Request], sizes: Sizes) -> bool:
        """Whether they must come as one batch."""
        return False

    def keeps_to_geometry(self, request: Request) -> bool:
        """Whether any coordinates with the same lengths and angles would do for it."""
        return False

    def bears_float32(self, passes: Sequence[Pass], sizes: Sizes) -> set[Side]:
        """The layers whose products lose nothing that matters in float32."""
        return set()
