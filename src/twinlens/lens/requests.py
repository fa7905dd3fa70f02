"""What is to be scored: which subjects, which of their components, by which measures."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, islice, pairwise
from typing import Literal, TypeVar

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.components import Side
from twinlens.lens.declarations import Choice
from twinlens.lens.measure_kind import Components, Kind
from twinlens.lens.subjects import Subject, layers_of
from twinlens.support.patterns import from_the_end

Pairs = Literal["all", "consecutive", "within"] | Sequence[tuple[str, str]]
MAX_SCORES = 2_000_000


@dataclass(frozen=True, eq=False)
class Request:
    """One measure on one pair of components. If it is not symmetric, in both orders."""

    a: Side
    b: Side
    choice: Choice
    interval: bool = False
    floor: bool = False
    one_way: bool = False
    judged: bool = False
    """A requirement rests on it, so it needs bounds even where it has no interval."""
    broken_down: bool = True
    """Whether it is also scored on each level, if the rows have levels."""

    @property
    def kind(self) -> Kind:
        return self.choice.kind

    def obstacle(self, subjects: Mapping[str, Subject]) -> str:
        return self.kind.obstacle(self.a, self.b, subjects, self.choice.measure.reads)

    @property
    def orders(self) -> list[tuple[Side, Side]]:
        once = self.one_way or self.choice.measure.symmetric or self.a == self.b
        return [(self.a, self.b)] if once else [(self.a, self.b), (self.b, self.a)]


AnyKind = TypeVar("AnyKind", bound=Kind)


def by_kind(requests: Iterable[Request], base: type[AnyKind]) -> dict[AnyKind, list[Request]]:
    found: dict[AnyKind, list[Request]] = {}
    for request in requests:
        assert isinstance(request.kind, base)
        found.setdefault(request.kind, []).append(request)
    return found


def sides_of(requests: Iterable[Request]) -> list[Side]:
    return list(dict.fromkeys(side for request in requests for side in (request.a, request.b)))


def wants_interval(choice: Choice, intervals: bool | Literal["all"]) -> bool:
    """An interval makes a measure on rows twenty times slower, so it must be asked for."""
    return intervals == "all" or (bool(intervals) and not choice.kind.samples_rows)


def subject_pairs(names: Sequence[str], pairs: Pairs) -> list[tuple[str, str]]:
    if isinstance(pairs, str):
        named = {
            "all": combinations(names, 2),
            "consecutive": pairwise(names),
            "within": zip(names, names, strict=True),
        }
        if pairs not in named:
            raise unknown("choice of pairs", pairs, named)
        found = list(islice(named[pairs], MAX_SCORES + 1))
    else:
        found = list(dict.fromkeys(_checked(pair, names) for pair in pairs))
    if not found:
        raise InputError(
            "There is no pair to compare. Give at least two subjects, or pairs='within' to "
            "compare one subject's layers with each other."
        )
    return found


def _checked(pair: Sequence[str], names: Sequence[str]) -> tuple[str, str]:
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise InputError(f"{pair!r} is not a pair. Write pairs=[('a', 'b'), ('a', 'c')].")
    if absent := [name for name in pair if name not in names]:
        raise unknown("subject", absent[0], names)
    first, second = sorted(pair, key=names.index)
    return first, second


def pair_work(
    subjects: Mapping[str, Subject],
    a: str,
    b: str,
    choices: Sequence[Choice],
    components: Components,
    stitched: Components,
) -> Iterator[tuple[tuple[Side, Side], Choice]]:
    """One pair's work, with the measures that read the same components side by side."""

    def place(choice: Choice) -> tuple[str, bool]:
        return choice.kind.name if choice.kind.runs_models else "", choice.kind.behavioural

    for _, group in groupby(sorted(choices, key=place), key=place):
        chosen = list(group)
        kind = chosen[0].kind
        wanted = stitched if kind.swaps_layers else components
        for ours, theirs in kind.pair_up(subjects[a], subjects[b], wanted, itself=a == b):
            yield from (((Side(a, ours), Side(b, theirs)), choice) for choice in chosen)


def _check_size(
    subjects: Mapping[str, Subject],
    pairs: Sequence[tuple[str, str]],
    choices: Sequence[Choice],
    components: Components,
    stitched: Components,
    sets: int,
) -> None:
    """Counts without listing. Subjects with the same components need be counted only once."""
    firsts: dict[tuple[str, ...], str] = {}
    like = {name: firsts.setdefault(tuple(each.widths), name) for name, each in subjects.items()}
    total = 0
    for (a, b, itself), times in Counter((like[a], like[b], a == b) for a, b in pairs).items():
        for kind, measures in Counter(choice.kind for choice in choices).items():
            wanted = stitched if kind.swaps_layers else components
            paired = kind.pair_up(subjects[a], subjects[b], wanted, itself=itself)
            total += sets * times * measures * sum(1 for _ in islice(paired, MAX_SCORES + 1))
        if max(total, len(pairs)) > MAX_SCORES:
            raise InputError(
                f"That is more than {MAX_SCORES:,} scores. Choose fewer pairs, components or "
                "measures, or components='matching'."
            )


def plan(
    subjects: Mapping[str, Subject],
    choices: Sequence[Choice],
    pairs: Pairs,
    components: Components,
    *,
    stitched: Components = "depth",
    intervals: bool | Literal["all"],
    floors: bool,
    sets: int = 1,
) -> list[Request]:
    """Every request, grouped by pair. Stitching has its own choice of components."""
    known = list(dict.fromkeys(name for each in subjects.values() for name in layers_of(each)))
    if not isinstance(components, str):
        heads = [name for subject in subjects.values() for name in subject.attention_layers]
        if absent := [
            name for name in components if from_the_end(name, known) not in (*known, *heads)
        ]:
            raise unknown("component", absent[0], known)
    elif components not in ("all", "matching", "depth"):
        raise unknown("choice of components", components, ["all", "matching", "depth"])

    inside = [choice for choice in choices if not choice.kind.behavioural]
    chosen = subject_pairs(list(subjects), pairs)
    _check_size(subjects, chosen, choices, components, stitched, sets)
    requests = [
        Request(*sides, choice, wants_interval(choice, intervals), floors)
        for a, b in chosen
        for sides, choice in pair_work(subjects, a, b, choices, components, stitched)
    ]
    if inside and all(request.kind.behavioural for request in requests):
        raise InputError(
            f"No layers pair up among {listing(known)}. Name them alike, or use components='all'."
            if known and components != "all"
            else f"{inside[0].label} compares layers, and a subject has only outputs. Add layers."
        )
    if not requests:
        raise InputError("Behaviour is compared between subjects. Give at least two.")
    return requests
