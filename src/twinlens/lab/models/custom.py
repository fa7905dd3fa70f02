"""A user's Equinox network, which reads one example, made to read tiles as the lab's models do."""

import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from twinlens.errors import InputError, first_line
from twinlens.lab.models.blueprint import Blueprint, UserNetwork
from twinlens.lab.models.tap import Tap, is_attention, untapped
from twinlens.lab.models.tile import Tile
from twinlens.support.imports import imported
from twinlens.support.randomness import stream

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


def _network_class(path: str) -> Any:
    kind = imported(path, "network")
    if not (isinstance(kind, type) and issubclass(kind, eqx.Module)):
        raise InputError(f"{path} is not a network. Make it a subclass of equinox.Module.")
    return kind


def settings_taken(network: UserNetwork) -> dict[str, Any]:
    """Its own, and those of all the study's architectures that its constructor names."""
    named = inspect.signature(_network_class(network.path).__init__).parameters
    return {key: value for key, value in network.offered if key in named} | dict(network.settings)


def adapted(maker: UserNetwork, plan: Blueprint, seed: int) -> Adapted:
    path, kind, settings = maker.path, _network_class(maker.path), settings_taken(maker)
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


def checked(path: str, model: Adapted, plan: Blueprint) -> list[float]:
    """Try the network, since one that reads ahead would score perfectly and mean nothing. Gives a
    few of its scores, which change if its code comes to compute anything else.

    Its weights are replaced by fixed noise, as first weights of zero could hide a path.
    """
    rng = stream("trial weights")

    def noise(weights: Array) -> Array:
        spread = weights.shape[-1] ** -0.5 if weights.ndim > 1 else 0.5
        return jnp.asarray(rng.normal(0, spread, weights.shape), jnp.float32)

    model = jax.tree.map(noise, model)
    tokens = np.arange(min(plan.max_length, 8), dtype=np.int32) % plan.vocabulary
    whole, half = _tried(path, model, tokens, plan), len(tokens) // 2
    changed = np.concatenate([tokens[:half], (tokens[half:] + 1) % plan.vocabulary])
    faults = {
        "later tokens, which hold the target. Make the network causal": changed,
        "the example's length, which padding changes. Make it independent of that": tokens[:half],
    }
    for fault, others in faults.items():
        for name, found in _tried(path, model, others, plan).items():
            if not is_attention(name) and not alike(found[:half], whole[name][:half]):
                raise InputError(f"In {path}, {name} at one position depends on {fault}.")
    return [round(float(score), 6) for score in np.nan_to_num(whole["the output"][-1, :8])]


def alike(a: Any, b: Any) -> bool:
    return np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)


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
