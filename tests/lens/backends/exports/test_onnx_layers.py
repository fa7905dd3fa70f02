"""An ONNX file's inner values, paired with the layers of its original."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import twinlens as tl
from tests.lens.backends.exports.exporting import (
    IMAGES,
    PIXELS,
    TOKENS,
    Wrapper,
    broken,
    errors,
    exported,
    hidden,
    traced,
)
from tests.lens.check.models import TEXTS, tiny
from tests.lens.sources.samples import TOKENIZER

pytestmark = pytest.mark.filterwarnings("ignore")
FEW = TEXTS[:12]
_VISION = {"image_size": 8, "patch_size": 4}
_CLIP_TEXT = {"bos_token_id": 2, "eos_token_id": 3}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def small(family, **settings):
    return tiny(family, **{"num_hidden_layers": 3, "attn_implementation": "eager"} | settings)


def reading_text(model):
    return tl.subject(model, tokenizer=TOKENIZER)


def quantised(path):
    from onnxruntime.quantization import quantize_dynamic

    # With all 8 bits, a processor without VNNI overflows.
    quantize_dynamic(path, path.with_name("int8.onnx"), reduce_range=True)
    return path.with_name("int8.onnx")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    model, folder = small("BertModel"), tmp_path_factory.mktemp("bert")
    return model, exported(folder / "model.onnx", model, "last_hidden_state")


@pytest.mark.parametrize(
    ("family", "output", "settings", "opset"),
    [
        ("LlamaForCausalLM", "logits", {}, 20),
        slow("ViTForImageClassification", "logits", {}, 14),
        slow("BertModel", "last_hidden_state", {}, 14),
        slow("BertForTokenClassification", "logits", {"num_labels": 5}, 14),
        slow("GPT2LMHeadModel", "logits", {}, 14),
        slow("GPTNeoXForCausalLM", "logits", {}, 20),
        slow("Gemma2ForCausalLM", "logits", {"head_dim": 16, "num_key_value_heads": 1}, 20),
        slow("Olmo2ForCausalLM", "logits", {"eos_token_id": 3}, 20),
        slow("OPTForCausalLM", "logits", {"ffn_dim": 32}, 20),
        slow("RobertaModel", "last_hidden_state", {"pad_token_id": 0}, 20),
        slow("ViTModel", "last_hidden_state", _VISION, 20),
        slow("SiglipVisionModel", "last_hidden_state", _VISION, 20),
        slow("CLIPVisionModelWithProjection", "image_embeds", _VISION, 20),
        slow("CLIPTextModelWithProjection", "text_embeds", _CLIP_TEXT, 20),
        slow("CLIPTextModel", "last_hidden_state", _CLIP_TEXT, 20),
    ],
)
def test_the_residual_stream_is_paired_before_and_after_a_break(
    tmp_path, family, output, settings, opset
):
    model = small(family, **settings)
    sees = model.main_input_name == "pixel_values"
    example, inputs = (PIXELS, IMAGES) if sees else (TOKENS, FEW)
    reference, port = model if sees else reading_text(model), broken(model, 1)

    sound = exported(tmp_path / "sound.onnx", model, output, example, opset_version=opset)
    close = "kl_divergence<=1e-6" if output == "logits" else "cosine>=0.9999"
    # These exports take no `position_ids`, so padding on the left moves GPT-2's learned positions.
    allow = ["padding"] if family == "GPT2LMHeadModel" else []
    check = tl.check(reference, sound, inputs, require=close, allow=allow)
    assert check.passed
    assert list(errors(check))[:4] == hidden(4)
    assert max(errors(check).values()) < 1e-5

    file = exported(tmp_path / "broken.onnx", port, output, example, opset_version=opset)
    check = tl.check(reference, file, inputs)
    in_pytorch = errors(tl.check(reference, port if sees else reading_text(port), inputs))
    assert errors(check) == pytest.approx({x: in_pytorch[x] for x in errors(check)}, abs=1e-4)
    assert list(errors(check))[:4] == hidden(4)
    assert check.culprit == "hidden.2"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["BertModel", "LlamaForCausalLM"])
def test_an_export_by_dynamo(tmp_path, family):
    pytest.importorskip("onnxscript")
    model, free = small(family), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    output = "logits" if model.can_generate() else "last_hidden_state"
    module = Wrapper(broken(model, 1), lambda m, *x: m(*x, use_cache=False)[output]).eval()
    torch.onnx.export(
        module,
        tuple(TOKENS.values()),
        tmp_path / "model.onnx",
        input_names=list(TOKENS),
        output_names=[output],
        dynamic_shapes=((free, free),),
    )
    check = tl.check(reading_text(model), tmp_path / "model.onnx", FEW)
    assert list(errors(check)) == hidden(4)
    assert check.culprit == "hidden.2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "output", "kind"),
    [("BertModel", "last_hidden_state", "bert"), ("GPT2LMHeadModel", "logits", "gpt2")],
)
def test_a_fused_graph(tmp_path, family, output, kind):
    """A pre-norm model's sums are inside fused nodes, where they can still be read."""
    from onnxruntime.transformers.optimizer import optimize_model

    model, path = small(family), tmp_path / "fused.onnx"
    plain = exported(tmp_path / "plain.onnx", broken(model, 1), output)
    fused = optimize_model(str(plain), kind, num_heads=2, hidden_size=32, opt_level=0)
    assert fused.get_fused_operator_statistics()["SkipLayerNormalization"] == 6
    fused.save_model_to_file(str(path))

    check = tl.check(reading_text(model), path, FEW)
    expected = errors(tl.check(reading_text(model), plain, FEW))
    assert errors(check) == pytest.approx(expected, abs=1e-3)
    assert check.culprit == "hidden.2"


