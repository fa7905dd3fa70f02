"""The right value is what a model gives for one example alone, called as its library calls it."""

import copy
import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao import quantization

import twinlens as tl
from tests.lens.measures.cases import obvious_cka
from tests.lens.sources.samples import TOKENIZER, VOCABULARY, sentences

TEXTS = list(dict.fromkeys(sentences(24)))
OPENING = "nobody in the town never understood the old committee . "
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "vocab_size": len(VOCABULARY), "initializer_range": 0.3}
quantises = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def tiny(kind, seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(hf, kind)
    return kind(kind.config_class(**SIZES | settings)).eval().requires_grad_(False)


def reading(*models, **options):
    return {
        n: tl.subject(m, tokenizer=TOKENIZER, **options) for n, m in zip("ab", models, strict=True)
    }


def saved(model, folder, tokenizer=TOKENIZER):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def ids_of(text, **options):
    return TOKENIZER(text, return_tensors="pt", **options)["input_ids"]


def last_states(model, text, **options):
    return model(ids_of(text, **options), output_hidden_states=True).hidden_states[-1][0]


def value(subjects, measure, inputs, **options):
    return (
        tl.compare(subjects, measure, inputs=inputs, intervals=False, **options)
        .table["value"]
        .item()
    )


@pytest.mark.parametrize("batched", [False, True])
def test_a_pair_of_sentences_is_one_example(batched):
    model, pairs = tiny("BertForSequenceClassification"), list(zip(TEXTS, TEXTS[::-1], strict=True))
    inputs = [pairs[:9], pairs[9:]] if batched else pairs
    found = tl.capture(tl.subject(model, tokenizer=TOKENIZER, pool="first"), inputs)
    alone = [model(**TOKENIZER(*pair, return_tensors="pt")).logits for pair in pairs]
    np.testing.assert_allclose(found["logits"], torch.cat(alone), atol=1e-5)


def test_the_head_is_read_as_its_problem_type_says():
    kind, ids = "BertForSequenceClassification", torch.randint(5, 30, (40, 6))
    a, b = (tiny(kind, n, num_labels=5, problem_type="multi_label_classification") for n in (0, 1))
    same = (a(ids).logits > 0) == (b(ids).logits > 0)
    assert value({"a": a, "b": b}, "same_prediction", ids) == pytest.approx(same.float().mean())
    mixed = tl.compare({"a": a, "b": tiny(kind, num_labels=5)}, "same_prediction", inputs=ids)
    assert "yes or no" in mixed.table["note"][0]
    regressors = {n: tiny(kind, n, num_labels=1) for n in (0, 1)}
    assert tl.compare(regressors, inputs=ids).table["measure"].iloc[-1] == "concordance"


def test_a_decoder_is_run_on_the_targets_in_labels():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=40, **sizes)).eval()
    source, target = torch.randint(2, 40, (12, 7)), torch.randint(2, 40, (12, 5))
    target[::2, 3:] = -100
    batch = {"input_ids": source, "attention_mask": torch.ones_like(source), "labels": target}
    subject = tl.subject(model, layers="decoder.hidden.-1")
    expected = model(**batch).logits[target >= 0].detach()
    np.testing.assert_allclose(tl.capture(subject, [batch])["logits"], expected, atol=1e-4)


def test_a_start_token_that_a_text_has_is_not_added_again():
    subject = tl.subject(tiny("LlamaForCausalLM"), tokenizer=TOKENIZER)
    plain, marked = (tl.capture(subject, [start + t for t in TEXTS]) for start in ("", "[CLS] "))
    np.testing.assert_allclose(marked["logits"], plain["logits"], atol=1e-5)


def test_siglip_is_padded_to_the_length_that_it_was_trained_on():
    model, tokenizer = tiny("SiglipTextModel", max_position_embeddings=24), copy.copy(TOKENIZER)
    tokenizer.model_input_names = ["input_ids"]
    found = tl.capture(tl.subject(model, tokenizer=tokenizer, layers="head"), TEXTS)
    expected = model(ids_of(TEXTS, padding="max_length", max_length=24)).pooler_output
    np.testing.assert_allclose(found["head"], expected, atol=1e-5)


