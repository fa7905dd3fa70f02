"""Judging each of the paper's claims on one study."""

import inspect
import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import Undefined
from twinlens.lab.analysis.study_tables import StudyTables, learned
from twinlens.lab.paper.claims import CLAIMS, Claim, Part
from twinlens.lab.paper.evidence import FEWEST_SEEDS, Chosen, Estimate, Evidence, estimate

GIVEN_TWICE = ("verdict", "effect", "low", "high", "effect_name", "evidence")


def claims_table(study: StudyTables) -> pd.DataFrame:
    """A claim about similarity is judged among the models that learned the task, and again among
    all of them."""
    run = Evidence(study)
    able = (
        learned(study["accuracy"], study["models"], study.outline) if len(study["accuracy"]) else []
    )
    records = []
    for name, claim in CLAIMS.items():
        everyone = run.enough(run.names)
        chosen = run.enough(able) if claim.among_learned else everyone
        verdict = _judge(claim, run, chosen)
        of_all = verdict if np.array_equal(chosen, everyone) else _judge(claim, run, everyone)
        counted = chosen | claim.every_model
        records.append(
            {"claim": name}
            | verdict
            | {"models": int(counted.sum())}
            | _left_out(run, counted, able if claim.among_learned else run.names)
            | {f"{key}_all_models": of_all[key] for key in GIVEN_TWICE}
            | {"figure": claim.figure, "paper": " ".join(str(inspect.getdoc(claim.parts)).split())}
        )
    return pd.DataFrame(records)


def _left_out(run: Evidence, counted: Chosen, able: Iterable[str]) -> dict[str, str]:
    fit = run.names.isin(list(able))
    reasons = {
        "Did not finish": run.unfinished,
        "Did not learn the task": list(run.names[~fit]),
        f"Fewer than {FEWEST_SEEDS} seeds of the width remain": list(run.names[fit & ~counted]),
    }
    why = [f"{reason}: {', '.join(names)}." for reason, names in reasons.items() if names]
    return {"left_out": " ".join(chain(*reasons.values())), "why_left_out": " ".join(why)}


def _judge(claim: Claim, run: Evidence, chosen: Chosen) -> dict[str, Any]:
    """It holds if every part's interval lies above its threshold, and is contradicted if any lies
    below. The effect given is that of the part that fares worst."""
    try:
        if len(np.unique(run.widths[chosen])) < claim.widths:
            widths = "one width" if claim.widths == 1 else f"each of {claim.widths} widths"
            able = " that learned the task" if claim.among_learned else ""
            raise Undefined(f"it needs {FEWEST_SEEDS} finished decoders{able} at {widths}")
        parts = list(claim.parts(run, chosen))
        found = {
            part: estimate(part.effect, chosen, run.widths, 1 if claim.by_split else len(parts))
            if callable(part.effect)
            else part.effect
            for part in parts
        }
    except Undefined as reason:
        blank = dict.fromkeys(("effect", "low", "high", "threshold"), math.nan)
        return {
            "verdict": "not tested",
            **blank,
            "effect_name": "",
            "evidence": f"{_sentence(reason)}.",
        }

    def standing(part: Part) -> float:
        """How far above the threshold it is, with the interval's end on that side as the unit."""
        own = found[part]
        reach = own.value - own.low if own.value > part.threshold else own.high - own.value
        return (own.value - part.threshold) / max(reach, 1e-12)

    def verdict(part: Part) -> str:
        if standing(part) > 1 and not part.proviso:
            return "holds"
        return "contradicted" if standing(part) < -1 else "inconclusive"

    worst = min(found, key=standing)
    evidence = [
        _described(part, own) + (f" On this split: {verdict(part)}." if claim.by_split else "")
        for part, own in found.items()
    ]
    return {
        "verdict": verdict(worst),
        "effect": round(found[worst].value, 6),
        "low": round(found[worst].low, 6),
        "high": round(found[worst].high, 6),
        "threshold": worst.threshold,
        "effect_name": worst.name,
        "evidence": " ".join(evidence),
    }


def _sentence(text: object) -> str:
    return str(text)[0].upper() + str(text)[1:]


def _described(part: Part, found: Estimate) -> str:
    exception = f", but {part.proviso}" if part.proviso else ""
    return (
        f"{_sentence(part.name)} is {found.value:z.3f} ({found.low:z.3f} to {found.high:z.3f}), "
        f"and must exceed {part.threshold:g}{exception}."
    )
