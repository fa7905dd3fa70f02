"""Examples as batches of rows, for models that are run as the comparison goes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources.classes import ClassNumbers
from twinlens.lens.sources.models.batches import labels_of
from twinlens.lens.sources.models.examples import Listed, Part, Streamed
from twinlens.lens.sources.models.subject import Piece
from twinlens.lens.stats.jackknife import BLOCKS
from twinlens.lens.subjects import Batch, Wanted
from twinlens.support.randomness import stream

FORWARD_TOKENS = 384
"""Texts are run this many tokens at a time, padding included."""
_UNKNOWN = 10**9


class _Rows:
    """What listed and streamed examples share: turning pieces into a batch."""

    def __init__(
        self,
        labels: np.ndarray | None,
        groups: np.ndarray | None,
        per_example: bool,
        classes: ClassNumbers,
    ) -> None:
        self._labels, self._groups, self._classes = labels, groups, classes
        self._per_example = per_example
        """Whether the outputs are one prediction for each example, not for each position."""

    def _batch(self, pieces: Sequence[Piece], first_rows: np.ndarray) -> Batch:
        counts = np.concatenate([piece.counts for piece in pieces])
        examples = np.repeat(np.concatenate([piece.part.numbers for piece in pieces]), counts)
        positions = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        labels = [self._labels_of(piece) for piece in pieces]
        known = [each for each in labels if each is not None]
        return Batch(
            pieces,
            ids=np.repeat(first_rows, counts) + positions,
            groups=examples if self._groups is None else self._groups[examples],
            labels=np.concatenate(known) if len(known) == len(labels) else None,
            scored=positions == 0 if self._per_example else None,
            examples=examples,
            positions=positions,
        )

    def _labels_of(self, piece: Piece) -> np.ndarray | None:
        """A label is an example's, so it says nothing of predictions made at every position."""
        part = piece.part
        own = labels_of(part.content, len(part.numbers))
        own = None if own is None or self._labels is not None else self._classes.of_a_batch(own)
        given = own if self._labels is None else self._labels[part.numbers]
        return np.repeat(given, piece.counts) if given is not None and self._per_example else None


class ListedInputs(_Rows):
    can_skip = True

    def __init__(
        self, examples: Listed, counts: np.ndarray, sizes: np.ndarray | None, seed: int, **rest: Any
    ) -> None:
        """`counts` are each example's rows, and `sizes` its tokens if it is a text."""
        super().__init__(**rest)
        self._examples, self._counts, self._sizes = examples, counts, sizes
        self._order = stream("examples", seed).permutation(examples.count)
        self.describe = examples.describe
        self.rows = int(counts.sum())
        self.groups = examples.count if self._groups is None else int(self._groups.max()) + 1
        first = np.arange(1)
        self.labelled = self._labels_of(Piece(examples.take(first), counts[first])) is not None

    def batches(self, rows: int, wanted: Wanted | None = None) -> Iterator[Batch]:
        order = self._order[self._counts[self._order] > 0]
        if wanted:
            order = order[wanted(order if self._groups is None else self._groups[order])]
        first_rows = self._counts.cumsum() - self._counts
        edges = np.flatnonzero(np.diff((self._counts[order].cumsum() - 1) // rows)) + 1
        for chosen in np.split(order, edges) if len(order) else ():
            parts = list(self._parts(chosen))
            pieces = [Piece(self._examples.take(part), self._counts[part]) for part in parts]
            yield self._batch(pieces, first_rows[np.concatenate(parts)])

    def _parts(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Texts of like length go together, so that little is padding."""
        if self._sizes is not None:
            chosen = chosen[np.argsort(-self._sizes[chosen], kind="stable")]
        while len(chosen):
            size = self._examples.part_size
            if self._sizes is not None:
                size = min(size, max(1, FORWARD_TOKENS // self._sizes[chosen[0]]))
            yield chosen[:size]
            chosen = chosen[size:]


class StreamedInputs(_Rows):
    can_skip = False

    def __init__(
        self, examples: Streamed, count: Callable[[Part], np.ndarray], widest: int, **rest: Any
    ) -> None:
        """Looks ahead only until it knows that rows outnumber features, and groups blocks."""
        super().__init__(**rest)
        self._examples, self._count = examples, count
        self.describe = examples.describe
        self.rows = seen = 0
        self.labelled = True
        for part in examples.peek():
            piece = Piece(part, count(part))
            self.labelled = self.labelled and self._labels_of(piece) is not None
            self.rows, seen = self.rows + int(piece.counts.sum()), seen + len(part.numbers)
            if self.rows > widest and seen >= BLOCKS:
                self.rows = seen = _UNKNOWN
                break
        self.groups = seen if self._groups is None else int(self._groups.max()) + 1

    def batches(self, rows: int, wanted: Wanted | None = None) -> Iterator[Batch]:
        pieces: list[Piece] = []
        done = held = seen = 0

        def gathered() -> Batch:
            counts = np.concatenate([piece.counts for piece in pieces])
            return self._batch(pieces, done + counts.cumsum() - counts)

        for part in self._examples.parts():
            seen += len(part.numbers)
            self._check_length(seen, ended=False)
            pieces.append(Piece(part, self._count(part)))
            if (held := held + int(pieces[-1].counts.sum())) >= rows:
                yield gathered()
                pieces, done, held = [], done + held, 0
        self._check_length(seen, ended=True)
        if held:
            yield gathered()
        self.rows, self.groups = done + held, seen if self._groups is None else self.groups

    @property
    def shuffle(self) -> list[int] | None:
        """If the loader may shuffle, what tells this pass's order from another's."""
        return self._examples.prints if self._examples.may_shuffle else None

    def _check_length(self, seen: int, *, ended: bool) -> None:
        for name, given in (("labels", self._labels), ("groups", self._groups)):
            if given is not None and (seen != len(given) if ended else seen > len(given)):
                raise InputError(f"There are {len(given):,} {name}, but not that many examples.")
