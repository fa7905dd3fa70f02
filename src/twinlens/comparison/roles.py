"""Running the jobs that need live networks. They are costly, so they take a sample of examples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from twinlens.comparison import attention_scorer, fisher, parting, stitch_scorer, stress_scorer
from twinlens.comparison.cells import COLUMNS, Cell
from twinlens.comparison.engine import Progress
from twinlens.comparison.jobs import Job
from twinlens.errors import Undefined
from twinlens.subjects import LOGITS, Inputs, Living, Sampler, Subject, class_fault

MOST_FEATURES = 8192
"""Each of these measures decomposes a features × features matrix."""


def run(
    subjects: Mapping[str, Subject],
    sampler: Sampler | None,
    jobs: Sequence[Job],
    *,
    memory: int | None,
    seed: int = 0,
    progress: Progress = lambda share: None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table of every job's scores, and that of where the stitched pairs part ways."""
    living = {name: each for name, each in subjects.items() if isinstance(each, Living)}
    records: dict[Job, list[dict[str, Any]]] = {}
    groups: dict[Any, list[Job]] = defaultdict(list)
    for job in jobs:
        if reason := _obstacle(job, subjects):
            records[job] = Cell.empty(job, reason)
        else:  # heavy models are taken a pair at a time, so that only two need be in memory
            pair = (job.a.subject, job.b.subject)
            heavy = job.needs != "gradients" and any(subjects[n].weight_bytes for n in pair)
            groups[job.choice, pair if heavy else None].append(job)

    switches: list[parting.Switches] = []
    for number, ((choice, pair), some) in enumerate(groups.items()):
        assert sampler is not None
        for name in living.keys() - set(pair or living):
            living[name].release()

        def report(share: float, number: int = number) -> None:
            progress((number + share) / len(groups))

        try:
            inputs, fit = sampler(choice.values["examples"], choice.measure.needs == "patching")
        except Undefined as reason:
            records |= {job: Cell.empty(job, str(reason)) for job in some}
            continue
        if choice.measure.needs == "gradients":
            records |= fisher.score(living, inputs, some, memory, seed, report)
            continue
        if fit is None:
            scorer = attention_scorer if choice.measure.needs == "attention" else stress_scorer
            cells = scorer.score(living, inputs, some, seed, report)
        else:
            cells, found = stitch_scorer.score(living, inputs, fit, some, seed, report)
            switches += found
        records |= {job: [_record(cell, inputs) for cell in own] for job, own in cells.items()}

    table = pd.DataFrame([record for job in jobs for record in records[job]], columns=COLUMNS)
    return table, parting.table(switches, living)


def _obstacle(job: Job, subjects: Mapping[str, Subject]) -> str:
    for side in (job.a, job.b):
        subject = subjects[side.subject]
        if not isinstance(subject, Living):
            return f"{side.subject} is saved activations, and this measure must run the network"
        if job.needs != "gradients" and subject.position_fault:
            return subject.position_fault
        if job.needs == "attention":
            if side.component not in subject.attention_layers:
                return f"{side.subject} shows no attention weights with examples on the first axis"
        elif LOGITS not in subject.widths or subject.widths[LOGITS] < 2:
            return f"{side.subject} makes no predictions: it gives no score for each class"
        elif job.needs == "gradients" and subject.widths[side.component] > MOST_FEATURES:
            return f"{side} has more than the limit of {MOST_FEATURES:,} features; pool it"
    return class_fault(subjects[job.a[0]], subjects[job.b[0]]) if job.needs == "stress" else ""


def _record(cell: Cell, inputs: Inputs) -> dict[str, Any]:
    return cell.record(all_rows=cell.rows, groups=inputs.groups, width=1)
