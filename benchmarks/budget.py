"""Is `memory=` held? The most memory that each kind of work takes under a budget of 200 MB.

python -m benchmarks.budget [CASE]...
"""

import sys

import numpy as np

import twinlens as tl
from benchmarks.harness import Side

BUDGET = 200e6
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def layers(count, *shape):
    return lambda: {f"layer{n}": normal(*shape) for n in range(count)}


def logits(*shape):
    return lambda: {"logits": normal(*shape)}


def function(count, width, classes=2):
    def make():
        inner, head = normal(count, 16, width), normal(16, classes)
        return lambda x: {f"layer{n}": x @ w for n, w in enumerate(inner)} | {"logits": x @ head}

    return make


def convolutions():
    from torch import nn

    return nn.Sequential(*(nn.Conv2d(n, 64, 3, padding=1) for n in (3, 64, 64)))


def language_model():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50_000)
    return transformers.LlamaForCausalLM(config).eval()


def tokens(*shape):
    return {"inputs": RNG.integers(50_000, size=shape)}


CASES = {  # what makes a subject, and then the other arguments
    "tall": (layers(1, 50_000, 768), dict),
    "many layers": (layers(30, 2000, 768), dict),
    "wide": (layers(2, 300, 50_000), dict),
    "very wide": (layers(1, 400, 150_000), dict),
    "groups": (layers(4, 20_000, 768), lambda: {"groups": np.arange(20_000) // 20}),
    "moments": (layers(1, 8000, 1000), lambda: {"measures": ["pwcca", "procrustes"]}),
    "rows": (layers(2, 2000, 256), lambda: {"measures": ["mutual_knn", "rsa", "cka_rbf"]}),
    "permutations": (layers(3, 2000, 768), lambda: {"permutations": 5}),
    "pooled": (layers(1, 4000, 128, 256), lambda: {"pool": "mean"}),
    "vocabulary": (logits(2000, 20_000), lambda: {"measures": ["kl_divergence", "kappa"]}),
    "large vocabulary": (logits(1000, 150_000), lambda: {"measures": "kl_divergence"}),
    "function": (function(4, 512), lambda: {"inputs": normal(6000, 16)}),
    "function, on rows": (
        function(5, 1024),
        lambda: {"inputs": normal(1800, 16), "measures": "rsa"},
    ),
    "function's outputs": (
        function(1, 64, 20_000),
        lambda: {"inputs": normal(2000, 16), "measures": ["cka", "kl_divergence"]},
    ),
    "convolutions": (convolutions, lambda: {"inputs": normal(200, 3, 96, 96)}),
    "language model": (language_model, lambda: tokens(64, 100)),
    "its divergence": (language_model, lambda: tokens(64, 100) | {"measures": "kl_divergence"}),
}


def prepare(case):
    make, arguments = CASES[case]
    subjects, given = {"a": make(), "b": make()}, arguments()
    tl.compare({"a": normal(100, 3), "b": normal(100, 3)})  # loads the libraries

    def work():
        try:
            tl.compare(subjects, memory=BUDGET, **given)
        except tl.InputError as refusal:
            return [f"refused: {refusal}"]
        return [""]

    return work


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with Side(prepare, case) as side:
            side.run()
        print(f"{case}: {side.extra / 1e6:.0f} MB {side.results[0][0]}", flush=True)
