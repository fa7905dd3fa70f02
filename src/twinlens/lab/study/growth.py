"""A folder's study may grow, but may not change into a different one."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.lab.study.config import Config, Shape
from twinlens.lab.study.study_file import validate

_MAY_RISE = ("training.steps", "data.eval_sentences")
_MAY_CHANGE = (*_MAY_RISE, "training.engine")
_MAY_GAIN = ("models.architectures", "models.widths", "models.seeds", "analysis.measures")


def architectures(config: Config) -> dict[str, dict[str, Any]]:
    """What each name stands for. A folder remembers all that it has been given."""
    return {
        member.architecture: {
            key: getattr(member.plan, key) for key in ("family", *Shape.model_fields)
        }
        for member in config.members.values()
    }


def check_growth(folder: Path, manifest: Mapping[str, Any], new: Config) -> None:
    """Refuse settings that would invalidate stored models, or drop finished ones from the tables.

    Only what was finished binds, so growth that was begun by mistake can be taken back.
    """
    differences = list(_invalidating(manifest, new))
    if manifest["last_finished"]:
        differences += _shrinking(validate(manifest["last_finished"]), new)
    if differences:
        raise InputError(
            f"{folder} holds a different study: {'; '.join(differences)}. Use another folder. "
            "A study can gain seeds, widths, architectures, steps, eval_sentences and measures."
        )


def _flat(config: Config) -> dict[str, Any]:
    sections = config.model_dump().items()
    return {f"{name}.{key}": value for name, section in sections for key, value in section.items()}


def _invalidating(manifest: Mapping[str, Any], new: Config) -> Iterator[str]:
    before, after = _flat(validate(manifest["config"])), _flat(new)
    for settings in (before, after):  # a file may move; its hash is checked instead
        settings["data.files"] = sorted(settings["data.files"])
    for key, was in before.items():
        if key.startswith(("data.", "training.")) and key not in _MAY_CHANGE and after[key] != was:
            yield f"{key} is {was!r} there and {after[key]!r} here"
    for name, settings in architectures(new).items():
        for key, was in manifest["architectures"].get(name, {}).items():
            if settings[key] != was:
                yield f"{name} has {key} {was!r} there and {settings[key]!r} here"


def _shrinking(finished: Config, new: Config) -> Iterator[str]:
    before, after = _flat(finished), _flat(new)
    for key in (*_MAY_RISE, *_MAY_GAIN):
        was, now = before[key], after[key]
        shrunk = now < was if key in _MAY_RISE else not set(was) <= set(now)
        if shrunk:
            yield f"{key} is {was!r} there and {now!r} here"
