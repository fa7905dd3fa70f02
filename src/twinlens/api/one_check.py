"""One candidate against the reference, whether it is checked alone or among several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from twinlens.api.check_result import Check
from twinlens.api.open_subjects import kind_of, open_sets, open_subjects
from twinlens.api.parity import (
    changed_settings,
    declared_parity,
    refused_shape,
    taken_from_reference,
    tried_parity,
    unscored_check,
)
from twinlens.api.provenance import model_name
from twinlens.api.shared_steps import about, watching
from twinlens.errors import InputError, naming
from twinlens.lens.attribution.advice import share_to_remove
from twinlens.lens.attribution.attribute import POSITIONS, Attribution, attribute
from twinlens.lens.check import CANDIDATE, REFERENCE, verdicts
from twinlens.lens.check.damage import NOT_ASKED, Blame
from twinlens.lens.check.one_set import Checked, check_set
from twinlens.lens.check.paired import Totals
from twinlens.lens.check.parity.rows import Row, merged
from twinlens.lens.check.planning import plan, result_pair
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.check.retrieval import Corpus, require_vectors
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.engine.budget import Progress, Settings
from twinlens.lens.engine.scores import Record, tables_of
from twinlens.lens.pipeline import Stages
from twinlens.lens.records.folder import is_record
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.remembering import Remembered
from twinlens.lens.subjects import Opened


@dataclass(frozen=True)
class Job:
    """What a check is told besides its two subjects."""

    sets: Mapping[str, Shared]
    corpus: Shared | None
    required: Sequence[Requirement]
    settings: Settings
    progress: bool
    attribute: bool | int | None
    provenance: Mapping[str, Any]
    """What is checked, on what and when, as the result stores it."""

    def for_candidate(self, source: Source, name: str = "") -> "Job":
        """`name` is the one that the user gave it among several."""
        model = model_name(source)
        candidate = f"{name}: {model}" if name else model
        return replace(self, provenance={CANDIDATE: candidate, **self.provenance})

    @property
    def allowed(self) -> frozenset[str]:
        return next(iter(self.sets.values())).allowed or frozenset()


def check_one(
    sources: Mapping[str, Source], job: Job, remembered: Remembered | None = None, title: str = ""
) -> tuple[Check, dict[str, dict[str, Totals]]]:
    """The check; and by set of inputs and measure, what pairs its scores with another's."""
    parity: list[Row] = []
    try:
        opened = open_sets(sources, job.sets, remembered)
        parity += declared_parity(opened)
        try_planning(opened, job.required)
    except InputError as error:
        return unscored_check(sources, job.required, parity, job.allowed, error, job.provenance), {}
    try:
        return _scored(sources, opened, parity, job, remembered, title)
    except InputError as error:
        if refused_shape(error) is None:
            raise
        return unscored_check(sources, job.required, parity, job.allowed, error, job.provenance), {}


