"""Drawing sentences as Hewitt et al. (2020) do: a fair random walk over depth."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool

from twinlens.errors import InputError
from twinlens.lab.tasks.dyck.language import Sentences, partners
from twinlens.lab.tasks.examples import offsets

DRAWS_PER_ROUND = 8192
"""Fixed, so that asking for more sentences extends a sample and never changes its beginning."""

RAREST_SHARE = 1e-3
PATIENCE = 100_000  # draws to make before judging the share kept

Rule = Callable[[Sentences], Bool[np.ndarray, " sentence"]]


def draw(
    rng: np.random.Generator, count: int, *, types: int, max_depth: int, max_length: int
) -> Sentences:
    """Make `count` non-empty draws, and keep those of at most `max_length` tokens.

    At depth 0 the walk opens or ends, at `max_depth` it closes, and between them it opens or
    closes, always with even odds. All the walks advance together, one position at a time.
    """
    lengths = np.zeros(count, np.int64)  # stays 0 for a walk that runs too long
    walking, depth = np.arange(count), np.zeros(count, np.int64)
    openers = []  # for each position, the walks that opened there
    for position in range(max_length - 1):
        heads = rng.random(len(walking)) < 0.5
        # An empty sentence would be drawn again, which is the same as always opening first.
        opening = (heads | (position == 0)) & (depth < max_depth)
        ending = ~opening & (depth == 0)
        lengths[walking[ending]] = position
        openers.append(walking[opening])
        walking, depth = walking[~ending], (depth + np.where(opening, 1, -1))[~ending]
        if not len(walking):
            break

    starts, opens = offsets(lengths), np.zeros(lengths.sum(), bool)
    for position, walks in enumerate(openers):
        opens[starts[walks[lengths[walks] > 0]] + position] = True
    brackets = np.empty(len(opens), np.int16)
    brackets[opens] = 2 * rng.integers(types, size=len(opens) // 2) + 1
    brackets[~opens] = brackets[partners(opens)[~opens]] + 1
    return Sentences(brackets, lengths[lengths > 0])


def sample(
    rng: np.random.Generator,
    count: int,
    *,
    types: int,
    max_depth: int,
    max_length: int,
    keep: Rule | None = None,
) -> Iterator[Sentences]:
    """Exactly `count` sentences that pass `keep`, in pieces. Gives up if hardly any draw passes."""
    drawn = kept = 0
    while kept < count:
        piece = draw(rng, DRAWS_PER_ROUND, types=types, max_depth=max_depth, max_length=max_length)
        piece = (piece[keep(piece)] if keep else piece)[: count - kept]
        drawn, kept = drawn + DRAWS_PER_ROUND, kept + len(piece)
        if kept < count and drawn >= PATIENCE and kept < RAREST_SHARE * drawn:
            raise InputError(f"only {kept:,} of {drawn:,} draws qualified")
        yield piece
