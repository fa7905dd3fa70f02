"""What a study compares: which models, by which measures, and when."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

from twinlens.lab.models.size import token_cost
from twinlens.lab.study.config import Config, Member, by_condition
from twinlens.lab.study.config_sections import Analysis
from twinlens.lab.study.folder import RunFolder
from twinlens.lens.declarations import Choice
from twinlens.lens.measures.choice import choose_all
from twinlens.lens.measures.registry import REGISTRY
from twinlens.lens.stats.mantel import FEWEST_MODELS
from twinlens.support.files import read_json
from twinlens.support.upgrade import upgraded_result

PARTS = 7
"""Work on every model at once may be cut into so many jobs, which share out the components."""
SIMILARITY, PREDICTIONS, ATTRIBUTION = "likeness", "answers", "parting"
"""The topics of jobs. Their values name the files of results in run folders."""


def at_last_step(analysis: Analysis) -> list[Choice]:
    return choose_all([*analysis.measures, *analysis.role_measures])


def only_ranked(analysis: Analysis) -> list[Choice]:
    """Those taken for the leaderboard alone: in distribution, with no interval and no floor."""
    built_in = [name for name, measure in REGISTRY.items() if measure.built_in]
    wanted = built_in if analysis.ranked_measures == "all" else analysis.ranked_measures
    taken = {choice.label for choice in at_last_step(analysis)}
    return [choice for choice in choose_all(wanted) if choice.label not in taken]


def every_choice(analysis: Analysis) -> list[Choice]:
    return [*at_last_step(analysis), *choose_all(analysis.earlier_measures), *only_ranked(analysis)]


def _topic_of(choice: Choice) -> str:
    if choice.kind.runs_models:
        return choice.label
    return (
        PREDICTIONS if choice.kind.behavioural and choice.measure.reads == "classes" else SIMILARITY
    )


@dataclass(frozen=True)
class Compare:
    """Score pairs of models at one step on one split: within a condition, or across conditions.

    The leaderboard's extra measures are taken on all pairs. A study that is large enough to take
    similarity on a sample has a job for each `topic` at its last step.
    """

    models: Sequence[str]
    pairs: Literal["seeds", "across", "all"]
    step: int
    split: str
    part: int = 0
    topic: str = ""

    def __str__(self) -> str:
        return f"{self.models[0]} and others at step {self.step:,} on {self.split}"

    @property
    def parts(self) -> int:
        return (
            PARTS
            if self.pairs == "all" or (self.pairs, self.topic) == ("across", SIMILARITY)
            else 1
        )

    def is_last(self, config: Config) -> bool:
        return self.step == max(config.members[name].steps for name in self.models)

    def has_statistics(self, config: Config) -> bool:
        """Whether its scores get intervals, floors and warnings."""
        return self.is_last(config) and self.pairs == "seeds"

    def in_full(self, config: Config) -> bool:
        """The last step gets every measure, on more sentences. So does step 0, its floor."""
        return self.step == 0 or self.is_last(config)

    def sentences(self, config: Config) -> int | None:
        if not self.in_full(config):
            return config.analysis.earlier_sentences
        return None if self.topic == PREDICTIONS else config.similarity_sample

    def choices(self, config: Config) -> list[Choice]:
        analysis = config.analysis
        if not self.is_last(config):
            return choose_all(analysis.measures if self.step == 0 else analysis.earlier_measures)
        if self.pairs == "all":
            return only_ranked(analysis)
        return [
            choice
            for choice in at_last_step(analysis)
            if self.topic in ("", _topic_of(choice))
            and (self.pairs == "seeds" or not choice.kind.swaps_layers)
        ]

    def stitching(self, config: Config) -> list[Choice]:
        """The measure by which it finds where seeds diverge, if it does."""
        here = self.has_statistics(config) and self.split == config.outline.shifted
        chosen = [choice for choice in at_last_step(config.analysis) if choice.kind.swaps_layers]
        return chosen[:1] if here and self.topic in ("", ATTRIBUTION) else []

    def by_topic(self, config: Config) -> list["Compare"]:
        if not (config.similarity_sample and self.is_last(config)):
            return [self]
        topics = [_topic_of(choice) for choice in self.choices(config)]
        topics += [ATTRIBUTION] if self.stitching(config) else []
        return [replace(self, topic=topic) for topic in dict.fromkeys(topics)]

    def model_pairs(self, config: Config) -> list[tuple[str, str]]:
        members = [config.members[name] for name in self.models]
        pairs = []
        for a, b in combinations(members, 2):
            wanted = self.pairs == "all" or (a.condition == b.condition) == (self.pairs == "seeds")
            # Two that stop earlier than the rest are compared as they end, once.
            if wanted and (self.is_last(config) or self.step < max(a.steps, b.steps)):
                pairs.append((a.name, b.name))
        return pairs

    def cost(self, config: Config) -> float:
        sentences = min(self.sentences(config) or 2**62, config.data.eval_sentences)
        size = sum(token_cost(config.members[name].plan) for name in self.models)
        if self.topic == PREDICTIONS:  # they are stored, so no model is run
            size = len(self.models) ** 2 * 1000
        length = config.outline.splits[self.split].mean_rows
        return sentences * size * length * (2 if self.is_last(config) else 1)

    def result(self, folder: RunFolder) -> Path:
        """Results on the same rows sit side by side, where a grown study can reuse them."""
        config = folder.config
        rows = f"{self.sentences(config) or 'all'}-of-{config.data.eval_sentences}"
        asked: list[object] = [
            {name: value for name, value in asdict(self).items() if value != ""},
            self.is_last(config),
            config.analysis.model_dump(exclude={"memory", "likeness_sentences"}),
        ]
        # These two are added only where they matter, so that other results keep their names.
        steps = {name: config.members[name].steps for name in self.models}
        ended = {
            name: n for name, n in steps.items() if 0 < n <= self.step and n < max(steps.values())
        }
        asked += [each for each in (ended, getattr(config.data, "shifted", None)) if each]
        if self.pairs == "all":  # what "all" the measures are depends on the release
            asked.append([choice.label for choice in only_ranked(config.analysis)])
        name = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
        return folder.path / "analysis" / f"{self.split}-{self.step}-{rows}" / f"{name}.json"


def read_result(path: Path) -> dict[str, Any] | None:
    """A job's `cells`, `levels`, `warnings` and `parting`, or None if it is still to be done."""
    stored = read_json(path)
    return stored and upgraded_result(stored)


