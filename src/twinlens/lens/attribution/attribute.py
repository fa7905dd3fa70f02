"""From a check's scores to its table of shares, its culprit, and its advice."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import psutil

from twinlens.errors import Undefined
from twinlens.lens.attribution import shares
from twinlens.lens.attribution.advice import advise
from twinlens.lens.attribution.divergence import Divergence
from twinlens.lens.attribution.pair import Pair
from twinlens.lens.attribution.passes import ModelPasses, Passes
from twinlens.lens.attribution.restoring import Experiments
from twinlens.lens.attribution.sample import Sample, draw
from twinlens.lens.attribution.table import BLOCK, COLUMNS, after_their_blocks, table_of
from twinlens.lens.backends.matrices import HoldingMatrices
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.damage import Blame, Damage
from twinlens.lens.components import LOGITS
from twinlens.lens.engine.budget import Budget, Progress, Settings
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.subjects import Opened, Revisit
from twinlens.support.sizes import in_bytes

POSITIONS, QUICK_POSITIONS = 1024, 256
"""How many tokens, or other positions, the shares are estimated on."""
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 1 / 128, 1 / 16
"""For each of those positions."""
_LONGEST, _SHORTEST = 512, 16
"""A decoder's texts are cut to the first, or as far as the second if the memory is short."""
_QUICK_PASSES = 16
_ALONE, _TOGETHER = 0.8, 0.95
"""A block is the culprit if restoring it removes so much; and two are, if restoring both does."""
_WORTH_TRYING, _MOST_TRIED = 0.05, 3


@dataclass
class Attribution:
    blame: Blame
    table: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    facts: dict[str, Any] = field(default_factory=dict)
    """What the summary says besides the table. It is stored with a check."""


def attribute(
    opened: Opened,
    damage: Damage,
    positions: int | None,
    needed: float,
    settings: Settings,
    progress: Progress,
) -> Attribution:
    """Without a number of `positions`, it is a quick search for a culprit. `needed` is the share of
    the divergence that must go for the requirements to hold."""
    if damage.obstacle or damage.revisit is None:
        return Attribution(Blame(None, reason=damage.obstacle))
    try:
        size = positions or QUICK_POSITIONS
        pair, longest = _pair(opened, damage, damage.revisit, settings.memory, size)
        count = np.clip(
            size / min(longest, damage.revisit.positions),
            *(size * np.array([_FEWEST_EXAMPLES, _MOST_EXAMPLES])),
        )
        known = damage.divergences.reindex(damage.revisit.numbers)
        sample, others = draw(known, math.ceil(count), settings.seed)
        found = _estimates(pair, sample, quick=positions is None)
        progress(0.4)
        experiments = Experiments(pair, others, list(found.matrices))
        if found.matrices and positions and not experiments.matrices_are_faithful():
            found.matrices = {}
        every_layer = all(_has_every_layer(each) for each in opened.subjects.values())
        table = table_of(found, sample, every_layer=every_layer)
        blame = _culprit(table, found, experiments, damage, quick=positions is None)
    except Undefined as reason:
        return Attribution(Blame(None, reason=str(reason)))
    progress(0.6)
    facts: dict[str, Any] = {
        "examples": len(sample.numbers),
        "on_other_inputs": others is not sample,
    }
    facts |= {"followed_by": after_their_blocks(table, found)}
    facts |= {"cut_to": longest} if _cuts(pair, sample) else {}
    if found.matrices and (positions or blame.culprit):
        facts["kinds"] = _confirm_matrices(table, experiments)
        progress(0.8)
        facts |= _advice(table, pair, experiments, needed) if needed > 0 else {}
    progress(1)
    return Attribution(blame, table, facts)


def _has_every_layer(subject: Any) -> bool:
    return not isinstance(subject, ModelSubject) or subject.model.source.layers is None


