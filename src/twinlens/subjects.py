"""What the lens compares: named things that give activations for batches of shared inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Int

LOGITS = "logits"
"""The component that holds a subject's output scores, rows × classes."""

Wanted = Callable[[Int[np.ndarray, " group"]], Bool[np.ndarray, " group"]]


@dataclass(frozen=True)
class Batch:
    """Some of the inputs. A row is one example or one token, and is the same for every subject."""

    content: Any
    """What the subjects read: texts, say, or packed sentences. Arrays need only the ids."""
    ids: Int[np.ndarray, " row"]
    """Each row's number among all the rows."""
    groups: Int[np.ndarray, " row"]
    """Rows that are not independent, such as one sentence's, share a number. Counted from 0."""
    labels: Int[np.ndarray, " row"] | None = None
    scored: Bool[np.ndarray, " row"] | None = None
    """The rows whose outputs count, if not all of them."""
    examples: Int[np.ndarray, " row"] | None = None
    """Each row's example, if an example has several rows. None is split between batches."""
    positions: Int[np.ndarray, " row"] | None = None
    """Then also each row's place in its example."""


class Inputs(Protocol):
    @property
    def rows(self) -> int:
        """How many rows one pass gives. A stream may overestimate until it has been read."""

    @property
    def groups(self) -> int:
        """How many groups they fall into, likewise."""

    @property
    def labelled(self) -> bool:
        """Whether the batches have labels."""

    @property
    def can_skip(self) -> bool:
        """Whether a pass over a few of the groups costs only their share."""

    def batches(self, rows: int, wanted: Wanted | None = None) -> Iterator[Batch]:
        """One pass, in batches of about this many rows. It may leave out groups not `wanted`.

        Floors come from shuffling within a batch, so each should be a fair mix of the whole.
        """

    def describe(self, example: int) -> str:
        """An example as a person would know it: its text, say, or its file's name."""


class Subject:
    """The defaults suit a subject that is already in memory."""

    @property
    def widths(self) -> Mapping[str, int]:
        """Each component's number of features, in forward order. `LOGITS` is among them, if any."""
        raise NotImplementedError

    def read(self, batch: Batch, components: Collection[str]) -> Mapping[str, np.ndarray]:
        """These components for this batch, each rows × features."""
        raise NotImplementedError

    @property
    def classes(self) -> Sequence[str] | None:
        """What each column of the outputs stands for, if that is known."""
        return None

    @property
    def output_fault(self) -> str:
        """Why outputs that it has cannot be compared, if that is so."""
        return ""

    @property
    def weight_bytes(self) -> int:
        """The memory that it holds while it is in use."""
        return 0

    def release(self) -> None:
        """Give that memory back, if it can be had again when needed."""


Setting = tuple[Mapping[str, Subject], Inputs]
"""Subjects by name, and the inputs that they share."""
