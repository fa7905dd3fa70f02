"""Whether the candidate's processor makes the reference's pixels or audio features."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from twinlens.errors import InputError, first_line, joined
from twinlens.lens.backends.base import Preprocessing, ReadingAudio
from twinlens.lens.backends.batches import first_part, is_raw, is_texts
from twinlens.lens.check.parity import probes
from twinlens.lens.check.parity.rows import DIFFERS, NOT_TRIED, SAME, Row
from twinlens.lens.inputs.lending import own_or_lack
from twinlens.lens.inputs.models import Model
from twinlens.lens.io.images import open_image
from twinlens.lens.io.numbers import to_numpy

NAME = "processor"
_IMAGES = 3
_ROUNDING = 0.02
"""Of the values' spread. Two libraries' resizing can differ by a level in 255 at any pixel."""


def processor_rows(reference: Model, candidate: Model) -> Iterator[Row]:
    if ours := _image_processor(reference):
        given = first_part(reference.first_examples)
        images = given if is_raw(given) and not is_texts(given) else []
        pictures = {f"example {n}": open_image(image) for n, image in enumerate(images[:_IMAGES])}
        pictures["a built-in picture"] = probes.picture()
        yield _row(ours, _image_processor(candidate), candidate, pictures, {})
    elif ours := _audio_processor(reference):
        rate = ours.sampling_rate
        sounds = {"a built-in sound": probes.sound(rate)}
        yield _row(ours, _audio_processor(candidate), candidate, sounds, {"sampling_rate": rate})


def _image_processor(model: Model) -> Any:
    reads_images = model.info.reads_images and model.info.takes == "keywords" and not model.text
    if reads_images and isinstance(model.backend, Preprocessing):
        return _own(model.backend.image_processor)
    return None


def _audio_processor(model: Model) -> Any:
    if model.info.takes == "keywords" and isinstance(model.backend, ReadingAudio):
        return _own(model.backend.audio_processor)
    return None


def _own(load: Callable[[], Any]) -> Any:
    found = own_or_lack(load)
    return None if isinstance(found, InputError) else found


def _row(
    ours: Any,
    theirs: Any,
    candidate: Model,
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Row:
    if theirs is None:
        if candidate.info.self_contained:
            return Row(NAME, DIFFERS, "it has none, and the reference has one")
        return Row(NAME, NOT_TRIED, "it has none of its own")
    for name, given in inputs.items():
        expected = ours([given], return_tensors="pt", **options)
        try:
            found = theirs([given], return_tensors="pt", **options)
        except (ValueError, TypeError, KeyError) as error:
            return Row(NAME, DIFFERS, f"on {name}, it fails: {first_line(error)}")
        for key, values in expected.items():
            if difference := _difference(key, values, found.get(key)):
                return Row(NAME, DIFFERS, f"on {name}, {difference}{_settings(ours, theirs)}")
    return Row(NAME, SAME, f"on {joined(inputs)}")


def _difference(key: str, expected: Any, found: Any) -> str:
    if found is None:
        return f"it makes no {key}"
    x, y = (to_numpy(values, key).astype(np.float64) for values in (expected, found))
    if x.shape != y.shape:
        return f"its {key} have shape {y.shape[1:]}, and the reference's {x.shape[1:]}"
    gap = float(np.sqrt(np.square(x - y).mean()))
    if gap <= _ROUNDING * max(float(x.std()), np.ptp(x) / 4):
        return ""
    return f"its {key} are off by {gap:.2g}, where the reference's have a spread of {x.std():.2g}"


def _settings(ours: Any, theirs: Any) -> str:
    """Those that differ, which are likely to be the cause."""
    expected, found = ours.to_dict(), theirs.to_dict()
    changes = [
        f"{name} is {found[name]}, not {value}"
        for name, value in expected.items()
        if name in found
        and not name.endswith(("_type", "_class"))
        and str(found[name]) != str(value)
    ]
    return f" ({'; '.join(changes[:3])})" if changes else ""
