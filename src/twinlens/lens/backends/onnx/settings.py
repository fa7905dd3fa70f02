"""What the files beside an export say of it. The graph does not say what its outputs mean."""

import json
from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError, first_line
from twinlens.lens.backends.base import MASKED, NEXT, NO_LIMIT
from twinlens.lens.backends.model_files import ModelFile

_COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""Their positions begin just after the padding token's id."""


def read_beside(file: ModelFile, name: str) -> Any:
    """A JSON file's contents, or None if there is no such file."""
    try:
        content = file.fetch(name).read_bytes()
    except (OSError, InputError):
        return None
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(
            f"{name} of {file.home} is damaged. Save or download it again. ({first_line(error)})"
        ) from None


def architecture(config: Mapping[str, Any]) -> str:
    return "".join(config.get("architectures") or ())


def predicts(config: Mapping[str, Any]) -> str | None:
    kind = architecture(config)
    if kind.endswith(("CausalLM", "LMHeadModel")):
        return NEXT
    return MASKED if kind.endswith("MaskedLM") else None


def most_tokens(config: Mapping[str, Any]) -> int:
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if positions <= 0:
        return NO_LIMIT
    if config.get("model_type") in _COUNT_FROM_PADDING:
        positions -= (config.get("pad_token_id") or 0) + 1
    return int(positions)


def stop_tokens(file: ModelFile) -> list[int]:
    """As in transformers, the config's count only if there is no generation config."""
    settings = read_beside(file, "generation_config.json")
    if settings is None:
        settings = (file.config.get("text_config") or {}) | file.config
    declared = settings.get("eos_token_id")
    return [declared] if isinstance(declared, int) else list(declared or ())
