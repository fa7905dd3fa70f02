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
    "holds": "supported",
    "contradicted": "contradicted",
    "inconclusive": "inconclusive",
    "not tested": "not tested",
}
# From the name of an effect that is a change: what changes, and whether the claim is that it rises.
_CHANGES = {
    r"the fall from the early best (.+)": (
        r"Compared with its best early value, accuracy \1",
        False,
    ),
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
        counts = [
            f"{count} {'is' if count == 1 else 'are'} {word}"
            for verdict, word in IN_WORDS.items()
            if (count := verdicts.count(verdict))
        ]
        yield (
            f"This run used {_budget(study)}. Of the {len(verdicts)} claims of Friedman et al. "
            f"(2023), {joined(counts)}."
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
            "Verdict here": FigureLink(IN_WORDS[claim["verdict"]], claim["figure"]),
            "The weakest evidence for it": _weakest_part(claim),
        }
        for claim in claims
    )
    evidence = pd.DataFrame(
        {
            "The paper finds": claim["paper"],
            "Evidence on each part": _evidence(claim["evidence"]),
            "Weakest effect": claim["effect"],
            "Interval from": claim["low"],
            "Interval to": claim["high"],
            "Models left out": claim.get("why_left_out"),
            "Verdict with all models": IN_WORDS[claim["verdict_all_models"]],
        }
        for claim in claims
    )
    shown = (
        f"This tests the claims of Friedman et al. (2023) with {_budget(study)}, counted in "
        "examples. A verdict applies only to this run: a shorter or smaller run cannot refute the "
        "paper. A change with width is read from a line fitted to all the widths, and a change in "
        "similarity is averaged over the three splits. Click a verdict to see its figure."
    )
    rule = (
        "A claim has one or more parts, and each part is a number that must exceed a threshold. "
        "The claim is supported if every part's interval is above its threshold, contradicted if "
        "any is below, and otherwise inconclusive. The intervals come from resampling the seeds. "
        "They have 95% confidence for all parts together, or for each split if a claim is about "
        "two splits."
    )
    return (
        [Listing("The paper's claims", shown, verdicts)],
        [Listing("The evidence on each claim", rule, evidence)],
    )
