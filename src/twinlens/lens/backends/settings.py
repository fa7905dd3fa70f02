"""An architecture's settings under plain names, which are the same in every format.

A conversion can get one of these wrong and leave every weight right.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

Settings = Mapping[str, float | str]
ROPE_BASE, ROPE_SCALING = "rope base", "rope scaling"
NORM_EPSILON, SLIDING_WINDOW = "norm epsilon", "sliding window"
SLIDING_BLOCKS, NONE = "list of blocks that slide", "none"
OF_POSITIONS = (ROPE_BASE, ROPE_SCALING, SLIDING_WINDOW, SLIDING_BLOCKS)
"""A wrong one of these may do little to a short text, and ruin a long one."""
FAMILY, BLOCKS, WIDTH, IMAGE_SIZE = "family", "blocks", "width", "image size"
SHAPE = (FAMILY, BLOCKS, WIDTH, IMAGE_SIZE)
"""Two models that differ in one of these are not copies of each other."""

_ROUNDING = 1e-4
"""Of float32, and of the six digits that a description has."""
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)")
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def differing_settings(a: Settings, b: Settings) -> dict[str, tuple[float | str, float | str]]:
    """Each side's value, for the settings that both know and that differ by more than rounding."""
    return {name: (a[name], b[name]) for name in a if name in b and not _alike(a[name], b[name])}


def _alike(a: float | str, b: float | str) -> bool:
    if not isinstance(a, str) and not isinstance(b, str):
        return math.isclose(a, b, rel_tol=_ROUNDING)
    ours, theirs = _NUMBER.split(str(a)), _NUMBER.split(str(b))
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=False)
    return ours[::2] == theirs[::2] and all(_alike(x, y) for x, y in numbers)


def rope_scaling(
    kind: str, factor: float = 1, original_length: int = 0, divisors: np.ndarray | None = None
) -> str:
    """Its description. Llama 3 has `divisors`, one for each frequency."""
    parts = []
    if kind == "longrope":
        parts.append("LongRoPE")
    elif kind == "linear" and factor != 1:
        parts.append(f"linear, by {factor:g}")
    elif kind == "yarn" and factor != 1:
        parts.append(f"YaRN, by {factor:g} from {original_length} tokens")
    if divisors is not None and not np.allclose(divisors, 1):
        most, mean = divisors.max(), divisors.mean(dtype=np.float64)
        parts.append(f"each frequency by up to {most:g}, and by {mean:g} on average")
    return "; ".join(parts) or NONE


def sliding_window(window: Any, context_length: int | None) -> float | str:
    """One that spans the whole context is no window."""
    spans_all = isinstance(window, int) and window >= (context_length or math.inf)
    return window if isinstance(window, int) and window > 0 and not spans_all else NONE


def settings_of_config(config: Any) -> Settings:
    """From a config of transformers. Where layers differ, the rope is that of full attention."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    sliding = [str(n) for n, kind in enumerate(kinds or ()) if "sliding" in kind]
    slides = bool(sliding) if kinds else getattr(config, "use_sliding_window", True)
    window = sliding_window(
        window if slides else None, getattr(config, "max_position_embeddings", 0)
    )
    found = {
        ROPE_BASE: rope.get("rope_theta"),
        ROPE_SCALING: _rope_scaling_of_config(config, rope) if rope.get("rope_theta") else None,
        NORM_EPSILON: next(filter(None, (getattr(config, name, None) for name in _EPSILONS)), None),
        SLIDING_WINDOW: window,
        SLIDING_BLOCKS: None if window == NONE else " ".join(sliding),
    }
    return {name: x for name, x in found.items() if x and isinstance(x, int | float | str)}


def shape_of_config(config: Mapping[str, Any]) -> Settings:
    """From what a `config.json` holds. One tower of CLIP is of CLIP's family."""
    keys = {
        BLOCKS: ("num_hidden_layers", "n_layers", "n_layer", "num_layers"),
        WIDTH: ("hidden_size", "dim", "n_embd", "d_model"),
        IMAGE_SIZE: ("image_size",),
    }
    found = {name: next(filter(None, map(config.get, own)), None) for name, own in keys.items()}
    found[FAMILY] = str(config.get("model_type") or "").partition("_")[0]
    return {name: x for name, x in found.items() if x and isinstance(x, int | str)}


def _rope_scaling_of_config(config: Any, rope: Mapping[str, Any]) -> str:
    kind, length = rope.get("rope_type", "default"), getattr(config, "max_position_embeddings", 0)
    original = rope.get("original_max_position_embeddings") or length
    if kind == "llama3":
        return rope_scaling(kind, divisors=_llama3_divisors(config, rope, original))
    if kind in ("default", "linear", "yarn", "longrope"):
        return rope_scaling(kind, rope.get("factor") or (length or 1) / (original or 1), original)
    return f"{kind}, by {rope.get('factor') or 1:g}"


def _llama3_divisors(config: Any, rope: Mapping[str, Any], original_length: int) -> np.ndarray:
    """Slow frequencies are divided by the factor, fast ones are kept, and the rest are blended."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated = int(head * rope.get("partial_rotary_factor", 1))
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, rotated, 2) / rotated)
    turns = original_length * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept))
