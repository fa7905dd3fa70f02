"""The rows that subjects share, and the batches of inputs that give them."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from twinlens.lens.components import NO_LABEL
from twinlens.support.randomness import scramble


@dataclass(frozen=True)
class RowIndex:
    """What is known of some rows. A row is one example or one token, and is the same for every
    subject."""

    ids: Int[np.ndarray, " row"]
    """Each row's number among all the rows."""
    groups: Int[np.ndarray, " row"]
    """Rows that are not independent, such as one sentence's, share a number. Counted from 0."""
    labels: Int[np.ndarray, " row"] | None = None
    scored: Bool[np.ndarray, " row"] | None = None
    """The rows whose outputs count, if not all of them."""
    examples: Int[np.ndarray, " row"] | None = None
    """Each row's example, if an example has several rows."""
    positions: Int[np.ndarray, " row"] | None = None
    """Then also each row's place in its example."""
    blocks: Int[np.ndarray, " row"] = None  # type: ignore[assignment]
    """Each row's block of the jackknife. It is known once all the rows have been collected."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: slice | np.ndarray) -> "RowIndex":
        columns = (getattr(self, column.name) for column in fields(RowIndex))
        chosen: list[Any] = [None if x is None else x[places] for x in columns]
        return RowIndex(*chosen)

    @property
    def example_numbers(self) -> Int[np.ndarray, " row"]:
        return self.ids if self.examples is None else self.examples

    @cached_property
    def group_count(self) -> int:
        has_rows = np.zeros(self.groups.max(initial=-1) + 1, bool)
        has_rows[self.groups] = True
        return int(has_rows.sum())

    def chunks(self, most: int) -> Iterator["RowIndex"]:
        """Runs of nearly equal length."""
        count = -(-len(self) // most)
        for number in range(count):
            yield self[number * len(self) // count : (number + 1) * len(self) // count]

    def in_one_block(self) -> "RowIndex":
        return replace(self, blocks=np.zeros(len(self), np.uint8))

    def counted(self) -> "RowIndex":
        """Those whose outputs count."""
        return self if self.scored is None else self[self.scored]

    def labelled(self) -> "RowIndex":
        return self if self.labels is None else self[self.labels != NO_LABEL]

    @staticmethod
    def joined(parts: Sequence["RowIndex"]) -> "RowIndex":
        """In the order of their ids."""
        columns = ([getattr(part, column.name) for part in parts] for column in fields(RowIndex))
        whole = [None if any(x is None for x in own) else np.concatenate(own) for own in columns]
        rows = RowIndex(*whole)  # type: ignore[arg-type]
        return rows[np.argsort(rows.ids)]


@dataclass(frozen=True, kw_only=True)
class Batch(RowIndex):
    """Some of the inputs, and the rows that they give. No example is split between batches."""

    content: Any = None
    """What the subjects read: texts, say, or packed sentences. Arrays need only the ids."""
    outputs: RowIndex | None = None
    """The rows of the outputs, if the layers are pooled but each position has a prediction."""

    @property
    def of_outputs(self) -> RowIndex:
        return self if self.outputs is None else self.outputs


def runs(labels: np.ndarray) -> list[tuple[int, slice]]:
    """Each of some sorted labels, and where it is."""
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    return [(int(labels[start]), slice(start, stop)) for start, stop in pairwise(edges)]


def identities_of(examples: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(example, len(numbers)) for example in examples])


class Inputs(Protocol):
    @property
    def rows(self) -> int:
        """How many rows one pass gives. Until a stream has been read, this is an estimate."""

    @property
    def output_rows(self) -> int:
        return self.rows

    @property
    def groups(self) -> int:
        """How many groups they fall into, likewise."""

    @property
    def example_count(self) -> int | None:
        """None for a stream that has not been read, and does not say."""
        return self.groups

    @property
    def one_prediction_each(self) -> bool:
        """Whether an example has one prediction, even if it has a row for each position."""
        return False

    @property
    def origins(self) -> np.ndarray | None:
        """Each example's number among all the inputs, if these were drawn from a list."""
        return None

    @property
    def labelled(self) -> bool:
        """Whether the batches have labels."""

    @property
    def texts(self) -> Sequence[str] | None:
        """The examples, if they are a list of texts."""
        return None

    @property
    def identities(self) -> np.ndarray | None:
        """A number for each example, equal for identical ones, if the examples can be seen."""
        return None if self.texts is None else identities_of(self.texts)

    @property
    def as_given(self) -> bool:
        """Whether every row counts in its own group, as a study has it, and nothing is settled."""
        return False

    @property
    def one_pass(self) -> bool:
        """Whether a second pass might not bring the same batches."""
        return False

    @property
    def index(self) -> RowIndex | None:
        """All the rows, if any of them can be had again at little cost."""
        return None

    def holding(self, ids: np.ndarray) -> Iterator[Batch]:
        """With an `index`: batches, in order, that hold these rows. They may hold others."""
        return self.batches()

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """One pass, in whatever batches are quickest to run.

        Or in batches of about so many `rows`, each a fair mix of the whole, for the measures that
        shuffle within a batch.
        """

    def describe(self, example: int) -> str:
        """An example as a person would know it: its text, say, or its file's name."""


class Rows(NamedTuple):
    """Something that a network computes, at each real position that it has: never pooled."""

    values: np.ndarray
    examples: Int[np.ndarray, " row"]
    positions: Int[np.ndarray, " row"]

    def lines_up_with(self, other: "Rows") -> bool:
        return np.array_equal(self.examples, other.examples)


def draws(examples: np.ndarray, positions: np.ndarray, seed: int) -> np.ndarray:
    """A uniform number for each prediction: the same for every network, however it is batched."""
    return np.asarray(scramble(examples * 2**24 + positions, "drawn classes", seed) / 2.0**64)
