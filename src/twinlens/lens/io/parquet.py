"""A Parquet file as a table. It says which columns are its index, and that is believed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.components import UNNAMED
from twinlens.lens.io.binary_readers import FileOptions, Named
from twinlens.lens.io.features import ALL, ColumnChoice, Table, table_of_words
from twinlens.lens.io.ids import names_an_id
from twinlens.lens.io.memmap import check_unpacked, mapped
from twinlens.support.extras import require


def read_parquet(path: Path, options: FileOptions) -> Named:
    choice, parquet = options.columns, require("pyarrow.parquet", "formats", path)
    with parquet.ParquetFile(path, arrow_extensions_enabled=False) as file:
        schema = file.schema_arrow
        if options.predictions:
            check_unpacked(path, 8 * file.metadata.num_rows * len(schema))
            return {UNNAMED: table_of_words(file.read().to_pandas())}
        declared = (schema.pandas_metadata or {}).get("index_columns", [])
        features = [x.name for x in schema if x.name not in declared and _is_feature(x, choice)]
        if not features:
            raise InputError(f"No column of {path} is a feature. Save its activations as numbers.")
        check_unpacked(path, 8 * file.metadata.num_rows * len(features))
        first = next(file.iter_batches(1, columns=features), None)
        widths = [np.size(column[0].as_py()) for column in first.columns] if first else []
        values = mapped(_pieces(file.iter_batches(4096, columns=features), widths, path), path)
        rest = [x for x in schema if x.name not in features]
        plain = [x.name for x in rest if not x.type.num_fields]
        frame = file.read(plain, use_pandas_metadata=True).to_pandas()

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
    beside = table_of_words(frame.reset_index([x for x in frame.index.names if x in choice.names]))
    others = {**{x.name: [] for x in rest if x.type.num_fields}, **beside.others}
    return {UNNAMED: Table(values, names, not lists, others, beside.index, lists)}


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


def _pieces(batches: Iterable[Any], widths: list[int], path: Path) -> Iterator[np.ndarray]:
    for batch in batches:
        blocks = []
        for column, width in zip(batch.columns, widths, strict=True):
            if _is_list(column) and column.value_lengths().unique().to_pylist() != [width]:
                raise InputError(f"The lists in {path} differ in length. Pool or pad them.")
            flat = column.flatten() if _is_list(column) else column
            blocks.append(np.asarray(flat.to_numpy(False), float).reshape(len(column), width))
        yield np.hstack(blocks)
