"""Examples as batches of rows, for models that must be run on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import identities_in, labels_of
from twinlens.lens.classes import ClassNumbers
from twinlens.lens.inputs.examples import Listed, Part, Streamed
from twinlens.lens.row_index import Batch, Inputs, RowIndex
from twinlens.support.randomness import stream


@dataclass(frozen=True)
class Piece:
    """A part of the examples, and how many rows each gives."""

    part: Part
    counts: np.ndarray
    output_counts: np.ndarray | None = None
    """If the outputs have other rows than the layers."""

    @property
    def counts_of_outputs(self) -> np.ndarray:
        return self.counts if self.output_counts is None else self.output_counts

    def some(self, places: np.ndarray | slice, content: Any) -> "Piece":
        of_outputs = None if self.output_counts is None else self.output_counts[places]
        return Piece(self.part.some(places, content), self.counts[places], of_outputs)


class Targets(NamedTuple):
    """What is known of each of a language model's outputs."""

    labels: np.ndarray
    positions: np.ndarray
    asked: np.ndarray | None
    """Which are about masked tokens."""


@dataclass(frozen=True)
class Annotations:
    """What is known of each example besides its content."""

    classes: ClassNumbers
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    per_example: bool = False
    """Whether the outputs are one prediction for each example, not for each position."""
    starts: tuple[int, int] = (0, 0)
    """The position of each example's first row, and of its first output."""
    targets: Callable[[Piece], Targets] | None = None
    """For language models."""

    def batch(self, pieces: Sequence[Piece], first_rows: np.ndarray) -> Batch:
        """`first_rows` is 2 × examples: the id of each one's first row, and first output."""
        examples = np.concatenate([piece.part.numbers for piece in pieces])
        counts = np.concatenate([piece.counts for piece in pieces])
        rows, outputs = self._rows(examples, counts, first_rows[0], self.starts[0]), None
        if pieces[0].output_counts is not None:
            of_outputs = np.concatenate([piece.counts_of_outputs for piece in pieces])
            outputs = self._rows(examples, of_outputs, first_rows[1], self.starts[1])
            outputs = self._labelled(outputs, pieces)
        else:
            rows = self._labelled(rows, pieces)
        return Batch(**vars(rows), content=pieces, outputs=outputs)

    def _labelled(self, rows: RowIndex, pieces: Sequence[Piece]) -> RowIndex:
        given = [labels for labels in map(self.labels_of, pieces) if labels is not None]
        if len(given) == len(pieces):
            return replace(rows, labels=np.concatenate(given))
        if self.targets is None:
            return rows
        labels, positions, asked = (
            None if own[0] is None else np.concatenate(own)
            for own in zip(*map(self.targets, pieces), strict=True)
        )
        return replace(rows, labels=labels, positions=positions, scored=asked)

    def _rows(
        self, examples: np.ndarray, counts: np.ndarray, first_rows: np.ndarray, start: int
    ) -> RowIndex:
        examples = np.repeat(examples, counts)
        positions = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return RowIndex(
            ids=np.repeat(first_rows, counts) + positions,
            groups=examples if self.groups is None else self.groups[examples],
            scored=positions == 0 if self.per_example else None,
            examples=examples,
            positions=start + positions,
        )

    def labels_of(self, piece: Piece) -> np.ndarray | None:
        """A label is an example's, so it says nothing of predictions made at every position."""
        part = piece.part
        own = labels_of(part.content, len(part.numbers))
        own = None if own is None or self.labels is not None else self.classes.of_a_batch(own)
        given = own if self.labels is None else self.labels[part.numbers]
        if given is None or not self.per_example:
            return None
        return np.repeat(given, piece.counts_of_outputs)

    def has_labels(self, piece: Piece) -> bool:
        return self.labels_of(piece) is not None or bool(self.targets and self.labels is None)

    def group_count(self, examples: int) -> int:
        return examples if self.groups is None else int(self.groups.max()) + 1