def test_the_virtual_tokens_of_prompt_tuning_have_no_rows():
    import peft

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    base = tiny("LlamaForCausalLM")
    tuned = peft.get_peft_model(copy.deepcopy(base), tuning).requires_grad_(False)
    same = [
        base(x).logits[0].argmax(1) == tuned(x).logits[0, 4:].argmax(1) for x in map(ids_of, TEXTS)
    ]
    found = value(reading(base, tuned), "same_prediction", TEXTS)
    assert found == pytest.approx(torch.cat(same).float().mean())


def test_an_adapter_goes_into_the_model_that_it_was_trained_in(tmp_path):
    import peft

    saved(tiny("BertForMaskedLM"), tmp_path / "base")
    lora = peft.LoraConfig(
        task_type="FEATURE_EXTRACTION", target_modules=["value"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(hf.AutoModel.from_pretrained(tmp_path / "base"), lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = torch.cat([last_states(tuned, text) for text in TEXTS]).detach()
    found = tl.capture(f"hf:{tmp_path}/adapter", TEXTS)
    np.testing.assert_allclose(found["hidden.1"], expected, atol=1e-5)


def test_offloaded_layers(tmp_path):
    saved(model := tiny("BertModel"), tmp_path)
    places = {"embeddings": "disk", "encoder": "cpu", "pooler": "disk"}
    offloaded = hf.AutoModel.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "o"
    )
    expected = torch.cat([last_states(model, text) for text in TEXTS])
    np.testing.assert_allclose(tl.capture(offloaded, TEXTS)["hidden.1"], expected, atol=1e-5)
    assert offloaded.embeddings.word_embeddings.weight.is_meta


def test_what_rests_on_missing_weights_gets_no_number(tmp_path):
    whole = saved(model := tiny("BertForSequenceClassification"), tmp_path / "whole")

    def without(part):
        name, path = saved(model, tmp_path / part), tmp_path / part / "model.safetensors"
        save_file(
            {k: x for k, x in load_file(path).items() if part not in k}, path, {"format": "pt"}
        )
        return tl.compare({"a": whole, "b": name}, inputs=TEXTS, layers="hidden.1").table

    with pytest.raises(tl.InputError, match=r"b lacks 2 of its weights.*hidden\.1 rests on them"):
        without("query")
    table = without("classifier")
    assert list(table["value"]) == pytest.approx([1, 1, np.nan], nan_ok=True)
    assert "b lacks 2 of its weights" in table["note"].iloc[-1]


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_an_attention_kernel_that_a_config_names_is_never_fetched(tmp_path, monkeypatch, key):
    name, path = saved(model := tiny("LlamaModel"), tmp_path), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: "someone/kernel"}))
    choose = hf.PreTrainedModel._check_and_adjust_attn_implementation

    def checked(self, attn_implementation, *others, **options):
        if "/" in str(attn_implementation):
            pytest.fail(f"{attn_implementation} would be downloaded and run")
        return choose(self, attn_implementation, *others, **options)

    monkeypatch.setattr(hf.PreTrainedModel, "_check_and_adjust_attn_implementation", checked)
    expected = torch.cat([last_states(model, text) for text in TEXTS])
    np.testing.assert_allclose(tl.capture(name, TEXTS)["hidden.1"], expected, atol=1e-5)


