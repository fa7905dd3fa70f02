"""Families of transformers, tiny and untrained, against a forward pass of one example at a time."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import twinlens as tl
from tests.lens.sources.samples import TOKENIZER, sentences

TEXTS = sentences(10)
RNG = np.random.default_rng(0)
IMAGES = [Image.fromarray(RNG.integers(0, 255, (32, 32, 3), dtype=np.uint8)) for _ in range(5)]

WORDS = {"vocab_size": len(TOKENIZER), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WEIGHTS = SIZES | {"intermediate_size": 16, "initializer_range": 0.3}
TEXT = WEIGHTS | WORDS
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
VISION = WEIGHTS | {"image_size": 32, "patch_size": 8}
TWO_STACKS = {"d_model": 16, "init_std": 0.3} | {
    f"{stack}_{size}": value
    for stack in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
TRANSLATING = TWO_STACKS | WORDS | {"decoder_start_token_id": 2}
T5 = WORDS | {"d_model": 16, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
RESNET = transformers.ResNetConfig(embedding_size=8, out_features=["stage2"], **STAGES)
TOWERS = {"text_config": TEXT, "vision_config": VISION}

ON_TEXTS = {
    "ALBERT": ("AlbertForMaskedLM", TEXT | {"embedding_size": 8}),
    "BART": ("BartForConditionalGeneration", TRANSLATING),
    "BERT": ("BertForMaskedLM", TEXT),
    "BLOOM": ("BloomForCausalLM", SIZES | WORDS),
    "CLIP": ("CLIPModel", TOWERS),
    "ConvBERT": ("ConvBertModel", TEXT | {"embedding_size": 16}),
    "DeBERTa": ("DebertaV2ForMaskedLM", TEXT),
    "DistilBERT": ("DistilBertForMaskedLM", SIZES | WORDS | {"hidden_dim": 16}),
    "ELECTRA": ("ElectraForPreTraining", TEXT | {"embedding_size": 16}),
    "Falcon": ("FalconForCausalLM", SIZES | WORDS),
    "FNet": ("FNetModel", TEXT),
    "Gemma 2": ("Gemma2ForCausalLM", GROUPED),
    "GPT-2": ("GPT2LMHeadModel", SIZES | WORDS),
    "GPT-J": ("GPTJForCausalLM", SIZES | WORDS | {"rotary_dim": 4}),
    "GPT-NeoX": ("GPTNeoXForCausalLM", TEXT),
    "Llama": ("LlamaForCausalLM", TEXT | {"pad_token_id": -1}),
    "Mamba": ("MambaForCausalLM", WORDS | {"hidden_size": 16, "num_hidden_layers": 2}),
    "Marian": ("MarianMTModel", TRANSLATING),
    "mBART": ("MBartForConditionalGeneration", TWO_STACKS | WORDS),
    "Mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 4}),
    "Mixtral": ("MixtralForCausalLM", GROUPED),
    "ModernBERT": ("ModernBertForMaskedLM", TEXT | {"cls_token_id": 2, "sep_token_id": 3}),
    "MPNet": ("MPNetModel", TEXT),
    "OPT": ("OPTForCausalLM", SIZES | WORDS | {"ffn_dim": 16, "word_embed_proj_dim": 16}),
    "Phi-3": ("Phi3ForCausalLM", GROUPED),
    "Qwen3": ("Qwen3ForCausalLM", GROUPED),
    "RoBERTa": ("RobertaForSequenceClassification", TEXT),
    "T5": ("T5ForConditionalGeneration", T5),
    "XLNet": ("XLNetLMHeadModel", WORDS | {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8}),
}
ON_IMAGES = {
    "BEiT": ("BeitModel", VISION),
    "CLIP": ("CLIPModel", TOWERS),
    "ConvNeXt": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}),
    "DETR": ("DetrForObjectDetection", TWO_STACKS | {"backbone_config": RESNET, "num_queries": 5}),
    "DINOv2": ("Dinov2Model", VISION),
    "ResNet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}),
    "SegFormer": ("SegformerModel", {"hidden_sizes": [8, 8, 10, 16], "sr_ratios": [1] * 4}),
    "SigLIP": ("SiglipModel", TOWERS),
    "Swin": (
        "SwinModel",
        {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    ),
    "ViT": ("ViTForImageClassification", VISION),
}
REFUSED = {
    "Whisper": ("WhisperModel", TRANSLATING, "does not read text"),
    "Wav2Vec2": ("Wav2Vec2Model", WEIGHTS | {"conv_dim": [8] * 7}, "does not read text"),
}
QUICK = {"CLIP", "ConvBERT", "ELECTRA", "Llama", "mBART", "XLNet"}


def marked(families):
    return [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in families
    ]


def saved(folder, kind, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return kind.from_pretrained(folder).requires_grad_(False)


def states(output):
    found = {}
    for key, prefix in (("", "hidden"), ("encoder_", "hidden"), ("decoder_", "decoder.hidden")):
        for number, state in enumerate(output.get(f"{key}hidden_states") or ()):
            found[f"{prefix}.{number}"] = state[0]
    return found


@pytest.mark.parametrize("family", marked(ON_TEXTS))
def test_a_row_for_each_token(tmp_path, family):
    model, alone = saved(tmp_path, *ON_TEXTS[family]), []
    for text in TEXTS:
        ids = TOKENIZER(text, return_tensors="pt")["input_ids"]
        written = {"labels": ids} if model.config.is_encoder_decoder else {}
        output = getattr(model, "text_model", model)(ids, output_hidden_states=True, **written)
        alone.append(states(output))
        if "logits" in output and family != "XLNet":
            scores = output["logits"][0]
            of_the_text = family == "RoBERTa"
            alone[-1]["logits"] = scores.expand(ids.shape[1], -1) if of_the_text else scores
    found = tl.capture(f"hf:{tmp_path}", TEXTS)
    if "MaskedLM" in type(model).__name__ or family == "RoBERTa":  # only some of the logits count
        assert np.array_equal(found.pop("scored"), found.scored)
    assert list(found) == list(alone[0])
    if "MaskedLM" in type(model).__name__:
        for number, text in enumerate(TEXTS):
            ids = TOKENIZER(text, return_tensors="pt")["input_ids"]
            ids[0, found.scored[found.groups == number]] = TOKENIZER.mask_token_id
            alone[number]["logits"] = model(ids).logits[0]
    for name, rows in found.items():
        expected = torch.cat([each[name] for each in alone]).reshape(len(rows), -1)
        np.testing.assert_allclose(rows, expected, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("family", marked(ON_IMAGES))
def test_a_row_for_each_image(tmp_path, family):
    model, alone = saved(tmp_path, *ON_IMAGES[family]), []
    for image in IMAGES:
        pixels = AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
        output = getattr(model, "vision_model", model)(**pixels, output_hidden_states=True)
        alone.append({n: x.mean((1, 2) if x.ndim == 3 else 0) for n, x in states(output).items()})
        if "Classification" in type(model).__name__:
            alone[-1]["logits"] = output["logits"][0]
    found = tl.capture(f"hf:{tmp_path}", IMAGES)
    assert list(found) == list(alone[0])
    for name, rows in found.items():
        np.testing.assert_allclose(rows, [each[name] for each in alone], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("family", marked(REFUSED))
def test_a_family_that_cannot_take_the_inputs_says_why(tmp_path, family):
    kind, settings, reason = REFUSED[family]
    saved(tmp_path, kind, settings)
    with pytest.raises(tl.InputError, match=reason):
        tl.capture(f"hf:{tmp_path}", TEXTS)


def test_the_docs_list_these_families():
    page = (Path(__file__).parents[3] / "docs" / "reading.md").read_text()
    for heading, families in {"texts": ON_TEXTS, "images": ON_IMAGES}.items():
        assert re.search(rf"\| Match, on {heading} \| (.*) \|", page)[1].split(", ") == [*families]
