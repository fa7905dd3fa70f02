"""Doing one task, inside a worker."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from twinlens.dyck.language import Sentences
from twinlens.dyck.splits import SPLITS, Split
from twinlens.study.folder import RunFolder
from twinlens.study.train import ModelRun, finish
from twinlens.study.work import Compare, Task, Train


class Performer:
    def __init__(self, folder: RunFolder, tell: Callable[..., None]) -> None:
        self.folder, self.tell = folder, tell

    @cached_property
    def splits(self) -> dict[Split, Sentences]:
        return {split: self.folder.read_split(split) for split in SPLITS}

    def perform(self, task: Task) -> Any:
        # The lens is imported only when needed, so that a training job carries none of it.
        if isinstance(task, Train):
            members = [self.folder.config.members[name] for name in task.models]
            runs = [
                ModelRun(self.folder, member, self.splits, lambda text: self.tell(warning=text))
                for member in members
            ]
            return finish(runs, lambda share: self.tell(progress=share))
        if isinstance(task, Compare):
            from twinlens.study.compare import compare

            return compare(task, self.folder, self.splits)
        from twinlens.study.trial import trial

        return trial(self.folder.config, task.model)
