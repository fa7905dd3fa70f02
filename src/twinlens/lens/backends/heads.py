"""What a class of transformers says of its head, in PyTorch or in an export's config."""

import re
from collections.abc import Mapping
from typing import Any

from twinlens.lens.components import Outputs

AUDIO_INPUTS = ("input_features", "input_values")
"""What transformers calls the input of a model of speech."""


def declared_outputs(kind: str, problem_type: str | None, labels: int) -> tuple[Outputs, bool]:
    """What the outputs of a class of transformers are, and whether they are multi-label. It takes
    them so itself, to choose a loss."""
    if not kind.endswith("Classification") or "Token" in kind:
        return "scores", False
    problem = problem_type or ("regression" if labels == 1 else None)
    return (
        "values" if problem == "regression" else "scores",
        problem == "multi_label_classification",
    )


def is_classifier(kind: str) -> bool:
    return "Classification" in kind or "Detection" in kind


def class_names(kind: str, id2label: Mapping[Any, Any] | None) -> list[str] | None:
    """None if they are only the library's placeholders. In a JSON file, the ids are strings."""
    if not is_classifier(kind):
        return None
    names = [str(name) for _, name in sorted((int(n), x) for n, x in (id2label or {}).items())]
    return names if names and not re.fullmatch(r"LABEL_\d+", names[0]) else None
