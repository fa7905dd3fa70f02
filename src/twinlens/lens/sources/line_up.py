"""From models that are ready to be run, to subjects whose rows line up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from twinlens.errors import InputError, counted
from twinlens.lens.backends.base import Component, ModelInfo, release
from twinlens.lens.backends.batches import SCORED, changed, field_of, inputs_of, is_texts, size_of
from twinlens.lens.backends.infer import few_examples
from twinlens.lens.classes import ClassNumbers
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.batching import Annotations
from twinlens.lens.inputs.examples import Listed, Streamed
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.pools import choose_pools, places
from twinlens.lens.inputs.rows import (
    SEVERAL_ROWS,
    Reading,
    RowRule,
    dominates_a_mean,
    lacks_start_token,
    read_alike,
    usable_openings,
)
from twinlens.lens.inputs.words import Words
from twinlens.lens.io.chats import Completion
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared
from twinlens.lens.sources.alignment import Columns, Order
from twinlens.lens.sources.model_inputs import SharedRows, size_parts
from twinlens.lens.sources.model_outputs import OutputClasses, matched_classes, output_fault
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.sources.open_models import Prepared
from twinlens.lens.sources.properties import with_properties
from twinlens.lens.subjects import Opened
from twinlens.support.text import TextFile

_SAID = {
    "positions": "a row for each position",
    "words": "a row for each word",
    "flatten": "each example flattened",
}


def line_up(prepared: Prepared) -> Opened:
    shared, notes = prepared.shared, prepared.notes
    models, examples, reading = _read_texts(prepared)
    if isinstance(examples, Listed):
        size_parts(examples, models, shared.memory)
    classes = matched_classes(
        models, labelled=shared.labels is not None, in_a_check=shared.allowed is not None
    )
    numbers = ClassNumbers(classes.values())
    labels, groups = _labels_and_groups(examples, shared, numbers, notes)

    tokenised = reading is not None and len(reading.encoders) == len(models)
    masks = [mask for model in models if (mask := model.encoder.mask(model.first)) is not None]
    same = reading.same if reading else all(np.array_equal(masks[0], mask) for mask in masks)
    images = isinstance(examples, Listed) and examples.images
    pools = choose_pools(models, same_tokens=same, tokenised=tokenised, images=images)
    rules = _rules(models, pools, reading, shared)
    first_scored = None
    if shared.every_row and pools[0] in SEVERAL_ROWS and rules[0].opening:
        first_scored = _starts(rules, reading)[0]
        rules = [replace(rule, opening=0) for rule in rules]

    predictors = [model for model in models if LOGITS in model.info.components]
    levels = {places(model, LOGITS, tokenised) for model in predictors}
    fault = output_fault(models, classes, levels, same_tokens=same)
    several = bool(levels - {()}) or any(model.info.multi_label for model in predictors)
    of_layers = places(models[0], (models[0].layers or [LOGITS])[0], tokenised)
    apart = several and (pools[0] != "positions" or levels != {of_layers})
    apart = not fault and (apart or (bool(predictors) and rules[0].layer_examples is not None))

    completions = reading is not None and isinstance(reading.texts[0], Completion)
    subjects, words = {}, _words(rules)
    for rule in rules:
        model, own = rule.model, classes[rule.model.name]
        described = _described(rule, first_scored, fault, completions=completions)
        said = [*described, *notes.said, *model.notes.said]
        subjects[model.name] = ModelSubject(
            model.backend,
            _as_compared(rule, own, numbers, fault, apart=apart),
            replace(model.notes, said=said),
            "" if same else "the models do not cut the inputs into the same tokens",
            rule=rule,
            words=words,
            class_numbers=numbers,
            columns=own.columns,
            outputs_apart=apart,
        )

    first_row, first_output = _starts(rules, reading)
    starts = (first_row, first_output if levels - {()} else 0)
    targets = [x.targets for x in subjects.values() if x.model.has_targets and not fault]
    known = Annotations(numbers, labels, groups, not several, starts, *targets[:1])
    rows = SharedRows(list(subjects.values()), examples, prepared.fit_examples, known, shared.seed)
    opened = Opened(
        subjects,
        rows.whole(),
        rows.sample,
        rows.revisit,
        notes.warnings,
        after_running=partial(numbers.check_shared, subjects),
        first_predictions_apart=shared.drop_first is None and lacks_start_token(models[0]),
        first_scored=first_scored,
        input_rows=examples.rows if isinstance(examples, Listed) else None,
    )
    return with_properties(opened, shared, lambda x: example_columns(examples, Shared(labels=x)))


def _read_texts(prepared: Prepared) -> tuple[list[Model], Listed | Streamed, Reading | None]:
    """Texts take little room, so all of a loader's are looked at before any is run."""
    models, examples = prepared.models, prepared.examples
    encoders = {x.name: x.encoder.text for x in models if x.encoder.text and x.encoder.tokenises}
    if isinstance(examples, Listed):
        if not (encoders and examples.texts):
            return models, examples, None
        reading = read_alike(encoders, examples.items, prepared.notes)
        examples.items = examples.texts = reading.texts
    else:
        if not (encoders and is_texts(inputs_of(next(examples.peek()).content))):
            return models, examples, None
        batches = [part.content for part in examples.peek()]
        texts = [text for batch in batches for text in inputs_of(batch)]
        reading = read_alike(encoders, texts, prepared.notes)
        if reading.texts != texts:
            cut = dict(zip(texts, reading.texts, strict=True))
            examples = Streamed(
                changed(batches, lambda x: [cut.get(t, t) for t in x] if is_texts(x) else x)
            )
        examples.texts = reading.texts
    limited = [
        replace(x, encoder=replace(x.encoder, text=reading.encoders.get(x.name, x.encoder.text)))
        for x in models
    ]
    return limited, examples, reading