def _pair(
    opened: Opened, damage: Damage, revisit: Revisit, memory: int | None, positions: int
) -> tuple[Pair, int]:
    """With the most positions that fit in one batch."""
    budget, reference = Budget.of(opened.subjects, memory, at_once=1), opened.subjects[REFERENCE]
    components = reference.model.info.components if isinstance(reference, ModelSubject) else {}
    # A backward pass holds some thirty vectors for each layer's one, and eight of logits.
    each = 4 * sum(
        (8 if name == LOGITS else 30) * x.width for name, x in components.items() if x.positions
    )
    room = 2 * budget.half if memory else psutil.virtual_memory().available / 2
    fitting = int(room / max(1, each))
    least = min(_SHORTEST, revisit.positions) if reference.info.predicts else revisit.positions
    if fitting < least:
        raise Undefined(f"a search needs about {in_bytes(least * each + budget.weights)} of memory")
    longest = min(_LONGEST, positions // 2, fitting)

    passes: dict[str, Passes] = {}
    for role, subject in opened.subjects.items():
        passes[role] = Passes(subject, damage.result)
        if isinstance(subject, ModelSubject):
            passes[role] = ModelPasses(subject, damage.result, damage.skip_first, longest)
    of_scores = all(
        x.outputs == "scores" and not x.info.multi_label for x in opened.subjects.values()
    )
    pair = Pair(
        passes,
        [layer for layer in damage.errors if layer != damage.result],
        Divergence(of_scores and damage.result == LOGITS),
        lambda numbers: revisit.take(numbers, min(_LONGEST, fitting)).batches(),
        partial(budget.keep_only, opened.subjects),
        budget.together,
    )
    return pair, longest


def _cuts(pair: Pair, sample: Sample) -> bool:
    passes = pair.passes[REFERENCE]
    if not isinstance(passes, ModelPasses):
        return False
    calls = (call for batch in pair.batches(sample) for call in passes.subject.calls(batch))
    return any(map(passes.is_cut, calls))


def _estimates(pair: Pair, sample: Sample, *, quick: bool) -> shares.Estimates:
    found = None
    for guide in filter(pair.in_pytorch, (REFERENCE, CANDIDATE)):
        if pair.layers or (guide == REFERENCE and pair.matrices):
            with suppress(Undefined):  # as when its own operators are quantised
                found = found or shares.by_gradients(pair, sample, guide)
    if found is None and not pair.layers:
        raise Undefined("the models have no layers in common to search")
    if found is None and quick and len(pair.layers) > _QUICK_PASSES:
        raise Undefined("a search takes a pass for each block, so ask for one with --attribute")
    found = found or shares.by_patching(pair, sample)
    if not 1e-14 < found.whole.sum() < np.inf:
        raise Undefined("the examples that were searched show no difference")
    return found


def _culprit(
    table: pd.DataFrame,
    found: shares.Estimates,
    experiments: Experiments,
    damage: Damage,
    *,
    quick: bool,
) -> Blame:
    """It fills in `confirmed` for the blocks that it tries. Of two faults, it names the first."""
    blocks = table[table["kind"] == BLOCK]
    if len(blocks) < 2:
        return Blame(None, reason="the models have no layers in common to search")
    # An estimate for gross damage can be far off, even in its sign, but an intact block's is 0.
    weights = (blocks["share"].abs() / blocks["share"].abs().sum()).sort_values(ascending=False)
    leading = weights[weights >= _WORTH_TRYING].index[:_MOST_TRIED]
    if quick and weights.iloc[:2].sum() < _ALONE:
        leading = leading[:0]
    restored = True
    for row in leading:
        name = str(table.at[row, "component"])
        try:
            table.at[row, "confirmed"] = experiments.blocks([name])
        except Undefined:
            restored = False
            if damage.jumps_at(name):
                table.at[row, "confirmed"] = experiments.patched(name)

    tried = table.loc[leading].dropna(subset="confirmed").sort_values("confirmed", ascending=False)
    if restored and len(leading) > 1 and _two_stand_out(weights.to_numpy()):
        both = list(table.loc[sorted(leading[:2]), "component"])
        if all(map(found.stands_out, both)) and (share := experiments.blocks(both)) >= _TOGETHER:
            return Blame(both[0], share, restored=True, second=both[1])
    if len(tried) and tried["confirmed"].iloc[0] >= _ALONE:
        return Blame(
            tried["component"].iloc[0], float(tried["confirmed"].iloc[0]), restored=restored
        )
    return Blame(None, reason="no one block accounts for most of the divergence")


def _two_stand_out(weights: np.ndarray) -> bool:
    """Of the blocks' shares, in descending order. Among very few blocks, two say nothing."""
    return len(weights) > 3 and bool(weights[1] >= max(1 - _ALONE, 5 * weights[2]))


def _confirm_matrices(table: pd.DataFrame, experiments: Experiments) -> dict[str, float]:
    """It fills in `confirmed` for the leading ones. It gives the share that restoring every matrix
    of the leading kind removes, unless a few matrices account for the damage."""
    matrices = table[table["kind"] != BLOCK]
    leading = matrices["share"].abs().nlargest(_MOST_TRIED)
    for row in leading[leading >= _WORTH_TRYING * matrices["share"].abs().sum()].index:
        table.at[row, "confirmed"] = experiments.matrices({str(table.at[row, "module"]): 0})
    kind = matrices.groupby("kind")["share"].sum().idxmax()
    of_the_kind = matrices["module"][matrices["kind"] == kind]
    if len(of_the_kind) == 1 or table.loc[matrices.index, "confirmed"].sum() >= _ALONE:
        return {}
    return {str(kind): experiments.matrices(dict.fromkeys(of_the_kind, 0))}


def _advice(
    table: pd.DataFrame, pair: Pair, experiments: Experiments, needed: float
) -> Mapping[str, Any]:
    """It fills in `keep`."""
    rows, backend = table[table["kind"] != BLOCK], pair.passes[CANDIDATE].subject.backend
    assert isinstance(backend, HoldingMatrices)
    matrices = {path: pair.matrices[path] for path in rows["module"]}
    if not (advice := advise(rows.set_index("module"), matrices, needed, experiments.matrices)):
        return {}
    # A module whose weights were only rounded, or tuned, takes the same room either way.
    added = 0 if pair.in_pytorch(CANDIDATE) else advice.added_bytes
    facts = {"needed": advice.needed, "removed": advice.removed, "added_bytes": added}
    if advice.removed < advice.needed:
        return facts
    table.loc[rows.index, "keep"] = rows["module"].map(advice.precisions).fillna("")
    own = {matrices[path].name: precision for path, precision in advice.precisions.items()}
    step, text = backend.how_to_keep(own)
    return facts | {"step": step, "advice": text, "kept": len(own)}
