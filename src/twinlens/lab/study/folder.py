"""Where everything lives in a run folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from twinlens.errors import InputError
from twinlens.lab.study.config import Config, Member
from twinlens.lab.study.study_file import stored_config
from twinlens.lab.tasks.examples import Examples
from twinlens.support.files import PARTIAL, read_json
from twinlens.support.manifest import read_manifest
from twinlens.support.tensors import is_intact, read_tensors, write_tensors

OURS = ("data", "models", "analysis", "tables", "figures", "report.html")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: Config

    @staticmethod
    def open(path: Path, *, trust_code: bool = False) -> "RunFolder":
        manifest = read_manifest(path)
        if manifest["kind"] != "study":
            raise InputError(f"{path} holds a {manifest['kind']}. Give a study's run folder.")
        return RunFolder(path, stored_config(manifest, trust_code=trust_code))

    def split_path(self, split: str) -> Path:
        return self.path / "data" / f"{split}.safetensors"

    def read_split(self, split: str) -> Examples:
        return self.config.task.from_arrays(read_tensors(self.split_path(split)))

    @cached_property
    def splits(self) -> dict[str, Examples]:
        return {split: self.read_split(split) for split in self.config.outline.stored_splits}

    def write_split(self, split: str, examples: Examples) -> None:
        write_tensors(self.split_path(split), self.config.task.to_arrays(examples))

    def model(self, member: Member) -> Path:
        return self.path / "models" / member.name

    def checkpoint(self, member: Member, step: int) -> Path:
        return self.model(member) / f"step-{step:09d}.safetensors"

    def resume_point(self, member: Member, step: int) -> Path:
        """A checkpoint between two of the ladder's, kept only until later ones exist."""
        return self.model(member) / f"resume-{step:09d}.safetensors"

    def saved(self, member: Member, kind: str = "*") -> dict[int, Path]:
        """The model's checkpoints by step, earliest first. `kind` is `step` or `resume`."""
        paths = self.model(member).glob(f"{kind}-{'[0-9]' * 9}.safetensors")
        return dict(sorted((int(path.stem[-9:]), path) for path in paths))

    def furthest(self, member: Member) -> int:
        """The latest step saved on the way to the model's last."""
        return max((step for step in self.saved(member) if step <= member.steps), default=0)

    def progress(self, member: Member) -> Path:
        return self.model(member) / "progress.json"

    def divergence(self, member: Member) -> Path:
        return self.model(member) / "diverged.json"

    def diverged_at(self, member: Member) -> int | None:
        step = (read_json(self.divergence(member)) or {}).get("step")
        return step if step is not None and step <= member.steps else None

    def sentences_at(self, member: Member, step: int) -> int | None:
        """How many of a split's sentences a checkpoint is scored on; None for all of them.

        The untrained network gets as many as the last, because it is its floor.
        """
        if step in (0, member.steps):
            return self.config.similarity_sample
        return self.config.analysis.earlier_sentences

    def evaluation(self, member: Member, step: int, *, fewer: bool = False) -> Path:
        """With `fewer`, its scores on the sentences that the earlier checkpoints get."""
        most = self.config.analysis.earlier_sentences if fewer else self.sentences_at(member, step)
        size = f"{most or 'all'}-of-{self.config.data.eval_sentences}"
        return self.path / "analysis" / member.name / f"accuracy-{step}-{size}.json"

    def answers(self, member: Member) -> dict[str, Path]:
        """Where its last step is scored on a sample, also its answers on the whole of each split.
        The accuracy of those lies beside them, as JSON."""
        name = f"answers-{member.steps}-{{}}-{self.config.data.eval_sentences}.safetensors"
        splits = self.config.outline.splits if self.config.similarity_sample else ()
        return {each: self.path / "analysis" / member.name / name.format(each) for each in splits}

    def has_answered(self, member: Member, split: str) -> bool:
        path = self.answers(member)[split]
        return is_intact(path) and read_json(path.with_suffix(".json")) is not None

    def inspection(self, member: Member) -> Path:
        name = f"inside-{member.steps}-{self.config.data.eval_sentences}.json"
        return self.path / "analysis" / member.name / name

    def finished(self, member: Member) -> bool:
        """Whether the model is trained and its checkpoints scored. Its `answers` may follow."""
        needed = [self.checkpoint(member, step) for step in member.checkpoints]
        needed += [self.evaluation(member, step) for step in member.checkpoints]
        needed += [self.evaluation(member, member.steps, fewer=True), self.inspection(member)]
        return all(path.exists() for path in needed)

    def intact(self, member: Member) -> bool:
        """Whether every checkpoint is there and passes its checksum."""
        return all(is_intact(self.checkpoint(member, step)) for step in member.checkpoints)

    def sweep(self) -> None:
        """Remove the half-written files that a killed run left behind."""
        for path in self.path.rglob(f".*{PARTIAL}"):
            path.unlink(missing_ok=True)
