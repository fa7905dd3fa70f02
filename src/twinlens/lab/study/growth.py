"""A folder's study may grow, but may not change into a different one."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.lab.study.conditions import as_text
from twinlens.lab.study.config import Config, Member
from twinlens.lab.study.study_file import stored_config

_MAY_RISE = ("training.steps", "data.eval_sentences")
_MAY_CHANGE = (*_MAY_RISE, "training.engine", "data.shifted")
_MAY_GAIN = ("models.architectures", "models.widths", "models.seeds", "analysis.measures")


def architectures(config: Config) -> dict[str, dict[str, Any]]:
    """What each name stands for. A folder remembers all that it has been given."""
    return {
        name: {"family": config.models.base_of(name), **config.unswept_shape(name)}
        for name in config.models.architectures
    }


def check_growth(folder: Path, manifest: Mapping[str, Any], new: Config) -> None:
    """Refuse settings that would invalidate stored models, or drop finished ones from the tables.

    Only what was finished binds, so growth that was begun by mistake can be taken back.
    """
    if manifest.get("weights_only"):
        raise InputError(
            f"{folder} keeps only final weights, so it cannot train. Use another folder."
        )
    differences = list(_invalidating(manifest, new))
    if manifest["last_finished"]:
        differences += _shrinking(
            stored_config({**manifest, "config": manifest["last_finished"]}), new
        )
    there, here = stored_config(manifest).training.loss_average, new.training.loss_average
    if there != here and len(differences) == 1:
        raise InputError(
            f"{folder} was begun with training.loss_average = {there!r}, and this study has "
            f"{here!r}. To carry on, add: --set training.loss_average={there}"
        )
    if differences:
        raise InputError(
            f"{folder} holds a different study: {'; '.join(differences)}. Use another folder. "
            "A study can gain seeds, widths, architectures, swept values, steps, eval_sentences "
            "and measures."
        )


def _flat(config: Config) -> dict[str, Any]:
    sections = config.model_dump().items()
    return {f"{name}.{key}": value for name, section in sections for key, value in section.items()}


def _invalidating(manifest: Mapping[str, Any], new: Config) -> Iterator[str]:
    old = stored_config(manifest)
    before, after = _flat(old), _flat(new)
    if old.data.task != new.data.task:
        yield f"data.task is {old.data.task!r} there and {new.data.task!r} here"
        return
    for settings in (before, after):  # a file may move; its hash is checked instead
        settings["data.files"] = sorted(settings["data.files"])
    for key, was in before.items():
        if key.startswith(("data.", "training.")) and key not in _MAY_CHANGE and after[key] != was:
            yield f"{key} is {was!r} there and {after[key]!r} here"
    there, here = old.outline, new.outline
    if (there.vocabulary, there.answers) != (here.vocabulary, here.answers):
        yield "the task's tokens have changed"
    if list(there.splits) != list(here.splits):
        yield f"the splits are {list(there.splits)} there and {list(here.splits)} here"
    for name, settings in architectures(new).items():
        for key, was in manifest["architectures"].get(name, {}).items():
            if settings[key] != was:
                yield f"{name} has {key} {was!r} there and {settings[key]!r} here"


def _shrinking(finished: Config, new: Config) -> Iterator[str]:
    before, after = _flat(finished), _flat(new)
    shrunk = [key for key in _MAY_RISE if after[key] < before[key]]
    shrunk += [key for key in _MAY_GAIN if not set(before[key]) <= set(after[key])]
    for key in shrunk:
        yield f"{key} is {before[key]!r} there and {after[key]!r} here"
    lost = next((old for name, old in finished.members.items() if name not in new.members), None)
    if lost and not shrunk:
        kept = _swept_values(lost, finished, new) or "its values"
        yield f"[sweep] would drop the finished model {lost.name}, unless it lists {kept}"


def _swept_values(member: Member, finished: Config, new: Config) -> str:
    """The model's values that the new sweep lacks."""
    had = {f"training.{name}": value for name, value in finished.training}
    had |= {f"models.{n}": x for n, x in finished.unswept_shape(member.architecture).items()}
    had |= {key: value for key, value in member.factors.items() if value is not None}
    keys = dict.fromkeys([*finished.factors, *new.factors])
    return ", ".join(
        f"{key} = {as_text(had[key])}" for key in keys if had[key] not in new.factors.get(key, ())
    )
