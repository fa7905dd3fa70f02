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
from twinlens.lens import links
from twinlens.lens.declarations import Declarations, Measure, is_distance
from twinlens.lens.engine import disagreements
from twinlens.lens.measures.choice import stored_label
from twinlens.lens.roles import parting
from twinlens.support.manifest import earlier_results, environment, write_manifest
from twinlens.support.tables import tidy, write_table
from twinlens.support.terminal import printable

if TYPE_CHECKING:
    from twinlens.lens.report.page import Page


def check_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder that a comparison cannot be saved in. Gives any earlier one's manifest."""
    return earlier_results(folder, "comparison", ("tables", "figures", "report.html")) or {}


def _table(tables: Mapping[str, pd.DataFrame], name: str, columns: list[str]) -> pd.DataFrame:
    found = tables.get(name, pd.DataFrame())
    return tidy(found if len(found) else pd.DataFrame(columns=columns))


class Comparison:
    """Scores between subjects.

    Attributes:
        table: One row for each pair of subjects, pair of components and measure.
        warnings: Reasons to doubt the scores, the gravest first, each with its fix.
        readings: For each subject, a line on how it was read: rows, features, ids, pooling,
            and what was left out.
        disagreements: For each pair with outputs, the ten inputs on which they disagree most.
        parting: For each stitch of A into B, the share of their disagreements that it turns.
    """

    def __init__(self, tables: Mapping[str, pd.DataFrame], about: Mapping[str, Any]) -> None:
        """`about` is what `run.json` holds of a comparison."""
        self.table = tidy(tables["similarity"])
        self.disagreements = _table(tables, "disagreements", disagreements.COLUMNS)
        self.parting = _table(tables, "parting", parting.COLUMNS)
        self.warnings = list(about["warnings"])
        self.readings: dict[str, str] = dict(about.get("readings", {}))
        named = self.table[["model_a", "model_b"]].to_numpy().ravel()
        self._subjects = list(about.get("subjects") or pd.unique(named))
        self._measures: Declarations = about["measures"]
        self._seed = int(about.get("seed", 0))

    @cached_property
    def links(self) -> pd.DataFrame:
        """How well each measure on each component predicts behaviour. Needs four subjects."""
        return tidy(
            links.link_table(self.table, self._measures, self._subjects, hold={}, seed=self._seed)
        )

    def matrix(self, measure: str | Measure, component: str | None = None) -> pd.DataFrame:
        """One measure on one component, as subjects × subjects. The row is the measure's X.

        The component can be left out if there is only one. The diagonal holds the best possible
        score, and a pair that was not scored is NaN.
        """
        name, cells = self._cells(measure)
        cells = cells[cells["component_a"] == cells["component_b"]]
        known = list(cells["component_a"].unique())
        if component is None and len(known) != 1:
            raise InputError(
                f"Name a component that the subjects share: {listing(known) or 'none'}."
            )
        if component is not None and component not in known:
            raise unknown(f"component for {name}:", component, known)
        cells = cells[cells["component_a"] == (known[0] if component is None else component)]

        values, distance = links.square(cells, self._subjects), is_distance(self._measures, name)
        best = self._measures[name]["range"][0 if distance else 1]
        np.fill_diagonal(values, np.nan if best is None else best)
        matrix = pd.DataFrame(values, index=self._subjects, columns=self._subjects)
        matrix.attrs["distance"] = distance
        return matrix

    def plot(self, measure: str | Measure | None = None) -> Any:
        """An Altair chart of one measure, by default the first, with layers in forward order."""
        from twinlens.lens.report.figures import scores

        name, cells = self._cells(measure or next(iter(self._measures)))
        return scores(cells, name, distance=is_distance(self._measures, name))

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the tables, the figures and `report.html`. `twinlens.load` reads them back.

        An earlier comparison in the folder is replaced. Anything else there is left alone.
        """
        from twinlens.lens.report.page import publish

        folder = Path(folder)
        earlier = check_folder(folder)
        about: dict[str, Any] = {
            "measures": self._measures,
            "seed": self._seed,
            "subjects": self._subjects,
        }
        about |= {"warnings": self.warnings, "readings": self.readings}
        about |= {"figures": earlier.get("figures", []), "environments": [environment()]}
        write_manifest(folder, "comparison", about)
        write_table(folder / "tables" / "similarity.csv", self.table)
        write_table(folder / "tables" / "disagreements.csv", self.disagreements)
        write_table(folder / "tables" / "parting.csv", self.parting)
        write_table(folder / "tables" / "link.csv", self.links)
        page = self._page()  # only now, so that nothing in the drawing can lose the scores
        publish(folder, page, replacing=about["figures"])
        write_manifest(folder, "comparison", about | {"figures": [f.name for f in page.figures]})

    def _page(self) -> "Page":
        from twinlens.lens.report.comparison_page import comparison_page

        tables = (self.table, self.links, self.disagreements, self.parting)
        return comparison_page(*tables, self._measures, self.warnings, self.readings)

    def _cells(self, measure: str | Measure) -> tuple[str, pd.DataFrame]:
        name, table = stored_label(measure, self._measures), links.labelled(self.table)
        return name, table[table["measure"] == name]

    def _summary(self) -> pd.DataFrame:
        """The table without the columns that have nothing in them."""
        filled = (self.table.notna() & (self.table != "")).any() | (self.table.columns == "value")
        return self.table.loc[:, filled]

    def __repr__(self) -> str:
        table = self._summary().to_string(max_rows=30, index=False, float_format="{:.4g}".format)
        said = [f"Read {name}: {line}." for name, line in self.readings.items()]
        said += [f"Warning: {warning}" for warning in self.warnings]
        return printable("\n".join([table, *said]))

    def _repr_html_(self) -> str:
        warnings = "".join(f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings)
        read = "".join(f"<p>Read {html.escape(f'{n}: {r}')}.</p>" for n, r in self.readings.items())
        return warnings + self._summary().to_html(max_rows=30, float_format="{:.4g}".format) + read
