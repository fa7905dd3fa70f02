"""Every way in which padding is recognised: in a batch, in saved sequences, and in saved rows."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.base import ModelInfo
from twinlens.lens.backends.batches import (
    DECODER_TARGETS,
    REAL,
    columns_of,
    field_of,
    first_part,
    is_raw,
    size_of,
)
from twinlens.lens.components import LOGITS, NO_LABEL, Side
from twinlens.lens.io.features import Table
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import Notes
from twinlens.lens.stats.devices import Array, to_host

_LENGTHS = re.compile(r"(?i)(^|_)len(gth)?s?$")
_FILLERS = (-100.0, math.nan, 0.0)
_VALUES_AT_ONCE = 2**22
_MOST_FILLERS = 3

GivenMask = Callable[[Any], Any] | str | None
"""The `mask` of `twinlens.subject`."""

# In a batch


def mask_of(batch: Any, given: GivenMask, component: str = "") -> np.ndarray | None:
    """Examples × positions: which are real. A decoder with inputs of its own has its own."""
    if not given and (component == LOGITS or "decoder" in component):
        if (targets := field_of(batch, DECODER_TARGETS)) is not None:
            return np.asarray(to_numpy(targets, "labels") != NO_LABEL)
        if field_of(batch, "decoder_input_ids") is not None:
            own = field_of(batch, "decoder_attention_mask")
            return None if own is None else to_numpy(own, "The mask").astype(bool)
    if not given:
        declared = (field_of(batch, key) for key in ("attention_mask", REAL))
        if (found := next((x for x in declared if x is not None), None)) is None:
            return _of_declared_lengths(batch)
    else:
        found = given(batch) if callable(given) else field_of(batch, given)
    mask = to_numpy(found, "The mask")
    if (of_lengths := _of_lengths(mask, batch)) is not None:
        return of_lengths
    if mask.ndim != 2:
        raise InputError(
            f"The mask has shape {mask.shape}. Pass mask= a key of the batch or a function of it, "
            "giving examples × positions, or each example's length."
        )
    return mask.astype(bool)


def _of_declared_lengths(batch: Any) -> np.ndarray | None:
    inputs = first_part(batch)
    keys = [key for key in inputs if _LENGTHS.search(str(key))] if hasattr(inputs, "keys") else []
    return _of_lengths(to_numpy(inputs[keys[0]], keys[0]), batch) if len(keys) == 1 else None


def _of_lengths(lengths: np.ndarray, batch: Any) -> np.ndarray | None:
    """Padding on the right, as `pad_sequence` leaves it, if every sequence has room for these."""
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not len(lengths):
        return None
    shapes = (tuple(getattr(column, "shape", ())) for column in columns_of(batch))
    sequences = [shape for shape in shapes if len(shape) > 1]
    if not sequences or sequences[0][0] != len(lengths) or lengths.max() > sequences[0][1]:
        return None
    return np.asarray(np.arange(sequences[0][1]) < lengths[:, None])


def real_positions(
    batch: Any, given: GivenMask, component: str, positions: int, virtual_tokens: int
) -> np.ndarray | None:
    """Which of a component's positions are the example's own, if a mask of that length says."""
    mask = mask_of(batch, given, component)
    if mask is None or positions - mask.shape[1] not in (0, virtual_tokens):
        return None
    mask = np.pad(mask, [(0, 0), (positions - mask.shape[1], 0)])
    return mask if len(mask) == size_of(batch) else None


def length_of(batch: Any, given: GivenMask, component: str = "") -> int | None:
    """How many positions a batch has, if it is of sequences."""
    if (mask := mask_of(batch, given, component)) is not None:
        return int(mask.shape[1])
    matrices = (each for each in columns_of(batch) if getattr(each, "ndim", 0) == 2)
    ids = (each for each in matrices if "int" in str(getattr(each, "dtype", "")))
    return next((int(column.shape[1]) for column in ids), None)


def sign_of_padding(batch: Any) -> str:
    """What suggests that a batch without a mask is padded, if anything does."""
    inputs = first_part(batch)
    for key in inputs if isinstance(inputs, Mapping) else ():
        if re.search(r"(?<!pixel_)mask(?!ed)", str(key).lower()) or _LENGTHS.search(str(key)):
            return f"have {key!r}"
    for column in columns_of(inputs):
        x = np.empty(0) if is_raw(column) else to_numpy(column, "A batch")
        if x.ndim == 3:
            blanks = [~x.any(axis=2)]
        else:
            ends = x[:, [0, -1]].T if x.ndim == 2 and x.dtype.kind in "iu" else ()
            blanks = [x == np.sort(end)[len(end) // 2] for end in ends]
        for blank in blanks:
            steps = np.diff(blank.astype(int), axis=1)
            at_one_end = (steps >= 0).all() or (steps <= 0).all()
            if at_one_end and np.ptp(blank.sum(axis=1)) > 1:
                return "end or begin in runs of one value"
    return ""


# In saved sequences


def _array_in(value: Any) -> Any:
    return value.values if isinstance(value, Table) else value


def take_padding_mask(named: dict[str, Any], name: str, notes: Notes) -> Any:
    """Take out the array that says which positions of the others are real, if there is one."""
    shapes = {key: tuple(getattr(_array_in(x), "shape", ())) for key, x in named.items()}
    sequences = {shape[:2] for shape in shapes.values() if len(shape) == 3}
    if shapes.get("input_ids") in sequences:
        del named["input_ids"], shapes["input_ids"]
        notes.left_out["input_ids"] = "'input_ids'"
    for key in sorted(shapes, key=lambda key: key != "attention_mask"):
        if shapes[key] not in sequences:
            continue
        x = to_numpy(_array_in(named[key]), name)
        real = x != 0
        if key != "attention_mask":
            if not (np.isin(x, (0, 1)).all() and _ends_in_runs(real)):
                continue
            # Masks have either sense. The longest example has no padding, and so shows which.
            if real.all(axis=1).any() == (~real).all(axis=1).any():
                raise InputError(
                    f"{name}/{key} looks like a mask of padding. Call it attention_mask, with 1 "
                    "at each real position, or remove it."
                )
            real = real if real.all(axis=1).any() else ~real
        del named[key]
        notes.said.append(f"without the padding that {key} marks")
        return real
    return None


def _ends_in_runs(real: np.ndarray) -> bool:
    """Whether what is not real lies all at the ends of the rows, or all at their starts."""
    return bool((real[:, 1:] <= real[:, :-1]).all() or (real[:, 1:] >= real[:, :-1]).all())


def filler_mask(x: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The real positions of examples × positions × features, if one value fills the others."""
    if x.ndim != 3 or min(x.shape[1:]) < 2:
        return None
    some = slice(min(32, x.shape[2]))
    ends = np.stack([x[:, 0, some], x[:, x.shape[1] - 1, some]], axis=1)
    pieces = np.array_split(np.arange(len(x)), min(len(x), 1 + x.size // _VALUES_AT_ONCE))
    for filler in _FILLERS:
        if _unfilled(ends, filler).all():
            continue
        real = np.concatenate([_unfilled(x[rows], filler) for rows in pieces])
        real[~real.any(axis=1)] = True  # a whole example of filler is the engine's to find
        # Units can be silent, and a picture's margins black: padding of 0 is all on one side.
        if not real.all() and (_ends_in_runs(real) or filler != 0):
            return real, filler
    return None


def _unfilled(x: np.ndarray, filler: float) -> np.ndarray:
    x = x.astype(np.float32) if x.dtype.kind == "V" else x
    return np.asarray(~(np.isnan(x) if math.isnan(filler) else x == filler).all(axis=2))


# In saved rows


def filler_rows(constant_in: np.ndarray, layers: int, fingerprints: np.ndarray) -> np.ndarray:
    """Rows of one filler value in every layer, given in how many layers each row is constant. Where
    a ReLU gives such rows by chance, they differ by layer, so nearly all must be shared."""
    everywhere = (constant_in == layers) & (constant_in > 0)
    shared = everywhere.sum() >= 0.9 * np.count_nonzero(constant_in)
    few = len(np.unique(fingerprints[everywhere])) <= _MOST_FILLERS
    return np.asarray(everywhere & (shared and few and np.sum(~everywhere) > 1))


def filler_outputs(
    outputs: Mapping[Side, Array], infos: Mapping[str, ModelInfo], ids: np.ndarray
) -> np.ndarray:
    """Rows that every subject fills with −100, as transformers' `Trainer` pads them; or whose
    scores are all 0 in every subject, as `pad_sequence` leaves them."""
    marked = {side: _is_marked(x, infos[side.subject]) for side, x in outputs.items()}
    everywhere = np.logical_and.reduce(list(marked.values()))
    for side, own in marked.items():
        if (alone := own & ~everywhere).any():
            raise InputError(
                f"Row {ids[alone].min()} of {side} is all {NO_LABEL}, as padding is, but that row "
                "of another subject is not. Pad them alike, or remove the padding from all."
            )
    if all(infos[side.subject].outputs == "scores" for side in outputs):
        everywhere |= np.logical_and.reduce([_filled_with(x, 0) for x in outputs.values()])
    return np.asarray(everywhere)


def _is_marked(x: Array, info: ModelInfo) -> np.ndarray:
    """A regressor's one value may really be −100."""
    if info.outputs != "classes":
        return _filled_with(x, NO_LABEL)
    names = list(info.classes or ())
    number = names.index(str(NO_LABEL)) if str(NO_LABEL) in names else NO_LABEL
    return to_host(x[:, 0] == number)


def _filled_with(x: Array, filler: float) -> np.ndarray:
    found = to_host(x[:, 0] == filler) & (x.shape[1] > 1)
    found[found] = (to_host(x[found]) == filler).all(axis=1)
    return np.asarray(found)
