"""A Parquet file as a table. It says which columns are its index, and that is believed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.sources.features import ALL, ColumnChoice, Table, joined_ids, table_of_words
from twinlens.lens.sources.files.binary_readers import FileOptions, Named
from twinlens.lens.sources.files.memmap import check_unpacked, mapped
from twinlens.lens.sources.ids import as_index, counts_up, names_an_id
from twinlens.lens.subjects import UNNAMED
from twinlens.support.extras import require


def read_parquet(path: Path, options: FileOptions) -> Named:
    choice, parquet = options.columns, require("pyarrow.parquet", "formats", path)
    with parquet.ParquetFile(path, arrow_extensions_enabled=False) as file:
        schema = file.schema_arrow
        if options.predictions:
            check_unpacked(path, 8 * file.metadata.num_rows * len(schema))
            return {UNNAMED: table_of_words(file.read().to_pandas())}
        declared = (schema.pandas_metadata or {}).get("index_columns", [])
        levels = [each for each in declared if each in schema.names and each not in choice.names]
        features = [
            each.name for each in schema if each.name not in levels and _is_feature(each, choice)
        ]
        if not features:
            raise InputError(f"No column of {path} is a feature. Save its activations as numbers.")
        check_unpacked(path, 8 * file.metadata.num_rows * len(features))
        first = next(file.iter_batches(1, columns=features), None)
        widths = [_width(column) for column in first.columns] if first else []
        values = mapped(_pieces(file.iter_batches(4096, columns=features), widths, path), path)
        others: dict[str, list[Any]] = {name: [] for name in schema.names if name not in features}
        for name in others:
            if name not in choice.ignored and not schema.field(name).type.num_fields:
                others[name] = file.read([name]).column(0).to_pylist()

    lists = [name for name in features if _is_list(schema.field(name))]
    if len(lists) > 1 and ALL not in choice.features and not set(lists) <= set(choice.features):
        raise InputError(
            f"{path} has several columns of lists ({listing(lists)}). Leave all but one out with "
            "--ignore-column, or name each with --feature-column to score them as one layer."
        )
    names = [
        f"{name}[{number}]" if name in lists else name
        for name, width in zip(features, widths, strict=False)
        for number in range(width)
    ]
    index = _index([others.pop(level) for level in levels], declared, len(values))
    return {UNNAMED: Table(values, names, not lists, others, index, lists)}


def _is_list(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def _is_feature(column: Any, choice: ColumnChoice) -> bool:
    from pyarrow import types

    kind = column.type.value_type if _is_list(column) else column.type
    whole = types.is_integer(kind)
    if not (whole or types.is_floating(kind) or types.is_boolean(kind)):
        return False
    if column.name in choice.names:
        return column.name in choice.features
    return not (whole and (names_an_id(column.name) or column.name == "attention_mask"))


def _width(column: Any) -> int:
    """How many numbers it holds in a row."""
    return len(column[0].as_py() or ()) if _is_list(column) else 1


def _pieces(batches: Iterable[Any], widths: list[int], path: Path) -> Iterator[np.ndarray]:
    for batch in batches:
        blocks = []
        for column, width in zip(batch.columns, widths, strict=True):
            if _is_list(column) and column.value_lengths().unique().to_pylist() != [width]:
                raise InputError(f"The lists in {path} differ in length. Pool or pad them.")
            flat = column.flatten() if _is_list(column) else column
            blocks.append(np.asarray(flat.to_numpy(False), float).reshape(len(column), width))
        yield np.hstack(blocks)


def _index(levels: list[list[Any]], declared: list[Any], rows: int) -> "pd.Index[Any] | None":
    """pandas stores a range of numbers as its three parameters, and not as a column."""
    if levels:
        return joined_ids(levels) if len(levels) > 1 else as_index(levels[0])
    for each in declared:
        if isinstance(each, dict) and each["kind"] == "range":
            numbers = pd.Index(np.arange(rows) * each["step"] + each["start"])
            return None if counts_up(numbers) else numbers
    return None
