"""Whether this machine can run the fused step."""

import os
import shutil
import subprocess
import sysconfig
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
    return why_triton_cannot_build() or Card(card.name, "cuda")


def why_triton_cannot_build() -> str | None:
    """Triton reaches the driver through a C extension, which it builds when it first runs.

    The compiler and the folder of headers are those that `triton.runtime.build` takes. The compiler
    itself is asked for `Python.h`, since it may also find that elsewhere, as through CPATH.
    """
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return "Triton needs a C compiler, and neither gcc nor clang is on the PATH"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    headers = sysconfig.get_paths(scheme=scheme)["include"]
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        tried = subprocess.run(
            command, input=b"#include <Python.h>\n", capture_output=True, check=False
        )
    except OSError as error:
        return f"Triton needs a C compiler, and {compiler} cannot be run ({error.strerror})"
    if tried.returncode:
        return (
            f"Triton needs Python.h, and {compiler} cannot include it from {headers}; install "
            f"Python's headers, as python{sysconfig.get_python_version()}-dev does on Debian"
        )
    return None
