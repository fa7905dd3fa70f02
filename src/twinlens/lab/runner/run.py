"""A study from start to finish: check, sample, train, compare, report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from twinlens.errors import Failure, InputError, unknown
from twinlens.lab.analysis.plan import comparable, every_choice, missing_comparisons, only_ranked
from twinlens.lab.analysis.tabulate import population_warnings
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
from twinlens.lens.declarations import declarations
from twinlens.support.manifest import earlier_results, environment, read_manifest, write_manifest
from twinlens.support.progress import Observer
from twinlens.support.sizes import memory_budget


def check(folder: RunFolder) -> tuple[dict[str, Any], data.Splits]:
    """Everything that can be wrong before the work starts. Gives the manifest and splits."""
    config = folder.config
    leave_cards_to_workers()
    choices = every_choice(config.analysis)
    memory_budget(config.analysis.memory)
    _check_components(config)
    earlier = earlier_results(folder.path, "study", OURS) or {}
    if earlier:
        check_growth(folder.path, earlier, config)
    resources.check_disk(folder)

    splits = data.prepare(config.data, folder.read_split if earlier else None, earlier.get("files"))
    for split, before in earlier.get("files", {}).items():
        if before["sha256"] != splits.files[split]["sha256"]:
            raise InputError(
                f"{folder.path} holds a different study: the file for data.files.{split} has "
                "changed since it began. Restore the file, or use another folder."
            )
    warnings = list(splits.warnings)
    deepest = {split: int(each.deepest.max()) for split, each in splits.sentences.items()}
    members = config.members.values()
    if any(m.seed is None and m.plan.max_depth < max(deepest.values()) for m in members):
        raise InputError(
            f"Your sentences nest {max(deepest.values())} deep, and construction counts only to "
            f"data.deep_max_depth, {config.data.deep_max_depth}. Raise that."
        )
    if len(config.models.seeds) == 1 and any(member.steps for member in members):
        warnings.append(
            "With one seed there is nothing to compare within a width, so most figures are left "
            "out. Accuracy is still reported. Add seeds to models.seeds to compare them."
        )
    manifest = {
        "config": config.model_dump(),
        "finished": False,
        "last_finished": earlier.get("last_finished"),
        "architectures": earlier.get("architectures", {}) | architectures(config),
        "files": splits.files,
        "deepest": deepest,
        "measures": declarations(choices),
        "only_ranked": [choice.label for choice in only_ranked(config.analysis)],
        "warnings": warnings,
        "environments": earlier.get("environments", []),
        "engines": earlier.get("engines", []),
    }
    return manifest, splits


def _check_components(config: Config) -> None:
    """The usual stitches are simply left out where a model lacks them."""
    usual = ["layer2.key", "layer2.query", "layer2.mlp_out", "final"]
    analysis = config.analysis
    wanted = {
        "components": [] if isinstance(analysis.components, str) else analysis.components,
        "stitched": [name for name in analysis.stitched if name not in usual],
    }
    if any(wanted.values()):
        from twinlens.lab.analysis.network import component_widths

        plans = {member.plan for member in config.members.values()}
        known = {name for plan in plans for name in component_widths(plan)} - {"logits"}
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
