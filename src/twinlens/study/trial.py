"""Timing a little of each kind of work on one model, inside a worker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from twinlens.comparison import engine, roles
from twinlens.comparison.budget import memory_budget
from twinlens.comparison.jobs import Job, pair_work
from twinlens.dyck.language import Sentences
from twinlens.measures.choice import Choice, choose_all
from twinlens.models.families import build
from twinlens.study import algorithm, measuring
from twinlens.study.config import Config, Member
from twinlens.study.network import Network, as_inputs, sampler
from twinlens.training.batches import batch
from twinlens.training.step import trainer

SECONDS = 3
ROWS = 4000


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def trial(config: Config, name: str) -> dict[str, float]:
    """Seconds for each of the things that `forecast` counts."""
    member, analysis = config.members[name], config.analysis
    sentences = config.data.language.fresh("train", 4000)
    few = sentences[: max(2, int((sentences.row_counts.cumsum() < ROWS).sum()))]
    compiling, step = _training(config, member, sentences) if member.steps else (0, 0)

    network = Network(name, 0, member.plan, build(member.plan, seed=0))
    inputs, memory = as_inputs(network, few), memory_budget(analysis.memory)
    copies = {str(number): network for number in range(4)}
    layers = [layer for layer in network.widths if layer != "logits"]

    def run(choices: Sequence[Choice], models: int = 2, only: Sequence[str] = ()) -> float:
        jobs = [
            Job(*sides, choice)
            for a in range(models)
            for b in range(a + 1, models)
            for sides, choice in pair_work(
                copies, str(a), str(b), choices, only or analysis.components, layers[-1:]
            )
        ]
        live = [job for job in jobs if job.choice.measure.live]
        passive = [job for job in jobs if not job.choice.measure.live]
        began = time.perf_counter()
        roles.run(copies, sampler(inputs, inputs, seed=0), live, memory=memory)
        engine.run(
            copies, inputs, passive, memory=memory, sample=analysis.sample, inspect_rows=False
        )
        return time.perf_counter() - began

    def read(some: Sentences = few) -> None:
        for rows in replace(inputs, sentences=some).batches():
            network.read(rows, network.widths)

    by_role, ranked = choose_all(analysis.role_measures), measuring.only_ranked(analysis)
    compiling += _seconds(lambda: read(few[:2]))
    compiling += _seconds(lambda: list(algorithm.readings(network, few[:2])))
    # The first run of the measures of role is mostly compiling.
    compiling += run([*by_role, *ranked], only=layers[-1:]) * 0.8
    forward, moments = _seconds(read), run(choose_all(analysis.earlier_measures or ["cka"]))
    # Two models make one pair and four make six, which tells a model's cost from a pair's.
    two, four = (run(ranked, models, layers[-2:]) * len(layers) / 2 for models in (2, 4))
    pair = max(0, four - 2 * two) / 4
    stitching = [choice for choice in by_role if choice.measure.needs == "patching"]
    sampled = int(few.row_counts[:200].sum())
    return {
        "compiling": compiling,
        "step": step,
        "layers": len(layers),
        "forward": forward / inputs.rows,
        "readings": _seconds(lambda: list(algorithm.readings(network, few))) / sampled,
        "moments": max(0, moments / 2 - forward) / inputs.rows,
        "scores": max(0, run(choose_all(analysis.measures)) - moments),
        "roles": run([choice for choice in by_role if choice not in stitching]) / 2 / sampled,
        "stitch": 0.7 * forward / inputs.rows * len(stitching),  # it keeps no activations
        "ranked_model": (two - pair) / 2,
        "ranked_pair": pair,
    }


def _training(config: Config, member: Member, sentences: Sentences) -> tuple[float, float]:
    """Seconds to compile, and for a step of an average number of tokens."""
    steps = trainer(member.plan, config.training.recipe)
    state, size = steps.start(seed=0), steps.recipe.batch_size
    times: list[float] = []
    rows: list[int] = []
    while sum(times[1:]) < SECONDS or len(times) < 4:
        began = time.perf_counter()
        chosen = batch(sentences, size, seed=0, step=len(times))
        state, loss = steps.step(state, chosen)
        loss.block_until_ready()
        times.append(time.perf_counter() - began)
        rows.append(int(chosen.row_counts.sum()))
    step = sum(times[1:]) / sum(rows[1:]) * size * float(sentences.row_counts.mean())
    return max(0, times[0] - step), step
