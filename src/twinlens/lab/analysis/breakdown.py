"""Which of a study's scores are also given for each level of its task's breakdowns."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lab.tasks.base import StudyTask
from twinlens.lab.tasks.examples import Examples
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.declarations import Choice
from twinlens.lens.stats.levels import Property
from twinlens.lens.subjects import Subject

MEASURES = ("cka", "same_prediction")


def row_properties(task: StudyTask, sentences: Examples) -> dict[str, Any]:
    """What `by` can name. A row's `label` is its right answer, if it is scored."""
    answers = [task.outline.vocabulary[token] for token in task.outline.answers]
    labels = np.where(sentences.scored, task.labels(sentences), -1).clip(min=-1)
    return {
        **task.breakdowns(sentences),
        "label": pd.Categorical.from_codes(labels, pd.Index(answers)),
    }


def study_properties(task: StudyTask, split: Examples, most: int | None) -> list[Property]:
    """On at `most` so many of a split's sentences. The levels are those of the whole split."""
    whole = [
        Property.of(name, x, task.cuts.get(name)) for name, x in task.breakdowns(split).items()
    ]
    levels = {each.name: each.given for each in whole if each.given is not None}
    sample = task.fewer(replace(split, breakdowns=levels), most)
    return [replace(each, given=sample.breakdowns[each.name]) for each in whole]


def papers_head(components: Collection[str]) -> list[str]:
    """Layer 2's keys and queries, as in the paper; or layer 1's; or none."""
    heads = ([f"{layer}.key", f"{layer}.query"] for layer in ("layer2", "layer1"))
    return next((pair for pair in heads if set(pair) <= set(components)), [])


def is_broken_down(sides: Sequence[Side], choice: Choice, subject: Subject) -> bool:
    """Agreement, and the CKA of the paper's head, or of `final` in a model that has none."""
    a, b = (side.component for side in sides)
    layers = papers_head(subject.widths) or ["final"]
    return choice.label in MEASURES and a == b and a in (*layers, LOGITS)
