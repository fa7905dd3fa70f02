"""Hugging Face models: small ones of real architectures, saved to folders, and the hub's GPT-2s."""

import copy
import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import twinlens as tl
from tests.lens.sources.samples import TOKENIZER, VOCABULARY, sentences

TEXTS = sentences(40)
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(kind, shift=0, **settings):
        folder, ordered = tmp_path_factory.mktemp("model"), VOCABULARY[:5] + VOCABULARY[5 + shift :]
        sizes = {"d_model": 16, "d_ff": 16, "num_layers": 1} if "T5" in kind.__name__ else SMALL
        kind(
            kind.config_class(vocab_size=len(VOCABULARY), **sizes, **settings)
        ).half().save_pretrained(folder)
        vocabulary = {word: number for number, word in enumerate(ordered)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        return f"hf:{folder}"

    return save


def one_at_a_time(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        runs = [
            model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
            for text in texts
        ]
    states = zip(*(run.hidden_states for run in runs), strict=True)
    found = {f"hidden.{number}": torch.cat(each, dim=1)[0] for number, each in enumerate(states)}
    return found | {"logits": torch.cat([run.logits[0] for run in runs])}


@pytest.mark.slow
def test_gpt2s_score_as_they_do_one_unpadded_sentence_at_a_time():
    names = {"small": "distilbert/distilgpt2", "big": "openai-community/gpt2"}
    options = {
        "measures": ["cka", "same_prediction"],
        "intervals": False,
        "drop_first": False,
        "layers": ["hidden.2", "hidden.5"],
    }
    models = {key: f"hf:{name}@main" for key, name in names.items()}
    result = tl.compare(models, inputs=TEXTS[:12], **options)
    expected = tl.compare(
        {key: one_at_a_time(name, TEXTS[:12]) for key, name in names.items()}, **options
    )
    assert list(result.table["value"]) == pytest.approx(list(expected.table["value"]), abs=1e-4)
    assert set(result.disagreements["input"]) <= set(TEXTS)

    options["drop_first"] = None
    settled = tl.compare(models, inputs=TEXTS[:12], **options).table
    assert settled["value"][2] < 0.9 < 0.99 < result.table["value"][2]
    assert settled["rows"][0] == result.table["rows"][0] - 12
    pooled = tl.compare(models, inputs=TEXTS, pool="mean", **options)
    assert "without the first position" in pooled.readings["big"]


def test_left_padding_does_not_shift_a_models_positions():
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
    )
    ids = torch.tensor([[1, 2, 3, 4], [0, 0, 5, 6]])
    together = tl.capture(model, [{"input_ids": ids, "attention_mask": (ids > 0).long()}])
    alone = tl.capture(model, [ids[:1], ids[1:, 2:]])
    assert list(together) == ["hidden.0", "hidden.1", "logits"]
    for name in together:
        np.testing.assert_allclose(together[name], alone[name], atol=1e-6)


def test_a_classifier_has_a_row_for_each_token_and_a_prediction_for_each_text(saved):
    kind, classes = transformers.BertForSequenceClassification, {0: "bad", 1: "good"}
    models = {name: saved(kind, id2label=classes, initializer_range=0.5) for name in "ab"}
    labels = ["good", "bad"] * 20
    table = tl.compare(models, ["cka", "accuracy_gap"], inputs=TEXTS, labels=labels).table
    assert table["rows"].iloc[0] == sum(len(text.split()) + 2 for text in TEXTS)
    captured = [tl.capture(model, TEXTS) for model in models.values()]
    assert captured[0]["hidden.1"].dtype == np.float32
    a, b = (np.mean(c["logits"][c.scored].argmax(axis=1) == [1, 0] * 20) for c in captured)
    assert tuple(table[["rows", "value"]].iloc[-1]) == (40, pytest.approx(abs(a - b)))

    models["b"] = saved(kind, id2label={0: "cat", 1: "dog"})
    assert "such as 'bad' and 'cat'" in tl.compare(models, inputs=TEXTS).table["note"].iloc[-1]


def test_different_tokenisers_are_pooled_and_their_outputs_left_alone(saved):
    models = {
        "a": saved(transformers.BertForMaskedLM),
        "b": saved(transformers.BertForMaskedLM, shift=3),
    }
    result = tl.compare(models, inputs=TEXTS)
    assert "because the tokenisers differ" in result.readings["a"]
    assert result.table["rows"].iloc[0] == 40
    assert "different classes" in result.table["note"].iloc[-1]


def test_an_encoder_decoder_other_modules_and_long_texts(saved):
    t5 = tl.subject(
        saved(transformers.T5ForConditionalGeneration),
        layers=["decoder.hidden.*", "encoder.block.0"],
    )
    assert list(tl.capture(t5, TEXTS)) == [
        "encoder.block.0",
        "decoder.hidden.0",
        "decoder.hidden.1",
        "logits",
    ]
    short = saved(transformers.BertModel, max_position_embeddings=6)
    with pytest.warns(tl.ScoreWarning, match="1 of the 2 texts are longer than the 6 tokens"):
        assert len(tl.capture(short, ["the", TEXTS[0]])["hidden.0"]) == 3 + 6


def test_remote_code_is_never_run_and_an_unknown_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(tl.InputError, match="never runs"):
        tl.capture(f"hf:{tmp_path}", TEXTS)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(tl.InputError, match=r"Cannot load the model of .*absent"):
        tl.capture(f"hf:{tmp_path}/absent", TEXTS)


def test_models_with_habits_of_their_own(saved):
    unpadded = saved(transformers.GPT2ForSequenceClassification, bos_token_id=0, eos_token_id=0)
    assert tl.capture(unpadded, TEXTS).scored.sum() == 40
    roberta = saved(transformers.RobertaModel, max_position_embeddings=8)
    with pytest.warns(tl.ScoreWarning, match="longer than the 6 tokens"):
        tl.capture(roberta, TEXTS)
    causal = saved(transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=0)
    mixed = tl.compare({"a": causal, "b": saved(transformers.BertForMaskedLM)}, inputs=TEXTS)
    assert "the next token" in mixed.table["note"].iloc[-1]


def llama():
    settings = transformers.LlamaConfig(vocab_size=len(VOCABULARY), initializer_range=0.3, **SMALL)
    return transformers.LlamaForCausalLM(settings)


def reading_text(**models):
    return {name: tl.subject(model, tokenizer=TOKENIZER) for name, model in models.items()}


def test_a_vocabulary_padded_with_unused_rows_and_a_model_that_can_still_be_saved():
    padded = copy.deepcopy(base := llama())
    padded.resize_token_embeddings(len(VOCABULARY) + 7, mean_resizing=False)
    result = tl.compare(reading_text(base=base, padded=padded), "same_prediction", inputs=TEXTS)
    assert result.table["value"][0] == 1
    assert "left out: 7 outputs that no token has" in result.readings["padded"]
    assert not any(module._forward_hooks for module in base.modules())
    torch.save(base, io.BytesIO())


def test_a_layer_that_is_split_into_heads():
    sizes = {"vocab_size": len(VOCABULARY), "num_key_value_heads": 2, "head_dim": 8} | SMALL
    model, seen = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes)), []
    name = "model.layers.1.self_attn.q_norm"
    found = tl.capture(tl.subject(model, layers="**.q_norm", tokenizer=TOKENIZER), TEXTS)
    model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2][0].detach()))
    for text in TEXTS:
        model(TOKENIZER(text, return_tensors="pt")["input_ids"])
    np.testing.assert_allclose(found[name], torch.cat(seen).flatten(1), atol=1e-5)


