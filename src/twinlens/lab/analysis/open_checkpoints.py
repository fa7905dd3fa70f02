"""Checkpoints and sentences as a user names them, opened for the lens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, counted, listing, unknown
from twinlens.lab.analysis.breakdown import row_properties
from twinlens.lab.analysis.network import Network, SentenceInputs, as_inputs, sampler
from twinlens.lab.models.blueprint import RECURRENT, UserNetwork
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.outline import MAX_LENGTH
from twinlens.lens.row_index import Inputs
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.properties import with_properties
from twinlens.lens.subjects import Opened, Revisit, Subject
from twinlens.support import manifest
from twinlens.support.patterns import select
from twinlens.support.text import TextFile


def open_checkpoint(path: Path, model: str, step: int | None, *, trust_code: bool) -> Network:
    """By default the latest."""
    folder = RunFolder.open(path, trust_code=trust_code)
    if model not in folder.config.members:
        raise unknown("model", model, folder.config.members)
    member = folder.config.members[model]
    if isinstance(maker := member.plan.maker, UserNetwork) and not trust_code:
        raise InputError(
            f"Opening {model} imports {maker.path}, and so runs its code. If you trust the run "
            "folder, use load(DIR).subject(MODEL, trust_code=True), or --trust-code."
        )
    if not (steps := list(folder.saved(member, "step"))):
        raise InputError(f"{model} has no checkpoint. Run the study first.")
    if step not in (None, *steps):
        raise InputError(
            f"{model} has no checkpoint at step {step}. Choose from: {listing(steps, most=100)}."
        )
    return Network.load(folder, member, steps[-1] if step is None else int(step))


def named_checkpoint(spec: str, *, trust_code: bool = False) -> Network:
    place = Path(spec.removeprefix("run:")).expanduser()
    model, at, step = place.name.partition("@")
    if (at and not step.isdecimal()) or (place / manifest.NAME).exists():
        raise InputError(f"Cannot read {spec!r}. Write run:DIR/MODEL or run:DIR/MODEL@STEP.")
    return open_checkpoint(place.parent, model, int(step) if at else None, trust_code=trust_code)


def network_of(source: Source) -> Network:
    return named_checkpoint(source.value) if isinstance(source.value, str) else source.value


def open_checkpoints(sources: Mapping[str, Source], shared: Shared) -> Opened:
    pooled = any(source.pool not in (None, "positions") for source in sources.values())
    if pooled or shared.drop_first or shared.labels is not None or shared.groups is not None:
        raise InputError(
            "A checkpoint's rows are the tokens of its sentences, which bring their own labels "
            "and groups. Leave out pool, drop_first, labels and groups."
        )
    subjects, models = {}, []
    for name, source in sources.items():
        network = network_of(source)
        if source.layers is not None:
            chosen = select(network.info.components, source.layers, name)
            network = replace(network, layers=tuple(chosen))
        subjects[name] = Subject.of(network)
        models.append(network)
    inputs, fit = inputs_for(models, shared.inputs), shared.fit_inputs
    if unfinished := int(inputs.task.unfinished(inputs.sentences).sum()):
        for subject in subjects.values():
            subject.notes.say(counted(unfinished, "unfinished sentence"))
    if fit is None and models[0].folder and len({m.plan.max_length for m in models}) == 1:
        fit = "train"

    def sample(count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        others = inputs_for(models, fit) if fitting and fit is not None else None
        return sampler(inputs, others, shared.seed)(count, fitting)

    def take(numbers: np.ndarray, positions_at_once: int) -> Inputs:
        return replace(inputs, sentences=inputs.sentences[numbers])

    revisit = Revisit(np.arange(inputs.groups), inputs.rows / inputs.groups, take)
    opened = Opened(subjects, inputs, sample, lambda: revisit)
    own = partial(row_properties, inputs.task, inputs.sentences)
    return with_properties(opened, replace(shared, inputs=None), own=own)


def inputs_for(networks: Sequence[Network], source: Any) -> SentenceInputs:
    """Strings, a file, or the name of one of the first network's splits, checked against all."""
    folder, task = networks[0].folder, networks[0].task
    outlines = [network.task.outline for network in networks]
    if len({(tuple(each.vocabulary), tuple(each.answers)) for each in outlines}) > 1:
        raise InputError("These models know different tokens. Capture each, and compare those.")
    splits = task.outline.stored_splits
    file = source if isinstance(source, TextFile) else TextFile("")
    source = file.name if file is source else source
    if folder and isinstance(source, str) and source in splits:
        sentences = folder.read_split(source)
    elif isinstance(source, PathLike) or (isinstance(source, str) and not task.is_text(source)):
        if folder and str(source).isidentifier() and not Path(source).exists():
            raise unknown("split or file", source, splits)
        sentences = task.parse(file.read().split("\n"), str(source))
    else:
        lines = source.splitlines() if isinstance(source, str) else source
        lines = list(lines) if isinstance(lines, Iterable) else [lines]
        if not all(isinstance(line, str) for line in lines):
            raise InputError(
                f"Give inputs: a split such as {task.outline.shifted}, a file, or a list such as "
                f"{[task.outline.example[:60]]}."
            )
        sentences = task.parse(lines, source="The list of sentences")

    longest = int(sentences.row_counts.max()) + task.spare_positions
    for network in networks:
        plan = network.plan
        learned = plan.positions == "learned" and plan.family not in RECURRENT
        if longest > (limit := plan.max_length if learned else MAX_LENGTH):
            raise InputError(
                f"Sentence {sentences.row_counts.argmax() + 1} takes {longest} positions, but "
                f"{network.name} has positions for {limit}. Leave it out."
            )
    return as_inputs(networks, sentences)
