"""Judging requirements. A pass must be true, so whatever would undo one is settled here."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from twinlens.errors import InputError, Undefined, counted
from twinlens.lens.cell_notes import worded
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.planning import result_pair
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.check.rounding import agree_to_rounding
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.engine.collected_kind import CollectedKind
from twinlens.lens.engine.permuting import with_groups_permuted
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.engine.warnings import ROWS_PER_FEATURE
from twinlens.lens.requests import Request
from twinlens.lens.stats.jackknife import binomial_interval
from twinlens.lens.subjects import Opened
from twinlens.support.numerals import significant, whole_percent

COLUMNS = [
    *("requirement", "outcome", "measure", "split", "component"),
    *("value", "bound", "limit", "note"),
]
HOLDS, UNSETTLED, FAILS = "holds", "unsettled", "fails"
_FLOAT64_ROUNDING = 1e-12
_PERMUTATIONS = 5
_BEYOND_CHANCE = {"same_prediction": "kappa", "cosine": "mutual_knn", "mutual_knn": "cka_debiased"}


def judge(requirement: Requirement, opened: Opened, outcome: Outcome) -> Record:
    """On one set of inputs, by the worst layer."""
    requests = [x for x in outcome.records if x.judged and x.choice.label == requirement.label]
    rows = {request: _judged(requirement, request, opened, outcome) for request in requests}
    verdict = worst(requirement, rows.values())
    if verdict["outcome"] != FAILS and not requirement.points_the_wrong_way:
        _refuse_if_chance_would_do(requirement, rows, outcome)
    return verdict


def worst(requirement: Requirement, rows: Iterable[Record]) -> Record:
    def gravity(row: Record) -> tuple[int, float]:
        bound = requirement.sign * row["bound"]
        return (HOLDS, UNSETTLED, FAILS).index(row["outcome"]), np.nan_to_num(bound, nan=-math.inf)

    return max(rows, key=gravity)


def _judged(requirement: Requirement, request: Request, opened: Opened, outcome: Outcome) -> Record:
    record, sign = outcome.records[request][0], requirement.sign
    value = record["value"]
    row = {
        "requirement": str(requirement),
        "measure": requirement.label,
        "component": record["component_a"],
        "value": value,
        "limit": requirement.limit,
        "note": "",
    }
    if math.isnan(value):
        if not outcome.not_finite:
            raise requirement.unscored(worded(record["note"]))
        return row | {"outcome": FAILS, "bound": math.nan, "note": worded(record["note"])}

    ends = record["extremes"] if math.isnan(record["low"]) else (record["low"], record["high"])
    if record["is_share"]:
        # A few exceptions must not pass on fewer inputs than none at all would.
        ends = (*ends, *binomial_interval(1 if sign < 0 else 0, record["groups"]))
    row["bound"] = sign * max(sign * end for end in (value, *ends))
    if _is_exact(request, outcome):
        met = requirement.is_met_by(value - sign * _FLOAT64_ROUNDING)
        row |= {"outcome": HOLDS if met else FAILS, "bound": value}
        row["note"] = "every row that is scored agrees to rounding"
    elif not requirement.is_met_by(value):
        row["outcome"] = FAILS
    elif doubt := _outliers(request, outcome):
        row |= {"outcome": UNSETTLED, "note": doubt}
    elif not requirement.is_met_by(row["bound"]):
        row |= {"outcome": UNSETTLED, "note": _concentration(record)}
    else:
        row["outcome"] = HOLDS
    doubt = _unsampled_damage(request, opened, outcome)
    if row["outcome"] == HOLDS and doubt:
        row |= {"outcome": UNSETTLED, "note": doubt}
    return row


def doubting_the_outputs(verdicts: list[Record], opened: Opened, outcome: Outcome) -> list[Record]:
    """Requirements on the layers alone would pass a model whose head is broken."""
    covered = any(request.judged and request.kind.behavioural for request in outcome.records)
    if covered or not _outputs_may_differ(opened, outcome):
        return verdicts
    doubt = (
        "no requirement covers the outputs. Also require a measure of those, such as "
        "kl_divergence; or, to check the layers alone, name them with --layers (layers=)"
    )
    unsettled = {"outcome": UNSETTLED, "note": doubt}
    return [row | unsettled if row["outcome"] == HOLDS else row for row in verdicts]


def _outputs_may_differ(opened: Opened, outcome: Outcome) -> bool:
    sides = Side(REFERENCE, LOGITS), Side(CANDIDATE, LOGITS)
    return result_pair(opened)[0] == LOGITS and not agree_to_rounding(*sides, outcome)


def _unsampled_damage(request: Request, opened: Opened, outcome: Outcome) -> str:
    """A record has layers for a sample. If those agree but the outputs do not, it may have missed
    the damage."""
    sampled = any(each.info.layer_examples is not None for each in opened.subjects.values())
    if not sampled or request.kind.behavioural or not _outputs_may_differ(opened, outcome):
        return ""
    layers = {(x.a, x.b) for x in outcome.records if x.choice.label == "relative_error"}
    if not all(agree_to_rounding(a, b, outcome) for a, b in layers):
        return ""
    return (
        "the outputs differ, and the record has layers only for a sample of the inputs. Record "
        "them for all, by naming them with --layers (layers=)"
    )


def _is_exact(request: Request, outcome: Outcome) -> bool:
    """Rounding can still turn a close call, so a share of predictions is bounded as usual."""
    continuous = request.choice.measure.reads != "classes" and not request.kind.runs_models
    return continuous and agree_to_rounding(request.a, request.b, outcome)


def _concentration(record: Record) -> str:
    carriers, groups = record["concentration"], record["groups"]
    if carriers is None or not 0 < carriers.groups <= max(1, groups // 20):
        return ""
    verb = "carries" if carriers.groups == 1 else "carry"
    return (
        f"{carriers.groups:,} of the {counted(groups, 'input')} {verb} "
        f"{whole_percent(carriers.share)} of the difference"
    )


def _outliers(request: Request, outcome: Outcome) -> str:
    """Two unrelated layers score high if they share a few rows that lie far from the others."""
    if request.kind.averages_rows or request.choice.measure.shortcuts.resists_outliers:
        return ""
    sides = str(request.a), str(request.b)
    if not any(each.cause == "heavy rows" and each.about in sides for each in outcome.warnings):
        return ""
    return "a few far rows decide this score, so require cosine or mutual_knn instead"


def _refuse_if_chance_would_do(
    requirement: Requirement, rows: dict[Request, Record], outcome: Outcome
) -> None:
    """A mean such as the share of equal predictions says what it says at any level of chance. So
    it is refused only if nothing that it judges does better than chance."""
    by_chance = {}
    for request, row in rows.items():
        chance = _chance(requirement, request, outcome)
        better = requirement.sign * row["bound"] < requirement.sign * chance
        if request.kind.averages_rows and better:
            return
        if requirement.is_met_by(chance) and not _is_exact(request, outcome):
            by_chance[request] = chance
    for request, chance in by_chance.items():
        usual = "kappa" if request.kind.behavioural else "cka_debiased"
        other = _BEYOND_CHANCE.get(request.choice.measure.name, usual)
        fix = "Set a stricter limit"
        fix += "" if other == request.choice.measure.name else f", or require {other} instead"
        raise InputError(
            f"Chance alone would meet {requirement}: with the inputs shuffled, "
            f"{request.a.component} scores {significant(chance, 3, [requirement.limit])}. {fix}."
        )


def _chance(requirement: Requirement, request: Request, outcome: Outcome) -> float:
    """The shuffled baseline. A shuffle breaks up groups, which hides how high a few groups of wide
    rows score by chance, so those are also permuted whole."""
    scores = [outcome.records[request][0]["floor"]]
    kind, collected = request.kind, outcome.collected
    if isinstance(kind, CollectedKind) and not kind.averages_rows:
        rows, widths = collected.layers.rows, collected.layers.widths
        most_groups = min(len(rows), ROWS_PER_FEATURE * max(widths[request.a], widths[request.b]))
        if rows.group_count < most_groups and not request.choice.measure.shortcuts.unbiased:
            with suppress(Undefined):  # so few groups give no bound, and nothing holds
                scores += with_groups_permuted(request, collected, _PERMUTATIONS)
    known = [score for score in scores if not math.isnan(score)]
    return float(min(known, key=lambda score: requirement.sign * score, default=math.nan))
