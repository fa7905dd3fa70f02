"""Attribution on real models: planted faults, shares against experiments, and the advice.

python -m benchmarks.attribution [faults|shares|advice]...

`advice` needs the `gguf` extra, and llama.cpp's `llama-quantize` on PATH.
"""

import copy
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import onnx
import torch
import transformers

import twinlens as tl
from tests.lens.backends.exports.exporting import exported
from tests.lens.backends.gguf_files import write_gguf
from tests.lens.check.models import blocks_of
from twinlens.lens.attribution import shares as estimating

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
PROSE = " ".join(" ".join(topics.values()).split())
SENTENCES = [
    x for x in dict.fromkeys(re.split(r"(?<=\.) ", PROSE)) if re.fullmatch(r"[\w ,.]{80,300}", x)
]
TEXTS = Path("docs/texts/plain.txt").read_text().splitlines()[:24]


def rounded(x, levels, group=None):
    rows = x.reshape(-1, group or x.shape[-1])
    step = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-9) / levels
    return (np.round(rows / step) * step).reshape(x.shape).astype(x.dtype)


FAULTS = {
    "3 bits": lambda x, rng: rounded(x, 3),
    "noise": lambda x, rng: x + (0.3 * x.std() * rng.standard_normal(x.shape)).astype(x.dtype),
    "halved": lambda x, rng: x / 2,
    "rows reversed": lambda x, rng: x[::-1].copy(),
    "a tenth zeroed": lambda x, rng: x * (rng.random(x.shape) > 0.1),
}


class InPytorch:
    def __init__(self, kind, name, inputs):
        self.reference, self.inputs = kind.from_pretrained(name, dtype=torch.float32), inputs
        blocks = blocks_of(self.reference)
        path = next(name for name, each in self.reference.named_modules() if each is blocks)
        self.places = {
            f"{path}.{number}.{name.removesuffix('.weight')}": f"hidden.{number + 1}"
            for number, block in enumerate(blocks)
            for name, weight in block.named_parameters()
            if weight.ndim == 2
        }

    def changed(self, change):
        other = copy.deepcopy(self.reference)
        for name in self.places:
            weight = other.get_submodule(name).weight
            weight.data = torch.tensor(change(name, weight.detach().numpy()))
        return other


class InOnnx(InPytorch):
    def __init__(self, folder):
        super().__init__(transformers.AutoModel, MINILM, TEXTS)
        self._sound = exported(folder / "sound.onnx", self.reference, "last_hidden_state")

    def changed(self, change):
        """The weights are changed in the graph itself."""
        model = onnx.load(self._sound)
        stored = {each.name: each for each in model.graph.initializer}
        for node in model.graph.node:
            name = ".".join(node.name.split("/")[2:-1])
            if node.op_type == "MatMul" and name in self.places:
                weight = change(name, onnx.numpy_helper.to_array(stored[node.input[1]]).T).T
                stored[node.input[1]].CopyFrom(onnx.numpy_helper.from_array(weight, node.input[1]))
        onnx.save(model, path := self._sound.with_stem("changed"))
        return path


class InTheLab:
    """A checkpoint's matrices are known by the activations that they make."""

    def __init__(self):
        run = tl.load("docs/reproduction/by_sentence")
        self.reference, self.inputs = run.subject("decoder-w64-s0"), "unseen_structure"
        parts = "query", "key", "value", "mlp_out"
        self.places = {f"layer{n}.{x}": f"layer{n}.{x}" for n in (1, 2) for x in parts}

    def changed(self, change):
        def leaf(path, x):
            found = re.search(
                r"blocks\[(\d)\]\.(?:attention\.(\w+)|(mlp))\.", jax.tree_util.keystr(path)
            )
            name = found and f"layer{int(found[1]) + 1}.{found[2] or 'mlp_out'}"
            return change(name, np.asarray(x)) if name in self.places and x.ndim == 2 else x

        return replace(self.reference, module=jax.tree.map_with_path(leaf, self.reference.module))


