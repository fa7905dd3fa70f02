"""Taking one model from wherever it was left to its last checkpoint, scoring each on the way."""

import math
import time
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from twinlens.dyck.language import Sentences
from twinlens.dyck.splits import Split
from twinlens.files import write_whole
from twinlens.study import evaluation
from twinlens.study.config import Member
from twinlens.study.folder import RunFolder, read_json, write_json
from twinlens.study.network import Network
from twinlens.study.signals import Stopped, deferred_stop
from twinlens.tensors import Damaged, read_tensors
from twinlens.training import checkpoints
from twinlens.training.batches import batch
from twinlens.training.step import State, trainer

SAVE_SECONDS = 45
REPORT_SECONDS = 1
STATUS_SECONDS = 5


class Diverged(Exception):
    pass


class ModelRun:
    def __init__(
        self,
        folder: RunFolder,
        member: Member,
        splits: Mapping[Split, Sentences],
        on_progress: Callable[[float], None],
        on_warning: Callable[[str], None],
    ) -> None:
        self.folder, self.member, self.splits = folder, member, splits
        self.on_progress, self.on_warning = on_progress, on_warning
        self.trainer = trainer(member.plan, folder.config.training.recipe)
        self.state: State | None = None
        self.losses = array("f")

    def finish(self) -> None:
        if self.folder.diverged_at(self.member) is not None:
            return
        try:
            for step in self.member.checkpoints:
                if not self._intact(self.folder.checkpoint(self.member, step)):
                    self._train_to(step)
                self._score(step)
            self._log(read_tensors(self.folder.checkpoint(self.member, step))["losses"])
        except Diverged:
            write_json(self.folder.divergence(self.member), {"step": len(self.losses)})
        for path in self._resume_points(up_to=self.member.steps):
            path.unlink()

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

    def _latest_state(self, target: int) -> State:
        """The furthest point on the way to `target`: in memory, on disk, or the very start."""
        for step, path in reversed(self.folder.saved(self.member).items()):
            if self.state is not None and step <= len(self.losses):
                break
            if step <= target and self._intact(path):
                self.state, losses = checkpoints.load_state(path, self.trainer)
                self.losses = array("f", losses.tobytes())
                break
        return self.state or self.trainer.start(self.member.seed or 0)

    def _train_to(self, target: int) -> None:
        self.state = self._latest_state(target)
        size, seed = self.trainer.recipe.batch_size, self.member.seed or 0
        began, first = time.monotonic(), len(self.losses)
        saved = reported = noted = began
        with deferred_stop() as stop:
            for step in range(first, target):
                now = time.monotonic()
                if stop.is_set() or now - saved > SAVE_SECONDS:
                    self._save_resume_point()
                    saved = now
                if stop.is_set():
                    raise Stopped
                if now - reported > REPORT_SECONDS:
                    self.on_progress(step / self.member.steps)
                    reported = now
                if now - noted > STATUS_SECONDS:
                    self._note_progress((now - began) / (step - first))
                    noted = now
                self.state, loss = self.trainer.step(
                    self.state, batch(self.splits["train"], size, seed, step)
                )
                self.losses.append(float(loss))
                if not math.isfinite(self.losses[-1]):
                    raise Diverged
            self._save(self.folder.checkpoint(self.member, target))

    def _save(self, path: Path) -> None:
        assert self.state is not None
        if not all(np.isfinite(np.asarray(weights)).all() for weights in self.state.weights):
            raise Diverged
        losses = np.array(self.losses, np.float32)
        if len(losses) >= self.folder.furthest(self.member):  # not while mending an earlier one
            self._log(losses)
            self._note_progress(None)
        checkpoints.save(path, self.member.plan, self.state, losses)

    def _save_resume_point(self) -> None:
        self._save(self.folder.resume_point(self.member, len(self.losses)))
        for older in self._resume_points(up_to=len(self.losses))[:-2]:
            older.unlink()

    def _resume_points(self, up_to: int) -> list[Path]:
        saved = self.folder.saved(self.member, "resume")
        return [path for step, path in saved.items() if step <= up_to]

    def _log(self, losses: np.ndarray) -> None:
        write_whole(self.folder.model(self.member) / "loss.csv", _loss_log(losses))

    def _note_progress(self, seconds_per_step: float | None) -> None:
        path = self.folder.progress(self.member)
        pace = seconds_per_step or (read_json(path) or {}).get("seconds_per_step")
        loss = float(np.mean(self.losses[-100:])) if self.losses else None
        write_json(path, {"step": len(self.losses), "loss": loss, "seconds_per_step": pace})

    def _score(self, step: int) -> None:
        folder, member = self.folder, self.member
        if read_json(path := folder.evaluation(member, step)) is None:
            network = Network.load(folder, member, step)
            records = evaluation.accuracy(network, self.splits, folder.sentences_at(member, step))
            write_json(path, records)
        if step == member.steps and read_json(path := folder.inspection(member)) is None:
            write_json(path, evaluation.inspect(Network.load(folder, member, step), self.splits))


def _loss_log(losses: np.ndarray) -> str:
    """The mean loss up to each logged step, in windows that widen as 1, 2, … 99, 100, 110, …."""
    lines, start = ["step,loss"], 0
    while start < len(losses):
        end = min(start + 10 ** max(0, len(str(start)) - 2), len(losses))
        lines.append(f"{end},{losses[start:end].mean(dtype=np.float64):.6g}")
        start = end
    return "\n".join(lines) + "\n"
