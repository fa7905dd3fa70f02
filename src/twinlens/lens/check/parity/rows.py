"""The rows of the table of parity."""

from collections.abc import Iterable
from typing import NamedTuple

from twinlens.errors import InputError, unknown

NAMES = (
    *("tokenizer", "chat_template", "stop_tokens", "context_length", "positions"),
    *("processor", "outputs", "padding", "shapes", "cache"),
)
SAME, DIFFERS, ALLOWED, NOT_TRIED = "same", "differs", "allowed", "not tried"
_LONGEST_QUOTE = 80


class Row(NamedTuple):
    name: str
    outcome: str
    detail: str


def read_allowed(allow: str | Iterable[str] | None) -> frozenset[str]:
    if not isinstance(allow, str | Iterable | None):
        raise InputError(f"allow takes names, such as ['stop_tokens']; found {allow!r}.")
    names = [allow] if isinstance(allow, str) else list(allow or ())
    for name in names:
        if name not in NAMES:
            raise unknown("difference to allow:", name, NAMES)
    return frozenset(names)


def merged(rows: Iterable[Row], allowed: frozenset[str]) -> list[Row]:
    """One row for each name: the gravest among those of all the sets of inputs."""
    gravest: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (DIFFERS, SAME, NOT_TRIED).index(row.outcome)):
        accepted = row.outcome == DIFFERS and row.name in allowed
        gravest.setdefault(row.name, row._replace(outcome=ALLOWED) if accepted else row)
    return [gravest[name] for name in NAMES if name in gravest]


def shown(text: str) -> str:
    """With its spaces and line breaks visible, since those are often what differs."""
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…")
