"""`--dry-run`: how long a study would take here, from a short measurement."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinlens.errors import Failure
from twinlens.lab.analysis.plan import RANKED_PARTS, Compare, comparisons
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
    longest_comparison: float
    """The seconds of one job, which no number of workers shortens."""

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

    loads = [sum(timing["compiling"] for timing in timings.values())] * workers
    for seconds in sorted((_training(folder, m, timings, rows) for m in members), reverse=True):
        loads[loads.index(min(loads))] += seconds
    jobs = [t for t in comparisons(config, members) if not t.result(folder).exists()]
    comparing = [_comparing(config, job, timings, rows) for job in jobs]
    longest = max(comparing, default=0)
    paces = {condition: timing["step"] for condition, timing in timings.items()}
    if card:  # all the models take each step together, while the workers score
        loads.append(fused[0] * max(member.steps - folder.furthest(member) for member in members))
        paces = {member.condition: fused[0] if member.steps else 0 for member in firsts}
    return Forecast(
        resources.disk_needed(folder),
        paces,
        max(loads),
        max(sum(comparing) / workers, longest),
        longest,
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
        return ranked / RANKED_PARTS + passes * rows(job.split, None)
    # A pair's products cost about half of what a model's own moments and checks do.
    products = sum((of(a, "moments") * of(b, "moments")) ** 0.5 for a, b in pairs) / 2
    per_row = sum(of(name, "forward") + of(name, "moments") for name in job.models) + products
    scores = per_sampled_row = 0.0
    if job.in_full(config):
        scores = sum(min(of(a, "scores"), of(b, "scores")) for a, b in pairs)
    if job.is_last(config):
        per_sampled_row = sum(of(name, "roles") for name in job.models) + products
    if job.has_statistics(config):
        analysis = config.analysis
        per_row += products  # for the floors
        scores *= 2 + BLOCKS if analysis.intervals else 2
        stitches = len(pairs) * len(analysis.stitched) * (2 if analysis.floors else 1)
        if job.split == config.outline.shifted:
            stitches += min(len(pairs), 3) * round(of(job.models[0], "layers"))
        per_sampled_row += 2 * stitches * of(job.models[0], "stitch")
    passes = rows(job.split, job.sentences(config)) * per_row
    return passes + scores + rows(job.split, _SAMPLED) * per_sampled_row
