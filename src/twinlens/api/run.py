"""A study's run folder, reopened."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from twinlens.api.comparison import Comparison
from twinlens.errors import InputError, listing, unknown
from twinlens.lab.analysis.study_tables import last_step
from twinlens.lab.report.results import current_tables
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.dyck.splits import EVALUATION, SPLITS, Split
from twinlens.lab.tasks.dyck.text import to_lines
from twinlens.support.manifest import read_manifest

if TYPE_CHECKING:
    from twinlens.lab.analysis.network import Network


class Run:
    """A study's tables, sentences and checkpoints. The study need not have finished."""

    def __init__(self, folder: Path) -> None:
        self._folder = RunFolder.open(folder)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, laid out as in a study file."""
        return self._folder.config.model_dump()

    @property
    def models(self) -> list[str]:
        return list(self._folder.config.members)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By name: `accuracy`, `similarity`, `link` and the rest."""
        return current_tables(self._folder)

    def sentences(self, split: Split) -> list[str]:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return list(to_lines(self._folder.read_split(split)))

    def subject(self, model: str, step: int | None = None) -> "Network":
        """A checkpoint, by default the latest, for `capture` and `compare`."""
        from twinlens.lab.analysis.opening import open_checkpoint

        return open_checkpoint(self._folder, model, step)

    def comparison(self, split: Split) -> Comparison:
        """The finished models' scores on one split, for `.matrix` and `.plot`."""
        if split not in EVALUATION:
            raise unknown("evaluation split", split, EVALUATION)
        table = self.tables.get("similarity", pd.DataFrame())
        if table.empty:
            raise InputError("This study has compared no models. It needs two, both finished.")
        table = last_step(table[table["split"] == split], self._folder.config.training.steps)
        warnings = self.tables["warnings"]["warning"] if "warnings" in self.tables else ()
        measures = read_manifest(self._folder.path)["measures"]
        return Comparison({"similarity": table}, {"warnings": warnings, "measures": measures})

    def __repr__(self) -> str:
        return f"<twinlens run {str(self._folder.path)!r}: {listing(self.models, most=12)}>"
