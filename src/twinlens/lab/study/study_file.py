"""Reading a preset or a study file, with `--set` on top, into checked settings."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from twinlens.errors import InputError, unknown
from twinlens.lab.study.config import Config
from twinlens.lab.study.config_sections import FAMILIES, Shape, settings_of
from twinlens.lab.study.sweep import flattened
from twinlens.lab.tasks import catalogue
from twinlens.lab.tasks.base import Data, StudyTask
from twinlens.support.text import TextFile

_FOLDER = Path(__file__).parent / "presets"
PRESETS = sorted(path.stem for path in _FOLDER.glob("*.toml"))
BASE = "paper"

Toml = dict[str, Any]


def load_config(
    source: str, assignments: Sequence[str] = (), earlier: Mapping[str, Any] | None = None
) -> Config:
    """`earlier` is the manifest of the folder that the study goes into, if that has one."""
    settings = _read(source, Path(), ())
    changes = [_normalised(_parse_assignment(each), Path()) for each in assignments]
    for change in changes:
        settings = _extended(settings, change)
    for change in changes:
        _check_not_swept(change, _table(settings, "sweep"))
    stored = earlier["task"] if earlier else None
    return _validate(settings, lambda data: catalogue.current_task(data, stored))


def stored_config(manifest: Mapping[str, Any], *, trust_code: bool = False) -> Config:
    """A run folder's settings. Nothing that they name is read or imported."""
    return _validate(
        manifest["config"],
        lambda data: catalogue.stored_task(data, manifest["task"], trust_code=trust_code),
    )


def to_store(config: Config) -> dict[str, Any]:
    """What `stored_config` reads."""
    return {"config": config.model_dump(), "task": asdict(config.outline)}


def _validate(settings: Toml, task_of: Callable[[Data], StudyTask]) -> Config:
    try:
        return Config.model_validate(settings, context=task_of)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing, so it is the one to report.
        raise _explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")) from None


def _read(source: str, beside: Path, reading: tuple[Path, ...]) -> Toml:
    path = _FOLDER / f"{source}.toml" if source in PRESETS else beside / Path(source).expanduser()
    if not path.exists() and not path.suffix:
        raise unknown("preset", source, PRESETS)
    if path.resolve() in reading:
        raise InputError(f"{path} ends up extending itself. Extend a preset instead.")
    try:
        settings = _normalised(tomllib.loads(TextFile(path).read()), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from None
    if not settings:
        raise InputError(f'{path} has no settings. Begin it with: extends = "quick"')
    if source == BASE:
        return settings
    parent = settings.pop("extends", BASE)
    if not isinstance(parent, str):
        raise InputError(f'In {path}, extends must be a name in quotes, as in extends = "quick".')
    return _extended(_read(parent, path.parent, (*reading, path.resolve())), settings)


def _normalised(settings: Toml, folder: Path) -> Toml:
    """With one spelling for the keys of `[sweep]`, and paths in `[data.files]` that do not depend
    on where the study is run from."""
    if "sweep" in settings:
        settings["sweep"] = flattened(settings["sweep"])
    data = settings.get("data")
    files = data.get("files") if isinstance(data, dict) else None
    if isinstance(files, dict):
        for split, path in files.items():
            if isinstance(path, str):
                files[split] = str((folder / Path(path).expanduser()).absolute())
    return settings


def _extended(base: Toml, changes: Toml) -> Toml:
    """A change of task, or of architectures, leaves behind the settings that only the old had."""
    if "task" in (data := _table(changes, "data")):
        kept = catalogue.settings_of(data["task"]).model_fields
        base = base | {"data": {k: v for k, v in _table(base, "data").items() if k in kept}}
    names = _table(changes, "models").get("architectures")
    if isinstance(names, list) and all(name in FAMILIES for name in names):
        unused = set(Shape.model_fields).difference(*map(settings_of, names))
        base = base | {
            "models": {k: v for k, v in _table(base, "models").items() if k not in unused}
        }
    return _merged(base, changes)


def _table(settings: Toml, name: str) -> Toml:
    table = settings.get(name)
    return table if isinstance(table, dict) else {}


def _check_not_swept(changes: Toml, sweep: Toml) -> None:
    """A setting that is swept takes its values from there, so another would be ignored."""
    for key, value in flattened(changes).items():
        if isinstance(sweep.get(key), list) and value not in sweep[key]:
            raise InputError(f"{key} is swept. To change its values, set sweep.{key}=[...].")


def _merged(base: Toml, changes: Toml) -> Toml:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _parse_assignment(assignment: str) -> Toml:
    """`KEY=VALUE` in TOML. A shell removes quotes, so a bare word is taken as text."""
    key, _, value = (part.strip() for part in assignment.partition("="))
    word = r"[^\s\[\]{}\"',]+"
    requoted = re.sub(word, lambda found: f"'{found[0]}'", value)
    for attempt in (value, requoted):
        try:
            return tomllib.loads(f"{key} = {attempt}")
        except tomllib.TOMLDecodeError:
            continue
    raise InputError(
        f"Cannot read --set {assignment!r}. Write KEY=VALUE with the value in TOML, as in "
        "training.steps=8000 or 'models.widths=[16,32]'."
    )


def _explain(error: Mapping[str, Any]) -> InputError:
    cause, place = error.get("ctx", {}).get("error"), error["loc"]
    if isinstance(cause, InputError):
        return cause
    key = _key(place)
    if error["type"] == "extra_forbidden":
        return _unknown_key(key, place)
    if error["type"] == "missing":
        return InputError(f"{key} is missing. Add it.")
    if cause:
        return InputError(f"{key} {cause}")
    wanted = re.sub(r"^\w+ should", "should", error["msg"]).replace("valid ", "")
    wanted = re.sub(r"a dictionary.*", "a table", wanted).replace("a integer", "a whole number")
    wanted = re.sub(r" after validation.*", "", wanted)
    return InputError(f"{key} {wanted}; found {error['input']!r}.")


def _key(place: Sequence[str | int]) -> str:
    """The dotted key, without the list indexes and names of types that Pydantic adds to it."""
    return ".".join(p for p in place if isinstance(p, str) and p != "bool" and "[" not in p)


def _unknown_key(key: str, place: Sequence[str]) -> InputError:
    everywhere = _keys(Config, "")
    for task, settings in catalogue.SETTINGS.items():
        if key in (own := _keys(settings, "data.")):
            return InputError(f'{key} belongs to the task "{task}". Remove it, or set data.task.')
        everywhere += own
    if len(place) > 2:  # in a variant, whose name is the user's own
        everywhere = [known.replace(".NAME.", f".{place[2]}.") for known in everywhere]
    misplaced = [known for known in everywhere if known.rpartition(".")[2] == place[-1]]
    if misplaced:
        return InputError(f"Unknown key {key!r}. Did you mean {misplaced[0]!r}?")
    return unknown("key", key, ["extends", *everywhere])


def _keys(section: type[BaseModel], prefix: str) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind, joint in (
            (field.annotation, "."),
            *((a, ".NAME.") for a in get_args(field.annotation)),
        ):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += _keys(kind, prefix + name + joint)
    return keys
