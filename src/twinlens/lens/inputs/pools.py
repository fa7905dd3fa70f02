"""What a row is: a position, if all the models' components share theirs; or else an example."""

from collections.abc import Sequence

from twinlens.errors import InputError, listing
from twinlens.lens.backends.batches import size_of
from twinlens.lens.components import LOGITS, Shape
from twinlens.lens.inputs.models import Model


def places(model: Model, name: str, tokenised: bool) -> tuple[object, ...]:
    """Equal for components that have the same positions, and empty for one that has none.

    If the texts were `tokenised`, that has shown whether the tokens agree.
    """
    component = model.info.components[name]
    if len(component.positions) != 1:
        return component.positions and (component.positions,)
    if component.per_token and (mask := model.encoder.mask(model.first, name)) is not None:
        return ("tokens",) if tokenised else tuple(mask.sum(axis=1).tolist())
    return (model.positions_in(model.first, name) or component.positions[0],) * size_of(model.first)


def _positions(model: Model, name: str) -> Shape:
    component = model.info.components[name]
    length = model.encoder.length(model.first, name) if component.per_token else None
    return component.positions if length is None else (length,)


def choose_pools(
    models: Sequence[Model], *, same_tokens: bool, tokenised: bool, images: bool
) -> list[str]:
    """How each model's activations become rows."""
    asked = [model.source.pool for model in models]
    layers = [(model, name) for model in models for name in model.layers or [LOGITS]]
    layouts = {_positions(model, name): f"{model.name}/{name}" for model, name in layers}
    alike = len({places(model, name, tokenised) for model, name in layers}) == 1
    lined_up = same_tokens and alike and () not in layouts
    if "words" in asked:
        _check_words(models)
        return ["words"] * len(models)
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
        return ["positions"] * len(models)
    sequences = any(len(at) == 1 for at in layouts) and not images
    if lined_up and sequences and not any(asked):
        return ["positions"] * len(models)
    usual = next(filter(None, asked), "mean")
    if sequences and not any(asked):
        why = "the layers' positions do not line up" if same_tokens else "the tokenisers differ"
        for model in models:
            model.notes.say(f"pooled because {why}")
    return [pool or usual for pool in asked]


def _check_words(models: Sequence[Model]) -> None:
    for model in models:
        if model.source.pool not in ("words", None):
            raise InputError(f"Words can be rows only for all the subjects. Unpool {model.name}.")
        if model.text is None:
            raise InputError(
                f"pool='words' needs texts and a Hugging Face model that tokenises them, which "
                f"{model.name} lacks. Use pool='mean'."
            )
        if pooled := [x for x in model.layers if not model.info.components[x].per_token]:
            raise InputError(
                f"{model.name}/{pooled[0]} has no row for each token, so it has none for each "
                "word. Leave it out, or use pool='mean'."
            )
