"""Reasons not to take scores at face value. Each names its cause and its remedy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.watch import Watch
from twinlens.errors import listing

Kind = Literal[
    "constant",
    "few rows",
    "few groups",
    "first",
    "heavy rows",
    "repeats",
    "identical",
    "sample",
    "probabilities",
]

ROWS_PER_FEATURE = 5
"""Below this, unrelated layers score above about 0.17 in CKA and 0.4 in CCA."""

GROUPS_PER_FEATURE = 10


class Caution(NamedTuple):
    kind: Kind
    about: str
    text: str


def about_layer(watch: Watch, groups: int, *, intervals: bool) -> Iterator[Caution]:
    side, rows, width = str(watch.side), watch.rows, len(watch.shift)
    if watch.fault:
        text = f"{watch.fault}, so its cells are empty. Check how it was captured, or leave it out."
        yield Caution("constant", side, text)
        return

    if rows < ROWS_PER_FEATURE * width:
        yield Caution(
            "few rows",
            side,
            f"{side} has {width:,} features but only {rows:,} rows, so even unrelated layers "
            "score high. Add rows, or use cka_debiased, and read each score against its floor.",
        )
    elif groups < ROWS_PER_FEATURE * width or (intervals and groups < GROUPS_PER_FEATURE * width):
        yield Caution(
            "few groups",
            side,
            f"{side} has {width:,} features but only {groups:,} independent groups of rows, so "
            "scores lean high and intervals may miss the true value. Add more inputs.",
        )

    if watch.first_mass > watch.mass / 2 and watch.first_rows <= rows / 4:
        yield Caution(
            "first",
            side,
            f"The first position dominates {side}: it is {watch.first_rows / rows:.0%} of the rows "
            f"but {watch.first_mass / watch.mass:.1%} of the variance, so the scores are mostly "
            "about it. Leave it out with --drop-first (drop_first=True).",
        )
        return

    count, share = watch.heavy_rows(most=(rows + 10) // 20)
    if count:
        named = listing(row for _, row in watch.farthest[:count])
        yield Caution(
            "heavy rows",
            side,
            f"{share:.0%} of the variance of {side} comes from {count:,} of its {rows:,} rows "
            f"(the largest: row {named}), so the scores are mostly about those rows. "
            "Remove them if they are padding or outliers, or use a measure on neighbours.",
        )
    yield from _about_repeats(watch)


def _about_repeats(watch: Watch) -> Iterator[Caution]:
    side, rows = str(watch.side), watch.rows
    for repeat in watch.repeats.values():
        if repeat.count >= 3 and (repeat.count >= rows / 10 or repeat.mass >= watch.mass / 4):
            yield Caution(
                "repeats",
                side,
                f"{repeat.count:,} of the {rows:,} rows of {side} are identical (starting with "
                f"rows {listing(repeat.ids)}), and repeated rows make any two layers look alike. "
                "Remove them if they are padding.",
            )
            return
    # It is in the nature of tokens to repeat.
    if watch.first_rows in (0, rows) and 0 < watch.distinct_rows <= 0.75 * rows:
        yield Caution(
            "repeats",
            side,
            f"Only about {watch.distinct_rows:,} of the {rows:,} rows of {side} are distinct. "
            "If inputs were repeated, remove the copies or give them one group, or the "
            "intervals will be too narrow.",
        )


def about_twins(jobs: Sequence[Job], contents: Mapping[Side, int]) -> Iterator[Caution]:
    """Two subjects are identical if every component of the same name holds the same values."""
    same: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for a, b in dict.fromkeys((job.a, job.b) for job in jobs):
        if a.subject != b.subject and a.component == b.component and {a, b} <= contents.keys():
            same[a.subject, b.subject].append(contents[a] == contents[b])
    for (first, second), alike in same.items():
        if all(alike):
            text = (
                f"{first} and {second} are identical. Check that you did not load one model twice."
            )
            yield Caution("identical", f"{first} and {second}", text)


def condense(cautions: Iterable[Caution]) -> list[str]:
    """One warning for each kind: the first in full, and the others by name."""
    by_kind: dict[Kind, dict[str, str]] = defaultdict(dict)
    for kind, about, text in cautions:
        by_kind[kind].setdefault(about, text)
    warnings = []
    for texts in by_kind.values():
        first, *others = texts
        warnings.append(texts[first] + (f" Likewise: {listing(others)}." if others else ""))
    return warnings
