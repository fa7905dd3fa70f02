"""Showing how far the work is, on standard error: a bar in a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from twinlens.support.terminal import duration, printable

LINE_SECONDS = 15
QUIET_SECONDS = 3


class Observer:
    """Writes plain lines, as a log needs."""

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

    def say(self, text: str) -> None:
        self._write(printable(text))

    def warn(self, text: str) -> None:
        self._write(f"Warning: {printable(text)}")

    def close(self) -> None:
        """Leave the terminal as it was found."""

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


class Bar(Observer):
    """The same text beside a bar, on one line that is written over."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=1)

    def advance(self, share: float, detail: str) -> None:
        text = self._describe(share, detail)
        if share >= 1:
            self._write(text)
            return
        self._bar.update(self._task, completed=share, description=text)
        self._bar.start()
        self._bar.refresh()

    def close(self) -> None:
        self._bar.stop()

    def _write(self, text: str) -> None:
        self.close()
        super()._write(text)


@contextmanager
def observer() -> Iterator[Observer]:
    console = Console(stderr=True)
    with closing(Bar(console) if console.is_interactive else Observer()) as shown:
        yield shown


def when_slow(shown: Observer, title: str) -> Callable[[float], None]:
    """Shows progress only once the work has gone on long enough for someone to wonder."""
    began, started = time.monotonic(), False

    def advance(share: float) -> None:
        nonlocal started
        if not started and share < 1 and time.monotonic() - began > QUIET_SECONDS:
            shown.stage(title)
            started = True
        if started:
            shown.advance(share, "")

    return advance
