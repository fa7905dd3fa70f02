"""The result of `compare`."""

import html
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twinlens.api import checkpoint_table
from twinlens.errors import InputError, listing, unknown
from twinlens.lens import ceiling, links
from twinlens.lens.declarations import Declarations, Measure, is_distance
from twinlens.lens.engine import disagreements
from twinlens.lens.engine.scores import AVERAGED_MAP, SCORE
from twinlens.lens.leaderboard import across_sets
from twinlens.lens.measures.choice import stored_label
from twinlens.lens.report.breakdown_summary import stories
from twinlens.lens.report.digits import distinct_ends
from twinlens.lens.report.summary import findings
from twinlens.lens.roles import parting
from twinlens.support.manifest import earlier_results, environment
from twinlens.support.numerals import significant
from twinlens.support.patterns import from_the_end
from twinlens.support.saving import exclusive, require_writable
from twinlens.support.tables import tidy
from twinlens.support.terminal import printable

if TYPE_CHECKING:
    from twinlens.lens.report.page import Page
    from twinlens.lens.report.style import Figure


def check_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder that a comparison cannot be saved in. Gives any earlier one's manifest."""
    require_writable(folder)
    return earlier_results(folder, "comparison", ("tables", "figures", "report.html")) or {}


def _table(tables: Mapping[str, pd.DataFrame], name: str, columns: list[str]) -> pd.DataFrame:
    found = tables.get(name, pd.DataFrame())
    return tidy(found.reindex(columns=columns))


def _by_level(levels: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """With the columns of the table, and each score's levels together in the table's order."""
    columns, keys = [*table.columns, "by", "level"], ["split", *SCORE]
    levels = tidy(levels.reindex(columns=columns))
    if levels.empty:
        return levels
    inherited = [AVERAGED_MAP] if AVERAGED_MAP in table else []
    whole = table[[*keys, *inherited]].drop_duplicates(keys).reset_index(names="score")
    found = levels.drop(columns=inherited).reset_index(names="place").merge(whole, on=keys)
    return tidy(found.sort_values(["score", "place"])[columns])


def _four_digits(value: float) -> str:
    return significant(value, 4, distinct_ends([value]))


class Comparison:
    """Scores between subjects.

    Attributes:
        table: One row for each pair of subjects, pair of components and measure.
        breakdown: With `by`, the table's rows again for each `level`. A level that has none of a
            score's rows is left out.
        warnings: Reasons to doubt the scores, the gravest first, each with its fix.
        readings: For each subject, a line on how it was read: rows, features, ids, pooling,
            and what was left out.
        disagreements: For each pair with outputs, the ten inputs on which they disagree most.
        parting: Patching attribution. For each layer of A that was stitched or patched into B, the
            share of their disagreements that it resolves.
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
        self.breakdown = _by_level(tables.get("breakdown", pd.DataFrame()), self.table)
        self._checkpoints = _table(tables, "checkpoints", checkpoint_table.COLUMNS)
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
        whole = findings(self.table, self.parting, self.links, self.noise_ceiling, self._measures)
        return [*whole, *self._stories]

    @property
    def _stories(self) -> list[str]:
        """What the levels show that the whole does not."""
        return stories(self.table, self.breakdown, self._measures)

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

    def plot_breakdown(self, measure: str | Measure | None = None, by: str | None = None) -> Any:
        """An Altair chart of one measure at each level, beside its score on all the rows.

        By default it is of the first measure, and the first thing that `by` named.
        """
        from twinlens.lens.report.breakdown_figures import level_chart

        if not (known := list(self.breakdown["by"].unique())):
            raise InputError("These scores were not broken down. Pass by= to compare or check.")
        if by is not None and by not in known:
            raise unknown("breakdown", by, known)
        levels = links.labelled(self.breakdown[self.breakdown["by"] == (by or known[0])])
        name = stored_label(measure, self._measures) if measure else levels["measure"].iloc[0]
        levels = levels[levels["measure"] == name]
        if levels["value"].isna().all():
            reason = "".join(f": {note}" for note in levels["note"].head(1))
            raise InputError(f"No level has a score for {name}{reason}. Name another measure.")
        return level_chart(links.labelled(self.table), levels, self._measures)[0]

    def plot_training(self, name: str = "similarity_over_training") -> Any:
        """One of a study's figures as an Altair chart, if `compare` was given `checkpoints`.

        The other is `similarity_by_activation`, which has a panel for every layer.
        """
        if self._checkpoints.empty:
            raise InputError("Pass checkpoints= to compare, with each subject's seed and step.")
        drawn = {figure.name: figure.chart for figure in self._training_figures()}
        if name not in drawn:
            raise unknown("figure", name, drawn)
        return drawn[name]

    def _training_figures(self) -> list["Figure"]:
        if self._checkpoints.empty:
            return []
        from twinlens.lab.report.own_checkpoints import figures_over_training

        return figures_over_training(self.table, self._checkpoints, self._measures)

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
        optional = {"breakdown": self.breakdown, "checkpoints": self._checkpoints}
        return {
            "similarity": self.table,
            "disagreements": self.disagreements,
            "parting": self.parting,
            "noise_ceiling": self.noise_ceiling,
            "link": self.links,
            "leaderboard": self._leaderboard,
        } | {name: table for name, table in optional.items() if len(table)}

    def _page(self) -> "Page":
        from twinlens.lens.report.comparison_page import comparison_page

        page = comparison_page(
            self._tables, self._measures, self.warnings, self.readings, self._origins, self._texts
        )
        return self._with_levels(replace(page, figures=[*self._training_figures(), *page.figures]))

    def _with_levels(self, page: "Page") -> "Page":
        from twinlens.lens.report.breakdown_figures import with_levels

        return with_levels(page, self.table, self.breakdown, self._measures)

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
        table = self._filled().to_html(max_rows=30, float_format=_four_digits)
        return found + warnings + table + read
