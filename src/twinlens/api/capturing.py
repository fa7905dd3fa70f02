"""`subject`, which says how to read a model or a file, and `capture`, which keeps what it gives."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, get_args

import numpy as np
import psutil

from twinlens.api.open_subjects import open_subjects
from twinlens.errors import InputError, ScoreWarning, unknown
from twinlens.lens.components import LOGITS, Outputs, TableKind
from twinlens.lens.io.captured import SCORED, Captured
from twinlens.lens.io.dialect import TextOptions
from twinlens.lens.io.features import ColumnChoice
from twinlens.lens.notes import condense, reading
from twinlens.lens.pooling import Pool, joined_with_zeros
from twinlens.lens.row_index import Batch, Inputs
from twinlens.lens.source import CacheType, Shared, Source, as_source
from twinlens.lens.sources import editing
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.subjects import Subject
from twinlens.support.memory import explaining_lack_of_memory
from twinlens.support.sizes import in_bytes

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_Columns = str | int | Sequence[str | int] | None


def names_of(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(dict.fromkeys(map(str, given if several else [given])))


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
    id_column: _Columns = None,
    ignore_column: _Columns = None,
    feature_column: _Columns = None,
    outputs: Outputs | None = None,
    prefix: str | None = None,
    kind: TableKind | None = None,
    dtype: Any = None,
    device: Any = None,
    batch_size: int | None = None,
    corpus_prefix: str | None = None,
    cache_type: CacheType | None = None,
) -> Source:
    """Anything that `compare` takes, with options for reading it. Nothing is opened yet.

    Args:
        source: A PyTorch module, `"hf:NAME"`, the path of arrays or of an ONNX or GGUF model, a
            checkpoint or arrays; or a function from a batch to an array, or to a nested
            dictionary of arrays.
        layers: Names or patterns, in which `*` stands for one part of a dotted name and `**` for
            any number, and `hidden.-1` is the last. By default a module's blocks, or a Hugging Face
            model's hidden states, and the `embedding` of a sentence-transformers model.
        pool: How positions become rows: `"mean"`, `"first"`, `"last"` or `"flatten"` for one row
            an example, `"positions"` for a row each, or `"words"` for a word's mean each.
        forward: `forward(module, batch)`, for a batch that the module cannot take as it is.
        mask: A key of the batch, or `mask(batch)`: examples × positions, true where not padding.
            By default the batch's `attention_mask`.
        feature_axis: Which axis of a module's activations holds the features, if not the usual.
        tokenizer: For a Hugging Face model that was not saved with one.
        delimiter, decimal, header: How a delimited text file was saved, if that is ambiguous.
        encoding: Of a text file that is not UTF-8 and has no byte-order mark, such as `"cp1251"`.
        id_column, ignore_column, feature_column: A table's columns that identify its rows, that
            are left out, and that are scored whatever they look like. Each is a name or a list of
            them; a column without a name has its number, from 0.
        outputs: What its `logits` are: `"scores"` for each class, as by default; the predicted
            `"classes"`; or a regressor's `"values"`. A subject that is a single array, or returns
            one, is then its outputs.
        prefix: Put before each text, such as `"query: "`. It is read but not scored.
        kind: For arrays that are not activations, but tables of `"distances"` between the items,
            square or as SciPy's condensed vector; or of their inner products, `"gram"`.
        dtype, device: For a PyTorch model, such as `"bfloat16"` and `"cuda:1"`. A module is copied
            first. One that is named loads by default in float32, on a GPU if there is one.
        batch_size: The most examples in one call of the model.
        corpus_prefix: In place of `prefix` for the corpus of a `check`, such as `"passage: "`.
        cache_type: For a GGUF file, the type of its cached keys and values, such as `"q8_0"`. By
            default `"f16"`.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> sequences = np.random.default_rng(0).standard_normal((100, 12, 8))
        >>> tl.capture(tl.subject({"layer": sequences}, pool="mean"))["layer"].shape
        (100, 8)
    """
    if pool not in (None, *get_args(Pool)):
        raise unknown("pool", pool, get_args(Pool))
    if outputs not in (None, *get_args(Outputs)):
        raise unknown("kind of outputs", outputs, get_args(Outputs))
    if kind not in (None, *get_args(TableKind)):
        raise unknown("kind of table", kind, get_args(TableKind))
    if cache_type not in (None, *get_args(CacheType)):
        raise unknown("cache type", cache_type, get_args(CacheType))
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise InputError(f"batch_size must be a whole number, at least 1; found {batch_size!r}.")
    delimiter = _DELIMITER_NAMES.get(delimiter or "", delimiter)
    if len(delimiter or " ") != 1 or decimal not in (None, ".", ","):
        raise InputError("A delimiter is one character, 'tab' or 'space'; decimal is '.' or ','.")
    saved = TextOptions(delimiter, decimal, header)
    columns = ColumnChoice(*map(names_of, (id_column, ignore_column, feature_column)))
    if twice := [name for name in columns.names if columns.names.count(name) > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Give it one.")
    own = Source(
        source.value if isinstance(source, Source) else source,
        layers=None if layers is None else names_of(layers),
        pool=pool,
        forward=forward,
        mask=mask,
        feature_axis=feature_axis,
        tokenizer=tokenizer,
        saved=None if saved == TextOptions() else saved,
        encoding=encoding,
        columns=columns if columns.names else None,
        outputs=outputs,
        prefix=prefix,
        kind=kind,
        dtype=dtype,
        device=device,
        batch_size=batch_size,
        corpus_prefix=corpus_prefix,
        cache_type=cache_type,
    )
    return as_source(own, source) if isinstance(source, Source) else own


@explaining_lack_of_memory()
def capture(
    subject: Any,
    inputs: Any = None,
    *,
    edit: Mapping[str, Any] | None = None,
    column: str | None = None,
    drop_first: bool | None = None,
    encoding: str | None = None,
) -> Captured:
    """A subject's activations, as the mapping of arrays that `compare` accepts.

    Each is rows × features, with the rows in the order of the inputs. The result's `groups` gives
    each row's example, `labels` its class if that is known, `scored` the rows whose `logits` count,
    and `reading` how it was read. If some `logits` do not count, `scored` is among the arrays too,
    so that it is saved with them. Pooled rows have no `logits` if the model predicts at every
    position. A study's checkpoint also gives `layerN.attention`, as rows × heads × positions in the
    row's own sentence. `compare` explains the other arguments.

    Args:
        edit: By a layer's name or pattern, what the model goes on with in its place: `"zero"`; its
            `"mean"` over the inputs; an array, of one vector or of rows × features; or a function,
            which is given all its rows and returns new ones. Those rows are the positions that are
            not padding, before any pooling. [Editing activations](editing.md) has the rules.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> def network(batch):
        ...     return {"relu": batch.clip(0), "logits": batch[:, :3]}
        >>> {name: rows.shape for name, rows in tl.capture(network, x).items()}
        {'relu': (500, 8), 'logits': (500, 3)}
    """
    source, edits = as_source(subject, Source(None, encoding=encoding)), editing.checked_edits(edit)
    if edits and source.layers is not None:
        source = replace(source, layers=names_of([*source.layers, *edits]))
    if source.kind:
        raise InputError("A table has no activations to capture. Pass it to compare as it is.")
    shared = Shared(inputs, column, drop_first=drop_first, every_row=True).with_files(encoding)
    opened = open_subjects({"the subject": source}, shared)
    (model,), rows = opened.subjects.values(), opened.inputs
    apart = isinstance(model, ModelSubject) and model.outputs_apart
    names = [x for x in model.widths if x != LOGITS or not (apart or model.info.output_fault)]

    batches, pieces, room = [], [], psutil.virtual_memory().available / 3
    done = 0
    for batch, found in _read(model, rows, [*names, *model.info.attention_layers], edits):
        pieces.append({name: to_host(x[:]) for name, x in found.items()})
        batches.append(batch[:])
        done += len(batch)
        room -= (size := sum(array.nbytes for array in pieces[-1].values()))
        to_come = max(0, rows.rows - done)
        if size * to_come > room * len(batch):
            raise InputError(
                f"Capturing all this needs more memory than is free ({in_bytes(size)} for "
                f"{len(batch.ids):,} rows). Choose fewer layers or inputs, pool them, or pass "
                "the model to compare, which uses the disk."
            )

    opened.after_running()
    order = np.argsort(np.concatenate([batch.ids for batch in batches]))
    captured = Captured()
    captured._shuffle = getattr(rows, "shuffle", None)
    for name in list(pieces[0]):
        captured[name] = joined_with_zeros([piece.pop(name) for piece in pieces])[order]
    for field in ("groups", "labels", "scored"):
        if all(getattr(batch, field) is not None for batch in batches):
            setattr(captured, field, np.concatenate([getattr(b, field) for b in batches])[order])
    if all(batch.positions is not None for batch in batches):
        captured._positions = np.concatenate([batch.positions for batch in batches])[order]
        if (first := opened.first_scored) is not None:
            captured._after_opening = captured._positions >= first
    if LOGITS in names:
        captured._classes, captured._declares_classes = (
            model.info.classes,
            model.info.declares_classes,
        )
        captured._outputs = None if model.outputs == "scores" else model.outputs
        if model.outputs == "classes" or model.info.declares_classes:
            _name_classes(captured, model.info.classes or ())
        captured._first_predictions_apart = opened.first_predictions_apart
        marks = [x for x in (captured.scored, captured._after_opening) if x is not None]
        if not np.all(marks):
            captured[SCORED] = captured.scored = np.logical_and.reduce(marks)
    captured.follow_arrays()
    captured.reading = reading(
        len(order), {name: model.widths[name] for name in names}, model.notes
    )
    for text in condense(opened.noticed):
        warnings.warn(text, ScoreWarning, stacklevel=2)
    return captured


def _read(
    model: Subject, rows: Inputs, names: Sequence[str], edits: Mapping[str, editing.Change]
) -> Iterator[tuple[Batch, Mapping[str, Array]]]:
    batches = filter(len, rows.batches())  # a record has layers for only some of its inputs
    if not edits:
        return ((batch, model.read(batch, names)) for batch in batches)
    changes = editing.by_layer(model, edits)
    model.notes.said.extend(editing.described(changes))
    kept = list(batches)  # there are several passes, and a loader may shuffle or be used up
    return zip(kept, editing.read_edited(model, kept, names, changes), strict=True)


def _name_classes(captured: Captured, classes: Sequence[str]) -> None:
    """Their numbers would mean nothing to another comparison."""
    names = np.array([int(name) if name.lstrip("-").isdecimal() else name for name in classes])
    if captured._outputs == "classes":
        captured[LOGITS] = names[captured[LOGITS][:, 0]]
    if captured.labels is not None:
        captured.labels = names[captured.labels]
