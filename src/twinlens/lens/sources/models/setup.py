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
from twinlens.lens.sources.models.batches import field_of
from twinlens.lens.sources.models.examples import Listed, Part, Streamed, open_examples
from twinlens.lens.sources.models.inputs import Annotations, ListedInputs, StreamedInputs, no_rows
from twinlens.lens.sources.models.layout import Shape
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.sources.models.row_choice import Tokenised, choose_pools, tokenise
from twinlens.lens.sources.models.runnable import RunnableModel
from twinlens.lens.sources.models.samples import draw
from twinlens.lens.sources.models.subject import Piece
from twinlens.lens.sources.models.words import Words
from twinlens.lens.sources.source import Shared
from twinlens.lens.subjects import LOGITS, Inputs, Opened
from twinlens.support.text import TextFile


def open_on_sets(models: Sequence[Model], sets: Mapping[str, Shared]) -> dict[str, Opened]:
    """Each model is tried on every set while it is in memory."""
    notes = {split: Notes() for split in sets}
    examples, fit = {}, None
    probes: dict[str, list[Probe]] = {split: [] for split in sets}
    for split, shared in sets.items():
        with naming(split):
            examples[split] = open_examples(shared.inputs, shared, notes[split])
    # A flattened layer's width depends on the length, and only these models are known to take any.
    shorten = all(model.reads_text and model.source.pool != "flatten" for model in models)
    for model in models:
        for split, shared in sets.items():
            with naming(split):
                probes[split].append(Probe(model, examples[split], shorten=shorten))
            if fit is None and shared.fit_inputs is not None:
                fit = _to_fit_on(model, shared, notes[split], shorten=shorten)
        if len(models) > 2:
            model.release()
    opened = {}
    for split, shared in sets.items():
        with naming(split):
            opened[split] = Setup(probes[split], examples[split], fit, shared, notes[split]).opened
    return opened


def _to_fit_on(model: Model, shared: Shared, notes: Notes, *, shorten: bool) -> Listed | Streamed:
    try:
        examples = open_examples(shared.fit_inputs, shared, notes)
        Probe(model, examples, shorten=shorten)
    except InputError as error:
        raise InputError(f"Cannot use fit_inputs. {error}") from None
    return examples


class Setup:
    """Models on one set of inputs. `opened` is what the lens is given."""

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
        self._match_classes()
        self._classes = ClassNumbers(probes)
        self._words = Words([probe.model for probe in probes], drop_first=shared.drop_first)

        self._tokens = self._tokenised(examples)
        if self._tokens:
            self._same = self._tokens.same
            self._notes.warnings += self._tokens.warnings
        else:
            masks = [probe.mask for probe in self._probes if probe.mask is not None]
            self._same = all(np.array_equal(masks[0], mask) for mask in masks)
        images = isinstance(examples, Listed) and examples.images
        pools = choose_pools(self._probes, self._same, images, self._notes)
        self._labels, self._groups = self._columns(shared.labels, shared.groups)

        levels = {probe.positions(LOGITS) for probe in self._probes if LOGITS in probe.shapes}
        by_position, fault = bool(levels - {()}), self._output_fault(levels)
        apart = by_position and not fault and pools[0] != "positions"
        cut = "" if self._same else "the models do not cut the inputs into the same tokens"
        self._subjects = {
            probe.model.name: RunnableModel(
                probe, pool, shared.drop_first, self._classes, self._words, fault, cut, apart
            )
            for probe, pool in zip(probes, pools, strict=True)
        }
        known = Annotations(self._classes, self._labels, self._groups, not by_position)
        inputs = self._inputs(examples, self._tokens, known, once=True)
        self.opened = Opened(self._subjects, inputs, self._sample, self._notes.warnings)

    def _match_classes(self) -> None:
        """A vocabulary may be padded with rows that no token has, which are left out if need be."""
        probes = {p.model.name: p for p in self._probes if LOGITS in p.shapes}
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

    def _output_fault(self, levels: set[Shape]) -> str:
        if own := next(filter(None, (probe.output_fault for probe in self._probes)), ""):
            return own
        if levels - {()} and (len(levels) > 1 or not self._same):
            return "the models do not make their predictions at the same positions"
        if len(tasks := sorted({probe.predicts for probe in self._probes if probe.predicts})) > 1:
            return f"at each position, one model predicts {' and another '.join(tasks)}"
        return ""

    def _tokenised(self, examples: Listed | Streamed) -> Tokenised | None:
        models = [probe.model for probe in self._probes]
        readers = all(model.reads_text for model in models)
        if readers and isinstance(examples, Listed) and examples.texts:
            return tokenise(models, examples.items)
        return None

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
        tokens: Tokenised | None,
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
            if pool == "positions" and tokens and subject.probe.follows_mask(name):
                return np.asarray(tokens.lengths - self._shared.drop_first)
            return np.concatenate([subject.counted(part, name, pool) for part in examples.parts()])

        whole = Piece(Part(None, np.arange(examples.count)), *(of_all(*each) for each in rows))
        if not whole.counts.any():
            raise no_rows()
        sizes = tokens.lengths if tokens else None
        if sizes is None and once and (ids := field_of(examples.items, "input_ids")) is not None:
            sizes = np.full(examples.count, ids.shape[-1])
        return ListedInputs(examples, whole, sizes, self._shared.seed, known)

    def _sample(self, count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        """A `Sampler`. Take samples before the main pass, which may use up a generator."""

        def opened(some: Listed | Streamed, groups: np.ndarray | None) -> Inputs:
            if isinstance(some, Listed) and isinstance(self._examples, Listed):
                some.part_size = min(some.part_size, self._examples.part_size)
            known = Annotations(self._classes, groups=groups)
            return self._inputs(some, self._tokenised(some), known, once=False)

        scored, *rest = draw(
            self._examples, self._groups, count, self._shared.seed, fitting and not self._fit
        )
        if fitting and self._fit:
            rest = draw(self._fit, None, 2 * count, self._shared.seed, set_aside=False)
        return opened(*scored), opened(*rest[0]) if rest else None
