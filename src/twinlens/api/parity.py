"""The parity of a check's two subjects, and the result of a check that it leaves with no score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from twinlens.api.check_result import Check
from twinlens.api.provenance import origin, with_home_hidden
from twinlens.errors import InputError
from twinlens.lens.backends.infer import RefusedShape
from twinlens.lens.backends.settings import NORM_EPSILON, differing_settings
from twinlens.lens.check import CANDIDATE, REFERENCE, verdicts
from twinlens.lens.check.damage import Blame
from twinlens.lens.check.parity.rows import DIFFERS, Row, merged
from twinlens.lens.check.parity.table import declared_rows, tried_rows
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.components import LOGITS
from twinlens.lens.engine import scores
from twinlens.lens.inputs.models import Model
from twinlens.lens.source import Source
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.subjects import Opened

_SPOIL_THE_SCORES = ("outputs", "tokenizer")
"""If one of these differs, the two models' predictions may not line up."""


def _models(opened: Opened) -> tuple[Model, Model] | None:
    """Saved arrays and a study's checkpoints ship with nothing, and can only lack outputs."""
    reference, candidate = opened.subjects[REFERENCE], opened.subjects[CANDIDATE]
    if isinstance(reference, ModelSubject) and isinstance(candidate, ModelSubject):
        return reference.model, candidate.model
    return None


def declared_parity(sets: Mapping[str, Opened]) -> list[Row]:
    rows = []
    for split, opened in sets.items():
        if models := _models(opened):
            texts = {opened.input_row(n): x for n, x in enumerate(opened.inputs.texts or ())}
            rows += [_in_set(row, split) for row in declared_rows(*models, texts)]
        elif [LOGITS in each.widths for each in opened.subjects.values()] == [True, False]:
            rows.append(Row("outputs", DIFFERS, f"it has no {LOGITS}, and the reference has"))
    return rows


def _in_set(row: Row, split: str) -> Row:
    detail = row.detail.replace(" example ", f" {split}'s example ", 1) if split else row.detail
    return row._replace(detail=detail)


def tried_parity(sets: Mapping[str, Opened], distance: float) -> list[Row]:
    """On a few examples of the first set."""
    models = _models(next(iter(sets.values())))
    return list(tried_rows(*models, distance)) if models else []


def taken_from_reference(sets: Mapping[str, Opened]) -> list[str]:
    models = _models(next(iter(sets.values())))
    return sorted(models[1].encoder.supplies.from_reference) if models else []


def changed_settings(sets: Mapping[str, Opened]) -> dict[str, Any]:
    """Those that show in the scores, and so need no row of their own."""
    reference, candidate = next(iter(sets.values())).subjects.values()
    changes = differing_settings(reference.info.settings, candidate.info.settings)
    return {name: list(values) for name, values in changes.items() if name == NORM_EPSILON}


def refused_shape(error: BaseException | None) -> RefusedShape | None:
    """The candidate's, if that is what lies behind a message."""
    while error is not None and not isinstance(error, RefusedShape):
        error = error.__context__
    return error if error is not None and error.subject == CANDIDATE else None


def explained(error: InputError, parity: Sequence[Row], allowed: frozenset[str]) -> list[Row]:
    """The parity, if it shows why there can be no score. Otherwise the error is raised."""
    rows = list(parity)
    if refusal := refused_shape(error):
        rows.append(Row("shapes", DIFFERS, f"it fails {refusal.failure}"))
    causes = ("shapes",) if refusal else _SPOIL_THE_SCORES
    rows = merged(rows, allowed)
    if not any(row.outcome == DIFFERS and row.name in causes for row in rows):
        raise error
    return rows


def unscored_check(
    sources: Mapping[str, Source],
    required: Sequence[Requirement],
    parity: Sequence[Row],
    allowed: frozenset[str],
    error: InputError,
    provenance: Mapping[str, Any],
) -> Check:
    failed = [
        {"requirement": str(each), "measure": each.label, "limit": each.limit, "split": ""}
        | {"outcome": verdicts.FAILS, "value": math.nan, "note": "it cannot be scored"}
        for each in required
    ]
    tables = {
        "similarity": pd.DataFrame(columns=scores.COLUMNS),
        "examples": pd.DataFrame(columns=["example", "text"]),
        "requirements": pd.DataFrame(failed),
        "parity": pd.DataFrame(explained(error, parity, allowed)),
    }
    blame = Blame(None, reason="there are no scores")
    own: dict[str, Any] = {
        "perplexities": {},
        "breakdowns": [],
        "blame": blame._asdict(),
        "result": "",
    }
    about = {"measures": {}, "seed": 0, "subjects": list(sources), "layers": {}, "texts": 0}
    own |= {"unscored": with_home_hidden(str(error)), "provenance": provenance}
    about |= {"warnings": [], "readings": {}, "check": own}
    return Check(tables, about | {"origins": {name: origin(x) for name, x in sources.items()}})
