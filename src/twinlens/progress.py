"""Showing how far the work is, on standard error: a bar in a terminal, plain lines elsewhere."""

import os
import shutil
import sys
import time
from collections.abc import Callable

from twinlens.terminal import duration, printable

LINE_SECONDS = 15
QUIET_SECONDS = 3


class Lines:
    def __init__(self) -> None:
        self._title = ""
        self._began = self._shown = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._head_start: float | None = None

    def stage(self, title: str) -> None:
        self._title, self._first, self._head_start = title, None, None
        self._began = self._shown = time.monotonic()
        self._write(f"{title}...")

    def advance(self, share: float, detail: str) -> None:
        text = self._describe(share, detail)
        if share >= 1 or time.monotonic() - self._shown > LINE_SECONDS:
            self._shown = time.monotonic()
            self._write(text)

    def warn(self, text: str) -> None:
        self._write(f"Warning: {printable(text)}")

    def _describe(self, share: float, detail: str) -> str:
        """The pace counts from the first real progress, to leave out starting and compiling."""
        now = time.monotonic()
        if self._head_start is None:
            self._head_start = share
        if self._first is None and share > self._head_start:
            self._first = (now, share)
        timing = "working out the time left"
        if share >= 1:
            timing = f"took {duration(now - self._began)}"
        elif self._first and share > self._first[1] and now - self._first[0] > 5:
            pace = (now - self._first[0]) / (share - self._first[1])
            timing = f"about {duration(pace * (1 - share))} left"
        return f"{self._title}: {', '.join(filter(None, [f'{int(100 * share)}%', detail, timing]))}"

    def _write(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class Bar(Lines):
    """The same text after a bar, on one line that is written over."""

    def advance(self, share: float, detail: str) -> None:
        filled = int(20 * share)
        line = f"{'━' * filled}{'·' * (20 - filled)} {self._describe(share, detail)}"
        width = shutil.get_terminal_size().columns - 1
        print(f"\r\x1b[K{line[:width]}", end="\n" * (share >= 1), file=sys.stderr, flush=True)

    def _write(self, text: str) -> None:
        super()._write(f"\r\x1b[K{text}")


def observer() -> Lines:
    return Bar() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else Lines()


def when_slow(title: str) -> Callable[[float], None]:
    """Shows progress only once the work has gone on long enough for someone to wonder."""
    shown, began, started = observer(), time.monotonic(), False

    def advance(share: float) -> None:
        nonlocal started
        if not started and share < 1 and time.monotonic() - began > QUIET_SECONDS:
            shown.stage(title)
            started = True
        if started:
            shown.advance(share, "")

    return advance
