"""The summary of several candidates: which to choose, and how sure their order is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import pandas as pd

from twinlens.errors import counted, joined
from twinlens.lens.check.ranking import LEADING, NO_VERDICT, TRAILING, shortfall
from twinlens.lens.check.rounding import ROW_DIVERGENCE, ROW_ERROR
from twinlens.lens.report.check_digits import Cell, ScoreWriter
from twinlens.lens.report.check_examples import without_empty_columns
from twinlens.lens.report.check_summary import Account
from twinlens.lens.report.check_verdict import FAILED, PASSED, UNSETTLED, Status
from twinlens.support.sizes import in_bytes

_OTHER_SCORES = (
    *("same_prediction", "perplexity_ratio", "accuracy"),
    *("cosine", "mutual_knn", "concordance"),
)
"""The scores that the short table has, after the one that it is ranked by."""
_ROUNDING = {"kl_divergence": ROW_DIVERGENCE, "cosine": ROW_ERROR**2 / 2}


@dataclass(frozen=True)
class RankingAccount:
    ranking: pd.DataFrame
    checks: Mapping[str, Account]

    @cached_property
    def rows(self) -> list[Cell]:
        """The ranking's, each with the `status` of the candidate's check."""
        return [
            row | {"status": self.checks[row["candidate"]].status or NO_VERDICT}
            for row in self.ranking.to_dict("records")
        ]

    @property
    def measure(self) -> str:
        return str(self.rows[0]["measure"])

    @property
    def split(self) -> str:
        return str(self.rows[0]["split"])

    @property
    def scores(self) -> list[str]:
        return list(self.ranking.columns.difference([*LEADING, *TRAILING], sort=False))

    @cached_property
    def requirements(self) -> pd.DataFrame:
        return pd.concat(each.tables["requirements"] for each in self.checks.values())

    @cached_property
    def writer(self) -> ScoreWriter:
        """It keeps each score on its own side of the limits, and apart from its neighbours'."""
        limits = ScoreWriter.for_requirements(self.requirements).landmarks
        rounding = _ROUNDING.get(self.measure, 0)
        in_order = sorted(self.ranking[self.measure].dropna())
        midpoints = [(a + b) / 2 for a, b in pairwise(in_order) if b - a > rounding]
        return ScoreWriter({**limits, self.measure: [*limits.get(self.measure, ()), *midpoints]})

    @property
    def status(self) -> Status | None:
        """None if no one word is true of the candidates, as when some pass and others do not."""
        statuses = {each.status for each in self.checks.values()}
        if statuses == {FAILED, UNSETTLED}:
            return UNSETTLED
        return statuses.pop() if len(statuses) == 1 else None

    def _rows_with(self, *statuses: str) -> list[Cell]:
        return [row for row in self.rows if row["status"] in statuses]

    def _names_with(self, *statuses: str) -> list[str]:
        return [row["candidate"] for row in self._rows_with(*statuses)]

    @cached_property
    def _smallest(self) -> list[Cell]:
        """Of those that pass, all that have the least size."""
        sized = [row for row in self._rows_with(PASSED) if pd.notna(row["size"])]
        return [row for row in sized if row["size"] == min(each["size"] for each in sized)]

    @property
    def smallest_passing(self) -> str | None:
        return str(self._smallest[0]["candidate"]) if self._smallest else None

    def paragraphs(self) -> list[str]:
        return [self.verdict(), *self.findings()]

    def findings(self) -> list[str]:
        order = [" ".join(self._closest_sentences()), " ".join(self._neighbour_sentences())]
        not_passed = self._names_with(FAILED, UNSETTLED)
        verdicts = [f"{name}: {self.checks[name].verdict()}" for name in not_passed]
        return [*filter(None, order), *verdicts]

    def verdict(self) -> str:
        if self._rows_with(NO_VERDICT):
            if failed := self._names_with(FAILED):
                return f"No requirement was set, but {joined(failed)} failed even so."
            return "No verdict, since no requirement was set."
        text = self._passing_sentences()
        if unsettled := self._names_with(UNSETTLED):
            text += f" The result is unsettled for {joined(unsettled)}."
        return text

    def _passing_sentences(self) -> str:
        passed, count = self._rows_with(PASSED), len(self.rows)
        if not passed:
            return "No candidate passes."
        if len(passed) == 1:
            only = "the only candidate" + (f" of {count}" if count > 1 else "")
            return f"{self._name_with_size(passed[0])} is {only} that passes."
        share = f"All {count}" if len(passed) == count else f"{len(passed)} of the {count}"
        share = "Both" if len(passed) == count == 2 else share
        unknown = [row["candidate"] for row in passed if pd.isna(row["size"])]
        if not self._smallest:
            return f"{share} candidates pass: {joined(unknown)}. Their sizes are not known."
        text = f"{self._name_with_size(self._smallest[0])} is the smallest that passes"
        if equals := [row["candidate"] for row in self._smallest[1:]]:
            text += f", and is ranked above {joined(equals)}, of the same size"
        text += f". {share} candidates pass."
        return text + (f" The size of {joined(unknown)} is not known." if unknown else "")

    def _closest_sentences(self) -> Iterator[str]:
        scored = [row for row in self.rows if pd.notna(row[self.measure])]
        if not scored:
            return
        best = min(scored, key=lambda row: shortfall(self.measure, row[self.measure]))
        if self.split:
            yield (
                f"The candidates are ranked on {self.split}, the set of inputs on which they "
                "differ most from the reference."
            )
        yield (
            f"The closest to the reference is {best['candidate']}, whose {self.measure} is "
            f"{self._ranked_score(best)}."
        )
        if pd.notna(best.get("accuracy")):
            accuracies = best["accuracy"], best["reference_accuracy"]
            candidate, reference = self.writer.scores("accuracy", accuracies)
            yield f"Its accuracy is {candidate}, and the reference's is {reference}."

    def _neighbour_sentences(self) -> Iterator[str]:
        """Whether each candidate can be told from the next."""
        pairs = [row for row in self.rows if pd.notna(row["difference"])]
        without_interval: dict[str, list[str]] = {}
        all_differ = bool(pairs)
        for row in pairs:
            both = f"{row['candidate']} and {row['next_best']}"
            if abs(row["difference"]) <= _ROUNDING.get(self.measure, -1):
                all_differ = False
                yield f"{both} cannot be told apart: their scores agree to rounding."
            elif pd.isna(row["difference_low"]):
                without_interval.setdefault(row["note"], []).append(both)
            elif row["difference_low"] <= 0 <= row["difference_high"]:
                all_differ = False
                yield (
                    f"{both} cannot be told apart: their paired difference in {self.measure} is "
                    f"{_difference(row)}."
                )
        for note, names in without_interval.items():
            which = "The candidates" if len(names) == len(pairs) > 1 else "; ".join(names)
            yield f"{which} cannot be told apart with confidence, since {note}."
        if all_differ and not without_interval:
            yield "Compared input by input, each differs from the next by more than chance."

    def table(self) -> pd.DataFrame:
        """The ranking, as a table for people."""
        others = [name for name in _OTHER_SCORES if name in self.scores and name != self.measure]
        lines = []
        for row in self.rows:
            line = {"Candidate": row["candidate"], "Size": self._size(row)}
            line["Verdict"] = row["status"]
            line[self.measure] = self._ranked_score(row)
            for name in others:
                line[name] = "" if pd.isna(row[name]) else self.writer.score(name, row[name])
            line["Difference from the next"] = _difference(row)
            lines.append(line)
        return without_empty_columns(pd.DataFrame(lines))

    def _ranked_score(self, row: Cell) -> str:
        if pd.isna(row[self.measure]):
            return "none"
        return self.writer.with_interval({**row, "value": row[self.measure]})

    def _size(self, row: Cell) -> str:
        """In bytes, if it would otherwise look like another size."""
        if pd.isna(size := row["size"]):
            return ""
        others = set(self.ranking["size"].dropna()) - {size}
        if in_bytes(size) in map(in_bytes, others):
            return counted(int(size), "byte")
        return in_bytes(size)

    def _name_with_size(self, row: Cell) -> str:
        size = self._size(row)
        return f"{row['candidate']} ({size})" if size else str(row["candidate"])


def _difference(row: Cell) -> str:
    if pd.isna(row["difference"]):
        return ""
    ends = {"low": row["difference_low"], "high": row["difference_high"]}
    cell = {"measure": row["measure"], "value": row["difference"], **ends}
    return ScoreWriter().with_interval(cell)
