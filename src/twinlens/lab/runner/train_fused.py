"""Training every model at once with the fused step. Other workers score its checkpoints."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from twinlens.errors import Failure
from twinlens.lab.models.compiling import compiled
from twinlens.lab.runner.machine import cores
from twinlens.lab.runner.signals import Stopped, deferred_stop
from twinlens.lab.runner.train import REPORT_SECONDS, SAVE_SECONDS, STATUS_SECONDS
from twinlens.lab.study.config import Member, by_condition
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.model_files import RECENT_STEPS, ModelFiles
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training.batches import Order
from twinlens.lab.training.checkpoints import Checkpoint, as_checkpoint, by_name, read_checkpoint
from twinlens.lab.training.fused.corpus import Corpus
from twinlens.lab.training.fused.launches import compile_together
from twinlens.lab.training.fused.stack import Stack, train_to
from twinlens.lab.training.step import trainer

GRADIENT_TOLERANCE = 0.03


def untrained(member: Member) -> Checkpoint:
    state = trainer(member.plan, member.recipe).start(member.seed or 0)
    return as_checkpoint(member.plan, state, np.zeros(0, np.float32))


def stacks_for(conditions: Sequence[Sequence[Member]], train: Examples, device: str) -> list[Stack]:
    """One for the seeds of each condition."""
    corpus = Corpus(train.inputs(), train.targets, train.row_counts, device)

    @cache
    def order(seed: int, draws: int) -> np.ndarray:
        return Order(len(train), seed).between(0, draws)

    stacks = []
    for seeds in conditions:
        first = seeds[0]
        orders = [order(each.seed or 0, first.steps * first.recipe.batch_size) for each in seeds]
        stacks.append(Stack(untrained(first), corpus, orders, first.recipe))
    if device != "cpu":  # the interpreter compiles nothing
        launches = [x for each in stacks for x in (*each.schedule.gradient, *each.schedule.update)]
        compile_together(launches, cores())
    return stacks


def gradient_error(stack: Stack, seeds: Sequence[Member], train: Examples) -> float:
    """The first seed's first gradient against JAX's: the norm of the gap over that of JAX's.

    It is the first even in a run that resumes, since late in training a gradient is mostly noise.
    """
    first = seeds[0]
    stack.load([untrained(member) for member in seeds])
    fused = stack.next_gradient()[0]

    exact = trainer(first.plan, replace(first.recipe, products="float32"))
    chosen = Order(len(train), first.seed or 0).batch(first.recipe.batch_size, step=0)
    weights = exact.start(first.seed or 0).weights
    _, gradient = compiled(exact.gradient)(weights, *exact.loads([train[chosen]]))
    gaps = [
        np.ravel(fused[name.removeprefix("weights.")] - values)
        for name, values in by_name(first.plan, gradient, "weights").items()
    ]
    return float(np.linalg.norm(np.concatenate(gaps)) / np.linalg.norm(gradient))


class Seeds:
    """The models of one stack, and their files."""

    def __init__(self, stack: Stack, files: Sequence[ModelFiles]) -> None:
        self.stack, self.files = stack, files
        self._training: list[int] = []

    def resume_for(self, target: int) -> None:
        """Take up each model that lacks this checkpoint. The others sit idle."""
        states: list[Checkpoint | None] = []
        for each in self.files:
            if target not in each.member.checkpoints or not each.lacks(target):
                states.append(None)
            elif path := each.furthest_between(0, target):
                states.append(read_checkpoint(path, each.member.plan))
            else:
                states.append(untrained(each.member))
        self._training = [number for number, state in enumerate(states) if state is not None]
        self.stack.load(states)

    def steps_behind(self, target: int) -> list[int]:
        """The step of each model that has not reached the target. Notes those that diverged."""
        steps, diverged = self.stack.steps_made(), self.stack.diverged()
        for number in self._training:
            if diverged[number]:
                self.files[number].diverge(min(steps[number] + 1, target))
        self._training = [number for number in self._training if not self.files[number].diverged]
        return [steps[number] for number in self._training if steps[number] < target]

    def save(self, target: int) -> None:
        checkpoints = self.stack.checkpoints()
        for number in self._training:
            self.files[number].save(checkpoints[number], target)

    def note_progress(self, seconds_per_step: float) -> None:
        steps, losses = self.stack.steps_made(), self.stack.recent_losses(RECENT_STEPS)
        for number in self._training:
            self.files[number].note_progress(steps[number], losses[number], seconds_per_step)


def finish(
    folder: RunFolder,
    members: Sequence[Member],
    device: str,
    *,
    checked_before: bool,
    on_checked: Callable[[float], None],
    on_progress: Callable[[float], None],
    on_checkpoint: Callable[[int], None],
    on_warning: Callable[[str], None],
) -> None:
    """If the step was `checked_before` here, it is checked only for conditions that are new."""
    conditions, train = by_condition(members), folder.splits["train"]
    stacks, errors = stacks_for(conditions, train, device), []
    for stack, seeds in zip(stacks, conditions, strict=True):
        if checked_before and any(map(folder.furthest, seeds)):
            continue
        errors.append(gradient_error(stack, seeds, train))
        if not errors[-1] <= GRADIENT_TOLERANCE:
            raise Failure(
                f"The fused step's gradient for {seeds[0].name} is {errors[-1]:.1%} away from "
                f"JAX's, and the limit is {GRADIENT_TOLERANCE:.0%}, so it trained nothing. To do "
                'without it, set training.engine to "jax".'
            )
    if errors:
        on_checked(max(errors))

    groups = [
        Seeds(stack, [ModelFiles(folder, member, on_warning) for member in seeds])
        for stack, seeds in zip(stacks, conditions, strict=True)
    ]
    files = [each for group in groups for each in group.files]
    targets = sorted({step for member in members for step in member.checkpoints})
    for target in targets:
        for group in groups:
            group.resume_for(target)
        _train_to(target, groups, lambda step: on_progress(step / targets[-1]))
        on_checkpoint(target)
    for each in files:
        each.tidy()


def _train_to(target: int, groups: Sequence[Seeds], on_step: Callable[[int], None]) -> None:
    """In strides of about a second. Only between them does the host look at the card."""
    saved = noted = time.monotonic()
    stride = 1
    with deferred_stop() as stop:
        while behind := _behind(groups, target):
            began, stopping = time.monotonic(), stop.is_set()
            if stopping or began - saved > SAVE_SECONDS:
                for group in groups:
                    group.save(target)
                saved = began = time.monotonic()
            if stopping:
                raise Stopped
            on_step(min(behind.values()))
            train_to({stack: min(step + stride, target) for stack, step in behind.items()})
            now = time.monotonic()
            pace = (now - began) / min(stride, target - min(behind.values()))
            stride = max(1, int(REPORT_SECONDS / pace))
            if now - noted > STATUS_SECONDS:
                for group in groups:
                    group.note_progress(pace)
                noted = now
        for group in groups:
            group.save(target)


def _behind(groups: Sequence[Seeds], target: int) -> dict[Stack, int]:
    """The stacks that have not reached the target, each with the step of its last model."""
    return {group.stack: min(steps) for group in groups if (steps := group.steps_behind(target))}
