"""Training and CKA on an NVIDIA card.

    python -m benchmarks.gpu [--small]

It times the fused step on the paper's 15 models, beside the general JAX step, and then CKA of two
tensors on the card, beside the bare float64 formula. Compiling is left out. `--small` only shows
that the script works, and is small enough for TRITON_INTERPRET=1.
"""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import jax
import torch
import triton

import twinlens
from benchmarks.harness import spread
from tests.lab.training.fused.reference import Data, Reference, blueprint
from twinlens.lab.training.fused.card import find_card
from twinlens.lab.training.fused.corpus import Corpus
from twinlens.lab.training.fused.stack import Stack, train_to
from twinlens.lab.training.recipe import Recipe


@dataclass(frozen=True)
class Sizes:
    widths: tuple[int, ...] = (16, 32, 64, 128, 256)
    seeds: int = 3
    layers: int = 2
    max_length: int = 512
    sentences: int = 200_000
    batch_size: int = 128
    rounds: int = 3
    fused_steps: int = 500  # in a round
    jax_steps: int = 20
    activations: tuple[int, int] = (100_000, 768)


SMALL = Sizes(
    widths=(16,),
    seeds=1,
    layers=1,
    max_length=32,
    sentences=100,
    batch_size=4,
    rounds=1,
    fused_steps=1,
    jax_steps=1,
    activations=(1000, 16),
)


def timed(work, rounds):
    """The milliseconds of each round, after one that compiles. `work` must wait for the card."""
    work()
    found = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        found.append(1000 * (time.perf_counter() - began))
    return found


def fused_times(stacks, sizes):
    def work():
        train_to({stack: max(stack.steps_made()) + sizes.fused_steps for stack in stacks})

    times = [each / sizes.fused_steps for each in timed(work, sizes.rounds)]
    if any(any(stack.diverged()) for stack in stacks):
        sys.exit("A model diverged and stopped training, so its time would mislead.")
    return times


def jax_times(reference, sizes):
    """The seeds are stacked, and packing their batches on the host is included."""
    states = {seed: reference.start(seed) for seed in range(sizes.seeds)}
    numbers = count()
    steps = 1 if jax.default_backend() == "cpu" else sizes.jax_steps

    def work():
        for _ in range(steps):
            for seed, (state, _) in reference.step(states, next(numbers)).items():
                states[seed] = state
        jax.block_until_ready(states)

    return [each / steps for each in timed(work, sizes.rounds)]


def training(device, sizes):
    recipe = Recipe(sizes.batch_size, 10_000, 5e-3, 1e-4, 1.0, "token")
    steps = 2 * (sizes.rounds + 1) * sizes.fused_steps  # each stack alone, then all together
    data = Data(sizes.max_length, sizes.sentences, sizes.seeds, steps * sizes.batch_size)
    corpus, stacks, general = Corpus(*data.rows, device), [], []
    print(f"\nMilliseconds a step, for {sizes.seeds} seeds of each width\n")
    print(f"| Width | Fused | JAX, on the {jax.default_backend().upper()} |\n|---|---|---|")
    for width in sorted(sizes.widths, reverse=True):
        plan = blueprint(width=width, max_length=sizes.max_length, layers=sizes.layers)
        reference = Reference(plan, recipe, data)
        starts = [reference.checkpoint(reference.start(seed)) for seed in range(sizes.seeds)]
        stacks.append(Stack(starts[0], corpus, data.orders, recipe))
        stacks[-1].load(starts)
        fused = fused_times(stacks[-1:], sizes)
        general.append(jax_times(reference, sizes))
        print(f"| {width} | {spread(fused, 2)} | {spread(general[-1], 2)} |", flush=True)
    together = spread(fused_times(stacks, sizes), 2)
    in_turn = spread([sum(times) for times in zip(*general, strict=True)], 2)
    models = sizes.seeds * len(stacks)
    print(f"| All {models} models | {together}, at once | {in_turn}, in turn |", flush=True)


def bare_cka(x, y):
    x, y = x.double(), y.double()
    x, y = x - x.mean(0), y - y.mean(0)
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))


def similarity(device, sizes):
    generator = torch.Generator(device).manual_seed(0)
    x, noise = torch.randn(2, *sizes.activations, generator=generator, device=device)
    y = x + noise
    print("\nCKA of two tensors of {:,} × {}\n".format(*sizes.activations))
    print("| | Milliseconds | CKA |\n|---|---|---|")
    ours = partial(twinlens.score, measure="cka")
    for name, cka in {"twinlens.score": ours, "The float64 formula": bare_cka}.items():
        times = timed(lambda cka=cka: float(cka(x, y)), sizes.rounds)
        print(f"| {name} | {spread(times)} | {float(cka(x, y)):.9f} |", flush=True)


def commit():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


def main(sizes):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares the card with PyTorch
    card = find_card()
    if isinstance(card, str):
        sys.exit(f"This benchmark needs a card: {card}.")
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}, JAX {jax.__version__}"
    print(f"{card.name}, at commit {commit()}, with {versions}")
    training(card.device, sizes)
    similarity(card.device, sizes)


if __name__ == "__main__":
    main(SMALL if "--small" in sys.argv[1:] else Sizes())
