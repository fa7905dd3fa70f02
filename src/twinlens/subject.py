"""What the lens compares: named things that give activations for batches of shared inputs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Int

LOGITS = "logits"
"""The component that holds a subject's output scores, rows × classes."""


@dataclass(frozen=True)
class Batch:
    """Some of the inputs. A row is one example or one token, and is the same for every subject."""

    content: Any
    """What the subjects read: row numbers for arrays, packed sentences for the lab's models."""
    ids: Int[np.ndarray, " row"]
    """Each row's number among all the rows."""
    groups: Int[np.ndarray, " row"]
    """Rows that are not independent, such as one sentence's, share a number. Counted from 0."""
    labels: Int[np.ndarray, " row"] | None = None
    scored: Bool[np.ndarray, " row"] | None = None
    """The rows whose outputs count, if not all of them."""


class Inputs(Protocol):
    @property
    def rows(self) -> int:
        """How many rows one pass gives."""

    @property
    def groups(self) -> int:
        """How many groups they fall into."""

    @property
    def labelled(self) -> bool:
        """Whether the batches have labels."""

    def batches(self, rows: int) -> Iterator[Batch]:
        """One pass, in batches of about this many rows. Every pass gives the same batches.

        Floors come from shuffling within a batch, so each should be a fair mix of the whole.
        """


class Subject(Protocol):
    @property
    def widths(self) -> Mapping[str, int]:
        """Each component's number of features, in forward order. `LOGITS` is among them, if any."""

    def read(self, batch: Batch, components: Collection[str]) -> Mapping[str, np.ndarray]:
        """These components for this batch, each rows × features."""
