"""How a model is trained, and at which steps it is kept. Needs no JAX."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

LossAverage = Literal["token", "sentence"]
Products = Literal["float32", "tf32", "bfloat16"]
Optimiser = Literal["adamw", "sgd"]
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
    optimiser: Optimiser = "adamw"
    momentum: float = 0.9
    """Of SGD alone."""
    dropout: float = 0.0
    on_all_rows: bool = True
    """Whether the loss counts every row, or only those that the task scores."""


def checkpoint_steps(steps: int, per_decade: int) -> list[int]:
    """Step 0, a geometric ladder from step 10, and the last step."""
    ladder = (round(10 ** (1 + rung / per_decade)) for rung in count())
    return sorted({0, *takewhile(lambda step: step < steps, ladder), steps})
