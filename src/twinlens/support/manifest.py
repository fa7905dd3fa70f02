"""`run.json`, which says what a folder of results holds and in which version of the format."""

import json
import os
import platform
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, listing
from twinlens.support.files import write_whole
from twinlens.support.saving import finish_replacing, read_between_saves
from twinlens.support.upgrade import upgraded_manifest

FORMAT = 3
NAME = "run.json"
_LIBRARIES = ("numpy", "scipy", "jax", "jaxlib", "equinox", "optax")


def read_manifest(folder: Path) -> dict[str, Any]:
    """In today's format, whichever it was written in."""
    finish_replacing(folder)
    path = folder / NAME
    if not path.is_file():
        raise InputError(f"{folder} has no {NAME}. Give the folder that twinlens wrote results to.")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
        known = newer or manifest["kind"] in ("study", "comparison", "record", "ranking")
    except (ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise InputError(f"{path} is damaged, or is not from twinlens. Use another folder.")
    if newer:
        raise InputError(
            f"{folder} is in format {manifest['format']}, and this twinlens reads up to format "
            f"{FORMAT}. Upgrade twinlens. Nothing was changed."
        )
    return upgraded_manifest(manifest, folder)


def write_manifest(folder: Path, kind: str, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "kind": kind} | content
    write_whole(folder / NAME, json.dumps(manifest, indent=2, ensure_ascii=False) + "\n")


def earlier_results(folder: Path, kind: str, names: Iterable[str]) -> dict[str, Any] | None:
    """The manifest of this kind of results, if the folder has one; None if it is free to use.

    Refuses a folder in which writing `names` would replace something else.
    """
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} is a file, or is inside one. Give a folder for the results.")
    return read_between_saves(folder, lambda: _earlier_results(folder, kind, names))


def _earlier_results(folder: Path, kind: str, names: Iterable[str]) -> dict[str, Any] | None:
    finish_replacing(folder)
    if (folder / NAME).exists():
        manifest = read_manifest(folder)
        if manifest["kind"] != kind:
            raise InputError(f"{folder} already holds a {manifest['kind']}. Use another folder.")
        return manifest
    if taken := [name for name in names if _holds_anything(folder / name)]:
        raise InputError(
            f"{folder} already has {listing(taken)}, which twinlens did not write and will not "
            "replace. Use another folder."
        )
    return None


def _holds_anything(path: Path) -> bool:
    """A first save that failed may have left an empty folder."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def environment() -> dict[str, Any]:
    """The hardware and library versions on which exact results depend."""
    processor, described = platform.processor(), Path("/proc/cpuinfo")
    for line in described.read_text().splitlines() if described.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "twinlens": sys.modules["twinlens"].__version__,  # which need not be installed
    } | {name: metadata.version(name) for name in _LIBRARIES}
