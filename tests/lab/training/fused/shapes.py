"""Stacks that are never trained, for the tests that need only their shapes."""

from dataclasses import replace

import numpy as np

from twinlens.lab.training.fused.corpus import Corpus
from twinlens.lab.training.fused.stack import Stack
from twinlens.lab.training.recipe import Recipe

RECIPE = Recipe(4, 2, 5e-3, 0.1, 1.0, "token")


def blank_checkpoint(width=16, layers=2, max_length=32, vocabulary=42):
    shapes = {"embedding.tokens": (vocabulary, width), "embedding.places": (max_length, width)}
    linears = {f"attention.{name}": (width, width) for name in ("query", "key", "value", "out")}
    linears |= {"mlp.up": (4 * width, width), "mlp.down": (width, 4 * width)}
    norms = ["stack.final_norm"]
    for block in (f"stack.blocks.{number}" for number in range(layers)):
        norms += [f"{block}.attention_norm", f"{block}.mlp_norm"]
        for name, shape in linears.items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[:1]}
    shapes |= {f"{norm}.{name}": (width,) for norm in norms for name in ("scale", "shift")}
    return {"losses": np.zeros(0, np.float32)} | {
        f"{part}.{name}": np.zeros(shape, np.float32)
        for part in ("weights", "mean", "square")
        for name, shape in shapes.items()
    }


def blank_stack(seeds=1, batch_size=4, loss_average="token", **shape):
    corpus = Corpus(np.zeros(3, int), np.zeros(3, int), np.array([3]), "cpu")
    orders = [np.zeros(16 * batch_size, np.int32)] * seeds
    recipe = replace(RECIPE, batch_size=batch_size, loss_average=loss_average)
    return Stack(blank_checkpoint(**shape), corpus, orders, recipe)
