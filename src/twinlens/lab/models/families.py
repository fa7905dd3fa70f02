"""From a blueprint and a seed to a model."""

from collections.abc import Callable
from functools import cache

import jax

from twinlens.lab.models.blueprint import Blueprint, Family, UserNetwork
from twinlens.lab.models.custom import Adapted, adapted
from twinlens.lab.models.layers import Initialiser
from twinlens.lab.models.recurrent import Recurrent
from twinlens.lab.models.transformers import Decoder, Encoder, EncoderDecoder
from twinlens.support.randomness import stream

Model = Decoder | Encoder | EncoderDecoder | Recurrent | Adapted

_BUILDERS: dict[Family, Callable[[Blueprint, Initialiser], Model]] = {
    "decoder": Decoder,
    "encoder": Encoder,
    "encoder_decoder": EncoderDecoder,
    "rnn": Recurrent,
    "lstm": Recurrent,
}


def build(plan: Blueprint, seed: int) -> Model:
    if isinstance(plan.maker, UserNetwork):
        return adapted(plan.maker, plan, seed)
    if plan.maker:
        made: Model = plan.maker(plan, seed)
        return made
    return _BUILDERS[plan.family](plan, Initialiser(stream("weights", seed), plan.layers))


@cache
def skeleton(plan: Blueprint) -> Model:
    """A model with each array's shape in place of its values."""
    shapes: Model = jax.eval_shape(lambda: build(plan, seed=0))
    return shapes


@cache
def weight_count(plan: Blueprint) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(skeleton(plan)))
