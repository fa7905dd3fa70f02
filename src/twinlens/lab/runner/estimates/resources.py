"""How much memory and disk a study needs, worked out before anything is made."""

import shutil
from pathlib import Path

import psutil

from twinlens.errors import InputError
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.size import parameters
from twinlens.lab.runner.machine import default_workers
from twinlens.lab.study.config import Config, Member
from twinlens.lab.study.folder import RunFolder
from twinlens.support.sizes import in_bytes, memory_budget

_FLOAT = 4
_IDLE_WORKER = 600 * 10**6  # Python, JAX and the compiled programs
_RESULTS_PER_PAIR = 2_500_000  # a generous allowance for tables and stored analysis
_REPORT = 15 * 10**6


def _data_bytes(config: Config) -> float:
    """A row has a token, whether it is scored, and perhaps a breakdown."""
    data, outline = config.data, config.outline
    tested = sum(8 + 7 * split.mean_rows for split in outline.splits.values())
    return data.train_sentences * (8 + 7 * outline.mean_rows) + data.eval_sentences * tested


def _checkpoint_bytes(member: Member, step: int) -> int:
    return _FLOAT * (3 * parameters(member.plan) + step)


def disk_needed(folder: RunFolder) -> float:
    """For what the folder does not hold yet."""
    config = folder.config
    needed = _REPORT + _RESULTS_PER_PAIR * len(config.members) ** 2 / 8
    if not folder.split_path("train").exists():
        needed += _data_bytes(config)
    for member in config.members.values():
        missing = set(member.checkpoints) - folder.saved(member, "step").keys()
        resume_points = [member.steps] * 2 if missing else []
        needed += sum(_checkpoint_bytes(member, step) for step in (*missing, *resume_points))
    return needed


def _model_memory(plan: Blueprint) -> float:
    slots = max(512, plan.max_length)
    per_slot = (
        (20 + 2 * plan.mlp_ratio) * plan.width
        + 4 * plan.heads * plan.max_length
        + 2 * plan.vocabulary
    )
    return _FLOAT * (12 * parameters(plan) + 2 * plan.layers * slots * per_slot)


def worker_memory(config: Config) -> float:
    plans = [member.plan for member in config.members.values()]
    batch_size = max(member.recipe.batch_size for member in config.members.values())
    batch = 25 * batch_size * config.data.max_length
    training = max(map(_model_memory, plans)) + batch
    analysis = sum(_FLOAT * parameters(plan) for plan in plans)
    # Sampling holds the training set twice over, and the set of its structures.
    return _IDLE_WORKER + 2 * _data_bytes(config) + max(training, analysis)


def check_disk(folder: RunFolder) -> None:
    existing: Path = next(p for p in (folder.path, *folder.path.absolute().parents) if p.exists())
    needed, free = disk_needed(folder), shutil.disk_usage(existing).free
    if needed > free:
        raise InputError(
            f"This study needs about {in_bytes(needed)} of disk, and {existing} has "
            f"{in_bytes(free)} free. Free some space, use another folder, or lower "
            "training.checkpoints_per_decade or models.widths."
        )


def workers_that_fit(config: Config, asked: int | None, *, on_cpu: bool = False) -> int:
    """The number asked for; or by default, as many as there are cores and memory for."""
    each, free = worker_memory(config), psutil.virtual_memory().available
    if each * (asked or 1) > free:
        fix = "Use fewer --workers, or lower" if each <= free else "Lower"
        raise InputError(
            f"This study needs about {in_bytes(each * (asked or 1))} of memory, and "
            f"{in_bytes(free)} is free. {fix} models.widths, data.max_length or "
            "data.train_sentences."
        )
    with_analysis = each + memory_budget(config.analysis.memory)
    return asked or max(1, min(default_workers(on_cpu=on_cpu), int(free // with_analysis)))
