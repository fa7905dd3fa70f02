"""What a row is: a position, if all the models' components share theirs; or else an example."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.notes import InputWarning, Notes
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.subjects import LOGITS


@dataclass(frozen=True)
class Tokenised:
    same: bool
    """Whether every model cuts every text into the same tokens."""
    lengths: np.ndarray
    warnings: list[InputWarning]


def tokenise(models: Sequence[Model], texts: list[str]) -> Tokenised:
    same, cut = True, dict.fromkeys(models, 0)
    lengths: list[int] = []
    for start in range(0, len(texts), 1000):
        some = texts[start : start + 1000]
        first, *others = (model.tokens(some) for model in models)
        same = same and all(other == first for other in others)
        lengths += map(len, first)
        for model in models:
            cut[model] += sum(
                len(each) > model.max_tokens for each in model.tokens(some, cut=False)
            )
    if 0 in lengths:
        raise InputError(f"Text {lengths.index(0) + 1} has no tokens. Remove it.")
    warnings = [
        InputWarning(
            "cut",
            model.name,
            f"{count:,} of the {len(texts):,} texts are longer than the {model.max_tokens:,} "
            f"tokens that {model.name} can read, and were cut. Split them to use all of each.",
        )
        for model, count in cut.items()
        if count
    ]
    return Tokenised(same, np.array(lengths), warnings)


def choose_pools(
    probes: Sequence[Probe], same_tokens: bool, images: bool, notes: Notes
) -> list[str]:
    """How each model's activations become rows."""
    asked = [probe.model.source.pool for probe in probes]
    layers = [(probe, name) for probe in probes for name in probe.layers or [LOGITS]]
    layouts = {probe.positions(name): f"{probe.model.name}/{name}" for probe, name in layers}
    lined_up = same_tokens and len(layouts) == 1 and () not in layouts
    if "words" in asked:
        _check_words(probes)
        return ["words"] * len(probes)
    if "positions" in asked:
        if not lined_up or set(asked) - {"positions", None}:
            shapes = (
                f"{name} has {' × '.join(map(str, at)) or 'none'}" for at, name in layouts.items()
            )
            raise InputError(
                "Positions can be rows only if every layer of every subject is taken by the same "
                f"ones, but {listing(shapes) if same_tokens else 'the tokenisers differ'}. "
                "Use pool='mean' or 'flatten'."
            )
        return ["positions"] * len(probes)
    sequences = any(len(at) == 1 for at in layouts) and not images
    if lined_up and sequences and not any(asked):
        return ["positions"] * len(probes)
    usual = next(filter(None, asked), "mean")
    if sequences and not any(asked):
        why = "the layers' positions do not line up" if same_tokens else "the tokenisers differ"
        text = f"Each example is one row, its mean over positions, because {why}. Choose with pool."
        notes.warn("pooled", "", text)
    return [pool or usual for pool in asked]


def _check_words(probes: Sequence[Probe]) -> None:
    for probe in probes:
        model = probe.model
        if model.source.pool not in ("words", None):
            raise InputError(f"Words can be rows only for all the subjects. Unpool {model.name}.")
        if not model.reads_text or not probe.on_texts:
            raise InputError(
                f"pool='words' needs texts and a Hugging Face model that tokenises them, which "
                f"{model.name} lacks. Use pool='mean'."
            )
        if pooled := [name for name in probe.layers if not probe.follows_mask(name)]:
            raise InputError(
                f"{model.name}/{pooled[0]} has no row for each token, so it has none for each "
                "word. Leave it out, or use pool='mean'."
            )
