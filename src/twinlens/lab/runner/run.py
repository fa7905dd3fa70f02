"""A study from start to finish: check, sample, train, compare, report."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from twinlens.errors import Failure, InputError, unknown
from twinlens.lab.analysis.plan import comparable, every_choice, missing_comparisons, only_ranked
from twinlens.lab.analysis.tabulate import population_warnings
from twinlens.lab.models.blueprint import Blueprint, UserNetwork
from twinlens.lab.report.results import finish
from twinlens.lab.runner.engines import Engine, note_engine, unfinished
from twinlens.lab.runner.estimates import resources
from twinlens.lab.runner.jobs import Train, TrainFused, training
from twinlens.lab.runner.machine import gpus, leave_cards_to_workers
from twinlens.lab.runner.occupancy import locked, queued_jobs
from twinlens.lab.runner.pool import Pool
from twinlens.lab.study import data
from twinlens.lab.study.config import Config, Member
from twinlens.lab.study.folder import OURS, RunFolder
from twinlens.lab.study.growth import architectures, check_growth
from twinlens.lab.study.study_file import to_store
from twinlens.lens.declarations import declarations
from twinlens.support.imports import imported
from twinlens.support.manifest import earlier_results, environment, read_manifest, write_manifest
from twinlens.support.progress import Observer
from twinlens.support.sizes import memory_budget


def check(folder: RunFolder) -> tuple[dict[str, Any], data.Splits]:
    """Everything that can be wrong before the work starts. Gives the manifest and splits."""
    config = folder.config
    leave_cards_to_workers()
    choices = every_choice(config.analysis)
    memory_budget(config.analysis.memory)
    _check_networks(config)
    _check_components(config)
    earlier = earlier_results(folder.path, "study", OURS) or {}
    if earlier:
        check_growth(folder.path, earlier, config)
    resources.check_disk(folder)

    splits = data.prepare(config.task, folder.read_split if earlier else None, earlier.get("files"))
    warnings, members = list(splits.warnings), config.members.values()
    facts = config.task.facts(splits.sentences, [member.plan for member in members])
    code = _network_code(config)
    for path, digest in earlier.get("code", {}).items():
        if code.get(path, digest) != digest:
            warnings.append(
                f"The source of {path} has changed since the study began. If it computes anything "
                "else now, the stored models are wrong for it: use another folder."
            )
    if len(config.models.seeds) == 1 and any(member.steps for member in members):
        warnings.append(
            "With one seed there is nothing to compare within a condition, so most figures are "
            "left out. Accuracy is still reported. Add seeds to models.seeds to compare them."
        )
    manifest = {
        **to_store(config),
        "finished": False,
        "last_finished": earlier.get("last_finished"),
        "architectures": earlier.get("architectures", {}) | architectures(config),
        "files": splits.files,
        **facts,
        "code": code | earlier.get("code", {}),
        "measures": declarations(choices),
        "only_ranked": [choice.label for choice in only_ranked(config.analysis)],
        "warnings": warnings,
        "environments": earlier.get("environments", []),
        "engines": earlier.get("engines", []),
    }
    return manifest, splits


def _user_networks(config: Config) -> dict[Blueprint, str]:
    plans = [member.plan for member in config.members.values()]
    return {plan: plan.maker.path for plan in plans if isinstance(plan.maker, UserNetwork)}


def _check_networks(config: Config) -> None:
    for plan, path in _user_networks(config).items():
        from twinlens.lab.models import custom

        assert plan.maker is not None
        custom.check(path, plan.maker(plan, 0), plan)


def _network_code(config: Config) -> dict[str, str]:
    """A hash of each user's network's source."""
    sources = {
        path: inspect.getsource(imported(path, "network"))
        for path in _user_networks(config).values()
    }
    return {path: hashlib.sha256(text.encode()).hexdigest() for path, text in sources.items()}


def _check_components(config: Config) -> None:
    """The usual stitches are simply left out where a model lacks them."""
    usual = ["layer2.key", "layer2.query", "layer2.mlp_out", "final"]
    analysis = config.analysis
    wanted = {
        "components": [] if isinstance(analysis.components, str) else analysis.components,
        "stitched": [name for name in analysis.stitched if name not in usual],
    }
    if any(wanted.values()):
        from twinlens.lab.analysis.network import layer_widths

        plans = {member.plan for member in config.members.values()}
        known = {name for plan in plans for name in layer_widths(plan)}
        for setting, names in wanted.items():
            if absent := sorted(set(names) - known):
                raise unknown(f"component in analysis.{setting}:", absent[0], sorted(known))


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
    if engine.card:
        trained = [member.name for member in members if member.steps]
        jobs.append(TrainFused(trained, engine.card.name, engine.card.device))
        members = [member for member in members if not member.steps]
    jobs += training(members, stacked=stacked)
    firsts = [folder.config.members[job.models[0]] for job in jobs]
    begun = [folder.furthest(member) / max(member.steps, 1) for member in firsts]
    pool.run("Training", jobs, head_start=begun)


def run_study(folder: RunFolder, engine: Engine, workers: int, observer: Observer) -> list[str]:
    """Do whatever the folder lacks, on this machine. Gives the report's findings."""
    with opened(folder, observer):
        note_environment(folder.path, observer)
        members = list(folder.config.members.values())
        if not engine.card and any(member.steps for member in unfinished(folder)):
            note_engine(folder.path, {"engine": "jax"})
        with Pool(folder, workers, observer, on_cpu=bool(engine.card)) as pool:
            train(pool, members, engine, stacked=bool(gpus()))
            for warning in population_warnings(folder):
                observer.warn(warning)
            pool.run("Comparing", missing_comparisons(folder))
        observer.stage("Drawing the report")
        findings = finish(folder)
    if pool.failures:
        raise Failure("\n".join([*pool.failures[:10], "Run the same command again to carry on."]))
    if not comparable(folder):
        raise Failure("Every model diverged. Lower training.learning_rate, in a new folder.")
    return findings
