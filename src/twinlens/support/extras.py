"""Libraries that come with an optional extra."""

import re
import sys
from importlib import import_module
from typing import Any

from twinlens.errors import InputError


def require(module: str, extra: str, purpose: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}, which comes with the {extra} extra. "
            f'In your twinlens checkout, run: pip install ".[{extra}]"'
        ) from None


def require_torch(purpose: object) -> Any:
    torch = require("torch", "torch", purpose)
    if torch.__version__ < "2.10":  # this string compares as a version
        raise InputError(
            f"{purpose} needs PyTorch 2.10 or later, since older ones can run code from a file "
            "even when told not to. Upgrade it."
        )
    return torch


def require_llama_cpp(purpose: object) -> None:
    version = require("llama_cpp", "gguf", purpose).__version__
    if [int(part) for part in re.findall(r"\d+", version)] < [0, 3, 38]:
        raise InputError(
            f"{purpose} needs llama-cpp-python 0.3.38, and {version} is installed. In your "
            'twinlens checkout, run: pip install ".[gguf]"'
        )


def is_a(value: Any, module: str, name: str) -> bool:
    """Without importing its library: if that is not imported, the value cannot be from it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
