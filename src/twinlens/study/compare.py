"""Handing a study's checkpoints to the lens, and keeping what it returns."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from twinlens.comparison import engine, roles
from twinlens.comparison.budget import memory_budget
from twinlens.comparison.jobs import NO_ATTENTION, Job, pair_work, wants_interval
from twinlens.dyck.language import Sentences
from twinlens.dyck.splits import Split
from twinlens.measures.choice import choose_all
from twinlens.study import measuring
from twinlens.study.config import Config
from twinlens.study.folder import RunFolder, read_json, write_json
from twinlens.study.network import Network, as_inputs, sampler
from twinlens.study.work import RANKED_PARTS, Compare
from twinlens.subjects import LOGITS

PARTING_SEEDS = 3
"""Where seeds part ways is found for the pairs among the first so many."""


def jobs_for(task: Compare, config: Config, networks: Mapping[str, Network]) -> Iterator[Job]:
    analysis = config.analysis
    choices = choose_all(analysis.measures if task.in_full(config) else analysis.earlier_measures)
    if task.is_last(config):
        choices = (measuring.only_ranked if task.pairs == "all" else measuring.at_last_step)(
            analysis
        )
    statistics, places = task.has_statistics(config), {LOGITS: 0}
    for a, b in task.model_pairs(config):
        seeds = config.members[a].kin == config.members[b].kin
        wanted = [choice for choice in choices if seeds or choice.measure.needs != "patching"]
        work = pair_work(networks, a, b, wanted, analysis.components, analysis.stitched)
        for sides, choice in work:
            part = places.setdefault(sides[0].component, len(places)) % RANKED_PARTS
            ours = task.pairs != "all" or part == task.part
            if ours and NO_ATTENTION not in (side.component for side in sides):
                interval = statistics and wants_interval(choice, analysis.intervals)
                yield Job(*sides, choice, interval, statistics and analysis.floors)


def parting_jobs(task: Compare, config: Config, networks: Mapping[str, Network]) -> list[Job]:
    """Every component, stitched in turn."""
    chosen = [c for c in measuring.at_last_step(config.analysis) if c.measure.needs == "patching"]
    if not (task.has_statistics(config) and task.split == "unseen_depth"):
        return []
    return [
        Job(*sides, choice)
        for a, b in combinations(task.models[:PARTING_SEEDS], 2)
        for sides, choice in pair_work(networks, a, b, chosen[:1], "matching", "matching")
    ]


def compare(task: Compare, folder: RunFolder, splits: Mapping[Split, Sentences]) -> None:
    """Compute the scores that no earlier result holds, and store all of this task's together."""
    config, path = folder.config, task.result(folder)
    scratch = path.with_suffix(".unfinished")
    members = [config.members[name] for name in task.models]
    networks = {m.name: Network.load(folder, m, min(task.step, m.steps)) for m in members}
    inputs = as_inputs(networks[task.models[0]], splits[task.split][: task.sentences(config)])
    samples = sampler(inputs, replace(inputs, sentences=splits["train"]), seed=0)
    memory, warn = memory_budget(config.analysis.memory), task.has_statistics(config)

    def key(job: Job) -> str:
        sample = config.analysis.sample if job.needs == "rows" else None
        return repr((*job.a, *job.b, job.choice.label, job.interval, job.floor, sample))

    jobs = {key(job): job for job in jobs_for(task, config, networks)}
    cells, cautions = _reusable(path.parent, jobs)

    def keep(done: Sequence[Job], table: pd.DataFrame) -> None:
        steps = {name: network.step for name, network in networks.items()}
        sides = {f"step_{side}": table[f"model_{side}"].map(steps) for side in "ab"}
        records = iter(table.assign(**sides, split=task.split).to_dict("records"))
        cells.update({key(job): [next(records) for _ in job.orders] for job in done})

    # One component's jobs share what is prepared for them, so they go side by side.
    missing = sorted((j for name, j in jobs.items() if name not in cells), key=lambda j: j.a[1])
    if passive := [job for job in missing if not job.choice.measure.live]:
        sample = config.analysis.sample
        outcome = engine.run(
            networks,
            inputs,
            passive,
            memory=memory,
            sample=sample,
            inspect_rows=warn,
            scratch=scratch,
        )
        keep(passive, outcome.table)
        # Every sentence starts alike, so repeated rows are in the nature of the language.
        cautions += [each for each in outcome.cautions if warn and each.kind != "repeats"]
    if live := [job for job in missing if job.choice.measure.live]:
        keep(live, roles.run(networks, samples, live, memory=memory)[0])
    result: dict[str, Any] = {"cells": {name: cells[name] for name in jobs}, "cautions": cautions}
    if stitches := parting_jobs(task, config, networks):
        parting = roles.run(networks, samples, stitches, memory=memory)[1]
        result["parting"] = parting.assign(split=task.split).to_dict("records")
    write_json(path, result)
    shutil.rmtree(scratch, ignore_errors=True)


def _reusable(folder: Path, jobs: Mapping[str, Job]) -> tuple[dict[str, Any], list[Sequence[str]]]:
    """The cells that earlier results on the same rows hold, and the cautions that go with them."""
    cells: dict[str, Any] = {}
    cautions: list[Sequence[str]] = []
    for earlier in filter(None, map(read_json, sorted(folder.glob("*.json")))):
        if reusable := jobs.keys() & earlier["cells"].keys():
            cells |= {name: earlier["cells"][name] for name in reusable}
            sides = {str(side) for name in reusable for side in (jobs[name].a, jobs[name].b)}
            cautions += [each for each in earlier["cautions"] if each[1] in sides]
    return cells, cautions
