"""A known model is not tried, is tokenised for once, and keeps its weights in their file."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf

import twinlens as tl
from tests.lens.check.models import TEXTS, rounded, saved, tiny
from tests.lens.sources.samples import TOKENIZER, VOCABULARY
from twinlens.lens.backends import factored
from twinlens.lens.backends.pytorch import known, mapped
from twinlens.lens.backends.pytorch.hugging_face import HuggingFaceBackend
from twinlens.lens.inputs import tokenising
from twinlens.lens.source import Shared
from twinlens.lens.sources import open_models

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": len(VOCABULARY), "initializer_range": 0.3}
OPTIONAL = {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4}
OPTIONAL |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "hidden_dim": 16}
OPTIONAL |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
OPTIONAL |= {"num_experts_per_tok": 2, "cls_token_id": 2, "sep_token_id": 3}
HEADS = ["", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
KNOWN = [(family, "ForCausalLM") for family in known.DECODERS] + [("llama", "")]
KNOWN += [(family, head) for family in known.ENCODERS for head in HEADS]


def of_family(family, head):
    usual = hf.AutoConfig.for_model(family).to_dict()
    config = hf.AutoConfig.for_model(
        family, **SIZES, **{k: x for k, x in OPTIONAL.items() if k in usual}
    )
    torch.manual_seed(0)
    return getattr(hf, f"AutoModel{head}").from_config(config).eval()


def described(model):
    source = tl.subject(model, tokenizer=TOKENIZER)
    (prepared,) = open_models.prepare(
        {"a": source}, {"": Shared(TEXTS, final_outputs=True)}
    ).values()
    info = prepared.models[0].info
    shapes = {n: (x.width, len(x.positions), x.per_token) for n, x in info.components.items()}
    return shapes, info.batching, info.random, list(info.bottleneck_layers)


@pytest.mark.parametrize(("family", "head"), KNOWN)
def test_what_a_known_model_declares_is_what_a_trial_finds(family, head, monkeypatch):
    model = of_family(family, head)
    with monkeypatch.context() as patch:
        patch.setattr(open_models, "infer", None)
        declared = described(model)
    monkeypatch.setattr(known, "hidden_states", lambda model: [])
    assert declared == described(model)


@pytest.mark.parametrize(
    ("family", "head"), [x for x in KNOWN if x[1] in ("ForCausalLM", "ForMaskedLM")]
)
def test_weights_in_their_file_give_the_float32_models_values(family, head, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_EASY_BYTES", 0)
    monkeypatch.setattr(factored, "FEWEST_CLASSES", 10)
    name = saved(of_family(family, head).bfloat16(), tmp_path)
    lean, whole = (
        tl.capture(tl.subject(name, dtype=dtype, tokenizer=TOKENIZER), TEXTS[:6])
        for dtype in (None, "float32")
    )
    assert list(lean) == list(whole)
    for layer, x in whole.items():
        np.testing.assert_allclose(lean[layer], x, atol=2e-5 if layer == "logits" else 1e-6)


def test_shards_of_mixed_precision_lose_no_digit(tmp_path):
    model = tiny("LlamaForCausalLM")
    model.model.layers[1].bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    named, given = (tl.subject(x, tokenizer=TOKENIZER) for x in (f"hf:{tmp_path}", model.float()))
    assert np.array_equal(*(tl.capture(x, TEXTS[:5])["logits"] for x in (named, given)))


def test_a_known_model_is_not_tried_for_its_outputs_alone(monkeypatch):
    monkeypatch.setattr(open_models, "infer", None)
    subject = tl.subject(tiny("LlamaForCausalLM"), tokenizer=TOKENIZER)
    result = tl.compare({"a": subject, "b": subject}, "kl_divergence", inputs=TEXTS)
    assert set(result.table["value"]) == {0}


def test_a_model_that_is_changed_in_any_part_is_tried(monkeypatch):
    tried = []
    real = open_models.infer
    monkeypatch.setattr(open_models, "infer", lambda *given: tried.append(1) or real(*given))
    hooked, pruned = tiny("LlamaForCausalLM"), tiny("LlamaForCausalLM")
    hooked.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x - x.mean(0))
    del pruned.model.layers[-1]
    assert described(hooked)[1] == "alone"
    assert list(described(pruned)[0])[-2] == "hidden.3"
    assert len(tried) == 2


def test_each_text_is_tokenised_once_and_run_once_for_each_model(monkeypatch):
    texts, examples = Counter(), []
    tokenised, run = tokenising.tokenised, HuggingFaceBackend.run
    monkeypatch.setattr(
        tokenising, "tokenised", lambda *given: texts.update(given[2]) or tokenised(*given)
    )
    monkeypatch.setattr(
        HuggingFaceBackend, "run", lambda *given: examples.extend(given[1].examples) or run(*given)
    )
    tl.check(*(tl.subject(tiny("LlamaForCausalLM"), tokenizer=TOKENIZER) for _ in "ab"), TEXTS)
    assert {texts[text] for text in TEXTS} == {2}
    runs = Counter(examples)
    assert {runs[number] for number in range(3, len(TEXTS))} == {2}
    assert runs.total() <= 2 * len(TEXTS) + 12  # parity tries a few examples


@pytest.mark.parametrize("fewest_classes", [10, 10**6], ids=["factored", "whole"])
def test_named_models_take_turns_and_give_the_same_scores(tmp_path, monkeypatch, fewest_classes):
    monkeypatch.setattr(factored, "FEWEST_CLASSES", fewest_classes)
    models = {name: tiny("LlamaForCausalLM", seed).bfloat16() for seed, name in enumerate("abc")}
    named = {name: saved(model, tmp_path / name) for name, model in models.items()}
    given = {name: tl.subject(f"hf:{tmp_path / name}", dtype="float32") for name in models}
    raised, most = set(), []
    hold, release = mapped.MappedWeights.hold, mapped.MappedWeights.release
    monkeypatch.setattr(
        mapped.MappedWeights, "hold", lambda x: (raised.add(x), most.append(len(raised)), hold(x))
    )
    monkeypatch.setattr(mapped.MappedWeights, "release", lambda x: (raised.discard(x), release(x)))
    measures = ["cka", "kl_divergence", "same_prediction"]
    in_turn = tl.compare(named, measures, inputs=TEXTS).table
    assert max(most) == 1
    together = tl.compare(given, measures, inputs=iter([TEXTS])).table
    np.testing.assert_allclose(in_turn[["value", "low"]], together[["value", "low"]], atol=1e-5)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_too_small_a_budget_is_refused_before_any_weight_is_loaded(tmp_path, monkeypatch, dtype):
    name = saved(tiny("BertModel", max_position_embeddings=20_000).bfloat16(), tmp_path)
    monkeypatch.setattr(hf.BertModel, "from_pretrained", None)
    with pytest.raises(tl.InputError, match=r"needs at least 3\.\d MB, and the budget is 2 MB"):
        tl.check(tl.subject(name, dtype=dtype), name, TEXTS, memory="2MB")


def test_gradients_and_edits_reach_through_weights_in_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_EASY_BYTES", 0)
    model = tiny("LlamaForCausalLM").bfloat16()
    names = saved(model, tmp_path / "a"), saved(rounded(model, 4), tmp_path / "b")
    lean, whole = (
        tl.compare(
            {name: tl.subject(name, dtype=dtype, layers="hidden.2") for name in names},
            ["fisher_cka", "patching"],
            inputs=TEXTS[:20],
        ).table["value"]
        for dtype in (None, "float32")
    )
    assert list(lean) == pytest.approx(list(whole), abs=1e-5)


def test_a_head_that_is_not_as_its_config_says_keeps_its_own_logits(monkeypatch):
    monkeypatch.setattr(factored, "FEWEST_CLASSES", 10)
    model = tiny("LlamaForCausalLM")
    model.config.logit_scale = 3.0  # which Llama ignores
    ids = torch.randint(5, 40, (4, 9))
    np.testing.assert_allclose(
        tl.capture(model, ids)["logits"], model(ids).logits.flatten(0, 1), atol=1e-5
    )


def test_a_check_covers_what_follows_the_last_hidden_state():
    settings = {"image_size": 8, "patch_size": 4}
    for family, part in [
        ("ViTModel", "layernorm"),
        ("CLIPVisionModelWithProjection", "visual_projection"),
    ]:
        model = tiny(family, **settings)
        other, images = copy.deepcopy(model), torch.randn(12, 3, 8, 8)
        assert tl.check(model, other, images, require="cosine>=0.9999").passed
        other.get_submodule(part).weight.mul_(torch.rand(32))
        assert tl.check(model, other, images, require="cosine>=0.9999").passed is False


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_a_compressed_tensors_model_is_checked_and_left_as_it_was(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny("LlamaForCausalLM", hidden_size=128, intermediate_size=128)
    packed = copy.deepcopy(model)
    scheme = QuantizationConfig(config_groups={"W8A16": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(packed, scheme)
    for layer in packed.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data = layer.weight.abs().amax(1, keepdim=True) / 127
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    name = saved(packed, tmp_path)
    compressor.update_config(tmp_path)

    given = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    before, reference = list(given.state_dict()), tl.subject(model, tokenizer=TOKENIZER)
    assert any("weight_packed" in key for key in before)
    for candidate in (name, given):
        assert tl.check(reference, candidate, TEXTS, require="kl_divergence<=0.05").passed
    assert list(given.state_dict()) == before
    ids = torch.randint(5, 40, (2, 6))
    np.testing.assert_allclose(given(ids).logits.detach(), model(ids).logits, atol=1)


def test_a_bitsandbytes_model_takes_a_device_but_no_dtype():
    model = tiny("LlamaForCausalLM")
    model.is_quantized, model.quantization_method = True, "bitsandbytes"  # as transformers marks it
    ids = torch.randint(5, 40, (4, 9))
    assert len(tl.capture(tl.subject(model, device="cpu"), ids)["logits"]) == 36
    with pytest.raises(tl.InputError, match="quantised, so it takes no dtype"):
        tl.capture(tl.subject(model, dtype="float16"), ids)


def test_a_checkpoint_that_lacks_a_weight_is_not_taken_as_known(tmp_path):
    name = saved(tiny("LlamaForCausalLM").bfloat16(), tmp_path)
    state = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    del state["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file({key: x.clone() for key, x in state.items()}, path)
    with pytest.raises(tl.InputError, match=r"lacks 1 of its weights.*hidden\.2 rests"):
        tl.capture(name, TEXTS)
