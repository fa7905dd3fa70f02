"""What the lens compares: named things that give activations for batches of shared inputs."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from twinlens.errors import Undefined
from twinlens.lens.notes import InputWarning, Notes
from twinlens.support.randomness import scramble

LOGITS = "logits"
"""The component that holds a subject's output scores, rows × classes."""

NO_LABEL = -100
"""The label of a row that has none, such as a text's last token. It is PyTorch's too."""

EMBEDDING = "embedding"
"""The one vector that a model gives for a whole text."""

LAST_STATE = "last_hidden_state"
"""All that an exported model gives of its hidden states."""

UNNAMED = "activations"
"""The component of a subject that is a single array."""

Outputs = Literal["scores", "classes", "values"]
"""What that component holds: scores, one column with the predicted class's number, or the values
of a regressor."""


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
class RowIndex:
    """What is known of some rows. A row is one example or one token, and is the same for every
    subject."""

    ids: Int[np.ndarray, " row"]
    """Each row's number among all the rows."""
    groups: Int[np.ndarray, " row"]
    """Rows that are not independent, such as one sentence's, share a number. Counted from 0."""
    labels: Int[np.ndarray, " row"] | None = None
    scored: Bool[np.ndarray, " row"] | None = None
    """The rows whose outputs count, if not all of them."""
    examples: Int[np.ndarray, " row"] | None = None
    """Each row's example, if an example has several rows."""
    positions: Int[np.ndarray, " row"] | None = None
    """Then also each row's place in its example."""
    blocks: Int[np.ndarray, " row"] = None  # type: ignore[assignment]
    """Each row's block of the jackknife. It is known once all the rows have been collected."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: slice | np.ndarray) -> "RowIndex":
        columns = (getattr(self, column.name) for column in fields(RowIndex))
        return RowIndex(*(None if x is None else x[places] for x in columns))  # type: ignore[arg-type]

    @property
    def example_numbers(self) -> Int[np.ndarray, " row"]:
        return self.ids if self.examples is None else self.examples

    @cached_property
    def group_count(self) -> int:
        has_rows = np.zeros(self.groups.max(initial=-1) + 1, bool)
        has_rows[self.groups] = True
        return int(has_rows.sum())

    def chunks(self, most: int) -> Iterator["RowIndex"]:
        """Runs of nearly equal length."""
        count = -(-len(self) // most)
        for number in range(count):
            yield self[number * len(self) // count : (number + 1) * len(self) // count]

    def in_one_block(self) -> "RowIndex":
        return replace(self, blocks=np.zeros(len(self), np.uint8))

    def counted(self) -> "RowIndex":
        """Those whose outputs count."""
        return self if self.scored is None else self[self.scored]

    def labelled(self) -> "RowIndex":
        return self if self.labels is None else self[self.labels != NO_LABEL]

    @staticmethod
    def joined(parts: Sequence["RowIndex"]) -> "RowIndex":
        """In the order of their ids."""
        columns = ([getattr(part, column.name) for part in parts] for column in fields(RowIndex))
        whole = [None if any(x is None for x in own) else np.concatenate(own) for own in columns]
        rows = RowIndex(*whole)  # type: ignore[arg-type]
        return rows[np.argsort(rows.ids)]


@dataclass(frozen=True, kw_only=True)
class Batch(RowIndex):
    """Some of the inputs, and the rows that they give. No example is split between batches."""

    content: Any = None
    """What the subjects read: texts, say, or packed sentences. Arrays need only the ids."""
    outputs: RowIndex | None = None
    """The rows of the outputs, if the layers are pooled but each position has a prediction."""

    @property
    def of_outputs(self) -> RowIndex:
        return self if self.outputs is None else self.outputs


def runs(labels: np.ndarray) -> list[tuple[int, slice]]:
    """Each of some sorted labels, and where it is."""
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    return [(int(labels[start]), slice(start, stop)) for start, stop in pairwise(edges)]


def identities_of(examples: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(example, len(numbers)) for example in examples])


class Inputs(Protocol):
    @property
    def rows(self) -> int:
        """How many rows one pass gives. Until a stream has been read, this is an estimate."""

    @property
    def output_rows(self) -> int:
        return self.rows

    @property
    def groups(self) -> int:
        """How many groups they fall into, likewise."""

    @property
    def labelled(self) -> bool:
        """Whether the batches have labels."""

    @property
    def texts(self) -> Sequence[Hashable] | None:
        """The examples, if they are a list of texts."""
        return None

    @property
    def identities(self) -> np.ndarray | None:
        """A number for each example, equal for identical ones, if the examples can be seen."""
        return None if self.texts is None else identities_of(self.texts)

    @property
    def as_given(self) -> bool:
        """Whether every row counts in its own group, as a study has it, and nothing is settled."""
        return False

    @property
    def one_pass(self) -> bool:
        """Whether a second pass might not bring the same batches."""
        return False

    @property
    def index(self) -> RowIndex | None:
        """All the rows, if any of them can be had again at little cost."""
        return None

    def holding(self, ids: np.ndarray) -> Iterator[Batch]:
        """With an `index`: batches, in order, that hold these rows. They may hold others."""
        return self.batches()

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """One pass, in whatever batches are quickest to run.

        Or in batches of about so many `rows`, each a fair mix of the whole, for the measures that
        shuffle within a batch.
        """

    def describe(self, example: int) -> str:
        """An example as a person would know it: its text, say, or its file's name."""


