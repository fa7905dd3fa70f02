"""From the models that a user names, and their inputs, to `Model`s that are ready to be run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from twinlens.errors import InputError, naming
from twinlens.lens.backends.axes import Undeclared
from twinlens.lens.backends.base import MASKED, Backend, release
from twinlens.lens.backends.batches import field_of, first_part, is_raw, is_texts, shortened
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.backends.infer import Trial, infer
from twinlens.lens.backends.padding import sign_of_padding
from twinlens.lens.backends.pytorch import wrappers
from twinlens.lens.engine.budget import WORKING_BYTES
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.answers import with_answers
from twinlens.lens.inputs.encoding import Encoder
from twinlens.lens.inputs.examples import Listed, Streamed, first_examples, open_examples
from twinlens.lens.inputs.lending import Needs, lend, on_request
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.rows import dominates_a_mean
from twinlens.lens.io.chats import Chat
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.export_pairing import ExportPairing

Examples = Listed | Streamed
_FIRST_IMAGES = 3


@dataclass(frozen=True)
class Prepared:
    """Models on one set of inputs."""

    models: list[Model]
    examples: Examples
    fit_examples: Examples | None
    shared: Shared
    notes: Notes
    """About the inputs."""


def prepare(
    sources: Mapping[str, Source],
    sets: Mapping[str, Shared],
    given: Mapping[str, Backend] | None = None,
) -> dict[str, Prepared]:
    """`given` are the backends that are open already. No weight is read here, but for the trial of
    a model that declares no components, which is made on every set while the model is in memory."""
    input_notes, examples = {split: Notes() for split in sets}, {}
    for split, shared in sets.items():
        with naming(split):
            examples[split] = open_examples(shared.inputs, shared, input_notes[split])
            first_examples(examples[split], _FIRST_IMAGES)  # which refuses an empty loader
    common = next(iter(sets.values()))
    fit = _fit_examples(common, next(iter(input_notes.values())))

    notes = {name: Notes() for name in sources}
    backends = _open_backends(sources, given or {}, notes, common.memory)
    needs = _needs([*examples.values(), *filter(None, [fit])], generate=bool(common.generate))
    encoders = {
        name: Encoder.of(name, backends[name], supplies, sources[name].prefix)
        for name, supplies in lend(backends, sources, needs, notes, common.allowed).items()
    }
    writer = next(iter(sources))
    encoders = {name: each.sharing_tokens(encoders[writer]) for name, each in encoders.items()}
    for split, shared in sets.items():
        with naming(split):
            size = sources[writer].batch_size
            examples[split] = with_answers(
                examples[split], encoders[writer], shared.generate, size, notes[writer]
            )

    # A flattened layer's width depends on the length, and only these models are known to take any.
    shorten = all(encoder.info.takes == "keywords" for encoder in encoders.values())
    shorten = shorten and all(source.pool != "flatten" for source in sources.values())
    models: dict[str, dict[str, Model]] = {split: {} for split in sets}
    exports = ExportPairing(backends, only_paired=common.final_outputs)
    for name in exports.in_order():
        encoder = encoders[name]
        ready = partial(_ready, sources[name], encoder, notes[name], common.seed, shorten=shorten)
        exports.choose_layers(name)
        for split in sets:
            with naming(split):
                models[split][name] = exports.confirmed(*ready(examples[split]), split)
        if fit is not None and name == writer:
            with _about_fit_inputs():
                ready(fit)
        _make_room(backends, common.memory, name)

    prepared = {}
    for split, by_name in models.items():
        own = [by_name[name] for name in sources]
        infos = on_request({x.name: x.info for x in own}, every=sets[split].final_outputs)
        own = [replace(model, info=infos[model.name]) for model in own]
        prepared[split] = Prepared(own, examples[split], fit, sets[split], input_notes[split])
    return prepared


def _open_backends(
    sources: Mapping[str, Source],
    given: Mapping[str, Backend],
    notes: Mapping[str, Notes],
    memory: int | None,
) -> dict[str, Backend]:
    wrappers.check_peft(sources)
    backends: dict[str, Backend] = {}
    for name, source in sources.items():
        if source.kind:
            raise InputError(f"{name} is a model, and kind is for saved tables. Leave it out.")
        backends[name] = given.get(name) or open_backend(name, source, notes[name], memory)
        _make_room(backends, memory, name)
    return backends


def _make_room(backends: Mapping[str, Backend], memory: int | None, latest: str) -> None:
    """Some weights cannot stay in their file, and are slow to load again. So those of the `latest`
    model are given up only if all the models so far would be a burden."""
    total = sum(backend.info.weight_bytes for backend in backends.values())
    if total > (memory / 2 if memory else WORKING_BYTES):
        release(backends[latest])


@contextmanager
def _about_fit_inputs() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use fit_inputs. {error}") from None


def _fit_examples(shared: Shared, notes: Notes) -> Examples | None:
    if shared.fit_inputs is None:
        return None
    with _about_fit_inputs():
        examples = open_examples(shared.fit_inputs, shared, notes)
        first_examples(examples, _FIRST_IMAGES)
    return examples


def _needs(every: Iterable[Examples], *, generate: bool) -> Needs:
    needs: set[Literal["texts", "chats", "images"]] = {"chats"} if generate else set()
    for examples in every:
        given = first_part(first_examples(examples, _FIRST_IMAGES))
        if is_texts(given):
            needs.add("chats" if isinstance(given[0], Chat) else "texts")
        elif is_raw(given):
            needs.add("images")
    return needs


def _ready(
    source: Source, encoder: Encoder, notes: Notes, seed: int, examples: Examples, *, shorten: bool
) -> tuple[Model, Trial | None]:
    """With `shorten`, long texts and tokens are tried on their first few only."""
    name, info, trial = encoder.name, encoder.info, None
    content = first_examples(examples, _FIRST_IMAGES)
    content = shortened(content) if shorten else content
    on_texts = is_texts(content if source.forward else first_part(content))
    if source.prefix and not on_texts:
        raise InputError(f"{name} is not given texts, so it can take no prefix.")
    first = encoder.encode(content)
    model = Model(name, source, encoder, info, notes, content, first, is_texts(content), seed)

    on_tokens = info.text is None or info.saved or field_of(first, "input_ids") is not None
    if not (info.components and on_tokens):
        undeclared = Undeclared(name, replace(source, mask=encoder.supplies.mask), encoder.backend)
        info, trial = infer(undeclared, info, first, notes)
        info = replace(info, first_dominates=dominates_a_mean(model, trial.batch, trial.found))

    sequences = any(len(component.positions) == 1 for component in info.components.values())
    if sequences and encoder.mask(first) is None and (sign := sign_of_padding(first)):
        raise InputError(
            f"The batches of {name} {sign}, as if padded, but have no attention_mask. Add one to "
            "them, or pass mask=; all ones, if nothing is padding."
        )
    if encoder.text and encoder.vocabulary and info.text:
        count = info.text.vocabulary_rows or encoder.vocabulary
        classes = None if info.exported else tokenising.names(encoder.text.tokenizer, count)
        info = replace(info, classes=classes)
    model = replace(
        model, info=replace(info, multi_label=info.multi_label and info.outputs == "scores")
    )
    if info.predicts == MASKED and not source.forward and not model.fills_in_masks:
        fault = (
            f"{name} must be asked about masked tokens; pass a tokenizer= that has a mask token, "
            "or batches that are masked and have labels"
        )
        model = replace(model, info=replace(model.info, output_fault=fault))
    return model, trial
