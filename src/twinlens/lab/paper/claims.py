"""The paper's eight claims, each as a rule over a study's tables.

A claim is one or more parts, each an effect that must exceed a threshold. The rules are fixed in
advance: changing one changes the published verdicts, which a test recomputes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lab.analysis.study_tables import LEARNED
from twinlens.lab.paper.evidence import Chosen, Estimate, Evidence, lowest
from twinlens.lab.tasks.dyck.splits import EVALUATION
from twinlens.lens.components import LOGITS

KEYS_AND_QUERIES = ("layer2.key", "layer2.query")
SLIGHT = 0.01
"""A smaller change in a score is taken for none."""


@dataclass(frozen=True)
class Part:
    name: str
    effect: Callable[[Chosen], float] | Estimate
    """How to compute it from any of the models, unless it brings its own interval."""
    threshold: float
    proviso: str = ""
    """Why the claim cannot hold, whatever the effect."""


@dataclass(frozen=True)
class Claim:
    parts: Callable[[Evidence, Chosen], Iterator[Part]]
    figure: str
    widths: int
    """The fewest that it can be tested on."""
    among_learned: bool
    every_model: bool
    """Whether even the models of a width with too few seeds count."""
    by_split: bool
    """Each part is one split, with a verdict and a 95% interval of its own."""


CLAIMS: dict[str, Claim] = {}


def claim(
    figure: str,
    *,
    widths: int = 1,
    among_learned: bool = True,
    every_model: bool = False,
    by_split: bool = False,
) -> Callable[[Callable[[Evidence, Chosen], Iterator[Part]]], None]:
    """The function's name is the claim's, and its docstring is what the paper found."""
    return lambda parts: CLAIMS.update(
        {parts.__name__: Claim(parts, figure, widths, among_learned, every_model, by_split)}
    )


def _trend(run: Evidence, chosen: Chosen, scores: np.ndarray) -> float:
    """The change from the narrowest width to the widest, along a line fitted to log width."""
    size = np.log2(np.unique(run.widths[chosen]))
    size -= size.mean()
    return float(size @ scores / (size @ size) * np.ptp(size))


def _similarity_trend(
    run: Evidence, chosen: Chosen, components: tuple[str, ...], measure: str
) -> float:
    """The trend at the last step, averaged over the three splits."""
    each = [run.similarity(chosen, s, name, measure)[-1] for s in EVALUATION for name in components]
    return _trend(run, chosen, np.mean(each, axis=0))


def _agreement(run: Evidence, chosen: Chosen, split: str = "unseen_depth") -> np.ndarray:
    return run.similarity(chosen, split, LOGITS, "same_prediction")


def _span(run: Evidence, among: Chosen) -> str:
    """A width that lacks seeds is left out, so each part names the widths that it is about."""
    return f"from width {run.widths[among].min()} to {run.widths[among].max()}"


def _early_checkpoints(run: Evidence) -> np.ndarray:
    """The checkpoints from the end of a usual warm-up to half-way."""
    found = np.flatnonzero((run.steps >= run.steps[-1] / 50) & (run.steps <= run.steps[-1] / 2))
    if len(found) < 2:
        raise Undefined("the study has too few checkpoints")
    return found


@claim("accuracy", among_learned=False, every_model=True)
def learns_structure(run: Evidence, among: Chosen) -> Iterator[Part]:
    """Every model ends nearly perfect on unseen structures."""
    accuracy, closers, sentences = (
        run.accuracy("unseen_structure", column)[-1]
        for column in ("accuracy", "closers", "sentences")
    )
    # A sentence's closers are not independent, so there is at most one trial for each sentence.
    worst = lowest(accuracy, np.minimum(closers, sentences), run.widths)
    proviso = "not every model finished" if run.unfinished else ""
    yield Part("the worst model's accuracy", worst, LEARNED, proviso)


@claim("accuracy", among_learned=False)
def depth_peaks_early(run: Evidence, among: Chosen) -> Iterator[Part]:
    """On unseen depths, accuracy varies between models, and the widest peak early, then decline."""
    curves, early = run.accuracy("unseen_depth", "accuracy_on_fewer"), _early_checkpoints(run)
    final, widest = run.accuracy("unseen_depth")[-1], run.widths[among].max()

    def decline(chosen: Chosen) -> float:
        curve = curves[:, chosen & (run.widths == widest)].mean(axis=1)
        return float(curve[early].max() - curve[-1])

    # Twice the usual threshold: noise inflates the best of several checkpoints.
    yield Part(f"the fall from the early best at width {widest}", decline, 2 * SLIGHT)
    yield Part("the standard deviation between models", lambda c: final[c].std(ddof=1), SLIGHT)


@claim("similarity_by_width", widths=2)
def cka_rises_with_width(run: Evidence, among: Chosen) -> Iterator[Part]:
    """Between seeds, the CKA of keys and of queries rises with width."""
    for name in KEYS_AND_QUERIES:
        rise = partial(_similarity_trend, run, components=(name,), measure="cka")
        yield Part(f"the rise in the CKA of {name} {_span(run, among)}", rise, SLIGHT)


@claim("similarity_by_width", widths=2, by_split=True)
def agreement_falls_with_width(run: Evidence, among: Chosen) -> Iterator[Part]:
    """Out of distribution, agreement between seeds falls with width."""

    def fall(chosen: Chosen, split: str) -> float:
        return -_trend(run, chosen, _agreement(run, chosen, split)[-1])

    splits, proviso = {"unseen_depth": "depths", "unseen_structure": "structures"}, ""
    try:
        fall(among, "unseen_structure")
    except Undefined:
        del splits["unseen_structure"]
        proviso = "the tables lack agreement on unseen structures"
    for split, phrase in splits.items():
        name = f"the fall in agreement on unseen {phrase} {_span(run, among)}"
        yield Part(name, partial(fall, split=split), SLIGHT, proviso)


@claim("similarity_over_training", widths=2)
def diverges_over_training(run: Evidence, among: Chosen) -> Iterator[Part]:
    """Over training, CKA rises for narrow models and falls slightly for wide ones, which still end
    higher. Yet the widest models end with the lowest agreement."""
    narrowest, widest = run.widths[among].min(), run.widths[among].max()
    # Any networks grow alike while they learn the task, so the claim is about what follows.
    ability = run.accuracy("unseen_structure")[:-1, among & (run.widths == widest)].mean(axis=1)
    if not (ability >= LEARNED).any():
        raise Undefined(
            f"width {widest} had not learned the task at any checkpoint before the last"
        )
    start = int(np.argmax(ability >= LEARNED))

    def cka(chosen: Chosen) -> np.ndarray:
        each = [run.similarity(chosen, "unseen_depth", name, "cka") for name in KEYS_AND_QUERIES]
        return np.asarray(np.mean(each, axis=0))

    def gain(chosen: Chosen, width: int) -> float:
        return float(cka(chosen)[-1, width] - cka(chosen)[start, width])

    def last_place(chosen: Chosen) -> float:
        *others, own = _agreement(run, chosen)[-1]
        return float(min(others) - own)

    since = f"in CKA since step {run.steps[start]:,}"
    yield Part(f"the gain {since} at width {narrowest}", lambda c: gain(c, 0), SLIGHT)
    yield Part(f"the loss {since} at width {widest}", lambda c: -gain(c, -1), 0)
    yield Part(
        f"the final rise in CKA {_span(run, among)}", lambda c: cka(c)[-1, -1] - cka(c)[-1, 0], 0
    )
    yield Part(f"the final lag in agreement of width {widest}", last_place, 0)


@claim("similarity_by_activation")
def mlp_tracks_behaviour(run: Evidence, among: Chosen) -> Iterator[Part]:
    """On unseen depths, the CKA of the second MLP follows agreement over training most closely."""
    _early_checkpoints(run)
    rivals = [name for name in run.components if name != "layer2.mlp_out"]

    def closeness(chosen: Chosen, name: str) -> float:
        """The correlation over the checkpoints, averaged over the widths."""
        x, y = run.similarity(chosen, "unseen_depth", name, "cka"), _agreement(run, chosen)
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        lengths = np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
        return float(np.mean(np.sum(x * y, axis=0) / np.where(lengths > 0, lengths, np.nan)))

    def lead(chosen: Chosen) -> float:
        own = closeness(chosen, "layer2.mlp_out")
        return own - float(np.max([closeness(chosen, name) for name in rivals] or [np.nan]))

    yield Part("the second MLP's lead in correlation over the next best activation", lead, 0)


@claim("algorithm")
def matches_by_depth(run: Evidence, among: Chosen) -> Iterator[Part]:
    """Layer 2's keys and queries encode depth, less cleanly beyond the depths of training, and the
    head attends to the matching bracket."""

    def mean(values: np.ndarray) -> Callable[[Chosen], float]:
        return lambda chosen: float(values[chosen].mean())

    for name in KEYS_AND_QUERIES:
        usual, deep = run.reading(name, deep=False), run.reading(name, deep=True)
        yield Part(f"a probe's accuracy on {name}", mean(usual), 0.5)
        yield Part(f"its fall at greater depths on {name}", mean(usual - deep), SLIGHT)
    yield Part("attention on the opener", mean(run.reading("layer2.attention", deep=False)), 0.5)


@claim("measures", widths=2)
def measures_disagree(run: Evidence, among: Chosen) -> Iterator[Part]:
    """PWCCA, CKA and Procrustes give different pictures of the same models."""

    def gap(chosen: Chosen) -> float:
        measures = ("pwcca", "cka", "procrustes")
        return float(
            np.ptp([_similarity_trend(run, chosen, KEYS_AND_QUERIES, name) for name in measures])
        )

    yield Part("the widest gap between their trends with width", gap, 5 * SLIGHT)
