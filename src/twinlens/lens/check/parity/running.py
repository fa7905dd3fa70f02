"""Whether the candidate gives the same when it is padded, batched, or decodes through its cache."""

from collections.abc import Callable, Iterator
from functools import cache

from twinlens.lens.check.parity.rows import DIFFERS, NOT_TRIED, SAME, Row
from twinlens.lens.inputs.consistency import (
    AS_TOKENISED,
    BATCHED,
    DECODED,
    LONGER,
    PADDED_LEFT,
    PADDED_RIGHT,
    Trial,
    Trials,
    tried,
)
from twinlens.lens.inputs.models import Model

_ROUNDING = 1e-3
"""A change of so little is never a finding."""
_MOST_ROUNDING = 0.2
"""A quantised model's rounding falls otherwise whenever the order of its sums changes, which moves
its result about as far as it lies from the reference's. So twice that is excused, up to this."""
_MARGIN = 3
"""So many times a harmless change, such as the reference's own, is still harmless."""

_TRIALS = {
    "padding": (PADDED_RIGHT, PADDED_LEFT, AS_TOKENISED),
    "shapes": (BATCHED, LONGER),
    "cache": (DECODED,),
}
_WAYS = {
    PADDED_RIGHT: "padded on the right",
    PADDED_LEFT: "padded on the left",
    AS_TOKENISED: "padded as its own tokeniser pads",
    BATCHED: "in a batch of other examples",
    LONGER: "at a greater length",
    DECODED: "decoding a token at a time",
}


def running_rows(reference: Model, candidate: Model, distance: float) -> Iterator[Row]:
    """`distance` is the candidate's relative error in the check. The reference is tried only if
    the candidate shows something."""
    own = tried(candidate, as_reference=False)
    of_the_reference = cache(lambda: tried(reference, as_reference=True))
    least = max(_ROUNDING, candidate.info.tolerance)
    in_a_batch = max(least, 2 * distance)
    # Dynamic quantisation scales each batch as a whole, so anything beside an example moves it.
    from_others = min(own[BATCHED].change, in_a_batch) if BATCHED in own else 0
    otherwise = max(least, min(2 * distance, _MOST_ROUNDING))
    if from_others > least:
        otherwise = max(in_a_batch, _MARGIN * from_others)
    for name, kinds in _TRIALS.items():
        trials = {kind: own[kind] for kind in kinds if kind in own}
        if name == "padding" and BATCHED in own and own[BATCHED].failure:
            trials = dict.fromkeys(trials, Trial(obstacle="it fails on a batch"))
        if trials:
            yield _row(
                name, trials, in_a_batch if name == "shapes" else otherwise, of_the_reference
            )


def _row(name: str, trials: Trials, excused: float, of_the_reference: Callable[[], Trials]) -> Row:
    made = {kind: trial for kind, trial in trials.items() if not trial.obstacle}
    if not made:
        return Row(name, NOT_TRIED, next(iter(trials.values())).obstacle)
    remarks = []
    for kind, trial in made.items():
        if trial.ignores_mask and of_the_reference().get(kind, trial).ignores_mask:
            trial = trial._replace(ignores_mask=False)
        if not (trial.failure or trial.ignores_mask) and trial.change <= excused:
            reason = ", which its lower precision can explain" if trial.change > _ROUNDING else ""
            remarks.append(f"{_WAYS[kind]}, {_effect(trial)}{reason}")
        elif _does_it_too(of_the_reference().get(kind), trial):
            remarks.append(f"{_WAYS[kind]}, {_effect(trial)}, as the reference does")
        else:
            return Row(name, DIFFERS, f"{_WAYS[kind]}, {_effect(trial)}")
    untried = [f"not {_WAYS[kind]}, since {x.obstacle}" for kind, x in trials.items() if x.obstacle]
    return Row(name, SAME, "; ".join([*remarks, *untried]))


def _does_it_too(reference: Trial | None, candidate: Trial) -> bool:
    if reference is None or reference.obstacle:
        return False
    if reference.failure or candidate.failure:
        return bool(reference.failure)
    return not candidate.ignores_mask and candidate.change <= _MARGIN * reference.change


def _effect(trial: Trial) -> str:
    if trial.failure:
        return f"it fails {trial.failure}"
    if trial.change == 0:
        return "it runs" if trial.ran_only else "its result stays the same"
    if trial.change == float("inf"):
        return "its result is not finite, or has another shape"
    share = f"{trial.change:.0%}" if trial.change >= 0.01 else f"{trial.change:.1g}"
    cause = "it ignores its mask, and " if trial.ignores_mask else ""
    return f"{cause}its result moves by {share} of its size"
