"""A record stands in for its model."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import twinlens as tl
from tests.command import DATA, contents, twinlens
from tests.lens.check.models import TEXTS, damaged, rounded, saved, tiny
from tests.lens.sources.samples import TOKENIZER, VOCABULARY, save_images
from twinlens.lens.backends import factored
from twinlens.lens.records import writing

COLUMNS = ["value", "low", "high", "rows"]
TEMPLATE = "[CLS]{% for m in messages %}{{ m.content }} [SEP]{% endfor %}"
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(TEXTS, TEXTS[::-1], strict=True)
]
IDS = torch.randint(5, len(VOCABULARY), (48, 10), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = {"input_ids": IDS, "attention_mask": 1 * (torch.arange(10) > IDS[:, :1] % 4 - 1)}
LABELS = np.arange(len(TEXTS)) % 2


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    """So that tiny models take the routes of large ones."""
    monkeypatch.setattr(factored, "FEWEST_CLASSES", 10)
    monkeypatch.setattr(writing, "SAMPLE_POSITIONS", 100)
    monkeypatch.setattr(writing, "_SHARD_BYTES", 20_000)


def subject(model, **options):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    return tl.subject(model, tokenizer=tokenizer, **options)


def of_the_outputs(result):
    return result.table.query("component_a == 'logits'")[COLUMNS]


@pytest.mark.parametrize(
    ("family", "inputs", "options"),
    [
        ("LlamaForCausalLM", TEXTS + TEXTS[:5], {}),
        ("LlamaForCausalLM", CHATS, {}),
        ("LlamaForCausalLM", TEXTS[:9], {"generate": 4}),
        ("LlamaForCausalLM", LEFT_PADDED, {}),
        ("LlamaForCausalLM", [TEXTS[:20], TEXTS[20:]], {"pool": "mean"}),
        ("GPT2LMHeadModel", [IDS[:30], IDS[30:]], {"groups": np.arange(48) // 2}),
        ("BertForMaskedLM", TEXTS, {"seed": 3}),
        ("BertForSequenceClassification", TEXTS, {"labels": LABELS}),
        ("BertForSequenceClassification", list(zip(TEXTS, TEXTS[::-1], strict=True)), {}),
        ("BertForTokenClassification", TEXTS, {"pool": "words"}),
    ],
)
def test_a_check_against_it_gives_the_models_own_scores(tmp_path, family, inputs, options):
    model = tiny(family)
    other = subject(damaged(model, "few bits", 1))
    live = tl.check(subject(model), other, inputs, **options)
    folder = tl.record(subject(model), inputs, to=tmp_path, **options)
    kept = tl.check(folder, other, **{k: x for k, x in options.items() if k in ("seed", "pool")})
    np.testing.assert_allclose(of_the_outputs(kept), of_the_outputs(live), rtol=1e-4, atol=1e-7)
    assert list(kept.examples["text"]) == list(live.examples["text"])
    assert kept.culprit == (None if family == "BertForMaskedLM" else "hidden.2")
    assert tl.check(folder, subject(model), require="kl_divergence<=1e-9").passed


def test_layers_are_kept_for_a_sample_or_as_asked(tmp_path):
    model = tiny("LlamaForCausalLM")
    pair = subject(model), subject(rounded(model, 4))
    live = tl.compare(dict(zip("ab", pair, strict=True)), inputs=TEXTS, layers="hidden.2").table
    tl.record(pair[0], TEXTS, to=tmp_path / "all", layers="hidden.2")
    kept = tl.compare({"a": tmp_path / "all", "b": pair[1]}, layers="hidden.2").table
    np.testing.assert_allclose(kept[COLUMNS], live[COLUMNS], atol=1e-5)

    sampled = tl.record(pair[0], TEXTS, to=tmp_path / "sampled")
    found, whole = tl.capture(sampled), tl.capture(pair[0], TEXTS)
    assert len(set(found.groups)) == 12
    in_sample = np.isin(whole.groups, found.groups)
    np.testing.assert_allclose(found["hidden.3"], whole["hidden.3"][in_sample], atol=1e-5)
    both = tl.compare({"a": sampled, "b": tl.record(pair[1], TEXTS, to=tmp_path / "b")}).table
    assert list(both[COLUMNS].iloc[-1]) == pytest.approx(list(live[COLUMNS].iloc[-1]))


def test_a_token_takes_a_hidden_state_and_not_a_vocabulary(tmp_path):
    model = tiny("LlamaForCausalLM", vocab_size=5000)
    for count in (24, 48):
        tl.record(subject(model), IDS[:count], to=tmp_path / str(count))
    fewer, more = (sum(map(len, contents(tmp_path / name).values())) for name in ("24", "48"))
    assert (more - fewer) / IDS[24:].numel() < 4 * 32 + 40


def test_images_and_any_module(tmp_path):
    save_images(tmp_path / "images", 16)
    model = tiny("ViTForImageClassification")
    names = [tmp_path / name for name in "ab"]
    for each, name in zip((model, damaged(model, "few bits", 2)), names, strict=True):
        each.save_pretrained(name)
        hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(name)
    live = tl.check(*(f"hf:{name}" for name in names), tmp_path / "images")
    tl.record(f"hf:{names[0]}", tmp_path / "images", to=tmp_path / "record")
    shutil.rmtree(names[0]), shutil.rmtree(tmp_path / "images")
    kept = tl.check(tmp_path / "record", f"hf:{names[1]}")
    np.testing.assert_allclose(kept.table[COLUMNS], live.table[COLUMNS], atol=1e-6)
    assert kept.culprit == live.culprit == "hidden.3"
    assert kept.summary.splitlines()[-3:] == live.summary.splitlines()[-3:]  # the worst images

    torch.manual_seed(0)
    a, b = (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)) for _ in "ab")
    x = torch.randn(50, 3, 7, 6)
    tl.record(a, x, to=tmp_path / "record")
    assert not list((tmp_path / "record").rglob("*.png"))
    for pool in ("mean", "flatten", "last"):
        live = tl.compare({"a": a, "b": b}, inputs=x, pool=pool).table
        kept = tl.compare({"a": tmp_path / "record", "b": b}, pool=pool).table
        np.testing.assert_allclose(kept[COLUMNS], live[COLUMNS], atol=1e-6)


def with_a_rare_token(model, folder):
    """Inputs that have token 9 only once, outside a record's sample; and the example with it."""
    ids = IDS.masked_fill(IDS == 9, 10)
    outside = np.setdiff1d(np.arange(48), tl.capture(tl.record(model, ids, to=folder)).groups)[0]
    ids[outside, 4] = 9
    return ids, outside


