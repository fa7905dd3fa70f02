"""What the rows themselves give reason to beware of."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from twinlens.errors import listing
from twinlens.lens.engine.collected_kind import Collected
from twinlens.lens.engine.look import RowChecks
from twinlens.lens.notes import Cause, InputWarning
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Side

ROWS_PER_FEATURE = 5
"""Below this, unrelated layers score above about 0.17 in CKA and 0.4 in CCA."""

GROUPS_PER_FEATURE = 10


def about(
    requests: Sequence[Request], collected: Collected, checks: Mapping[Side, RowChecks]
) -> Iterator[InputWarning]:
    layers, sample = collected.layers, collected.settings.sample
    intervals = any(request.interval for request in requests)
    for side, own in checks.items():
        width = 0 if side in layers.tables else layers.widths[side]
        for cause, text in _about_layer(own, width, layers.rows.group_count, intervals=intervals):
            finding, _, fix = text.rpartition(". ")
            yield InputWarning(cause, str(side), f"{finding}.", fix)
    contents = {side: own.content for side, own in checks.items() if not own.fault}
    for twins in _twins(requests, contents):
        text = f"{twins} are identical. Check that you did not load one model twice."
        yield InputWarning("identical", twins, text)
    for request in requests:
        name = request.choice.measure.name
        for subject, _ in collected.outputs.probabilities & {request.a, request.b}:
            if "scaling" not in request.choice.measure.invariant_to:
                text = (
                    f"The outputs of {subject} look like probabilities, but {name} expects scores "
                    "before the softmax. Give their logarithms."
                )
                yield InputWarning("probabilities", subject, text)
        if request.kind.samples_rows and len(layers.rows) > sample:
            text = (
                f"{name} was computed on a random sample of {sample:,} of the {len(layers.rows):,} "
                "rows, because its cost grows with their square. Raise sample to use more."
            )
            yield InputWarning("sample", name, text)


def _about_layer(
    checks: RowChecks, width: int, groups: int, *, intervals: bool
) -> Iterator[tuple[Cause, str]]:
    side, rows = checks.side, checks.rows
    if checks.fault:
        text = (
            f"{checks.fault}, so its cells are empty. Check how it was captured, or leave it out."
        )
        yield "constant", text
        return
    if rows < ROWS_PER_FEATURE * width:
        text = (
            f"{side} has {width:,} features but only {rows:,} rows, so even unrelated layers "
            "score high on most measures, though not on cka_debiased. Add rows, and read each "
            "score against its floor."
        )
        yield "few rows", text
    elif groups < (GROUPS_PER_FEATURE if intervals else ROWS_PER_FEATURE) * width:
        text = (
            f"{side} has {width:,} features but only {groups:,} independent groups of rows, so "
            "scores lean high and intervals may miss the true value. Add more inputs."
        )
        yield "few groups", text

    if checks.first_mass > checks.mass / 2 and checks.first_rows <= rows / 4:
        text = (
            f"The first position dominates {side}: it is {checks.first_rows / rows:.0%} of the "
            f"rows but {checks.first_mass / checks.mass:.1%} of the variance, so the scores are "
            "mostly about it. Leave it out with --drop-first (drop_first=True)."
        )
        yield "first", text
        return
    count, share = checks.heavy_rows(most=(rows + 10) // 20)
    if count:
        named = listing(row for _, row in checks.farthest[:count])
        text = (
            f"{share:.0%} of the variance of {side} comes from {count:,} of its {rows:,} rows "
            f"(the largest: row {named}), so the scores are mostly about those rows. "
            "Remove them if they are padding or outliers, or use a measure on neighbours."
        )
        yield "heavy rows", text
    if text := _about_repeats(checks):
        yield "repeats", text


def _about_repeats(checks: RowChecks) -> str:
    side, rows = checks.side, checks.rows
    for repeat in checks.repeats.values():
        if repeat.count >= 3 and (repeat.count >= rows / 10 or repeat.mass >= checks.mass / 4):
            return (
                f"{repeat.count:,} of the {rows:,} rows of {side} are identical (starting with "
                f"rows {listing(repeat.ids)}), and repeated rows make any two layers look alike. "
                "Remove them if they are padding."
            )
    # It is in the nature of tokens to repeat.
    if checks.first_rows in (0, rows) and 0 < checks.distinct_rows <= 0.75 * rows:
        return (
            f"Only about {checks.distinct_rows:,} of the {rows:,} rows of {side} are distinct. "
            "If inputs were repeated, remove the copies: they raise cka_debiased, and unless "
            "they share a group they make the intervals too narrow."
        )
    return ""


def _twins(requests: Sequence[Request], contents: Mapping[Side, int]) -> list[str]:
    """Two subjects are identical if every component of the same name holds the same values."""
    same: dict[str, list[bool]] = defaultdict(list)
    for a, b in dict.fromkeys((request.a, request.b) for request in requests):
        if a.subject != b.subject and a.component == b.component and {a, b} <= contents.keys():
            same[f"{a.subject} and {b.subject}"].append(contents[a] == contents[b])
    return [pair for pair, alike in same.items() if all(alike)]
