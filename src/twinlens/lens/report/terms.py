"""The terms that reports use, and their meanings."""

import re
from collections.abc import Mapping
from typing import Any

from twinlens.lens.declarations import Declarations

GLOSSARY = {
    "subject": "a model, or a file of its activations.",
    "row": "one input, or one token of it, with the activations that it causes.",
    "floor": "the score with one side's rows shuffled, which is what unrelated layers would get.",
    "interval": "the range in which the true value lies, with 95% confidence.",
    "logits": "a model's outputs, before they become probabilities.",
    "link": "whether the pairs that look more alike inside also behave more alike.",
    "ρ": "Spearman's rank correlation: 1 if two scores put the pairs in one order, 0 if unrelated.",
    "p": "how often chance alone would give so strong a result.",
    "adjusted p": "p, allowing for the number of things tried.",
    "component": "a layer, or a named part of one.",
    "readout": "the last step of a model, which turns activations into predictions.",
    "noise ceiling": "the best score that any model could reach, given the noise in the data.",
}

# The declarations of these give only a formula, or a name.
_IN_PLAIN_WORDS = {
    "cka": "Centred kernel alignment: how far two layers agree on which inputs are alike.",
    "cka_debiased": "Centred kernel alignment, less what chance would give: how far two layers "
    "agree on which inputs are alike. Unrelated layers score 0.",
    "procrustes": "How well one layer's activations fit the other's, after the best rotation.",
    "cca": "Canonical correlation: how well linear maps of two layers can be made to agree.",
    "pwcca": "Canonical correlation (how well linear maps of two layers can be made to agree), "
    "weighted towards the directions that the first layer uses most.",
    "rsa": "Representational similarity analysis: how far two layers agree on the distances "
    "between inputs.",
    "kappa": "How much more often two models predict the same than chance would have it.",
}


def meaning(declared: Mapping[str, Any]) -> str:
    """What a measure asks, and how to read its score."""
    words = _IN_PLAIN_WORDS.get(declared["name"], declared["summary"])
    low, high = declared["range"]
    alike = "Lower" if declared["direction"] == "distance" else "Higher"
    span = "" if low is None or high is None else f", from {low:.3g} to {high:.3g}"
    return f"{words} {alike} is more alike{span}.".strip()


def glossary(measures: Declarations) -> dict[str, str]:
    """The lens's own terms, and these measures."""
    meanings = {name: meaning(declared) for name, declared in measures.items()}
    return GLOSSARY | meanings


def used_in(text: str, terms: Mapping[str, str]) -> dict[str, str]:
    """Those that the text uses, in any case or with an s."""
    return {
        term: said
        for term, said in terms.items()
        if re.search(rf"(?<!\w){re.escape(term)}s?(?!\w)", text, re.IGNORECASE)
    }
