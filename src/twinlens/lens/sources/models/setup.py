"""Getting models and their examples ready to be compared."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, counted, naming
from twinlens.lens.notes import Notes
from twinlens.lens.sources.alignment import Columns, Order
from twinlens.lens.sources.classes import ClassNumbers, match_classes
from twinlens.lens.sources.models.answers import with_answers
from twinlens.lens.sources.models.batches import SCORED, changed, field_of, inputs_of, is_texts
from twinlens.lens.sources.models.examples import Listed, Part, Streamed, open_examples
from twinlens.lens.sources.models.inputs import Annotations, ListedInputs, StreamedInputs, no_rows
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.sources.models.row_choice import choose_pools, places
from twinlens.lens.sources.models.runnable import RunnableModel
from twinlens.lens.sources.models.samples import draw
from twinlens.lens.sources.models.subject import SEVERAL_ROWS, Piece
from twinlens.lens.sources.models.texts import Tokenised, tokenise, tokens_of
from twinlens.lens.sources.models.words import Words
from twinlens.lens.sources.source import Shared
from twinlens.lens.subjects import LOGITS, Inputs, Opened
from twinlens.support.text import TextFile

_PART_VALUES = 2**26
"""The most numbers that one call of a model should give, unless one example gives more."""


def open_on_sets(models: Sequence[Model], sets: Mapping[str, Shared]) -> dict[str, Opened]:
    """Each model is tried on every set while it is in memory."""
    notes = {split: Notes() for split in sets}
    examples, fit = {}, None
    probes: dict[str, list[Probe]] = {split: [] for split in sets}
    for split, shared in sets.items():
        with naming(split):
            found = open_examples(shared.inputs, shared, notes[split])
            examples[split] = with_answers(found, models[0], shared.generate)
    # A flattened layer's width depends on the length, and only these models are known to take any.
    shorten = all(model.reads_text and model.source.pool != "flatten" for model in models)
    for model in models:
        for split, shared in sets.items():
            with naming(split):
                probes[split].append(Probe(model, examples[split], shared.seed, shorten=shorten))
            if fit is None and shared.fit_inputs is not None:
                fit = _to_fit_on(model, shared, notes[split], shorten=shorten)
        if len(models) > 2:
            model.release()
    opened = {}
    for split, shared in sets.items():
        with naming(split):
            _size_parts(examples[split], probes[split])
            setup = Setup(probes[split], examples[split], fit, shared, notes[split])
            opened[split] = setup.open()
    return opened


def _size_parts(examples: Listed | Streamed, probes: Sequence[Probe]) -> None:
    if not isinstance(examples, Listed):
        return
    if asked := [each.model.source.batch_size for each in probes if each.model.source.batch_size]:
        examples.part_size, examples.part_tokens = max(asked), 2**62
    elif not examples.texts:
        fitting = _PART_VALUES // max(1, *(each.example_values for each in probes))
        examples.part_size = min(examples.part_size, max(1, fitting))


def _to_fit_on(model: Model, shared: Shared, notes: Notes, *, shorten: bool) -> Listed | Streamed:
    try:
        examples = open_examples(shared.fit_inputs, shared, notes)
        Probe(model, examples, shared.seed, shorten=shorten)
    except InputError as error:
        raise InputError(f"Cannot use fit_inputs. {error}") from None
    return examples


class Setup:
    """Models on one set of inputs. `open` makes what the lens is given."""

    def __init__(
        self,
        probes: Sequence[Probe],
        examples: Listed | Streamed,
        fit: Listed | Streamed | None,
        shared: Shared,
        notes: Notes,
    ) -> None:
        self._probes, self._examples, self._fit = probes, examples, fit
        self._shared, self._notes = shared, notes
        self._predictors = [probe for probe in probes if LOGITS in probe.shapes]
        self._subjects: dict[str, RunnableModel] = {}

    def open(self) -> Opened:
        probes, drop_first = self._probes, self._shared.drop_first
        self._match_classes()
        self._classes = ClassNumbers(probes)
        labels, groups = self._columns(self._shared.labels, self._shared.groups)
        self._groups, tokens = groups, self._tokenise()
        tokenised = tokens is not None and len(tokens.lengths) == len(probes)
        masks = [probe.mask for probe in probes if probe.mask is not None]
        same = tokens.same if tokens else all(np.array_equal(masks[0], mask) for mask in masks)
        images = isinstance(self._examples, Listed) and self._examples.images
        pools = choose_pools(probes, same_tokens=same, tokenised=tokenised, images=images)
        openings = self._openings(tokens, pools)
        words = Words(openings, drop_first=bool(drop_first))
        first_scored = None
        if (
            self._shared.every_row
            and tokens
            and pools[0] in SEVERAL_ROWS
            and any(openings.values())
        ):
            first_scored = self._starts(tokens, words, openings, pools[0])[0]
            openings = dict.fromkeys(openings, 0)
            words = Words(openings, drop_first=bool(drop_first))

        levels = {places(probe, LOGITS, tokenised) for probe in self._predictors}
        fault = self._output_fault(levels, same_tokens=same)
        several = bool(levels - {()}) or any(probe.multi_label for probe in self._predictors)
        of_layers = places(probes[0], (probes[0].layers or [LOGITS])[0], tokenised)
        apart = several and not fault and (pools[0] != "positions" or levels != {of_layers})
        for probe, pool in zip(probes, pools, strict=True):
            self._subjects[probe.model.name] = RunnableModel(
                probe,
                pool,
                bool(drop_first),
                self._classes,
                words,
                output_fault=fault,
                position_fault=""
                if same
                else "the models do not cut the inputs into the same tokens",
                outputs_by_position=apart,
                opening=openings[probe.model],
                first_scored=first_scored,
                first_dominates=drop_first is None and any(each.first_dominates for each in probes),
            )
        of_rows, of_outputs = self._starts(tokens, words, openings, pools[0])
        starts = (of_rows, of_outputs if levels - {()} else 0)
        readers = [x.tokens for x in self._subjects.values() if x.probe.has_targets and not fault]
        known = Annotations(self._classes, labels, groups, not several, starts, *readers[:1])
        inputs = self._inputs(self._examples, tokens.lengths if tokens else {}, known, once=True)
        return Opened(self._subjects, inputs, self._sample, self._notes.warnings)

    def _starts(
        self, tokens: Tokenised | None, words: Words, openings: Mapping[Model, int], pool: str
    ) -> tuple[int, int]:
        """The positions of an example's first row and first output. A prefix moves neither."""
        model = next(iter(openings))
        token = max(openings[model], bool(self._shared.drop_first)) - model.prefix_tokens
        if tokens and pool == "words":
            return words.start(tokens.texts[0]), token
        return token if pool == "positions" else 0, token

    def _match_classes(self) -> None:
        """A vocabulary may be padded with rows that no token has, which are left out if need be."""
        probes = {probe.model.name: probe for probe in self._predictors}
        widths = {name: probe.shapes[LOGITS][-1] for name, probe in probes.items()}
        for name, probe in probes.items():
            size = probe.vocabulary
            alike = {widths[other] for other, each in probes.items() if each.vocabulary == size}
            if size and len(alike) > 1 and widths[name] > size:
                probe.take_classes(np.arange(size))
                probe.notes.left_out.append(
                    f"{counted(widths[name] - size, 'output')} that no token has"
                )
        match_classes(probes, labelled=self._shared.labels is not None)

    def _output_fault(self, levels: set[tuple[object, ...]], *, same_tokens: bool) -> str:
        if own := next(filter(None, (probe.output_fault for probe in self._probes)), ""):
            return own
        if levels - {()} and (len(levels) > 1 or not same_tokens):
            return "the models do not make their predictions at the same positions"
        if len(tasks := sorted({probe.predicts for probe in self._probes if probe.predicts})) > 1:
            return f"at each position, one model predicts {' and another '.join(tasks)}"
        if len({probe.masks for probe in self._predictors}) > 1:
            return "only some of the models can be asked about masked tokens"
        if any(probe.multi_label for probe in self._predictors):
            if not all(probe.multi_label for probe in self._predictors):
                return "one model picks a class, and another says yes or no to each label"
            counts = {probe.class_count for probe in self._predictors}
            names = {str(probe.classes).lower() for probe in self._predictors if probe.classes}
            if len(counts) > 1 or len(names) > 1:
                return "the models have different labels"
        return ""

    def _tokenise(self) -> Tokenised | None:
        """Texts take little room, so all of a loader's are looked at before any is run."""
        examples = self._examples
        readers = [probe.model for probe in self._probes if probe.model.reads_text]
        if not readers:
            return None
        if isinstance(examples, Listed):
            if not examples.texts:
                return None
            tokens = tokenise(readers, examples.items, self._notes)
            examples.items = examples.texts = tokens.texts
            return tokens
        if not is_texts(inputs_of(next(examples.peek()).content)):
            return None
        batches = [part.content for part in examples.peek()]
        texts = [text for batch in batches for text in inputs_of(batch)]
        tokens = tokenise(readers, texts, self._notes)
        if tokens.texts != texts:
            cut = dict(zip(texts, tokens.texts, strict=True))
            self._examples = Streamed(
                changed(batches, lambda x: [cut.get(t, t) for t in x] if is_texts(x) else x)
            )
        self._examples.texts = tokens.texts
        return tokens

    def _openings(self, tokens: Tokenised | None, pools: Sequence[str]) -> dict[Model, int]:
        none = dict.fromkeys((probe.model for probe in self._probes), 0)
        for probe, pool in zip(self._probes, pools, strict=True):
            model, scored = probe.model, probe.layers if pool not in ("first", "last") else []
            if not model.reads_text and any(map(probe.positions, scored)):
                if model.prefix:
                    raise InputError(
                        f"{model.name} does not say which positions are its prefix. Pass "
                        "pool='first' or 'last', or have it return only the positions to score."
                    )
                if pool == "positions":  # its rows would not line up with the others'
                    return none
        return none | tokens.openings if tokens else none

    def _columns(self, labels: Any, groups: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The user's labels and groups, which are one for each example."""
        examples, order = self._examples, Order()
        if labels is None and groups is None:
            return None, None
        if isinstance(examples, Streamed) and examples.may_shuffle:
            raise InputError(
                "The loader may shuffle, so labels and groups would not line up with it. Use one "
                "without a sampler, or put the labels in its batches."
            )
        given = groups if labels is None else labels
        if examples.count is None and isinstance(given, TextFile):
            raise InputError("With a generator of batches, pass labels and groups as arrays.")
        count = examples.count or len(given)
        files = (
            isinstance(examples, Listed) and examples.images and isinstance(examples.items[0], Path)
        )
        if files:
            order = Order(pd.Index(map(examples.describe, range(count))), "the images")
        columns = Columns(count, order)
        found = columns.labels(labels, self._classes), columns.groups(groups)
        self._notes.warnings += order.warnings_beside(unidentified=not files)
        return found

    def _inputs(
        self,
        examples: Listed | Streamed,
        lengths: Mapping[Model, np.ndarray],
        known: Annotations,
        *,
        once: bool,
    ) -> Inputs:
        """If they are to be run only `once`, rows that take a run to count are counted then."""
        first = next(iter(self._subjects.values()))
        rows = [(first, (first.probe.layers or [LOGITS])[0], first.pool)]
        if first.outputs_by_position:
            predictor = next(each for each in self._subjects.values() if LOGITS in each.widths)
            rows.append((predictor, LOGITS, "positions"))

        def count(part: Part) -> Piece:
            return Piece(part, *(subject.counted(part, name, pool) for subject, name, pool in rows))

        probes = [(subject.probe, name) for subject, name, pool in rows if pool == "positions"]
        must_run = any(
            not probe.follows_mask(name) and probe.positions_in(probe.batch, name) is None
            for probe, name in probes
        )
        if once and must_run and isinstance(examples, Listed):
            examples = Streamed((part.content for part in examples.parts()), examples)
        if isinstance(examples, Streamed):
            return StreamedInputs(examples, count, known)

        def of_all(subject: RunnableModel, name: str, pool: str) -> np.ndarray:
            if pool not in ("positions", "words"):
                return np.ones(examples.count, np.int64)
            own = lengths.get(subject.probe.model)
            every = field_of(subject.probe.batch, SCORED) is None
            if (
                pool == "positions"
                and own is not None
                and every
                and subject.probe.follows_mask(name)
            ):
                return np.asarray(np.maximum(0, own - subject.skipped(name)))
            return np.concatenate([subject.counted(part, name, pool) for part in examples.parts()])

        whole = Piece(Part(None, np.arange(examples.count)), *(of_all(*each) for each in rows))
        if not whole.counts.any():
            raise no_rows()
        sizes = next(iter(lengths.values()), None)
        return ListedInputs(examples, whole, sizes, self._shared.seed, known)

    def _sample(self, count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        """A `Sampler`. Take samples before the main pass, which may use up a generator."""

        def opened(some: Listed | Streamed, groups: np.ndarray | None) -> Inputs:
            if isinstance(some, Listed) and isinstance(self._examples, Listed):
                some.part_size = min(some.part_size, self._examples.part_size)
            known = Annotations(self._classes, groups=groups)
            lengths = {
                probe.model: np.array(list(map(len, tokens_of(probe.model, some.items))))
                for probe in self._probes
                if probe.model.reads_text and isinstance(some, Listed) and some.texts
            }
            return self._inputs(some, lengths, known, once=False)

        scored, *rest = draw(
            self._examples, self._groups, count, self._shared.seed, fitting and not self._fit
        )
        if fitting and self._fit:
            rest = draw(self._fit, None, 2 * count, self._shared.seed, set_aside=False)
        return opened(*scored), opened(*rest[0]) if rest else None
