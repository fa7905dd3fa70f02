"""Where each model of a study stands. It only reads, so it is safe while the study runs."""

import time
from dataclasses import dataclass

from twinlens.lab.runner.occupancy import is_locked, queued_jobs
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.support.files import read_json

_RECENT_SECONDS = 60


@dataclass(frozen=True)
class Standing:
    model: str
    step: int
    steps: int
    loss: float | None
    state: str
    seconds_left: float | None


def is_running(folder: RunFolder) -> bool:
    return is_locked(folder.path) or bool(queued_jobs(folder.path))


def standings(folder: RunFolder, running: bool) -> list[Standing]:
    members = list(folder.config.members.values())
    notes = {member.name: read_json(folder.progress(member)) or {} for member in members}
    # A model that has not started is expected to go at the pace of its other seeds.
    paces = {m.condition: pace for m in members if (pace := notes[m.name].get("seconds_per_step"))}
    found = []
    for member in members:
        note, state = notes[member.name], _state(folder, member, running)
        # Steps since the last save count only while the worker that made them is alive.
        step = note["step"] if note and state == "training" else folder.furthest(member)
        pace = None if state in ("finished", "diverged") else paces.get(member.condition)
        left = pace * (member.steps - step) if pace else None
        found.append(Standing(member.name, step, member.steps, note.get("loss"), state, left))
    return found


def _state(folder: RunFolder, member: Member, running: bool) -> str:
    if folder.diverged_at(member) is not None:
        return "diverged"
    if folder.finished(member) or (not running and folder.furthest(member) == member.steps > 0):
        return "finished"
    if not running:
        return "stopped" if folder.saved(member) else "not started"
    note = folder.progress(member)
    recent = note.exists() and time.time() - note.stat().st_mtime < _RECENT_SECONDS
    return "training" if recent else "waiting"
