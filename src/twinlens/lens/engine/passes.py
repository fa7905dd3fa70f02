"""Passes over the inputs: read each batch from every subject, feed the scorers, fill in scores."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from twinlens.lens.engine import warnings
from twinlens.lens.engine.budget import DEVICE_BYTES, Budget
from twinlens.lens.engine.device.reading import DeviceReader, outputs_apart, shared_device
from twinlens.lens.engine.disagreements import Disagreements
from twinlens.lens.engine.kind import Pass, Scorer, Sizes, StreamedKind, Variant
from twinlens.lens.engine.reading import Reader
from twinlens.lens.engine.scores import Outcome, Score
from twinlens.lens.engine.snapshots import Snapshot
from twinlens.lens.engine.steps import Steps
from twinlens.lens.kind import Kind
from twinlens.lens.requests import Request, by_kind, sides_of
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.devices import Device, is_out_of_memory
from twinlens.lens.stats.views import is_wide
from twinlens.lens.subjects import Opened, Side
from twinlens.lens.tables import pair_tables

SAMPLE = 4000
"""Measures on rows take a sample when there are more rows than this."""

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Settings:
    memory: int | None = None
    seed: int = 0
    sample: int = SAMPLE
    permutations: int = 0
    inspect_rows: bool = True
    """Whether to look at single rows, for warnings and disagreements."""
    scratch: Path | None = None
    """A long pass over inputs that come in order is saved here as it goes, and the same call
    carries on from it. Only the disagreements found before then are lost."""


def score_in_passes(
    opened: Opened, requests: Sequence[Request], settings: Settings, progress: Progress
) -> Steps:
    """On the layers' device, if they all share one and it has room; or else on the host."""
    device = None if settings.scratch else shared_device(opened.subjects, sides_of(requests))
    for room in DEVICE_BYTES if device else ():
        try:
            return (yield from _score(opened, requests, settings, progress, device, room))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    return (yield from _score(opened, requests, settings, progress))


def _score(
    opened: Opened,
    requests: Sequence[Request],
    settings: Settings,
    progress: Progress,
    device: Device | None = None,
    room: int = 0,
) -> Steps:
    subjects, inputs = opened.subjects, opened.inputs
    widths = {side: subjects[side.subject].widths[side.component] for side in sides_of(requests)}
    blocks = jackknife.block_count(inputs.groups)
    sizes = Sizes(widths, inputs.rows, blocks, settings.sample, pair_tables(subjects))
    kinds = by_kind(requests, StreamedKind)
    whole = any(kind.needs_all_rows(own, sizes) for kind, own in kinds.items())
    weights = {name: subject.weight_bytes for name, subject in subjects.items()}
    passes = Budget(sizes, weights, settings.memory, whole, inputs.can_skip).passes(requests)
    reading = (subjects, inputs, sizes.blocks, settings.seed, settings.inspect_rows, whole)
    if whole:
        reader = Reader(*reading, narrow=_to_narrow(kinds, sizes))
    elif device:
        if settings.memory:
            room = min(room, *(work.spare_bytes for work in passes))
        passes = outputs_apart(passes)
        by_block = any(each.interval or each.floor or each.kind.samples_rows for each in requests)
        reader = DeviceReader(*reading, device=device, spare_bytes=room, by_block=by_block)
    else:
        single = {side for kind in kinds for side in kind.bears_float32(passes, sizes)}
        reader = Reader(*reading, float32=single)

    outcome, scores = Outcome(), {request: Score.of(request) for request in requests}
    for number, work in enumerate(passes):
        yield {side.subject for side in sides_of(work.requests)}
        outputs = [(each.a, each.b) for each in work.requests if each.kind.behavioural]
        outputs = [
            pair
            for pair in outputs
            if all(subjects[side.subject].outputs != "values" for side in pair)
        ]
        found = Disagreements(outputs if settings.inspect_rows else [])
        saved = settings.scratch and settings.scratch / f"pass-{_digest(work)}.safetensors"
        for share in _one_pass(work, sizes, reader, scores, found, saved):
            progress((number + share) / len(passes))
        outcome.disagreements += found.records(subjects, inputs)

    for request, own in scores.items():
        width = max(widths[request.a], widths[request.b])
        outcome.records[request] = [
            score.record(all_rows=inputs.rows, groups=inputs.groups, width=width) for score in own
        ]
    outcome.warnings += warnings.about(requests, reader, settings.sample)
    return outcome


