"""Arrays and files as subjects, with the rows that they share."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

from twinlens.errors import InputError
from twinlens.lens.sources.alignment import align
from twinlens.lens.sources.arrays import UNNAMED, Arrays, Captured
from twinlens.lens.sources.files.dialect import Saved
from twinlens.lens.sources.files.saved import read_saved
from twinlens.lens.sources.patterns import select
from twinlens.lens.sources.source import Shared, Source
from twinlens.lens.subjects import LOGITS, Opened


def open_arrays(sources: Mapping[str, Source], shared: Shared, as_outputs: bool) -> Opened:
    """With `as_outputs`, a subject that is a single array is taken to be its output scores."""
    if shared.inputs is not None or shared.drop_first:
        raise InputError("These subjects are arrays, so inputs and drop_first do not apply.")
    arrays = {}
    for name, source in sources.items():
        if source.forward or source.mask or source.tokenizer:
            raise InputError(f"{name} is not a model, so forward, mask and tokenizer do not apply.")
        value = source.value
        if isinstance(value, str | PathLike):
            saved = source.saved or Saved()
            saved = replace(saved, encoding=saved.encoding or shared.encoding)
            value = read_saved(Path(value).expanduser(), saved)
        named = value if isinstance(value, Mapping) else {UNNAMED: value}
        if as_outputs and list(named) == [UNNAMED]:
            named = {LOGITS: named[UNNAMED]}
        elif source.layers is not None:
            kept = {*select(map(str, named), source.layers, name), LOGITS}
            named = copy(named) if isinstance(named, Captured) else dict(named)
            for key in [key for key in named if str(key) not in kept]:
                del named[key]
        arrays[name] = Arrays(name, named, source.pool, source.feature_axis)
    inputs, warnings = align(arrays, shared)
    return Opened(arrays, inputs, warnings=warnings)
