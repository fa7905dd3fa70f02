"""A `ModelInfo` as a record keeps it. These lists are part of the stored format."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinlens.lens.backends.base import Component, ModelInfo, TextFormat

_FIELDS = (
    *("bottleneck_layers", "outputs", "classes", "tolerance", "on_request", "declares_classes"),
    *("multi_label", "predicts", "output_fault", "takes", "main_input", "reads_images"),
    *("batching", "needs_padding", "exported", "layer_examples", "first_dominates"),
)
_TEXT_FIELDS = (
    *("max_tokens", "pad_token", "declared_padding", "fixed_length", "start_token"),
    *("virtual_tokens", "vocabulary_rows", "default_prefix"),
)
_ADDED_FIELDS = ("settings", "pooling", "normalised", "self_contained")
_ADDED_TEXT_FIELDS = ("stop_tokens", "implied_stop_tokens")
"""Earlier records lack these."""


def stored_info(info: ModelInfo) -> dict[str, Any]:
    components = {
        name: {"width": x.width, "positions": x.positions, "per_token": x.per_token}
        for name, x in info.components.items()
    }
    text = info.text and {
        name: getattr(info.text, name) for name in (*_TEXT_FIELDS, *_ADDED_TEXT_FIELDS)
    }
    return {name: getattr(info, name) for name in (*_FIELDS, *_ADDED_FIELDS)} | {
        "components": components,
        "text": text,
    }


def restored_info(stored: Mapping[str, Any]) -> ModelInfo:
    components = {
        name: Component(x["width"], tuple(x["positions"]), x["per_token"])
        for name, x in stored["components"].items()
    }
    text = stored["text"] and TextFormat(**_taken(stored["text"], _TEXT_FIELDS, _ADDED_TEXT_FIELDS))
    fields = _taken(stored, _FIELDS, _ADDED_FIELDS)
    return ModelInfo(**fields, components=components, text=text, saved=True)


def _taken(stored: Mapping[str, Any], names: Sequence[str], added: Sequence[str]) -> dict[str, Any]:
    return {name: stored[name] for name in (*names, *(stored.keys() & added))}
