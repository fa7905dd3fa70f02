"""A user's own backend, run with the same care as a function of theirs."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from twinlens.errors import InputError, Undefined, unknown
from twinlens.lens.backends.base import Edit, ModelBatch, ModelInfo, edited
from twinlens.lens.backends.batches import changed, inputs_of
from twinlens.lens.backends.function import FunctionBackend
from twinlens.lens.backends.random_state import own_draws
from twinlens.lens.source import Source


class UsersBackend(FunctionBackend):
    """It may write over its inputs, use its buffers again, or ignore an edit."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        if not isinstance(info := source.value.info, ModelInfo):
            raise InputError(f"The info of {name} must be a twinlens.ModelInfo(...).")
        self.info = replace(info, outputs=source.outputs or info.outputs, pads_unseen=True)

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        edits, applied = edit or {}, set()

        def apply(layer: str, x: np.ndarray) -> np.ndarray:
            applied.add(layer)
            return edited(np.asarray(x), edits[layer])

        own = replace(batch, inputs=changed(inputs_of(batch.inputs), self._own_copy))
        with own_draws(batch.seed):
            watched = {layer: partial(apply, layer) for layer in edits}
            found = dict(self._source.value.run(own, record, watched or None))
        if ignored := [layer for layer in edits if layer not in applied]:
            raise Undefined(f"the backend of {self._name} does not apply an edit to {ignored[0]}")
        if record is None and (absent := set(self.info.bottleneck_layers) - found.keys()):
            raise unknown(f"layer in the bottleneck_layers of {self._name}:", min(absent), found)
        return self._arrays(found, record)
