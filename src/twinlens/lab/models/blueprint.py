"""The description from which a model is built. It needs no JAX, so a study can plan with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Family = Literal["decoder", "encoder", "encoder_decoder", "rnn", "lstm", "construction", "custom"]
Norm = Literal["before", "after"]
Positions = Literal["learned", "sinusoidal", "alibi", "rotary", "none"]

START = 0
"""The token that every example is read from."""

RECURRENT: tuple[Family, ...] = ("rnn", "lstm")
SEES_FUTURE: tuple[Family, ...] = ("encoder", "encoder_decoder")


@dataclass(frozen=True)
class Blueprint:
    """Everything about a model but its seed. The defaults are the paper's."""

    family: Family
    width: int
    vocabulary: int
    max_length: int
    layers: int = 2
    heads: int = 1
    mlp_ratio: int = 4
    norm: Norm = "before"
    tied_embeddings: bool = True
    positions: Positions = "learned"
    maker: "Callable[[Blueprint, int], Any] | UserNetwork | None" = None
    """What builds a `construction` from this and a seed; or a user's `custom` network."""

    @property
    def shares_rows(self) -> bool:
        """Whether several examples may lie in one row of a tile. A user's network would mix
        them."""
        return self.family != "custom"


@dataclass(frozen=True)
class UserNetwork:
    """An Equinox module that is named by its import path. Only building it imports it."""

    path: str
    settings: tuple[tuple[str, Any], ...] = ()
    """From its variant, or from a sweep."""
    offered: tuple[tuple[str, Any], ...] = ()
    """From `[models]`. It takes those that it has."""
