"""Timing a little of each kind of work on one model, inside a worker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

from twinlens.lab import paper
from twinlens.lab.analysis.network import Network, as_inputs, sampler
from twinlens.lab.analysis.plan import at_last_step, only_ranked
from twinlens.lab.models.families import build
from twinlens.lab.paper import algorithm
from twinlens.lab.study.config import Member, by_condition
from twinlens.lab.study.data import training_sample
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import Order
from twinlens.lab.training.dropout import key_at
from twinlens.lab.training.step import trainer
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.budget import Settings
from twinlens.lens.measures.choice import choose_all
from twinlens.lens.pipeline import run
from twinlens.lens.requests import Request, pair_work
from twinlens.lens.subjects import Opened, Subject, layers_of
from twinlens.support.sizes import memory_budget

SECONDS = 3
SENTENCES = ROWS = 4000
FUSED_STEPS = 2048


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def trial(folder: RunFolder, name: str, *, with_training: bool) -> dict[str, float]:
    """Seconds for each of the things that `forecast` counts."""
    config = folder.config
    member, analysis = config.members[name], config.analysis
    sentences = training_sample(folder, SENTENCES)
    few = sentences[: max(2, int((sentences.row_counts.cumsum() < ROWS).sum()))]
    compiling, step = _training(member, sentences) if member.steps and with_training else (0, 0)

    network = Network(name, 0, member.plan, build(member.plan, seed=0), config.task)
    inputs = as_inputs([network], few)
    copies = {str(number): Subject.of(network) for number in range(4)}
    opened = Opened(copies, inputs, sampler(inputs, inputs, seed=0))
    layers = layers_of(copies["0"])
    settings = Settings(memory_budget(analysis.memory), sample=analysis.sample, inspect_rows=False)

    def timed(choices: Sequence[Choice], models: int = 2, only: Sequence[str] = ()) -> float:
        requests = [
            Request(*sides, choice)
            for a, b in combinations(list(copies)[:models], 2)
            for sides, choice in pair_work(
                copies, a, b, choices, only or analysis.components, layers[-1:]
            )
        ]
        return _seconds(lambda: run(opened, requests, settings))

    def read(some: Examples = few) -> None:
        for rows in replace(inputs, sentences=some).batches():
            network.activations(rows.content, network.info.components)

    def readings(some: Examples) -> None:
        if paper.applies_to(config.outline):
            list(algorithm.readings(network, some))

    taken = [*at_last_step(analysis), *choose_all(analysis.earlier_measures)]
    by_role = [choice for choice in dict.fromkeys(taken) if choice.kind.runs_models]
    ranked = only_ranked(analysis)
    compiling += _seconds(lambda: read(few[:2]))
    compiling += _seconds(lambda: readings(few[:2]))
    # The first run of the measures of role is mostly compiling.
    compiling += timed([*by_role, *ranked], only=layers[-1:]) * 0.8
    forward, moments = _seconds(read), timed(choose_all(analysis.earlier_measures or ["cka"]))
    # Two models make one pair and four make six, which tells a model's cost from a pair's.
    two, four = (timed(ranked, models, layers[-2:]) * len(layers) / 2 for models in (2, 4))
    pair = max(0, four - 2 * two) / 4
    sampled = int(few.row_counts[:200].sum())
    return {
        "compiling": compiling,
        "step": step,
        "layers": len(layers),
        "forward": forward / inputs.rows,
        "readings": _seconds(lambda: readings(few)) / sampled,
        "moments": max(0, moments / 2 - forward) / inputs.rows,
        "scores": max(0, timed(choose_all(analysis.measures)) - moments),
        **{c.label: timed([c]) / 2 / sampled for c in by_role if not c.kind.swaps_layers},
        "stitch": 0.7 * forward / inputs.rows,  # it keeps no activations
        "ranked_model": (two - pair) / 2,
        "ranked_pair": pair,
    }


def _training(member: Member, sentences: Examples) -> tuple[float, float]:
    """Seconds to compile, and for a step of an average number of tokens."""
    steps = trainer(member.plan, member.recipe)
    state, size = steps.start(seed=0), steps.recipe.batch_size
    order = Order(len(sentences), seed=0)
    times: list[float] = []
    rows: list[int] = []
    while sum(times[1:]) < SECONDS or len(times) < 4:
        began = time.perf_counter()
        chosen = sentences[order.batch(size, step=len(times))]
        state, loss = steps.step(state, chosen, key_at(0, len(times)))
        loss.block_until_ready()
        times.append(time.perf_counter() - began)
        rows.append(int(chosen.row_counts.sum()))
    step = sum(times[1:]) / sum(rows[1:]) * size * float(sentences.row_counts.mean())
    return max(0, times[0] - step), step


def fused_step(folder: RunFolder, device: str) -> float:
    """Seconds for one step of all the models together."""
    from twinlens.lab.runner.train_fused import stacks_for, untrained
    from twinlens.lab.training.fused.stack import train_to

    trained = [
        replace(m, checkpoints=(0, FUSED_STEPS)) for m in folder.config.members.values() if m.steps
    ]
    conditions = by_condition(trained)
    stacks = stacks_for(conditions, training_sample(folder, SENTENCES), device)
    for stack, seeds in zip(stacks, conditions, strict=True):
        stack.load([untrained(member) for member in seeds])
    train_to(dict.fromkeys(stacks, 1))  # this one compiles
    step, seconds = 1, 0.0
    while 2 * seconds < SECONDS and 2 * step <= FUSED_STEPS:
        step *= 2
        seconds = _seconds(partial(train_to, dict.fromkeys(stacks, step)))
    return seconds / (step // 2)
