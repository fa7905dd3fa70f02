"""One model's files while it trains, whichever engine trains it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.support.files import read_json, write_json, write_whole
from twinlens.support.tensors import is_intact, read_tensors, write_tensors

RECENT_STEPS = 100
"""The loss that `status` shows is the mean of so many."""


@dataclass
class ModelFiles:
    folder: RunFolder
    member: Member
    on_warning: Callable[[str], None]

    def __post_init__(self) -> None:
        self.diverged = self.folder.diverged_at(self.member) is not None

    def lacks(self, step: int) -> bool:
        """Whether that checkpoint is still to be made."""
        return not (self.diverged or self._intact(self.folder.checkpoint(self.member, step)))

    def furthest_between(self, after: int, up_to: int) -> Path | None:
        """The latest whole checkpoint or resume point in that span of steps."""
        for step, path in reversed(self.folder.saved(self.member).items()):
            if after < step <= up_to and self._intact(path):
                return path
        return None

    def _intact(self, path: Path) -> bool:
        """Whether the file is there and whole. A damaged one is removed, with a warning."""
        if path.exists() and not is_intact(path):
            self.on_warning(f"{path} is damaged, so training falls back to the checkpoint before.")
            path.unlink()
        return path.exists()

    def diverge(self, step: int) -> None:
        if not self.diverged:
            self.diverged = True
            write_json(self.folder.divergence(self.member), {"step": step})

    def save(self, checkpoint: Mapping[str, np.ndarray], target: int) -> None:
        """As the `target` checkpoint if it is that far, and otherwise as a point to resume from."""
        losses, folder = checkpoint["losses"], self.folder
        weights = (values for name, values in checkpoint.items() if name.startswith("weights."))
        if not all(np.isfinite(values).all() for values in weights):
            self.diverge(len(losses))
        if self.diverged:
            return
        if len(losses) >= folder.furthest(self.member):  # not while mending an earlier one
            self._log(losses)
            self.note_progress(len(losses), losses, None)
        if len(losses) == target:
            write_tensors(folder.checkpoint(self.member, target), checkpoint)
            return
        write_tensors(folder.resume_point(self.member, len(losses)), checkpoint)
        for older in self._resume_points(up_to=len(losses))[:-2]:
            older.unlink()

    def note_progress(self, step: int, losses: np.ndarray, seconds_per_step: float | None) -> None:
        path = self.folder.progress(self.member)
        pace = seconds_per_step or (read_json(path) or {}).get("seconds_per_step")
        loss = float(np.mean(losses[-RECENT_STEPS:], dtype=np.float64)) if len(losses) else None
        write_json(path, {"step": step, "loss": loss, "seconds_per_step": pace})

    def tidy(self) -> None:
        if not self.diverged:
            last = self.folder.checkpoint(self.member, self.member.steps)
            self._log(read_tensors(last)["losses"])
        for path in self._resume_points(up_to=self.member.steps):
            path.unlink()

    def _resume_points(self, up_to: int) -> list[Path]:
        saved = self.folder.saved(self.member, "resume")
        return [path for step, path in saved.items() if step <= up_to]

    def _log(self, losses: np.ndarray) -> None:
        write_whole(self.folder.model(self.member) / "loss.csv", _loss_log(losses))


def _loss_log(losses: np.ndarray) -> str:
    """The mean loss up to each logged step, in windows that widen as 1, 2, … 99, 100, 110, …."""
    lines, start = ["step,loss"], 0
    while start < len(losses):
        end = min(start + 10 ** max(0, len(str(start)) - 2), len(losses))
        lines.append(f"{end},{losses[start:end].mean(dtype=np.float64):.6g}")
        start = end
    return "\n".join(lines) + "\n"
