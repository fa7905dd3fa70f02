"""Stopping on request: at once, or for training, as soon as the model is saved."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
"""Slurm's warning that a job is about to end arrives as SIGUSR2."""


class Stopped(BaseException):
    """A signal asked this process to stop. Like KeyboardInterrupt, it is not an error."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number


@contextmanager
def _handling(
    handler: Callable[[int], None], numbers: Sequence[int] = STOP_SIGNALS
) -> Iterator[None]:
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def stoppable(numbers: Sequence[int] = STOP_SIGNALS) -> Iterator[None]:
    """Raise `Stopped` on a signal."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handling(stop, numbers):
        yield


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Only set the event on a signal, and raise `Stopped` on the way out."""
    asked = threading.Event()
    with _handling(lambda _: asked.set()):
        yield asked
    if asked.is_set():
        raise Stopped