def test_masked_language_models_are_asked_about_the_same_masked_tokens():
    a = tiny("BertForMaskedLM", tie_word_embeddings=False)
    b = copy.deepcopy(a)
    b.bert.embeddings.word_embeddings.weight[TOKENIZER.mask_token_id] += torch.randn(16)
    captured, same = tl.capture(reading(a, b)["a"], TEXTS), []
    for number, ids in enumerate(map(ids_of, TEXTS)):
        asked = captured.scored[captured.groups == number]
        assert 1 <= asked[1:-1].sum() == asked.sum() <= 3
        ids[0, asked] = TOKENIZER.mask_token_id
        same.append((a(ids).logits.argmax(2) == b(ids).logits.argmax(2))[0, asked])
    table = tl.compare(reading(a, b), inputs=TEXTS, layers="hidden.1").table
    assert list(table["value"]) == pytest.approx([1, 1, np.concatenate(same).mean()])
    assert table["value"].iloc[-1] < 0.9
    no_mask = tl.compare({"a": a, "b": b}, "same_prediction", inputs=torch.randint(5, 30, (9, 6)))
    assert "masked tokens" in no_mask.table["note"][0]


@pytest.mark.parametrize("pool", [None, "mean", "words"])
@pytest.mark.parametrize(("prefix", "opening"), [("the clock ", ""), (None, OPENING)])
def test_an_opening_is_read_but_not_scored(prefix, opening, pool):
    models = [tiny("LlamaForCausalLM", seed) for seed in (0, 1)]
    subjects = reading(*models, prefix=prefix, pool=pool, layers="hidden.1")
    texts, before = [opening + text for text in TEXTS], prefix or opening
    start, end = 1 + len(before.split()), -1 if pool == "words" else None
    rows = [[last_states(model, before + text)[start:end] for text in TEXTS] for model in models]
    x, y = (torch.cat([z.mean(0, True) if pool == "mean" else z for z in own]) for own in rows)
    expected = obvious_cka(x.double().numpy(), y.double().numpy())
    assert value(subjects, "cka", texts) == pytest.approx(expected, abs=1e-5)

    captured = {name: tl.capture(each, texts) for name, each in subjects.items()}
    assert value(captured, "cka", None) == pytest.approx(expected, abs=1e-5)
    if pool is None:
        assert len(captured["a"]["hidden.1"]) == len(x) + start * len(texts)


@pytest.mark.parametrize(
    ("prefix", "opening", "drop_first"),
    [("the clock ", "", None), (None, OPENING, None), (None, "", True)],
)
def test_positions_are_counted_from_the_start_of_the_text(prefix, opening, drop_first):
    models, texts = [tiny("LlamaForCausalLM", n) for n in (0, 1)], [opening + t for t in TEXTS]
    subjects = reading(*models, prefix=prefix)
    result = tl.compare(subjects, "same_prediction", inputs=texts, drop_first=drop_first)
    assert len(result.disagreements) > 5
    for row in result.disagreements.itertuples():
        scores = models[0](ids_of((prefix or "") + row.input)).logits[0]
        assert VOCABULARY[scores[row.position + 2 * bool(prefix)].argmax()] == row.prediction_a


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shift", [0, 1], ids=["one tokeniser", "two"])
def test_models_with_different_limits_read_the_same_part_of_each_text(shift, streamed):
    long, words = tiny("BertModel"), VOCABULARY[:5] + list(np.roll(VOCABULARY[5:], shift))
    short, table = copy.deepcopy(long), long.embeddings.word_embeddings.weight
    short.embeddings.word_embeddings.weight[5:] = table[5:].roll(shift, 0)
    tokenizer = hf.BertTokenizer(vocab={w: n for n, w in enumerate(words)}, model_max_length=9)
    subjects = reading(long, long) | {"b": tl.subject(short, tokenizer=tokenizer)}
    inputs = iter([TEXTS[:9], TEXTS[9:]]) if streamed else TEXTS
    result = tl.compare(subjects, "cka", inputs=inputs, layers="hidden.1")
    assert result.table["value"].item() == pytest.approx(1)
    assert result.table["rows"].item() == len(TEXTS) * (1 if shift else 9)


def test_tokenisers_that_part_only_in_a_late_batch_are_not_taken_by_position():
    model, vocabulary = tiny("LlamaModel"), {w: n for n, w in enumerate(VOCABULARY)}
    lacking = hf.BertTokenizer(vocab={w.replace("clock", "##s"): n for w, n in vocabulary.items()})
    subjects = reading(model, model) | {"b": tl.subject(model, tokenizer=lacking)}
    batches = [[text for text in TEXTS if "clock" not in text], ["the clock", "the bridges"]]
    result = tl.compare(subjects, inputs=iter(batches), layers="hidden.1")
    assert result.table["rows"][0] == sum(map(len, batches))
    assert "the tokenisers differ" in result.readings["b"]


