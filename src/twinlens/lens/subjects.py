"""What the lens compares: backends whose activations come as rows, on inputs that they share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.backends.base import Backend, DrawingGradients, Head, ModelBatch, ModelInfo
from twinlens.lens.components import LOGITS, Outputs, only_numbered
from twinlens.lens.notes import InputWarning, Notes
from twinlens.lens.row_index import Batch, Inputs, Rows
from twinlens.lens.stats.devices import Array
from twinlens.lens.stats.levels import Property


class Patch(NamedTuple):
    """Rows that take the place of a model's own in some layers, laid out as `look` gives them.
    A single vector takes the place of every row."""

    layers: Mapping[str, np.ndarray]
    every_position: bool = False


@dataclass(frozen=True, eq=False)
class Subject:
    """This class suits a backend that gives rows as it is, as arrays and checkpoints do.
    Its `inputs` are the `Batch` itself. A `ModelSubject` makes rows of padded batches."""

    backend: Backend
    info: ModelInfo
    """As it stands beside the other subjects, with its classes in their order."""
    notes: Notes = field(default_factory=Notes)
    position_fault: str = ""
    """Why its positions are not the other subjects', if that is so."""

    @staticmethod
    def of(backend: Backend, notes: Notes | None = None) -> "Subject":
        return Subject(backend, backend.info, notes or Notes())

    @cached_property
    def widths(self) -> dict[str, int]:
        """Each component's number of features, in forward order. `LOGITS` is among them, if any."""
        return {name: component.width for name, component in self.info.components.items()}

    @property
    def outputs(self) -> Outputs:
        return self.info.outputs

    @property
    def attention_layers(self) -> Sequence[str]:
        return self.info.attention_layers

    @property
    def positions_per_row(self) -> int:
        """About how many of the `Rows` that `look` gives are pooled into one row of a batch."""
        return 1

    @property
    def head(self) -> Head | None:
        """What makes its outputs, if `read` gives those as `FactoredLogits`."""
        return None

    def read(
        self, batch: Batch, components: Collection[str], patch: Patch | None = None
    ) -> Mapping[str, Array]:
        """These components for this batch, each rows × features."""
        given = ModelBatch(batch, batch.ids)
        return self.backend.run(given, components, patch.layers if patch else None)

    def take(self, component: str, ids: np.ndarray) -> np.ndarray:
        """A copy of any rows of a subject whose activations are saved."""
        return self.backend.run(ModelBatch(None, ids), [component], None)[component]

    def look(
        self,
        batch: Batch,
        names: Collection[str],
        patch: Patch | None = None,
        *,
        every_position: bool = False,
    ) -> Mapping[str, Rows]:
        """Before any pooling: at the positions that count, or at every one that is not padding.

        A layer is rows × features, and attention rows × heads × positions. `LOGITS` gives the class
        that is predicted, on the rows whose outputs count.
        """
        assert batch.examples is not None
        assert batch.positions is not None
        found = self.read(batch, names, patch)
        rows = {name: Rows(found[name], batch.examples, batch.positions) for name in names}
        if LOGITS in rows:
            columns = (found[LOGITS].argmax(axis=1), batch.examples, batch.positions)
            rows[LOGITS] = Rows(*(column[batch.scored] for column in columns))
        return rows

    def gradients(
        self, batch: Batch, layers: Collection[str], seed: int
    ) -> Mapping[str, np.ndarray | Undefined]:
        """At each of the rows that `read` gives, the gradient of the summed log-probability of
        classes drawn from the network's own outputs, by `draws`. Or why there is none."""
        assert isinstance(self.backend, DrawingGradients)
        return self.backend.gradients_of_draws(ModelBatch(batch, batch.ids, seed), layers)

    def answer(self, prediction: int) -> str:
        """A class as a person would read it."""
        return self.info.classes[prediction] if self.info.classes else str(prediction)

    def context(self, example: str, position: int) -> str:
        """The last words that a language model had read at a position of a text."""
        return ""


def patched_predictions(subject: Subject, batch: Batch, layer: str, rows: np.ndarray) -> np.ndarray:
    return subject.look(batch, [LOGITS], Patch({layer: rows}))[LOGITS].values


def layers_of(subject: Subject) -> list[str]:
    return [name for name in subject.widths if name != LOGITS]


def class_fault(first: Subject, second: Subject) -> str:
    """Why two subjects' predictions cannot be compared, if that is so."""
    a, b = first.info, second.info
    if "classes" in (a.outputs, b.outputs):  # they were numbered together
        return a.output_fault or b.output_fault
    widths = first.widths[LOGITS], second.widths[LOGITS]
    if widths[0] != widths[1]:
        what = "widths" if "values" in (a.outputs, b.outputs) else "classes"
        return f"the outputs have different {what}: {widths[0]:,} and {widths[1]:,}"
    declared = a.declares_classes and b.declares_classes
    if a.classes != b.classes and (
        declared or not (only_numbered(a.classes) or only_numbered(b.classes))
    ):
        for ours, theirs in zip(a.classes or (), b.classes or (), strict=False):
            if ours.lower() != theirs.lower():
                return f"the outputs have different classes, such as {ours!r} and {theirs!r}"
    return a.output_fault or b.output_fault


Sampler = Callable[[int, bool], tuple[Inputs, Inputs | None]]
"""Gives at most so many of the examples and, if asked, separate ones to fit a map on."""


class Revisit(NamedTuple):
    """The examples that can be run again, and on which every subject has its layers."""

    numbers: np.ndarray
    positions: float
    """About how many tokens, or other positions, one of them has."""
    take: Callable[[np.ndarray, int], Inputs]
    """Those of these numbers, which ascend, in batches of about so many positions."""


@dataclass(frozen=True)
class Opened:
    """Subjects by name, and the inputs that they share."""

    subjects: Mapping[str, Subject]
    inputs: Inputs
    sampler: Sampler | None = None
    """For subjects that can be run."""
    revisit: Callable[[], Revisit] | None = None
    """Likewise. Call it before the main pass, which may use up a generator."""
    warnings: Sequence[InputWarning] = ()
    """About the inputs. Each subject has its own in its `notes`."""
    after_running: Callable[[], None] = lambda: None
    """It refuses what shows only once every subject has been run."""
    first_predictions_apart: bool = False
    """Whether a check leaves each text's first prediction out, as `inputs/rows.py` decides."""
    first_scored: int | None = None
    """If the texts' opening has rows, as in `capture`: the position of the first row after it."""
    input_rows: np.ndarray | None = None
    """Each example's number among the user's rows, if empty ones may have been skipped."""
    by: Sequence[Property] = ()
    """What the scores are broken down by."""

    def input_row(self, example: int) -> int:
        return example if self.input_rows is None else int(self.input_rows[example])

    @property
    def noticed(self) -> list[InputWarning]:
        """Every warning so far. Some come only once the subjects have been read."""
        own = (each for subject in self.subjects.values() for each in subject.notes.warnings)
        return [*self.warnings, *own]
