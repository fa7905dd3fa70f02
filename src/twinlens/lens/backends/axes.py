"""Which axes of a model's array are its examples, its positions and its features.

Shapes alone cannot say: 24 × 7 × 7 and 7 × 7 × 24 are both feature maps. So the model is tried on
fewer examples, and on smaller ones, to see which axes follow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from twinlens.errors import InputError
from twinlens.lens.backends.base import Backend, Layered
from twinlens.lens.backends.batches import changed, columns_of
from twinlens.lens.backends.layout import Layout
from twinlens.lens.components import Shape
from twinlens.lens.source import Source


class Undeclared(NamedTuple):
    """A model whose components are not known."""

    name: str
    source: Source
    backend: Backend


class Tried(NamedTuple):
    """An array's shape in one trial, and the size of that trial's batch."""

    shape: Shape
    examples: int
    length: int | None
    """How many tokens each example had, if they were sequences."""


def find_layout(
    model: Undeclared,
    name: str,
    usual: Tried,
    fewer: Tried | None,
    smaller: Tried | None,
    *,
    masked: bool,
) -> Layout | None:
    """None if it has no axis of examples, as a table of positions has not."""
    trials = [each for each in (usual, fewer) if each and len(each.shape) == len(usual.shape)]
    folded = len(trials) == 2 and all(
        each.length and each.length > 1 and each.shape[:1] == (each.examples * each.length,)
        for each in trials
    )
    if folded:
        return Layout(0, (1,), tuple(range(2, len(usual.shape) + 1)), folded=True)
    candidates = range(len(usual.shape)) if fewer else range(min(1, len(usual.shape)))
    found = [a for a in candidates if all(each.shape[a] == each.examples for each in trials)]
    if len(found) != 1:
        return None
    rest = tuple(axis for axis in range(len(usual.shape)) if axis != found[0])

    shrunk: Shape = ()
    if smaller and len(smaller.shape) == len(usual.shape):
        shrunk = tuple(axis for axis in rest if smaller.shape[axis] != usual.shape[axis])
    if len(rest) < 2:
        # A flattened map shrinks too, but only a score for each token follows the mask.
        each_token = masked and smaller and shrunk and smaller.shape[rest[0]] == smaller.length
        return Layout(found[0], rest, ()) if each_token else Layout(found[0], (), rest)
    # The axes that stay are the features if only one does, or if the rest are tokens or come first.
    shown = len(shrunk) == len(rest) - 1 or bool(usual.length) or rest[0] in shrunk
    presumed = False
    if (axis := model.source.feature_axis) is not None:
        if not -len(rest) <= axis <= len(rest) or not axis:
            raise InputError(
                f"{model.name}/{name} has shape {usual.shape}, so feature_axis cannot be {axis}."
            )
        features: Shape = (rest[axis - 1 if axis > 0 else axis],)
    elif shrunk and shrunk != rest and shown:
        features = tuple(axis for axis in rest if axis not in shrunk)
    else:
        features, presumed = (_presumed(model, name, rest, usual.shape),), True
    positions = tuple(axis for axis in rest if axis not in features)
    return Layout(found[0], positions, features, presumed=presumed)


def _presumed(model: Undeclared, name: str, axes: Shape, shape: Shape) -> int:
    """The axis of features where no trial shows it: by the kind of layer."""
    first, last = axes[0], axes[-1]
    if model.source.pool == "flatten":
        return first if len(axes) > 2 else last
    channels_first = False if len(shape) == 3 else None
    if isinstance(model.backend, Layered):
        channels_first = model.backend.channels_first(name, len(shape))
    if channels_first is not None:
        return first if channels_first else last
    if len(axes) > 2 and len(wide := [axis for axis in axes if shape[axis] > 1]) == 1:
        return wide[0]  # a map of one position
    raise InputError(
        f"{model.name}/{name} has shape {shape}, and the model takes no other size of input that "
        "would show which axis holds its features. Pass feature_axis=1 or -1 to twinlens.subject."
    )


def try_halved(
    shapes_of: Callable[[Any], dict[str, Shape]], batch: Any
) -> tuple[Any, dict[str, Shape]]:
    """The way of halving that the model gets furthest with. Two equally good show nothing."""
    tried = [(each, shapes_of(each)) for each in _halved(batch)]
    tried.sort(key=lambda each: -len(each[1]))
    tie = len(tried) > 1 and len(tried[0][1]) == len(tried[1][1])
    return (None, {}) if tie or not tried else tried[0]


def _halved(batch: Any) -> list[Any]:
    """The batch with half its positions, once for each place that its channels could be in."""
    first = max(columns_of(batch), key=lambda column: getattr(column, "ndim", 0))
    shape = tuple(getattr(first, "shape", ()))
    axes = range(1, len(shape))
    choices = [axes] if len(shape) == 2 else [axes[1:], axes[:-1]]

    def halve(column: Any, which: range) -> Any:
        own = tuple(getattr(column, "shape", ()))
        fits = [a in which and a < len(own) and own[a] == shape[a] for a in range(len(own))]
        kept = tuple(
            slice((size + 1) // 2 if fit else None) for size, fit in zip(own, fits, strict=True)
        )
        return getattr(column, "iloc", column)[kept] if own else column

    return [changed(batch, partial(halve, which=which)) for which in choices if which]
