"""A model at one step, with all that is needed to train on from there exactly.

A checkpoint holds `weights.NAME`, Adam's `mean.NAME` and `square.NAME` or SGD's `momentum.NAME`,
and `losses`, the loss of every step so far.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.families import Model, skeleton
from twinlens.lab.training.step import State, Trainer, Vector, own_copy, unflatten
from twinlens.support.tensors import Damaged, read_tensors

Losses = Float[np.ndarray, " step"]
Checkpoint = dict[str, np.ndarray]
_MOMENTS = {"mean": "mu", "square": "nu", "momentum": "trace"}
"""Our names, which must not change, and Optax's."""


def _moments(state: State) -> dict[str, Any]:
    """Those that its optimiser has."""
    found = {ours: optax.tree.get(state.optimiser, theirs) for ours, theirs in _MOMENTS.items()}
    return {name: vector for name, vector in found.items() if vector is not None}


def _names(plan: Blueprint, prefix: str) -> list[str]:
    paths = jax.tree.leaves_with_path(skeleton(plan))
    return [
        f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}" for path, _ in paths
    ]


def _leaves(
    path: Path, stored: dict[str, np.ndarray], plan: Blueprint, prefix: str
) -> list[np.ndarray]:
    found = [stored.get(name, np.empty(0)) for name in _names(plan, prefix)]
    if [leaf.shape for leaf in found] != [leaf.shape for leaf in jax.tree.leaves(skeleton(plan))]:
        raise Damaged(f"{path} belongs to another model. Delete it and run the study again.")
    return found


def as_checkpoint(plan: Blueprint, state: State, losses: Losses) -> Checkpoint:
    arrays = {"losses": losses}
    for prefix, vector in {"weights": state.weights, **_moments(state)}.items():
        arrays |= by_name(plan, vector, prefix)
    return arrays


def by_name(plan: Blueprint, vector: Vector, prefix: str) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves(unflatten(plan, np.asarray(vector)))
    return dict(zip(_names(plan, prefix), leaves, strict=True))


def read_checkpoint(path: Path, plan: Blueprint) -> Checkpoint:
    stored = read_tensors(path)
    _leaves(path, stored, plan, "weights")
    return stored


def load_model(path: Path, plan: Blueprint) -> Model:
    weights = jax.device_put(_leaves(path, read_tensors(path), plan, "weights"))
    model: Model = jax.tree.unflatten(jax.tree.structure(skeleton(plan)), weights)
    return model


def load_state(path: Path, trainer: Trainer) -> tuple[State, Losses]:
    stored = read_tensors(path)

    def vector(prefix: str) -> Any:
        return np.concatenate([x.ravel() for x in _leaves(path, stored, trainer.plan, prefix)])

    blank = trainer.start(seed=0)
    moments = {_MOMENTS[name]: vector(name) for name in _moments(blank)}
    count = np.int32(len(stored["losses"]))
    optimiser = optax.tree.set(blank.optimiser, count=count, **moments)
    return own_copy(State(vector("weights"), optimiser)), stored["losses"]
