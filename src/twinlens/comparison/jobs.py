"""What is to be scored: which subjects, which of their components, by which measures."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, pairwise, product
from typing import Literal, NamedTuple

from twinlens.errors import InputError, listing, unknown
from twinlens.measures.choice import Choice
from twinlens.measures.registry import LIVE
from twinlens.subjects import LOGITS, Living, Subject

Pairs = Literal["all", "consecutive", "within"] | Sequence[tuple[str, str]]
Components = Literal["all", "matching", "depth"] | Sequence[str]
MAX_CELLS = 2_000_000
NO_ATTENTION = "attention"


class Side(NamedTuple):
    subject: str
    component: str

    def __str__(self) -> str:
        return f"{self.subject}/{self.component}" if self.component else self.subject


@dataclass(frozen=True, eq=False)
class Job:
    """One measure on one pair of components. If it is not symmetric, in both orders."""

    a: Side
    b: Side
    choice: Choice
    interval: bool = False
    floor: bool = False
    one_way: bool = False

    @property
    def needs(self) -> str:
        return self.choice.measure.needs

    @property
    def orders(self) -> list[tuple[Side, Side]]:
        once = self.one_way or self.choice.measure.symmetric or self.a == self.b
        return [(self.a, self.b)] if once else [(self.a, self.b), (self.b, self.a)]


def by_subject(sides: Iterable[Side]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for side in dict.fromkeys(sides):
        found.setdefault(side.subject, []).append(side.component)
    return found


def wants_interval(choice: Choice, intervals: bool | Literal["all"]) -> bool:
    """An interval makes a measure on rows twenty times slower, so it must be asked for."""
    return intervals == "all" or (bool(intervals) and choice.measure.needs != "rows")


def layers(subject: Subject) -> list[str]:
    return [name for name in subject.widths if name != LOGITS]


def subject_pairs(names: Sequence[str], pairs: Pairs) -> list[tuple[str, str]]:
    if isinstance(pairs, str):
        named = {
            "all": combinations(names, 2),
            "consecutive": pairwise(names),
            "within": zip(names, names, strict=True),
        }
        if pairs not in named:
            raise unknown("choice of pairs", pairs, named)
        found = list(named[pairs])
    else:
        found = list({frozenset(pair): pair for pair in map(_listed(names), pairs)}.values())
    if not found:
        raise InputError(
            "There is no pair to compare. Give at least two subjects, or pairs='within' to "
            "compare one subject's layers with each other."
        )
    return found


def _listed(names: Sequence[str]) -> Callable[[Sequence[str]], tuple[str, str]]:
    def check(pair: Sequence[str]) -> tuple[str, str]:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"{pair!r} is not a pair. Write pairs=[('a', 'b'), ('a', 'c')].")
        for name in pair:
            if name not in names:
                raise unknown("subject", name, names)
        first, second = sorted(pair, key=names.index)
        return first, second

    return check


def _named(subject: Subject, needs: str) -> Sequence[str]:
    """What a measure reads of a subject. Attention that it lacks still gets a cell, to say so."""
    if needs != "attention":
        return layers(subject)
    return (isinstance(subject, Living) and subject.attention_layers) or [NO_ATTENTION]


def _by_depth(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each layer of the shallower subject, with the one equally far through the deeper."""
    count = min(len(ours), len(theirs))
    for step in range(count):
        share = step / (count - 1) if count > 1 else 1
        yield ours[round(share * (len(ours) - 1))], theirs[round(share * (len(theirs) - 1))]


def side_pairs(
    subjects: Mapping[str, Subject], a: str, b: str, components: Components, needs: str
) -> Iterator[tuple[Side, Side]]:
    """The components of one pair of subjects that are scored against each other."""
    ours, theirs = _named(subjects[a], needs), _named(subjects[b], needs)
    found: Iterable[tuple[str, str]]
    if needs == "outputs":
        found = [(LOGITS, LOGITS)] * (a != b)
    elif needs == "attention" and NO_ATTENTION in (*ours, *theirs):
        found = [(ours[0], theirs[0])]
    elif components == "all":
        found = combinations_with_replacement(ours, 2) if a == b else product(ours, theirs)
    elif components == "depth":
        found = _by_depth(ours, theirs)
    else:
        named = components != "matching" and (needs != "attention" or set(ours) & set(components))
        wanted = set(theirs) & set(components) if named else set(theirs)
        found = ((name, name) for name in ours if name in wanted)
    return ((Side(a, first), Side(b, second)) for first, second in found)


def pair_work(
    subjects: Mapping[str, Subject],
    a: str,
    b: str,
    choices: Sequence[Choice],
    components: Components,
    stitched: Components,
) -> Iterator[tuple[tuple[Side, Side], Choice]]:
    """One pair's work, with the measures that read the same components side by side."""
    for kinds in (("moments", "rows"), ("outputs",), *zip(LIVE)):
        if chosen := [choice for choice in choices if choice.measure.needs in kinds]:
            wanted = stitched if "patching" in kinds else components
            yield from product(side_pairs(subjects, a, b, wanted, kinds[0]), chosen)


def plan(
    subjects: Mapping[str, Subject],
    choices: Sequence[Choice],
    pairs: Pairs,
    components: Components,
    *,
    stitched: Components = "depth",
    intervals: bool | Literal["all"],
    floors: bool,
) -> list[Job]:
    """Every job, grouped by pair. Stitching has its own choice of components."""
    known = list(dict.fromkeys(name for subject in subjects.values() for name in layers(subject)))
    heads = [name for subject in subjects.values() for name in _named(subject, "attention")]
    if isinstance(components, str) and components not in ("all", "matching", "depth"):
        raise unknown("choice of components", components, ["all", "matching", "depth"])
    for name in () if isinstance(components, str) else components:
        if name not in (*known, *heads):
            raise unknown("component", name, known)

    inside = [choice for choice in choices if choice.measure.needs != "outputs"]
    jobs: list[Job] = []
    for a, b in subject_pairs(list(subjects), pairs):
        for sides, choice in pair_work(subjects, a, b, choices, components, stitched):
            jobs.append(Job(*sides, choice, wants_interval(choice, intervals), floors))
        if len(jobs) > MAX_CELLS:
            raise InputError(
                f"That is more than {MAX_CELLS:,} scores. Choose fewer pairs, components or "
                "measures, or components='matching'."
            )
    if inside and all(job.needs == "outputs" for job in jobs):
        raise InputError(
            f"No layers pair up among {listing(known)}. Name them alike, or use components='all'."
            if known and components != "all"
            else f"{inside[0].label} compares layers, and a subject has only outputs. Add layers."
        )
    if not jobs:
        raise InputError("Behaviour is compared between subjects. Give at least two.")
    return jobs
