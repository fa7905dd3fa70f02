"""Training speed against the obvious JAX program, which pads every sentence to 512 tokens.

    python benchmarks/training.py [WIDTH]...

Both sides train the paper's model on the same batches of 128 sentences, and must reach the same
losses. The baseline is tried with one process for each core and with one threaded process, and
keeps the faster. Packing is included in the times; compiling is given apart.
"""

import json
import os
import subprocess
import sys
import time

from twinlens.study.machine import cores, start_jax, worker_environment

BATCH, LENGTH, TYPES = 128, 512, 20
STEPS = {"packed": 40, "padded": 2}
ROUNDS = 2


def side(name: str, width: int, threaded: bool) -> None:
    """In a process of its own: compile, say so, wait for the others, then time some steps."""
    if not threaded:
        start_jax()
    import jax
    import numpy as np

    from twinlens.dyck.splits import Language
    from twinlens.models.blueprint import Blueprint
    from twinlens.models.tile import Tile
    from twinlens.training.batches import batch
    from twinlens.training.recipe import Recipe
    from twinlens.training.step import loss, trainer

    train = Language(TYPES, 10, 20, LENGTH, seed=0).fresh("train", 20_000)
    recipe = Recipe(BATCH, 10, 5e-3, 1e-4, 1.0, "token")
    ours = trainer(Blueprint("decoder", width, TYPES, LENGTH, 20), recipe)

    @jax.jit
    def whole_step(state, tile):
        value, gradient = jax.value_and_grad(lambda w: loss(ours.assemble(w), tile))(state.weights)
        return ours.update(state, gradient), value

    def padded_step(state, sentences):
        real = np.arange(LENGTH) < sentences.row_counts[:, None]
        inputs, targets = np.zeros((2, BATCH, LENGTH), np.int32)
        inputs[real], targets[real] = sentences.inputs(), sentences.targets(TYPES)
        positions = np.tile(np.arange(LENGTH), (BATCH, 1))
        return whole_step(state, Tile(inputs, targets, positions, 0 * inputs, real / real.sum()))

    def losses(steps: int) -> list[float]:
        state, values = ours.start(seed=0), []
        for number in range(steps):
            step = ours.step if name == "packed" else padded_step
            state, value = step(state, batch(train, BATCH, 0, number))
            values.append(float(value))
        return values

    warm_up = STEPS[name] if name == "packed" else 1  # enough to meet every shape of tile
    began = time.perf_counter()
    losses(warm_up)
    first = time.perf_counter() - began
    print("ready", flush=True)
    sys.stdin.readline()
    began = time.perf_counter()
    values = losses(STEPS[name])
    each = (time.perf_counter() - began) / STEPS[name]
    print(json.dumps({"step": each, "compiling": first - warm_up * each, "losses": values}))


def measure(name: str, width: int, *, threaded: bool = False) -> dict:
    """Steps per second over the whole machine."""
    command = [sys.executable, __file__, "--side", name, str(width), str(int(threaded))]
    environments = [os.environ] if threaded else map(worker_environment, range(cores()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=each, **pipes) for each in environments]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    results = [json.loads(process.communicate()[0]) for process in processes]
    return results[0] | {"rate": sum(1 / result["step"] for result in results)}


def main(widths: list[int]) -> None:
    print("width  round  packed ms  padded ms (processes, threads)  ratio  compiling s")
    for width in widths:
        for number in range(1, ROUNDS + 1):
            packed = measure("packed", width)
            padded = [measure("padded", width, threaded=threaded) for threaded in (False, True)]
            for ours, theirs in zip(packed["losses"], padded[0]["losses"], strict=False):
                assert abs(ours - theirs) < 1e-4, "the two sides do not compute the same thing"
            times = ", ".join(f"{1000 / each['rate']:.0f}" for each in padded)
            ratio = packed["rate"] / max(each["rate"] for each in padded)
            print(
                f"{width:5}  {number:5}  {1000 / packed['rate']:9.1f}  {times:>30}  {ratio:5.1f}  "
                f"{packed['compiling']:11.0f}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        side(sys.argv[2], int(sys.argv[3]), sys.argv[4] == "1")
    else:
        main([int(width) for width in sys.argv[1:]] or [32, 128])
