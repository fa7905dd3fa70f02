"""What to keep precise: the fewest bytes that should bring a candidate within its requirements."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from twinlens.lens.backends.matrices import Matrix, Precision
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.check.verdicts import HOLDS
from twinlens.lens.engine.scores import Record

_MARGIN = 0.85
"""The aim is so much of what the limit allows, since the experiment is on a small sample."""
_OWN_SHARE = 0.6
"""One matrix's estimate is noisy, so the rest of its expected gain is its kind's mean."""
_TRIES = 4
_LIKE_A_DIVERGENCE = (
    "kl_divergence",
    "jensen_shannon",
    "cosine",
    "concordance",
    "cka",
    "cka_debiased",
)
"""These fall short of a copy's score by the square of the error, and the others by the error."""


class Advice(NamedTuple):
    needed: float
    """The share of the divergence that must go."""
    removed: float
    """The share that did go in the experiment."""
    added_bytes: int
    precisions: dict[str, str]
    """For each of the reference's matrices that is to change, how to store it."""


def share_to_remove(required: Sequence[Requirement], verdicts: Sequence[Record]) -> float:
    """About how much of the divergence must go for every requirement to hold."""
    allowed = 1.0
    for requirement, row in zip(required, verdicts, strict=True):
        score = row["bound"] if math.isfinite(row["bound"]) else row["value"]
        if row["outcome"] == HOLDS or requirement.points_the_wrong_way or not math.isfinite(score):
            continue
        name = requirement.choice.measure.name if requirement.choice else ""
        best = 1 if requirement.sign < 0 or name == "perplexity_ratio" else 0
        power = 1 if name in (*_LIKE_A_DIVERGENCE, "perplexity_ratio") else 2
        # The bound on a share of predictions is set by their number, which no precision changes.
        counts = requirement.choice is not None and requirement.choice.measure.reads == "classes"
        if counts and requirement.is_met_by(row["value"]):
            continue
        if not requirement.is_met_by(score) and score != best:
            allowed = min(allowed, max(0, (requirement.limit - best) / (score - best)) ** power)
    return 1 - allowed


def advise(
    table: pd.DataFrame,
    matrices: Mapping[str, Matrix],
    needed: float,
    experiment: Callable[[Mapping[str, float]], float],
) -> Advice | None:
    """`table` has the matrices' rows. The `experiment` gives the share that goes when so much is
    left of each matrix's error. The choice is made again until that is about enough."""
    steps = list(_in_order_of_gain(_gains(table, matrices), matrices))
    if not steps:
        return None
    aim, tried = _MARGIN * (1 - needed), dict[int, Advice]()
    expected_left = [1 - total for total in pd.Series([step.gain for step in steps]).cumsum()]
    correction = 1.0
    for _ in range(_TRIES):
        enough = (n for n, left in enumerate(expected_left) if left * correction <= aim)
        failed = [n for n, x in tried.items() if 1 - x.removed > aim]
        last = max(next(enough, len(steps) - 1), min(max(failed, default=-1) + 1, len(steps) - 1))
        if last in tried:
            break
        chosen = {step.name: step.precision for step in steps[: last + 1]}
        own = {path: chosen[x.name] for path, x in matrices.items() if x.name in chosen}
        removed = experiment(
            {path: each.error for path, each in own.items() if path in table.index}
        )
        added = sum(each.added_bytes for each in chosen.values())
        tried[last] = Advice(needed, removed, added, {path: x.name for path, x in own.items()})
        if _MARGIN * aim <= 1 - removed <= aim:
            break
        correction = max(0, 1 - removed) / max(expected_left[last], 1e-9)
    meeting = [n for n, x in tried.items() if 1 - x.removed <= aim]
    return tried[min(meeting) if meeting else max(tried)]


def _gains(table: pd.DataFrame, matrices: Mapping[str, Matrix]) -> dict[str, float]:
    """By each matrix's own name: the share that restoring it should remove. They add up to 1."""
    shares = table["confirmed"].fillna(table["share"]).clip(lower=0)
    typical = shares.groupby(table["kind"]).transform("median")
    expected = _OWN_SHARE * shares + (1 - _OWN_SHARE) * typical.where(table["share"] != 0, 0)
    gains: dict[str, float] = defaultdict(float)
    for path, gain in (expected / (expected.sum() or 1)).items():
        gains[matrices[str(path)].name] += gain
    return gains


class _Step(NamedTuple):
    name: str
    precision: Precision
    gain: float


def _in_order_of_gain(
    gains: Mapping[str, float], matrices: Mapping[str, Matrix]
) -> Iterator[_Step]:
    """Raising one matrix by one precision at a time, always where a byte removes the most. The
    divergence goes with the square of a matrix's error."""
    ladders = {x.name: [Precision("", 0, 1), *x.precisions] for x in matrices.values()}
    waiting: list[tuple[float, str, int, float]] = []

    def offer(name: str, rung: int) -> None:
        if rung < len(ladders[name]) and gains[name] > 0:
            now, then = ladders[name][rung - 1 : rung + 1]
            gain = gains[name] * (now.error**2 - then.error**2)
            heapq.heappush(
                waiting, (-gain / (then.added_bytes - now.added_bytes), name, rung, gain)
            )

    for name in gains:
        offer(name, 1)
    while waiting:
        _, name, rung, gain = heapq.heappop(waiting)
        yield _Step(name, ladders[name][rung], gain)
        offer(name, rung + 1)
