"""What the lens compares: named things that give activations for batches of shared inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from twinlens.errors import Undefined
from twinlens.lens.notes import InputWarning, Notes
from twinlens.support.randomness import scramble

LOGITS = "logits"
"""The component that holds a subject's output scores, rows × classes."""

UNNAMED = "activations"
"""The component of a subject that is a single array."""

Outputs = Literal["scores", "classes", "values"]
"""What that component holds: scores, one column with the predicted class's number, or the values
of a regressor."""

Wanted = Callable[[Int[np.ndarray, " group"]], Bool[np.ndarray, " group"]]


class Side(NamedTuple):
    """One component of one subject."""

    subject: str
    component: str

    def __str__(self) -> str:
        return f"{self.subject}/{self.component}" if self.component else self.subject


def by_subject(sides: Iterable[Side]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for side in dict.fromkeys(sides):
        found.setdefault(side.subject, []).append(side.component)
    return found


@dataclass(frozen=True)
class Batch:
    """Some of the inputs. A row is one example or one token, and is the same for every subject."""

    content: Any
    """What the subjects read: texts, say, or packed sentences. Arrays need only the ids."""
    ids: Int[np.ndarray, " row"]
    """Each row's number among all the rows."""
    groups: Int[np.ndarray, " row"]
    """Rows that are not independent, such as one sentence's, share a number. Counted from 0."""
    labels: Int[np.ndarray, " row"] | None = None
    scored: Bool[np.ndarray, " row"] | None = None
    """The rows whose outputs count, if not all of them."""
    examples: Int[np.ndarray, " row"] | None = None
    """Each row's example, if an example has several rows. None is split between batches."""
    positions: Int[np.ndarray, " row"] | None = None
    """Then also each row's place in its example."""


class Inputs(Protocol):
    @property
    def rows(self) -> int:
        """How many rows one pass gives. A stream may overestimate until it has been read."""

    @property
    def groups(self) -> int:
        """How many groups they fall into, likewise."""

    @property
    def labelled(self) -> bool:
        """Whether the batches have labels."""

    @property
    def can_skip(self) -> bool:
        """Whether a pass over a few of the groups costs only their share."""

    def batches(self, rows: int, wanted: Wanted | None = None) -> Iterator[Batch]:
        """One pass, in batches of about this many rows. It may leave out groups not `wanted`.

        Floors come from shuffling within a batch, so each should be a fair mix of the whole.
        """

    def describe(self, example: int) -> str:
        """An example as a person would know it: its text, say, or its file's name."""


TableKind = Literal["distances", "gram"]


@dataclass(frozen=True, eq=False)
class PairTable:
    """A component that was given as distances or inner products between its rows."""

    kind: TableKind
    values: np.ndarray
    doubt: str = ""
    """Why the coordinates that stand in for it do so only roughly, if that is so."""

    def dissimilarities(self, rows: np.ndarray) -> np.ndarray:
        """For each pair of these rows, in the order of SciPy's condensed vector."""
        pairs = self.values[np.ix_(rows, rows)][~np.tri(len(rows), dtype=bool)]
        return np.asarray(pairs if self.kind == "distances" else -pairs)


class Subject:
    """The defaults suit a subject that is already in memory."""

    outputs: Outputs = "scores"
    declares_classes = False
    """Even names such as `1` and `2` are then the classes themselves, and not mere headings."""
    output_fault = ""
    """Why outputs that it has cannot be compared, if that is so."""

    @property
    def widths(self) -> Mapping[str, int]:
        """Each component's number of features, in forward order. `LOGITS` is among them, if any."""
        raise NotImplementedError

    def read(self, batch: Batch, components: Collection[str]) -> Mapping[str, np.ndarray]:
        """These components for this batch, each rows × features."""
        raise NotImplementedError

    @property
    def notes(self) -> Notes:
        """How it was read, and what was noticed so far."""
        return Notes()

    @property
    def classes(self) -> Sequence[str] | None:
        """What each column of the outputs stands for, if that is known."""
        return None

    @property
    def tables(self) -> Mapping[str, PairTable]:
        """The components for which `read` gives only coordinates that fit a table."""
        return {}

    def at_hand(self, component: str) -> np.ndarray | None:
        """All of a component's rows in their shared order, if that takes no copy."""
        return None

    def device_of(self, component: str) -> object:
        """The `Device` on which a layer can be read, if it lies on one; or else None."""
        return None

    def read_on_device(self, ids: np.ndarray, component: str) -> Any:
        """These rows of such a layer, as an array of its own library, rows × features."""
        raise NotImplementedError

    @property
    def attention_layers(self) -> Sequence[str]:
        return ()

    @property
    def weight_bytes(self) -> int:
        """The memory that it holds while it is in use."""
        return 0

    def release(self) -> None:
        """Give that memory back, if it can be had again when needed."""


def layers_of(subject: Subject) -> list[str]:
    return [name for name in subject.widths if name != LOGITS]


def predicted(outputs: np.ndarray) -> np.ndarray:
    """One column holds the predicted class itself."""
    return np.asarray(outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0], np.int64)


