"""Choosing what trains a study: JAX, or the fused step for the paper's decoder on a GPU."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.lab.models.size import token_cost
from twinlens.lab.runner.machine import jax_takes_gpus, visible_gpus
from twinlens.lab.study.config import Config, Member, by_condition
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.training.fused.card import Card, find_card
from twinlens.lab.training.fused.limits import obstacle
from twinlens.support.manifest import read_manifest, write_manifest

LONG = 4e13
"""In tokens trained on, times `token_cost`: about an hour on two cores. `paper` is 500 times it."""
TO_USE_THE_CPU = 'To train on the CPU all the same, set training.engine to "jax".'


@dataclass(frozen=True)
class Engine:
    card: Card | None = None
    """The fused step's. Without one, JAX trains."""
    reason: str = ""
    """What to tell the user, if the choice was left to twinlens."""


def unfinished(folder: RunFolder) -> list[Member]:
    """The models that still need training or scoring."""
    return [
        member
        for member in folder.config.members.values()
        if not (folder.finished(member) and folder.intact(member))
        and folder.diverged_at(member) is None
    ]


def needs_training(folder: RunFolder) -> bool:
    """Scoring alone needs no engine."""
    return any(member.steps and not folder.intact(member) for member in unfinished(folder))


def keeps_to_the_cores(engine: Engine, folder: RunFolder) -> bool:
    """Whether JAX stays off any card: the fused step has it, or only analysis is left."""
    return bool(engine.card) or not needs_training(folder)


def choose_engine(folder: RunFolder) -> Engine:
    """For this machine. A study whose training is done needs no card."""
    config = folder.config
    if config.training.engine == "jax" or not needs_training(folder):
        return Engine()
    found = _unsuited(config) or find_card()
    if isinstance(found, str):
        return _without_fused(config, found, has_gpu=bool(visible_gpus()))
    if config.training.engine == "fused":
        return Engine(found)
    return Engine(found, f"Training with the fused step, which suits the models and {found.name}.")


def fused_on_slurm(config: Config) -> tuple[bool, str]:
    """Whether one job should train everything, and the reason if the choice was left open. A login
    node has no card to ask, so that job chooses again."""
    if config.training.engine == "jax":
        return False, ""
    fault = _unsuited(config)
    if not (fault or config.slurm.gpus or os.environ.get("TRITON_INTERPRET") == "1"):
        fault = "slurm.gpus is 0"
    if not (fault or find_spec("triton")):
        fault = "Triton, which comes with the gpu extra, is not installed"
    if fault:
        return False, _without_fused(config, fault, has_gpu=config.slurm.gpus > 0).reason
    return True, ""


def is_long(config: Config) -> bool:
    """Whether training on the CPU takes too long to be done unasked, beside an idle GPU."""
    work = sum(
        member.steps * member.recipe.batch_size * token_cost(member.plan)
        for member in config.members.values()
    )
    return work * config.outline.mean_rows > LONG


def _without_fused(config: Config, fault: str, *, has_gpu: bool) -> Engine:
    if config.training.engine == "fused":
        raise InputError(f'The fused step cannot be used: {fault}. Set training.engine to "jax".')
    if has_gpu and not jax_takes_gpus() and is_long(config):
        raise InputError(
            "This study would train for hours or days on the CPU, and leave the GPU idle. The "
            f"fused step cannot be used: {fault}. Nor can JAX use the GPU: it lacks CUDA support, "
            f"or JAX_PLATFORMS is cpu. {TO_USE_THE_CPU}"
        )
    return Engine(reason=f"Training with JAX. The fused step cannot be used: {fault}.")


def _unsuited(config: Config) -> str:
    """One engine trains all the models, so that a comparison is not also one of precisions."""
    if "training.products" in config.factors:
        return "training.products is swept, and the fused step has a precision of its own"
    trained = [member for member in config.members.values() if member.steps]
    for first, *others in by_condition(trained):
        if fault := obstacle(first.plan, first.recipe, steps=first.steps, seeds=1 + len(others)):
            return f"for {first.condition}, {fault}"
    return ""


def note_engine(path: Path, record: dict[str, Any]) -> None:
    """Add to `run.json` the engine that is about to train, if it is not the last one there."""
    manifest = read_manifest(path)
    engines = manifest["engines"]
    if engines[-1:] != [record]:
        write_manifest(path, "study", manifest | {"engines": [*engines, record]})


def fused_record(card: str) -> dict[str, str]:
    """What the fused step's arithmetic depends on."""
    versions = {name: sys.modules[name].__version__ for name in ("twinlens", "torch", "triton")}
    return {"engine": "fused", "card": card, **{name: str(x) for name, x in versions.items()}}


def was_last(path: Path, record: Mapping[str, str]) -> bool:
    return any(record.items() <= each.items() for each in read_manifest(path)["engines"][-1:])