def families(folder):
    patches = torch.tensor(np.random.default_rng(0).standard_normal((12, 3, 7, 7), np.float32))
    images = torch.nn.functional.interpolate(patches, size=56, mode="bilinear")
    yield "SmolLM2", InPytorch(transformers.AutoModelForCausalLM, SMOL, TEXTS)
    yield "distilgpt2", InPytorch(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", TEXTS)
    yield "DINOv2", InPytorch(transformers.AutoModel, "facebook/dinov2-small", images)
    yield "MiniLM in ONNX", InOnnx(folder)
    yield "a checkpoint", InTheLab()


def trial(family, planted, among_rounding, rng):
    """Whether the planted modules lead, and the culprit."""

    def change(name, x):
        x = rounded(x, 127, 32) if among_rounding else x
        return FAULTS[planted[name]](x, rng) if name in planted else x

    result = tl.check(family.reference, family.changed(change), family.inputs)
    table = result.attribution
    matrices = table[table["kind"] != "block"]
    leading = (matrices if len(matrices) else table).nlargest(len(planted), "share")["module"]
    return set(leading) == set(planted), result.culprit


def faults():
    """In each family, ten trials of one fault and four of two. In every second one, all the other
    matrices are rounded to 8 bits."""
    rng, first, named, wrong = np.random.default_rng(0), {1: 0, 2: 0}, {1: 0, 2: 0}, 0
    with tempfile.TemporaryDirectory() as folder:
        for title, family in families(Path(folder)):
            for number, count in enumerate([1] * 10 + [2] * 4):
                modules = rng.choice(list(family.places), count, replace=False).tolist()
                kinds = [list(FAULTS)[number // 2 % len(FAULTS)]] * count
                planted = dict(zip(modules, kinds, strict=True))
                leads, culprit = trial(family, planted, number % 2 == 1, rng)
                first[count] += leads
                named[count] += culprit is not None
                wrong += culprit not in (None, *map(family.places.get, modules))
                print(f"{title}: {planted}, first: {leads}, culprit: {culprit}", flush=True)
            culprit = trial(family, {}, True, rng)[1]
            wrong += culprit is not None
            print(f"{title}: 8 bits throughout, culprit: {culprit}", flush=True)
    print(f"One fault comes first in {first[1]} of 50, and two in {first[2]} of 20.")
    print(f"A culprit is named in {named[1]} and {named[2]}. {wrong} of all 75 are wrong.")


def shares():
    """SmolLM2 with every matrix in 4 bits, in groups of 32, on 1,024 tokens."""
    family = InPytorch(transformers.AutoModelForCausalLM, SMOL, None)
    reference, candidate = family.reference, family.changed(lambda name, x: rounded(x, 7, 32))
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(" ".join(SENTENCES), verbose=False)
    ids = torch.tensor(tokens["input_ids"][:1024]).view(8, 128)

    seconds, estimate = [], estimating.by_gradients

    def timed(*given):
        began = time.perf_counter()
        found = estimate(*given)
        seconds.append(time.perf_counter() - began)
        return found

    estimating.by_gradients = timed
    result = tl.check(reference, candidate, ids, attribute=True)
    estimating.by_gradients = estimate
    print(result.summary)

    @torch.no_grad()
    def log_probabilities(model):
        return model(ids, use_cache=False).logits[:, 1:].log_softmax(-1)

    expected, left, passes = log_probabilities(reference), [], []
    for number, coarse in enumerate(list(blocks := blocks_of(candidate))):
        blocks[number] = blocks_of(reference)[number]
        left.append(float((expected.exp() * (expected - log_probabilities(candidate))).sum()))
        blocks[number] = coarse
    for _ in range(3):
        began = time.perf_counter()
        with torch.no_grad():
            reference(ids, use_cache=False)
        passes.append(time.perf_counter() - began)
    by_module = result.attribution.set_index("module")["share"]
    estimated = [by_module[f"model.layers.{number}"] for number in range(len(left))]
    print(f"Correlation with restoring each block: {-np.corrcoef(estimated, left)[0, 1]:.3f}")
    count = result._more["check"]["attribution"]["examples"]
    one_pass = np.median(passes) * count / len(ids)
    print(
        f"All shares, on {count} texts: {seconds[0]:.1f} s, or {seconds[0] / one_pass:.1f} passes"
    )


def advice():
    """From Q4_0, it asks for three quarters of Q4_K_M's divergence, and follows the advice once.
    The files are then scored on text of another kind."""
    others = " ".join(Path("/usr/share/common-licenses/GPL-3").read_text().split())
    others = [x for x in re.split(r"(?<=\.) ", others) if len(x) > 80][:60]
    for name in (SMOL, "distilbert/distilgpt2"):
        with tempfile.TemporaryDirectory() as temporary:
            _advice_for(name, Path(temporary), SENTENCES[:100], others)


def _advice_for(name, folder, texts, others):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pre = "smollm" if name == SMOL else "gpt-2"
    original = write_gguf(folder / "f16.gguf", model, tokenizer, half=True, pre=pre)

    def quantised(title, kind, options=""):
        command = [
            "llama-quantize",
            *shlex.split(options),
            original,
            folder / f"{title}.gguf",
            kind,
        ]
        subprocess.run(command, check=True, capture_output=True)
        return folder / f"{title}.gguf"

    files = {kind: quantised(kind, kind) for kind in ("Q4_K_M", "Q4_0")}
    table = tl.check(f"hf:{name}", files["Q4_K_M"], texts, attribute=False).table
    limit = 0.75 * table.query("measure == 'kl_divergence'")["value"].iloc[0]
    result = tl.check(f"hf:{name}", files["Q4_0"], texts, require=f"kl_divergence<={limit}")
    print(result.summary, flush=True)
    files["advised"] = quantised("advised", "Q4_0", result.advice)
    ranking = tl.check(f"hf:{name}", files, others).ranking.set_index("candidate")
    print(ranking[["size", "kl_divergence", "low", "high"]])
    size, divergence = (
        ranking.loc["advised", x] / ranking.loc["Q4_K_M", x] for x in ("size", "kl_divergence")
    )
    print(f"{name}: {size - 1:+.1%} in size, {divergence - 1:+.1%} in KL", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["faults", "shares", "advice"]:
        globals()[part]()
