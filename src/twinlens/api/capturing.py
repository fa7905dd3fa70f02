"""`subject`, which says how to read a model or a file, and `capture`, which keeps what it gives."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import psutil

from twinlens.api.opening import is_checkpoint, open_subjects
from twinlens.errors import InputError, ScoreWarning, unknown
from twinlens.lens.engine.budget import BATCH_ROWS
from twinlens.lens.sources.arrays import Captured
from twinlens.lens.sources.files.dialect import Saved
from twinlens.lens.sources.pooling import Pool
from twinlens.lens.sources.source import Shared, Source, as_source
from twinlens.lens.subjects import LOGITS
from twinlens.support.sizes import in_bytes

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def subject(
    source: Any,
    *,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    mask: Callable[[Any], Any] | str | None = None,
    feature_axis: int | None = None,
    tokenizer: Any = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Source:
    """Anything that `compare` takes, with options for reading it. Nothing is opened yet.

    Args:
        source: A PyTorch module, `"hf:NAME"`, a path, a checkpoint or arrays.
        layers: Names or patterns, in which `*` stands for one part of a dotted name and `**` for
            any number. By default a module's blocks, or a Hugging Face model's hidden states.
        pool: How positions become rows: `"mean"`, `"first"`, `"last"` or `"flatten"` for one row
            an example, or `"positions"` for a row each.
        forward: `forward(module, batch)`, for a batch that the module cannot take as it is.
        mask: A key of the batch, or `mask(batch)`: examples × positions, true where not padding.
            By default the batch's `attention_mask`.
        feature_axis: Which axis of a module's activations holds the features, if not the usual.
        tokenizer: For a Hugging Face model that was not saved with one.
        delimiter, decimal, header: How a delimited text file was saved, if that is ambiguous.
        encoding: Of a text file that is not UTF-8 and has no byte-order mark, such as `"cp1251"`.
    """
    if pool not in (None, *get_args(Pool)):
        raise unknown("pool", pool, get_args(Pool))
    delimiter = _DELIMITER_NAMES.get(delimiter or "", delimiter)
    if len(delimiter or " ") != 1 or decimal not in (None, ".", ","):
        raise InputError("A delimiter is one character, 'tab' or 'space'; decimal is '.' or ','.")
    saved = Saved(delimiter, decimal, header, encoding)
    patterns = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    own = Source(
        source.value if isinstance(source, Source) else source,
        layers=None if layers is None else tuple(map(str, patterns)),
        pool=pool,
        forward=forward,
        mask=mask,
        feature_axis=feature_axis,
        tokenizer=tokenizer,
        saved=None if saved == Saved() else saved,
    )
    return as_source(own, source) if isinstance(source, Source) else own


def capture(
    subject: Any,
    inputs: Any = None,
    *,
    column: str | None = None,
    drop_first: bool = False,
    encoding: str | None = None,
) -> Captured:
    """A subject's activations, as the mapping of arrays that `compare` accepts.

    Each is rows × features, with the rows in the order of the inputs. The result's `groups` gives
    each row's example, `labels` its class if that is known, and `scored` marks the rows whose
    `logits` count; pooled rows have no `logits` if the model predicts at every position. A study's
    checkpoint also gives `layerN.attention`, as rows × heads × positions
    in the row's own sentence. `compare` explains the other arguments.
    """
    source = as_source(subject, Source(None))
    shared = Shared(inputs, column, drop_first=drop_first, encoding=encoding)
    opened = open_subjects({"the subject": source}, shared)
    for text in opened.warnings:
        warnings.warn(text, ScoreWarning, stacklevel=2)
    model: Any
    (model,), rows = opened.subjects.values(), opened.inputs
    same_rows = opened.outputs is None and not model.output_fault
    names = [name for name in model.widths if name != LOGITS or same_rows]

    batches, pieces, room = [], [], psutil.virtual_memory().available / 3
    for batch in rows.batches(BATCH_ROWS // 8):
        pieces.append(dict(model.read(batch, names)))
        if is_checkpoint(source.value):
            pieces[-1] |= model.attention(batch.content, rows.longest)  # type: ignore[attr-defined]
        batches.append(replace(batch, content=None))
        room -= (size := sum(array.nbytes for array in pieces[-1].values()))
        to_come = rows.rows - sum(len(each.ids) for each in batches) if rows.can_skip else 0
        if size * to_come / len(batch.ids) > room:  # a stream's length is not known beforehand
            raise InputError(
                f"Capturing all this needs more memory than is free ({in_bytes(size)} for "
                f"{len(batch.ids):,} rows). Choose fewer layers or inputs, pool them, or pass "
                "the model to compare, which keeps nothing."
            )

    order = np.argsort(np.concatenate([batch.ids for batch in batches]))
    captured = Captured()
    captured._shuffle = getattr(rows, "shuffle", None)
    for name in list(pieces[0]):
        captured[name] = np.concatenate([piece.pop(name) for piece in pieces])[order]
    for field in ("groups", "labels", "scored"):
        if all(getattr(batch, field) is not None for batch in batches):
            setattr(captured, field, np.concatenate([getattr(b, field) for b in batches])[order])
    return captured
