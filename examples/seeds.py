"""Among eight seeds of a digit classifier, which measure predicts disagreement under a shift?

    python examples/seeds.py

Each measure sees only in-distribution digits. The shifted ones are moved a pixel to the right.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import twinlens as tl

MEASURES = ["cka", "pwcca", "procrustes", "mutual_knn", "stress_agreement", "same_prediction"]


def trained(seed, images, labels, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 10)
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return model


def main(steps=300):
    digits, labels = load_digits(return_X_y=True)
    shifted = np.roll(digits.reshape(-1, 8, 8), 1, axis=2).reshape(-1, 64)
    digits, shifted = (torch.tensor(x / 16, dtype=torch.float32) for x in (digits, shifted))
    taught = digits[::2], torch.tensor(labels[::2])
    return tl.compare(
        {f"seed {seed}": trained(seed, *taught, steps) for seed in range(8)},
        MEASURES,
        input_sets={"held-out": digits[1::2], "shifted": shifted[1::2]},
        layers=["1", "3"],
        components="matching",
    )


if __name__ == "__main__":
    result = main()
    print(result.summary, *result.warnings, sep="\n\n")
    result.save("seeds")
