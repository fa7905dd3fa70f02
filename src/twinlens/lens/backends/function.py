"""The backend for any function from a batch to arrays: JAX, Keras, ONNX Runtime, scikit-learn."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.backends.base import Edit, ModelBatch, ModelInfo, refuse_edit
from twinlens.lens.backends.batches import as_given, changed, inputs_of, is_raw
from twinlens.lens.backends.random_state import own_draws
from twinlens.lens.classes import class_name
from twinlens.lens.components import LOGITS, UNNAMED
from twinlens.lens.io.images import open_image, upright
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.source import Source
from twinlens.support.patterns import select

_SCORING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")


class FunctionBackend:
    def __init__(self, name: str, source: Source) -> None:
        self._name, self._source = name, source
        self._names: list[str] | None = None
        self._declared = source.outputs
        self._estimator_classes: list[Any] = []
        method = getattr(source.value, "__name__", "")
        estimator = getattr(source.value, "__self__", None)
        if hasattr(estimator, "classes_") and not source.forward:  # a scikit-learn classifier's
            if method == "predict":
                self._declared = "classes"
            elif method in _SCORING_METHODS:
                self._declared = source.outputs or "scores"
                self._estimator_classes = list(getattr(estimator, "classes_", ()))
        self.info = ModelInfo(
            outputs=self._declared or "scores",
            tolerance=1e-3,  # its precision is not known
            pads_unseen=True,
        )

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        refuse_edit(self._name, edit)
        source = self._source
        with own_draws(batch.seed):
            if source.forward:
                returned = source.forward(source.value, changed(batch.inputs, self._own_copy))
            else:
                returned = source.value(changed(inputs_of(batch.inputs), self._own_copy))
        found = dict(_named(returned, ""))
        if list(found) == [""]:
            found = {LOGITS if self._declared else UNNAMED: found[""]}
        self._check_names(list(found))
        return self._arrays(found, record)

    def _arrays(
        self, found: dict[str, Any], record: Collection[str] | None
    ) -> dict[str, np.ndarray]:
        source = self._source
        if record is None and source.layers is not None and list(found) != [LOGITS]:
            chosen = {*select(found, source.layers, self._name), LOGITS}
            found = {name: x for name, x in found.items() if name in chosen}
        wanted = [name for name in found if record is None or name in record]
        arrays = {name: self._array(name, found[name]) for name in wanted}
        if record is None and LOGITS in arrays:
            self._name_classes(arrays[LOGITS])
        return arrays

    def _own_copy(self, column: Any) -> Any:
        """The function may write over its input, which the next subject has still to read."""
        if not is_raw(column):
            return column.clone() if hasattr(column, "clone") else column.copy()
        if isinstance(column[0], str):
            return as_given(column, self._source.prefix or "")
        return [open_image(each) if isinstance(each, Path) else upright(each) for each in column]

    def _check_names(self, names: list[str]) -> None:
        self._names = self._names or names
        if odd := set(names) ^ set(self._names):
            raise InputError(
                f"{self._name} returns {listing(sorted(odd))} only for some batches. Return the "
                "same names every time, each for one array with the examples on an axis."
            )

    def _array(self, name: str, value: Any) -> np.ndarray:
        """A copy, since a runtime may use its buffer again."""
        x = np.array(to_numpy(value, f"{self._name}/{name}"))
        if name == LOGITS and self.info.outputs == "classes":
            return x
        if x.dtype.kind not in "biuf" and not np.can_cast(x.dtype, np.float32):
            raise InputError(
                f"{self._name}/{name} holds {x.dtype} values, not real numbers. Leave it out with "
                "layers=, or if they are its predictions, pass outputs='classes'."
            )
        return x.astype(np.float32 if x.dtype.itemsize <= 2 else np.result_type(x, np.float32))

    def _name_classes(self, scores: np.ndarray) -> None:
        """A binary classifier's `decision_function` has one column for its two classes."""
        if self._estimator_classes and scores.shape[1:] == (len(self._estimator_classes),):
            names = [class_name(each, self._name) for each in self._estimator_classes]
            self.info = replace(self.info, classes=names, declares_classes=True)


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
