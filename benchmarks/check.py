"""`check` on real models: its time and memory.

python -m benchmarks.check [speed|size]...
"""

import copy
import sys
import tempfile
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import twinlens as tl
from benchmarks.harness import Side
from tests.lens.check.models import blocks_of, damaged, round_weights

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SMOL = "HuggingFaceTB/SmolLM2-135M"
LARGE, LARGE_TOKENS = "HuggingFaceTB/SmolLM2-1.7B", 2000
TOKENS, LENGTH, MEMORY = 20_000, 250, "2GB"


def token_ids(count):
    prose = " ".join(" ".join(topics.values()).split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(prose, verbose=False)["input_ids"]
    return torch.tensor(ids[:count]).reshape(-1, LENGTH)


def on_many_tokens(side, record):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    other = damaged(model, "few bits", 17) if side == "a fault" else copy.deepcopy(model)
    ids = token_ids(TOKENS)
    tl.check(model, other, ids[:1, :8])  # loads the libraries

    @torch.no_grad()
    def bare():
        for each, batch in product((model, other), ids.split(4)):
            each(batch, use_cache=False)

    if side == "recording":
        return lambda: tl.record(model, ids, to=record, memory=MEMORY)
    if side == "a copy, from the record":
        return lambda: [tl.check(record, other, memory=MEMORY).culprit]
    return bare if side == "bare" else lambda: [tl.check(model, other, ids, memory=MEMORY).culprit]


def speed():
    """The bare passes come before and after each of the others, which is set against their mean."""
    with tempfile.TemporaryDirectory() as record, Side(on_many_tokens, "bare", record) as bare:
        bare.run()
        for name in ("a copy", "a fault", "recording", "a copy, from the record"):
            with Side(on_many_tokens, name, record) as side:
                side.run()
            bare.run()
            passes = 1 if "record" in name else 2
            seconds = np.mean(bare.seconds[-2:]) * passes / 2
            print(
                f"{name}: {side.seconds[0]:.0f} s, {side.seconds[0] / seconds:.2f} times {passes} "
                f"bare ({seconds:.0f} s), {side.extra / 1e9:.2f} GB beside the weights; "
                f"{side.results[0]}",
                flush=True,
            )
        head = Path(record, "head.safetensors").stat().st_size
        layers = sum(x.nbytes for x in tl.capture(record).values() if x.shape[1:] == (576,))
        total = sum(path.stat().st_size for path in Path(record).rglob("*") if path.is_file())
        print(
            f"The record takes {total / 1e6:.0f} MB: {head / 1e6:.0f} for the output layer, "
            f"{layers / 1e6:.0f} for the sample of layers, and "
            f"{(total - head - layers) / TOKENS:,.0f} bytes a token."
        )


def on_a_large_model(folder, dtype):
    pair = [tl.subject(f"hf:{name}", dtype=dtype) for name in (LARGE, folder)]
    ids = token_ids(LARGE_TOKENS)
    return lambda: list(tl.check(*pair, ids).table["value"])


def size():
    """Named in the usual way, and then loaded whole in float32."""
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(LARGE, dtype="auto")
        round_weights(blocks_of(model), 6)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(LARGE).save_pretrained(folder)
        del model
        scores = []
        for dtype in (None, "float32"):
            with Side(on_a_large_model, folder, dtype) as side:
                side.run()
            scores.append(np.array(side.results[0]))
            print(f"dtype={dtype}: {side.seconds[0]:.0f} s, {side.peak / 1e9:.2f} GB", flush=True)
    gaps = np.abs(scores[0] - scores[1]) / np.maximum(1e-9, np.abs(scores[1]))
    print(f"Their {len(gaps)} scores differ by at most {gaps.max():.0e} of their size.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "size"]:
        globals()[part]()
