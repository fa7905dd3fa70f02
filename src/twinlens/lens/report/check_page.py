"""A check's page."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from twinlens.lens.report.check_examples import probability_table, without_empty_columns
from twinlens.lens.report.check_figures import check_figures
from twinlens.lens.report.check_provenance import provenance_lines
from twinlens.lens.report.check_summary import Account
from twinlens.lens.report.check_verdict import FAILED
from twinlens.lens.report.page import Listing, Page
from twinlens.lens.report.terms import glossary


def check_page(account: Account, warnings: Sequence[str], readings: Mapping[str, str]) -> Page:
    parity, scores = list(_parity(account)), [*_requirements(account), *_scores(account)]
    evidence = [*parity, *scores] if account.parity.failure() else [*scores, *parity]
    return Page(
        title=account.verdict(),
        subtitle="A check of whether a changed model, the candidate, still behaves like the "
        "original, the reference.",
        verdict=account.status,
        provenance=provenance_lines(account),
        findings=list(account.findings()),
        warnings=list(warnings),
        readings=dict(readings),
        figures=[] if account.unscored else check_figures(account),
        leading=[*evidence, *_probability_changes(account), *_examples(account)],
        glossary=glossary(account.measures),
    )


def _parity(account: Account) -> Iterator[Listing]:
    if len(table := account.parity.table):
        caption = (
            "Whether the candidate matches the reference in what ships with it, such as its "
            "tokeniser, and in how it runs."
        )
        yield Listing("Parity", caption, table.rename(columns=str.capitalize))


def _requirements(account: Account) -> Iterator[Listing]:
    rows = account.tables["requirements"].to_dict("records")
    for row in rows:
        measure = row.pop("measure")
        for name in ("value", "bound"):
            if pd.notna(row[name]):
                row[name] = account.writer.like_its_limit(measure, row[name])
    if rows:
        table = pd.DataFrame(rows).drop(columns="limit").rename(columns={"split": "inputs"})
        caption = (
            "A requirement holds only if its bound, which is the less favourable end of the "
            "score's 95% interval, is within the limit."
        )
        table = without_empty_columns(table.rename(columns=str.capitalize))
        yield Listing("Requirements", caption, table)


def _scores(account: Account) -> Iterator[Listing]:
    if not account.unscored:
        caption = "Each score compares the candidate's outputs with the reference's."
        yield Listing("How close the outputs are", caption, account.score_table())


def _probability_changes(account: Account) -> Iterator[Listing]:
    if len(changes := account.tables["probability_changes"]):
        things = "Tokens" if account.predicts_tokens else "Classes"
        caption = (
            "Each probability is the mean over all the predictions that were scored. The largest "
            "gain is at the top, and the largest loss at the bottom."
        )
        table = probability_table(changes, of_tokens=account.predicts_tokens)
        yield Listing(f"{things} that gained and lost the most probability", caption, table)


def _examples(account: Account) -> Iterator[Listing]:
    if len(table := account.differing_examples()):
        failed = account.status == FAILED
        title = "The worst examples" if failed else "Examples on which the models differ"
        caption = (
            "These are the most extreme examples, so they are not typical. A repeated input is "
            "listed once. The saved folder's tables/examples.csv has the scores of every example."
        )
        if "Share that differs" in table and account.predicts_tokens:
            caption += (
                " They are ordered by how strongly each model prefers its own predictions. A token "
                "that holds only part of a character is shown as bytes, such as \\xe4."
            )
        yield Listing(title, caption, table)
