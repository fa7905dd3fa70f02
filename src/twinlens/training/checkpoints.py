"""A model at one step, with all that is needed to train on from there exactly.

A checkpoint holds `weights.NAME`, Adam's `mean.NAME` and `square.NAME`, and `losses`, the loss of
every step so far.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from twinlens.models.blueprint import Blueprint
from twinlens.models.families import Model, skeleton
from twinlens.tensors import Damaged, read_tensors, write_tensors
from twinlens.training.step import Leaves, State, Trainer

Losses = Float[np.ndarray, " step"]
_MOMENTS = {"mean": "mu", "square": "nu"}  # our names, which must not change, and Optax's


def _names(plan: Blueprint, prefix: str) -> list[str]:
    paths = jax.tree.leaves_with_path(skeleton(plan))
    return [
        f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}" for path, _ in paths
    ]


def _leaves(path: Path, stored: dict[str, np.ndarray], plan: Blueprint, prefix: str) -> Leaves:
    found = [stored.get(name, np.empty(0)) for name in _names(plan, prefix)]
    if [leaf.shape for leaf in found] != [leaf.shape for leaf in jax.tree.leaves(skeleton(plan))]:
        raise Damaged(f"{path} belongs to another model. Delete it and run the study again.")
    return [jax.device_put(leaf) for leaf in found]


def save(path: Path, plan: Blueprint, state: State, losses: Losses) -> None:
    parts = {ours: optax.tree.get(state.optimiser, theirs) for ours, theirs in _MOMENTS.items()}
    arrays = {"losses": losses}
    for prefix, leaves in {"weights": state.weights, **parts}.items():
        arrays |= dict(zip(_names(plan, prefix), leaves, strict=True))
    write_tensors(path, arrays)


def load_model(path: Path, plan: Blueprint) -> Model:
    weights = _leaves(path, read_tensors(path), plan, "weights")
    model: Model = jax.tree.unflatten(jax.tree.structure(skeleton(plan)), weights)
    return model


def load_state(path: Path, trainer: Trainer) -> tuple[State, Losses]:
    stored, plan = read_tensors(path), trainer.plan
    moments = {theirs: _leaves(path, stored, plan, ours) for ours, theirs in _MOMENTS.items()}
    count = np.int32(len(stored["losses"]))
    optimiser = optax.tree.set(trainer.start(seed=0).optimiser, count=count, **moments)
    state = State(_leaves(path, stored, plan, "weights"), optimiser)
    # A step reuses its state's memory, so each array must have memory of its own.
    return jax.tree.map(jnp.copy, state), stored["losses"]
