"""Figures of what representations do: where models part ways, and which measures foretell it."""

from collections.abc import Iterator

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.findings import FEWEST_RANKED
from twinlens.lens.report.leaderboard_chart import leaderboard_chart
from twinlens.lens.report.parting_chart import parting_figure, parting_rows
from twinlens.lens.report.style import Figure
from twinlens.lens.report.terms import GLOSSARY


def parting(study: StudyTables) -> Iterator[Figure]:
    if not (table := study.parting).empty:
        panel = table["condition"].map(study.named)
        where = study.outline.phrase(study.outline.shifted)
        if len(rows := parting_rows(table.assign(panel=panel))):
            yield parting_figure(rows, f" on {where}")


def leaderboard(study: StudyTables) -> Iterator[Figure]:
    table = study["leaderboard"]
    if table.empty or table["models"].max() < FEWEST_RANKED:
        return
    titles = {"_held": f"{study.held.capitalize()} held fixed", "": "Overall"}
    if table["correlation"].equals(table["correlation_held"]):  # there is only one condition
        del titles[""]
    if (
        chart := leaderboard_chart(
            table,
            titles,
            f"agreement on {study.outline.phrase(study.outline.shifted)}",
            "outputs, or width",
        )
    ) is None:
        return
    models = int(table["models"].max())
    among = (
        "that learned the task"
        if table["among"].iloc[0] == "learned"
        else "whether or not they learned"
    )
    yield Figure(
        "leaderboard",
        "Which measure foretells disagreement?",
        f"Each measure is taken only on {study.outline.phrase(study.outline.familiar)}, for pairs "
        f"of the {models} {study.linked} {among}. The further right it lies, the better it "
        "foretells which pairs agree. Each is shown at its best component, with a 95% interval "
        f"that resamples models. The best of {table['correlation_held'].count()} tries is "
        "flattered by luck: the run's tables/leaderboard.csv has them all, with p-values that "
        "allow for that.",
        chart,
        terms={"ρ": GLOSSARY["ρ"]},
    )
