"""`check` on GGUF files against `llama-perplexity`: the KL divergence, and the time.

python -m benchmarks.gguf [agreement|speed]...

It needs the `dev` and `gguf` extras, and llama.cpp's programs on PATH.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers

import twinlens as tl
from benchmarks.harness import spread
from tests.lens.backends.gguf_files import write_gguf
from twinlens.lens.backends.llama.header import Header
from twinlens.lens.backends.llama.tokenizer import GgufTokenizer
from twinlens.support.cores import threads

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXTS, LENGTH, ROUNDS = 32, 256, 3


def run(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def prepare(folder):
    """Write the two files and the text, and give the ids of the chunks that it is cut into."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    original = transformers.AutoTokenizer.from_pretrained(SMOL)
    file = write_gguf(folder / "f16.gguf", model, original, half=True, pre="smollm")
    run(folder, "llama-quantize", "f16.gguf", "q4_0.gguf", "Q4_0")
    prose = " ".join(word for text in topics.values() for word in text.split() if word.isalpha())
    prose = prose[: 10 * TEXTS * LENGTH]
    (folder / "whole.txt").write_text(prose)
    tokenizer = GgufTokenizer(Header.of([file]))
    ids = np.reshape(tokenizer.encode(prose)[: TEXTS * LENGTH], (TEXTS, LENGTH))
    (folder / "lines.txt").write_text("\n".join(map(tokenizer.decode, ids)))
    return ids


def llama_perplexity(folder):
    """Its two runs, which give the mean KL divergence."""
    common = "llama-perplexity", "-c", LENGTH, "-t", threads(), "--kl-divergence-base", "base.kld"
    run(folder, *common, "-m", "f16.gguf", "-f", "whole.txt", "--chunks", TEXTS)
    printed = run(folder, *common, "-m", "q4_0.gguf", "--kl-divergence")
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])


def agreement(folder, ids):
    """It scores only the second half of each chunk, so the labels mark those predictions."""
    labels = np.where(np.arange(LENGTH) > LENGTH // 2, ids, -100)
    batches = [
        {"input_ids": ids[n : n + 4], "labels": labels[n : n + 4]} for n in range(0, TEXTS, 4)
    ]
    theirs = llama_perplexity(folder)
    print(f"llama-perplexity: KL {theirs:.4f} on {np.sum(labels >= 0):,} predictions", flush=True)
    for name, reference in {"f16.gguf": folder / "f16.gguf", SMOL: f"hf:{SMOL}"}.items():
        table = tl.check(reference, folder / "q4_0.gguf", batches).table
        ours = table.query("measure == 'kl_divergence'")["value"].iloc[0]  # the mean comes first
        print(f"check, from {name}: KL {ours:.4f} ({ours / theirs - 1:+.1%})", flush=True)


def speed(folder, ids):
    """Whole commands, in turn."""

    def check(reference):
        command = "check", reference, "q4_0.gguf", "--inputs", "lines.txt"
        return lambda: run(folder, sys.executable, "-m", "twinlens", *command)

    sides = {
        "llama-perplexity, twice": lambda: llama_perplexity(folder),
        "check, from f16.gguf": check("f16.gguf"),
        f"check, from {SMOL}": check(f"hf:{SMOL}"),
    }
    seconds = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, work in sides.items():
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    for name, own in seconds.items():
        print(f"{name}: {spread(own)} s on {ids.size:,} tokens, with {threads()} threads")


if __name__ == "__main__":
    if not (shutil.which("llama-perplexity") and shutil.which("llama-quantize")):
        sys.exit("Put llama.cpp's llama-perplexity and llama-quantize on PATH.")
    with tempfile.TemporaryDirectory() as temporary:
        chunks = prepare(Path(temporary))
        for part in sys.argv[1:] or ["agreement", "speed"]:
            {"agreement": agreement, "speed": speed}[part](Path(temporary), chunks)
