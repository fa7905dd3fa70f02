"""What `score`, `compare` and `check` share: their settings, their progress and their record."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from twinlens.api.provenance import origin
from twinlens.errors import InputError
from twinlens.lens.declarations import Choice, declarations
from twinlens.lens.engine.budget import Progress, unwatched
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.notes import condense_sets, reading
from twinlens.lens.pipeline import Stages
from twinlens.lens.source import Source
from twinlens.lens.subjects import Opened, layers_of
from twinlens.support.progress import observer, when_slow


def check_settings(sample: int, seed: int) -> None:
    for name, value, least in (("sample", sample, 3), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"{name} must be a whole number, at least {least}; found {value!r}.")


def check_labels(choices: Sequence[Choice], labelled: bool) -> None:
    for choice in choices:
        if choice.measure.needs_labels and not labelled:
            raise InputError(
                f"{choice.label} needs true classes. Pass labels: one for each example, of "
                "subjects that make one prediction for each."
            )


@contextmanager
def watching(
    splits: Sequence[str], *, progress: bool, about: str = ""
) -> Iterator[dict[str, Stages]]:
    """For each set of inputs, who is told how far its stages are. `about` leads each title."""
    with observer() if progress else nullcontext() as shown:

        def stage(split: str, title: str) -> Progress:
            title = f"{about}: {title}" if about else title
            return (
                when_slow(shown, f"{title} on {split}" if split else title) if shown else unwatched
            )

        yield {split: partial(stage, split) for split in splits}


def about(
    sources: Mapping[str, Source],
    opened: Mapping[str, Opened],
    outcomes: Mapping[str, Outcome],
    choices: Sequence[Choice],
    seed: int,
) -> dict[str, Any]:
    """What `run.json` holds of a comparison."""
    subjects, readings = next(iter(opened.values())).subjects, {}
    for split, own in opened.items():
        for name, each in own.subjects.items():
            settled = [phrase for whose, phrase in outcomes[split].said if whose in (None, name)]
            notes = replace(each.notes, said=[*each.notes.said, *settled])
            line = reading(own.inputs.rows, each.widths, notes)
            readings[f"{name} on {split}" if split else name] = line
    return {
        "measures": declarations(choices),
        "seed": seed,
        "subjects": list(subjects),
        "layers": {name: layers_of(each) for name, each in subjects.items()},
        "warnings": condense_sets({split: each.warnings for split, each in outcomes.items()}),
        "readings": readings,
        "origins": {name: origin(source) for name, source in sources.items()},
        "texts": sum(len(own.inputs.texts or ()) for own in opened.values()),
    }
