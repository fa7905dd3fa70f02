"""The result of `compare`."""

import html
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing, unknown
from twinlens.lens import ceiling, links
from twinlens.lens.declarations import Declarations, Measure, is_distance
from twinlens.lens.engine import disagreements
from twinlens.lens.leaderboard import across_sets
from twinlens.lens.measures.choice import stored_label
from twinlens.lens.report.summary import findings
from twinlens.lens.roles import parting
from twinlens.support.manifest import earlier_results, environment
from twinlens.support.patterns import from_the_end
from twinlens.support.saving import exclusive, require_writable
from twinlens.support.tables import tidy
from twinlens.support.terminal import printable

if TYPE_CHECKING:
    from twinlens.lens.report.page import Page


def check_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder that a comparison cannot be saved in. Gives any earlier one's manifest."""
    require_writable(folder)
    return earlier_results(folder, "comparison", ("tables", "figures", "report.html")) or {}


def _table(tables: Mapping[str, pd.DataFrame], name: str, columns: list[str]) -> pd.DataFrame:
    found = tables.get(name, pd.DataFrame())
    return tidy(found.reindex(columns=columns))


class Comparison:
    """Scores between subjects.

    Attributes:
        table: One row for each pair of subjects, pair of components and measure.
        warnings: Reasons to doubt the scores, the gravest first, each with its fix.
        readings: For each subject, a line on how it was read: rows, features, ids, pooling,
            and what was left out.
        disagreements: For each pair with outputs, the ten inputs on which they disagree most.
        parting: For each layer of A stitched or patched into B, the share of their disagreements
            that it turns.
        noise_ceiling: For each subject with several tables of distances, such as one for each
            person, the `lower` and `upper` bound on the mean `rsa` that the true model would have.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> result = tl.compare({"a": {"layer": x}, "b": {"layer": np.tanh(x)}}, "cka")
        >>> result.matrix("cka").round(2)
              a     b
        a  1.00  0.93
        b  0.93  1.00
        >>> result.warnings
        []
    """

    def __init__(self, tables: Mapping[str, pd.DataFrame], about: Mapping[str, Any]) -> None:
        """`about` is what `run.json` holds of a comparison."""
        self.table = tidy(tables["similarity"])
        self.disagreements = _table(tables, "disagreements", disagreements.COLUMNS)
        self.parting = _table(tables, "parting", parting.COLUMNS)
        self.noise_ceiling = _table(tables, "noise_ceiling", ceiling.COLUMNS)
        self.warnings = list(about["warnings"])
        self.readings: dict[str, str] = dict(about["readings"])
        self._subjects: list[str] = list(about["subjects"])
        self._measures: Declarations = about["measures"]
        self._layers: dict[str, list[str]] = dict(about["layers"])
        self._origins: dict[str, str] = dict(about["origins"])
        self._texts = int(about["texts"])
        self._seed = int(about["seed"])
        self._more: dict[str, Any] = {}
        self._given_links = tables.get("link") if about.get("of_a_study") else None
        """A study's own, which know which models share a width, a setting or a seed."""

    @cached_property
    def links(self) -> pd.DataFrame:
        """How well each measure and component on one set of inputs, `split`, predicts behaviour on
        that set or another, `behaviour_split`. Needs four subjects."""
        if self._given_links is not None:
            return tidy(self._given_links)
        return tidy(
            links.link_table(
                self.table,
                self._measures,
                self._subjects,
                hold={},
                seed=self._seed,
                every_split=True,
            )
        )

    @property
    def summary(self) -> str:
        """The findings in a few plain sentences, with a line for each set of inputs."""
        return printable("\n".join(self._findings))

    @cached_property
    def _findings(self) -> list[str]:
        return findings(self.table, self.parting, self.links, self.noise_ceiling, self._measures)

    def matrix(
        self, measure: str | Measure, component: str | None = None, *, split: str | None = None
    ) -> pd.DataFrame:
        """One measure on one component, as subjects × subjects. The row is the measure's X.

        The component, and the set of inputs, can be left out if there is only one. The diagonal
        holds the best possible score, and a pair that was not scored is NaN.
        """
        name, cells = self._cells(measure, split)
        if cells["split"].nunique() > 1:
            raise self._which_split()
        known = list(cells["component_a"][cells["component_a"] == cells["component_b"]].unique())
        if component is None and len(known) != 1:
            raise InputError(
                f"Name a component that the subjects share: {listing(known) or 'none'}."
            )
        wanted = known[0] if component is None else component
        own = {each: from_the_end(wanted, self._layers.get(each, known)) for each in self._subjects}
        for side in "ab":
            cells = cells[cells[f"component_{side}"] == cells[f"model_{side}"].map(own)]
        if cells.empty:
            raise unknown(f"component for {name}:", component, known)

        values, distance = links.square(cells, self._subjects), is_distance(self._measures, name)
        best = self._measures[name]["range"][0 if distance else 1]
        np.fill_diagonal(values, np.nan if best is None else best)
        matrix = pd.DataFrame(values, index=self._subjects, columns=self._subjects)
        matrix.attrs["distance"] = distance
        return matrix

    def plot(self, measure: str | Measure | None = None, *, split: str | None = None) -> Any:
        """An Altair chart of one measure, by default the first, with layers in forward order.

        Without `split`, several sets of inputs are shown side by side, for like-named layers.
        """
        from twinlens.lens.report.figures import plot

        _, cells = self._cells(measure or next(iter(self._measures)), split)
        if (chart := plot(cells, self._measures)) is None:
            raise self._which_split()
        return chart

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the tables, the figures and `report.html`. `twinlens.load` reads them back.

        An earlier comparison in the folder is replaced, whole or not at all. Anything else there is
        left alone. If another process is saving there, this one waits for it.
        """
        from twinlens.lens.report.folder import save_results

        folder = Path(folder).expanduser()
        check_folder(folder)  # before a lock file is put in it
        about = {
            "measures": self._measures,
            "seed": self._seed,
            "subjects": self._subjects,
            "layers": self._layers,
            "warnings": self.warnings,
            "readings": self.readings,
            "origins": self._origins,
            "texts": self._texts,
            "of_a_study": self._given_links is not None,
            "environments": [environment()],
        } | self._more
        with exclusive(folder):
            earlier = check_folder(folder)
            save_results(folder, "comparison", self._tables, about, self._page, earlier)

    @cached_property
    def _leaderboard(self) -> pd.DataFrame:
        ranked = pd.DataFrame()
        if self._given_links is None:  # a ranking made here would not hold a study's conditions
            ranked = across_sets(self.table, self._measures, self._subjects, self._seed)
        return ranked if len(ranked) else pd.DataFrame(columns=["component", "measure"])

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return {
            "similarity": self.table,
            "disagreements": self.disagreements,
            "parting": self.parting,
            "noise_ceiling": self.noise_ceiling,
            "link": self.links,
            "leaderboard": self._leaderboard,
        }

    def _page(self) -> "Page":
        from twinlens.lens.report.comparison_page import comparison_page

        return comparison_page(
            self._tables, self._measures, self.warnings, self.readings, self._origins, self._texts
        )

    def _cells(self, measure: str | Measure, split: str | None) -> tuple[str, pd.DataFrame]:
        name, table = stored_label(measure, self._measures), links.labelled(self.table)
        cells = table[table["measure"] == name]
        if split is not None and split not in set(cells["split"]):
            raise unknown("set of inputs", split, filter(None, cells["split"].unique()))
        return name, cells if split is None else cells[cells["split"] == split]

    def _which_split(self) -> InputError:
        return InputError(
            f"Name a set of inputs with split=: {listing(self.table['split'].unique())}."
        )

    def _filled(self) -> pd.DataFrame:
        """The table without the columns that have nothing in them."""
        filled = (self.table.notna() & (self.table != "")).any() | (self.table.columns == "value")
        return self.table.loc[:, filled]

    def __repr__(self) -> str:
        table = self._filled().to_string(max_rows=30, index=False, float_format="{:.4g}".format)
        said = [f"Read {name}: {line}." for name, line in self.readings.items()]
        said += [f"Warning: {warning}" for warning in self.warnings]
        return printable("\n".join([*self._findings, "", table, *said]))

    def _repr_html_(self) -> str:
        found = "".join(f"<p>{html.escape(text)}</p>" for text in self._findings)
        warnings = "".join(f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings)
        read = "".join(f"<p>Read {html.escape(f'{n}: {r}')}.</p>" for n, r in self.readings.items())
        table = self._filled().to_html(max_rows=30, float_format="{:.4g}".format)
        return found + warnings + table + read
