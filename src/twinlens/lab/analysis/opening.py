"""Checkpoints and sentences as a user names them, opened for the lens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, listing, unknown
from twinlens.lab.analysis.network import Network, SentenceInputs, sampler
from twinlens.lab.models.blueprint import RECURRENT
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.language import MAX_LENGTH
from twinlens.lab.tasks.dyck.splits import SPLITS
from twinlens.lens.sources.source import Shared, Source
from twinlens.lens.subjects import Inputs, Opened
from twinlens.support import manifest
from twinlens.support.patterns import select


def open_checkpoint(folder: RunFolder, model: str, step: int | None) -> Network:
    """By default the latest."""
    if model not in folder.config.members:
        raise unknown("model", model, folder.config.members)
    member = folder.config.members[model]
    if not (steps := list(folder.saved(member, "step"))):
        raise InputError(f"{model} has no checkpoint. Run the study first.")
    if step not in (None, *steps):
        raise InputError(
            f"{model} has no checkpoint at step {step}. Choose from: {listing(steps, most=100)}."
        )
    return Network.load(folder, member, steps[-1] if step is None else int(step))


def _named(spec: str) -> Network:
    place = Path(spec.removeprefix("run:")).expanduser()
    model, at, step = place.name.partition("@")
    if (at and not step.isdecimal()) or (place / manifest.NAME).exists():
        raise InputError(f"Cannot read {spec!r}. Write run:DIR/MODEL or run:DIR/MODEL@STEP.")
    return open_checkpoint(RunFolder.open(place.parent), model, int(step) if at else None)


def open_checkpoints(sources: Mapping[str, Source], shared: Shared) -> Opened:
    pooled = any(source.pool not in (None, "positions") for source in sources.values())
    if pooled or shared.drop_first or shared.labels is not None or shared.groups is not None:
        raise InputError(
            "A checkpoint's rows are the tokens of its sentences, which bring their own labels "
            "and groups. Leave out pool, drop_first, labels and groups."
        )
    subjects = {}
    for name, source in sources.items():
        network = _named(source.value) if isinstance(source.value, str) else source.value
        if source.layers is not None:
            network = replace(network, layers=tuple(select(network.widths, source.layers, name)))
        subjects[name] = network
    models = list(subjects.values())
    inputs, fit = _inputs_for(models, shared.inputs, shared.encoding), shared.fit_inputs
    if fit is None and models[0].folder and len({m.plan.max_length for m in models}) == 1:
        fit = "train"

    def sample(count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        others = _inputs_for(models, fit, shared.encoding) if fitting and fit is not None else None
        return sampler(inputs, others, shared.seed)(count, fitting)

    return Opened(subjects, inputs, sample)


def _inputs_for(networks: Sequence[Network], source: Any, encoding: str | None) -> SentenceInputs:
    """Strings, a file, or the name of one of the first network's splits, checked against all."""
    folder = networks[0].folder
    if folder and isinstance(source, str) and source in SPLITS:
        sentences = folder.read_split(source)
    elif isinstance(source, PathLike) or (
        isinstance(source, str) and not source.lstrip().startswith("(")
    ):
        if folder and str(source).isidentifier() and not Path(source).exists():
            raise unknown("split or file", source, SPLITS)
        sentences = text.read(Path(source), encoding)
    else:
        lines = source.splitlines() if isinstance(source, str) else source
        lines = list(lines) if isinstance(lines, Iterable) else [lines]
        if not all(isinstance(line, str) for line in lines):
            raise InputError("Give inputs: a split such as unseen_depth, a file, or ['(a a) END'].")
        sentences = text.parse(lines, source="The list of sentences")

    types, longest = int(sentences.types.max()) + 1, int(sentences.lengths.max()) + 2
    for network in networks:
        plan = network.plan
        if types > plan.bracket_types:
            raise InputError(
                f"The sentences use the bracket {text.TYPE_NAMES[types - 1]!r}, but {network.name} "
                f"knows only a to {text.TYPE_NAMES[plan.bracket_types - 1]}. Use those."
            )
        learned = plan.positions == "learned" and plan.family not in RECURRENT
        if longest > (limit := plan.max_length if learned else MAX_LENGTH):
            raise InputError(
                f"Sentence {sentences.lengths.argmax() + 1} has {longest} tokens with its start "
                f"and end, but {network.name} has positions for {limit}. Leave it out."
            )
    plans = [network.plan for network in networks]
    if len({plan.bracket_types for plan in plans}) > 1:
        raise InputError("These models know different brackets. Capture each, and compare those.")
    return SentenceInputs(sentences, plans[0].bracket_types, max(longest, plans[0].max_length))
