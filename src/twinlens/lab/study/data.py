"""A study's splits: kept from before, read from the user's files, or drawn."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.base import StudyTask
from twinlens.lab.tasks.catalogue import file_text
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.tasks.outline import TRAIN
from twinlens.support.tensors import Damaged


@dataclass(frozen=True)
class Splits:
    sentences: dict[str, Examples]
    files: dict[str, dict[str, Any]]
    """For each split from a file: its hash, and how many lines were kept and dropped."""
    warnings: list[str]


def prepare(
    task: StudyTask,
    stored: Callable[[str], Examples] | None = None,
    recorded: Mapping[str, dict[str, Any]] | None = None,
) -> Splits:
    """`stored` and `recorded` are the splits, and the facts about files, that a folder holds."""
    data = task.data
    made: dict[str, Examples] = {}
    files: dict[str, dict[str, Any]] = {}
    warnings = []
    for split in task.outline.stored_splits:
        if split not in data.files:
            made[split] = _drawn(task, split, made, stored)
            continue
        path = Path(data.files[split])
        if stored and recorded and not path.exists():
            made[split], files[split] = stored(split), recorded[split]
            warnings.append(f"{path.name} is gone, so the run's own copy of {split} is used.")
        else:
            made[split], files[split] = _from_file(task, split, (recorded or {}).get(split))
        if dropped := files[split]["dropped_as_too_long"]:
            warnings.append(
                f"{dropped:,} lines of {path.name} are longer than the "
                f"{data.max_length} tokens that the models have positions for, and were "
                "dropped. Raise data.max_length to keep them."
            )
    if TRAIN in task.outline.splits:
        warnings.append(
            "There is no split but train, so the models are tested on what they were trained on. "
            "Name another under [data.files]."
        )
    return Splits(made, files, [*warnings, *task.overlaps(made)])


def _drawn(
    task: StudyTask,
    split: str,
    made: Mapping[str, Examples],
    stored: Callable[[str], Examples] | None,
) -> Examples:
    count = task.data.train_sentences if split == TRAIN else task.data.eval_sentences
    with suppress(Damaged):
        if stored:
            kept = stored(split)
            if not task.still_draws(split, kept):
                raise InputError(
                    f"The folder holds a different study: {task.data.task} no longer draws the "
                    f"{split} split that it began with. Restore its code, or use another folder."
                )
            if len(kept) == count:
                return kept
    return task.draw(split, count, made)


def _from_file(
    task: StudyTask, split: str, before: Mapping[str, Any] | None
) -> tuple[Examples, dict[str, Any]]:
    path, content = Path(task.data.files[split]), file_text(task.data, split)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if before and before["sha256"] != digest:
        raise InputError(
            f"The folder holds a different study: the file for data.files.{split} has changed "
            "since it began. Restore the file, or use another folder."
        )
    kept, dropped = task.read(path, content)
    return kept, {"sha256": digest, "sentences": len(kept), "dropped_as_too_long": dropped}


def training_sample(folder: RunFolder, count: int) -> Examples:
    """The first examples of training, whether or not the folder has them yet."""
    task = folder.config.task
    with suppress(Damaged):
        return folder.read_split(TRAIN)[:count]
    if TRAIN in task.data.files:
        return _from_file(task, TRAIN, None)[0][:count]
    return task.draw(TRAIN, count, {})
