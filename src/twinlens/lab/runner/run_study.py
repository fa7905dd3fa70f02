"""A study from start to finish: check, sample, train, compare, report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twinlens.errors import Failure, InputError
from twinlens.lab.analysis.plan import comparable, missing_comparisons
from twinlens.lab.analysis.tabulate import population_warnings
from twinlens.lab.report.results import finish
from twinlens.lab.runner.checks import check
from twinlens.lab.runner.engines import (
    TO_USE_THE_CPU,
    Engine,
    is_long,
    keeps_to_the_cores,
    needs_training,
    note_engine,
)
from twinlens.lab.runner.jobs import Train, TrainFused, missing_scores, training
from twinlens.lab.runner.machine import gpus
from twinlens.lab.runner.occupancy import locked, queued_jobs
from twinlens.lab.runner.pool import Pool
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import OURS, RunFolder
from twinlens.support.manifest import earlier_results, environment, read_manifest, write_manifest
from twinlens.support.progress import Observer
from twinlens.support.saving import exclusive


@contextmanager
def opened(folder: RunFolder, observer: Observer) -> Iterator[None]:
    """Check the study, then hold its folder with the settings and the splits in place."""
    is_new = earlier_results(folder.path, "study", OURS) is None
    checked = check(folder) if is_new else None  # bad input must not leave an empty folder behind
    with locked(folder.path):
        if jobs := queued_jobs(folder.path):
            raise InputError(
                f"Slurm is still working on {folder.path}. Wait for it, or first stop it with: "
                f"scancel {' '.join(jobs)}"
            )
        with exclusive(folder.path):  # against a report or a comparison that is being saved there
            if not checked or earlier_results(folder.path, "study", OURS):
                checked = check(folder)
            manifest, splits = checked
            for warning in manifest["warnings"]:
                observer.warn(warning)
            folder.sweep()
            write_manifest(folder.path, "study", manifest)
        for split, sentences in splits.sentences.items():
            folder.write_split(split, sentences)
        del checked, splits
        yield


def note_environment(path: Path, observer: Observer) -> None:
    """Record this machine, and say so if the study has been on another."""
    manifest, here = read_manifest(path), environment()
    if manifest["environments"][-1:] == [here]:
        return
    if manifest["environments"]:
        before = manifest["environments"][-1]
        changed = ", ".join(name for name in here if here[name] != before.get(name))
        observer.warn(
            f"The study continues with a different {changed}, so its last digits may differ from "
            "an undisturbed run's. The change is recorded in run.json."
        )
    write_manifest(path, "study", manifest | {"environments": [*manifest["environments"], here]})


def train(pool: Pool, members: list[Member], engine: Engine, *, stacked: bool) -> None:
    folder = pool.folder
    jobs: list[Train | TrainFused] = []
    given = members
    if engine.card:
        trained = [member.name for member in members if member.steps]
        jobs.append(TrainFused(trained, engine.card.name, engine.card.device))
        members = [member for member in members if not member.steps]
    jobs += training(members, stacked=stacked)
    firsts = [folder.config.members[job.models[0]] for job in jobs]
    begun = [folder.furthest(member) / max(member.steps, 1) for member in firsts]
    pool.run("Training", jobs, head_start=begun)
    if engine.card and pool.failures and _may_fall_back(folder):
        reason = pool.failures[0].strip().splitlines()[-1]
        if is_long(folder.config):
            raise Failure(
                f"{pool.failures[0].strip()}\nThe fused step failed, and without it this study "
                f"would train for hours or days. {TO_USE_THE_CPU}"
            )
        pool.observer.warn(f"Training with JAX on the CPU, since the fused step failed. {reason}")
        pool.failures.clear()
        note_engine(folder.path, {"engine": "jax"})
        train(pool, given, Engine(), stacked=False)


def _may_fall_back(folder: RunFolder) -> bool:
    """One engine trains all the models, so not once the fused step has made a start."""
    untrained = not any(map(folder.furthest, folder.config.members.values()))
    return folder.config.training.engine == "auto" and untrained


def analyse(pool: Pool) -> None:
    pool.run("Scoring", missing_scores(pool.folder))
    pool.run("Comparing", missing_comparisons(pool.folder))


def run_study(folder: RunFolder, engine: Engine, workers: int, observer: Observer) -> list[str]:
    """Do whatever the folder lacks, on this machine. Gives the report's findings."""
    with opened(folder, observer):
        note_environment(folder.path, observer)
        members = list(folder.config.members.values())
        if not engine.card and needs_training(folder):
            note_engine(folder.path, {"engine": "jax"})
        with Pool(folder, workers, observer, on_cpu=keeps_to_the_cores(engine, folder)) as pool:
            train(pool, members, engine, stacked=bool(gpus()))
            for warning in population_warnings(folder):
                observer.warn(warning)
            analyse(pool)
        observer.stage("Drawing the report")
        findings = finish(folder)
    if pool.failures:
        raise Failure("\n".join([*pool.failures[:10], "Run the same command again to carry on."]))
    if not comparable(folder):
        raise Failure("Every model diverged. Lower training.learning_rate, in a new folder.")
    return findings
