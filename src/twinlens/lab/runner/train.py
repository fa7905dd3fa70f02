"""Taking models from wherever they were left to their last checkpoint, scoring each on the way."""

import math
import time
from array import array
from collections.abc import Callable, Sequence

import jax
import numpy as np

from twinlens.lab.runner.scoring import score
from twinlens.lab.runner.signals import Stopped, deferred_stop
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.model_files import RECENT_STEPS, ModelFiles
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.training import checkpoints
from twinlens.lab.training.batches import Order
from twinlens.lab.training.dropout import key_at
from twinlens.lab.training.step import Loss, State, trainer

SAVE_SECONDS = 45
REPORT_SECONDS = 1
STATUS_SECONDS = 5
UNREAD_LOSSES = 50
"""Reading a loss waits for its step, and leaves a GPU idle, so they are read so many at a time."""


def finish(runs: Sequence["ModelRun"], on_progress: Callable[[float], None]) -> None:
    """Several runs must be seeds of one condition. They then share each compiled step."""
    for step in runs[0].member.checkpoints:
        _train_to(step, [run for run in runs if run.resume_for(step)], on_progress)
        for run in runs:
            if not run.files.diverged:
                score(run.files.folder, run.member, step)
    for run in runs:
        run.files.tidy()


def _train_to(target: int, runs: list["ModelRun"], on_progress: Callable[[float], None]) -> None:
    saved = reported = noted = began = time.monotonic()
    made = 0
    with deferred_stop() as stop:
        while behind := [run for run in runs if run.step < target and not run.files.diverged]:
            now, first, stopping = time.monotonic(), behind[0], stop.is_set()
            if stopping or now - saved > SAVE_SECONDS:
                for run in behind:
                    run.save(target)
                saved = now
            if stopping:
                raise Stopped
            if now - reported > REPORT_SECONDS:
                on_progress(first.step / first.member.steps)
                reported = now
            if made == 1:  # the first step may have been spent compiling
                began = now
            if now - noted > STATUS_SECONDS:
                for run in behind:
                    run.note_progress((now - began) / (made - 1) if made > 1 else None)
                noted = now
            states, batches = [run.state for run in behind], [run.batch() for run in behind]
            keys = [key_at(run.member.seed or 0, run.step) for run in behind]
            for run, result in zip(behind, first.trainer.steps(states, batches, keys), strict=True):
                run.advance(*result)
            made += 1
        for run in runs:
            run.save(target)


class ModelRun:
    """One model's state in the JAX engine."""

    state: State

    def __init__(
        self, folder: RunFolder, member: Member, on_warning: Callable[[str], None]
    ) -> None:
        self.member, self.files = member, ModelFiles(folder, member, on_warning)
        self.trainer = trainer(member.plan, member.recipe)
        self._train = folder.splits["train"]
        self._order = Order(len(self._train), member.seed or 0)
        self._losses = array("f")
        self._unread: list[Loss] = []

    @property
    def step(self) -> int:
        return len(self._losses) + len(self._unread)

    def resume_for(self, target: int) -> bool:
        """Whether that checkpoint is still to be made. If so, take up the furthest state on the
        way to it: in memory, on disk, or the very start."""
        if not self.files.lacks(target):
            return False
        if path := self.files.furthest_between(self.step, target):
            self.state, losses = checkpoints.load_state(path, self.trainer)
            self._losses = array("f", losses.tobytes())
        if not self.step:
            self.state = self.trainer.start(self.member.seed or 0)
        return True

    def batch(self) -> Examples:
        return self._train[self._order.batch(self.member.recipe.batch_size, self.step)]

    def advance(self, state: State, loss: Loss) -> None:
        self.state = state
        self._unread.append(loss)
        if len(self._unread) == UNREAD_LOSSES:
            self._read_losses()

    def _read_losses(self) -> None:
        for loss in jax.device_get(self._unread):
            self._losses.append(float(loss))
            if not math.isfinite(loss):
                self.files.diverge(len(self._losses))
        self._unread = []

    def save(self, target: int) -> None:
        self._read_losses()
        losses = np.array(self._losses, np.float32)
        self.files.save(checkpoints.as_checkpoint(self.member.plan, self.state, losses), target)

    def note_progress(self, seconds_per_step: float | None) -> None:
        self._read_losses()
        recent = np.array(self._losses[-RECENT_STEPS:])
        self.files.note_progress(self.step, recent, seconds_per_step)
