"""Tokens in, and scores over tokens out."""

import equinox as eqx
from jaxtyping import Array, Float, Int

from twinlens.lab.models.blueprint import RECURRENT, Blueprint
from twinlens.lab.models.layers import Initialiser
from twinlens.lab.models.positions import sinusoids
from twinlens.lab.models.tile import Tile


class Embedding(eqx.Module):
    tokens: Float[Array, "vocab width"]
    places: Float[Array, "position width"] | None
    """One learned vector for each position, if positions are learned."""
    readout: Float[Array, "vocab width"] | None
    """The output layer's own table, unless it is tied to `tokens`."""
    sinusoidal: bool = eqx.field(static=True)

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        vocabulary = plan.vocabulary
        positions = "none" if plan.family in RECURRENT else plan.positions
        self.tokens = init.table(vocabulary, plan.width)
        self.places = init.table(plan.max_length, plan.width) if positions == "learned" else None
        self.readout = None if plan.tied_embeddings else init.table(vocabulary, plan.width)
        self.sinusoidal = positions == "sinusoidal"

    def __call__(
        self, tokens: Int[Array, "row position"], tile: Tile
    ) -> Float[Array, "token width"]:
        x, positions = self.tokens[tokens.ravel()], tile.positions.ravel()
        if self.sinusoidal:  # Scaled up as in Vaswani et al., or the waves would drown the tokens.
            x = x * x.shape[1] ** 0.5 + sinusoids(positions, x.shape[1])
        return x if self.places is None else x + self.places[positions]

    def scores(self, x: Float[Array, "token width"]) -> Float[Array, "token vocab"]:
        return x @ (self.tokens if self.readout is None else self.readout).T
