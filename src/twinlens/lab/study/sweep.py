"""`[sweep]`: settings that take several values, each crossed with every other."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from pydantic import ValidationError

from twinlens.errors import InputError, unknown
from twinlens.lab.study.config_sections import Shape, Training

Sweep = dict[str, list[Any]]

_OF_THE_STUDY = ("training.checkpoints_per_decade", "training.engine")
FACTORS = [
    *(key for name in Training.model_fields if (key := f"training.{name}") not in _OF_THE_STUDY),
    *(f"models.{name}" for name in Shape.model_fields),
]


def flattened(table: Any) -> Any:
    """TOML reads a dotted key without its quotes as a table within a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": values for inner, values in value.items()}
        else:
            flat[key] = value
    return flat


def checked(sweep: Mapping[str, Any], training: Training) -> Sweep:
    """With each value as its setting would hold it, so that 0 and 0.0 are one."""
    found = {}
    for key, values in sweep.items():
        _check_key(key)
        if not isinstance(values, list) or not values:
            raise InputError(f"In [sweep], {key} needs a list of values, as in [0, 0.1].")
        found[key] = [_value(key, value, training) for value in values]
        if len(set(found[key])) < len(values):
            raise InputError(f"In [sweep], {key} lists a value twice. List each once.")
    return dict(sorted(found.items()))


def _check_key(key: str) -> None:
    if key in FACTORS:
        return
    if key in ("models.widths", "models.seeds", "models.architectures"):
        raise InputError(f"{key} is a list already. Move it from [sweep] to [models].")
    if key in _OF_THE_STUDY or key.startswith(("data.", "analysis.", "slurm.")):
        raise InputError(
            f"{key} is shared by all of a study's models, so it cannot be swept. Run a study for "
            "each value."
        )
    if meant := [factor for factor in FACTORS if factor.endswith(f".{key.rpartition('.')[2]}")]:
        raise InputError(f"Unknown setting {key!r} in [sweep]. Did you mean {meant[0]!r}?")
    raise unknown("setting in [sweep]:", key, FACTORS)


def _value(key: str, value: Any, training: Training) -> Any:
    section, _, name = key.partition(".")
    try:
        if section == "training":
            return getattr(Training.model_validate(training.model_dump() | {name: value}), name)
        return getattr(Shape.model_validate({name: value}), name)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input ").replace("valid ", "")
        raise InputError(f"In [sweep], {key} {wanted}; found {value!r}.") from None


def combinations(sweep: Sweep) -> Iterator[dict[str, Any]]:
    """One value of each factor. With no factor there is one, and it is empty."""
    for values in product(*sweep.values()):
        yield dict(zip(sweep, values, strict=True))


def within(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{section}."
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}
