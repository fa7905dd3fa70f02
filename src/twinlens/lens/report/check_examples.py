"""What changed in a check, concretely: the examples that differ most, and the tokens or classes
that gained and lost probability."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd

from twinlens.errors import joined
from twinlens.lens.check import DIVERGENCES
from twinlens.lens.check.examples import FINITE
from twinlens.lens.report.check_axes import is_rounding
from twinlens.lens.report.check_digits import ScoreWriter
from twinlens.lens.report.check_verdict import on_set
from twinlens.lens.report.digits import percent
from twinlens.support.numerals import faithfully

_LISTED, _QUOTED = 10, 3
_LONGEST_QUOTE = 100
_LEAST_DIVERGENCE = 1e-6
_EXAMPLE_HEADINGS = {"example": "Example", "text": "Text", "split": "Inputs"}
_DISAGREEMENT_HEADINGS = {
    "split": "Inputs",
    "example": "Example",
    "input": "Text",
    "context": "After reading",
    "prediction_a": "Reference",
    "prediction_b": "Candidate",
    "differing": "Share that differs",
}


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, (table != "").any()]


def _quoted(text: str) -> str:
    line = text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…"
    return "“" + line.replace("\n", "↵") + "”"


def differing_examples(
    examples: pd.DataFrame, disagreements: pd.DataFrame, writer: ScoreWriter
) -> pd.DataFrame:
    """Those on which the models differ most, as a table for people. No text is in it twice."""
    if FINITE in examples:
        broken = examples[examples[FINITE] == 0].drop_duplicates("text").head(_LISTED)
        return _with_scores(broken.dropna(axis=1).drop(columns=FINITE), writer)
    if len(disagreements):
        table = disagreements.drop_duplicates("input")
        table = table.assign(differing=table["differing"].map(percent))
        table = table[list(_DISAGREEMENT_HEADINGS)].rename(columns=_DISAGREEMENT_HEADINGS)
        return without_empty_columns(table)
    for measure in DIVERGENCES:
        if measure in examples:
            rounding = examples[measure].map(partial(is_rounding, measure))
            differing = examples[(examples[measure] > _LEAST_DIVERGENCE) & ~rounding]
            in_order = differing.sort_values(measure, ascending=False, kind="stable")
            return _with_scores(in_order.drop_duplicates("text").head(_LISTED), writer)
    return pd.DataFrame()


def _with_scores(examples: pd.DataFrame, writer: ScoreWriter) -> pd.DataFrame:
    scores = {
        measure: examples[measure].map(partial(writer.score, measure), na_action="ignore")
        for measure in examples.columns.difference(list(_EXAMPLE_HEADINGS))
    }
    return without_empty_columns(examples.assign(**scores).rename(columns=_EXAMPLE_HEADINGS))


def example_sentences(table: pd.DataFrame, *, not_finite: bool, retrieves: bool) -> Iterator[str]:
    """Quote the first few of `differing_examples`."""
    if "After reading" in table:  # different texts can share an opening, such as a system prompt
        same_quote = table.duplicated(["After reading", "Reference", "Candidate"])
        table = table[~same_quote | (table["After reading"] == "")]
    if "Inputs" in table:  # the first of each set leads
        place_in_set = table.groupby("Inputs").cumcount().to_numpy()
        table = table.iloc[place_in_set.argsort(kind="stable")]
    for row in table.head(_QUOTED).to_dict("records"):
        example = f"Example {row['Example']}{on_set(row.get('Inputs'))}"
        if "Reference" not in row:
            which = "are not finite" if not_finite else "changed most"
            yield f"{example} is among those whose outputs {which}: {_quoted(row['Text'])}."
            continue
        if context := row.get("After reading"):
            example += f", after {_quoted(context)}"
        elif row["Text"] != f"example {row['Example']}":  # which is all that a tensor is called
            example += f", {_quoted(row['Text'])}"
        if retrieves and row["Reference"] == row["Candidate"]:
            yield f"{example}: {row['Share that differs']} of the top documents change."
        else:
            yield (
                f"{example}: the reference predicts {_quoted(row['Reference'])}, and the "
                f"candidate predicts {_quoted(row['Candidate'])}."
            )


def probability_table(changes: pd.DataFrame, *, of_tokens: bool) -> pd.DataFrame:
    """The gains and losses of probability, as a table for people."""
    rows = []
    for row in changes.to_dict("records"):
        places = max(1, -1 - math.floor(math.log10(abs(row["change"]))))  # two digits of the change
        probabilities = row["probability_a"], row["probability_b"]
        before, after = faithfully(probabilities, partial(_percentage, places), [0, 1])
        rows.append(
            {
                "Inputs": row["split"],
                "Token" if of_tokens else "Class": _quoted(row["name"]),
                "Reference": before,
                "Candidate": after,
                "Change, in percentage points": f"{100 * row['change']:+.{places}f}",
            }
        )
    return without_empty_columns(pd.DataFrame(rows))


def _percentage(places: int, share: float, extra: int) -> str:
    return f"{share:.{places + extra}%}"


def probability_sentences(changes: pd.DataFrame, *, of_tokens: bool) -> Iterator[str]:
    """One for each set of inputs."""
    one, several = ("token", "tokens") if of_tokens else ("class", "classes")
    for split, own in changes.groupby("split", sort=False):
        gains = own[own["change"] > 0].nlargest(_QUOTED, "change")["name"]
        losses = own[own["change"] < 0].nsmallest(_QUOTED, "change")["name"]
        clauses = []
        for verb, names in (("rose", gains), ("fell", losses)):
            if len(names):
                noun = one if len(names) == 1 else several
                clauses.append(f"{verb} most for the {noun} {joined(map(_quoted, names))}")
        yield f"The mean probability{on_set(split)} {', and '.join(clauses)}."
