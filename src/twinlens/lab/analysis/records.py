"""What is stored of one model's analysis."""

from collections.abc import Iterable
from typing import Any

Records = dict[str, list[dict[str, Any]]]
"""Rows for each of several tables."""


def merged(parts: Iterable[Records]) -> Records:
    whole: Records = {}
    for part in parts:
        for table, rows in part.items():
            whole.setdefault(table, []).extend(rows)
    return whole