def look_like_probabilities(scores: np.ndarray) -> bool:
    return scores.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.03)


def only_numbered(classes: Sequence[str] | None) -> bool:
    """Such as `V1`, `V2`, … or `logit_0`, `logit_1`, …, which say no more than their order."""
    stem = (classes or [""])[0][:-1]
    return any(
        all(name == f"{stem}{n}" for n, name in enumerate(classes or (), start)) for start in (0, 1)
    )


def class_fault(a: Subject, b: Subject) -> str:
    """Why two subjects' predictions cannot be compared, if that is so."""
    if "classes" in (a.outputs, b.outputs):  # they were numbered together
        return a.output_fault or b.output_fault
    if a.widths[LOGITS] != b.widths[LOGITS]:
        what = "widths" if "values" in (a.outputs, b.outputs) else "classes"
        return f"the outputs have different {what}: {a.widths[LOGITS]:,} and {b.widths[LOGITS]:,}"
    declared = a.declares_classes and b.declares_classes
    if declared or not (only_numbered(a.classes) or only_numbered(b.classes)):
        for ours, theirs in zip(a.classes or (), b.classes or (), strict=False):
            if ours.lower() != theirs.lower():
                return f"the outputs have different classes, such as {ours!r} and {theirs!r}"
    return a.output_fault or b.output_fault


class Rows(NamedTuple):
    """Something that a network computes, at each real position that it has: never pooled."""

    values: np.ndarray
    examples: Int[np.ndarray, " row"]
    positions: Int[np.ndarray, " row"]

    def lines_up_with(self, other: "Rows") -> bool:
        return np.array_equal(self.examples, other.examples)


class Runnable(Subject):
    """A subject that can be run, and so be looked into and interfered with."""

    position_fault = ""
    """Why its positions are not the other subjects', if that is so."""

    @property
    def totals(self) -> Sequence[str]:
        """The layers that carry all that came before them, in forward order, shown or not."""
        raise NotImplementedError

    @property
    def positions_per_row(self) -> int:
        """About how many of its own `Rows` are pooled into one row of a batch."""
        return 1

    def look(self, batch: Batch, names: Collection[str]) -> Mapping[str, Rows]:
        """A layer is rows × features, and attention rows × heads × positions. `LOGITS` gives the
        class that is predicted, on the rows whose outputs count."""
        raise NotImplementedError

    def patched(self, batch: Batch, layer: str, values: np.ndarray) -> Int[np.ndarray, " row"]:
        """The predictions, when the layer's rows are replaced by these."""
        raise NotImplementedError

    def gradients(
        self, batch: Batch, layers: Collection[str], seed: int
    ) -> Mapping[str, np.ndarray | Undefined]:
        """At each of the rows that `read` gives, the gradient of the summed log-probability of
        classes drawn from the network's own outputs, by `draws`. Or why there is none."""
        raise NotImplementedError


def draws(examples: np.ndarray, positions: np.ndarray, seed: int) -> np.ndarray:
    """A uniform number for each prediction: the same for every network, however it is batched."""
    return np.asarray(scramble(examples * 2**24 + positions, "drawn classes", seed) / 2.0**64)


Sampler = Callable[[int, bool], tuple[Inputs, Inputs | None]]
"""Gives at most so many of the examples and, if asked, separate ones to fit a map on."""


@dataclass(frozen=True)
class Opened:
    """Subjects by name, and the inputs that they share."""

    subjects: Mapping[str, Subject]
    inputs: Inputs
    sampler: Sampler | None = None
    """For subjects that can be run."""
    warnings: Sequence[InputWarning] = ()
    """About the inputs. Each subject has its own in its `notes`."""
    outputs: "Opened | None" = None
    """The same subjects on other rows, if the layers are pooled but the predictions are not."""

    @property
    def noticed(self) -> list[InputWarning]:
        """Every warning so far. Some come only once the subjects have been read."""
        own = (each for subject in self.subjects.values() for each in subject.notes.warnings)
        return [*self.warnings, *own]
