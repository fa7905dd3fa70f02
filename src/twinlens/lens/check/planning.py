"""What a check scores: how far behaviour moved, and each layer against its namesake."""

from collections.abc import Iterator, Sequence

from twinlens.errors import InputError
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.check.requirements import Requirement
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.declarations import Choice
from twinlens.lens.measure_kind import pair_names
from twinlens.lens.measures.choice import choose_all
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Opened, Subject, layers_of
from twinlens.support.patterns import from_the_end

Pair = tuple[str, str]
_DIVERGENCES = ["kl_divergence", "kl_divergence:quantile=0.5", "kl_divergence:quantile=0.99"]


def layer_pairs(reference: Subject, candidate: Subject) -> list[Pair]:
    """A last hidden state has been normalised, so it goes with the other's last at any depth."""
    if reference.info.exported or candidate.info.exported:
        return _pairs_with_an_export(reference, candidate)
    ours, theirs = layers_of(reference), layers_of(candidate)
    pairs = list(pair_names(ours, theirs, "matching", itself=False))
    lasts = from_the_end("hidden.-1", ours), from_the_end("hidden.-1", theirs)
    if lasts[0] in ours and lasts[1] in theirs:
        pairs = [(a, b) for a, b in pairs if a != lasts[0] and b != lasts[1]]
        pairs = sorted([*pairs, lasts], key=lambda pair: ours.index(pair[0]))
    return pairs or list(zip(ours[-1:], theirs[-1:], strict=False))


def _pairs_with_an_export(reference: Subject, candidate: Subject) -> list[Pair]:
    """Its hidden states were read from its graph, so they count only at the other's depth. Some may
    be left out, and a recorded export keeps inner values that were matched with nothing."""
    subjects = reference, candidate
    depths = {len(_hidden(each.info.bottleneck_layers)) for each in subjects} - {0}
    ours, theirs = map(layers_of, subjects)
    if len(depths) > 1:
        ours, theirs = (
            [x for x in layers_of(each) if not (each.info.exported and _hidden([x]))]
            for each in subjects
        )
    namesakes = [name for name in ours if name in theirs]
    if _hidden(namesakes):
        return [(name, name) for name in namesakes]
    pairs = list(pair_names(ours, theirs, "matching", itself=False))
    if pairs or all(LOGITS in each.widths for each in subjects):
        return pairs
    return list(zip(ours[-1:], theirs[-1:], strict=False))


def _hidden(layers: Sequence[str]) -> list[str]:
    return [name for name in layers if name.startswith("hidden.")]


def result_pair(opened: Opened) -> Pair:
    """What the models give in the end: their outputs, or else their embeddings."""
    reference, candidate = opened.subjects[REFERENCE], opened.subjects[CANDIDATE]
    if LOGITS in reference.widths and LOGITS in candidate.widths:
        return LOGITS, LOGITS
    if not (pairs := layer_pairs(reference, candidate)):
        raise InputError(
            "One subject has only outputs, and the other has none. Export or load both with the "
            "same head."
        )
    return pairs[-1]


def _behaviour(opened: Opened) -> list[str]:
    kinds = {subject.outputs for subject in opened.subjects.values()}
    if "values" in kinds:
        return ["rms_difference", "concordance"]
    names = [*(_DIVERGENCES if kinds == {"scores"} else ()), "same_prediction"]
    if not opened.inputs.labelled:
        return names
    if opened.subjects[REFERENCE].info.predicts:
        return [*names, "perplexity_ratio"]
    return [*names, "right_to_wrong", "wrong_to_right"]


def plan(
    opened: Opened, requirements: Sequence[Requirement], overlap: Choice | None
) -> list[Request]:
    """It refuses what is known not to give a score."""
    reference, candidate = opened.subjects[REFERENCE], opened.subjects[CANDIDATE]
    layers, result = layer_pairs(reference, candidate), result_pair(opened)
    embeds, required = result[0] != LOGITS, {each.label: each for each in requirements}
    names = ["cosine", "mutual_knn"] if embeds else _behaviour(opened)
    of_the_result = [*choose_all(names), *filter(None, [overlap])]
    of_layers = choose_all(["relative_error", "cosine"])
    others = [each.choice for each in requirements if each.choice]
    choices = {choice.label: choice for choice in [*of_the_result, *of_layers, *others]}

    def pairs_for(choice: Choice) -> Iterator[tuple[Pair, bool]]:
        """Each with whether a requirement would be about it."""
        if choice.kind.behavioural or choice.kind.runs_models:
            own = choice.kind.pair_up(reference, candidate, "matching", itself=False)
            yield from ((pair, True) for pair in own)
        elif embeds and choice.label not in [each.label for each in of_layers]:
            yield result, True
        else:
            yield from ((pair, not embeds or pair == result) for pair in layers)

    requests = [
        Request(
            Side(REFERENCE, a),
            Side(CANDIDATE, b),
            choice,
            interval=True,
            floor=counts and name in required and _may_be_met_by_chance(choice),
            one_way=True,
            judged=counts and name in required,
        )
        for name, choice in choices.items()
        for (a, b), counts in pairs_for(choice)
    ]
    if not embeds and (reason := requests[0].obstacle(opened.subjects)):
        raise InputError(
            f"The two models' predictions cannot be compared: {reason}. A check needs the same "
            "tokens and classes on both sides. To measure their representational similarity, use "
            "compare."
        )
    for requirement in requirements:
        own = [x for x in requests if x.judged and x.choice.label == requirement.label]
        if reason := _obstacle(requirement, own, opened):
            raise requirement.unscored(reason)
    return requests


def _may_be_met_by_chance(choice: Choice) -> bool:
    """A mean distance, such as a divergence in nats, has a scale of its own."""
    return not (choice.kind.averages_rows and choice.measure.direction == "distance")


def _obstacle(requirement: Requirement, requests: Sequence[Request], opened: Opened) -> str:
    if not requests:
        return (
            "the subjects have no layers in common" if requirement.choice else "it needs a corpus"
        )
    reasons = (request.obstacle(opened.subjects) for request in requests)
    unlabelled = requests[0].choice.measure.needs_labels and not opened.inputs.labelled
    return next(filter(None, reasons), "it needs labels" if unlabelled else "")
