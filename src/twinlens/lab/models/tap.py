"""The one opening through which a model's insides are seen or changed.

Every named activation passes through `x = tap(name, x)`. To record is to keep `x`; to patch is to
return something else; training's tap does nothing, or dropout.
"""

from collections.abc import Callable

from jax import Array

Tap = Callable[[str, Array], Array]


def untapped(name: str, x: Array) -> Array:
    return x


def is_attention(name: str) -> bool:
    return name.endswith("attention")


def within(prefix: str, tap: Tap) -> Tap:
    """The tap that a part of the model uses: its names gain `prefix`, as in `layer2.key`."""
    return tap if tap is untapped else lambda name, x: tap(prefix + name, x)


class Recorder(dict[str, Array]):
    """A tap that keeps everything, in the order of the forward pass."""

    def __call__(self, name: str, x: Array) -> Array:
        self[name] = x
        return x
