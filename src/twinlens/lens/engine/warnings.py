"""What the rows give reason to beware of, in scores that are right as they stand."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from twinlens.errors import listing
from twinlens.lens.components import Side
from twinlens.lens.engine.activations import Activations
from twinlens.lens.engine.layer_checks import LayerChecks
from twinlens.lens.notes import InputWarning
from twinlens.lens.requests import Request
from twinlens.support.numerals import whole_percent

ROWS_PER_FEATURE = 5
"""Below this, unrelated layers score above about 0.17 in CKA and 0.4 in CCA."""


def about(
    requests: Sequence[Request],
    layers: Activations,
    checks: Mapping[Side, LayerChecks],
    sample: int,
) -> Iterator[InputWarning]:
    measures = {request.choice.measure for request in requests}
    debiased = any(measure.shortcuts.unbiased for measure in measures)
    for side, own in checks.items():
        width = 0 if debiased or side in layers.tables else layers.widths[side]
        yield from _about_layer(own, width, layers.rows.group_count)

    same: dict[str, list[bool]] = defaultdict(list)
    for a, b in dict.fromkeys((request.a, request.b) for request in requests):
        twins = a.subject != b.subject and a.component == b.component and {a, b} <= checks.keys()
        if twins and not (checks[a].fault or checks[b].fault):
            same[f"{a.subject} and {b.subject}"].append(checks[a].checksum == checks[b].checksum)
    for pair in (pair for pair, alike in same.items() if all(alike)):
        fix = "Check that you did not load one model twice."
        yield InputWarning("identical", pair, f"{pair} are identical.", fix)

    for name in sorted(each.name for each in measures if each.kind.samples_rows):
        if (rows := len(layers.without_repeats().rows)) > sample:
            text = (
                f"{name} was computed on a random sample of {sample:,} of the {rows:,} "
                "rows, because its cost grows with their square."
            )
            yield InputWarning("sample", name, text, "Raise sample to use more.")


def about_a_level(
    requests: Sequence[Request], level: Activations, whole: Activations, where: str
) -> Iterator[InputWarning]:
    """A level can have too few rows where the whole has enough."""
    if any(request.choice.measure.shortcuts.unbiased for request in requests):
        return
    groups = level.rows.group_count
    for side in (side for side in level.readers if side not in level.tables):
        if groups < ROWS_PER_FEATURE * level.widths[side] <= whole.rows.group_count:
            part = f"{side} at the breakdown's level “{where}”"
            yield _few_rows(part, level.widths[side], groups, len(level.rows))


def _few_rows(side: str, width: int, groups: int, rows: int) -> InputWarning:
    text = (
        f"{side} has {width:,} features but only {groups:,} "
        f"{'rows' if groups == rows else 'independent groups of rows'}, so even unrelated "
        "layers score high on most measures, though not on cka_debiased."
    )
    return InputWarning("few rows", side, text, "Add inputs, or use that.")


def _about_layer(checks: LayerChecks, width: int, groups: int) -> Iterator[InputWarning]:
    side, rows = str(checks.side), checks.rows
    if checks.fault:
        fix = "Check how it was captured, or leave it out."
        yield InputWarning(
            "constant", side, f"{checks.fault}, so it has no score of similarity.", fix
        )
        return
    if groups < ROWS_PER_FEATURE * width:
        yield _few_rows(side, width, groups, rows)
    count, share = checks.heavy_rows(most=(rows + 10) // 20)
    if count:
        text = (
            f"{whole_percent(share).capitalize()} of the variance of {side} comes from {count:,} "
            f"of its {rows:,} rows (the largest: row "
            f"{listing(row for _, row in checks.farthest[:count])}), so the scores are mostly "
            "about those rows."
        )
        fix = "Remove them if they are outliers, or use a measure on neighbours."
        yield InputWarning("heavy rows", side, text, fix)
