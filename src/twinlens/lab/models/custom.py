"""A user's Equinox network, which reads one example, made to read tiles as the lab's models do."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from twinlens.errors import InputError, first_line
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.tap import Tap, is_attention, untapped
from twinlens.lab.models.tile import Tile
from twinlens.support.imports import imported

RESERVED = ("logits", "scores")


class Adapted(eqx.Module):
    """Each row of its tiles holds one example, with padding after it."""

    weights: Any
    """The network, with None in place of whatever is not an array."""
    rest: tuple[Any, ...] = eqx.field(static=True)
    layout: Any = eqx.field(static=True)

    @property
    def network(self) -> Any:
        return eqx.combine(self.weights, jax.tree.unflatten(self.layout, self.rest))

    def __call__(self, tile: Tile, tap: Tap = untapped) -> Float[Array, "token vocab"]:
        network = self.network
        if tap is untapped:
            rows: Array = jax.vmap(lambda tokens: network(tokens, untapped))(tile.inputs)
            return rows.reshape(tile.inputs.size, -1)

        def own(name: str, x: Array) -> Array:
            return tap(name, x[None])[0] if is_attention(name) else tap(name, x)

        (tokens,) = tile.inputs  # a tap sees a whole tile, which it could not from inside vmap
        scores: Array = network(tokens, own)
        return scores


def adapted(path: str, plan: Blueprint, settings: Mapping[str, Any], seed: int) -> Adapted:
    kind = imported(path, "network")
    if not (isinstance(kind, type) and issubclass(kind, eqx.Module)):
        raise InputError(f"{path} is not a network. Make it a subclass of equinox.Module.")
    sizes = {"vocabulary": plan.vocabulary, "width": plan.width, "max_length": plan.max_length}
    try:
        network = kind(**sizes, **settings, key=jax.random.key(seed))
    except Exception as error:
        raise InputError(
            f"{path} could not be built: {first_line(error)}. It is called with the keywords "
            f"{', '.join([*sizes, *settings])} and key."
        ) from error
    weights, others = eqx.partition(network, eqx.is_array)
    for place, leaf in jax.tree.leaves_with_path(weights):
        if leaf.dtype != jnp.float32:
            raise InputError(
                f"{path}{jax.tree_util.keystr(place)} is an array of {leaf.dtype}. Every array of "
                "a network is trained, so make it float32, or compute it in __call__."
            )
    rest, layout = jax.tree.flatten(others)
    return Adapted(weights, tuple(rest), layout)


def check(path: str, model: Adapted, plan: Blueprint) -> None:
    """Try the network, since one that reads ahead would score perfectly and mean nothing."""
    length = min(plan.max_length, 8)
    tokens = np.arange(length, dtype=np.int32) % plan.vocabulary
    before = _tried(path, model, tokens, plan)
    for place in range(1, length):
        changed = np.where(np.arange(length) < place, tokens, (tokens + 1) % plan.vocabulary)
        for name, after in _tried(path, model, changed, plan).items():
            same = is_attention(name) or np.allclose(after[:place], before[name][:place], atol=1e-5)
            if not same:
                raise InputError(
                    f"In {path}, {name} at one position depends on later tokens, which hold the "
                    "answer. Make the network causal."
                )


def _tried(path: str, model: Adapted, tokens: np.ndarray, plan: Blueprint) -> dict[str, Array]:
    seen: list[tuple[str, Array]] = []

    def tap(name: str, x: Array) -> Array:
        seen.append((name, x))
        return x

    try:
        scores = model.network(jnp.asarray(tokens), tap)
    except Exception as error:
        raise InputError(
            f"{path} failed on {len(tokens)} tokens: {first_line(error)}. It is called as "
            "network(tokens, tap), with any number of tokens up to max_length."
        ) from error
    if getattr(scores, "shape", None) != (len(tokens), plan.vocabulary):
        raise InputError(
            f"{path} must return scores of shape (positions, vocabulary), here "
            f"{(len(tokens), plan.vocabulary)}; found {getattr(scores, 'shape', type(scores))}."
        )
    names = [name for name, _ in seen]
    if all(map(is_attention, names)):
        raise InputError(f'{path} shows no activation. Pass one through x = tap("NAME", x).')
    for name, x in seen:
        if name in RESERVED or names.count(name) > 1:
            raise InputError(f"{path} cannot tap {name!r}, a name already taken. Choose another.")
        square = x.shape[1:] == (len(tokens), len(tokens))
        if not (square if is_attention(name) else x.ndim == 2 and len(x) == len(tokens)):
            raise InputError(
                f"{path} taps {name!r} with shape {x.shape}. Tap positions × features, or, under a "
                "name that ends in attention, heads × positions × positions."
            )
    return {"the output": scores, **dict(seen)}
