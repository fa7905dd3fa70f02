"""Handing a study's checkpoints to the lens, and keeping what it returns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.lab.analysis.breakdown import is_broken_down, study_properties
from twinlens.lab.analysis.network import Network, as_inputs, sampler
from twinlens.lab.analysis.plan import PREDICTIONS, Compare, read_result
from twinlens.lab.study.config import Config
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.examples import Examples
from twinlens.lens.backends.base import Component, Edit, ModelBatch, ModelInfo
from twinlens.lens.components import LOGITS
from twinlens.lens.engine.budget import Settings
from twinlens.lens.engine.scores import Record, in_words, score_of
from twinlens.lens.pipeline import run
from twinlens.lens.requests import Request, pair_work, wants_interval
from twinlens.lens.roles.attention import PLACEHOLDER
from twinlens.lens.subjects import Opened, Subject
from twinlens.support.files import write_json
from twinlens.support.sizes import memory_budget
from twinlens.support.tensors import read_tensors

PARTING_SEEDS = 3
"""Patching attribution is done for the pairs among the first so many."""


@dataclass(frozen=True)
class _Answers:
    """A backend that gives what a model picked on every row of a split."""

    picked: np.ndarray
    info = ModelInfo(components={LOGITS: Component(1)}, outputs="classes", saved=True)

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        return {LOGITS: self.picked[batch.examples, None].astype(np.int64)}


def _requests(job: Compare, config: Config, subjects: Mapping[str, Subject]) -> Iterator[Request]:
    analysis = config.analysis
    choices = job.choices(config)
    statistics, places = job.has_statistics(config), {LOGITS: 0}
    for a, b in job.model_pairs(config):
        seeds = config.members[a].condition == config.members[b].condition
        wanted = [choice for choice in choices if seeds or not choice.kind.swaps_layers]
        work = pair_work(subjects, a, b, wanted, analysis.components, analysis.stitched)
        for sides, choice in work:
            part = places.setdefault(sides[0].component, len(places)) % job.parts
            if part == job.part and PLACEHOLDER not in (side.component for side in sides):
                interval = statistics and wants_interval(choice, analysis.intervals)
                floor = statistics and analysis.floors
                by_level = statistics and is_broken_down(sides, choice, subjects[a])
                yield Request(*sides, choice, interval, floor, broken_down=by_level)


def _stitches(job: Compare, config: Config, subjects: Mapping[str, Subject]) -> list[Request]:
    """Every component, stitched in turn, to find where seeds diverge."""
    chosen = job.stitching(config)
    return [
        Request(*sides, choice, broken_down=False)
        for a, b in combinations(job.models[:PARTING_SEEDS], 2)
        for sides, choice in pair_work(subjects, a, b, chosen, "matching", "matching")
    ]


def compare(job: Compare, folder: RunFolder, splits: Mapping[str, Examples]) -> None:
    """Compute the scores that no earlier result holds, and store all of this job's together."""
    config, path = folder.config, job.result(folder)
    members = [config.members[name] for name in job.models]
    networks = {m.name: Network.load(folder, m, min(job.step, m.steps)) for m in members}
    inputs = as_inputs(
        list(networks.values()), config.task.fewer(splits[job.split], job.sentences(config))
    )
    samples = sampler(inputs, replace(inputs, sentences=splits["train"]), seed=0)
    subjects = {name: Subject.of(network) for name, network in networks.items()}
    opened = Opened(subjects, inputs, samples)
    if job.topic == PREDICTIONS:
        stored = {m.name: read_tensors(folder.answers(m)[job.split])["answers"] for m in members}
        opened = Opened({name: Subject.of(_Answers(x)) for name, x in stored.items()}, inputs)
    if job.has_statistics(config):
        by = study_properties(config.task, splits[job.split], job.sentences(config))
        opened = replace(opened, by=by)
    settings = Settings(
        memory_budget(config.analysis.memory),
        sample=config.analysis.sample,
        inspect_rows=job.has_statistics(config) and job.topic != PREDICTIONS,
    )

    def key(request: Request) -> str:
        sample = settings.sample if request.kind.samples_rows else None
        asked = (request.choice.label, request.interval, request.floor, sample)
        steps = [networks[side.subject].step for side in (request.a, request.b)]
        ended = [step for step in steps if 0 < step < job.step]  # in a sweep of training.steps
        by_group = ["by group"] * request.choice.measure.shortcuts.unbiased
        return repr((*request.a, *request.b, *asked, *ended, *by_group))

    requests = {key(request): request for request in _requests(job, config, subjects)}
    cells, levels, warnings = _reusable(path.parent, requests)
    missing = [request for name, request in requests.items() if name not in cells]
    # One component's requests share what is prepared for them, so they go side by side.
    outcome = run(opened, sorted(missing, key=lambda request: request.a.component), settings)

    def placed(record: Record) -> Record:
        steps = {f"step_{side}": networks[record[f"model_{side}"]].step for side in "ab"}
        return in_words(record) | steps | {"split": job.split}

    by_score = defaultdict(list)
    for record in outcome.breakdown:
        by_score[score_of(record)].append(placed(record))
    for request, records in outcome.records.items():
        cells[key(request)] = list(map(placed, records))
        if request.broken_down:
            levels[key(request)] = [each for x in records for each in by_score[score_of(x)]]
    warnings += outcome.warnings

    parting = run(opened, _stitches(job, config, subjects), settings).parting.values()
    result = {"cells": {name: cells[name] for name in requests}, "warnings": warnings}
    result["levels"] = {name: levels[name] for name in requests if name in levels}
    write_json(path, result | {"parting": [record | {"split": job.split} for record in parting]})


def _reusable(
    folder: Path, requests: Mapping[str, Request]
) -> tuple[dict[str, Any], dict[str, Any], list[Sequence[str]]]:
    """The cells that earlier results on the same rows hold, with their levels and warnings."""
    cells: dict[str, Any] = {}
    levels: dict[str, Any] = {}
    warnings: list[Sequence[str]] = []
    for earlier in filter(None, map(read_result, sorted(folder.glob("*.json")))):
        if reusable := requests.keys() & earlier["cells"].keys():
            cells |= {name: earlier["cells"][name] for name in reusable}
            levels |= {
                name: earlier["levels"][name] for name in reusable & earlier["levels"].keys()
            }
            sides = {
                str(side) for name in reusable for side in (requests[name].a, requests[name].b)
            }
            warnings += [each for each in earlier["warnings"] if each[1] in sides]
    return cells, levels, warnings