def test_int8_is_paired_with_its_original_and_with_the_file_that_it_came_from(bert):
    model, file = bert
    small_file = quantised(file)
    of_model = errors(tl.check(reading_text(model), small_file, FEW))
    of_file = errors(tl.check(reading_text(file), small_file, FEW))
    assert list(of_model) == hidden(4)
    assert all(1e-4 < error < 0.1 for error in of_model.values())
    assert [of_file[name] for name in of_model] == pytest.approx([*of_model.values()], abs=1e-4)


def test_a_record_pairs_either_way_round(bert, tmp_path):
    model, file = bert
    tl.record(reading_text(file), FEW, to=tmp_path / "export")
    assert errors(tl.check(tmp_path / "export", reading_text(broken(model, 1))))["hidden.2"] > 0.1
    tl.record(reading_text(model), FEW, to=tmp_path / "original")
    found = errors(tl.check(tmp_path / "original", file))
    assert list(found) == hidden(4)
    assert max(found.values()) < 1e-5


def test_an_export_of_another_depth_has_only_its_output_paired(bert):
    check = tl.check(reading_text(small("BertModel", num_hidden_layers=2)), bert[1], FEW)
    pairs = check.table[["component_a", "component_b"]].drop_duplicates()
    assert pairs.to_numpy().tolist() == [["hidden.2", "last_hidden_state"]]
    assert "shows 3 Transformer blocks, and the other has 2" in check.readings["candidate"]


def test_modules_can_be_chosen_where_hidden_states_cannot(tmp_path):
    file = exported(
        tmp_path / "model.onnx", small("GPT2LMHeadModel", num_hidden_layers=1), "logits"
    )
    reference = reading_text(small("GPT2LMHeadModel", num_hidden_layers=2))
    with pytest.raises(tl.InputError, match="shows 1 Transformer block, and the other has 2"):
        tl.check(reference, file, FEW, layers="hidden.*")
    check = tl.check(reference, file, FEW, layers="transformer.h.0")
    assert list(errors(check)) == ["transformer.h.0"]
    assert "left out" not in check.readings["candidate"]


def test_sound_inner_values_do_not_pass_for_a_wrong_output(tmp_path):
    model = small("BertModel", num_hidden_layers=1)
    module = Wrapper(model, lambda m, ids, mask: -m(ids, attention_mask=mask)[0])
    file = traced(tmp_path / "negated.onnx", module, TOKENS, ["last_hidden_state"])
    assert not tl.check(reading_text(model), file, FEW, require="cosine>=0.99").passed
    file = traced(tmp_path / "unnamed.onnx", module, TOKENS, ["output"])
    with pytest.raises(tl.InputError, match="only outputs"):
        tl.check(reading_text(model), file, FEW, require="cosine>=0.99")


def test_any_inner_value_can_be_chosen(bert):
    model, file = bert
    module = "encoder.layer.1.intermediate"
    expected = tl.capture(tl.subject(model, tokenizer=TOKENIZER, layers=module), FEW)[module]
    for pattern in (f"model.{module}", "/model/encoder/layer.1/intermediate/*/Gelu_output_0"):
        found = tl.capture(tl.subject(file, tokenizer=TOKENIZER, layers=pattern), FEW)
        (name,) = found
        np.testing.assert_allclose(found[name], expected, atol=1e-4)
    check = tl.check(reading_text(model), file, FEW, layers="encoder.layer.*.intermediate")
    assert len(errors(check)) == 3
    assert max(errors(check).values()) < 1e-5
    with pytest.raises(tl.InputError, match=r"nearest are: hidden\.3"):
        tl.capture(tl.subject(file, tokenizer=TOKENIZER, layers="hidden.33"), FEW)


def test_weights_in_a_file_of_their_own_are_read_where_they_lie(bert, tmp_path):
    """The folder is laid out as the hub's cache is, with links to blobs of other names."""
    model, blobs, folder = bert[0], tmp_path / "blobs", tmp_path / "snapshots/main"
    whole = onnx.load(exported(tmp_path / "whole.onnx", broken(model, 1), "last_hidden_state"))
    blobs.mkdir()
    folder.mkdir(parents=True)
    onnx.save(whole, folder / "model.onnx", save_as_external_data=True, location="weights")
    for number, path in enumerate(sorted(folder.iterdir())):
        path.symlink_to(path.rename(blobs / str(number)))
    before = set(tmp_path.rglob("*"))
    check = tl.check(reading_text(model), folder / "model.onnx", FEW)
    assert list(errors(check)) == hidden(4)
    assert check.culprit == "hidden.2"
    assert set(tmp_path.rglob("*")) == before


