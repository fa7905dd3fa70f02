"""Getting models and their examples ready to be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.sources.alignment import Columns, Order
from twinlens.lens.sources.models.examples import Listed, Streamed, open_examples
from twinlens.lens.sources.models.inputs import ListedInputs, StreamedInputs
from twinlens.lens.sources.models.interventions import RunnableModel
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.probe import Probe, choose_pools
from twinlens.lens.sources.models.samples import draw
from twinlens.lens.sources.models.subject import RowCounter
from twinlens.lens.sources.source import Shared
from twinlens.lens.subjects import LOGITS, Inputs, Opened


@dataclass(frozen=True)
class Tokenised:
    same: bool
    """Whether every model cuts every text into the same tokens."""
    lengths: np.ndarray
    warnings: list[str]


def _tokenise(models: Sequence[Model], texts: list[str]) -> Tokenised:
    same, cut = True, dict.fromkeys(models, 0)
    lengths: list[int] = []
    for start in range(0, len(texts), 1000):
        some = texts[start : start + 1000]
        first, *others = (model.tokens(some) for model in models)
        same = same and all(other == first for other in others)
        lengths += map(len, first)
        for model in models:
            cut[model] += sum(
                len(each) > model.max_tokens for each in model.tokens(some, cut=False)
            )
    if 0 in lengths:
        raise InputError(f"Text {lengths.index(0) + 1} has no tokens. Remove it.")
    warnings = [
        f"{count:,} of the {len(texts):,} texts are longer than the {model.max_tokens:,} tokens "
        f"that {model.name} can read, and were cut. Split them to use all of each."
        for model, count in cut.items()
        if count
    ]
    return Tokenised(same, np.array(lengths), warnings)


class Setup:
    """Open models on one set of inputs. `opened` is what the lens is given."""

    def __init__(self, models: Sequence[Model], shared: Shared) -> None:
        self._examples = examples = open_examples(shared.inputs, shared)
        self._shared = shared
        self._probes = []
        for model in models:
            self._probes.append(Probe(model, examples))
            if len(models) > 2:
                model.release()
        self.warnings = [warning for probe in self._probes for warning in probe.warnings]

        self._fit = None if shared.fit_inputs is None else self._to_fit_on(shared.fit_inputs)
        self._tokens = self._tokenised(examples)
        self.warnings += self._tokens.warnings if self._tokens else []
        masks = [probe.mask for probe in self._probes if probe.mask is not None]
        self._same = same = (
            self._tokens.same if self._tokens else all(np.array_equal(masks[0], m) for m in masks)
        )
        images = isinstance(examples, Listed) and examples.images
        pools, notes = choose_pools(self._probes, same, images)
        self.warnings += notes
        self._labels, self._groups = self._columns(shared.labels, shared.groups)

        levels = {probe.positions(LOGITS) for probe in self._probes if LOGITS in probe.shapes}
        by_position = bool(levels - {()})
        fault = ""
        if by_position and (len(levels) > 1 or not same):
            fault = "the models do not make their predictions at the same positions"
        elif len(tasks := {probe.predicts for probe in self._probes} - {None}) > 1:
            fault = f"at each position, one model predicts {' and another '.join(map(str, tasks))}"
        self._subjects, inputs = self._rows(pools, fault, per_example=not by_position)
        outputs = None
        if by_position and not fault and pools[0] != "positions":
            outputs = Opened(*self._rows(["positions"] * len(pools), "", per_example=False))
        self.opened = Opened(self._subjects, inputs, self._sample, self.warnings, outputs)

    def _to_fit_on(self, inputs: Any) -> Listed | Streamed:
        try:
            examples = open_examples(inputs, self._shared)
            if examples.count == 0:
                raise InputError("They are empty. Give some, or leave them out.")
            Probe(self._probes[0].model, examples)
        except InputError as error:
            raise InputError(f"Cannot use fit_inputs. {error}") from None
        return examples

    def _tokenised(self, examples: Listed | Streamed) -> Tokenised | None:
        models = [probe.model for probe in self._probes]
        readers = all(model.reads_text for model in models)
        if readers and isinstance(examples, Listed) and examples.texts:
            return _tokenise(models, examples.items)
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
        if examples.count is None and isinstance(given, str | Path):
            raise InputError("With a generator of batches, pass labels and groups as arrays.")
        count = examples.count or len(given)
        if isinstance(examples, Listed) and examples.images and isinstance(examples.items[0], Path):
            order = Order(pd.Index(map(examples.describe, range(count))), "the images")
        probe = next((p for p in self._probes if LOGITS in p.shapes), self._probes[0])
        classes = probe.shapes.get(LOGITS, (0,))[-1]
        columns = Columns(count, order, self._shared.encoding)
        found = columns.labels(labels, classes, probe.classes), columns.groups(groups)
        self.warnings += order.warnings_beside(unidentified=order.source != "the images")
        return found

    def _rows(
        self, pools: Sequence[str], fault: str, *, per_example: bool
    ) -> tuple[Mapping[str, RunnableModel], Inputs]:
        cut = "" if self._same else "the models do not cut the inputs into the same tokens"
        subjects = {
            probe.model.name: RunnableModel(probe, pool, self._shared.drop_first, fault, cut)
            for probe, pool in zip(self._probes, pools, strict=True)
        }
        shared = {"labels": self._labels, "groups": self._groups, "per_example": per_example}
        return subjects, self._inputs(subjects, self._examples, self._tokens, shared)

    def _inputs(
        self,
        subjects: Mapping[str, RunnableModel],
        examples: Listed | Streamed,
        tokens: Tokenised | None,
        shared: Mapping[str, Any],
    ) -> Inputs:
        first = next(iter(subjects.values()))
        count = RowCounter(first)
        inputs: ListedInputs | StreamedInputs
        if isinstance(examples, Streamed):
            widths = [w for s in subjects.values() for n, w in s.widths.items() if n != LOGITS]
            inputs = StreamedInputs(examples, count, max(widths, default=0), **shared)
        else:
            sizes = tokens.lengths if tokens else None
            if first.pool != "positions":
                counts = np.ones(examples.count, np.int64)
            elif sizes is not None:
                counts = sizes - self._shared.drop_first
            else:
                numbers = np.arange(examples.count)
                parts = np.split(numbers, numbers[:: examples.part_size][1:])
                counts = np.concatenate([count(examples.take(part)) for part in parts])
            inputs = ListedInputs(examples, counts, sizes, self._shared.seed, **shared)
        if not inputs.rows:
            raise InputError("The inputs give no rows. Check the mask, and drop_first.")
        return inputs

    def _sample(self, count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        """A `Sampler`. Take samples before the main pass, which may use up a generator."""

        def opened(some: Listed | Streamed, groups: np.ndarray | None) -> Inputs:
            if isinstance(some, Listed) and isinstance(self._examples, Listed):
                some.part_size = min(some.part_size, self._examples.part_size)
            shared = {"labels": None, "groups": groups, "per_example": False}
            return self._inputs(self._subjects, some, self._tokenised(some), shared)

        scored, *rest = draw(
            self._examples, self._groups, count, self._shared.seed, fitting and not self._fit
        )
        if fitting and self._fit:
            rest = draw(self._fit, None, 2 * count, self._shared.seed, set_aside=False)
        return opened(*scored), opened(*rest[0]) if rest else None
