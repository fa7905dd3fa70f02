"""Handing a study's checkpoints to the lens, and keeping what it returns."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinlens.comparison import engine
from twinlens.comparison.budget import memory_budget
from twinlens.comparison.jobs import Job, Side, side_pairs, wants_interval
from twinlens.dyck.language import Sentences
from twinlens.measures.choice import choose_all
from twinlens.study.config import Config
from twinlens.study.evaluation import as_inputs
from twinlens.study.folder import RunFolder, read_json, write_json
from twinlens.study.network import Network
from twinlens.study.work import Compare
from twinlens.subjects import LOGITS


def jobs_for(task: Compare, config: Config, networks: Mapping[str, Network]) -> Iterator[Job]:
    analysis = config.analysis
    measures = analysis.measures if task.in_full(config) else analysis.earlier_measures
    choices = choose_all(measures)
    with_statistics = task.has_statistics(config)
    for a, b in task.model_pairs(config):
        outputs = (Side(a, LOGITS), Side(b, LOGITS))
        for sides in (*side_pairs(networks, a, b, analysis.components), outputs):
            for choice in choices:
                if (choice.measure.needs == "outputs") == (sides is outputs):
                    interval = with_statistics and wants_interval(choice, analysis.intervals)
                    yield Job(*sides, choice, interval, with_statistics and analysis.floors)


def compare(task: Compare, folder: RunFolder, sentences: Sentences) -> None:
    """Compute the scores that no earlier result holds, and store all of this task's together."""
    config, path = folder.config, task.result(folder)
    scratch = path.with_suffix(".unfinished")
    members = [config.members[name] for name in task.models]
    networks = {m.name: Network.load(folder, m, min(task.step, m.steps)) for m in members}

    def key(job: Job) -> str:
        sample = config.analysis.sample if job.needs == "rows" else None
        return repr((*job.a, *job.b, job.choice.label, job.interval, job.floor, sample))

    jobs = {key(job): job for job in jobs_for(task, config, networks)}
    cells: dict[str, list[dict[Any, Any]]] = {}
    cautions: list[Sequence[str]] = []
    for earlier in filter(None, map(read_json, sorted(path.parent.glob("*.json")))):
        if reusable := jobs.keys() & earlier["cells"].keys():
            cells |= {name: earlier["cells"][name] for name in reusable}
            sides = {str(side) for name in reusable for side in (jobs[name].a, jobs[name].b)}
            cautions += [
                [kind, about, text] for kind, about, text in earlier["cautions"] if about in sides
            ]

    if missing := [job for name, job in jobs.items() if name not in cells]:
        warn = task.has_statistics(config)
        outcome = engine.run(
            networks,
            as_inputs(networks[task.models[0]], sentences[: task.sentences(config)]),
            missing,
            memory=memory_budget(config.analysis.memory),
            sample=config.analysis.sample,
            inspect_rows=warn,
            scratch=scratch,
        )
        steps = {name: network.step for name, network in networks.items()}
        table = outcome.table.assign(
            step_a=outcome.table["model_a"].map(steps),
            step_b=outcome.table["model_b"].map(steps),
            split=task.split,
        )
        records = iter(table.to_dict("records"))
        cells |= {key(job): [next(records) for _ in job.orders] for job in missing}
        # Every sentence starts alike, so repeated rows are in the nature of the language.
        cautions += [caution for caution in outcome.cautions if warn and caution.kind != "repeats"]
    write_json(path, {"cells": {name: cells[name] for name in jobs}, "cautions": cautions})
    shutil.rmtree(scratch, ignore_errors=True)
