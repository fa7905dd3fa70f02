"""Checking several candidates in turn, against one run of the reference."""

import gc
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

from twinlens.api.check_result import Check
from twinlens.api.checks_result import Checks
from twinlens.api.one_check import Job, check_one, try_planning
from twinlens.api.open_subjects import common_kind, open_sets
from twinlens.api.parity import declared_parity, explained
from twinlens.errors import InputError
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.backends.stored_size import stored_size
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.ranking import Entry, rank
from twinlens.lens.inputs.repeating import repeatable
from twinlens.lens.notes import Notes
from twinlens.lens.records.folder import is_record
from twinlens.lens.report.check_verdict import UNSETTLED
from twinlens.lens.source import Source
from twinlens.lens.sources.remembering import Remembered
from twinlens.lens.subjects import Opened
from twinlens.support.shelf import Shelf
from twinlens.support.terminal import printable

Sources = Mapping[str, Source]


class _Survey(NamedTuple):
    size: int | None
    shared_components: int


def check_each(reference: Source, candidates: Sources, job: Job) -> Checks:
    """Each is opened, and closed again, before any is run on the inputs."""
    pairs = {name: {REFERENCE: reference, CANDIDATE: each} for name, each in candidates.items()}
    checks: dict[str, Check] = {}
    surveys, entries = {}, {}
    with closing(Shelf()) as shelf:
        sets = {split: repeatable(shared, shelf) for split, shared in job.sets.items()}
        job = replace(job, sets=sets, corpus=job.corpus and repeatable(job.corpus, shelf))
        remembered = Remembered(REFERENCE, shelf)
        if any(shared.generate for shared in sets.values()):  # the first survey writes the answers
            for name, sources in pairs.items():
                with _turn_of(name, sources):
                    _try_opening(sources, job)
        for name, sources in pairs.items():
            with _turn_of(name, sources):
                surveys[name] = _survey(sources, job, remembered)

        # The reference would be run again for a layer that no earlier candidate had asked for.
        in_turn = sorted(pairs, key=lambda name: -surveys[name].shared_components)
        for number, name in enumerate(in_turn, 1):
            title = f"{printable(name)} ({number} of {len(pairs)})"
            with _turn_of(name, pairs[name]):
                own_job = job.for_candidate(candidates[name], name)
                check, totals = check_one(pairs[name], own_job, remembered, title)
                remembered.release()
            checks[name], scores = check, check._account.results
            size = surveys[name].size
            unsettled = check._account.status == UNSETTLED
            entries[name] = Entry(
                name, size, check.passed, unsettled, scores, check.accuracy, totals
            )

    warnings = []
    if remembered.ran_out_of_disk:
        warnings.append(
            f"The reference's activations did not all fit in {tempfile.gettempdir()}, so it was "
            "run again for the rest. To save that time, set TMPDIR to a larger disk."
        )
    ranking = rank([entries[name] for name in candidates])
    return Checks({name: checks[name] for name in candidates}, ranking, {"warnings": warnings})


@contextmanager
def _turn_of(name: str, sources: Sources) -> Iterator[None]:
    """Says which candidate a message is about, and then frees whatever was loaded for it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"While checking {name!r}: {error}") from error.__cause__
    candidate = sources[CANDIDATE]
    copied = candidate.dtype or candidate.device is not None
    if copied or isinstance(candidate.value, str | PathLike):
        gc.collect()  # a model's parts refer to each other


def _try_opening(sources: Sources, job: Job) -> None:
    if common_kind(sources, job.sets) == "model" and not is_record(sources[CANDIDATE].value):
        open_backend(CANDIDATE, sources[CANDIDATE], Notes(), job.settings.memory)


def _survey(sources: Sources, job: Job, remembered: Remembered) -> _Survey:
    """It refuses a candidate that cannot be opened, or set beside the reference."""
    opened: Mapping[str, Opened] = {}
    try:
        opened = open_sets(sources, job.sets, remembered)
        try_planning(opened, job.required)
    except InputError as error:
        explained(error, declared_parity(opened), job.allowed)
        if not opened:
            return _Survey(None, 0)
    subjects = next(iter(opened.values())).subjects
    reference, candidate = subjects[REFERENCE], subjects[CANDIDATE]
    shared = len(reference.widths.keys() & candidate.widths.keys())
    return _Survey(stored_size(sources[CANDIDATE], candidate.backend), shared)
