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
        """About how many weights the model has, for estimates of memory and disk."""
        block = 4 + 2 * self.mlp_ratio
        squares = {"rnn": 2, "lstm": 8, "encoder_decoder": 2 * block + 4}.get(self.family, block)
        table_rows = (2 * self.bracket_types + 2) * (1 if self.tied_embeddings else 2)
        if self.positions == "learned" and self.family not in RECURRENT:
            table_rows += self.max_length
        return self.width * (self.layers * squares * (self.width + 1) + table_rows)


def construction_width(bracket_types: int, max_depth: int) -> int:
    """Room for two bracket types and a depth, all one-hot, and eight single numbers."""
    return max(80, 2 * bracket_types + (max_depth + 1) + 8)