@quantises
@pytest.mark.parametrize("dynamic", [True, False])
def test_quantised_layers(dynamic):
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), quantization.DeQuantStub())
    x, model.qconfig = torch.randn(40, 8) * torch.rand(40, 1), quantization.default_qconfig
    if dynamic:
        small = quantization.quantize_dynamic(model.eval(), {nn.Linear})
    else:
        (observed := quantization.prepare(model.eval()))(x)
        small = quantization.convert(observed)
    alone = torch.cat([small(row[None]) for row in x])
    np.testing.assert_allclose(tl.capture(small, x)["1"], alone, atol=1e-6)


@quantises
def test_observers_are_not_recalibrated():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 4))
    model.qconfig, x = quantization.get_default_qat_qconfig("x86"), torch.randn(40, 8)
    (aware := quantization.prepare_qat(model))(x)
    frozen = copy.deepcopy(aware).apply(quantization.disable_observer)
    before = copy.deepcopy(aware.state_dict())
    np.testing.assert_allclose(
        tl.capture(aware, 4 * x)["logits"], frozen(4 * x).detach(), atol=1e-6
    )
    torch.testing.assert_close(aware.state_dict(), before, rtol=0, atol=0)


def test_caches_buffers_and_the_random_state_are_left_as_they_were():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.last = x + random.random() + torch.rand(()) + np.random.rand()  # noqa: NPY002
            return x @ self.cache.setdefault("turned", self.weight.T.clone())

    layer, own = Keeping(4, 4), torch.Generator()
    layer.cache, layer.calls = {}, nn.Buffer(torch.zeros(()))
    x = torch.randn(40, 4)
    loaders = [torch.utils.data.DataLoader(x, 10, True, generator=each) for each in (None, own)]

    def states():
        of_numpy = np.random.get_state()  # noqa: NPY002
        of_torch = [each.get_state().tolist() for each in (torch.default_generator, own)]
        return random.getstate(), of_numpy[1].tolist(), of_numpy[2], of_torch

    before = states()
    for loader in loaders:
        tl.compare({"a": nn.Sequential(layer)}, "cka", inputs=loader)
    assert states() == before
    assert (layer.cache, layer.calls, hasattr(layer, "last")) == ({}, 0, False)


def test_a_layer_that_sees_its_batch_sorted_by_length():
    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(40, 4)

        def forward(self, input_ids, attention_mask):
            order = attention_mask.sum(1).argsort(descending=True, stable=True)
            return self.embed(input_ids[order])[order.argsort(), 0]

    model, batch = Sorting(), dict(TOKENIZER(TEXTS, padding=True, return_tensors="pt"))
    batch["input_ids"] %= 40
    expected = model.embed(batch["input_ids"])[batch["attention_mask"] == 1].detach()
    np.testing.assert_allclose(tl.capture(model, [batch])["embed"], expected)


def test_a_model_that_rescales_its_weights_as_it_runs():
    config = hf.RwkvConfig(vocab_size=20, hidden_size=8, num_hidden_layers=2, rescale_every=1)
    model, ids = hf.RwkvForCausalLM(config).eval(), torch.randint(1, 20, (6, 5))
    twin = copy.deepcopy(model)
    found = tl.capture(model, ids)["logits"]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(found, twin(ids).logits.detach().flatten(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.__imul__(2),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", weight + 1),
    ],
)
def test_every_way_of_writing_to_weights_is_undone(write):
    model = nn.Sequential(nn.Linear(4, 4))
    model.register_forward_pre_hook(lambda *_: (write(model[0].weight), None)[1])
    before = model[0].weight.detach().clone()
    tl.capture(model, torch.randn(9, 4))
    assert torch.equal(model[0].weight, before)
