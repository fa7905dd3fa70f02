"""What every model reads: rows of equal length, each holding sentences end to end."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Tile(NamedTuple):
    """Each slot reads its input and is asked for its target, the token that comes next.

    Most of a network treats every token alone, so activations are kept as `token × width`, with
    the rows end to end. Attention and recurrence `fold` them back into rows.
    """

    inputs: Int[Array, "row position"]
    targets: Int[Array, "row position"]
    positions: Int[Array, "row position"]
    """Counted from 0 in each sentence."""
    sentences: Int[Array, "row position"]
    """Which sentence the slot belongs to; −1 for padding."""
    weights: Float[Array, "row position"]
    """The slot's share of the loss."""
    scored: Bool[Array, "row position"]
    """Whether its target is one of the task's answers."""

    def fold(self, x: Float[Array, "token width"]) -> Float[Array, "row position width"]:
        return x.reshape(*self.inputs.shape, -1)

    def same_sentence(self) -> Bool[Array, "row position position"]:
        """An encoder's mask: a slot may look at any slot of its own sentence."""
        return self.sentences[:, :, None] == self.sentences[:, None, :]

    def past(self) -> Bool[Array, "row position position"]:
        """A decoder's mask: a slot may look at itself and at earlier slots of its sentence."""
        slot = jnp.arange(self.inputs.shape[1])
        return self.same_sentence() & (slot[:, None] >= slot[None, :])
