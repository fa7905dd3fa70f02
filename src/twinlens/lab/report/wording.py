"""A study's names in plain words, and the terms that its report explains."""

import re
from collections.abc import Iterable

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import NAMES
from twinlens.lab.tasks.outline import Outline
from twinlens.lens.components import LOGITS
from twinlens.lens.report.terms import GLOSSARY, meaning

_IN_A_LAYER = re.compile(r"(encoder\.)?layer(\d+)\.(\w+)")
_ORDINALS = {"1": "first", "2": "second", "3": "third", "4": "fourth"}
_PARTS = {
    "query": "queries",
    "key": "keys",
    "value": "values",
    "attention": "attention weights",
    "attention_out": "attention output",
    "mlp_out": "MLP output",
    "residual": "residual stream",
    "hidden": "hidden state",
    "cell": "cell state",
}
_OTHER_COMPONENTS = {
    "embedding": "the token embeddings",
    "final": "the last activations before the output",
    "readout": "the readout",
}
_TERMS = {
    "representational similarity": "how alike two models' activations are on the same inputs, by "
    "a measure such as CKA.",
    "agreement": "the share of predictions on which two models agree.",
    "Mantel test": "a test of whether two scores on pairs of models are correlated. It permutes "
    "the models, because pairs that share a model are not independent.",
    "held fixed": "a pair is ranked only against pairs with the same settings, so that a "
    "difference between settings cannot produce the correlation.",
    "width": "the length of a model's activation vectors.",
    "seed": "the number that sets a model's initial weights and the order of its training data.",
    "construction": "a network whose weights were set by hand.",
    "checkpoint": "a model as it was saved at one step of training.",
    "shuffled baseline": "the score after one model's rows are shuffled, which is what unrelated "
    "models would get.",
    "row": "one position in one example, with its activations.",
    "decoder": "a Transformer in which each position attends only to itself and earlier ones.",
    "split": "one of the sets of examples that the models are tested on.",
    "MLP": "the feed-forward part of a Transformer's layer.",
    "stitching": "putting one model's activations into another, through the best linear map. Its "
    "score is how often the second model keeps its prediction.",
    "patching attribution": "finding where two models' disagreements arise, by patching one "
    "model's activations into the other, one component at a time.",
}


def component_in_words(name: str) -> str:
    """Such as `the second layer's keys`."""
    found = _IN_A_LAYER.fullmatch(name)
    if not found or found[3] not in _PARTS:
        return _OTHER_COMPONENTS.get(name, f"the activations named {name}")
    encoder, number, part = found.groups()
    layer = "encoder layer" if encoder else "layer"
    whose = f"the {_ORDINALS[number]} {layer}" if number in _ORDINALS else f"{layer} {number}"
    return f"{whose}'s {_PARTS[part]}"


def with_components_in_words(text: str) -> str:
    return _IN_A_LAYER.sub(lambda found: component_in_words(found[0]), text)


def score_in_words(component: str, measure: str) -> str:
    if measure == "same_prediction":
        return "the share of predictions that agree"
    what = "the outputs" if component == LOGITS else component_in_words(component)
    return f"the {NAMES.get(measure, measure)} of {what}"


def split_in_words(outline: Outline, split: str) -> str:
    return f"{outline.phrase(split)} ({outline.splits[split].meaning})"


def what_is_counted(study: StudyTables) -> str:
    """To follow a text that gives both accuracy and agreement, if they count different things."""
    return f" {paper.WHAT_IS_COUNTED}" if paper.applies_to(study.outline) else ""


def split_terms(study: StudyTables) -> dict[str, str]:
    return {name: f"{split.meaning}." for name, split in study.outline.splits.items()}


def panel_terms(study: StudyTables, panels: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For a figure whose panels are titled by a component and a measure."""
    terms = {}
    for component, measure in panels:
        if component != LOGITS:
            terms[component] = f"{component_in_words(component)}."
        if measure == "same_prediction":
            terms["Same prediction"] = _TERMS["agreement"]
        elif measure in _TERMS:
            terms[measure] = _TERMS[measure]
        elif measure in study.measures:
            terms[NAMES.get(measure, measure)] = meaning(study.measures[measure])
    return terms


def glossary(study: StudyTables) -> dict[str, str]:
    shared = {term: GLOSSARY[term] for term in ("interval", "ρ", "p", "component", "readout")}
    measures = {NAMES.get(name, name): meaning(each) for name, each in study.measures.items()}
    # A split that is named like an ordinary word, such as `test`, is left to the figures.
    splits = {name: said for name, said in split_terms(study).items() if "_" in name}
    components = {name: f"{component_in_words(name)}." for name in study.components if "." in name}
    return shared | measures | _TERMS | splits | components
