"""The flip-flop language of Liu et al. (2023), trained on its reads alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinlens.errors import InputError
from twinlens.lab.tasks.interface import Task

WRITE, READ, IGNORE = "w", "r", "i"
IGNORED_SHARE = {"train": 0.8, "in_distribution": 0.8, "dense": 0.1, "sparse": 0.98}


class FlipFlop(Task):
    """Remember one bit. Each instruction is followed by a bit: after w (write) it is to be stored,
    after i (ignore) it is noise, and after r (read) it must be the bit that was last written."""

    vocabulary = (WRITE, READ, IGNORE, "0", "1")
    answers = ("0", "1")
    splits: Mapping[str, str] = {
        "in_distribution": "fresh sequences with 80% ignores, as in training",
        "dense": "10% ignores, so that writes crowd together",
        "sparse": "98% ignores, so that the last write is far back",
    }

    def __init__(self, max_length: int) -> None:
        if max_length < 4 or max_length % 2:
            raise InputError(
                f"Every flip-flop sequence has data.max_length tokens, in pairs, and that is "
                f"{max_length}. Make it even, and 4 or more."
            )
        super().__init__(max_length)

    def draw(self, split: str, rng: np.random.Generator) -> list[str]:
        """It begins with a write and ends with a read. Between them those two are equally
        likely."""
        ignored, count = IGNORED_SHARE[split], self.max_length // 2
        chances = [(1 - ignored) / 2, (1 - ignored) / 2, ignored]
        between = rng.choice([WRITE, READ, IGNORE], count - 2, p=chances).tolist()
        bits = rng.choice(self.answers, count).tolist()
        tokens, memory = [], ""
        for instruction, bit in zip([WRITE, *between, READ], bits, strict=True):
            if instruction == WRITE:
                memory = bit
            tokens += [instruction, memory if instruction == READ else bit]
        return tokens

    def scored(self, tokens: Sequence[str]) -> list[bool]:
        return [before == READ for before in ("", *tokens[:-1])]

    def breakdowns(self, tokens: Sequence[str]) -> dict[str, list[int]]:
        """`distance` is how many instructions ago the last write was."""
        distances, written = [], 0
        for place, token in enumerate(tokens):
            if token == WRITE:
                written = place
            distances.append((place - written) // 2)
        return {"distance": distances}
