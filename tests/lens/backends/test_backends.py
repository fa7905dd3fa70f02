"""Every kind of model is run in one way, and what surrounds a run is left as it was."""

import shutil
from dataclasses import replace

import equinox as eqx
import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import twinlens as tl
from tests.lens.check.models import TEXTS, saved, tiny
from twinlens.lens.backends.base import ModelBatch
from twinlens.lens.stats.softmax import softmax_pair


class Careless:
    """It writes over its inputs, and gives its logits in a buffer that its instances share."""

    info, buffer = tl.ModelInfo(), np.empty((10_000, 4))

    def __init__(self, scale=1.0, *, edits=True):
        self.scale, self.edits = scale, edits

    def run(self, batch, record, edit):
        x, found = batch.inputs, {}
        x *= 2
        for name, scale in [("first", 1), ("second", self.scale), ("third", 1)]:
            x = np.tanh(scale * x)
            found[name] = x = edit[name](x) if self.edits and name in (edit or {}) else x
        self.buffer[: len(x)] = x
        return found | {"logits": self.buffer[: len(x)]}


def test_a_backend_of_ones_own_may_reuse_its_buffers_and_gets_a_culprit():
    x = np.random.default_rng(0).standard_normal((300, 4))
    assert tl.check(Careless(), Careless(), x, require="kl_divergence<=1e-9").passed
    broken = tl.check(Careless(), Careless(0.3), x, require="kl_divergence<=1e-9")
    assert (broken.passed, broken.culprit) == (False, "second")
    assert "does not apply an edit" in tl.check(Careless(), Careless(0.3, edits=False), x).summary
    assert list(tl.capture(tl.subject(Careless(), layers="second"), x)) == ["second", "logits"]


def test_slips_in_a_backend_are_named():
    misspelt, bare = Careless(), type("Bare", (), {"run": Careless.run})()
    misspelt.info = tl.ModelInfo(bottleneck_layers=["frist"])
    for backend, message in [(misspelt, "frist"), (bare, "ModelInfo"), (Careless, "an instance")]:
        with pytest.raises(tl.InputError, match=message):
            tl.check(backend, Careless(), np.eye(4))


def test_a_lab_checkpoint_gets_a_culprit_through_the_same_edits(tiny_run):
    run = tl.load(tiny_run)
    network = run.subject(run.models[-1])
    leaves = eqx.filter(network.module.stack.blocks[0].mlp, eqx.is_array)
    scaled = eqx.apply_updates(network.module.stack.blocks[0].mlp, leaves)
    broken = replace(
        network, module=eqx.tree_at(lambda x: x.stack.blocks[0].mlp, network.module, scaled)
    )
    assert tl.check(network, broken, "in_distribution").culprit.startswith("layer1.mlp")
    assert tl.check(network, network, "in_distribution", require="kl_divergence<=1e-9").passed


def test_a_checkpoints_edit_may_be_a_function(tiny_run):
    from twinlens.lab.analysis.open_checkpoints import open_checkpoints
    from twinlens.lens.source import Shared, Source

    network = tl.load(tiny_run).subject(tl.load(tiny_run).models[0])
    opened = open_checkpoints({"a": Source(network)}, Shared(["(a (b b) a) END"]))
    batch = ModelBatch(next(opened.inputs.batches()), np.arange(1))
    plain = network.run(batch, ["embedding", "final"], None)
    found = network.run(
        batch, ["embedding", "final"], {"embedding": np.square, "final": np.negative}
    )
    squared = network.run(batch, ["final"], {"embedding": plain["embedding"] ** 2})
    np.testing.assert_allclose(found["embedding"], plain["embedding"] ** 2, atol=1e-6)
    np.testing.assert_allclose(found["final"], -squared["final"], atol=1e-5)
    assert not np.allclose(squared["final"], plain["final"])


@pytest.mark.parametrize(("noise", "error"), [(3, 1e-5), (1e-2, 1e-5), (1e-4, 1e-3), (200, 1e-5)])
@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_a_divergence_in_float32_is_right_however_small(noise, error, library):
    rng = np.random.default_rng(0)
    a = 3 * rng.standard_normal((6, 20_000), dtype="f4")
    b = a + np.float32(noise) * rng.standard_normal(a.shape, dtype="f4")
    p, q = (torch.tensor(x).double().log_softmax(-1) for x in (a, b))
    found = softmax_pair(library(a), library(b))
    np.testing.assert_allclose(found.divergence, (p.exp() * (p - q)).sum(-1), rtol=error)
    np.testing.assert_allclose(found.log_totals[:, 1], b[:, 0] - q[:, 0].numpy(), rtol=1e-6)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(20, 6), nn.GRU(6, 5, batch_first=True)

    def forward(self, tokens, lengths):
        return self.rnn(self.embedding(tokens))[0]


