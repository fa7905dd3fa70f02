"""GGUF files whose weights are right, and whose metadata is not."""

import pytest

import twinlens as tl
from tests.lens.backends.gguf_files import (
    TEMPLATE,
    chats,
    quantised,
    texts,
    tiny_model,
    tiny_tokenizer,
    write_gguf,
)
from tests.lens.check.test_parity import differs_only_in, is_sound

pytestmark = pytest.mark.gguf
ROWS = (
    "tokenizer",
    "chat_template",
    "stop_tokens",
    "context_length",
    "positions",
    "outputs",
    "cache",
)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("sound") / "f16.gguf", model, half=True)


@pytest.mark.parametrize("kind", [None, "Q8_0", "Q4_0"])
def test_a_sound_file_has_no_row_that_differs(model, sound, kind):
    candidate = quantised(sound, kind) if kind else sound
    for reference in (tl.subject(model, tokenizer=tiny_tokenizer()), sound):
        is_sound(tl.check(reference, candidate, chats(4)), *ROWS)


@pytest.mark.parametrize(
    ("fault", "name", "saying"),
    [
        ({"pre": "llama-bpe"}, "tokenizer", "splits the text otherwise"),
        ({"add_bos": False}, "tokenizer", "start token"),
        ({"template": TEMPLATE.replace("<{{ m.role }}>", "<user>")}, "chat_template", "it writes"),
        ({"template": None}, "chat_template", "it has none"),
        ({"eos": 5}, "stop_tokens", "'<assistant>'"),
        ({"rope_base": 500.0}, "positions", "rope base is 500"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4}}, "positions", "rope scaling"),
    ],
)
def test_a_fault_is_named(model, sound, tmp_path, fault, name, saying):
    broken = write_gguf(tmp_path / "broken.gguf", model, half=True, **fault)
    record = tl.record(sound, texts(), to=tmp_path / "record")
    differs_only_in(name, tl.check(record, broken), saying)
    reference = tl.subject(model, tokenizer=tiny_tokenizer())
    differs_only_in(name, tl.check(reference, broken, texts()), saying)
