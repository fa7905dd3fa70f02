"""Train a study's models with `decoder.c`. `twinlens study` then compares them, and reports.

python -m benchmarks.native.train STUDY RUN [SETTING=VALUE]...
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks.native.step import NativeTrainer
from twinlens.errors import Failure
from twinlens.lab.runner import machine
from twinlens.lab.runner.engines import note_engine, unfinished
from twinlens.lab.runner.run import note_environment, opened
from twinlens.lab.runner.train import ModelRun, finish
from twinlens.lab.study.folder import OURS, RunFolder
from twinlens.lab.study.study_file import load_config
from twinlens.support.manifest import earlier_results
from twinlens.support.progress import observer

TOLERANCE = 1e-4
"""Of the gradient's norm. Rounding alone gives about a hundredth of it."""

native_trainer = cache(NativeTrainer)


def start_worker() -> None:
    machine.start_jax()
    machine.keep_compiled_programs()


def gradient_error(path: Path, name: str) -> float:
    """The median of three batches: in about one of ten, rounding tips a ReLU that is at zero."""
    folder = RunFolder.open(path)
    member = folder.config.members[name]
    trainer = native_trainer(member.plan, member.recipe)
    weights, size = trainer.start(member.seed or 0).weights, member.recipe.batch_size
    batches = [folder.splits["train"][at * size : (at + 1) * size] for at in range(3)]
    return median(trainer.gradient_error(weights, batch) for batch in batches)


def train_model(path: Path, name: str) -> str:
    folder = RunFolder.open(path)
    member = folder.config.members[name]
    run = ModelRun(folder, member, on_warning=print)
    run.trainer = native_trainer(member.plan, member.recipe)
    finish([run], on_progress=lambda share: None)  # `twinlens status` shows it
    return name


def train_study(source: str, path: Path, *assignments: str) -> None:
    folder = RunFolder(path, load_config(source, assignments, earlier_results(path, "study", OURS)))
    os.environ.update(machine.worker_environment(0, on_cpu=True))
    with (
        observer() as shown,
        opened(folder, shown),
        ProcessPoolExecutor(machine.cores(), get_context("spawn"), start_worker) as pool,
    ):
        members = sorted(unfinished(folder), key=lambda member: -member.plan.cost)
        if not members:
            return
        paths, names = [path] * len(members), [member.name for member in members]
        error = max(pool.map(gradient_error, paths, names))
        if not error < TOLERANCE:
            raise Failure(f"The C's gradient is {error:.2g} away from JAX's. Use twinlens study.")
        note_environment(path, shown)
        note_engine(path, {"engine": "benchmarks.native", "gradient_error": float(f"{error:.2g}")})
        for name in pool.map(train_model, paths, names):
            shown.say(f"Trained {name}.")


if __name__ == "__main__":
    train_study(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
