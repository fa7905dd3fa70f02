"""`score`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from twinlens.api.loss import loss
from twinlens.api.open_subjects import open_subjects
from twinlens.api.shared_steps import check_labels, check_settings
from twinlens.errors import InputError, ScoreWarning, Undefined
from twinlens.lens.cell_notes import worded
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.declarations import Measure
from twinlens.lens.engine.budget import SAMPLE, Settings
from twinlens.lens.measures.choice import choose
from twinlens.lens.notes import condense
from twinlens.lens.pipeline import run
from twinlens.lens.requests import Request
from twinlens.lens.source import Shared, Source, as_source
from twinlens.support.memory import explaining_lack_of_memory


@explaining_lack_of_memory()
def score(
    x: Any,
    y: Any,
    measure: str | Measure = "cka_debiased",
    *,
    labels: Any = None,
    sample: int = SAMPLE,
    seed: int = 0,
    differentiable: bool = False,
    **options: Any,
) -> Any:
    """One measure between two arrays whose rows are the same examples, in the same order.

    For a behavioural measure the arrays are output scores, rows × classes. Other keywords are the
    measure's options. Raises `InputError` where the measure is undefined. It gives a `ScoreWarning`
    where it may mislead, or where rows were left out or grouped. `compare` explains `labels`,
    `sample` and `seed`.

    With `differentiable=True` it takes PyTorch or JAX arrays, and gives one of the same kind, with
    a gradient. That is offered for `cka`, `cka_debiased`, `cka_rbf` and `procrustes`.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> round(tl.score(x, 3 * x[:, ::-1]), 2)  # CKA ignores the features' order and scale
        1.0
        >>> round(tl.score(x, x[:, :4], "mutual_knn", k=5), 2)
        0.16
    """
    choice = choose(measure, **options)
    check_settings(sample, seed)
    check_labels([choice], labels is not None)
    if differentiable:
        return loss(x, y, choice, sample, seed)
    if choice.kind.runs_models:
        raise InputError(f"{choice.label} must run the networks. Pass them to twinlens.compare.")
    given = {"x": as_source(x, Source(None)), "y": as_source(y, Source(None))}
    if any(isinstance(each.value, Mapping) for each in given.values()):
        raise InputError("score takes two arrays. For several named layers, use compare.")
    component = LOGITS if choice.kind.behavioural else ""
    sources = {name: replace(each, value={component: each.value}) for name, each in given.items()}
    opened = open_subjects(sources, Shared(labels=labels).with_files(None))
    request = Request(Side("x", component), Side("y", component), choice, one_way=True)
    outcome = run(opened, [request], Settings(seed=seed, sample=sample))

    (cell,) = outcome.records[request]
    if math.isnan(cell["value"]):
        raise Undefined(f"{choice.label} is undefined here: {worded(cell['note'])}.")
    relevant = (each for each in outcome.warnings if each.cause != "identical")
    own = [note for note in cell["note"] if note.code != "sampled"]  # that has a warning already
    settled = [f"Scored {phrase}." for subject, phrase in outcome.said if subject is None]
    for text in [*settled, *condense(relevant), *(f"{choice.label}: {note}." for note in own)]:
        warnings.warn(text, ScoreWarning, stacklevel=2)
    return float(cell["value"])
