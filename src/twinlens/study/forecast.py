"""`--dry-run`: how long a study would take here, from a short measurement."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinlens.dyck.splits import EVALUATION, Split
from twinlens.errors import Failure
from twinlens.stats.jackknife import BLOCKS
from twinlens.study import resources, work
from twinlens.study.config import Config, Member
from twinlens.study.data import Splits
from twinlens.study.folder import RunFolder
from twinlens.study.pool import Observer, Pool

Timings = Mapping[tuple[str, int], Mapping[str, float]]
_TO_START_AND_REPORT = 20
_SAMPLED = 200  # sentences, for the measures of role and the readings

Rows = Callable[[Split, int | None], int]


@dataclass(frozen=True)
class Forecast:
    workers: int
    disk_bytes: float
    seconds_per_step: dict[tuple[str, int], float]
    training_seconds: float
    analysis_seconds: float
    """Both are by the clock, with every worker busy."""

    @property
    def seconds(self) -> float:
        return self.training_seconds + self.analysis_seconds + _TO_START_AND_REPORT


def forecast(folder: RunFolder, splits: Splits, workers: int, observer: Observer) -> Forecast:
    config = folder.config
    members = list(config.members.values())
    firsts = [seeds[0] for seeds in work.kins(members)]
    with Pool(folder, workers, observer) as pool:
        measured = pool.run("Measuring", [work.Trial(member.name) for member in firsts])
    if pool.failures:
        raise Failure(pool.failures[0])
    timings = {member.kin: timing for member, timing in zip(firsts, measured, strict=True)}

    def rows(split: Split, most: int | None) -> int:
        return int(splits.sentences[split].row_counts[:most].sum())

    loads = [sum(timing["compiling"] for timing in timings.values())] * workers
    for seconds in sorted((_training(folder, m, timings, rows) for m in members), reverse=True):
        loads[loads.index(min(loads))] += seconds
    tasks = [t for t in work.comparisons(config, members) if not t.result(folder).exists()]
    analysis = sum(_comparing(config, task, timings, rows) for task in tasks) / workers
    return Forecast(
        workers,
        resources.disk_needed(folder),
        {kin: timing["step"] for kin, timing in timings.items()},
        max(loads),
        analysis,
    )


def _training(folder: RunFolder, member: Member, timings: Timings, rows: Rows) -> float:
    steps = member.steps - folder.furthest(member)
    unscored = [step for step in member.checkpoints if not folder.evaluation(member, step).exists()]
    read = sum(rows(s, folder.sentences_at(member, step)) for step in unscored for s in EVALUATION)
    counts = {
        "step": steps,
        "forward": read,
        "readings": sum(
            rows("unseen_depth", min(folder.sentences_at(member, step) or _SAMPLED, _SAMPLED))
            for step in unscored
        ),
    }
    return sum(count * timings[member.kin][kind] for kind, count in counts.items())


def _comparing(config: Config, task: work.Compare, timings: Timings, rows: Rows) -> float:
    def of(name: str, kind: str) -> float:
        return timings[config.members[name].kin][kind]

    pairs = task.model_pairs(config)
    if task.pairs == "all":
        models = sum(of(name, "ranked_model") for name in task.models)
        ranked = models + sum(min(of(a, "ranked_pair"), of(b, "ranked_pair")) for a, b in pairs)
        passes = sum(of(name, "forward") + of(name, "moments") / 4 for name in task.models)
        return ranked / work.RANKED_PARTS + passes * rows(task.split, None)
    statistics = task.has_statistics(config)
    # A pair's products cost about half of what a model's own moments and checks do.
    products = sum((of(a, "moments") * of(b, "moments")) ** 0.5 for a, b in pairs) / 2
    own = sum(of(name, "forward") + of(name, "moments") for name in task.models)
    scores = sum(min(of(a, "scores"), of(b, "scores")) for a, b in pairs) * task.in_full(config)
    repeats = 2 + BLOCKS * bool(config.analysis.intervals) if statistics else 1
    per_row = own + products * (1 + statistics)
    stitches = len(pairs) * len(config.analysis.stitched) * (1 + config.analysis.floors)
    if task.split == "unseen_depth":
        stitches += min(len(pairs), 3) * round(of(task.models[0], "layers"))
    by_role = (sum(of(name, "roles") for name in task.models) + products) * task.is_last(config)
    by_role += 2 * stitches * of(task.models[0], "stitch") * statistics
    passive = rows(task.split, task.sentences(config)) * per_row + scores * repeats
    return passive + rows(task.split, _SAMPLED) * by_role
