"""`score` and `compare`."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from twinlens.api.comparison import Comparison
from twinlens.api.subjects import gather
from twinlens.comparison import engine, jobs
from twinlens.comparison.budget import memory_budget
from twinlens.comparison.cautions import condense
from twinlens.errors import InputError, ScoreWarning, Undefined
from twinlens.measures.choice import Choice, choose, choose_all, declarations
from twinlens.measures.registry import Measure
from twinlens.subject import LOGITS, Subject


def score(
    x: Any,
    y: Any,
    measure: str | Measure = "cka",
    *,
    labels: Any = None,
    sample: int = engine.SAMPLE,
    seed: int = 0,
    **options: Any,
) -> float:
    """One measure between two arrays whose rows are the same examples, in the same order.

    For a behavioural measure the arrays are output scores, rows × classes. Other keywords are the
    measure's options. Raises `InputError` where the measure is undefined, and gives a
    `ScoreWarning` where it may mislead. `compare` explains `labels`, `sample` and `seed`.
    """
    choice = choose(measure, **options)
    _check_settings([choice], labels is not None, sample, seed)
    if isinstance(x, Mapping) or isinstance(y, Mapping):
        raise InputError("score takes two arrays. For several named layers, use compare.")
    component = LOGITS if choice.measure.needs == "outputs" else ""
    subjects, inputs, notes = gather({"x": {component: x}, "y": {component: y}}, None, labels, None)
    job = jobs.Job(jobs.Side("x", component), jobs.Side("y", component), choice, one_way=True)
    outcome = engine.run(
        subjects, inputs, [job], memory=memory_budget(None), seed=seed, sample=sample
    )

    cell = outcome.table.iloc[0]
    if math.isnan(cell["value"]):
        raise Undefined(f"{choice.label} is undefined here: {cell['note']}.")
    for text in notes + condense(c for c in outcome.cautions if c.kind != "identical"):
        warnings.warn(text, ScoreWarning, stacklevel=2)
    return float(cell["value"])


def compare(
    subjects: Mapping[str, Any],
    measures: str | Measure | Iterable[str | Measure] | None = None,
    *,
    inputs: Any = None,
    labels: Any = None,
    groups: Any = None,
    pairs: jobs.Pairs = "all",
    components: jobs.Components = "all",
    intervals: bool | Literal["all"] = True,
    floors: bool = True,
    sample: int = engine.SAMPLE,
    memory: float | str | None = None,
    seed: int = 0,
) -> Comparison:
    """Score subjects against each other, in as few passes over their rows as memory allows.

    Args:
        subjects: By name. Each is an array, a mapping of named arrays in forward order, or a
            study's checkpoint. Rows are examples, and the name `logits` marks output scores.
        measures: Names, `"NAME:option=value"`, or measures of your own. By default `cka`, `pwcca`
            and `procrustes`, and `same_prediction` if the subjects have outputs.
        inputs: For checkpoints, the sentences to run them on: a list of strings, or a file.
        labels: Each row's true class, as the number of a column of `logits`.
        groups: A value for each row, equal for rows that are not independent, such as the tokens
            of one sentence. Intervals resample whole groups.
        pairs: `"all"`, `"consecutive"`, `"within"` (each subject with itself), or a list of pairs.
        components: `"all"` against all, `"matching"` names only, or a list of names to match.
        intervals: Whether to give 95% intervals. Measures on rows get them only with `"all"`.
        floors: Whether to give each score again with one side's rows shuffled.
        sample: The most rows that a measure on rows is given.
        memory: A budget such as `"2GB"`. By default half the machine's memory, up to 8 GB.
        seed: For the sample, the shuffle, the intervals' blocks and the link's permutations.
    """
    if not isinstance(subjects, Mapping) or not subjects:
        raise InputError("Give the subjects by name, as in compare({'a': x, 'b': y}).")
    if intervals not in (True, False, "all"):
        raise InputError(f"intervals must be True, False or 'all'; found {intervals!r}.")
    budget = memory_budget(memory)
    opened, shared, notes = gather(subjects, inputs, labels, groups)
    choices = _choices(measures, opened)
    _check_settings(choices, shared.labelled, sample, seed)
    work = jobs.plan(opened, choices, pairs, components, intervals=intervals, floors=floors)
    outcome = engine.run(opened, shared, work, memory=budget, seed=seed, sample=sample)
    return Comparison(
        outcome.table, notes + condense(outcome.cautions), declarations(choices), seed
    )


def _choices(measures: Any, subjects: Mapping[str, Subject]) -> list[Choice]:
    if measures is None:
        inside = any(jobs.layers(subject) for subject in subjects.values())
        outside = sum(LOGITS in subject.widths for subject in subjects.values()) > 1
        measures = ["cka", "pwcca", "procrustes"] * inside + ["same_prediction"] * outside
    several = isinstance(measures, Iterable) and not isinstance(measures, str)
    if not (choices := choose_all(measures if several else [measures])):
        raise InputError("There is no measure to compute. Name one, such as 'cka'.")
    return choices


def _check_settings(choices: Sequence[Choice], labelled: bool, sample: int, seed: int) -> None:
    for name, value, least in (("sample", sample, 3), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"{name} must be a whole number, at least {least}; found {value!r}.")
    for choice in choices:
        if choice.measure.needs_labels and not labelled:
            raise InputError(f"{choice.label} needs each row's true class. Pass labels.")
