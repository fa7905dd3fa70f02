"""Text for people at a terminal. A user's own text is shown, never interpreted."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

VERBATIM = "    "
"""It begins a paragraph that is to be copied, and so is never wrapped."""


def printable(text: str) -> str:
    """With control characters written out, so that they can steer no terminal and break no SVG."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]",
        lambda found: repr(found[0])[1:-1],
        text,
    )


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            count = seconds / size
            return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"
    return f"{seconds:.0f} s"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # one line for each row, for `grep`
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_paragraphs(paragraphs: Iterable[str]) -> None:
    """Wrapped for a terminal; one line each for anything else."""
    texts = list(map(printable, paragraphs))
    if sys.stdout.isatty():
        width = min(100, shutil.get_terminal_size().columns)
        wrap = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        texts = [text if text.startswith(VERBATIM) else wrap.fill(text) for text in texts]
    print("\n\n".join(texts))
