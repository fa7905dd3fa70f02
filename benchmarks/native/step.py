"""twinlens's training step, with the gradient taken by `decoder.c` instead of JAX."""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.ctypeslib import ndpointer

from twinlens.errors import InputError
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.compiling import compiled
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import loss_weights, trained_rows
from twinlens.lab.training.recipe import Recipe
from twinlens.lab.training.step import State, Trainer

SOURCE = Path(__file__).with_name("decoder.c")
FLAGS = ["-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", "-fopenmp-simd"]


def build(plan: Blueprint) -> Any:
    """Compile the C for this model's sizes."""
    names = ("width", "layers", "vocabulary", "max_length")
    sizes = [f"-D{name.upper()}={getattr(plan, name)}" for name in names]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/decoder.so"
        command = ["gcc", *FLAGS, *sizes, "-shared", "-fPIC", str(SOURCE), "-o", library, "-lm"]
        subprocess.run(command, check=True)
        function = ctypes.CDLL(library).loss_and_gradient
    floats, whole = ndpointer(np.float32, flags="C"), ndpointer(np.int32, flags="C")
    function.argtypes = [floats, ctypes.c_int, whole, whole, whole, floats, floats]
    function.restype = ctypes.c_float
    return function


class NativeTrainer(Trainer):
    def __init__(self, plan: Blueprint, recipe: Recipe) -> None:
        papers = Blueprint("decoder", plan.width, plan.vocabulary, plan.max_length, plan.layers)
        if plan != papers or plan.width % 16 or recipe.dropout or recipe.products != "float32":
            raise InputError(
                "The C trains only the paper's decoder, in float32, without dropout, and at widths "
                "that are multiples of 16. Use twinlens study."
            )
        super().__init__(plan, recipe, large=False)
        self._function = build(plan)
        self._update = compiled(self.update, donate_argnames="state")

    def native_gradient(self, weights: Any, batch: Examples) -> tuple[float, np.ndarray]:
        asked = trained_rows(batch.scored, self.plan, self.recipe.on_all_rows)
        shares = loss_weights(batch, asked, self.recipe.loss_average)
        columns = (x.astype(np.int32) for x in (batch.row_counts, batch.inputs(), batch.targets))
        gradient = np.empty(weights.shape, np.float32)
        loss = self._function(np.asarray(weights), len(batch), *columns, shares, gradient)
        return loss, gradient

    def gradient_error(self, weights: Any, batch: Examples) -> float:
        """How far the C's gradient is from JAX's, as a share of its norm."""
        _, expected = compiled(self.gradient)(weights, self.loads([batch])[0])
        _, found = self.native_gradient(weights, batch)
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))

    def steps(
        self, states: Sequence[State], batches: Sequence[Examples], keys: Sequence[Any] = ()
    ) -> list[tuple[State, Any]]:
        results = []
        for state, batch in zip(states, batches, strict=True):
            loss, gradient = self.native_gradient(state.weights, batch)
            results.append((self._update(state, gradient), loss))
        return results
