"""What a row is: a position, if all the models' components share theirs; or else an example."""

from collections.abc import Sequence

from twinlens.errors import InputError, listing
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.subjects import LOGITS


def places(probe: Probe, name: str, tokenised: bool) -> tuple[object, ...]:
    """Equal for components that have the same positions, and empty for one that has none.

    If the texts were `tokenised`, that has shown whether the tokens agree.
    """
    shape = probe.positions(name)
    real = probe.real(probe.batch, name, shape[0]) if len(shape) == 1 else None
    if real is None:
        return (shape[0],) * probe.examples if len(shape) == 1 else shape and (shape,)
    return ("tokens",) if tokenised else tuple(real.sum(axis=1).tolist())


def choose_pools(
    probes: Sequence[Probe], *, same_tokens: bool, tokenised: bool, images: bool
) -> list[str]:
    """How each model's activations become rows."""
    asked = [probe.model.source.pool for probe in probes]
    layers = [(probe, name) for probe in probes for name in probe.layers or [LOGITS]]
    layouts = {probe.positions(name): f"{probe.model.name}/{name}" for probe, name in layers}
    alike = len({places(probe, name, tokenised) for probe, name in layers}) == 1
    lined_up = same_tokens and alike and () not in layouts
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
        for probe in probes:
            probe.notes.said.append(f"pooled because {why}")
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
