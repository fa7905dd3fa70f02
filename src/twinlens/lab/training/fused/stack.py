"""Several seeds of one model, trained together, from and to the JAX step's checkpoints."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from twinlens.lab.training.fused.corpus import Corpus, Order
from twinlens.lab.training.fused.state import State
from twinlens.lab.training.fused.step_launches import Schedule
from twinlens.lab.training.fused.weight_offsets import Layout
from twinlens.lab.training.recipe import Recipe

Checkpoint = dict[str, np.ndarray]
"""As in a checkpoint's file: `weights.NAME`, `mean.NAME`, `square.NAME` and `losses`."""

FIRST_SCALE = 2.0**16
LEAST_SCALE = 2.0**-10
"""A model whose gradient overflows at every loss scale above this has diverged."""
STEPS_IN_A_GRAPH = 10


class Stack:
    """One seed for each of `orders`, all idle until loaded. `limits` says which models will do."""

    def __init__(
        self, shapes_like: Checkpoint, corpus: Corpus, orders: Sequence[Order], recipe: Recipe
    ) -> None:
        weights = _part(shapes_like, "weights")
        self._layout = layout = Layout({name: array.shape for name, array in weights.items()})
        if corpus.longest > layout.max_length or corpus.highest_token >= layout.vocabulary:
            raise ValueError("The corpus has places or tokens that the model's tables lack.")
        batches = corpus.batches(orders, recipe.batch_size)
        self.steps = batches.steps
        self.state = state = State(len(orders), layout.size, self.steps, corpus.device)
        self.schedule = Schedule(layout, state, corpus, batches, recipe)
        self._vectors = {"weights": state.weights, "mean": state.mean, "square": state.square}
        self._replay: tuple[torch.cuda.CUDAGraph, torch.cuda.Stream] | None = None
        self.load([None] * len(orders))

    def load(self, checkpoints: Sequence[Checkpoint | None]) -> None:
        """Put each seed at its checkpoint. One with `None` sits idle, with zeros for weights."""
        state = self.state
        if len(checkpoints) != state.models:
            raise ValueError(f"{len(checkpoints)} checkpoints were given for {state.models} seeds.")
        self._idle = [True] * state.models
        for tensor in (*self._vectors.values(), state.losses, state.step, state.retries):
            tensor.zero_()
        for tensor in (state.gradient, state.square_norm, state.loss):
            tensor.zero_()
        state.scale.fill_(FIRST_SCALE)
        for seed, checkpoint in enumerate(checkpoints):
            if checkpoint is not None:
                self._load_seed(seed, checkpoint)

    def _load_seed(self, seed: int, checkpoint: Checkpoint) -> None:
        step = len(checkpoint["losses"])
        if step > self.steps:
            raise ValueError(f"A checkpoint is at step {step:,}, of only {self.steps:,}.")
        for part, vectors in self._vectors.items():
            vectors[seed].copy_(torch.from_numpy(self._layout.join(_part(checkpoint, part))))
        self.state.halves[seed].copy_(self.state.weights[seed])
        self.state.losses[seed, :step].copy_(torch.tensor(checkpoint["losses"]))
        self.state.step[seed] = step
        self._idle[seed] = False

    def checkpoints(self) -> list[Checkpoint]:
        found = [{"losses": losses} for losses in self.recent_losses(self.steps)]
        for part, vectors in self._vectors.items():
            for checkpoint, vector in zip(found, _to_host(vectors), strict=True):
                for name, array in self._layout.split(vector).items():
                    checkpoint[f"{part}.{name}"] = array
        return found

    def steps_made(self) -> list[int]:
        return self.state.step.tolist()

    def recent_losses(self, count: int) -> list[np.ndarray]:
        """Each seed's last `count` losses, or as many as it has."""
        return [
            _to_host(losses[max(0, step - count) : step])
            for losses, step in zip(self.state.losses, self.steps_made(), strict=True)
        ]

    def diverged(self) -> list[bool]:
        """Which seeds overflow at every scale, or have had a loss that is not finite.

        A step that overflows is not made, so such a seed stands just before it.
        """
        scale = self.state.scale
        sound = (scale > LEAST_SCALE) & scale.isfinite() & self.state.losses.isfinite().all(1)
        return (~sound).tolist()

    def next_gradient(self) -> list[dict[str, np.ndarray]]:
        """The gradient on each seed's next batch, before clipping. It leaves the seeds as they are.

        It is zero for a seed that is idle, has diverged or has no batch left. It is not finite
        only if it overflows at every scale.
        """
        state = self.state
        self._aim(self.steps)
        scale_before = state.scale.clone()
        try:
            while True:
                for launch in self.schedule.gradient:
                    launch.run()
                gradients = state.gradient / state.scale[:, None]
                again = ~gradients.isfinite().all(1) & (state.scale > 2 * LEAST_SCALE)
                if not again.any():
                    return [self._layout.split(vector) for vector in _to_host(gradients)]
                state.scale.copy_(torch.where(again, state.scale / 2, state.scale))
                state.gradient.zero_()
        finally:
            state.scale.copy_(scale_before)
            state.gradient.zero_()
            state.loss.zero_()

    def _aim(self, goal: int) -> int:
        """Set the goal of each seed that can train. Gives the most steps that any has to go."""
        goals = [
            0 if idle or diverged else goal
            for idle, diverged in zip(self._idle, self.diverged(), strict=True)
        ]
        self.state.goal.copy_(torch.tensor(goals, dtype=torch.int32))
        return max(0, *(own - step for own, step in zip(goals, self.steps_made(), strict=True)))

    def _launch_step(self) -> None:
        for launch in (*self.schedule.gradient, *self.schedule.update):
            launch.run()

    def _recorded(self) -> tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]:
        """A graph of several steps, and the stream on which to replay it."""
        if self._replay is None:
            # Kernels cannot be loaded during a recording, so first make a step with no goals.
            goals = self.state.goal.clone()
            self.state.goal.zero_()
            self._launch_step()
            self.state.goal.copy_(goals)
            torch.cuda.synchronize()
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            # Other threads, such as JAX's, may go on using the card meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                for _ in range(STEPS_IN_A_GRAPH):
                    self._launch_step()
            self._replay = graph, stream
        return self._replay


