"""A check on one set of inputs: the lens's own stages, and then what only a check asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.cell_notes import worded
from twinlens.lens.check import (
    CANDIDATE,
    NotFinite,
    examples,
    paired,
    probability_changes,
    retrieval,
    verdicts,
)
from twinlens.lens.check.damage import Damage, damage_of
from twinlens.lens.check.planning import result_pair
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.components import LOGITS
from twinlens.lens.engine.budget import Settings
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.notes import InputWarning
from twinlens.lens.pipeline import Stages, run
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Opened, layers_of


@dataclass(frozen=True)
class Checked:
    outcome: Outcome
    examples: pd.DataFrame
    first_predictions: list[Record]
    perplexities: list[float] | None
    accuracies: list[Record]
    probability_changes: list[Record]
    totals: dict[str, paired.Totals]
    """By measure: what pairs this candidate's score with another's."""
    verdicts: list[Record]
    """One for each requirement."""
    not_finite: NotFinite | None
    damage: Damage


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
    revisit = opened.revisit() if opened.revisit else None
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
    changes = probability_changes.largest(scored, outcome, opened)
    distinct = examples.without_repeats(table, opened.inputs)
    if outcome.disagreements and len(distinct) < len(table):
        outcome.disagreements = examples.disagreements_among(
            distinct, of_the_result[0], outcome.collected, opened
        )
    for request in scored:
        if corpus and request.choice.label == retrieval.NAME:
            worst = examples.worst_queries(distinct, request, outcome.collected, corpus)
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
    damage = damage_of(opened, outcome, totals, first, revisit)
    table = table.assign(example=table["example"].map(opened.input_row))
    scores = first, perplexities, accuracies, changes, totals
    return Checked(outcome, table, *scores, judged, not_finite, damage)


def _warnings(opened: Opened, requests: Sequence[Request], outcome: Outcome) -> list[InputWarning]:
    """To be identical is good news here, and the layers' scores decide nothing unless required."""
    judged = [each for each in requests if each.judged and not each.kind.averages_rows]
    swayed = [each for each in judged if not each.choice.measure.shortcuts.resists_outliers]
    beside_the_point = ["identical", *(() if swayed else ("few rows", "heavy rows"))]
    warnings = [each for each in outcome.warnings if each.cause not in beside_the_point]
    result = result_pair(opened)[0]
    for name, subject in opened.subjects.items():
        if LOGITS in subject.widths and result != LOGITS:
            text = f"Only the {name} has a head, so {result} was checked, but no predictions."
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
