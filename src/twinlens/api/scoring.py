"""`score` and `compare`."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from twinlens.api.capturing import subject
from twinlens.api.comparison import Comparison
from twinlens.api.opening import open_subjects
from twinlens.errors import InputError, ScoreWarning, Undefined, unknown
from twinlens.lens import requests as requests
from twinlens.lens.declarations import Choice, Measure, declarations
from twinlens.lens.engine.passes import SAMPLE, Settings
from twinlens.lens.kind import Components
from twinlens.lens.measures.choice import choose, choose_all
from twinlens.lens.notes import condense, reading
from twinlens.lens.requests import Pairs, Request, plan
from twinlens.lens.run import run
from twinlens.lens.sources.models.adapters import is_model
from twinlens.lens.sources.pooling import Pool
from twinlens.lens.sources.source import Shared, Source, as_source
from twinlens.lens.subjects import LOGITS, Opened, Side, Subject, layers_of
from twinlens.support.progress import observer, when_slow
from twinlens.support.sizes import memory_budget
from twinlens.support.text import encodable


def score(
    x: Any,
    y: Any,
    measure: str | Measure = "cka",
    *,
    labels: Any = None,
    sample: int = SAMPLE,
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
    if choice.kind.runs_models:
        raise InputError(f"{choice.label} must run the networks. Pass them to twinlens.compare.")
    if isinstance(x, Mapping) or isinstance(y, Mapping):
        raise InputError("score takes two arrays. For several named layers, use compare.")
    component = LOGITS if choice.kind.behavioural else ""
    sources = {"x": Source({component: x}), "y": Source({component: y})}
    opened = open_subjects(sources, Shared(labels=labels))
    request = Request(Side("x", component), Side("y", component), choice, one_way=True)
    outcome = run(opened, [request], Settings(seed=seed, sample=sample))

    (cell,) = outcome.records[request]
    if math.isnan(cell["value"]):
        raise Undefined(f"{choice.label} is undefined here: {cell['note']}.")
    relevant = (each for each in outcome.warnings if each.cause != "identical")
    for text in condense(relevant):
        warnings.warn(text, ScoreWarning, stacklevel=2)
    return float(cell["value"])


def compare(
    subjects: Mapping[str, Any],
    measures: str | Measure | Iterable[str | Measure] | None = None,
    *,
    inputs: Any = None,
    fit_inputs: Any = None,
    column: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    groups: Any = None,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    drop_first: bool = False,
    pairs: Pairs | None = None,
    against: str | None = None,
    components: Components | None = None,
    intervals: bool | Literal["all"] = True,
    floors: bool = True,
    sample: int = SAMPLE,
    memory: float | str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Comparison:
    """Score subjects against each other, in as few passes over their rows as memory allows.

    Args:
        subjects: By name. Each is an array, a mapping of named arrays in forward order, a path, a
            PyTorch module, `"hf:NAME[@REVISION]"`, a study's checkpoint, or a `subject(...)` of
            one. Rows are examples, and the name `logits` marks output scores.
        measures: Names, `"NAME:option=value"`, or measures of your own. By default `cka` and
            `cka_debiased`, and `same_prediction` if the subjects have outputs.
        inputs: What models are run on: texts or a file of them, a folder of images, a tensor or a
            loader of batches. For checkpoints, sentences or the name of a split.
        fit_inputs: Other inputs, in distribution, on which `stitching` fits its maps. By default
            some of `inputs` are set aside, and checkpoints use their training sentences.
        column: Which column of a CSV or JSON Lines file holds the texts.
        encoding: As in `subject`, for every text file: subjects, inputs, labels and groups.
        labels: Each example's true class, as the number of a column of `logits`; or a file.
        groups: A value for each example, equal for those that are not independent; or a file.
            Intervals resample whole groups. The tokens of one text are always one group.
        layers, pool: As in `subject`, for each subject that does not set its own.
        drop_first: Leave out each example's first position.
        pairs: `"all"`, `"consecutive"`, `"within"` (each subject with itself), or a list of pairs.
            By default all, or within if there is one subject.
        against: In place of `pairs`, the one subject that each of the others is compared with.
        components: `"all"` against all, `"matching"` names only, those at the same relative
            `"depth"`, or a list of names to match. By default all; matching for a series
            (consecutive pairs, or `against`); and by depth for `stitching`.
        intervals: Whether to give 95% intervals. Measures on rows get them only with `"all"`.
        floors: Whether to give each score again with one side's rows shuffled.
        sample: The most rows that a measure on rows is given.
        memory: A budget such as `"4GB"`, models' weights included. By default two models' weights
            and 2 GB, and more only if a single pair of layers needs it.
        seed: For the sample, the shuffle, the intervals' blocks and the link's permutations.
        progress: Whether to show how far slow work is, on standard error.
    """
    if not isinstance(subjects, Mapping) or not subjects:
        raise InputError("Give the subjects by name, as in compare({'a': x, 'b': y}).")
    if intervals not in (True, False, "all"):
        raise InputError(f"intervals must be True, False or 'all'; found {intervals!r}.")
    named = isinstance(inputs, str | Path) and isinstance(fit_inputs, str | Path)
    if inputs is not None and (Path(inputs) == Path(fit_inputs) if named else inputs is fit_inputs):
        raise InputError("fit_inputs are the inputs themselves. Give others, or leave them out.")
    budget = None if memory is None else memory_budget(memory)
    defaults = subject(None, layers=layers, pool=pool)
    sources = {encodable(str(name)): as_source(each, defaults) for name, each in subjects.items()}
    series = against is not None or pairs == "consecutive"
    pairs = _pairs(list(sources), pairs, against)
    choices = _choices(measures) if measures is not None else []
    _check_settings(choices, True, sample, seed)

    only_outputs = bool(choices) and all(c.kind.behavioural for c in choices)
    shared = Shared(inputs, column, labels, groups, drop_first, seed, fit_inputs, encoding)
    opened = open_subjects(sources, shared, as_outputs=only_outputs)
    choices = choices or _usual_choices(
        opened.subjects, any(is_model(s.value) for s in sources.values())
    )
    _check_settings(choices, (opened.outputs or opened).inputs.labelled, sample, seed)
    usual: Components = "matching" if series else "all"
    work = plan(
        opened.subjects,
        choices,
        pairs,
        usual if components is None else components,
        stitched="depth" if components is None else components,
        intervals=intervals,
        floors=floors,
    )

    settings = Settings(budget, seed, sample)
    if progress:
        with observer() as shown:
            outcome = run(opened, work, settings, partial(when_slow, shown))
    else:
        outcome = run(opened, work, settings)
    about: dict[str, Any] = {
        "measures": declarations(choices),
        "seed": seed,
        "subjects": list(sources),
    }
    about |= {"warnings": condense(outcome.warnings), "readings": _readings(opened)}
    return Comparison(outcome.tables, about)


def _readings(opened: Opened) -> dict[str, str]:
    return {
        name: reading(opened.inputs.rows, subject.widths, subject.notes)
        for name, subject in opened.subjects.items()
    }


def _pairs(names: list[str], pairs: Pairs | None, against: str | None) -> Pairs:
    if against is not None:
        if (against := encodable(against)) not in names:
            raise unknown("subject", against, names)
        if pairs is not None:
            raise InputError("pairs and against both choose the pairs. Give only one.")
        pairs = [(against, name) for name in names if name != against]
    return ("all" if len(names) > 1 else "within") if pairs is None else pairs


def _choices(measures: Any) -> list[Choice]:
    several = isinstance(measures, Iterable) and not isinstance(measures, str)
    if not (choices := choose_all(measures if several else [measures])):
        raise InputError("There is no measure to compute. Name one, such as 'cka'.")
    return choices


def _usual_choices(subjects: Mapping[str, Subject], models: bool) -> list[Choice]:
    """Measures that need no decomposition, so they stay quick on every pair of wide layers.

    Models are asked about behaviour even if they have no outputs, so that the table says why not.
    """
    inside = any(layers_of(each) for each in subjects.values())
    outside = models or sum(LOGITS in each.widths for each in subjects.values()) > 1
    names = ["cka", "cka_debiased"] if inside else []
    return _choices([*names, "same_prediction"] if outside else names)


def _check_settings(choices: Sequence[Choice], labelled: bool, sample: int, seed: int) -> None:
    for name, value, least in (("sample", sample, 3), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"{name} must be a whole number, at least {least}; found {value!r}.")
    for choice in choices:
        if choice.measure.needs_labels and not labelled:
            raise InputError(
                f"{choice.label} needs true classes. Pass labels: one for each example, of "
                "subjects that make one prediction for each."
            )
