"""Examples as the batches of rows that several model subjects share, whole or sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from twinlens.lens.backends.base import Factoring
from twinlens.lens.backends.batches import rows_of
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.batching import Annotations, ListedInputs, Piece, StreamedInputs, no_rows
from twinlens.lens.inputs.examples import Listed, Part, Streamed
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.rows import SEVERAL_ROWS
from twinlens.lens.inputs.samples import draw
from twinlens.lens.row_index import Inputs
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.subjects import Revisit

_PART_VALUES = 2**24
"""The most numbers that one call of a model should give, unless one example gives more."""
_BYTES_A_VALUE = 32
"""Of the budget. Each is held in float32 a few times over, and has only half of the budget."""
_PART_TOKENS = 1024


def size_parts(examples: Listed, models: Sequence[Model], memory: int | None) -> None:
    """Settle how many examples go into one call of a model."""
    if asked := [model.source.batch_size for model in models if model.source.batch_size]:
        examples.part_size, examples.part_tokens = max(asked), 2**62
        return
    if examples.texts:
        return
    most = min(_PART_VALUES, memory // _BYTES_A_VALUE) if memory else _PART_VALUES
    for model in models:
        one = model.first if examples.images else examples.take(np.arange(1)).content
        length, values = model.encoder.length(one), 0
        for name, component in model.info.components.items():
            tokens = length if component.per_token else None
            factored = name == LOGITS and tokens and isinstance(model.backend, Factoring)
            values += 0 if factored else component.width * (tokens or prod(component.positions))
        fitting = min(most // max(1, values), _PART_TOKENS // length if length else most)
        examples.part_size = min(examples.part_size, max(1, fitting))


@dataclass(frozen=True)
class SharedRows:
    subjects: Sequence[ModelSubject]
    examples: Listed | Streamed
    fit_examples: Listed | Streamed | None
    known: Annotations
    seed: int

    def whole(self) -> Inputs:
        """They are run only once, so rows that take a run to count are counted then."""
        examples = self.examples
        must_run = any(
            subject.model.positions_in(subject.model.first, name) is None
            for subject, name, pool in self._counted
            if pool == "positions"
        )
        if must_run and isinstance(examples, Listed):
            examples = Streamed((part.content for part in examples.parts()), examples)
        return self._inputs(examples, self.known)

    def sample(self, count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        """A `Sampler`. Take samples before the main pass, which may use up a generator."""
        set_aside = fitting and not self.fit_examples
        scored, *rest = draw(self.examples, self.known.groups, count, self.seed, set_aside)
        if fitting and self.fit_examples:
            rest = draw(self.fit_examples, None, 2 * count, self.seed, set_aside=False)
        return self._sampled(*scored), self._sampled(*rest[0]) if rest else None

    def revisit(self) -> Revisit:
        examples, model = self.examples, self.subjects[0].model
        if isinstance(examples, Streamed) and examples.texts:
            examples = Listed(examples.texts)
        parts = [] if isinstance(examples, Listed) else list(examples.revisitable())
        count = examples.count if isinstance(examples, Listed) else parts[-1].numbers[-1] + 1
        with_layers = self.subjects[0].rule.layer_examples
        numbers = np.arange(count) if with_layers is None else with_layers[with_layers < count]
        if model.text and examples.texts:
            lengths = [len(x.ids) for x in model.text.tokens(rows_of(examples.texts, numbers))]
        else:
            batch = model.first
            if not (isinstance(examples, Listed) and examples.images):
                first = parts[0] if isinstance(examples, Streamed) else examples.take(np.arange(1))
                batch = model.encoder.encode(first.content)
            lengths = [max(model.positions_in(batch, name) or 1 for name in model.info.components)]
        positions = float(np.mean(lengths))

        def take(chosen: np.ndarray, positions_at_once: int) -> Inputs:
            size = max(1, int(positions_at_once / positions))
            if isinstance(examples, Listed):
                subset = examples.subset(chosen)
                subset.part_size, subset.part_tokens = size, positions_at_once
                return self._sampled(subset, None)
            batches = []
            for part in parts:
                places = np.flatnonzero(np.isin(part.numbers, chosen))
                batches += [
                    rows_of(part.content, places[n : n + size]) for n in range(0, len(places), size)
                ]
            return self._sampled(Streamed(batches, origins=chosen), None)

        return Revisit(numbers, positions, take)

    def _sampled(self, examples: Listed | Streamed, groups: np.ndarray | None) -> Inputs:
        if isinstance(examples, Listed) and isinstance(self.examples, Listed):
            examples.part_size = min(examples.part_size, self.examples.part_size)
        return self._inputs(examples, Annotations(self.known.classes, groups=groups))

    @cached_property
    def _counted(self) -> list[tuple[ModelSubject, str, str]]:
        """A component and its pool that give the layers' rows; and likewise the outputs' own."""
        first = self.subjects[0]
        counted = [(first, (first.model.layers or [LOGITS])[0], first.rule.pool)]
        if first.outputs_apart:
            predictor = next(each for each in self.subjects if LOGITS in each.widths)
            by_position = predictor.model.info.components[LOGITS].positions
            counted.append((predictor, LOGITS, "positions" if by_position else "mean"))
        return counted

    def _piece(self, part: Part) -> Piece:
        layers, *outputs = (each.row_counts(part, name, pool) for each, name, pool in self._counted)
        return Piece(part, layers * self.subjects[0].rule.has_layers(part.origins), *outputs)

    def _inputs(self, examples: Listed | Streamed, known: Annotations) -> Inputs:
        if isinstance(examples, Streamed):
            return StreamedInputs(examples, self._piece, known)
        every = np.arange(examples.count)
        whole = Part(None, every, examples.origins)
        pooled = all(pool not in SEVERAL_ROWS for _, _, pool in self._counted)
        pieces = [self._piece(part) for part in ([whole] if pooled else examples.parts())]
        counts = np.concatenate([piece.counts for piece in pieces])
        of_outputs = np.concatenate([piece.counts_of_outputs for piece in pieces])
        if not counts.any():
            raise no_rows()
        rows = Piece(whole, counts, of_outputs if len(self._counted) > 1 else None)
        text = next(filter(None, (subject.model.text for subject in self.subjects)), None)
        tokens = text.tokens(examples.texts) if text and examples.texts else None
        sizes = None if tokens is None else np.array([len(each.ids) for each in tokens])
        return ListedInputs(examples, rows, sizes, self.seed, known)
