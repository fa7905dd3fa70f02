"""`compare`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from twinlens.api.capturing import subject
from twinlens.api.checkpoint_table import read_checkpoints, seed_pairs
from twinlens.api.comparison import Comparison
from twinlens.api.open_subjects import by_set, kind_of, open_sets
from twinlens.api.shared_steps import about, check_labels, check_settings, watching
from twinlens.errors import InputError, naming, unknown
from twinlens.lens.ceiling import noise_ceilings
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Choice, Measure
from twinlens.lens.engine.budget import SAMPLE, Settings
from twinlens.lens.engine.scores import tables_of
from twinlens.lens.measure_kind import Components
from twinlens.lens.measures.behaviour import concordance, same_prediction
from twinlens.lens.measures.choice import choose_all
from twinlens.lens.pipeline import run
from twinlens.lens.pooling import Pool
from twinlens.lens.records.folder import is_record
from twinlens.lens.requests import Pairs, plan
from twinlens.lens.source import Shared, Source, as_source
from twinlens.lens.sources.properties import in_each_set
from twinlens.lens.stats.permutation import MOST_PERMUTATIONS
from twinlens.lens.subjects import Subject, layers_of
from twinlens.support.memory import explaining_lack_of_memory
from twinlens.support.sizes import memory_budget
from twinlens.support.text import encodable


@explaining_lack_of_memory()
def compare(
    subjects: Mapping[str, Any],
    measures: str | Measure | Iterable[str | Measure] | None = None,
    *,
    inputs: Any = None,
    input_sets: Mapping[str, Any] | Sequence[str] | None = None,
    fit_inputs: Any = None,
    generate: bool | int = False,
    column: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    groups: Any = None,
    by: Any = None,
    cuts: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    checkpoints: Any = None,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    drop_first: bool | None = None,
    pairs: Pairs | None = None,
    against: str | None = None,
    components: Components | None = None,
    intervals: bool | Literal["all"] = True,
    floors: bool = True,
    permutations: int = 0,
    sample: int = SAMPLE,
    memory: float | str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Comparison:
    """Score subjects against each other, running each model once over the inputs.

    Args:
        subjects: By name. Each is an array, a mapping of named arrays in forward order, a path, a
            PyTorch module, `"hf:NAME[@REVISION]"`, a function from a batch to arrays, a study's
            checkpoint, or a `subject(...)` of one. Rows are examples, and the name `logits` marks
            output scores.
        measures: Names, `"NAME:option=value"`, or measures of your own. By default `cka_debiased`
            and `cka`, or `rsa` for tables, and `same_prediction` if the subjects have outputs.
        inputs: What models are run on: texts, chats or a file of them, a folder of images, a
            tensor or a loader of batches. For checkpoints, sentences or the name of a split.
        input_sets: In place of `inputs`, several by name, such as `held_out` and `shifted`. Then
            `labels` and `groups` are given by set, and saved activations are `{set: arrays}`, for
            which the sets' names are enough.
        fit_inputs: Other inputs, in distribution, on which `stitching` fits its maps. By default
            some of `inputs` are set aside, and checkpoints use their training sentences.
        generate: Have the first model reply to each prompt that has no reply, in up to this many
            tokens (128 if it is True). The chats that this makes are the inputs.
        column: Which column of a CSV or JSON Lines file holds the texts.
        encoding: As in `subject`, for every text file: subjects, inputs, labels and groups.
        labels: Each example's true class, as the number of a column of `logits`; or a file.
        groups: A value for each example, equal for those that are not independent; or a file.
            Intervals resample whole groups. The tokens of one text are always one group.
        by: What to break the scores down by, in `.breakdown`: a value for each example or each
            row, or a file of them; a column of the inputs' file; or `"position"`, `"label"`, or a
            task's own, such as `"depth"`. Give several as a list of names, or by name.
        cuts: Where the levels of a number begin, such as `[2, 10]`; by name if `by` has several.
            By default, up to ten levels have nearly equal counts.
        checkpoints: A table, or a CSV file, with each `subject`'s `seed` and `step`. Any other
            column is a condition, such as width. Seeds of one condition are then paired at each
            step, and `.plot_training()` draws them.
        layers, pool: As in `subject`, for each subject that does not set its own.
        drop_first: By default, a first position that dominates a layer, as GPT-2's does, is left
            out of the similarity scores. False keeps it, and True leaves it out of everything.
        pairs: `"all"`, `"consecutive"`, `"within"` (each subject with itself), or a list of pairs.
            By default all, or within if there is one subject.
        against: In place of `pairs`, the one subject that each of the others is compared with.
        components: `"all"` against all, `"matching"` names only, those at the same relative
            `"depth"`, or a list of names to match. By default all; matching for a series
            (consecutive pairs, or `against`); and by depth for `stitching`.
        intervals: Whether to give 95% intervals. Measures on rows get them only with `"all"`.
        floors: Whether to give each score's shuffled baseline, in the column `floor`: what it would
            be with one side's rows shuffled.
        permutations: How many times to permute whole groups, such as 199. This adds `p_value`;
            `p_adjusted`, which allows for every pair of layers that was tried; and `calibrated`.
        sample: The most rows that a measure on rows, or a permutation test, is given.
        memory: A budget such as `"4GB"`, models' weights included. By default the weights and
            2 GB, and more only if a single pair of layers needs it. Activations that do not fit
            go to a temporary file.
        seed: The seed of the sample, the shuffle, the intervals' blocks and the Mantel tests.
        progress: Whether to show how far slow work is, on standard error.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> a = {"hidden": x, "logits": x[:, :3]}
        >>> b = {"hidden": np.tanh(x), "logits": x[:, :3] + x[:, 3:6] / 2}
        >>> result = tl.compare({"a": a, "b": b}, ["cka", "same_prediction"])
        >>> result.table[["measure", "value", "low", "high", "floor"]].round(2)
                   measure  value   low  high  floor
        0              cka   0.93  0.93  0.94   0.02
        1  same_prediction   0.82  0.78  0.86   0.30
    """
    if not isinstance(subjects, Mapping) or not subjects:
        raise InputError("Give the subjects by name, as in compare({'a': x, 'b': y}).")
    if intervals not in (True, False, "all"):
        raise InputError(f"intervals must be True, False or 'all'; found {intervals!r}.")
    check_settings(sample, seed)
    whole = isinstance(permutations, Integral) and not isinstance(permutations, bool)
    if not whole or not 0 <= permutations <= MOST_PERMUTATIONS:
        raise InputError(
            f"permutations must be a whole number up to {MOST_PERMUTATIONS:,}, such as 199; found "
            f"{permutations!r}."
        )
    settings = Settings(
        None if memory is None else memory_budget(memory), seed, sample, permutations, drop_first
    )
    choices = [] if measures is None else _choices(measures)
    defaults = subject(None, layers=layers, pool=pool, encoding=encoding)
    sources = {encodable(str(name)): as_source(each, defaults) for name, each in subjects.items()}
    if choices and all(choice.kind.behavioural for choice in choices):
        sources = {
            name: s if is_record(s.value) else as_source(s, Source(None, outputs="scores"))
            for name, s in sources.items()
        }
    series = against is not None or pairs == "consecutive" or checkpoints is not None
    series_table = pd.DataFrame()
    unpaired: list[str] = []
    if checkpoints is not None:
        if pairs is not None or against is not None:
            raise InputError("checkpoints chooses the pairs. Leave out pairs and against.")
        series_table = read_checkpoints(checkpoints, list(sources), encoding)
        pairs, unpaired = seed_pairs(series_table)
    pairs = _pairs(list(sources), pairs, against)
    shared = Shared(
        inputs=inputs,
        column=column,
        labels=labels,
        groups=groups,
        drop_first=drop_first,
        seed=seed,
        fit_inputs=fit_inputs,
        generate=generate,
        memory=settings.memory,
    )
    sets = in_each_set(by_set(shared, input_sets, sources), by, cuts)
    for each in sets.values():
        _check_fit_inputs(each.inputs, fit_inputs)
    sets = {split: each.with_files(encoding) for split, each in sets.items()}

    opened = open_sets(sources, sets)
    first = next(iter(opened.values()))
    models = any(kind_of(source) == "model" for source in sources.values())
    choices = choices or _usual_choices(first.subjects, models)
    usual: Components = "matching" if series else "all"
    work = {}
    for split, own in opened.items():
        with naming(split):
            check_labels(choices, own.inputs.labelled)
        work[split] = plan(
            own.subjects,
            choices,
            pairs,
            usual if components is None else components,
            stitched="depth" if components is None else components,
            intervals=intervals,
            floors=floors,
            sets=len(sets),
        )
    outcomes = {}
    with watching(list(opened), progress=progress) as stages:
        for split, own in opened.items():
            with naming(split):
                outcomes[split] = run(own, work[split], settings, stages[split])
    ceilings = pd.DataFrame(noise_ceilings(opened, choices))
    tables = tables_of(outcomes) | {"noise_ceiling": ceilings, "checkpoints": series_table}
    known = about(sources, opened, outcomes, choices, seed)
    known["warnings"] += unpaired
    if measures is None and "cka" in known["measures"]:
        known["measures"]["cka"]["in_summary"] = False  # unrelated layers can score high on it
    return Comparison(tables, known)


def _check_fit_inputs(inputs: Any, fit_inputs: Any) -> None:
    if isinstance(inputs, str | Path) and isinstance(fit_inputs, str | Path):
        same = Path(inputs) == Path(fit_inputs)
    else:
        same = inputs is not None and inputs is fit_inputs
    if same:
        raise InputError("fit_inputs are the inputs themselves. Give others, or leave them out.")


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
    inside = sum(bool(layers_of(each)) for each in subjects.values()) >= min(2, len(subjects))
    outside = models or sum(LOGITS in each.widths for each in subjects.values()) > 1
    names = ["cka_debiased", "cka"] if inside else []
    if any(each.info.tables for each in subjects.values()):
        names = ["rsa"]
    regressors = any(each.outputs == "values" for each in subjects.values())
    behaviour = concordance if regressors else same_prediction
    return _choices([*names, behaviour] if outside or not inside else names)