def comparisons(config: Config, members: Sequence[Member]) -> list[Compare]:
    """What a study compares among these models, in the order of its table."""
    analysis, groups = config.analysis, by_condition(members)
    names = [member.name for member in members]
    longest = max((member.checkpoints for member in members), key=max, default=(0,))
    last = longest[-1]

    def wanted(step: int, checkpoints: Sequence[int]) -> bool:
        return step in (checkpoints if analysis.earlier_measures else (0, checkpoints[-1]))

    jobs = []
    for step in sorted({step for member in members for step in member.checkpoints}):
        for split in config.outline.splits:
            for seeds in groups:
                if len(seeds) > 1 and wanted(step, seeds[0].checkpoints):
                    jobs.append(Compare([member.name for member in seeds], "seeds", step, split))
            across = step == last or (analysis.earlier_pairs == "all" and wanted(step, longest))
            if len(groups) > 1 and across:
                jobs.append(Compare(names, "across", step, split))
    jobs = [each for job in jobs for each in job.by_topic(config)]
    if analysis.ranked_measures and len(members) >= FEWEST_MODELS and last:
        familiar = config.outline.familiar
        jobs.append(Compare(names, "all", last, familiar))
    return [replace(job, part=part) for job in jobs for part in range(job.parts)]


def comparable(folder: RunFolder) -> list[Member]:
    """The models that are ready to be compared."""
    return [member for member in folder.config.members.values() if folder.finished(member)]


def missing_comparisons(folder: RunFolder) -> list[Compare]:
    jobs = comparisons(folder.config, comparable(folder))
    return [job for job in jobs if read_json(job.result(folder)) is None]
