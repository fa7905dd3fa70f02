"""`check`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from twinlens.api.capturing import subject
from twinlens.api.check_result import Check
from twinlens.api.open_subjects import by_set, kind_of, open_sets, open_subjects
from twinlens.api.shared_steps import about, check_settings, watching
from twinlens.errors import InputError, naming
from twinlens.lens.check import CANDIDATE, REFERENCE, verdicts
from twinlens.lens.check.culprit import Blame
from twinlens.lens.check.one_set import check_set
from twinlens.lens.check.planning import plan, refuse_lost_head, result_pair
from twinlens.lens.check.requirements import read_all
from twinlens.lens.check.retrieval import Corpus, require_vectors
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.engine.budget import SAMPLE, Progress, Settings
from twinlens.lens.engine.scores import tables_of
from twinlens.lens.pooling import Pool
from twinlens.lens.records.folder import is_record
from twinlens.lens.source import Shared, Source, as_source
from twinlens.lens.subjects import Opened
from twinlens.support.memory import explaining_lack_of_memory
from twinlens.support.sizes import memory_budget


@explaining_lack_of_memory()
def check(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    require: str | Iterable[str] | None = (),
    corpus: Any = None,
    generate: bool | int = False,
    input_sets: Mapping[str, Any] | Sequence[str] | None = None,
    column: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    groups: Any = None,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    drop_first: bool | None = None,
    sample: int = SAMPLE,
    memory: float | str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Check:
    """Is a changed model still the same model, and if not, where did it break?

    `compare` explains the subjects, and the arguments that are not listed here.

    Args:
        reference: The model as it was.
        candidate: Its quantised, exported, pruned or fine-tuned copy.
        require: Such as `"kl_divergence<=0.05"` or `"same_prediction>=0.9"`. Each is judged at the
            worse end of its interval. `InputError` is raised for one that cannot be read or
            scored, that points the wrong way, or that chance alone would meet.
        corpus: For embedding models, the documents among which each input is a query.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> scores = np.random.default_rng(0).standard_normal((2000, 5))
        >>> before, after = {"logits": scores}, {"logits": scores.round(1)}
        >>> tl.check(before, after, require="kl_divergence<=0.001").passed
        True
        >>> tl.check(before, after, require="same_prediction>=0.99").passed
        False
    """
    check_settings(sample, seed)
    required = read_all(() if require is None else require)
    limit = None if memory is None else memory_budget(memory)
    settings = Settings(limit, seed, sample, drop_first=drop_first, reference=REFERENCE)
    defaults = subject(None, layers=layers, pool=pool, encoding=encoding)
    sources = {REFERENCE: as_source(reference, defaults), CANDIDATE: as_source(candidate, defaults)}
    shared = Shared(inputs, column, labels, groups, drop_first, seed, generate=generate)
    shared = replace(shared, final_outputs=True, memory=limit)
    sets = by_set(shared, input_sets, sources)
    opened = open_sets(sources, {split: each.with_files(encoding) for split, each in sets.items()})

    with watching(["", *opened], progress=progress) as stages:
        documents = None
        if corpus is not None:
            for own in opened.values():
                plan(own, [each for each in required if each.choice], None)  # to refuse early
            of_corpus = replace(shared, inputs=corpus, labels=None, groups=None, generate=False)
            of_corpus = of_corpus.with_files(encoding)
            first, shown = next(iter(opened.values())), stages[""]("Embedding the corpus")
            documents = _embedded(sources, of_corpus, first, limit, shown)
        work, checked = {}, {}
        whole_model = all(source.layers is None for source in sources.values())
        for split, own in opened.items():
            with naming(split):
                if required and whole_model:
                    refuse_lost_head(own)
                work[split] = plan(own, required, documents.overlap if documents else None)
        for split, own in opened.items():
            with naming(split):
                checked[split] = check_set(
                    own,
                    work[split],
                    required,
                    settings,
                    stages[split],
                    documents,
                    whole_model=whole_model,
                )

    outcomes = {split: each.outcome for split, each in checked.items()}
    examples = [
        x.examples.assign(split=name) if name else x.examples for name, x in checked.items()
    ]
    judged = [
        verdicts.worst(each, (x.verdicts[n] | {"split": name} for name, x in checked.items()))
        for n, each in enumerate(required)
    ]
    firsts = [row | {"split": name} for name, x in checked.items() for row in x.first_predictions]
    tables = tables_of(outcomes) | {
        "examples": pd.concat(examples, ignore_index=True),
        "requirements": pd.DataFrame(judged),
        "first_predictions": pd.DataFrame(firsts),
    }
    breakdowns = [x.breakdown._replace(split=name) for name, x in checked.items() if x.breakdown]
    breakdowns += [documents.breakdown] if documents and documents.breakdown else []
    blames = [Blame(each.component, split=each.split) for each in breakdowns]
    blames += [each.blame._replace(split=split) for split, each in checked.items()]
    own_part = {
        "perplexities": {name: x.perplexities for name, x in checked.items() if x.perplexities},
        "breakdowns": [each._asdict() for each in breakdowns],
        "blame": next((each for each in blames if each.culprit), blames[0])._asdict(),
        "result": result_pair(next(iter(opened.values())))[0],
    }
    choices = [request.choice for requests in work.values() for request in requests]
    return Check(tables, about(sources, opened, outcomes, choices, seed) | {"check": own_part})


def _embedded(
    sources: Mapping[str, Source],
    corpus: Shared,
    queries: Opened,
    memory: int | None,
    progress: Progress,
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
        return Corpus.embedded(open_subjects(own, corpus), sides, memory, progress)
