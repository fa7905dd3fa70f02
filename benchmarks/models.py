"""The default call on real language models: its time, its memory, and pytorch-cka beside it.

python -m benchmarks.models [pairs|rival|vocabulary]...
"""

import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

import twinlens as tl
from benchmarks.grid import plain_cka
from benchmarks.harness import Side, spread
from tests.lens.measures.cases import obvious_debiased
from tests.lens.sources.samples import sentences

transformers.logging.disable_progress_bar()
ROUNDS = 2
GPT2 = ("distilbert/distilgpt2", "openai-community/gpt2")
SMOL = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXTS = Path("docs/texts/plain.txt").read_text().splitlines()


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def forward(model, tokenizer, texts):
    """With its outputs, on batches of 32 texts of like length."""
    parts, texts = [], sorted(texts, key=lambda text: len(tokenizer(text)["input_ids"]))
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        hidden = model(**batch, output_hidden_states=True, use_cache=False).hidden_states
        parts.append([each[batch["attention_mask"].bool()] for each in hidden])
    return [torch.cat(layer).numpy() for layer in zip(*parts, strict=True)]


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def pairs():
    """Both sides are given loaded models. The aim is 1.4 times the passes and plain CKA."""
    for names in (GPT2, SMOL):
        models = [load(name) for name in names]
        tokenizer = transformers.AutoTokenizer.from_pretrained(names[0], pad_token="<|endoftext|>")
        subjects = {n: tl.subject(model, tokenizer=tokenizer) for n, model in enumerate(models)}
        rounds = []
        for _ in range(ROUNDS):
            layers, bare = timed(lambda: [forward(model, tokenizer, TEXTS) for model in models])  # noqa: B023
            plain = timed(lambda: plain_cka(*layers))[1]  # noqa: B023
            result, ours = timed(lambda: tl.compare(subjects, inputs=TEXTS))  # noqa: B023
            rounds.append((bare, plain, ours, 100 * ours / (bare + plain)))
        bare, plain, ours, share = map(spread, np.transpose(rounds))
        print(f"{' and '.join(names)}: {len(result.table)} scores on {len(layers[0][0]):,} rows")
        print(f"  forward {bare} s, plain CKA {plain} s, twinlens {ours} s: {share}% of their sum")


def blocks(side, batch_size=None, dtype=torch.float32):
    """Every block of the two GPT-2s, on 200 different runs of 8 tokens. pytorch-cka flattens each
    run and keeps its first position, so the other sides are told to."""
    models = [load(name).transformer.to(dtype) for name in GPT2]
    text = " ".join([*TEXTS, *sentences(300)])
    ids = transformers.AutoTokenizer.from_pretrained(GPT2[0])(text, verbose=False)["input_ids"]
    runs = dict.fromkeys(tuple(ids[start : start + 8]) for start in range(0, len(ids) - 8, 8))
    ids = torch.tensor(list(runs)[:200])
    names = [[f"h.{n}" for n in range(len(model.h))] for model in models]
    subjects = [tl.subject(m, layers=n, pool="flatten") for m, n in zip(models, names, strict=True)]
    if side == "pytorch-cka":
        from cka import compute_cka

        loader = torch.utils.data.DataLoader(ids, batch_size)
        options = {"layers": names[0], "model2_layers": names[1], "progress": False}
        return lambda: compute_cka(*models, loader, **options)[0].ravel().tolist()
    if side == "twinlens":
        named = dict(enumerate(subjects))
        options = {"inputs": ids, "drop_first": False}
        return lambda: list(tl.compare(named, "cka_debiased", **options).table["value"])

    def exact():
        a, b = (tl.capture(subject, ids, drop_first=False).values() for subject in subjects)
        return [obvious_debiased(x, y, np.arange(200)) for x in a for y in b]

    return exact


def rival():
    with Side(blocks, "exact") as exact:
        exact.run()
    theirs = product(["pytorch-cka"], (25, 200), (torch.float32, torch.float64))
    for arguments in (("twinlens",), *theirs):
        with Side(blocks, *arguments) as side:
            for _ in range(ROUNDS):
                side.run()
        errors = np.abs(np.subtract(side.results[0], exact.results[0]))
        print(
            *arguments,
            f"{spread(side.seconds)} s, {side.extra / 1e6:.0f} MB, "
            f"errors of {np.median(errors):.2g} at the median and {errors.max():.2g} at most",
        )


def many_classes(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=150_000, num_hidden_layers=2, **sizes)
    for name in "ab":
        transformers.LlamaForCausalLM(config).save_pretrained(f"{folder}/{name}")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(GPT2[0]), " ".join(sentences(600))
    tokenizer.model_max_length = 2000
    models = {name: tl.subject(f"hf:{folder}/{name}", tokenizer=tokenizer) for name in "ab"}
    return lambda: tl.compare(models, inputs=[text, text[1:]], memory="1GB")


def vocabulary():
    with tempfile.TemporaryDirectory() as folder, Side(many_classes, folder) as side:
        side.run()
    print(
        f"150,000 classes, texts of 2,000 tokens, memory='1GB': {side.extra / 1e9:.2f} GB, "
        f"beside {side.ready / 1e9:.2f} GB for Python and its libraries"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["pairs", "rival", "vocabulary"]:
        globals()[part]()