def _to_narrow(kinds: Mapping[StreamedKind, Sequence[Request]], sizes: Sizes) -> dict[Side, bool]:
    """The wide layers of which only the geometry is wanted, and whether float32 will do."""
    narrow = {side: True for side, width in sizes.widths.items() if is_wide(width, sizes.rows)}
    for kind, requests in kinds.items():
        for request in requests:
            for side in narrow.keys() & {request.a, request.b}:
                narrow[side] &= request.choice.measure.shortcuts.bears_float32
                if not kind.keeps_to_geometry(request):
                    del narrow[side]
    return narrow


def _digest(work: Pass) -> str:
    asked = [
        (each.a, each.b, each.choice.label, each.interval, each.floor) for each in work.requests
    ]
    return hashlib.sha256(repr((asked, work.blocks)).encode()).hexdigest()[:16]


def _one_pass(
    work: Pass,
    sizes: Sizes,
    reader: Reader,
    scores: Mapping[Request, list[Score]],
    found: Disagreements,
    saved: Path | None,
) -> Iterator[float]:
    """Fill in these requests' scores, yielding the share of that which is done.

    If the sums of every block fit, one reading does it. If not, the first makes the totals, and
    later ones make a few blocks' shares each, to be subtracted from them.
    """
    blocks = range(sizes.blocks if reader.inputs.groups >= jackknife.FEWEST_GROUPS else 0)
    scorers: dict[Kind, Scorer] = {
        kind: kind.scorer(replace(work, requests=own), sizes, blocks, reader.seed)
        for kind, own in by_kind(work.requests, StreamedKind).items()
    }
    unfinished = [scorer for scorer in scorers.values() if scorer.postponed]
    later = [request for scorer in unfinished for request in scorer.postponed]

    def fill(requests: Sequence[Request], variants: Iterable[Variant]) -> None:
        for variant, request in product(variants, requests):
            scorer = scorers[request.kind]
            for score in scores[request]:
                if variant == "whole" and (fault := reader.fault(request.a, request.b)):
                    score.rows = scorer.rows(request, variant)
                    score.fail(fault)
                if not score.failed:
                    compute = partial(scorer.score, request, variant, score.swapped)
                    score.fill(variant, scorer.rows(request, variant), compute)

    snapshot = Snapshot(saved, {"reader": reader} | {k.name: each for k, each in scorers.items()})
    first_share, seen, done = 0.6 if later else 0.95, 0, snapshot.restore()
    chunks = reader.chunks(sides_of(work.requests), work.batch_rows, skip=done)
    for number, chunk in enumerate(chunks, done):
        found.add(chunk)
        for scorer in scorers.values():
            scorer.add(chunk)
        seen += len(chunk.order)
        chunk.shifted.clear()
        # Never after the last batch, which a restored pass needs for the layers' frames.
        if chunk.batch.ids.max() + 1 < reader.inputs.rows:
            snapshot.save_if_due(number + 1)
        yield first_share * seen / reader.inputs.rows
    fill(work.requests, ["whole"])
    fill([each for each in work.requests if each.floor], ["shuffled"])
    in_hand = [each for each in work.requests if not scorers[each.kind].postponed]
    fill([each for each in in_hand if each.interval], blocks)

    for first in blocks[:: work.blocks] if later else ():
        kept = blocks[first : first + work.blocks]
        for scorer in unfinished:
            scorer.restart(kept)
        for chunk in reader.chunks(sides_of(later), work.batch_rows, only=kept):
            for scorer in unfinished:
                scorer.add(chunk)
            chunk.shifted.clear()
        fill(later, kept)
        yield first_share + 0.95 * (1 - first_share) * kept.stop / len(blocks)
    yield 1
