"""`check`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from twinlens.api import provenance
from twinlens.api.candidates import named_candidates
from twinlens.api.capturing import subject
from twinlens.api.one_check import Job, check_one
from twinlens.api.open_subjects import by_set
from twinlens.api.several_checks import check_each
from twinlens.api.shared_steps import check_settings
from twinlens.errors import InputError
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.parity.rows import read_allowed
from twinlens.lens.check.requirements import read_all
from twinlens.lens.engine.budget import SAMPLE, Settings
from twinlens.lens.pooling import Pool
from twinlens.lens.source import Shared, as_source
from twinlens.lens.sources.properties import in_each_set
from twinlens.support.memory import explaining_lack_of_memory
from twinlens.support.sizes import memory_budget

_FEWEST_TOKENS = 128


@explaining_lack_of_memory()
def check(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    require: str | Iterable[str] | None = (),
    allow: str | Iterable[str] | None = (),
    attribute: bool | int | None = None,
    corpus: Any = None,
    generate: bool | int = False,
    input_sets: Mapping[str, Any] | Sequence[str] | None = None,
    column: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    groups: Any = None,
    by: Any = None,
    cuts: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    drop_first: bool | None = None,
    sample: int = SAMPLE,
    memory: float | str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Any:
    """Is a changed model still the same model, and if not, where did it break?

    `compare` explains the subjects, and the arguments that are not listed here.

    Args:
        reference: The model as it was.
        candidate: Its quantised, exported, pruned or fine-tuned copy. Or several by name, as in
            `{"q4": "q4.gguf", "q8": "q8.gguf"}`, which gives `Checks` in place of one `Check`.
        require: Such as `"kl_divergence<=0.05"` or `"same_prediction>=0.9"`. Each is judged at the
            worse end of its interval. `InputError` is raised for one that cannot be read or
            scored, that points the wrong way, or that chance alone would meet.
        allow: The rows of `.parity` in which the candidate is meant to differ, such as
            `"stop_tokens"`. Any other that differs fails the check.
        attribute: Whether to share the divergence out among blocks and matrices; or on how many
            tokens to do so, in place of 1,024. By default it is done if a requirement is not met,
            and briefly if there is none, but not for several candidates.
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
    if not (attribute is None or isinstance(attribute, bool)) and not (
        isinstance(attribute, Integral) and attribute >= _FEWEST_TOKENS
    ):
        raise InputError(
            f"attribute must be True, False, or at least {_FEWEST_TOKENS}; found {attribute!r}."
        )
    required = read_all(() if require is None else require)
    limit = None if memory is None else memory_budget(memory)
    settings = Settings(limit, seed, sample, drop_first=drop_first, reference=REFERENCE)
    defaults = subject(None, layers=layers, pool=pool, encoding=encoding)
    original = as_source(reference, defaults)
    several = named_candidates(original, candidate, input_sets)
    copies = {
        name: as_source(x, defaults) for name, x in (several or {CANDIDATE: candidate}).items()
    }

    shared = Shared(inputs, column, labels, groups, drop_first, seed, generate=generate)
    shared = replace(shared, final_outputs=True, allowed=read_allowed(allow), memory=limit)
    sets = in_each_set(by_set(shared, input_sets, {"": original} | copies), by, cuts)
    documents = replace(shared, inputs=corpus, labels=None, groups=None, generate=False)
    sets = {split: each.with_files(encoding) for split, each in sets.items()}
    job = Job(
        sets,
        None if corpus is None else documents.with_files(encoding),
        required,
        settings,
        progress,
        False if several and attribute is None else attribute,
        provenance.of_run([original, *copies.values()], sets, corpus),
    )
    if several:
        return check_each(original, copies, job)
    job = job.for_candidate(copies[CANDIDATE])
    return check_one({REFERENCE: original, CANDIDATE: copies[CANDIDATE]}, job)[0]
