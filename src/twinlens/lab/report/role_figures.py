"""Figures of what representations do: where models part ways, and which measures foretell it."""

from collections.abc import Iterator

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.findings import FEWEST_RANKED
from twinlens.lens.report.leaderboard_chart import leaderboard_figure
from twinlens.lens.report.parting_chart import parting_figure, parting_rows
from twinlens.lens.report.style import Figure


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
    familiar, shifted = map(study.outline.phrase, (study.outline.familiar, study.outline.shifted))
    learned = table["among"].iloc[0] == "learned"
    among = "that learned the task" if learned else "whether or not they learned"
    taken = f"only on {familiar}, for pairs of the {table['models'].max()} {study.linked} {among}"
    yield from leaderboard_figure("leaderboard", table, titles, f"agreement on {shifted}", taken)
