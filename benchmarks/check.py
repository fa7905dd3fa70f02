"""`check` on real models: whether it names a planted fault, and its time and memory.

python -m benchmarks.check [faults|speed]...
"""

import copy
import sys
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import twinlens as tl
from benchmarks.harness import Side
from tests.lens.check.models import FAULTS, blocks_of, damaged, rounded

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SMOL = "HuggingFaceTB/SmolLM2-135M"
FAMILIES = {
    SMOL: transformers.AutoModelForCausalLM,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "distilbert/distilbert-base-uncased": transformers.AutoModelForMaskedLM,
    "facebook/dinov2-small": transformers.AutoModel,
}
TOKENS, LENGTH, MEMORY = 20_000, 250, "2GB"


def faults():
    """Five trials in each family: each kind of fault once, and one more at random."""
    rng, right, false_alarms = np.random.default_rng(0), 0, 0
    texts = Path("docs/texts/plain.txt").read_text().splitlines()[:12]
    patches = torch.tensor(rng.standard_normal((12, 3, 7, 7), np.float32))
    images = torch.nn.functional.interpolate(patches, size=84, mode="bilinear")
    for name, kind in FAMILIES.items():
        model = kind.from_pretrained(name, dtype=torch.float32)
        inputs = images if "dino" in name else texts
        for fault in [*FAULTS, rng.choice(list(FAULTS))]:
            block = int(rng.integers(len(blocks_of(model))))
            found = tl.check(model, damaged(model, fault, block), inputs).culprit
            right += found == f"hidden.{block + 1}"
            print(f"{name}, {fault} in hidden.{block + 1}: {found}", flush=True)
        for title, other in {"a copy": copy.deepcopy(model), "8 bits": rounded(model, 8)}.items():
            found = tl.check(model, other, inputs).culprit
            false_alarms += found is not None
            print(f"{name}, {title}: {found}", flush=True)
    print(f"Right in {right} of 20 trials, with {false_alarms} false alarms in 8.")


def on_many_tokens(side):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    other = damaged(model, "few bits", 17) if side == "a fault" else copy.deepcopy(model)
    prose = " ".join(" ".join(topics.values()).split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(prose, verbose=False)["input_ids"]
    ids = torch.tensor(ids[:TOKENS]).reshape(-1, LENGTH)
    sum(weights.sum() for weights in model.parameters())  # reads them from their file

    @torch.no_grad()
    def bare():
        for each, batch in product((model, other), ids.split(4)):
            each(batch, use_cache=False)

    return bare if side == "bare" else lambda: [tl.check(model, other, ids, memory=MEMORY).culprit]


def speed():
    seconds = {}
    for name in ("bare", "a copy", "a fault"):
        with Side(on_many_tokens, name) as side:
            side.run()
        seconds[name] = side.seconds[0]
        print(
            f"{name}: {seconds[name]:.0f} s, {seconds[name] / seconds['bare']:.2f} times bare, "
            f"{side.extra / 1e9:.2f} GB beside the weights, of {MEMORY}; {side.results[0]}",
            flush=True,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["faults", "speed"]:
        globals()[part]()