def _scored(
    sources: Mapping[str, Source],
    opened: Mapping[str, Opened],
    parity: Sequence[Row],
    job: Job,
    remembered: Remembered | None,
    title: str,
) -> tuple[Check, dict[str, dict[str, Totals]]]:
    required = job.required
    with watching(["", *opened], progress=job.progress, about=title) as stages:
        documents = None
        if job.corpus is not None:
            first, shown = next(iter(opened.values())), stages[""]("Embedding the corpus")
            documents = _embedded(sources, job.corpus, first, shown, remembered)
        work, checked = {}, {}
        for split, own in opened.items():
            with naming(split):
                work[split] = plan(own, required, documents.overlap if documents else None)
        for split, own in opened.items():
            with naming(split):
                checked[split] = check_set(
                    own,
                    work[split],
                    required,
                    job.settings,
                    stages[split],
                    documents,
                    whole_model=all(source.layers is None for source in sources.values()),
                )
        distance = max(each.damage.distance for each in checked.values())
        parity = merged([*parity, *tried_parity(opened, distance)], job.allowed)
        judged = [
            verdicts.worst(each, (x.verdicts[n] | {"split": name} for name, x in checked.items()))
            for n, each in enumerate(required)
        ]
        not_finite = [
            x.not_finite._replace(split=name) for name, x in checked.items() if x.not_finite
        ]
        not_finite += [documents.not_finite] if documents and documents.not_finite else []
        if not_finite:
            attribution = Attribution(Blame(not_finite[0].component, split=not_finite[0].split))
        else:
            attribution = _attribution(opened, checked, judged, job, stages)

    outcomes = {split: each.outcome for split, each in checked.items()}
    examples = [
        x.examples.assign(split=name) if name else x.examples for name, x in checked.items()
    ]
    firsts = [row | {"split": name} for name, x in checked.items() for row in x.first_predictions]
    accuracies = [row | {"split": name} for name, x in checked.items() for row in x.accuracies]
    changes = [
        row | {"split": name} for name, x in checked.items() for row in x.probability_changes
    ]
    reference = next(iter(opened.values())).subjects[REFERENCE]
    tables = tables_of(outcomes) | {
        "examples": pd.concat(examples, ignore_index=True),
        "requirements": pd.DataFrame(judged),
        "first_predictions": pd.DataFrame(firsts),
        "accuracies": pd.DataFrame(accuracies),
        "probability_changes": pd.DataFrame(changes),
        "parity": pd.DataFrame(parity),
        "attribution": attribution.table,
    }
    own_part = {
        "perplexities": {name: x.perplexities for name, x in checked.items() if x.perplexities},
        "breakdowns": [each._asdict() for each in not_finite],
        "blame": attribution.blame._asdict(),
        "attribution": attribution.facts,
        "from_reference": taken_from_reference(opened),
        "settings": changed_settings(opened),
        "result": result_pair(next(iter(opened.values())))[0],
        "predicts_tokens": bool(reference.info.predicts),
        "provenance": job.provenance,
    }
    choices = [request.choice for requests in work.values() for request in requests]
    described = about(sources, opened, outcomes, choices, job.settings.seed) | {"check": own_part}
    return Check(tables, described), {split: each.totals for split, each in checked.items()}


def _attribution(
    opened: Mapping[str, Opened],
    checked: Mapping[str, Checked],
    judged: Sequence[Record],
    job: Job,
    stages: Mapping[str, Stages],
) -> Attribution:
    """On the set of inputs where a requirement fails, or else on that with the most damage."""
    unmet = [row for row in judged if row["outcome"] != verdicts.HOLDS]
    split = unmet[0]["split"] if unmet else max(checked, key=lambda x: checked[x].damage.distance)
    damage, asked = checked[split].damage, job.attribute
    if asked is False or (asked is None and judged and not unmet):
        return Attribution(Blame(None, reason=damage.obstacle or NOT_ASKED))
    positions = None if asked is None and not unmet else POSITIONS
    positions = positions if asked is None or asked is True else asked
    needed, shown = share_to_remove(job.required, judged), stages[split]("Finding the cause")
    found = attribute(opened[split], damage, positions, needed, job.settings, shown)
    return replace(found, blame=found.blame._replace(split=split))


def try_planning(opened: Mapping[str, Opened], required: Sequence[Requirement]) -> None:
    """Refuse now, before a corpus or another candidate is run, what would be refused later."""
    for split, own in opened.items():
        with naming(split):
            plan(own, [each for each in required if each.choice], None)


def _embedded(
    sources: Mapping[str, Source],
    corpus: Shared,
    queries: Opened,
    progress: Progress,
    remembered: Remembered | None,
) -> Corpus:
    ours, theirs = result_pair(queries)
    if ours == LOGITS or kind_of(sources[REFERENCE]) != "model":
        raise InputError("A corpus is for models that give embeddings. Leave it out.")
    if any(is_record(source.value) for source in sources.values()):
        raise InputError("A record holds no corpus. Check against the reference model itself.")
    require_vectors(queries)
    for name, source in sources.items():
        if source.prefix and source.corpus_prefix is None:
            raise InputError(
                f"The queries of {name} have a prefix. Give that of its documents too, such as "
                "'passage: ' or '', with --corpus-prefix (corpus_prefix=)."
            )
    own = {name: replace(each, prefix=each.corpus_prefix) for name, each in sources.items()}
    sides = Side(REFERENCE, ours), Side(CANDIDATE, theirs)
    with naming("corpus"):
        return Corpus.embedded(
            open_subjects(own, corpus, remembered), sides, corpus.memory, progress
        )
