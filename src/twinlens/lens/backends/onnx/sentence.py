"""The embedding that sentence-transformers makes of an export's token embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.backends.onnx.settings import read_beside
from twinlens.support.files import is_inside

_OLDER_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""In the order in which their results are joined."""


def _weighted(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(np.average(tokens, axis=0, weights=weights), tokens.dtype)


_POOLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: _weighted(tokens, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


@dataclass(frozen=True)
class SentenceSettings:
    modes: Sequence[str]
    normalised: bool
    width: int | None
    """What the embedding is cut to."""
    max_tokens: int | None
    default_prefix: str
    obstacle: str
    """Why the embedding cannot be made from the token embeddings, if that is so."""

    @staticmethod
    def beside(file: ModelFile) -> "SentenceSettings | None":
        """Rerankers and sparse encoders are saved in the same way, but name their kind."""
        if not (modules := read_beside(file, "modules.json")):
            return None
        whole = read_beside(file, "config_sentence_transformers.json") or {}
        if whole.get("model_type") not in (None, "SentenceTransformer"):
            return None
        try:
            folders = {each["type"].rpartition(".")[2]: each["path"] for each in modules}
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"modules.json of {file.home} is not a list of modules. Save the model again with "
                "sentence-transformers."
            ) from None
        path = f"{folders.get('Pooling', '1_Pooling')}/config.json"
        pooling = read_beside(file, path) if "Pooling" in folders and is_inside(path) else None
        transformer = read_beside(file, "sentence_bert_config.json") or {}
        return SentenceSettings(
            modes=_modes(pooling or {}),
            normalised="Normalize" in folders,
            width=whole.get("truncate_dim"),
            max_tokens=transformer.get("max_seq_length"),
            default_prefix=(whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or "",
            obstacle=_obstacle(folders, pooling, path),
        )

    def embed(self, states: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """From examples × positions × features. An example with no tokens gives zeros."""
        rows = np.zeros((len(states), len(self.modes) * states.shape[2]), states.dtype)
        for row, tokens, real in zip(rows, states, mask.astype(bool), strict=True):
            if real.any():
                row[:] = np.concatenate([_POOLS[mode](tokens[real]) for mode in self.modes])
        if self.normalised:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows[:, : self.width]


def _modes(pooling: Mapping[str, Any]) -> list[str]:
    modes = pooling.get("pooling_mode") or [m for key, m in _OLDER_KEYS.items() if pooling.get(key)]
    return [modes] if isinstance(modes, str) else list(modes) or ["mean"]


def _obstacle(folders: Mapping[str, str], pooling: Mapping[str, Any] | None, path: str) -> str:
    if others := [kind for kind in folders if kind not in ("Transformer", "Pooling", "Normalize")]:
        return f"{listing(others)} is not in the graph"
    if pooling is None:
        return f"there is no {path}"
    if unknown := [mode for mode in _modes(pooling) if mode not in _POOLS]:
        return f"the pooling {unknown[0]!r} is not known"
    return "" if pooling.get("include_prompt", True) else "its pooling leaves out the prompt"
