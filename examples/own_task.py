"""A task of your own: is the number of ones odd? From this folder, run:

twinlens study quick --out runs/parity --set data.task=own_task.Parity
"""

import numpy as np

import twinlens


class Parity(twinlens.Task):
    """Read some bits, and after the = say whether the number of ones is even or odd."""

    vocabulary = ("0", "1", "=", "even", "odd")
    answers = ("even", "odd")
    splits = {
        "in_distribution": "2 to 6 bits, as in training",
        "longer": "7 to 10 bits",
    }

    def draw(self, split: str, rng: np.random.Generator) -> list[str]:
        length = rng.integers(7, 11) if split == "longer" else rng.integers(2, 7)
        bits = rng.choice(["0", "1"], length).tolist()
        return [*bits, "=", "odd" if bits.count("1") % 2 else "even"]

    def scored(self, tokens: list[str]) -> list[bool]:
        return [token in self.answers for token in tokens]

    def breakdowns(self, tokens: list[str]) -> dict[str, list[int]]:
        return {"ones": [tokens.count("1")] * len(tokens)}
