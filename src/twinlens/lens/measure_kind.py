"""A kind of measure: what its functions are given, and so how they are scored.

Each kind is one object in one file of `engine/` or `roles/`, and `measures/registry.py` lists them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, product
from types import MappingProxyType
from typing import Any, Literal

from twinlens.lens.components import LAST_STATE, Outputs, Side
from twinlens.lens.subjects import Subject, layers_of
from twinlens.support.patterns import from_the_end

Components = Literal["all", "matching", "depth"] | Sequence[str]


class Kind:
    name: str
    """What a declaration gives as `needs`."""
    behavioural = False
    """It compares outputs, not layers."""
    runs_models = False
    swaps_layers = False
    """It runs one network on another's layer, and so can say where they diverge."""
    samples_rows = False
    """Its cost grows with the square of the rows, so it takes a sample of them."""
    averages_rows = False
    """Its score comes from the means of a few terms for each row."""
    covers_at_chance = False
    """Its intervals hold even between unrelated layers."""
    options: Mapping[str, Any] = MappingProxyType({})
    """Those that all its measures have."""

    @property
    def on_activations(self) -> bool:
        return not self.behavioural and not self.runs_models

    @property
    def pools_positions(self) -> bool:
        """Whether it is given a layer's rows after pooling."""
        return self.on_activations

    def pair_up(
        self, a: Subject, b: Subject, wanted: Components, *, itself: bool
    ) -> Iterable[tuple[str, str]]:
        """The components of two subjects that are scored against each other."""
        return pair_names(layers_of(a), layers_of(b), wanted, itself=itself)

    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        """Why it cannot apply to this pair, if that is so. `reads` is the measure's own."""
        return ""

    def groups_for_an_interval(self, width: int) -> int:
        """With fewer, it covers too seldom in simulation."""
        return 20

    def corrects_bias(self, *, distance: bool) -> bool:
        """Whether the jackknife's estimate of bias is one, and should move the interval."""
        return True


def pair_names(
    ours: Sequence[str], theirs: Sequence[str], wanted: Components, *, itself: bool
) -> Iterable[tuple[str, str]]:
    if wanted == "all":
        return combinations_with_replacement(ours, 2) if itself else product(ours, theirs)
    if wanted == "depth":
        return _by_depth(ours, theirs)
    if wanted == "matching" and len(ours) == len(theirs) == 1:  # such as each one's `hidden.-1`
        return [(ours[0], theirs[0])]
    if wanted == "matching":
        partners = {name: name for name in theirs} | _last_states(ours, theirs)
    else:
        named = ((from_the_end(name, ours), from_the_end(name, theirs)) for name in wanted)
        partners = {own: other for own, other in named if other in theirs}
    return [(name, partners[name]) for name in ours if name in partners]


def _last_states(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """An exported model gives only the last of its hidden states, under a name of its own."""
    own, other = (
        LAST_STATE if LAST_STATE in names else from_the_end("hidden.-1", names)
        for names in (ours, theirs)
    )
    return {own: other} if LAST_STATE in (own, other) and other in theirs else {}


def _by_depth(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each layer of the shallower subject, with the one equally far through the deeper."""
    count = min(len(ours), len(theirs))
    for step in range(count):
        share = step / (count - 1) if count > 1 else 1
        yield ours[round(share * (len(ours) - 1))], theirs[round(share * (len(theirs) - 1))]
