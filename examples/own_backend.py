"""A backend for a framework that twinlens does not know. Here that is plain NumPy.

python examples/own_backend.py
"""

import numpy as np

import twinlens as tl


class Perceptron:
    def __init__(self, weights):
        *self.blocks, self.head = weights
        self.layers = [f"block{number}" for number in range(len(self.blocks))]
        self.info = tl.ModelInfo(bottleneck_layers=self.layers)

    def run(self, batch, record, edit):
        x, found = batch.inputs, {}
        for name, weights in zip(self.layers, self.blocks, strict=True):
            x = np.tanh(x @ weights)
            if edit and name in edit:
                x = edit[name](x)
            found[name] = x
        return found | {"logits": x @ self.head}


rng = np.random.default_rng(0)
weights = [rng.standard_normal((16, 16)) / 4 for _ in range(5)]
damaged = [each.round(1) if number == 2 else each for number, each in enumerate(weights)]

result = tl.check(Perceptron(weights), Perceptron(damaged), rng.standard_normal((500, 16)))
print(result.summary)
