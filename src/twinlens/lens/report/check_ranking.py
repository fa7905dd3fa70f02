"""All that is said of several candidates: which to choose, and how sure their order is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from twinlens.errors import counted, joined
from twinlens.lens.check import REFERENCE
from twinlens.lens.check.ranking import LEADING, NO_VERDICT, NOT_PASSED, PASSED, TRAILING, shortfall
from twinlens.lens.check.rounding import ROW_DIVERGENCE, ROW_ERROR
from twinlens.lens.report.check_summary import Account, Cell, with_interval, written
from twinlens.support.sizes import in_bytes

_BESIDE = ("same_prediction", "perplexity_ratio", "accuracy", "cosine", "mutual_knn", "concordance")
"""The scores that the short table has, after the one that it is ranked by."""
_ROUNDING = {"kl_divergence": ROW_DIVERGENCE, "cosine": ROW_ERROR**2 / 2}


@dataclass(frozen=True)
class RankingAccount:
    ranking: pd.DataFrame
    checks: Mapping[str, Account]
    verdicts: Mapping[str, str]
    """The first sentence of each check's summary."""

    @cached_property
    def rows(self) -> list[Cell]:
        return list(self.ranking.to_dict("records"))

    @property
    def measure(self) -> str:
        return str(self.rows[0]["measure"])

    @property
    def split(self) -> str:
        return str(self.rows[0]["split"])

    @property
    def scores(self) -> list[str]:
        return list(self.ranking.columns.difference([*LEADING, *TRAILING], sort=False))

    def _with(self, verdict: str) -> list[Cell]:
        return [row for row in self.rows if row["verdict"] == verdict]

    @cached_property
    def _smallest(self) -> list[Cell]:
        """Of those that pass, all that have the least size."""
        sized = [row for row in self._with(PASSED) if pd.notna(row["size"])]
        return [row for row in sized if row["size"] == min(each["size"] for each in sized)]

    @property
    def smallest_passing(self) -> str | None:
        return str(self._smallest[0]["candidate"]) if self._smallest else None

    def paragraphs(self) -> list[str]:
        return [self.verdict(), *self.findings()]

    def findings(self) -> list[str]:
        failed = (row["candidate"] for row in self._with(NOT_PASSED))
        said = [" ".join(self._order()), " ".join(self._doubts())]
        return [*filter(None, said), *(f"{name}: {self.verdicts[name]}" for name in failed)]

    def checked(self) -> str:
        name = next(iter(self.checks.values())).names[REFERENCE]
        examples = max(len(each.tables["examples"]) for each in self.checks.values())
        return (
            f"A check of {counted(len(self.rows), 'candidate')} against the reference"
            f"{f' ({name})' if name else ''}, on {counted(examples, 'example')}."
        )

    def verdict(self) -> str:
        passed, count = self._with(PASSED), len(self.rows)
        if self._with(NO_VERDICT):
            failed = [row["candidate"] for row in self._with(NOT_PASSED)]
            if failed:
                return f"No requirement was set, but {joined(failed)} failed even so."
            return "No verdict, since no requirement was set."
        if not passed:
            return "No candidate passes."
        if len(passed) == 1:
            only = "the only candidate" + (f" of {count}" if count > 1 else "")
            return f"{_with_size(passed[0])} is {only} that passes."
        share = f"All {count}" if len(passed) == count else f"{len(passed)} of the {count}"
        share = "Both" if len(passed) == count == 2 else share
        unknown = [row["candidate"] for row in passed if pd.isna(row["size"])]
        if not self._smallest:
            return f"{share} candidates pass: {joined(unknown)}. Their sizes are not known."
        text = f"{_with_size(self._smallest[0])} is the smallest that passes"
        if equals := [row["candidate"] for row in self._smallest[1:]]:
            text += f", and is ranked above {joined(equals)}, of the same size"
        text += f". {share} candidates pass."
        return text + (f" The size of {joined(unknown)} is not known." if unknown else "")

    def _order(self) -> Iterator[str]:
        scored = [row for row in self.rows if pd.notna(row[self.measure])]
        if not scored:
            return
        best = min(scored, key=lambda row: shortfall(self.measure, row[self.measure]))
        score = with_interval({**best, "value": best[self.measure]})
        if self.split:
            yield f"They are ranked on {self.split}, the set of inputs on which they lose most."
        yield f"The closest is {best['candidate']}, whose {self.measure} is {score}."
        if pd.notna(best.get("accuracy")):
            own, theirs = (written("accuracy", best[x]) for x in ("accuracy", "reference_accuracy"))
            yield f"Its accuracy is {own}, and the reference's {theirs}."

    def _doubts(self) -> Iterator[str]:
        """Of each candidate and the next."""
        pairs = [row for row in self.rows if pd.notna(row["difference"])]
        unbounded: dict[str, list[str]] = {}
        sure = bool(pairs)
        for row in pairs:
            both = f"{row['candidate']} and {row['next_best']}"
            if abs(row["difference"]) <= _ROUNDING.get(self.measure, -1):
                sure = False
                yield f"{both} cannot be told apart: their scores agree to rounding."
            elif pd.isna(row["difference_low"]):
                unbounded.setdefault(row["note"], []).append(both)
            elif row["difference_low"] <= 0 <= row["difference_high"]:
                sure = False
                yield (
                    f"{both} cannot be told apart: their paired difference in {self.measure} is "
                    f"{_difference(row)}."
                )
        for note, own in unbounded.items():
            which = "The candidates" if len(own) == len(pairs) > 1 else "; ".join(own)
            yield f"{which} cannot be told apart with confidence, since {note}."
        if sure and not unbounded:
            yield "Paired by input, each differs from the next by more than chance."

    def table(self) -> pd.DataFrame:
        """The ranking, as a table for people."""
        beside = [name for name in _BESIDE if name in self.scores and name != self.measure]
        rows = []
        for row in self.rows:
            own = {"Candidate": row["candidate"], "Size": _size(row), "Verdict": row["verdict"]}
            known = pd.notna(row[self.measure])
            own[self.measure] = (
                with_interval({**row, "value": row[self.measure]}) if known else "none"
            )
            own |= {x: "" if pd.isna(row[x]) else written(x, row[x]) for x in beside}
            rows.append(own | {"Difference from the next": _difference(row)})
        table = pd.DataFrame(rows)
        return table.loc[:, (table != "").any()]


def _size(row: Cell) -> str:
    return "" if pd.isna(row["size"]) else in_bytes(row["size"])


def _with_size(row: Cell) -> str:
    return f"{row['candidate']} ({size})" if (size := _size(row)) else str(row["candidate"])


def _difference(row: Cell) -> str:
    if pd.isna(row["difference"]):
        return ""
    ends = {"low": row["difference_low"], "high": row["difference_high"]}
    return with_interval({"measure": row["measure"], "value": row["difference"], **ends})
