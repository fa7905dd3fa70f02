"""Timing a little of each kind of work on one model, inside a worker."""

import time
from collections.abc import Callable

from twinlens.comparison import engine
from twinlens.comparison.budget import memory_budget
from twinlens.dyck.language import Sentences
from twinlens.models.families import build
from twinlens.study.compare import jobs_for
from twinlens.study.config import Config, Member
from twinlens.study.network import Network, as_inputs
from twinlens.study.work import Compare
from twinlens.training.batches import batch
from twinlens.training.step import trainer

SECONDS = 1.5
ROWS = 4000


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def trial(config: Config, name: str) -> dict[str, float]:
    """Seconds to compile; for a step; for a row's forward pass and moments; to score a pair."""
    member = config.members[name]
    sentences = config.data.language.fresh("train", 4000)
    few = sentences[: max(2, int((sentences.row_counts.cumsum() < ROWS).sum()))]
    compiling, step = _training(config, member, sentences) if member.steps else (0, 0)

    network = Network(name, 0, member.plan, build(member.plan, seed=0))
    inputs = as_inputs(network, few)
    first, forward = (
        _seconds(lambda: [network.read(rows, network.widths) for rows in inputs.batches()])
        for _ in range(2)
    )

    # The model against itself does the work of one pair and one model's own moments.
    task = Compare([name, name], "seeds", 0, "in_distribution")
    jobs = list(jobs_for(task, config, {name: network}))
    cheap = [job for job in jobs if job.choice.label in config.analysis.earlier_measures]
    memory = memory_budget(config.analysis.memory)
    moments, scores = (
        _seconds(lambda: engine.run({name: network}, inputs, chosen or jobs, memory=memory))  # noqa: B023
        for chosen in (cheap, jobs)
    )
    return {
        "compiling": compiling + first - forward,
        "step": step,
        "forward": forward / inputs.rows,
        "moments": max(0, moments - forward) / inputs.rows,
        "scores": max(0, scores - moments),
    }


def _training(config: Config, member: Member, sentences: Sentences) -> tuple[float, float]:
    """Each batch is done twice: only the first time can include compiling."""
    steps = trainer(member.plan, config.training.recipe)
    state = steps.start(seed=0)
    first: list[float] = []
    second: list[float] = []
    while sum(second) < SECONDS / 2 or len(second) < 3:
        chosen = batch(sentences, steps.recipe.batch_size, seed=0, step=len(second))
        for times in (first, second):
            began = time.perf_counter()
            state, loss = steps.step(state, chosen)
            loss.block_until_ready()
            times.append(time.perf_counter() - began)
    return max(0, sum(first) - sum(second)), sum(second) / len(second)
