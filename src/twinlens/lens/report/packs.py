"""The rows of a page's views, compressed into packs. `web/packs.js` reads them.

A pack is deflated, and written in base 64. It holds one line of JSON, and then the bytes of its
columns of floats. The line gives the number of rows, and each column in one of these forms:

- `cells`: its values, or just one if they are all the same;
- `start`: where its floats begin among the bytes. If the column was rounded, these are whole
  numbers of its last decimal place. A baseline's are counted from 0, and it gives its `decimals`.
  Those of an interval's end are counted `from_score`, and have as many decimals as their row says.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

MOST_EXACT_ROWS = 350_000
"""A score, its interval and its baseline take 35 characters or more, however they are compressed.
A page with more rows than this would pass 15 MB, so it keeps every digit only of its scores."""
BASELINE_DECIMALS = 3
_ROWS_IN_A_PACK = 8_000
"""Enough to compress well, and few enough to unpack at each change of a menu."""


def packed(
    rows: pd.DataFrame, views: Sequence[np.ndarray], *, exact: bool
) -> tuple[list[str], list[tuple[int, int, int]]]:
    """The packs, and where each view lies: its pack's number, its first row and its length.

    `views` has the positions of each view's rows. Unless `exact`, the intervals and baselines of
    scores keep only the decimals that a tooltip shows.
    """
    batches: list[list[np.ndarray]] = []
    places, filled = [], 0
    for view in views:
        if not batches or filled + len(view) > _ROWS_IN_A_PACK:
            batches.append([])
            filled = 0
        batches[-1].append(view)
        places.append((len(batches) - 1, filled, len(view)))
        filled += len(view)
    return [_pack(rows.iloc[np.concatenate(batch)], exact) for batch in batches], places


def _pack(rows: pd.DataFrame, exact: bool) -> str:
    rounded = {} if exact or "decimals" not in rows else _rounded(rows)
    columns: dict[str, Mapping[str, Any]] = {}
    planes: list[bytes] = []
    for name in rows.columns:
        cells = rows[name].to_numpy()
        if name in rounded or cells.dtype.kind == "f":
            cells, form = rounded.get(name, (cells, {}))
            columns[name] = {"start": len(planes) * len(rows), **form}
            planes += _byte_planes(cells)
        else:
            values = np.where(pd.notna(cells), cells, np.array(None)).tolist()
            columns[name] = {"cells": values[:1] if len(set(values)) == 1 else values}

    line = json.dumps({"length": len(rows), "columns": columns}, separators=(",", ":")) + "\n"
    deflater = zlib.compressobj(strategy=zlib.Z_FILTERED)
    # Each section starts a block, and so gets a Huffman code that suits it.
    blocks = [
        deflater.compress(section) + deflater.flush(zlib.Z_BLOCK)
        for section in (line.encode(), *planes)
    ]
    return base64.b64encode(b"".join(blocks) + deflater.flush()).decode()


def _byte_planes(floats: np.ndarray) -> list[bytes]:
    """Every float's first byte, then every second byte, and so on, as HDF5's shuffle filter does.
    The signs and exponents then lie together, and compress well."""
    by_float = floats.astype("<f8").view(np.uint8).reshape(-1, 8)
    return [plane.tobytes() for plane in by_float.T]


def _rounded(scores: pd.DataFrame) -> dict[str, tuple[np.ndarray, dict[str, Any]]]:
    """Intervals and baselines as small whole numbers, each with what is needed to read it back."""
    scale = 10.0 ** scores["decimals"].to_numpy()
    origin = np.floor(scores["value"].fillna(0).to_numpy(float) * scale)
    low, high = (np.rint(scores[end].to_numpy(float) * scale) - origin for end in ("low", "high"))
    baselines = np.rint(scores["floor"].to_numpy(float) * 10**BASELINE_DECIMALS)
    return {
        "low": (low, {"from_score": True}),
        "high": (high, {"from_score": True}),
        "floor": (baselines, {"decimals": BASELINE_DECIMALS}),
    }
