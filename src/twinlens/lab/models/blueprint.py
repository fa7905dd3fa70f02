"""The description from which a model is built. It needs no JAX, so a study can plan with it."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["decoder", "encoder", "encoder_decoder", "rnn", "lstm", "construction"]
Norm = Literal["before", "after"]
Positions = Literal["learned", "sinusoidal", "alibi", "rotary", "none"]

RECURRENT: tuple[Family, ...] = ("rnn", "lstm")
SEES_FUTURE: tuple[Family, ...] = ("encoder", "encoder_decoder")


@dataclass(frozen=True)
class Blueprint:
    """Everything about a model but its seed. The defaults are the paper's."""

    family: Family
    width: int
    bracket_types: int
    max_length: int
    max_depth: int
    """The deepest nesting that `construction` can count. No other family reads it."""
    layers: int = 2
    heads: int = 1
    mlp_ratio: int = 4
    norm: Norm = "before"
    tied_embeddings: bool = True
    positions: Positions = "learned"

    @property
    def parameters(self) -> int:
        """How many weights the model has, known without building it."""
        d, vocabulary = self.width, 2 * self.bracket_types + 2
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
    def cost(self) -> int:
        """Of one token, in weights. It only orders the work and weighs progress."""
        return self.parameters + 40_000  # what even a tiny model spends


def construction_width(bracket_types: int, max_depth: int) -> int:
    """Room for two bracket types and a depth, all one-hot, and eight single numbers."""
    return max(80, 2 * bracket_types + (max_depth + 1) + 8)
