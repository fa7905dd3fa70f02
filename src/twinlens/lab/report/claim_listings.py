"""The paper's claims as a report words them. `claims.csv` keeps the verdicts' own names."""

import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import pandas as pd

from twinlens.errors import joined
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.wording import with_components_in_words
from twinlens.lens.report.page import FigureLink, Listing

PAPERS_EXAMPLES = 500_000 * 128
"""The steps and the batch size with which Friedman et al. trained each model."""
IN_WORDS = {
    "holds": "seen",
    "contradicted": "not seen",
    "inconclusive": "unclear",
    "not tested": "not tested",
}
# From the name of an effect that is a change: what changes, and whether the claim is that it rises.
_CHANGES = {
    r"the fall from the early best (.+)": (r"After its early best, accuracy \1", False),
    r"the (?:final )?(?:rise|gain) in (.+)": (r"\1", True),
    r"the (?:fall|loss) in (.+)": (r"\1", False),
    r"its fall at greater depths (.+)": (r"At greater depths, a probe's accuracy \1", False),
}


def _budget(study: StudyTables) -> str:
    """The examples that each model trained on, against the paper's."""
    training = study.facts["config"]["training"]
    share = Fraction(training["steps"] * training["batch_size"], PAPERS_EXAMPLES)
    size = f"1/{round(1 / share):,}" if 0 < share <= 0.1 else f"{float(share):.0%}"
    return f"{size} of the paper's training budget"


def tally(study: StudyTables) -> Iterator[str]:
    verdicts = list(study["claims"].get("verdict", []))
    if set(verdicts) - {"not tested"}:
        counts = [f"{verdicts.count(v)} {said}" for v, said in IN_WORDS.items() if v in verdicts]
        yield (
            f"The {len(verdicts)} findings of Friedman et al. (2023), on {_budget(study)}: "
            f"{joined(counts)}."
        )


def _evidence(text: str) -> str:
    for verdict, said in IN_WORDS.items():
        text = text.replace(f"split: {verdict}.", f"split: {said}.")
    return with_components_in_words(text)


def _weakest_part(claim: Mapping[Any, Any]) -> str:
    if claim["verdict"] == "not tested":
        return with_components_in_words(claim["evidence"])
    name, threshold = with_components_in_words(claim["effect_name"]), claim["threshold"]
    value, low, high = claim["effect"], claim["low"], claim["high"]
    said = f"{name} is {value:z.3f} ({low:z.3f} to {high:z.3f}). The claim needs more than"
    for pattern, (subject, rises) in _CHANGES.items():
        if found := re.fullmatch(pattern, name):
            needed, how = "rise" if rises else "fall", "rose" if rises == (value >= 0) else "fell"
            if value < 0:
                value, low, high = -value, -high, -low
            said = (
                f"{found.expand(subject)} {how} by {value:z.3f} ({low:z.3f} to {high:z.3f}). "
                f"The claim needs a {needed} of more than"
            )
            break
    return f"{said[0].upper()}{said[1:]} {threshold:g}."


def claim_listings(study: StudyTables) -> tuple[list[Listing], list[Listing]]:
    """The verdicts, to be shown, and their evidence, to be folded away."""
    if study["claims"].empty:
        return [], []
    claims = study["claims"].to_dict("records")
    verdicts = pd.DataFrame(
        {
            "The paper finds": claim["paper"],
            "Here": FigureLink(IN_WORDS[claim["verdict"]], claim["figure"]),
            "Its weakest part": _weakest_part(claim),
        }
        for claim in claims
    )
    evidence = pd.DataFrame(
        {
            "The paper finds": claim["paper"],
            "Every part": _evidence(claim["evidence"]),
            "Weakest effect": claim["effect"],
            "From": claim["low"],
            "To": claim["high"],
            "Left out": claim.get("why_left_out"),
            "Counting those too": IN_WORDS[claim["verdict_all_models"]],
        }
        for claim in claims
    )
    shown = (
        f"Do the findings of Friedman et al. (2023) recur on {_budget(study)}, counted in "
        "examples? A shorter or smaller run cannot refute them. Each verdict leads to its figure."
    )
    rule = (
        "A claim has one or more parts, each a number that must exceed a threshold. It is “seen” "
        "if every part's interval is above its threshold, “not seen” if one is below, and "
        "otherwise “unclear”. The intervals resample seeds, and are 95% for all parts together, "
        "or for each split where a claim is about two."
    )
    return (
        [Listing("The paper's claims", shown, verdicts)],
        [Listing("The evidence on each claim", rule, evidence)],
    )
