"""A language model's head, run apart from its layers so that its scores can be made in slices."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from twinlens.lens.sources.models.pytorch import hooks


def before(layer: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> RemovableHandle:
    """While it lasts, the layer is given `change(x)` in place of x."""
    return layer.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))


class Head:
    """At first the whole model is run on one token, and its head is handed the states. That goes
    on if the model then does more to its scores, such as capping them."""

    def __init__(self) -> None:
        self._tried = False
        self._takes: torch.Tensor | None = None
        """A tensor of the layer's type and device, if what the layer gives are the scores."""

    def scores(
        self, layer: nn.Module, states: np.ndarray, run_on_a_token: Callable[[], np.ndarray]
    ) -> np.ndarray:
        given = torch.as_tensor(states)[None]
        if self._takes is not None:
            return _alone(layer, given.to(self._takes))

        def exchange(own: torch.Tensor) -> torch.Tensor:
            nonlocal given
            given = given.to(own)
            return given

        with before(layer, exchange):
            scores = np.asarray(run_on_a_token()[0])
        if not self._tried and np.array_equal(scores, _alone(layer, given)):
            self._takes = given.new_empty(0)
        self._tried = True
        return scores


def _alone(layer: nn.Module, states: torch.Tensor) -> np.ndarray:
    with hooks.evaluating(layer, seed=0):
        return np.asarray(hooks.to_array(layer(states))[0])
