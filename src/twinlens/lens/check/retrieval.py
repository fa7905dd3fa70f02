"""Whether two embedding models find the same documents for a query."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.check import NotFinite
from twinlens.lens.components import Outputs, Side
from twinlens.lens.declarations import Choice, Measure, Shortcuts
from twinlens.lens.engine.budget import Budget, Progress
from twinlens.lens.engine.layer_checks import refuse_row
from twinlens.lens.engine.paired import PairedKind
from twinlens.lens.row_index import Inputs
from twinlens.lens.subjects import Opened, Subject

NAME = "retrieval_overlap"
TOP = 10
_SCORES_AT_ONCE = 2**23
_TIE = 1e-6


class _OfAnyWidths(PairedKind):
    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        return ""


def require_vectors(opened: Opened) -> None:
    batch = next(opened.inputs.batches()) if not opened.inputs.one_pass else None
    if batch is not None and batch.examples is not None and len(batch) > len(set(batch.examples)):
        raise InputError(
            "A corpus needs one vector for each text, and these models give one for each token. "
            "Say how they are pooled, with --pool mean or --pool first (pool=)."
        )


@dataclass(frozen=True)
class Corpus:
    documents: Inputs
    vectors: tuple[np.ndarray, np.ndarray]
    """Each subject's, of length 1."""
    not_finite: NotFinite | None = None
    """If some of the candidate's are not finite. Those are given as zeros."""

    @staticmethod
    def embedded(
        opened: Opened, sides: tuple[Side, Side], memory: int | None, progress: Progress
    ) -> "Corpus":
        require_vectors(opened)
        documents, subjects = opened.inputs, opened.subjects
        size = 8 * documents.rows * sum(subjects[name].widths[layer] for name, layer in sides)
        Budget.of(subjects, memory, at_once=None).require(size, "The corpus", "give part of it")
        ids, parts, done = [], [], 0
        for batch in documents.batches():
            ids.append(batch.ids)
            parts.append([_unit(subjects[name].read(batch, [own])[own]) for name, own in sides])
            progress(min(0.99, (done := done + len(batch)) / documents.rows))
        progress(1)
        if done <= 2 * TOP:
            raise InputError(
                f"The corpus has {done} documents, so the top {TOP} would overlap by chance. Give "
                f"more than {2 * TOP}."
            )
        order = np.argsort(np.concatenate(ids))
        ours, theirs = (np.concatenate(own)[order] for own in zip(*parts, strict=True))
        refuse_row(sides[0], np.arange(done), ~np.isfinite(ours).all(axis=1), "NaN or infinity")
        broken = ~np.isfinite(theirs).all(axis=1)
        theirs[broken] = 0
        not_finite = NotFinite(sides[1].component, int(broken.sum()), done, "the corpus")
        return Corpus(documents, (ours, theirs), not_finite if broken.any() else None)

    def best(self, side: int, query: np.ndarray) -> str:
        return self.documents.describe(
            int(np.argmax(self.vectors[side] @ query.astype(np.float32)))
        )

    @property
    def overlap(self) -> Choice:
        def retrieval_overlap(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            """The share of a query's ten nearest documents, by cosine, that both models find."""
            pieces = math.ceil(len(x) * len(self.vectors[0]) / _SCORES_AT_ONCE)
            queries = (np.array_split(_unit(each), pieces) for each in (x, y))
            return np.concatenate(list(map(self._shared, *queries)))

        declared = Measure(
            retrieval_overlap,
            NAME,
            _OfAnyWidths(),
            range=(0, 1),
            direction="similarity",
            symmetric=True,
            invariant_to=(),
            source="twinlens",
            grows=0,
            views=(),
            prepare=None,
            finish=None,
            reads="scores",
            shortcuts=Shortcuts(),
        )
        return Choice(declared, {})

    def _shared(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A document that ties with the reference's last is as good as it."""
        ours, theirs = x @ self.vectors[0].T, y @ self.vectors[1].T
        found = np.take_along_axis(ours, np.argpartition(theirs, -TOP)[:, -TOP:], axis=1)
        return np.asarray(np.mean(found >= np.partition(ours, -TOP)[:, [-TOP]] - _TIE, axis=1))


def _unit(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = np.linalg.norm(x, axis=1, keepdims=True)
        return np.asarray(x / np.maximum(1e-30, lengths), np.float32)