def test_an_overflow_beyond_the_sample_still_names_its_layer(tmp_path):
    model = tiny("LlamaForCausalLM")
    ids, outside = with_a_rare_token(model, tmp_path)
    other = copy.deepcopy(model)
    other.model.embed_tokens.weight[9] = torch.inf
    result = tl.check(tl.record(model, ids, to=tmp_path), other)
    assert (result.passed, result.culprit) == (False, "hidden.0")
    with pytest.raises(tl.InputError, match=f"NaN or infinity on input {outside}"):
        tl.record(other, ids, to=tmp_path)
    assert tl.check(tmp_path, model, require="kl_divergence<=1e-9").passed


def test_damage_beyond_the_sample_does_not_pass_for_exact_layers(tmp_path):
    model = tiny("LlamaForCausalLM")
    ids, _ = with_a_rare_token(model, tmp_path)
    other = copy.deepcopy(model)
    other.model.embed_tokens.weight[9] *= -1
    required = ["relative_error<=0.001", "kl_divergence<=1"]
    result = tl.check(tl.record(model, ids, to=tmp_path), other, require=required)
    assert list(result.requirements["outcome"]) == ["unsettled", "holds"]


def test_a_path_that_is_no_model_is_named(tmp_path):
    model = tiny("LlamaForCausalLM")
    name, folder = saved(model, tmp_path / "model"), tl.record(model, IDS, to=tmp_path / "record")
    tl.check(folder, model).save(tmp_path / "report")
    for slip, message in [("recrod", "not exist"), ("model", "Write hf:"), ("report", "results")]:
        with pytest.raises(tl.InputError, match=message):
            tl.check(tmp_path / slip, name)
        with pytest.raises(tl.InputError, match=message):
            tl.record(tmp_path / slip, IDS, to=tmp_path / "other")


