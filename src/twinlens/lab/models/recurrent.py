"""Recurrent language models: all that they know of the past is one state, handed along."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.embedding import Embedding
from twinlens.lab.models.layers import Initialiser, LayerNorm, Linear
from twinlens.lab.models.tap import Tap, untapped, within
from twinlens.lab.models.tile import Tile

State = Float[Array, "row state"]


def unroll(
    step: Callable[[State, Float[Array, "row drive"]], State],
    drive: Float[Array, "token drive"],
    size: int,
    tile: Tile,
) -> Float[Array, "token state"]:
    """Every stateₜ = step(stateₜ₋₁, driveₜ), starting from zero at each sentence."""

    def advance(state: State, slot: tuple[Array, Array]) -> tuple[State, State]:
        drive, position = slot
        state = step(jnp.where(position[:, None] == 0, 0, state), drive)
        return state, state

    start = jnp.zeros((len(tile.inputs), size), drive.dtype)
    _, states = jax.lax.scan(advance, start, (tile.fold(drive).swapaxes(0, 1), tile.positions.T))
    return states.swapaxes(0, 1).reshape(-1, size)


class Elman(eqx.Module):
    """hₜ = tanh(W·hₜ₋₁ + U·xₜ + b)"""

    drive: Linear
    feedback: Float[Array, "width width"]

    def __init__(self, width: int, init: Initialiser) -> None:
        self.drive, self.feedback = Linear(width, width, init), init.matrix(width, width)

    def __call__(
        self, x: Float[Array, "token width"], tile: Tile, tap: Tap
    ) -> Float[Array, "token width"]:
        def step(hidden: State, drive: Array) -> State:
            return jnp.tanh(hidden @ self.feedback.T + drive)

        return tap("hidden", unroll(step, self.drive(x), x.shape[1], tile))


class LSTM(eqx.Module):
    """cₜ = σ(f)·cₜ₋₁ + σ(i)·tanh(g) and hₜ = σ(o)·tanh(cₜ)

    The gates are the four parts of (i, f, g, o) = W·hₜ₋₁ + U·xₜ + b.
    """

    drive: Linear
    feedback: Float[Array, "gates width"]

    def __init__(self, width: int, init: Initialiser) -> None:
        self.drive, self.feedback = Linear(width, 4 * width, init), init.matrix(width, 4 * width)

    def __call__(
        self, x: Float[Array, "token width"], tile: Tile, tap: Tap
    ) -> Float[Array, "token width"]:
        def step(state: State, drive: Array) -> State:
            cell, hidden, _ = jnp.split(state, 3, axis=1)
            write, keep, news, show = jnp.split(hidden @ self.feedback.T + drive, 4, axis=1)
            cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(news)
            return jnp.hstack([cell, jax.nn.sigmoid(show) * jnp.tanh(cell), show])

        # The output gate comes along, so that what the tap does to the cell reaches the next layer.
        cell, _, show = jnp.split(unroll(step, self.drive(x), 3 * x.shape[1], tile), 3, axis=1)
        return tap("hidden", jax.nn.sigmoid(show) * jnp.tanh(tap("cell", cell)))


class Recurrent(eqx.Module):
    """Recurrent layers between the same embedding, last norm and readout as the decoder's."""

    embedding: Embedding
    layers: list[Elman | LSTM]
    final_norm: LayerNorm

    def __init__(self, plan: Blueprint, init: Initialiser) -> None:
        layer = LSTM if plan.family == "lstm" else Elman
        self.embedding = Embedding(plan, init)
        self.layers = [layer(plan.width, init) for _ in range(plan.layers)]
        self.final_norm = LayerNorm(plan.width)

    def __call__(self, tile: Tile, tap: Tap = untapped) -> Float[Array, "token vocab"]:
        x = tap("embedding", self.embedding(tile.inputs, tile))
        for number, layer in enumerate(self.layers, start=1):
            x = layer(x, tile, within(f"layer{number}.", tap))
        return self.embedding.scores(tap("final", self.final_norm(x)))
