"""Whether this machine can run the fused step."""

import os
import shutil
from dataclasses import dataclass

OLDEST_CAPABILITY = (8, 0)
"""Ampere's, the oldest that Triton supports."""


@dataclass(frozen=True)
class Card:
    name: str
    device: str
    """As PyTorch names it."""


def find_card() -> Card | str:
    """The first visible card, or why there is none to use.

    It only reads the card's properties, which needs no CUDA context and none of its memory.
    """
    try:
        import torch
        import triton
    except (ImportError, OSError) as error:
        return f"PyTorch and Triton, which twinlens[gpu] installs, cannot be imported ({error})"
    if triton.knobs.runtime.interpret:
        return Card("Triton's interpreter", "cpu")
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA card"
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.minor) < OLDEST_CAPABILITY:
        found, needed = f"{card.major}.{card.minor}", ".".join(map(str, OLDEST_CAPABILITY))
        return f"the {card.name} has compute capability {found}, and the fused step needs {needed}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on the PATH"
    return Card(card.name, "cuda")