def _rules(
    models: Sequence[Model], pools: Sequence[str], reading: Reading | None, shared: Shared
) -> list[RowRule]:
    openings = usable_openings(models, pools, reading)
    averaged = shared.drop_first is None and {"mean", "flatten"} & set(pools)
    dominates = bool(averaged) and any(map(first_dominates, models))
    samples = [x.info.layer_examples for x in models if x.info.layer_examples is not None]
    with_layers = np.array(sorted(set.intersection(*map(set, samples)))) if samples else None
    return [
        RowRule(model, pool, bool(shared.drop_first), openings[model.name], dominates, with_layers)
        for model, pool in zip(models, pools, strict=True)
    ]


def first_dominates(model: Model) -> bool:
    """A model that needed no trial is run once on a few examples to see."""
    if model.info.first_dominates is not None:
        return model.info.first_dominates
    few = few_examples(model.first, model.encoder.supplies.mask)
    found = model.run(few, np.arange(size_of(few)), model.layers)
    release(model.backend)
    return dominates_a_mean(model, few, found)


def _words(rules: Sequence[RowRule]) -> Words:
    openings = {rule.model.text: rule.opening for rule in rules if rule.model.text}
    return Words(openings, drop_first=rules[0].drop_first)


def _starts(rules: Sequence[RowRule], reading: Reading | None) -> tuple[int, int]:
    """The positions of an example's first row and first output. A prefix moves neither."""
    rule, text = rules[0], rules[0].model.encoder.text
    token = max(rule.opening, rule.drop_first) - (text.prefix_tokens if text and reading else 0)
    if reading and rule.pool == "words":
        return _words(rules).start(reading.texts[0]), token
    return token if rule.pool == "positions" else 0, token


def _as_compared(
    rule: RowRule, own: OutputClasses, numbers: ClassNumbers, fault: str, *, apart: bool
) -> ModelInfo:
    """With the widths that its rows have, and its classes in the shared order."""
    info, components = rule.model.info, {}
    for name, component in info.components.items():
        flattened = rule.pool == "flatten" and name != LOGITS
        width = component.width * (math.prod(component.positions) if flattened else 1)
        components[name] = replace(component, width=own.class_count if name == LOGITS else width)
    classes = numbers.names if info.outputs == "classes" else own.classes
    if info.multi_label and apart:
        components[LOGITS], classes = Component(2), ["no", "yes"]
    return replace(info, components=components, classes=classes, output_fault=fault)


def _described(
    rule: RowRule, first_scored: int | None, fault: str, *, completions: bool
) -> Iterator[str]:
    """How its rows were made, for the reading."""
    model, components = rule.model, rule.model.info.components
    with_positions = [name for name, component in components.items() if component.positions]
    if with_positions:
        yield _SAID.get(rule.pool, f"pool={rule.pool!r}")
    if rule.drop_first:
        yield f"without first {'words' if rule.pool == 'words' else 'positions'}"
    if model.source.prefix:
        yield f"after the prefix {model.source.prefix!r}"
    elif model.text and model.text.prefix:
        yield f"its default prefix {model.text.prefix!r}"
    if rule.opening and any(map(rule.skipped, with_positions)):
        yield f"the first {counted(rule.opening, 'token')} of each text read but not scored"
    elif first_scored is not None:
        yield f"scored from position {first_scored}, after the texts' opening"
    elif not rule.drop_first and any(map(rule.skipped, components)):
        yield "pooled without the first position, which dominates (drop_first=False keeps it)"
    if field_of(model.first, SCORED) is not None:
        whose = "the assistant's turns" if model.on_texts else "the tokens with labels"
        whose = "the completions" if completions else whose
        yield f"scored where it predicts {whose}"
    if model.text and model.info.text and model.info.text.fixed_length:
        yield f"padded to {model.info.text.fixed_length} tokens, as it must be"
    if model.info.multi_label and not fault:
        yield "a prediction of yes or no for each label"
    if model.fills_in_masks and not fault:
        yield "predictions at masked tokens"
    if rule.layer_examples is not None:
        yield f"layers on the {counted(len(rule.layer_examples), 'input')} for which they were kept"


def _labels_and_groups(
    examples: Listed | Streamed, shared: Shared, numbers: ClassNumbers, notes: Notes
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The user's, which are one for each example."""
    columns = example_columns(examples, shared)
    if columns is None:
        return None, None
    found = columns.labels(shared.labels, numbers), columns.groups(shared.groups)
    files = isinstance(examples, Listed) and examples.are_files
    notes.warnings += columns.order.warnings_beside(unidentified=not files)
    return found


def example_columns(examples: Listed | Streamed, shared: Shared) -> Columns | None:
    """What reads the labels and the groups, if there are any."""
    given = shared.groups if shared.labels is None else shared.labels
    if given is None:
        return None
    if isinstance(examples, Streamed) and examples.may_shuffle:
        raise InputError(
            "The loader may shuffle, so labels, groups or by would not line up with it. Use one "
            "without a sampler, or put the labels in its batches."
        )
    if examples.count is None and isinstance(given, TextFile):
        raise InputError("With a generator of batches, pass labels and groups as arrays.")
    count = examples.count or len(given)
    if isinstance(examples, Listed) and examples.are_files:
        return Columns(count, Order(pd.Index(map(examples.describe, range(count))), "the images"))
    if isinstance(examples, Listed) and examples.skipped:
        return Columns(count + len(examples.skipped), Order(), kept=examples.rows)
    return Columns(count, Order())
