"""Weight matrices, as attribution needs them: each by itself, under the reference's name for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np


class Original(NamedTuple):
    """One of the reference's matrices."""

    inputs: int
    outputs: int
    size: int
    """In bytes."""
    is_table: bool
    """Whether its rows are looked up by id, and not multiplied."""
    is_plain: bool
    """Whether it is such a table or one product, which any format can hold. Not a convolution."""


class Precision(NamedTuple):
    """A more precise way to store a matrix."""

    name: str
    added_bytes: int
    error: float
    """What is left of the error that it has now, as a share of that."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """The candidate's version of one of the reference's matrices."""

    name: str
    """What the tool that made the candidate calls it. Tied matrices have one name."""
    apply: Callable[[Any], Any]
    """From rows, or ids, to the candidate's product, by its own arithmetic."""
    precisions: Sequence[Precision] = ()
    """From the cheapest to the most precise."""
    is_module: bool = False
    """Whether `apply` is a PyTorch module, which takes the whole batch as the reference's does."""
    by_example: bool = False
    """Whether its result for a row may depend on the other rows, so that it takes one example's."""
    has_bias: bool = False
    other_order: np.ndarray | None = None
    """An order of its outputs that may be the reference's, since converters permute some."""


@runtime_checkable
class HoldingMatrices(Protocol):
    def matrices(self, originals: Mapping[str, Original]) -> dict[str, Matrix]:
        """Its own versions of those that it has."""

    def how_to_keep(self, precisions: Mapping[str, str]) -> tuple[str, str]:
        """To store the matrices of these names at these precisions: what to do, and the very text
        that its tool takes."""


def same_module(path: str, paths: Sequence[str]) -> str | None:
    """The one among `paths` that is this module, inside or outside of a wrapper."""
    if path in paths:
        return path
    found = [x for x in paths if x.endswith(f".{path}") or path.endswith(f".{x}")]
    longest = [x for x in found if len(x) == max(map(len, found))]
    return longest[0] if len(longest) == 1 else None
