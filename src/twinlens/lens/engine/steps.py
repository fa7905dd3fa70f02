"""Work in steps, so that several sets of inputs can share each loading of a model."""

from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import contextmanager

from twinlens.errors import InputError
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.subjects import Subject

Steps = Generator[Collection[str], None, Outcome]
"""Before each step, it yields the subjects that must be in memory for it."""


def in_turn(works: Mapping[str, Steps], subjects: Mapping[str, Subject]) -> dict[str, Outcome]:
    """One step of each set's work, then the next of each, releasing whoever is not needed."""
    outcomes: dict[str, Outcome] = {}
    waiting: dict[str, Collection[str]] = dict.fromkeys(works, subjects)
    while waiting:
        for split, needed in list(waiting.items()):
            for name in subjects.keys() - set(needed):
                subjects[name].release()
            try:
                with naming(split):
                    waiting[split] = next(works[split])
            except StopIteration as end:
                outcomes[split] = end.value
                del waiting[split]
    return {split: outcomes[split] for split in works}


@contextmanager
def naming(split: str) -> Iterator[None]:
    """Says which set of inputs a message is about, if the sets have names."""
    try:
        yield
    except InputError as error:
        if not split:
            raise
        raise InputError(f"In the set {split!r}: {error}") from error.__cause__
