"""Getting models and their examples ready to be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.sources.alignment import Order, class_numbers, group_numbers
from twinlens.sources.examples import Listed, Streamed, open_examples
from twinlens.sources.live import Live, Probed, RowCounter, choose_pools, first_part
from twinlens.sources.live_inputs import ListedInputs, StreamedInputs
from twinlens.sources.modules import TorchModel
from twinlens.sources.source import Source, is_hub_model
from twinlens.subjects import LOGITS, Inputs, Subject

Setting = tuple[Mapping[str, Subject], Inputs]


@dataclass(frozen=True)
class Tokenised:
    same: bool
    """Whether every model cuts every text into the same tokens."""
    lengths: np.ndarray
    warnings: list[str]


def _model(name: str, source: Source) -> TorchModel:
    if is_hub_model(source.value):
        from twinlens.sources.hub import HubModel

        return HubModel(name, source)
    return TorchModel(name, source)


def _tokenise(models: Sequence[Any], texts: list[str]) -> Tokenised:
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


class Running:
    """`layers` is where representations are scored, and `outputs` where behaviour is.

    They are one setting, and so one pass, unless the layers are pooled but the predictions are
    made at every position.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        inputs: Any,
        *,
        column: str | None,
        labels: Any,
        groups: Any,
        drop_first: bool,
        seed: int,
    ) -> None:
        self._examples = examples = open_examples(inputs, column)
        self._drop_first, self._seed = drop_first, seed
        models, first = [_model(*item) for item in sources.items()], first_part(examples)
        self._probes = []
        for model in models:
            self._probes.append(Probed(model, first))
            if len(models) > 2:
                model.release()
        self.warnings = [warning for model in models for warning in model.warnings]

        self._tokens, listed = None, isinstance(examples, Listed)
        readers = [m for m in models if hasattr(m, "tokens") and not m.source.forward]
        if isinstance(examples, Listed) and examples.texts and len(readers) == len(models):
            self._tokens = _tokenise(readers, examples.items)
            self.warnings += self._tokens.warnings
        masks = [probe.mask for probe in self._probes if probe.mask is not None]
        same = (
            self._tokens.same if self._tokens else all(np.array_equal(masks[0], m) for m in masks)
        )
        images = (
            listed and isinstance(first.content, list) and not isinstance(first.content[0], str)
        )
        pools, notes = choose_pools(self._probes, same, images)
        self.warnings += notes
        self._labels, self._groups = self._columns(labels, groups)

        levels = {probe.positions(LOGITS) for probe in self._probes if LOGITS in probe.shapes}
        by_position = bool(levels - {()})
        fault = ""
        if by_position and (len(levels) > 1 or not same):
            fault = "the models do not make their predictions at the same positions"
        self.layers = self.outputs = self._setting(pools, fault, per_example=not by_position)
        if by_position and not fault and pools[0] != "positions":
            self.outputs = self._setting(["positions"] * len(pools), "", per_example=False)

    def _columns(self, labels: Any, groups: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The user's labels and groups, which are one for each example."""
        examples, order = self._examples, Order()
        if isinstance(examples, Listed):
            count = examples.count
            if isinstance(examples.items, list) and isinstance(examples.items[0], Path):
                order = Order(pd.Index(map(examples.describe, range(count))), "the images")
        elif labels is None and groups is None:
            return None, None
        elif "Random" in type(getattr(examples.batches, "sampler", None)).__name__:
            raise InputError("The loader shuffles, so labels and groups would not line up with it.")
        else:
            given = groups if labels is None else labels
            count = len(getattr(examples.batches, "dataset", given))
        probe = next((p for p in self._probes if LOGITS in p.shapes), self._probes[0])
        classes = probe.shapes.get(LOGITS, (0,))[-1]
        numbers = class_numbers(labels, count, order, classes, probe.classes)
        return numbers, group_numbers(groups, count, order)

    def _setting(self, pools: Sequence[str], fault: str, *, per_example: bool) -> Setting:
        subjects = [
            Live(probe, pool, self._drop_first, fault)
            for probe, pool in zip(self._probes, pools, strict=True)
        ]
        named = {subject.probe.model.name: subject for subject in subjects}
        shared = {"labels": self._labels, "groups": self._groups, "per_example": per_example}
        examples, count = self._examples, RowCounter(subjects[0])
        inputs: ListedInputs | StreamedInputs
        if isinstance(examples, Streamed):
            widths = [w for s in subjects for name, w in s.widths.items() if name != LOGITS]
            inputs = StreamedInputs(examples, count, max(widths, default=0), **shared)
        else:
            sizes = self._tokens.lengths if self._tokens else None
            if pools[0] != "positions":
                counts = np.ones(examples.count, np.int64)
            elif sizes is not None:
                counts = sizes - self._drop_first
            else:
                numbers = np.arange(examples.count)
                parts = np.split(numbers, numbers[:: examples.part_size][1:])
                counts = np.concatenate([count(examples.take(part)) for part in parts])
            inputs = ListedInputs(examples, counts, sizes, self._seed, **shared)
        if not inputs.rows:
            raise InputError("The inputs give no rows. Check the mask, and drop_first.")
        return named, inputs
