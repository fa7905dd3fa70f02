"""Any function from a batch to arrays as a model: JAX, Keras, ONNX Runtime, scikit-learn."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.sources.classes import class_name
from twinlens.lens.sources.files.images import open_image, upright
from twinlens.lens.sources.models.batches import (
    as_given,
    changed,
    inputs_of,
    is_raw,
    is_texts,
)
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.random_state import own_draws
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import LOGITS, UNNAMED
from twinlens.support.patterns import select

_SCORING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")


class FunctionModel(Model):
    tolerance = 1e-3  # its precision is not known

    def __init__(self, name: str, source: Source) -> None:
        method, estimator = (
            getattr(source.value, "__name__", ""),
            getattr(source.value, "__self__", None),
        )
        if hasattr(estimator, "classes_") and not source.forward:  # a scikit-learn classifier's
            if method == "predict":
                source = replace(source, outputs="classes")
            elif method in _SCORING_METHODS:
                source = replace(source, outputs=source.outputs or "scores")
        super().__init__(name, source)
        self._names: list[str] | None = None

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        source = self.source
        with own_draws(self.draw):
            if source.forward:
                returned = source.forward(source.value, changed(batch, self._own_copy))
            else:
                returned = source.value(changed(inputs_of(batch), self._own_copy))
        found = dict(_named(returned, ""))
        if list(found) == [""]:
            found = {LOGITS if source.outputs else UNNAMED: found[""]}
        self._check_names(list(found))
        if source.layers is not None and list(found) != [LOGITS]:
            chosen = {*select(found, source.layers, self.name), LOGITS}
            found = {name: x for name, x in found.items() if name in chosen}
        wanted = [name for name in found if components is None or name in components]
        arrays = {name: self._array(name, found[name]) for name in wanted}
        if components is None:
            self._learn(batch, arrays)
        return arrays

    def _own_copy(self, column: Any) -> Any:
        """The function may write over its input, which the next subject has still to read."""
        if not is_raw(column):
            return column.clone() if hasattr(column, "clone") else column.copy()
        if isinstance(column[0], str):
            return as_given(column, self.prefix)
        return [open_image(each) if isinstance(each, Path) else upright(each) for each in column]

    def _check_names(self, names: list[str]) -> None:
        self._names = self._names or names
        if odd := set(names) ^ set(self._names):
            raise InputError(
                f"{self.name} returns {listing(sorted(odd))} only for some batches. Return the "
                "same names every time, each for one array with the examples on an axis."
            )

    def _array(self, name: str, value: Any) -> np.ndarray:
        """A copy, since a runtime may use its buffer again."""
        x = np.array(to_numpy(value, f"{self.name}/{name}"))
        if name == LOGITS and self.source.outputs == "classes":
            return x
        if x.dtype.kind not in "biuf" and not np.can_cast(x.dtype, np.float32):
            raise InputError(
                f"{self.name}/{name} holds {x.dtype} values, not real numbers. Leave it out with "
                "layers=, or if they are its predictions, pass outputs='classes'."
            )
        return x.astype(np.float32 if x.dtype.itemsize <= 2 else np.result_type(x, np.float32))

    def _learn(self, batch: Any, arrays: dict[str, np.ndarray]) -> None:
        inputs = batch if self.source.forward else inputs_of(batch)
        if is_texts(inputs) and any(x.ndim > 2 for x in arrays.values()):
            self.one_at_a_time = True  # whatever padding it adds has no mask
            self.notes.said.append("each text run alone, with every position that it gave")
        function = self.source.value
        if getattr(function, "__name__", "") in _SCORING_METHODS and LOGITS in arrays:
            names = list(getattr(getattr(function, "__self__", None), "classes_", ()))
            if arrays[LOGITS].shape[1:] == (len(names),):
                self.classes, self.declares_classes = (
                    [class_name(n, self.name) for n in names],
                    True,
                )


def _named(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Nested names are joined by dots, and the items of a tuple are numbered."""
    holds_arrays = isinstance(value, list) and any(
        getattr(each, "ndim", 0) > 1 or hasattr(each, "keys") for each in value
    )
    if isinstance(value, tuple) or holds_arrays:
        if len(value) == 1:  # as Flax keeps each intermediate
            yield from _named(value[0], name)
            return
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(value, "items") and not hasattr(value, "shape"):
        for key, inner in value.items():
            yield from _named(inner, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name, value
