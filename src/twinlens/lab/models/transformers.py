"""The three Transformers. They differ only in what they read, and in what each slot may see."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from twinlens.lab.models.block import Stack
from twinlens.lab.models.blueprint import START, Blueprint
from twinlens.lab.models.embedding import Embedding
from twinlens.lab.models.layers import Initialiser
from twinlens.lab.models.tap import Tap, untapped, within
from twinlens.lab.models.tile import Tile

MASK = START
"""An encoder reads the targets, among which the start token never occurs, so its id is free."""


def masked(tile: Tile) -> Int[Array, "row position"]:
    """The sentence with every answer hidden."""
    return jnp.where(tile.scored, MASK, tile.targets)


class Decoder(eqx.Module):
    """The paper's model: it reads the sentence so far, and predicts the next token."""

    embedding: Embedding
    stack: Stack

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        self.embedding, self.stack = Embedding(plan, init), Stack(plan, init)

    def __call__(self, tile: Tile, tap: Tap = untapped) -> Float[Array, "token vocab"]:
        x = self.embedding(tile.inputs, tile)
        return self.embedding.scores(self.stack(x, tile, tap, causal=True))


class Encoder(eqx.Module):
    """Reads the whole masked sentence at once, and names each answer where it stands."""

    embedding: Embedding
    stack: Stack

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        self.embedding, self.stack = Embedding(plan, init), Stack(plan, init)

    def __call__(self, tile: Tile, tap: Tap = untapped) -> Float[Array, "token vocab"]:
        x = self.embedding(masked(tile), tile)
        return self.embedding.scores(self.stack(x, tile, tap, causal=False))


class EncoderDecoder(eqx.Module):
    """An encoder reads the masked sentence; a decoder writes the real one, consulting it."""

    source_embedding: Embedding
    encoder: Stack
    embedding: Embedding
    decoder: Stack

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        source_plan = replace(plan, tied_embeddings=True)  # it scores nothing, so has no readout
        self.source_embedding, self.encoder = Embedding(source_plan, init), Stack(plan, init)
        self.embedding, self.decoder = Embedding(plan, init), Stack(plan, init, cross=True)

    def __call__(self, tile: Tile, tap: Tap = untapped) -> Float[Array, "token vocab"]:
        source = self.source_embedding(masked(tile), tile)
        encoded = self.encoder(source, tile, within("encoder.", tap), causal=False)
        x = self.embedding(tile.inputs, tile)
        return self.embedding.scores(self.decoder(x, tile, tap, causal=True, encoded=encoded))
