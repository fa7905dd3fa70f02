"""The terms that reports use, and their meanings."""

import re
from collections.abc import Mapping
from typing import Any

from twinlens.lens.declarations import Declarations

GLOSSARY = {
    "subject": "a model, or a file of its activations.",
    "row": "the activations for one input, or for one token of it.",
    "representational similarity": "how alike two layers' activations are on the same inputs.",
    "shuffled baseline": "the score after one side's rows are shuffled, which is what unrelated "
    "layers would get. Saved tables call it floor.",
    "interval": "the range in which the true value lies, with 95% confidence.",
    "logits": "a model's outputs, before they become probabilities.",
    "Mantel test": "a test of whether pairs of models with more similar representations also "
    "behave more alike. It shuffles whole models, since pairs that share one are not independent.",
    "ρ": "Spearman's rank correlation. It is 1 if two scores put the pairs in the same order, and "
    "0 if they are unrelated.",
    "p": "how often chance alone would give a result this strong.",
    "adjusted p": "the p-value after correcting for the number of tests.",
    "patching attribution": "finding where two models diverge, by putting one's activations into "
    "the other and counting the disagreements that this resolves.",
    "component": "a layer, or a named part of one.",
    "readout": "the last step of a model, which turns activations into predictions.",
    "noise ceiling": "the best score that any model could reach, given the noise in the data.",
}

# The declarations of these give only a formula, or a name.
_IN_PLAIN_WORDS = {
    "cka": "Centred kernel alignment: how far two layers agree on which inputs are alike.",
    "cka_debiased": "Centred kernel alignment, corrected for chance: how far two layers "
    "agree on which inputs are alike. Unrelated layers score 0.",
    "procrustes": "How well one layer's activations fit the other's, after the best rotation.",
    "cca": "Canonical correlation: how well linear maps of two layers can be made to agree.",
    "pwcca": "Canonical correlation (how well linear maps of two layers can be made to agree), "
    "weighted towards the directions that the first layer uses most.",
    "rsa": "Representational similarity analysis: how far two layers agree on the distances "
    "between inputs.",
    "kappa": "Cohen's kappa: how much more often two models agree than they would by chance.",
    "kl_divergence": "The Kullback–Leibler divergence, in nats, of the second model's predicted "
    "probabilities from the first's. It is the mean over predictions, unless a quantile is named.",
}


def meaning(declared: Mapping[str, Any]) -> str:
    """What a measure asks, and how to read its score."""
    if declared["name"] == "perplexity_ratio":  # its best score is not at either end
        return (
            "The second model's perplexity over the first's. It is 1 if they predict the text "
            "equally well, and more if the second does worse."
        )
    words = _IN_PLAIN_WORDS.get(declared["name"], declared["summary"])
    low, high = declared["range"]
    direction = "lower" if declared["direction"] == "distance" else "higher"
    if low is None or high is None:
        return f"{words} A {direction} score means more similar.".strip()
    span = f"It runs from {low:.3g} to {high:.3g}"
    return f"{words} {span}, and a {direction} score means more similar.".strip()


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
