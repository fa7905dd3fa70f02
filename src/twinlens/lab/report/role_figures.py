"""Figures of patching attribution, and of which measures predict behaviour best."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import last_steps
from twinlens.lab.report.findings import FEWEST_RANKED
from twinlens.lens.report.leaderboard_chart import leaderboard_figure
from twinlens.lens.report.parting_chart import parting_figure, parting_rows
from twinlens.lens.report.style import Figure, data


def parting(study: StudyTables) -> Iterator[Figure]:
    if not (table := study.parting).empty:
        panel = table["condition"].map(study.named)
        where = study.outline.phrase(study.outline.shifted)
        table = table.assign(panel=panel, step=last_steps(study, table["model_a"]))
        if len(rows := parting_rows(table)):
            yield parting_figure(rows, f" on {where}")


def leaderboard(study: StudyTables) -> Iterator[Figure]:
    table = study["leaderboard"]
    if table.empty or table["models"].max() < FEWEST_RANKED:
        return
    titles = {"_held": f"{study.held.capitalize()} held fixed", "": "Overall"}
    if table["correlation"].equals(table["correlation_held"]):  # there is only one condition
        del titles[""]
    measured_on, predicted_on = study.outline.familiar, study.outline.shifted
    learned = table["among"].iloc[0] == "learned"
    among = "that learned the task" if learned else "whether or not they learned"
    pairs = f"pairs of the {table['models'].max()} {study.linked} {among}"
    taken = f"only on {study.outline.phrase(measured_on)}, for {pairs}"
    target = f"agreement on {study.outline.phrase(predicted_on)}"
    for figure in leaderboard_figure("leaderboard", table, titles, target, taken):
        rows = pd.DataFrame(figure.chart.data["values"])
        rows = rows.assign(split=measured_on, behaviour_split=predicted_on, step=study.steps)
        yield replace(figure, chart=figure.chart.properties(data=data(rows)))