def train_to(goals: Mapping[Stack, int]) -> None:
    """Bring each seed to its stack's goal, unless it is idle, diverges or is already past it."""
    for stack, goal in goals.items():
        if goal > stack.steps:
            raise ValueError(f"Step {goal:,} is beyond the {stack.steps:,} that the orders hold.")
    # A step that overflows is not made, so one round may not be enough.
    while behind := {stack: left for stack, goal in goals.items() if (left := stack._aim(goal))}:
        if all(stack.state.device.type == "cuda" for stack in behind):
            _replay_graphs(behind)
        else:
            for stack in behind:
                stack._launch_step()


def _replay_graphs(steps: Mapping[Stack, int]) -> None:
    """Each stack on a stream of its own, so that narrow models fill the gaps that wide ones leave.

    All other reading and writing is on the default stream, which these streams do not wait for,
    nor it for them. So the card finishes its work before the replays, and again after them.
    """
    replays = [(*stack._recorded(), left) for stack, left in steps.items()]
    torch.cuda.synchronize()
    try:
        for made in range(0, max(steps.values()), STEPS_IN_A_GRAPH):
            for graph, stream, left in replays:
                if made < left:
                    with torch.cuda.stream(stream):
                        graph.replay()
    finally:
        torch.cuda.synchronize()


def _part(checkpoint: Checkpoint, part: str) -> dict[str, np.ndarray]:
    prefix = f"{part}."
    return {
        name.removeprefix(prefix): array
        for name, array in checkpoint.items()
        if name.startswith(prefix)
    }


def _to_host(tensor: torch.Tensor) -> np.ndarray:
    """A copy even in the interpreter, where the tensor is on the host already."""
    return tensor.to("cpu", copy=True).numpy()