@pytest.mark.slow
def test_a_peft_adapter_beside_its_base(saved, tmp_path):
    import peft

    name = saved(transformers.LlamaForCausalLM, initializer_range=0.3)
    base = transformers.AutoModelForCausalLM.from_pretrained(name[3:], dtype=torch.float32)
    lora = peft.LoraConfig(
        target_modules=["v_proj"], layers_to_transform=1, init_lora_weights=False
    )
    tuned = peft.get_peft_model(base, lora)
    tuned.save_pretrained(tmp_path)
    with pytest.raises(tl.InputError, match="both would run with it"):
        tl.compare({"base": base, "tuned": tuned}, inputs=TEXTS)

    merged = copy.deepcopy(tuned).merge_and_unload()
    expected, *others = (
        tl.compare({"a": name, "b": each}, "cka", inputs=TEXTS, components="matching").table[
            "value"
        ]
        for each in (merged, tuned, f"hf:{tmp_path}")
    )
    assert expected[2] < 0.999 < expected[1]
    for values in others:
        assert list(values) == pytest.approx(list(expected), abs=1e-5)


def test_sixteen_bit_pictures_keep_their_range(tmp_path):
    settings = transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
    transformers.ViTModel(settings).save_pretrained(tmp_path)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    greys = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    (folder := tmp_path / "deep").mkdir()
    for number, grey in enumerate(greys.astype(np.uint16) * 257):
        Image.fromarray(grey).save(folder / f"{number}.{'png' if number % 2 else 'tif'}")
    plain = tl.capture(f"hf:{tmp_path}", list(map(Image.fromarray, greys)))
    np.testing.assert_allclose(tl.capture(f"hf:{tmp_path}", folder)["hidden.1"], plain["hidden.1"])
    with pytest.raises(tl.InputError, match="which are black and white"):
        tl.capture(f"hf:{tmp_path}", list(map(Image.fromarray, greys / np.float32(255))))
