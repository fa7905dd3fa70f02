"""A study's run folder, reopened."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from twinlens.api.comparison import Comparison
from twinlens.errors import InputError, listing, unknown
from twinlens.lab.analysis.study_tables import StudyTables, last_step
from twinlens.lab.report.results import current_tables
from twinlens.lab.study.folder import RunFolder
from twinlens.lens import links
from twinlens.support.manifest import read_manifest

if TYPE_CHECKING:
    from twinlens.lab.analysis.network import Network
    from twinlens.lens.report.style import Figure


class Run:
    """A study's tables, sentences and checkpoints. The study need not have finished.

    Example:
        >>> import twinlens as tl
        >>> run = tl.load("runs/demo")
        >>> last = run.subject(run.models[-1])
        >>> "layer1.attention" in tl.capture(last, ["(a (b b) a) END"])
        True

        Does in-distribution similarity predict agreement at unseen depths, with width held fixed?

        >>> inside = run.comparison("in_distribution").matrix("cka", "final")
        >>> outside = run.comparison("unseen_depth").matrix("same_prediction")
        >>> widths = run.tables["models"].set_index("model")["width"]
        >>> tl.link(inside, outside, hold=widths).models == len(run.models)
        True
    """

    def __init__(self, folder: Path) -> None:
        self._folder = RunFolder.open(folder)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, laid out as in a study file."""
        return self._folder.config.model_dump()

    @property
    def models(self) -> list[str]:
        """Every model's name, such as `decoder-w32-s0`: its architecture, width and seed."""
        return list(self._folder.config.members)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By name: `accuracy`, `similarity`, `link` and the rest."""
        return current_tables(self._folder)

    @property
    def figures(self) -> dict[str, str]:
        """The name of each figure that `plot` can draw, with its title and caption."""
        return {figure.name: f"{figure.title}\n{figure.caption}" for figure in self._figures()}

    def plot(self, name: str = "overview") -> Any:
        """One of the report's figures, as a new Altair chart that can be edited and saved.

        The paper's figures 1 to 6 are `accuracy`, `similarity_by_width`,
        `similarity_over_training`, `similarity_by_activation`, `projections` and `measures`.
        """
        names = []
        for figure in self._figures():
            if figure.name == name:
                return figure.chart
            names.append(figure.name)
        raise unknown("figure", name, names)

    def _figures(self) -> Iterator["Figure"]:
        from twinlens.lab.report.study_page import study_figures

        return study_figures(StudyTables.of(self.tables, read_manifest(self._folder.path)))

    def sentences(self, split: str) -> list[str]:
        """The examples of a split, one string each."""
        if split not in (splits := self._folder.config.outline.stored_splits):
            raise unknown("split", split, splits)
        return list(self._folder.config.task.lines(self._folder.read_split(split)))

    def subject(
        self, model: str, step: int | None = None, *, trust_code: bool = False
    ) -> "Network":
        """A checkpoint, by default the latest, for `capture` and `compare`.

        It has a `name`, a `step`, and the Equinox `model`.

        A user's own network needs its code, as does reading new examples of a user's own task. The
        modules that the folder names are imported only with `trust_code=True`.
        """
        from twinlens.lab.analysis.open_checkpoints import open_checkpoint

        return open_checkpoint(self._folder.path, model, step, trust_code=trust_code)

    def comparison(self, split: str, *, hold: bool = True) -> Comparison:
        """The finished models' scores on one split, for `.matrix`, `.plot` and `.summary`.

        Args:
            hold: Whether its correlations with behaviour (`links`) hold the study's conditions
                fixed, such as width. If not, a difference between widths can look like a
                correlation. Swept settings are always held.
        """
        config = self._folder.config
        if split not in config.outline.splits:
            raise unknown("evaluation split", split, config.outline.splits)
        table = self.tables.get("similarity", pd.DataFrame())
        if table.empty:
            raise InputError("This study has compared no models. It needs two, both finished.")
        steps = {name: member.steps for name, member in config.members.items()}
        table = last_step(table[table["split"] == split], steps)
        warnings = self.tables["warnings"]["warning"] if "warnings" in self.tables else ()
        about = {
            "measures": read_manifest(self._folder.path)["measures"],
            "subjects": pd.unique(table[["model_a", "model_b"]].to_numpy().ravel()),
            "warnings": warnings,
            "readings": {},
            "layers": {},
            "origins": {},
            "texts": 0,
            "seed": 0,
            "of_a_study": True,
        }
        levels = self.tables.get("breakdown", pd.DataFrame())
        tables = {"similarity": table, "breakdown": levels, "link": self._links(split, hold)}
        return Comparison(tables, about)

    def _links(self, split: str, hold: bool) -> pd.DataFrame:
        """The study gives each correlation with the least held fixed, and then with the most."""
        table = self.tables.get("link", pd.DataFrame()).reindex(columns=links.COLUMNS)
        table = table[(table["split"] == split) & (table["behaviour_split"] == split)]
        table = table[table["among"] == "all"]
        return table.drop_duplicates(links.COLUMNS[:5], keep="last" if hold else "first")

    def __repr__(self) -> str:
        return f"<twinlens run {str(self._folder.path)!r}: {listing(self.models, most=12)}>"
