"""Chats, ONNX files, and a subject's own dtype and batch size."""

import copy
import json
import sys

import numpy as np
import pytest
import torch

import twinlens as tl
from tests.lens.check.models import TEXTS, saved, tiny
from tests.lens.sources.samples import TOKENIZER

CHATTY = copy.deepcopy(TOKENIZER)
CHATTY.eos_token = "[SEP]"
CHATTY.chat_template = (
    "[CLS] {% for m in messages %}{{ 'the' if m.role == 'user' else 'a' }} {{ m.content | trim }} "
    "[SEP] . {% endfor %}{{ 'a ' if add_generation_prompt }}"
)
CHATS = [
    [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, turns, strict=False)
    ]
    for turns in [TEXTS[:4], [TEXTS[4], "a"], ["the", " the bridge "]]
]
exports = pytest.mark.filterwarnings("ignore")


def ids_of(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def by_hand(model, chat):
    """The outputs at the positions that foretell the assistant's words, and its end of turn."""
    ids, written = ids_of("[CLS]"), []
    for turn in chat:
        ids += ids_of("the" if turn["role"] == "user" else "a")
        own = ids_of(f"{turn['content']} [SEP]")
        written += range(len(ids), len(ids) + len(own)) if turn["role"] == "assistant" else []
        ids += own + ids_of(".")
    return model(torch.tensor([ids])).logits[0, np.array(written) - 1], np.array(ids)[written]


def test_only_the_assistants_turns_are_scored_however_the_chats_come(tmp_path):
    model = tiny("LlamaForCausalLM")
    logits, labels = zip(*(by_hand(model, chat) for chat in CHATS), strict=True)
    files = {"bare.jsonl": CHATS, "named.jsonl": [{"id": 1, "messages": chat} for chat in CHATS]}
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    for inputs in (
        *files.values(),
        *(tmp_path / name for name in files),
        iter([CHATS[:2], CHATS[2:]]),
    ):
        found = tl.capture(tl.subject(model, tokenizer=CHATTY), inputs)
        np.testing.assert_allclose(found["logits"], torch.cat(logits), atol=1e-5)
        assert list(found.labels) == list(np.concatenate(labels))
        assert len(found["hidden.1"]) == len(found.labels)


def test_a_base_model_borrows_the_template_and_answers_are_readable():
    base, tuned = (tiny("LlamaForCausalLM", seed) for seed in (0, 1))
    subjects = {
        "base": tl.subject(base, tokenizer=TOKENIZER),
        "tuned": tl.subject(tuned, tokenizer=CHATTY),
    }
    result = tl.compare(subjects, "same_prediction", inputs=CHATS)
    assert "template of tuned" in result.readings["base"]
    for row in result.disagreements.itertuples():
        ids = ids_of(CHATTY.apply_chat_template(CHATS[row.example], tokenize=False))[
            : row.position + 1
        ]
        assert row.context.endswith(TOKENIZER.decode(ids[-5:]))
        assert row.prediction_a == TOKENIZER.decode(
            base(torch.tensor([ids])).logits[0, -1].argmax()
        )
    with pytest.raises(tl.InputError, match="no chat template"):
        tl.capture(subjects["base"], CHATS)
    with pytest.raises(tl.InputError, match="generate"):
        tl.capture(subjects["tuned"], [CHATS[0][:1]])
    with pytest.raises(tl.InputError, match="Input 1 is not a chat"):
        tl.capture(subjects["tuned"], [CHATS[0], [{"role": "user"}]])


def test_the_reference_writes_what_it_would_for_each_prompt_alone():
    model = tiny("LlamaForCausalLM", eos_token_id=3)
    subject, prompts = tl.subject(model, tokenizer=CHATTY), TEXTS[:4]
    result = tl.check(subject, subject, prompts, generate=5)
    for prompt, text in zip(prompts, result.examples["text"], strict=True):
        ids = torch.tensor([ids_of(f"[CLS] the {prompt} [SEP] . a")])
        own = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        assert (
            text == f"user: {prompt}\nassistant: {TOKENIZER.decode(own, skip_special_tokens=True)}"
        )
    assert result.table["rows"][0] <= 5 * len(prompts)


class Flat(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def exported(model, path, output, *, fixed=False):
    ids, names = torch.randint(5, 30, (2, 20)), ["input_ids", "attention_mask"]
    axes = None if fixed else {name: {0: "batch", 1: "position"} for name in names}
    mask = (torch.arange(20) < torch.tensor([[20], [9]])).long()
    options = {"input_names": names, "output_names": [output], "dynamic_axes": axes}
    torch.onnx.export(Flat(model).eval(), (ids, mask), path, dynamo=False, **options)
    return path


@exports
@pytest.mark.parametrize("fixed", [False, True])
def test_an_export_borrows_the_tokeniser_and_pairs_with_the_hidden_states(tmp_path, fixed):
    model = tiny("BertModel", num_hidden_layers=2)
    file = exported(model, tmp_path / "model.onnx", "last_hidden_state", fixed=fixed)
    result = tl.check(saved(model, tmp_path / "original"), file, TEXTS[:9])
    errors = result.table.query("measure == 'relative_error'")
    assert list(errors["component_b"]) == ["hidden.0", "hidden.1", "hidden.2"]
    assert errors["value"].max() < 1e-5
    assert "the reference's tokeniser" in result.readings["candidate"]
    every = tl.check(saved(model, tmp_path / "original"), file, TEXTS[:9], layers="hidden.*")
    assert every.table["value"].equals(result.table["value"])


@exports
def test_an_exported_masked_model_is_asked_the_same_questions(tmp_path):
    model = tiny("BertForMaskedLM", num_hidden_layers=1)
    file = exported(model, tmp_path / "model.onnx", "logits")
    result = tl.check(
        tl.subject(model, tokenizer=TOKENIZER), file, TEXTS, require="kl_divergence<=1e-8"
    )
    assert result.passed
    assert "masked tokens" in result.readings["candidate"]
    with pytest.raises(tl.InputError, match="no dtype"):
        tl.capture(tl.subject(file, dtype="bfloat16"), TEXTS)
    with pytest.raises(tl.InputError, match="no tokeniser"):
        tl.capture(file, TEXTS)


@pytest.mark.parametrize(
    ("ending", "library"),
    [("onnx", "onnxruntime"), pytest.param("gguf", "llama_cpp", marks=pytest.mark.gguf)],
)
def test_a_file_or_a_library_that_is_amiss_gets_its_fix(tmp_path, monkeypatch, ending, library):
    path = tmp_path / f"model.{ending}"
    with pytest.raises(tl.InputError, match="does not exist"):
        tl.capture(path, TEXTS)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(tl.InputError, match="damaged"):
        tl.capture(path, TEXTS)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(tl.InputError, match=rf"pip install \S+\[{ending}\]"):
        tl.capture(path, TEXTS)


def test_a_module_in_another_dtype_is_what_its_library_would_load(tmp_path):
    model = tiny("LlamaForCausalLM")
    name = saved(model, tmp_path)
    given, loaded = (tl.subject(x, dtype="bfloat16", tokenizer=TOKENIZER) for x in (model, name))
    assert tl.check(given, loaded, TEXTS[:9], require="kl_divergence<=0").passed
    assert 0 < tl.check(name, given, TEXTS[:9]).table["value"][0] < 0.01
    assert model.dtype == torch.float32
    for options, message in [({"dtype": "bf16"}, "bfloat16"), ({"device": "gpu"}, "Try 'cpu'")]:
        with pytest.raises(tl.InputError, match=message):
            tl.capture(tl.subject(name, **options), TEXTS)


def test_each_subject_has_its_own_batch_size():
    sizes, x = {7: [], 100: []}, np.random.default_rng(0).standard_normal((150, 4))

    def counting(size):
        return tl.subject(lambda batch: sizes[size].append(len(batch)) or batch, batch_size=size)

    result = tl.compare({str(size): counting(size) for size in sizes}, "relative_error", inputs=x)
    assert {size: max(own) for size, own in sizes.items()} == {7: 7, 100: 100}
    assert list(result.table["value"]) == [0, 0]
