"""A GGUF file's own tokeniser and template, against those of transformers."""

import gguf
import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import twinlens as tl
from tests.lens.backends.gguf_files import (
    START,
    TEMPLATE,
    WORDS,
    chats,
    texts,
    tiny_model,
    tiny_tokenizer,
    write_gguf,
)

pytestmark = pytest.mark.gguf
CHAT, TOOLS = chats()[0], [{"type": "function", "function": {"name": "é<b>"}}]
PIECES = st.sampled_from([*WORDS, " ", "  ", "\n", ".", "中", "🙂", "<s>", "<|im_end|>", "\0"])


def tokenizer_in(path):
    from twinlens.lens.backends.llama.header import Header
    from twinlens.lens.backends.llama.tokenizer import GgufTokenizer

    return GgufTokenizer(Header.of([path]))


def written(folder, **faults):
    return tokenizer_in(write_gguf(folder / "m.gguf", tiny_model(vocab_size=400), **faults))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return written(tmp_path_factory.mktemp("gguf"))


@settings(max_examples=200)
@given(st.lists(PIECES, max_size=12).map("".join), st.booleans(), st.integers(2, 30))
def test_a_sound_file_tokenises_as_its_original(sound, text, special, most):
    options = {"add_special_tokens": special, "truncation": True, "max_length": most}
    options |= {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    ours, theirs = sound([text], **options), tiny_tokenizer()([text], **options)
    assert ours == {key: theirs[key] for key in ours}
    for skip in False, True:
        ids, how = ours["input_ids"][0], {"skip_special_tokens": skip}
        assert sound.decode(ids, **how) == tiny_tokenizer().decode(ids, **how)


def test_its_vocabulary_leaves_out_the_filler(sound):
    assert sound.get_vocab() == tiny_tokenizer().get_vocab()
    assert (len(sound), sound.rows) == (len(tiny_tokenizer()), 400)
    assert sound.added_tokens_decoder.keys() == tiny_tokenizer().added_tokens_decoder.keys()


def test_its_faults_are_its_own(sound, tmp_path):
    assert written(tmp_path, pre="llama-bpe")("a 1987") != sound("a 1987")
    assert written(tmp_path, add_bos=False)("a")["input_ids"] == sound("a")["input_ids"][1:]
    assert written(tmp_path, eos=5).eos_token_id == 5
    assert written(tmp_path, template=None).chat_template is None


def test_compare_lends_it_no_tokeniser(tmp_path):
    model = tiny_model()
    subjects = {
        "original": tl.subject(model, tokenizer=tiny_tokenizer()),
        "file": write_gguf(tmp_path / "m.gguf", model, pre="llama-bpe"),
    }
    result = tl.compare(subjects, "relative_error", inputs=texts(), layers="hidden.0", pool="mean")
    assert result.table["value"][0] > 0.01


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_a_chat_has_one_start_token_whether_or_not_its_template_writes_it(tmp_path, template):
    options = {"tools": TOOLS, "add_generation_prompt": True}
    ids = written(tmp_path, template=template).apply_chat_template(CHAT, **options)["input_ids"]
    assert ids == tiny_tokenizer().apply_chat_template(CHAT, **options)["input_ids"]
    assert ids.count(START) == 1


def test_templates_take_variables_are_chosen_by_tools_and_stay_in_the_sandbox(tmp_path):
    templates = {"default": "{{ year }}", "tool_use": "with tools"}
    named = [{"name": name, "template": text} for name, text in templates.items()]
    tokenizer = written(tmp_path, template=named, add_bos=False)
    render = lambda **x: tokenizer.apply_chat_template(CHAT, tokenize=False, **x)  # noqa: E731
    assert render(year=1999) == "1999"
    assert render(tools=TOOLS) == "with tools"
    with pytest.raises(jinja2.exceptions.SecurityError):
        render(chat_template="{{ messages.__class__.__mro__ }}")


def test_sentencepiece_has_offsets_though_it_adds_a_space(tmp_path):
    file, kinds = gguf.GGUFWriter(tmp_path / "m.gguf", "llama"), gguf.TokenType
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"]
    file.add_tokenizer_model("llama")
    file.add_token_list(names)
    file.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[1] * 4])
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.close()
    tokenizer, text = tokenizer_in(tmp_path / "m.gguf"), "ab aé</s>b"
    found = tokenizer(text, return_offsets_mapping=True)
    parts = [text[start:end] for start, end in found["offset_mapping"]]
    assert parts == ["", "a", "b", " a", "é", "é", "</s>", "", "b"]
    assert tokenizer.decode(found["input_ids"][:6], skip_special_tokens=True) == "ab aé"
