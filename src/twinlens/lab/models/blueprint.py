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
    maker: Callable[["Blueprint", int], Any] | None = None
    """From this and a seed to the model, for a `construction` and for a user's `custom` network."""

    @property
    def parameters(self) -> int:
        """How many weights the model has, known without building it unless it is a user's."""
        if isinstance(self.maker, UserNetwork):
            from twinlens.lab.models.families import weight_count

            return weight_count(self)
        d, vocabulary = self.width, self.vocabulary
        readout = 0 if self.tied_embeddings else vocabulary * d
        if self.family in RECURRENT:
            gates = 4 if self.family == "lstm" else 1
            return vocabulary * d + self.layers * gates * d * (2 * d + 1) + 2 * d + readout
        attention, norm = 4 * d * (d + 1), 2 * d
        block = attention + self.mlp_ratio * d * (2 * d + 1) + d + 2 * norm
        embedding = d * (vocabulary + self.max_length * (self.positions == "learned"))
        stack = embedding + self.layers * block + norm * (self.norm == "before")
        if self.family == "encoder_decoder":
            return 2 * stack + self.layers * (attention + norm) + readout
        return stack + readout

    @property
    def shares_rows(self) -> bool:
        """Whether several examples may lie in one row of a tile. A user's network would mix
        them."""
        return self.family != "custom"

    @property
    def cost(self) -> int:
        """Of one token, in weights. It only orders the work and weighs progress."""
        return self.parameters + 40_000  # what even a tiny model spends


@dataclass(frozen=True)
class UserNetwork:
    """An Equinox module that is named by its import path. Only a call imports it."""

    path: str
    settings: tuple[tuple[str, Any], ...] = ()
    """From its variant, or from a sweep."""
    offered: tuple[tuple[str, Any], ...] = ()
    """From `[models]`. It takes those that it has."""

    def __call__(self, plan: Blueprint, seed: int) -> Any:
        from twinlens.lab.models.custom import adapted

        return adapted(self, plan, seed)
