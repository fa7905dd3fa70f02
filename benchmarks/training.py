"""Training speed against three baselines, and against the machine's best matrix product.

    python -m benchmarks.training [WIDTH]...

Every side trains the paper's model from the same weights on the same batches of 128 sentences, and
must reach the same losses. Each is tried with one process for each core and with threads, and
keeps the faster. Packing is included in the times; compiling is given apart.
"""

import os
import sys
from importlib import import_module
from itertools import count

import numpy as np

from benchmarks.harness import Side, best_layout, spread
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.runner.machine import start_jax
from twinlens.lab.tasks.dyck.splits import Language
from twinlens.lab.training.batches import Order
from twinlens.lab.training.recipe import Recipe

LENGTH, TYPES = 512, 20
RECIPE = Recipe(128, 10, 5e-3, 1e-4, 1.0, "token")
ROUNDS, SIZE, PRODUCTS = 3, 1536, 8


def batches():
    """Slow sides can afford few steps, so these are the two most typical of a hundred batches."""
    train = Language(TYPES, 10, 20, LENGTH, seed=0).fresh("train", 20_000).examples(TYPES)
    order = Order(len(train), seed=0)
    found = [train[order.batch(RECIPE.batch_size, step)] for step in range(100)]
    counts = [each.row_counts for each in found]
    traits = np.array([(n.sum(), n.max(), np.square(n).sum()) for n in counts])
    oddness = np.abs(traits / traits.mean(axis=0) - 1).max(axis=1)
    return [found[number] for number in oddness.argsort()[:2]]


def useful_operations(width):
    """Forward and backward, on real tokens only, and on the causal half of attention."""
    counts = np.concatenate([each.row_counts for each in batches()])
    linear = counts.sum() * (24 * width**2 + (2 * TYPES + 2) * width)
    return 6 * (linear + 2 * width * np.sum(counts * (counts + 1))) / len(batches())


def twinlens(plan):
    from twinlens.lab.training.step import trainer

    ours = trainer(plan, RECIPE)
    ours.step(ours.start(seed=0), batches()[0])
    states = [ours.start(seed=0)]

    def step(number, sentences):
        states[0], loss = ours.step(states[0], sentences)
        return float(loss)

    return step


def jax_padded(plan):
    import jax

    from twinlens.lab.models.tile import Tile
    from twinlens.lab.training.step import loss, trainer, unflatten

    ours = trainer(plan, RECIPE)

    def plain_loss(weights, tile):  # a tap that touches the weights gets the textbook attention
        return loss(unflatten(plan, weights), tile, lambda name, x: 1 * x)

    def whole_step(state, tile):
        value, gradient = jax.value_and_grad(plain_loss)(state.weights, tile)
        return ours.update(state, gradient), value

    def pad(sentences):
        real = np.arange(LENGTH) < sentences.row_counts[:, None]
        inputs, targets = np.zeros((2, *real.shape), np.int32)
        inputs[real], targets[real] = sentences.inputs(), sentences.targets
        positions = np.tile(np.arange(LENGTH), (len(real), 1))
        return Tile(inputs, targets, positions, 0 * inputs, real / real.sum(), real)

    states = [ours.start(seed=0)]
    program = jax.jit(whole_step).lower(states[0], pad(batches()[0])).compile()

    def step(number, sentences):
        states[0], value = program(states[0], pad(sentences))
        return float(value)

    return step


def torch_padded(plan, cuts=()):
    from benchmarks.torch_baseline import stepper
    from twinlens.lab.models.families import build

    return stepper(build(plan, seed=0), RECIPE, cuts)


def torch_groups(plan):
    return torch_padded(plan, cuts=(12, 40, 100, 220))


def training(side, width, steps):
    if "PJRT_NPROC" in os.environ:
        start_jax()
    step, chosen, numbers = (
        side(Blueprint("decoder", width, 2 * TYPES + 2, LENGTH)),
        batches(),
        count(),
    )
    return lambda: [step(n := next(numbers), chosen[n % len(chosen)]) for _ in range(steps)]


def products(library):
    if library == "jax.numpy" and "PJRT_NPROC" in os.environ:
        start_jax()
    module = import_module(library)
    x, y = (module.asarray(np.ones((SIZE, SIZE), np.float32)) for _ in range(2))
    float((x @ y)[0, 0])
    return lambda: [float((x @ y)[0, 0]) for _ in range(PRODUCTS)]


def limit():
    """The best float32 rate, in operations a second, that any library reaches here."""
    rates = {}
    for library in ("numpy", "torch", "jax.numpy"):
        with best_layout(products, library) as side:
            for _ in range(ROUNDS):
                side.run()
        rates[library] = PRODUCTS * 2 * SIZE**3 / min(side.seconds)
    print("GFLOP/s:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()))
    return max(rates.values())


def contest(width, best_rate):
    many = 2 * max(2, 320 // width)
    steps = {twinlens: many, jax_padded: 1, torch_padded: 2, torch_groups: many}
    sides = {twinlens: Side(training, twinlens, width, many, each_core=True)}
    sides[twinlens].layout = "processes"
    sides[twinlens].run()
    sides |= {each: best_layout(training, each, width, steps[each]) for each in list(steps)[1:]}
    for _ in range(ROUNDS - 1):
        for side in sides.values():
            side.run()

    times = {each: np.array(side.seconds) / steps[each] for each, side in sides.items()}
    expected = np.concatenate(sides[twinlens].results)[:ROUNDS]
    for each, side in sides.items():
        side.close()
        losses = np.concatenate(side.results)[:ROUNDS]
        assert np.allclose(losses, expected, atol=1e-3), f"{each.__name__}: {losses}, {expected}"
        verdict = spread(times[each] / times[twinlens]) + "×"
        if each is twinlens:
            share = 100 * useful_operations(width) / times[each] / best_rate
            verdict = (
                f"{spread(share, 0)}% of the limit; {side.preparing:.0f} s to start and compile"
            )
        print(
            f"{width:5} {each.__name__:13} {side.layout:10} {spread(1000 * times[each]):>28} ms "
            f"{side.peak / 1e6:6.0f} MB  {verdict}",
            flush=True,
        )


if __name__ == "__main__":
    rate = limit()
    for asked in map(int, sys.argv[1:] or (16, 64, 256)):
        contest(asked, rate)
