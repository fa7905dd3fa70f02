"""`load`."""

from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.api.comparison import Comparison
from twinlens.manifest import read_manifest


def load(folder: str | PathLike[str]) -> Any:
    """Reopen a study's folder as a `Run`, or a saved comparison as a `Comparison`.

    No code in the folder, or named by it, is run.
    """
    path = Path(folder).expanduser().absolute()
    manifest = read_manifest(path)
    if manifest["kind"] == "comparison":
        return Comparison._open(path, manifest)
    from twinlens.api.run import Run

    return Run(path)
