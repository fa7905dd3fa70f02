"""Taking models from wherever they were left to their last checkpoint, scoring each on the way."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from twinlens.lab.analysis import evaluation
from twinlens.lab.analysis.network import Network
from twinlens.lab.runner.signals import Stopped, deferred_stop
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.training import checkpoints
from twinlens.lab.training.batches import batch
from twinlens.lab.training.step import Loss, State, trainer
from twinlens.support.files import read_json, write_json, write_whole
from twinlens.support.tensors import Damaged, read_tensors

SAVE_SECONDS = 45
REPORT_SECONDS = 1
STATUS_SECONDS = 5


def finish(runs: Sequence["ModelRun"], on_progress: Callable[[float], None]) -> None:
    """Several runs must be seeds of one condition. They then share each compiled step."""
    for step in runs[0].member.checkpoints:
        _train_to(step, [run for run in runs if run.resume_for(step)], on_progress)
        for run in runs:
            run.score(step)
    for run in runs:
        run.tidy()


def _train_to(target: int, runs: list["ModelRun"], on_progress: Callable[[float], None]) -> None:
    saved = reported = noted = began = time.monotonic()
    made = 0
    with deferred_stop() as stop:
        while behind := [run for run in runs if run.step < target and not run.diverged]:
            now, first = time.monotonic(), behind[0]
            if stop.is_set() or now - saved > SAVE_SECONDS:
                for run in behind:
                    run.save_resume_point()
                saved = now
            if stop.is_set():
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
            for run, result in zip(behind, first.trainer.steps(states, batches), strict=True):
                run.advance(*result)
            made += 1
        for run in runs:
            run.save(run.folder.checkpoint(run.member, target))


class ModelRun:
    """One model's state, and its files."""

    state: State

    def __init__(
        self, folder: RunFolder, member: Member, on_warning: Callable[[str], None]
    ) -> None:
        self.folder, self.member, self.on_warning = folder, member, on_warning
        self.trainer = trainer(member.plan, folder.config.training.recipe)
        self.losses = array("f")
        self.diverged = folder.diverged_at(member) is not None

    @property
    def step(self) -> int:
        return len(self.losses)

    def resume_for(self, target: int) -> bool:
        """Whether that checkpoint is still to be made. If so, take up the furthest state on the
        way to it: in memory, on disk, or the very start."""
        if self.diverged or self._intact(self.folder.checkpoint(self.member, target)):
            return False
        for step, path in reversed(self.folder.saved(self.member).items()):
            if self.step < step <= target and self._intact(path):
                self.state, losses = checkpoints.load_state(path, self.trainer)
                self.losses = array("f", losses.tobytes())
        if not self.step:
            self.state = self.trainer.start(self.member.seed or 0)
        return True

    def batch(self) -> Sentences:
        size = self.trainer.recipe.batch_size
        return batch(self.folder.splits["train"], size, self.member.seed or 0, self.step)

    def advance(self, state: State, loss: Loss) -> None:
        self.state = state
        self.losses.append(float(loss))
        if not math.isfinite(self.losses[-1]):
            self._diverge()

    def tidy(self) -> None:
        if not self.diverged:
            last = self.folder.checkpoint(self.member, self.member.steps)
            self._log(read_tensors(last)["losses"])
        for path in self._resume_points(up_to=self.member.steps):
            path.unlink()

    def _diverge(self) -> None:
        self.diverged = True
        write_json(self.folder.divergence(self.member), {"step": self.step})

    def _intact(self, path: Path) -> bool:
        """Whether the file is there and whole. A damaged one is removed, with a warning."""
        if not path.exists():
            return False
        try:
            read_tensors(path)
        except Damaged:
            self.on_warning(f"{path} is damaged, so training falls back to the checkpoint before.")
            path.unlink()
            return False
        return True

    def save(self, path: Path) -> None:
        if self.diverged or not np.isfinite(np.asarray(self.state.weights)).all():
            return self._diverge()
        losses = np.array(self.losses, np.float32)
        if self.step >= self.folder.furthest(self.member):  # not while mending an earlier one
            self._log(losses)
            self.note_progress(None)
        return checkpoints.save(path, self.member.plan, self.state, losses)

    def save_resume_point(self) -> None:
        self.save(self.folder.resume_point(self.member, self.step))
        for older in self._resume_points(up_to=self.step)[:-2]:
            older.unlink()

    def _resume_points(self, up_to: int) -> list[Path]:
        saved = self.folder.saved(self.member, "resume")
        return [path for step, path in saved.items() if step <= up_to]

    def _log(self, losses: np.ndarray) -> None:
        write_whole(self.folder.model(self.member) / "loss.csv", _loss_log(losses))

    def note_progress(self, seconds_per_step: float | None) -> None:
        path = self.folder.progress(self.member)
        pace = seconds_per_step or (read_json(path) or {}).get("seconds_per_step")
        loss = float(np.mean(self.losses[-100:])) if self.losses else None
        write_json(path, {"step": self.step, "loss": loss, "seconds_per_step": pace})

    def score(self, step: int) -> None:
        if self.diverged:
            return
        folder, member = self.folder, self.member
        wanted = {folder.evaluation(member, step): folder.sentences_at(member, step)}
        if step == member.steps:  # so that a change over training is not a change of sentences
            fewer = folder.config.analysis.earlier_sentences
            wanted[folder.evaluation(member, step, fewer=True)] = fewer
        for path, most in wanted.items():
            if read_json(path) is None:
                network = Network.load(folder, member, step)
                write_json(path, evaluation.accuracy(network, self.folder.splits, most))
        if step == member.steps and read_json(path := folder.inspection(member)) is None:
            write_json(
                path, evaluation.inspect(Network.load(folder, member, step), self.folder.splits)
            )


def _loss_log(losses: np.ndarray) -> str:
    """The mean loss up to each logged step, in windows that widen as 1, 2, … 99, 100, 110, …."""
    lines, start = ["step,loss"], 0
    while start < len(losses):
        end = min(start + 10 ** max(0, len(str(start)) - 2), len(losses))
        lines.append(f"{end},{losses[start:end].mean(dtype=np.float64):.6g}")
        start = end
    return "\n".join(lines) + "\n"
