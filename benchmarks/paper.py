"""What the analysis of `paper` would cost, forecast from a part of it on untrained models.

python -m benchmarks.paper [--longest]

Each kind of job is run on the paper's 15 models and its longest split, with a fiftieth and with a
tenth of its sentences (a tenth of that again where it takes a whole split). A line through the two
times gives its time on each split at full size. One earlier checkpoint stands for all 29, and two
parts of a job for its seven. The leaderboard's are run at full size.

A line can miss what happens once activations outgrow the memory, so `--longest` then runs the
longest job of each kind at full size.
"""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinlens.lab.analysis.plan import ATTRIBUTION, PREDICTIONS, Compare, comparisons
from twinlens.lab.runner.checks import check
from twinlens.lab.runner.jobs import Answer, Score
from twinlens.lab.runner.machine import start_jax, worker_environment
from twinlens.lab.runner.worker import perform
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import load_config
from twinlens.lab.training.checkpoints import by_name
from twinlens.lab.training.step import trainer
from twinlens.support.tensors import write_tensors

PAPER = load_config("paper")
MEMBERS = list(PAPER.members.values())
EARLIER, LAST, SPLIT = 10, PAPER.training.steps, PAPER.outline.shifted
EXAMPLES = 200


def every_job(config):
    jobs = [Score(member.name, step) for member in MEMBERS for step in member.checkpoints]
    jobs += [Answer(member.name, split) for member in MEMBERS for split in PAPER.outline.splits]
    return jobs + comparisons(config, MEMBERS)


def kind(job):
    if isinstance(job, Answer):
        return "Answers on whole splits"
    if job.step < LAST:
        return "Earlier checkpoints" if job.step else "Step 0"
    if isinstance(job, Score):
        return "Readings"
    if job.pairs == "all":
        return "Leaderboard"
    return "Agreement" if job.topic == PREDICTIONS else job.topic.partition(":")[0]


def stand_in(job):
    """The job that is run for it."""
    if isinstance(job, Answer):
        return replace(job, split=SPLIT)
    job = replace(job, step=job.step if job.step in (0, LAST) else EARLIER)
    if isinstance(job, Score):
        return replace(job, model=job.model[:-1] + "0")
    return replace(job, split=job.split if job.pairs == "all" else SPLIT, part=min(job.part, 1))


def shrunk(path, by):
    analysis = PAPER.analysis
    roles = [f"{name}:examples={EXAMPLES // by}" for name in analysis.role_measures]
    settings = [
        f"data.eval_sentences={PAPER.data.eval_sentences // by // 10}",
        f"analysis.likeness_sentences={analysis.likeness_sentences // by}",
        f"analysis.earlier_sentences={analysis.earlier_sentences // by}",
        f"analysis.role_measures={roles}",
    ]
    return prepared(path, load_config("paper", settings))


def prepared(path, config):
    folder = RunFolder(path, config)
    for split, sentences in check(RunFolder(path / "unused", config))[1].sentences.items():
        folder.write_split(split, sentences)
    for member in MEMBERS:
        weights = trainer(member.plan, member.recipe).start(member.seed).weights
        for step in (0, EARLIER, LAST):
            write_tensors(folder.checkpoint(member, step), by_name(member.plan, weights, "weights"))
    shutil.rmtree(path / "analysis", ignore_errors=True)
    assert folder.splits  # it reads them now, before the next folder writes its own
    return folder


def seconds(job, folder):
    began = time.process_time()
    perform(job, folder, print)
    return time.process_time() - began


def rows(job, folder):
    """What its time grows with."""
    if isinstance(job, Score):
        most = folder.sentences_at(folder.config.members[job.model], job.step)
        return sum(folder.splits[each].row_counts[:most].sum() for each in PAPER.outline.splits)
    most = None if isinstance(job, Answer) else job.sentences(folder.config)
    return folder.splits[job.split].row_counts[:most].sum()


def is_leaderboard(job):
    return isinstance(job, Compare) and job.pairs == "all"


def measured(folder, wanted):
    """For each job of the study that is `wanted`, the rows and the seconds of its stand-in."""
    found, points = {}, {}
    for number, job in enumerate(map(stand_in, every_job(folder.config))):
        if wanted(job):
            if repr(job) not in found:
                found[repr(job)] = rows(job, folder), seconds(job, folder)
            points[number] = found[repr(job)]
    return points


def compiles(job):
    runs_models = isinstance(job, Compare) and kind(job) in (
        *PAPER.analysis.role_measures,
        ATTRIBUTION,
    )
    return isinstance(job, Score) or (runs_models and job.pairs == "seeds")


def at_full_size(job, folder):
    if kind(job) == "Agreement":  # guesses stand in for the answers, which take half an hour
        rng, count = np.random.default_rng(0), len(folder.splits[job.split].targets)
        for member in MEMBERS:
            guesses = rng.integers(len(PAPER.outline.answers), size=count, dtype=np.uint8)
            write_tensors(folder.answers(member)[job.split], {"answers": guesses})
    return seconds(stand_in(job), folder)


def main(path):
    start_jax()
    measured(shrunk(path, 50), compiles)
    small, large = (
        measured(shrunk(path, by), lambda job: not is_leaderboard(job)) for by in (50, 10)
    )
    whole = prepared(path, PAPER)
    jobs = every_job(PAPER)
    times = {number: taken for number, (_, taken) in measured(whole, is_leaderboard).items()}
    for number, (most, taken) in large.items():
        each_row = max(0, taken - small[number][1]) / (most - small[number][0])
        times[number] = taken + each_row * (rows(jobs[number], whole) - most)

    totals = Counter()
    for number, taken in times.items():
        totals[kind(jobs[number])] += taken / 60
    after = totals.total() - totals["Earlier checkpoints"] - totals["Step 0"]
    print(f"In all: {totals.total():.0f} core-minutes, of which {after:.0f} follow training")
    for name, minutes in totals.most_common():
        number = max((each for each in times if kind(jobs[each]) == name), key=times.get)
        line = f"{name}: {minutes:.1f} core-minutes, in jobs of up to {times[number]:.0f} s"
        if "--longest" in sys.argv and name != "Leaderboard":
            line += f"; at full size it took {at_full_size(jobs[number], whole):.0f} s"
        print(line, flush=True)


if __name__ == "__main__":
    if os.environ.get("PJRT_NPROC") != "1":  # start again, with a worker's single thread
        os.execve(sys.executable, sys.orig_argv, worker_environment(0, on_cpu=True))
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
