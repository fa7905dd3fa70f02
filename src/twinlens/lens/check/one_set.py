"""A check on one set of inputs: the lens's own stages, and then what only a check asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.cell_notes import worded
from twinlens.lens.check import (
    CANDIDATE,
    DIVERGENCES,
    REFERENCE,
    NotFinite,
    culprit,
    examples,
    paired,
    retrieval,
    verdicts,
)
from twinlens.lens.check.culprit import Blame
from twinlens.lens.check.planning import result_pair
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.check.rounding import ROW_DIVERGENCE
from twinlens.lens.components import LOGITS
from twinlens.lens.engine.budget import Budget, Settings
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.notes import InputWarning
from twinlens.lens.pipeline import Stages, run
from twinlens.lens.requests import Request
from twinlens.lens.row_index import Inputs
from twinlens.lens.subjects import Opened, layers_of


@dataclass(frozen=True)
class Checked:
    outcome: Outcome
    examples: pd.DataFrame
    first_predictions: list[Record]
    perplexities: list[float] | None
    accuracies: list[Record]
    totals: dict[str, paired.Totals]
    """By measure: what pairs this candidate's score with another's."""
    verdicts: list[Record]
    """One for each requirement."""
    not_finite: NotFinite | None
    blame: Blame
    distance: float
    """About how far the candidate's result lies from the reference's, as a share of its size."""


def check_set(
    opened: Opened,
    requests: Sequence[Request],
    requirements: Sequence[Requirement],
    settings: Settings,
    stages: Stages,
    corpus: retrieval.Corpus | None,
    *,
    whole_model: bool,
) -> Checked:
    """A pass is about the `whole_model` unless the user has named its layers."""
    sample = opened.few_examples(culprit.EXAMPLES) if opened.few_examples else None
    outcome, result = run(opened, requests, settings, stages), result_pair(opened)
    records = {request: own[0] for request, own in outcome.records.items()}
    of_the_result = [x for x in requests if (x.a.component, x.b.component) == result]
    scored = [x for x in of_the_result if not math.isnan(records[x]["value"])]
    if not scored and not outcome.not_finite:
        raise InputError(f"No score is defined: {worded(records[of_the_result[0]]['note'])}.")

    by_row = [x for x in scored if x.kind.averages_rows and x.choice.quantile is None]
    table = examples.by_example(by_row, outcome, opened.inputs)
    first = examples.first_predictions(by_row, outcome.collected)
    perplexities = examples.perplexities(by_row, outcome.collected)
    accuracies = examples.accuracies(by_row, outcome.collected)
    totals = paired.totals(by_row, outcome.collected)
    examples.add_paired_test(outcome)
    for request in scored:
        if corpus and request.choice.label == retrieval.NAME:
            worst = examples.worst_queries(table, request, outcome.collected, corpus)
            outcome.disagreements += [
                x | {"example": opened.input_row(x["example"])} for x in worst
            ]
    judged = [verdicts.judge(requirement, opened, outcome) for requirement in requirements]
    if whole_model and judged:
        judged = verdicts.doubting_the_outputs(judged, opened, outcome)
    outcome.collected = None  # the search needs the room
    outcome.warnings = _warnings(opened, requests, outcome)
    if first:
        outcome.said.append((None, "each text's first prediction scored apart"))
    not_finite = _not_finite(opened, outcome, table) if outcome.not_finite else None
    if not_finite:
        blame = Blame(not_finite.component)
    else:
        blame = _blame(opened, outcome, sample, settings.memory, first)
    table = table.assign(example=table["example"].map(opened.input_row))
    scores = first, perplexities, accuracies, totals
    return Checked(outcome, table, *scores, judged, not_finite, blame, _distance(outcome))


def _distance(outcome: Outcome) -> float:
    """A small KL divergence is half the variance of the change in the logits."""
    known = [0.0]
    for request, (record, *_) in outcome.records.items():
        if request.choice.label == "relative_error":
            known.append(record["value"])
        elif request.choice.label == "kl_divergence":
            known.append(math.sqrt(2 * abs(record["value"])))
        elif request.choice.label == "concordance":
            known.append(math.sqrt(2 * abs(1 - record["value"])))
    return float(np.nanmax(known))


def _warnings(opened: Opened, requests: Sequence[Request], outcome: Outcome) -> list[InputWarning]:
    """To be identical is good news here, and the layers' scores decide nothing unless required."""
    judged = [each for each in requests if each.judged and not each.kind.averages_rows]
    swayed = [each for each in judged if not each.choice.measure.shortcuts.resists_outliers]
    beside_the_point = ["identical", *(() if swayed else ("few rows", "heavy rows"))]
    warnings = [each for each in outcome.warnings if each.cause not in beside_the_point]
    result = result_pair(opened)[0]
    for name, subject in opened.subjects.items():
        if LOGITS in subject.widths and result != LOGITS:
            text = f"Only the {name} has a head, so no answers were checked, only {result}."
            warnings.append(InputWarning("one head", name, text))
    return warnings


def _not_finite(opened: Opened, outcome: Outcome, by_example: pd.DataFrame) -> NotFinite:
    candidate, broken = opened.subjects[CANDIDATE], {side.component for side in outcome.not_finite}
    affected = by_example["example"][by_example[examples.FINITE] == 0]
    on_a_sample = any(each.info.layer_examples is not None for each in opened.subjects.values())
    if on_a_sample and not candidate.info.saved and not opened.inputs.one_pass:
        # The layers were scored only on the record's sample, so one affected batch is run again.
        batches = opened.inputs.batches()
        batch = next(x for x in batches if affected.isin(x.of_outputs.example_numbers).any())
        found = candidate.look(batch, layers_of(candidate), every_position=True)
        broken |= {name for name, rows in found.items() if not np.isfinite(rows.values).all()}
    first = next(name for name in (*layers_of(candidate), LOGITS) if name in broken)
    return NotFinite(first, len(affected), len(by_example))


def _blame(
    opened: Opened, outcome: Outcome, sample: Inputs | None, memory: int | None, first: list[Record]
) -> Blame:
    reference, candidate = opened.subjects[REFERENCE], opened.subjects[CANDIDATE]
    result, other = result_pair(opened)
    values = {
        (request.choice.label, request.a.component, request.b.component): own[0]["value"]
        for request, own in outcome.records.items()
    }
    errors = {
        a: value
        for (measure, a, b), value in values.items()
        if measure == "relative_error" and a == b and not math.isnan(value)
    }
    keys = ((measure, result, other) for measure in DIVERGENCES)
    moved = next((values[key] for key in keys if key in values), 1)
    limit = culprit.ROUNDING ** (2 if ("kl_divergence", result, other) in values else 1)
    if moved <= 10 * limit and max(errors.values(), default=0) <= culprit.ROUNDING:
        moved_first = any(not x.get("kl_divergence", 0) <= ROW_DIVERGENCE for x in first)
        but = "apart from the first predictions, " if moved_first else ""
        return Blame(None, reason=f"{but}they differ by no more than rounding")
    if sample is None or candidate.info.saved:
        return Blame(None, reason="saved activations cannot be put back into a model")
    if not math.isfinite(moved):
        return Blame(None, reason="the divergence is infinite")
    if result != LOGITS and result not in reference.info.bottleneck_layers:
        errors.pop(result, None)  # an embedding is made after the last layer
    if not errors or result != other:
        return Blame(None, reason="the models have no layers in common to search")
    make_room = partial(Budget.of(opened.subjects, memory, at_once=1).keep_only, opened.subjects)
    return culprit.find(
        reference, candidate, sample, errors, result, make_room, skip_first=bool(first)
    )
