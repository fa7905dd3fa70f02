"""From what a user passes to subjects, and the rows that they share."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.sources.alignment import align
from twinlens.sources.arrays import UNNAMED, Arrays, Captured
from twinlens.sources.dialect import Saved
from twinlens.sources.formats import require, require_torch
from twinlens.sources.patterns import select
from twinlens.sources.saved import read_saved
from twinlens.sources.source import Source, is_checkpoint, is_hub_model, is_model
from twinlens.subjects import LOGITS, Inputs, Sampler, Setting


@dataclass(frozen=True)
class Opened:
    layers: Setting
    outputs: Setting
    """The same, unless behaviour has to be scored on other rows than representations."""
    warnings: list[str]
    sampler: Sampler | None = None
    """For subjects that can be run."""


@dataclass(frozen=True)
class Shared:
    """What is said of all the subjects at once. `compare` explains the fields."""

    inputs: Any = None
    column: str | None = None
    labels: Any = None
    groups: Any = None
    drop_first: bool = False
    seed: int = 0
    fit_inputs: Any = None


def as_source(value: Any, defaults: Source) -> Source:
    """The subject's own options, with the comparison's for those that it leaves out."""
    own = value if isinstance(value, Source) else Source(value)
    unset = [f.name for f in fields(Source)[1:] if getattr(own, f.name) is None]
    return replace(own, **{name: getattr(defaults, name) for name in unset})


def open_subjects(
    sources: Mapping[str, Source], shared: Shared, *, as_outputs: bool = False
) -> Opened:
    """With `as_outputs`, a subject that is a single array is taken to be its output scores."""
    kinds = {
        _models if is_model(s.value) else _checkpoints if is_checkpoint(s.value) else None: name
        for name, s in sources.items()
    }
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{first} and {second} are different kinds of subject, so their rows cannot be lined "
            "up. Use twinlens.capture to turn a model into arrays, and compare those."
        )
    opener = next(iter(kinds))
    return opener(sources, shared) if opener else _arrays(sources, shared, as_outputs)


def _arrays(sources: Mapping[str, Source], shared: Shared, as_outputs: bool) -> Opened:
    if shared.inputs is not None or shared.drop_first:
        raise InputError("These subjects are arrays, so inputs and drop_first do not apply.")
    arrays = {}
    for name, source in sources.items():
        if source.forward or source.mask or source.tokenizer:
            raise InputError(f"{name} is not a model, so forward, mask and tokenizer do not apply.")
        value = source.value
        if isinstance(value, str | PathLike):
            value = read_saved(Path(value).expanduser(), source.saved or Saved())
        named = value if isinstance(value, Mapping) else {UNNAMED: value}
        if as_outputs and list(named) == [UNNAMED]:
            named = {LOGITS: named[UNNAMED]}
        elif source.layers is not None:
            kept = {*select(map(str, named), source.layers, name), LOGITS}
            named = copy(named) if isinstance(named, Captured) else dict(named)
            for key in [key for key in named if str(key) not in kept]:
                del named[key]
        arrays[name] = Arrays(name, named, source.pool, source.feature_axis)
    inputs, warnings = align(arrays, shared.labels, shared.groups)
    return Opened((arrays, inputs), (arrays, inputs), warnings)


def _models(sources: Mapping[str, Source], shared: Shared) -> Opened:
    for name, source in sources.items():
        require_torch(name)
        if is_hub_model(source.value):
            require("transformers", "torch", name)
    from twinlens.sources.running import Running

    running = Running(sources, **vars(shared))
    return Opened(running.layers, running.outputs, running.warnings, running.sample)


def open_checkpoint(value: Any) -> Any:
    """A `Network`, from one or from `run:DIR/MODEL[@STEP]`."""
    if not isinstance(value, str):
        return value
    from twinlens.api.run import Run

    place = Path(value.removeprefix("run:")).expanduser()
    model, at, step = place.name.partition("@")
    if (at and not step.isdecimal()) or (place / "run.json").exists():
        raise InputError(f"Cannot read {value!r}. Write run:DIR/MODEL or run:DIR/MODEL@STEP.")
    return Run(place.parent).subject(model, int(step) if at else None)


def _checkpoints(sources: Mapping[str, Source], shared: Shared) -> Opened:
    from twinlens.study.network import inputs_for, sampler

    pooled = any(source.pool not in (None, "positions") for source in sources.values())
    if pooled or shared.drop_first or shared.labels is not None or shared.groups is not None:
        raise InputError(
            "A checkpoint's rows are the tokens of its sentences, which bring their own labels "
            "and groups. Leave out pool, drop_first, labels and groups."
        )
    networks = {name: open_checkpoint(source.value) for name, source in sources.items()}
    subjects = {
        name: network
        if layers is None
        else replace(network, layers=tuple(select(network.widths, layers, name)))
        for name, network in networks.items()
        for layers in [sources[name].layers]
    }
    models = list(networks.values())
    inputs, fit = inputs_for(models, shared.inputs), shared.fit_inputs
    if fit is None and models[0].folder and len({m.plan.max_length for m in models}) == 1:
        fit = "train"

    def sample(count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        others = inputs_for(models, fit) if fitting and fit is not None else None
        return sampler(inputs, others, shared.seed)(count, fitting)

    return Opened((subjects, inputs), (subjects, inputs), [], sample)
