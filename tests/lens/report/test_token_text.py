"""Tokens that hold part of a character are shown as their bytes."""

import pytest
import tokenizers
import transformers

from twinlens.lens.inputs.token_text import one_token_text, token_text


def wrapped(core):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def byte_level():
    """As GPT-2's, with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {name: number for number, name in enumerate(alphabet)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return wrapped(core)


def byte_fallback():
    """As Llama 2's, which drops a text's first space when it decodes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    vocabulary = {name: number for number, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return wrapped(core)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_any_run_of_tokens_reads_as_its_bytes_do(make):
    tokenizer, text = make(), "a中 aé\n🙂\u00ad a\ufffda"
    ids, data = tokenizer.encode(text), text.encode()
    assert len(ids) == len(data)
    starts = [start for start, byte in enumerate(data) if byte != ord(" ")]
    for start in starts:
        for stop in range(start + 1, len(ids) + 1):
            expected = data[start:stop].decode(errors="backslashreplace")
            assert token_text(tokenizer, ids[start:stop]) == expected


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_one_token_keeps_the_space_that_begins_it(make):
    tokenizer = make()
    assert [one_token_text(tokenizer, token) for token in tokenizer.encode("a a")] == [*"a a"]
