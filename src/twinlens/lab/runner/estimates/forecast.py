"""`--dry-run`: how long a study would take here, from a short measurement."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinlens.errors import Failure
from twinlens.lab.analysis.plan import PREDICTIONS, Compare, comparisons
from twinlens.lab.runner.engines import Engine
from twinlens.lab.runner.estimates import resources
from twinlens.lab.runner.jobs import FusedTrial, Trial
from twinlens.lab.runner.pool import Pool
from twinlens.lab.study.config import Config, Member, by_condition
from twinlens.lab.study.data import Splits
from twinlens.lab.study.folder import RunFolder
from twinlens.lens.stats.jackknife import BLOCKS
from twinlens.support.progress import Observer

Timings = Mapping[str, Mapping[str, float]]
_TO_START_AND_REPORT = 20
_SAMPLED = 200  # sentences, for the measures of role and the readings

Rows = Callable[[str, int | None], int]


@dataclass(frozen=True)
class Forecast:
    disk_bytes: float
    seconds_per_step: dict[str, float]
    training_seconds: float
    analysis_seconds: float
    """Both are by the clock, with every worker busy."""
    longest_job: float
    """The seconds of one job of analysis, which no number of workers shortens."""

    @property
    def seconds(self) -> float:
        return self.training_seconds + self.analysis_seconds + _TO_START_AND_REPORT


def forecast(
    folder: RunFolder, splits: Splits, engine: Engine, workers: int, observer: Observer
) -> Forecast:
    config = folder.config
    members = list(config.members.values())
    firsts = [seeds[0] for seeds in by_condition(members)]
    card = engine.card
    with Pool(folder, workers, observer, on_cpu=bool(card)) as pool:
        measured = pool.run("Measuring", [Trial(member.name, not card) for member in firsts])
        fused = pool.run("Measuring the fused step", [FusedTrial(card.device)] if card else [])
    if pool.failures:
        raise Failure(pool.failures[0])
    timings = {member.condition: timing for member, timing in zip(firsts, measured, strict=True)}

    def rows(split: str, most: int | None) -> int:
        return int(splits.sentences[split].row_counts[:most].sum())

    jobs = [t for t in comparisons(config, members) if not t.result(folder).exists()]
    early = [job for job in jobs if card and not job.is_last(config)]
    comparing = [_comparing(config, job, timings, rows) for job in jobs if job not in early]
    answering = [
        rows(split, None) * timings[member.condition]["forward"]
        for member in members
        for split, path in folder.answers(member).items()
        if not path.exists()
    ]
    training = [_training(folder, member, timings, rows) for member in members]
    training += [_comparing(config, job, timings, rows) for job in early]
    loads = [sum(timing["compiling"] for timing in timings.values())] * workers
    for seconds in sorted(training, reverse=True):
        loads[loads.index(min(loads))] += seconds
    paces = {condition: timing["step"] for condition, timing in timings.items()}
    if card:  # all the models take each step together, while the other workers analyse
        loads.append(fused[0] * max(member.steps - folder.furthest(member) for member in members))
        paces = {member.condition: fused[0] if member.steps else 0 for member in firsts}
    return Forecast(
        resources.disk_needed(folder),
        paces,
        max(loads),
        sum(max(sum(each) / workers, *each, 0) for each in (answering, comparing)),
        max([*answering, *comparing], default=0),
    )


def _training(folder: RunFolder, member: Member, timings: Timings, rows: Rows) -> float:
    outline = folder.config.outline
    steps = member.steps - folder.furthest(member)
    unscored = [step for step in member.checkpoints if not folder.evaluation(member, step).exists()]
    read = sum(
        rows(s, folder.sentences_at(member, step)) for step in unscored for s in outline.splits
    )
    counts = {
        "step": steps,
        "forward": read,
        "readings": sum(
            rows(outline.shifted, min(folder.sentences_at(member, step) or _SAMPLED, _SAMPLED))
            for step in unscored
        ),
    }
    return sum(count * timings[member.condition][kind] for kind, count in counts.items())


def _comparing(config: Config, job: Compare, timings: Timings, rows: Rows) -> float:
    def of(name: str, kind: str) -> float:
        return timings[config.members[name].condition][kind]

    pairs = job.model_pairs(config)
    if job.pairs == "all":
        models = sum(of(name, "ranked_model") for name in job.models)
        ranked = models + sum(min(of(a, "ranked_pair"), of(b, "ranked_pair")) for a, b in pairs)
        passes = sum(of(name, "forward") + of(name, "moments") / 4 for name in job.models)
        return ranked / job.parts + passes * rows(job.split, job.sentences(config))
    if job.topic == PREDICTIONS:  # it runs no model
        return 0
    # A pair's products cost about half of what a model's own moments and checks do.
    products = sum((of(a, "moments") * of(b, "moments")) ** 0.5 for a, b in pairs) / 2
    analysis, choices, statistics = config.analysis, job.choices(config), job.has_statistics(config)
    seconds = per_sampled_row = 0.0
    if not all(choice.kind.runs_models for choice in choices):
        own = sum(of(name, "moments") for name in job.models)
        per_row = (own + products * (2 if statistics else 1)) / job.parts  # twice for the floors
        per_row += sum(of(name, "forward") for name in job.models)
        seconds = rows(job.split, job.sentences(config)) * per_row
        if job.in_full(config):
            times = (2 + BLOCKS * bool(analysis.intervals)) if statistics else 1 / job.parts
            seconds += times * sum(min(of(a, "scores"), of(b, "scores")) for a, b in pairs)
    stitches = len(job.stitching(config)) * min(len(pairs), 3) * of(job.models[0], "layers")
    for choice in choices:
        if choice.kind.swaps_layers:
            stitches += len(pairs) * len(analysis.stitched) * (2 if analysis.floors else 1)
        elif choice.kind.runs_models:
            per_sampled_row += sum(of(name, choice.label) for name in job.models) + products / 2
    per_sampled_row += 2 * stitches * of(job.models[0], "stitch")
    return seconds + rows(job.split, _SAMPLED) * per_sampled_row
