"""The kinds of measure that are scored as the batches pass: what each must provide."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from twinlens.lens.engine.reading import Chunk
from twinlens.lens.engine.snapshots import Stateful
from twinlens.lens.kind import Kind
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Side

FLOAT_BYTES = 8


@dataclass(frozen=True)
class Sizes:
    widths: Mapping[Side, int]
    rows: int
    blocks: int
    """Of the jackknife."""
    sample: int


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


class StreamedKind(Kind):
    def scorer(self, work: Pass, sizes: Sizes, blocks: range, seed: int) -> Scorer:
        """For a pass whose requests are all of this kind. Intervals leave out these `blocks`."""
        raise NotImplementedError

    def costs(self, request: Request, sizes: Sizes, blocks: int) -> Iterable[tuple[Hashable, int]]:
        """Bytes for each thing that it holds, under a key that is equal where requests share it."""
        return ()

    def needs_all_rows(self, requests: Sequence[Request], sizes: Sizes) -> bool:
        """Whether they must come as one batch."""
        return False

    def bears_float32(self, passes: Sequence[Pass], sizes: Sizes) -> set[Side]:
        """The layers whose products lose nothing that matters in float32."""
        return set()