# Plain modules


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()

    def forward(self, x):
        return self.relu(x + self.relu(self.conv(x)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.relu = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(8, 5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return 9 * self.head(self.blocks(self.relu(self.norm(self.conv(x)))).mean(dim=(2, 3)))


@pytest.mark.parametrize("axes", [None, {"x": {}}], ids=["any batch", "batches of 5"])
def test_modules_pair_by_their_paths_and_a_folded_norm_is_left_out(tmp_path, axes):
    model, port = Network().eval(), Network().eval()
    port.blocks[1].conv.weight.data *= -4
    module = Wrapper(port, lambda m, x: m(x))
    file = traced(tmp_path / "model.onnx", module, {"x": IMAGES[:5]}, ["y"], axes)
    check, expected = tl.check(model, file, IMAGES), errors(tl.check(model, port, IMAGES))
    del expected["conv"], expected["norm"]
    assert errors(check) == pytest.approx(expected, abs=1e-5)
    assert check.culprit == "blocks.1"
    assert "conv, norm (not found in its graph)" in check.readings["candidate"]
    assert "model.conv" not in tl.capture(file, IMAGES)


@pytest.mark.slow
def test_static_quantisation_is_read_after_its_rounding(tmp_path):
    """It takes the ReLU out of the graph, and leaves the clipping to the rounding."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([{"x": IMAGES.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    model = Network().eval()
    file = traced(tmp_path / "model.onnx", model, {"x": IMAGES}, ["y"])
    quantize_static(file, tmp_path / "int8.onnx", Reader())
    found = errors(tl.check(model, tmp_path / "int8.onnx", IMAGES))
    assert {"relu", "blocks.0", "blocks.2"} <= found.keys()
    assert max(found.values()) < 0.1


def test_a_namesake_that_differs_while_the_outputs_agree_is_left_out(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)).requires_grad_(False)
    rescaled, x = copy.deepcopy(model), torch.randn(30, 6)
    for weights in rescaled[0].parameters():
        weights *= 4
    rescaled[2].weight /= 4
    check = tl.check(model, traced(tmp_path / "model.onnx", rescaled, {"x": x}, ["y"]), x)
    assert list(errors(check)) == ["2"]
    assert "0, 1 (unlike the other's" in check.readings["candidate"]


# Graphs that come from no module

X = np.random.default_rng(0).standard_normal((40, 6), dtype="f4")


def chain(path, *matrices):
    nodes, value = [], "x"
    for number, _ in enumerate(matrices):
        nodes.append(helper.make_node("MatMul", [value, f"w{number}"], [f"z{number}"]))
        value = "y" if number + 1 == len(matrices) else f"a{number}"
        nodes.append(helper.make_node("Sinh", [f"z{number}"], [value]))
    weights = [numpy_helper.from_array(w, f"w{number}") for number, w in enumerate(matrices)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 6]) for name in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    opset = helper.make_opsetid("", 17)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=9), path)
    return path


def test_two_files_pair_by_node(tmp_path):
    a, b, c = np.random.default_rng(1).standard_normal((3, 6, 6), dtype="f4") / 4
    check = tl.check(chain(tmp_path / "a.onnx", a, b, c), chain(tmp_path / "b.onnx", a, b.T, c), X)
    assert list(errors(check)) == ["z0", "a0", "z1", "a1", "z2"]
    assert check.culprit == "z1"


@pytest.mark.parametrize("moved", [False, True])
def test_outputs_come_from_the_graph_as_it_is_if_reading_layers_moves_them(
    tmp_path, monkeypatch, moved
):
    """This runtime stands for one whose fusions change the result."""
    runs = []

    class Session(onnxruntime.InferenceSession):
        def run(self, names, feed):
            as_it_is = len(self.get_outputs()) == 1
            runs.append(as_it_is)
            return [x + (moved and as_it_is) for x in super().run(names, feed)]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    half = np.eye(6, dtype="f4") / 2
    found = tl.capture(chain(tmp_path / "model.onnx", half, half), X)
    np.testing.assert_allclose(found["z0"], X / 2, atol=1e-6)
    np.testing.assert_allclose(found["logits"], np.sinh(np.sinh(X / 2) / 2) + moved, atol=1e-5)
    assert moved or sum(runs) == 1


@pytest.mark.slow
def test_the_hubs_export_of_minilm():
    original = "hf:sentence-transformers/all-MiniLM-L6-v2"
    check = tl.check(original, "hf:Xenova/all-MiniLM-L6-v2", TEXTS, require="cosine>=0.9999")
    assert check.passed
    assert list(errors(check)) == hidden(7)
    assert max(errors(check).values()) < 1e-5
    int8 = "hf:Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    found = errors(tl.check(original, int8, TEXTS))
    assert list(found) == hidden(7)
    assert all(1e-3 < error < 0.3 for error in found.values())
