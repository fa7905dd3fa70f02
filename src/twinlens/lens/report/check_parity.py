"""What is said of a check's parity."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from twinlens.errors import joined
from twinlens.lens.check.parity.rows import ALLOWED, DIFFERS, NOT_TRIED, SAME, Row
from twinlens.lens.inputs.lending import ENCODING
from twinlens.support.numerals import faithfully


@dataclass(frozen=True)
class ParityAccount:
    table: pd.DataFrame
    from_reference: Collection[str]
    """What the candidate was scored with in place of its own."""
    settings: Mapping[str, Sequence[float]]
    """Those that differ, with the reference's value and the candidate's."""

    def _rows_with(self, *outcomes: str) -> list[Row]:
        rows = map(Row._make, self.table.itertuples(index=False))
        return [row for row in rows if row.outcome in outcomes]

    def failure(self) -> str:
        """The verdict, if any row differs."""
        if not (rows := self._rows_with(DIFFERS)):
            return ""
        if len(rows) == 1:
            return f"Failed: the candidate differs in {rows[0].name}: {rows[0].detail}."
        return f"Failed: the candidate differs in {joined(row.name for row in rows)}."

    def differences(self) -> Iterator[str]:
        """The paragraphs that follow that verdict."""
        rows = self._rows_with(DIFFERS)
        if len(rows) > 1:
            yield from (f"In {row.name}: {row.detail}." for row in rows)
        if rows:
            options = " ".join(f"--allow {row.name}" for row in rows)
            yield f"If that is deliberate, accept it with {options} (allow= in Python)."

    def caveats(self) -> Iterator[str]:
        """What a reader of the scores must know."""
        changed = self._rows_with(DIFFERS, ALLOWED)
        if hidden := [ENCODING[row.name] for row in changed if row.name in self.from_reference]:
            yield (
                f"The scores are on the reference's encoding: they use its {joined(hidden)}, and "
                "so do not show the effect of the candidate's."
            )
        for name, (ours, theirs) in self.settings.items():
            before, after = faithfully([ours, theirs], lambda x, extra: f"{x:.{6 + extra}g}")
            yield f"The candidate's {name} is {after}, and the reference's is {before}."

    def others(self) -> Iterator[str]:
        """One paragraph on the rows that do not fail it."""
        sentences = []
        if same := self._rows_with(SAME):
            sentences.append(
                f"The candidate matches the reference in {joined(row.name for row in same)}."
            )
        if allowed := self._rows_with(ALLOWED):
            sentences.append(
                f"The candidate differs, as allowed, in {joined(row.name for row in allowed)}."
            )
        reasons: dict[str, list[str]] = {}
        for row in self._rows_with(NOT_TRIED):
            reasons.setdefault(row.detail, []).append(row.name)
        if reasons:
            untried = (f"{joined(names)}, since {reason}" for reason, names in reasons.items())
            sentences.append(f"These were not tested: {'; '.join(untried)}.")
        if sentences:
            yield " ".join(sentences)