TableKind = Literal["distances", "gram"]


@dataclass(frozen=True, eq=False)
class PairTable:
    """A component that was given as distances or inner products between its rows."""

    kind: TableKind
    values: np.ndarray
    caveat: str = ""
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
    predicts_tokens = False
    """Whether it is a language model, whose labels are the text's own tokens."""
    lacks_start_token = False
    """Whether its first prediction for a text rests on one token of that text and nothing else."""
    token_limit: int | None = None
    """How many tokens of a text it could read by itself."""
    saved = False
    """Its rows are there already, to `take`."""

    @property
    def widths(self) -> Mapping[str, int]:
        """Each component's number of features, in forward order. `LOGITS` is among them, if any."""
        raise NotImplementedError

    def read(self, batch: Batch, components: Collection[str]) -> Mapping[str, np.ndarray]:
        """These components for this batch, each rows × features. Large outputs may be worked out
        only as they are indexed."""
        raise NotImplementedError

    @property
    def notes(self) -> Notes:
        """How it was read, and what was noticed so far."""
        return Notes()

    @property
    def classes(self) -> Sequence[str] | None:
        """What each column of the outputs stands for, if that is known."""
        return None

    def answer(self, prediction: int) -> str:
        """A class as a person would read it."""
        return self.classes[prediction] if self.classes else str(prediction)

    def context(self, example: str, position: int) -> str:
        """The last words that a language model had read at a position of a text."""
        return ""

    @property
    def tables(self) -> Mapping[str, PairTable]:
        """The components for which `read` gives only coordinates that fit a table."""
        return {}

    def take(self, component: str, ids: np.ndarray) -> np.ndarray:
        """A copy of these rows of a subject that is `saved`."""
        raise NotImplementedError

    def device_of(self, component: str) -> Any:
        """The `Device` on which a layer can be read, if it lies on one; or else None."""
        return None

    def take_on_device(self, component: str, ids: np.ndarray) -> Any:
        """Likewise of such a layer, as an array of its own library."""
        raise NotImplementedError

    @property
    def attention_layers(self) -> Sequence[str]:
        return ()

    @property
    def weight_bytes(self) -> int:
        """The memory that it holds while it is in use."""
        return 0

    @property
    def releasable(self) -> bool:
        """Whether it can be loaded again when it is needed."""
        return False

    def release(self) -> None:
        """If so, give that memory back."""


def layers_of(subject: Subject) -> list[str]:
    return [name for name in subject.widths if name != LOGITS]


def predicted(outputs: np.ndarray) -> np.ndarray:
    """One column holds the predicted class itself."""
    return np.asarray(outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0], np.int64)


def look_like_probabilities(scores: np.ndarray) -> bool:
    return scores.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.03)


def look_like_sigmoids(scores: np.ndarray) -> bool:
    """A probability for each label, of which several may hold, so that none is the answer."""
    spans = len(scores) >= 8 and 0 <= scores.min() < 0.2 and 0.6 < scores.max() <= 1
    return bool(spans and scores.sum(1).max() > 1.1)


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
    if a.classes != b.classes and (
        declared or not (only_numbered(a.classes) or only_numbered(b.classes))
    ):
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

    def singly(self, batch: Batch) -> Iterator[Batch]:
        """A batch for each example, to pass to the next two."""
        raise Undefined("only a PyTorch model can have its activations put back")

    def states(self, batch: Batch, layers: Collection[str]) -> Mapping[str, np.ndarray]:
        """Just as the network holds them, with every position."""
        raise NotImplementedError

    def read_with(self, batch: Batch, name: str, states: Mapping[str, np.ndarray]) -> np.ndarray:
        """What `read` gives of one component, when these stand in for the network's own."""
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

    @property
    def noticed(self) -> list[InputWarning]:
        """Every warning so far. Some come only once the subjects have been read."""
        own = (each for subject in self.subjects.values() for each in subject.notes.warnings)
        return [*self.warnings, *own]