def test_a_template_that_has_changed_since_does_not_matter(tmp_path):
    model, dated = tiny("LlamaForCausalLM"), copy.deepcopy(TOKENIZER)
    dated.chat_template = "{{ strftime_now('%f')[-2:] | int * 'the ' }}" + TEMPLATE
    tl.record(tl.subject(model, tokenizer=dated), CHATS[:8], to=tmp_path)
    first, second = (tl.capture(tmp_path)["hidden.4"] for _ in range(2))
    assert np.array_equal(first, second)


def test_damage_to_any_file_is_refused(tmp_path):
    model = subject(tiny("LlamaForCausalLM"))
    tl.record(model, TEXTS[:20], to=tmp_path)
    for name, data in contents(tmp_path, "**/[!.]*").items():
        if name != "run.json":
            (tmp_path / name).write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
            with pytest.raises(tl.InputError, match=f"{name} is missing or damaged"):
                tl.check(tmp_path, model)
            (tmp_path / name).write_bytes(data)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(tl.InputError, match="Upgrade twinlens"):
        tl.check(tmp_path, model)


def test_what_a_record_cannot_do_is_said(tmp_path):
    model = subject(tiny("BertForSequenceClassification"))
    folder, other = tmp_path / "a", tl.record(model, TEXTS[:9], to=tmp_path / "b")
    tl.record(model, TEXTS, to=folder)
    short = copy.deepcopy(TOKENIZER)
    short.model_max_length = 6
    for call, message in [
        (lambda: tl.check(folder, model, TEXTS), "brings its own inputs"),
        (lambda: tl.check(folder, other), "recorded on different inputs"),
        (lambda: tl.check(tl.subject(folder, prefix="the "), model), "its prefix is settled"),
        (
            lambda: tl.compare({"a": folder, "b": tl.subject(model, tokenizer=short)}),
            "other tokens",
        ),
        (lambda: tl.load(folder), "holds a record"),
        (lambda: tl.record(np.ones((5, 2)), None, to=tmp_path / "c"), "Only a model"),
        (lambda: tl.check(folder, model).save(folder), "already holds a record"),
    ]:
        with pytest.raises(tl.InputError, match=message):
            call()


def test_the_first_format_of_a_record_opens(tmp_path):
    shutil.unpack_archive(DATA / "record-format-3.zip", tmp_path)
    result = tl.check(
        tmp_path / "record", f"hf:{tmp_path / 'model'}", require="kl_divergence<=1e-8"
    )
    assert (result.passed, len(result.examples)) == (True, 16)


@pytest.mark.heavy
@pytest.mark.slow
def test_the_commands_guard_a_release_without_the_reference(tmp_path):
    model = tiny("LlamaForCausalLM")
    names = saved(model, tmp_path / "a"), saved(damaged(model, "few bits", 1), tmp_path / "b")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    done = twinlens("record", names[0], "--inputs", "texts.txt", "--out", "kept", cwd=tmp_path)
    assert "twinlens check kept" in done.stdout
    shutil.rmtree(tmp_path / "a")
    required = ["--require", "kl_divergence<=1e-4"]
    done = twinlens("check", "kept", names[1], *required, status=3, cwd=tmp_path)
    assert "begins at hidden.2" in done.stdout
