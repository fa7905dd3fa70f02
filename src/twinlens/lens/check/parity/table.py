"""Every row of parity that applies to two models."""

from collections.abc import Iterator, Mapping

from twinlens.lens.check.parity.outputs import output_rows
from twinlens.lens.check.parity.processors import processor_rows
from twinlens.lens.check.parity.rows import Row
from twinlens.lens.check.parity.running import running_rows
from twinlens.lens.check.parity.text import position_rows, text_rows
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.models import Model


def declared_rows(reference: Model, candidate: Model, texts: Mapping[int, str]) -> Iterator[Row]:
    """Those that need neither model to be run. `texts` are the inputs, by their numbers."""
    if _are_unrelated_embedders(reference, candidate):
        return
    yield from text_rows(reference, candidate, texts)
    yield from position_rows(reference, candidate)
    yield from processor_rows(reference, candidate)
    yield from output_rows(reference, candidate)


def tried_rows(reference: Model, candidate: Model, distance: float) -> Iterator[Row]:
    """Those that run the candidate on a few examples. `distance` is its error in the check."""
    if not _are_unrelated_embedders(reference, candidate):
        yield from running_rows(reference, candidate, distance)


def _are_unrelated_embedders(reference: Model, candidate: Model) -> bool:
    """One such model may replace another whatever it is like, once its vectors are made again."""
    has_a_head = any(LOGITS in model.info.components for model in (reference, candidate))
    return not has_a_head and candidate.encoder.supplies.unrelated
