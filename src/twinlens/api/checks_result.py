"""The result of `check`, given several candidates."""

import html
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from twinlens.api.check_result import Check
from twinlens.errors import listing
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.report.check_ranking import RankingAccount
from twinlens.support.files import is_inside, read_json
from twinlens.support.manifest import NAME, earlier_results, environment
from twinlens.support.saving import exclusive, replacing, require_writable
from twinlens.support.tables import tidy
from twinlens.support.terminal import printable

if TYPE_CHECKING:
    from twinlens.lens.report.page import Page

KIND, CANDIDATES = "ranking", "candidates"
_LONGEST_FOLDER_NAME = 40


def check_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder that a ranking cannot be saved in. Gives any earlier one's manifest."""
    require_writable(folder)
    return earlier_results(folder, KIND, ("tables", "figures", "report.html", CANDIDATES)) or {}


class Checks(Mapping[str, Check]):
    """Each of several candidates' `Check`, by its name.

    Attributes:
        ranking: A row for each `candidate`, the best first: its `size` in bytes, its `verdict`,
            whether that is `unsettled`, its scores, and its paired `difference` from the
            `next_best`, with an interval.
        passed: False if any candidate's check is not passed, and True if all are. Otherwise, with
            no requirement, it is None.
        smallest_passing: The name of the smallest candidate that passes, among those whose size is
            known; or None.
        warnings: Those of all the checks, each with the candidates that it is about.
        readings: A line on how each model was read.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> scores = np.random.default_rng(0).standard_normal((2000, 5))
        >>> copies = {"coarse": {"logits": scores.round()}, "fine": {"logits": scores.round(1)}}
        >>> results = tl.check({"logits": scores}, copies, require="kl_divergence<=0.001")
        >>> results.ranking[["candidate", "verdict", "kl_divergence", "difference"]].round(4)
          candidate     verdict  kl_divergence  difference
        0      fine      passed         0.0003     -0.0271
        1    coarse  not passed         0.0274         NaN
        >>> results.passed, results["fine"].passed
        (False, True)
    """

    def __init__(
        self, checks: Mapping[str, Check], ranking: pd.DataFrame, about: Mapping[str, Any]
    ) -> None:
        """`about` is what `run.json` holds of a ranking."""
        self._checks, self.ranking = dict(checks), tidy(ranking)
        self._own_warnings = list(about["warnings"])
        self._folders: dict[str, str] = about.get("folders") or _folders(list(self._checks))
        verdicts = {each.passed for each in self._checks.values()}
        self.passed: bool | None = next(x for x in (False, None, True) if x in verdicts)
        self._account = RankingAccount(
            self.ranking, {name: each._account for name, each in self._checks.items()}
        )
        self.smallest_passing: str | None = self._account.smallest_passing

    def __getitem__(self, name: str) -> Check:
        return self._checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checks)

    def __len__(self) -> int:
        return len(self._checks)

    @property
    def summary(self) -> str:
        """Which candidate to choose, which cannot be told apart, and why any was not passed."""
        return printable("\n".join(self._account.paragraphs()))

    @cached_property
    def warnings(self) -> list[str]:
        about: dict[str, list[str]] = {}
        for name, each in self.items():
            for warning in each.warnings:
                about.setdefault(warning, []).append(name)
        return self._own_warnings + [
            text if len(names) == len(self) else f"For {listing(names)}: {text}"
            for text, names in about.items()
        ]

    @cached_property
    def readings(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, each in self.items():
            for whose, line in each.readings.items():
                if whose.startswith(CANDIDATE):
                    found[whose.replace(CANDIDATE, f"{CANDIDATE} {name}", 1)] = line
                elif found.setdefault(whose, line) != line:
                    found[whose.replace(REFERENCE, f"{REFERENCE} (for {name})", 1)] = line
        return found

    def plot(self) -> Any:
        """An Altair chart of each candidate's divergence against its size, with any limit."""
        from twinlens.lens.report.check_ranking_page import ranking_figures

        return next(ranking_figures(self._account)).chart

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the ranking and its `report.html`, and under `candidates/` each check with its own
        page. `twinlens.load` reads them back.

        An earlier ranking in the folder is replaced, whole or not at all.
        """
        folder = Path(folder).expanduser()
        check_folder(folder)  # before a lock file is put in it
        with exclusive(folder):
            earlier = check_folder(folder)
            with replacing(folder, _files_of(folder, earlier)) as staged:
                undrawn = self._write(staged, replaces=bool(earlier))
            for inner in sorted(folder.glob(f"{CANDIDATES}/*/**/"), reverse=True):
                with suppress(OSError):  # it goes only if it is empty
                    inner.rmdir()
        if undrawn:
            raise undrawn

    def _write(self, folder: Path, *, replaces: bool) -> Exception | None:
        """As for one check, a page that cannot be made does not cost the tables. Its error is given
        back, unless it is the disk's and an earlier result would lose its page."""
        from twinlens.lens.report.folder import save_results

        about = {"folders": self._folders, "warnings": self._own_warnings}
        about |= {"environments": [environment()]}
        saves: dict[Path, Callable[[], object]] = {
            folder / place: partial(self[name].save, folder / place)
            for name, place in self._folders.items()
        }
        tables, undrawn = {"ranking": self.ranking}, None
        saves[folder] = partial(save_results, folder, KIND, tables, about, self._page, {})
        for place, save in saves.items():
            try:
                save()
            except Exception as error:
                if not (place / NAME).exists() or (replaces and isinstance(error, OSError)):
                    raise
                undrawn = error
        return undrawn

    def _page(self) -> "Page":
        from twinlens.lens.report.check_ranking_page import ranking_page

        return ranking_page(self._account, self._folders, self.warnings, self.readings)

    def __repr__(self) -> str:
        table = self._account.table().to_string(index=False)
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return printable("\n".join([self.summary, "", table, *warnings]))

    def _repr_html_(self) -> str:
        said = [*self._account.paragraphs(), *(f"Warning: {text}" for text in self.warnings)]
        table = self._account.table().to_html(index=False)
        return "".join(f"<p>{html.escape(text)}</p>" for text in said) + table


def _folders(names: list[str]) -> dict[str, str]:
    """A name is the user's text, so a folder has only its plain characters, after a number that
    keeps it apart from the others."""
    plain = (re.sub(r"[^A-Za-z0-9_]+", "-", name)[:_LONGEST_FOLDER_NAME] for name in names)
    return {
        name: f"{CANDIDATES}/{number}-{own.strip('-')}".rstrip("-")
        for number, (name, own) in enumerate(zip(names, plain, strict=True), 1)
    }


def _files_of(folder: Path, manifest: Mapping[str, Any]) -> list[str]:
    """What twinlens wrote of an earlier ranking. Any other file there is the user's."""
    from twinlens.lens.report.page import figures_in, files_of

    found = files_of(figures_in(folder))
    for place in filter(is_inside, manifest.get("folders", {}).values()):
        tables = (read_json(folder / place / NAME) or {}).get("tables", ())
        own = [NAME, *(f"tables/{x}.csv" for x in tables), *files_of(figures_in(folder / place))]
        found += [f"{place}/{name}" for name in own]
    return found