class ListedInputs(Inputs):
    rows = groups = 0
    labelled = False

    def __init__(
        self,
        examples: Listed,
        whole: Piece,
        sizes: np.ndarray | None,
        seed: int,
        known: Annotations,
    ) -> None:
        """`whole` counts every example's rows, and `sizes` its tokens if it has any."""
        self._examples, self._whole, self._sizes, self._known = examples, whole, sizes, known
        self._order = stream("examples", seed).permutation(examples.count)
        self.rows, self.groups = int(whole.counts.sum()), known.group_count(examples.count)
        self.labelled = known.has_labels(self._piece(np.arange(1)))

    @property
    def output_rows(self) -> int:
        return int(self._whole.counts_of_outputs.sum())

    @property
    def example_count(self) -> int:
        return self._examples.count

    @property
    def origins(self) -> np.ndarray:
        return self._examples.origins

    @property
    def one_prediction_each(self) -> bool:
        return self._known.per_example

    @property
    def texts(self) -> list[str] | None:
        return self._examples.texts

    @cached_property
    def identities(self) -> np.ndarray | None:
        return identities_in(self._examples.items)

    def describe(self, example: int) -> str:
        return self._examples.describe(example)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        counts = np.stack([self._whole.counts, self._whole.counts_of_outputs])
        first_rows = counts.cumsum(axis=1) - counts
        if rows is None:
            batches = [[part] for part in self._parts(np.flatnonzero(counts.any(axis=0)))]
        else:
            order = self._order[counts[0, self._order] > 0]
            edges = np.flatnonzero(np.diff((counts[0, order].cumsum() - 1) // rows)) + 1
            batches = [list(self._parts(some)) for some in np.split(order, edges) if len(some)]
        for parts in batches:
            pieces = [self._piece(part) for part in parts]
            yield self._known.batch(pieces, first_rows[:, np.concatenate(parts)])

    def _piece(self, numbers: np.ndarray) -> Piece:
        return self._whole.some(numbers, self._examples.take(numbers).content)

    def _parts(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Texts of like length go together, so that little is padding."""
        if self._sizes is not None:
            chosen = chosen[np.argsort(-self._sizes[chosen], kind="stable")]
        while len(chosen):
            size = self._examples.part_size
            if self._sizes is not None:
                size = min(size, max(1, self._examples.part_tokens // int(self._sizes[chosen[0]])))
            yield chosen[:size]
            chosen = chosen[size:]


class StreamedInputs(Inputs):
    """Examples whose rows are counted only as they come."""

    rows = groups = 0
    labelled = False
    one_pass = True

    def __init__(
        self, examples: Streamed, count: Callable[[Part], Piece], known: Annotations
    ) -> None:
        self._examples, self._count, self._known = examples, count, known
        first = count(next(examples.peek()))
        self._check_length(len(first.counts), ended=False)
        expected = examples.count or len(first.counts)
        self.rows = max(1, round(first.counts.mean() * expected))
        self.groups = known.group_count(expected)
        self.labelled = known.has_labels(first)
        self._example_count, self._output_rows = examples.count, 0

    @property
    def output_rows(self) -> int:
        return self._output_rows or self.rows

    @property
    def example_count(self) -> int | None:
        return self._example_count

    @property
    def one_prediction_each(self) -> bool:
        return self._known.per_example

    @property
    def texts(self) -> list[str] | None:
        return self._examples.texts

    def describe(self, example: int) -> str:
        return self._examples.describe(example)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        pieces: list[Piece] = []
        done, held, seen = np.zeros((2, 1), np.int64), 0, 0

        def gathered() -> Batch:
            counts = np.hstack([[piece.counts, piece.counts_of_outputs] for piece in pieces])
            first_rows = done + counts.cumsum(axis=1) - counts
            done[:, 0] += counts.sum(axis=1)
            return self._known.batch(pieces, first_rows)

        for part in self._examples.parts():
            seen += len(part.numbers)
            self._check_length(seen, ended=False)
            pieces.append(self._count(part))
            held += int(pieces[-1].counts.sum())
            if held >= rows if rows else held or pieces[-1].counts_of_outputs.any():
                yield gathered()
                pieces, held = [], 0
        self._check_length(seen, ended=True)
        if held:
            yield gathered()
        self.rows, self.groups = int(done[0, 0]), self._known.group_count(seen)
        self._example_count, self._output_rows = seen, int(done[1, 0])
        if not self.rows:
            raise no_rows()

    @property
    def shuffle(self) -> list[int] | None:
        """If the loader may shuffle, what tells this pass's order from another's."""
        return self._examples.prints if self._examples.may_shuffle else None

    def _check_length(self, seen: int, *, ended: bool) -> None:
        for name, given in (("labels", self._known.labels), ("groups", self._known.groups)):
            if given is not None and (seen != len(given) if ended else seen > len(given)):
                raise InputError(
                    f"There are {len(given):,} {name}, but {'only' if ended else 'at least'} "
                    f"{seen:,} examples. Give one for each."
                )


def no_rows() -> InputError:
    return InputError("The inputs give no rows. Check the mask, and drop_first.")
