"""How a model is trained, and at which steps it is kept. Needs no JAX."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

LossAverage = Literal["token", "sentence"]
Products = Literal["float32", "tf32", "bfloat16"]
EngineName = Literal["jax", "fused", "auto"]


@dataclass(frozen=True)
class Recipe:
    """Nothing here depends on the length of training, so a longer run begins as a shorter did."""

    batch_size: int
    warmup_steps: int
    learning_rate: float
    weight_decay: float
    clip_norm: float
    loss_average: LossAverage
    products: Products = "float32"


def checkpoint_steps(steps: int, per_decade: int) -> list[int]:
    """Step 0, a geometric ladder from step 10, and the last step."""
    ladder = (round(10 ** (1 + rung / per_decade)) for rung in count())
    return sorted({0, *takewhile(lambda step: step < steps, ladder), steps})