def test_a_vector_of_lengths_is_padding():
    model, tokens, lengths = Recurrent(), torch.randint(20, (30, 9)), torch.randint(2, 10, (30,))
    real = torch.arange(9) < lengths[:, None]
    expected = model(tokens, lengths).detach()[real]
    by_key = tl.capture(model, [{"tokens": tokens, "lengths": lengths}])
    by_function = tl.subject(model, forward=lambda m, batch: m(*batch), mask=lambda batch: batch[1])
    np.testing.assert_allclose(by_key["rnn"], expected, atol=1e-6)
    np.testing.assert_allclose(
        tl.capture(by_function, [(tokens, lengths)])["rnn"], expected, atol=1e-6
    )


@pytest.mark.parametrize("after", [0, 1, 2, 4])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")]
)
def test_a_device_that_runs_out_of_memory_is_reported_as_that(error, after):
    calls = []

    def fail(*_):
        calls.append(1)
        if len(calls) == after + 1:
            raise error

    model = nn.Sequential(nn.Conv2d(3, 4, 1))
    model.register_forward_pre_hook(fail)
    with pytest.raises(RuntimeError, match="The memory ran out"):
        tl.capture(model, torch.randn(9, 3, 4, 4))


def test_so_is_one_that_runs_out_while_loading(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA")

    name = saved(tiny("BertModel"), tmp_path)
    monkeypatch.setattr(torch.Tensor, "to", fail)
    with pytest.raises(RuntimeError, match="The memory ran out"):
        tl.capture(name, TEXTS)


def test_the_random_state_of_mps_is_restored(monkeypatch):
    """No Mac is at hand, so a generator on the host stands in for that of MPS."""
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    before = generator.get_state()
    tl.capture(lambda x: x + torch.rand(x.shape, generator=generator), torch.zeros(5, 2))
    assert torch.equal(generator.get_state(), before)


def graph(nodes, inputs, weights):
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)]
    stored = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    whole = helper.make_graph(nodes, "graph", inputs, outputs, stored)
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


X, W = (
    np.random.default_rng(0).standard_normal(shape, dtype="f4") for shape in [(50, 40), (40, 30)]
)
FEATURES = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 40])


def test_the_switch_of_a_merged_decoder_is_one_value(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    nodes += [helper.make_node("Where", ["use_cache_branch", "zero", "y"], ["logits"])]
    switch = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    onnx.save(graph(nodes, [FEATURES, switch], {"w": W, "zero": W[0, :1] * 0}), tmp_path / "m.onnx")
    captured = tl.capture(tmp_path / "m.onnx", X)
    np.testing.assert_allclose(captured["logits"], X @ W, atol=1e-5)
    assert "alone" not in captured.reading


@pytest.mark.parametrize("name", ["model.onnx.data", "weights.bin"])
def test_external_weights_are_fetched_by_the_name_that_the_graph_gives(tmp_path, monkeypatch, name):
    (remote := tmp_path / "hub/onnx").mkdir(parents=True)
    model = graph([helper.make_node("MatMul", ["x", "w"], ["logits"])], [FEATURES], {"w": W})
    onnx.save(model, remote / "model.onnx", save_as_external_data=True, location=name)

    def download(repository, file, revision):
        """As the hub's cache lays files out: links to blobs of other names."""
        blob = tmp_path / "cache/blobs" / file.encode().hex()
        link = tmp_path / "cache/snapshots/main" / file
        for path in (blob, link):
            path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(remote.parent / file, blob)
        if not link.exists():
            link.symlink_to(blob)
        return link

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found = tl.capture("hf:someone/something/onnx/model.onnx", X)["logits"]
    np.testing.assert_allclose(found, X @ W, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_config", [False, True])
def test_an_export_of_a_multi_label_head_is_checked_label_by_label(tmp_path, with_config):
    settings = {"problem_type": "multi_label_classification", "attn_implementation": "eager"}
    model = tiny("BertForSequenceClassification", num_labels=3, **settings)
    name, ids = saved(model, tmp_path / "model"), torch.tensor([[2, 7, 3, 0]])
    path = tmp_path / ("model" if with_config else "") / "export.onnx"
    names = ["input_ids", "attention_mask"]
    options = {"dynamic_axes": {n: {0: "batch", 1: "length"} for n in names}, "dynamo": False}
    torch.onnx.export(
        model, (ids, 1 * (ids > 0)), path, input_names=names, output_names=["logits"], **options
    )
    result = tl.check(name, path, TEXTS, require="kl_divergence<=1e-8")
    assert result.passed
    assert result.table["rows"][0] == 3 * len(TEXTS)
