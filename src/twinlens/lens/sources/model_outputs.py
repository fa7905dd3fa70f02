"""Lining up several models' outputs: their classes, and whether they can be compared at all."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinlens.errors import counted
from twinlens.lens.classes import match_classes
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.models import Model


class OutputClasses:
    """A `Classifier`: one model's classes, as they are being put in the others' order."""

    def __init__(self, model: Model) -> None:
        info = model.info
        self.outputs, self.declares_classes = info.outputs, info.declares_classes
        self.classes, self.notes, self.reordered = info.classes, model.notes, False
        self.class_count = info.components[LOGITS].width if LOGITS in info.components else 0
        self.columns: np.ndarray | None = None

    def take_classes(self, columns: np.ndarray) -> None:
        self.classes = self.classes and [self.classes[column] for column in columns]
        self.columns = columns if self.columns is None else self.columns[columns]
        self.class_count = len(columns)


def matched_classes(
    models: Sequence[Model], *, labelled: bool, in_a_check: bool
) -> dict[str, OutputClasses]:
    """A vocabulary may be padded with rows that no token has, which are left out if need be."""
    found = {model.name: OutputClasses(model) for model in models}
    predictors = [model for model in models if LOGITS in model.info.components]
    widths = {model.name: found[model.name].class_count for model in predictors}
    for model in predictors:
        size, own = model.encoder.vocabulary, found[model.name]
        alike = {widths[other.name] for other in predictors if other.encoder.vocabulary == size}
        if size and len(alike) > 1 and own.class_count > size:
            spare = counted(own.class_count - size, "output")
            model.notes.left_out["spare outputs"] = f"{spare} that no token has"
            own.take_classes(np.arange(size))
    if in_a_check and len(predictors) == 2 and not predictors[0].info.predicts:
        _take_names(*found.values())
    match_classes({name: found[name] for name in widths}, labelled=labelled)
    return found


def _take_names(reference: OutputClasses, candidate: OutputClasses) -> None:
    """Parity reports classes that were renamed. They can still be scored, by their places."""
    ours, theirs = ({name.lower() for name in x.classes or ()} for x in (reference, candidate))
    by_place = not (reference.declares_classes or candidate.declares_classes)
    if by_place and ours and theirs and ours != theirs and len(ours) == len(theirs):
        candidate.classes = reference.classes
        candidate.notes.say("its classes taken for the reference's, in order")


def output_fault(
    models: Sequence[Model],
    classes: Mapping[str, OutputClasses],
    levels: set[tuple[object, ...]],
    *,
    same_tokens: bool,
) -> str:
    """Why the models' outputs cannot be compared, if that is so. `levels` are their `places`."""
    predictors = [model for model in models if LOGITS in model.info.components]
    if own := next(filter(None, (model.info.output_fault for model in models)), ""):
        return own
    if levels - {()} and (len(levels) > 1 or not same_tokens):
        return "the models do not make their predictions at the same positions"
    if len(tasks := sorted({model.info.predicts for model in models if model.info.predicts})) > 1:
        return f"at each position, one model predicts {' and another '.join(tasks)}"
    if len({model.fills_in_masks for model in predictors}) > 1:
        return "only some of the models can be asked about masked tokens"
    if any(model.info.multi_label for model in predictors):
        if not all(model.info.multi_label for model in predictors):
            return "one model picks a class, and another says yes or no to each label"
        labels = [classes[model.name] for model in predictors]
        names = {str(each.classes).lower() for each in labels if each.classes}
        if len({each.class_count for each in labels}) > 1 or len(names) > 1:
            return "the models have different labels"
    return ""
