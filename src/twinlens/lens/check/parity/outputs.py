"""Whether the candidate gives the same kind of result: its head, classes, pooling and length."""

from collections.abc import Iterator

from twinlens.errors import counted, listing
from twinlens.lens.backends.base import ModelInfo
from twinlens.lens.check.parity.rows import DIFFERS, NOT_TRIED, SAME, Row
from twinlens.lens.components import EMBEDDING, LOGITS
from twinlens.lens.inputs.models import Model

NAME = "outputs"


def output_rows(reference: Model, candidate: Model) -> Iterator[Row]:
    if LOGITS in reference.info.components:
        yield _head(reference, candidate)
    elif EMBEDDING in reference.info.components:
        yield _embedding(reference, candidate)


def _head(reference: Model, candidate: Model) -> Row:
    ours, theirs = reference.info, candidate.info
    if LOGITS not in theirs.components:
        return Row(NAME, DIFFERS, f"it has no head, and the reference {_task(ours)}")
    if theirs.output_fault and not ours.output_fault:
        return Row(NAME, DIFFERS, theirs.output_fault)
    declared = all(info.takes == "keywords" for info in (ours, theirs))
    if declared and _task(ours) != _task(theirs):
        return Row(NAME, DIFFERS, f"it {_task(theirs)}, and the reference {_task(ours)}")
    if "classes" in (ours.outputs, theirs.outputs):
        return Row(NAME, SAME, "both have a head")
    if ours.predicts:
        return _vocabulary(reference, candidate)
    widths = [info.components[LOGITS].width for info in (ours, theirs)]
    if widths[0] != widths[1]:
        return Row(
            NAME, DIFFERS, f"it has {counted(widths[1], 'output')}, and the reference {widths[0]:,}"
        )
    return _class_names(ours, theirs, widths[0])


def _task(info: ModelInfo) -> str:
    if info.predicts:
        return f"predicts {info.predicts}"
    if info.multi_label:
        return "says yes or no to each label"
    return "gives values" if info.outputs == "values" else "picks a class"


def _vocabulary(reference: Model, candidate: Model) -> Row:
    """Either may have spare outputs after those of its tokens."""
    rows, tokens = [], []
    for model in (reference, candidate):
        rows.append(model.info.components[LOGITS].width)
        tokenizer = model.encoder.supplies.own_tokenizer or model.encoder.supplies.tokenizer
        tokens.append(min(rows[-1], len(tokenizer)) if tokenizer else rows[-1])
    if tokens[1] > rows[0] or tokens[0] > rows[1]:
        return Row(
            NAME, DIFFERS, f"it chooses among {tokens[1]:,} tokens, and the reference {tokens[0]:,}"
        )
    return Row(NAME, SAME, f"both choose among {min(tokens):,} tokens")


def _class_names(ours: ModelInfo, theirs: ModelInfo, width: int) -> Row:
    expected, found = list(ours.classes or ()), list(theirs.classes or ())
    if not expected or expected == found:
        return Row(NAME, SAME, f"both have {counted(width, 'output')}")
    if not found and not (theirs.declares_head and theirs.takes == "keywords"):
        return Row(
            NAME, NOT_TRIED, f"it has {counted(width, 'output')}, but no place for their names"
        )
    if not found:
        return Row(NAME, DIFFERS, f"it has lost the names of the classes: {listing(expected)}")
    place = next(n for n, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b)
    how = "in another order" if sorted(expected) == sorted(found) else "named otherwise"
    return Row(
        NAME,
        DIFFERS,
        f"its classes are {how}: class {place} is {found[place]!r}, not {expected[place]!r}",
    )


def _embedding(reference: Model, candidate: Model) -> Row:
    ours, theirs = reference.info, candidate.info
    made = f"{ours.pooling} pooling" if ours.pooling else "one vector for each input"
    if EMBEDDING not in theirs.components:
        if theirs.self_contained:
            return Row(NAME, DIFFERS, f"it has no pooling, and the reference has {made}")
        return Row(NAME, NOT_TRIED, "it has no pooling of its own")
    if ours.pooling and theirs.pooling and ours.pooling != theirs.pooling:
        return Row(NAME, DIFFERS, f"it has {theirs.pooling} pooling, and the reference {made}")
    widths = [info.components[EMBEDDING].width for info in (ours, theirs)]
    if widths[0] != widths[1]:
        return Row(
            NAME,
            DIFFERS,
            f"its embeddings have {widths[1]:,} features, and the reference's {widths[0]:,}",
        )
    expected, found = ours.normalised, theirs.normalised
    if None not in (expected, found) and expected != found:
        how = "normalises its embeddings" if found else "does not normalise its embeddings"
        return Row(NAME, DIFFERS, f"it {how}, unlike the reference")
    return Row(NAME, SAME, f"both have {made}{', normalised' * bool(expected and found)}")
