"""What the table says beside a score. A note is a code with its details, and is worded last."""

from collections.abc import Iterable
from typing import Any

WORDING = {
    "undefined": "{reason}",
    "own": "{text}",  # from the measure itself, or from its kind
    "sampled": "on a sample of {rows:,} of the {of:,} rows",
    "no interval": "no interval: {reason}",
    "no p-value": "no p-value: {reason}",
    "tested on fewer": "tested on {rows:,} of the {of:,} rows, where it is {value:.3g}",
}


class Note:
    def __init__(self, code: str, **details: Any) -> None:
        self.code, self.details = code, details

    def __str__(self) -> str:
        return WORDING[self.code].format(**self.details)


def worded(notes: Iterable[Note]) -> str:
    return "; ".join(map(str, notes))
