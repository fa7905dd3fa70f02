"""From `[data]` to its task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, unknown
from twinlens.lab.tasks import drawn, tokens
from twinlens.lab.tasks.base import Data, StudyTask
from twinlens.lab.tasks.dyck.task import NAME as DYCK
from twinlens.lab.tasks.dyck.task import DyckData, DyckTask
from twinlens.lab.tasks.outline import TRAIN, Outline, Split
from twinlens.support.imports import is_import_path
from twinlens.support.text import TextFile

DEFAULT = DYCK
SETTINGS: dict[str, type[Data]] = {
    DYCK: DyckData,
    "tokens": tokens.TokenData,
    **dict.fromkeys(drawn.BUILT_IN, drawn.DrawnData),
}
Stored = Mapping[str, Any] | None
"""An outline, as `run.json` holds it."""


def settings_of(task: object) -> type[Data]:
    if isinstance(task, str) and is_import_path(task):
        return drawn.DrawnData
    if not isinstance(task, str) or task not in SETTINGS:
        raise unknown("task", task, [*SETTINGS, "MODULE.CLASS"])
    return SETTINGS[task]


def stored_task(data: Data, stored: Stored, *, trust_code: bool = False) -> StudyTask:
    """As a run folder knows it. This reads no file, and imports none of a user's code."""
    if isinstance(data, DyckData):
        return DyckTask(data)
    if not stored:
        raise InputError("run.json does not describe its task. Run the study in a new folder.")
    splits = {name: Split(**split) for name, split in stored["splits"].items()}
    outline = Outline(**{**stored, "splits": splits})
    if isinstance(data, tokens.TokenData):
        return tokens.TokenTask(data, outline)
    return drawn.DrawnTask(data, outline, trusted=trust_code)


def current_task(data: Data, stored: Stored) -> StudyTask:
    """For a study that is about to run: as its files or its code now stand."""
    if isinstance(data, drawn.DrawnData):
        return drawn.DrawnTask(data, drawn.outline_of(data), trusted=True)
    if isinstance(data, tokens.TokenData):
        moved = stored and stored["name"] == data.task and not Path(data.files[TRAIN]).exists()
        if not moved:
            return tokens.TokenTask(data, tokens.outline_of(data, file_text(data, TRAIN)))
    return stored_task(data, stored)


def file_text(data: Data, split: str) -> str:
    try:
        return TextFile(data.files[split], data.encoding).read()
    except InputError as error:
        raise InputError(str(error).replace("--encoding (encoding=)", "data.encoding")) from None
