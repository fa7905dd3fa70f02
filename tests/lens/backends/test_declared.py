"""What a Hugging Face model declares of how it is run: its settings, stop tokens and cache."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers

import twinlens as tl
from tests.lens.backends.gguf_files import LLAMA_3_2_ROPE, texts, tiny_model, tiny_tokenizer
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.backends.infer import gap
from twinlens.lens.backends.settings import differing_settings, rope_scaling
from twinlens.lens.notes import Notes
from twinlens.lens.records.stored_info import restored_info

IDS = np.random.default_rng(0).integers(8, 300, 12)


def opened(model):
    return open_backend("it", tl.subject(model), Notes(), None)


def whole(model):
    with torch.no_grad():
        return model(torch.tensor(IDS)[None]).logits[0].numpy()


def test_settings_differ_only_beyond_rounding_and_where_both_are_known():
    ours = {"norm epsilon": 1e-5, "rope scaling": rope_scaling("linear", 2), "sliding window": 8}
    theirs = {"norm epsilon": float(np.float32(1e-5)), "rope base": 1e4}
    assert not differing_settings(ours, theirs | {"rope scaling": rope_scaling("linear", 2.00001)})
    for other in rope_scaling("linear", 2.01), rope_scaling("yarn", 2, 64), rope_scaling("linear"):
        found = differing_settings(ours, theirs | {"rope scaling": other})
        assert found == {"rope scaling": (ours["rope scaling"], other)}
    assert list(differing_settings(ours, {"norm epsilon": 1e-6})) == ["norm epsilon"]


def test_llama_3s_scaling_is_described_as_transformers_applies_it():
    model = tiny_model(rope_parameters=dict(LLAMA_3_2_ROPE))
    plain = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    divisors = (plain.model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq).numpy()
    ours = opened(model).info.settings
    assert not differing_settings(ours, {"rope scaling": rope_scaling("", divisors=divisors)})
    assert list(differing_settings(ours, opened(plain).info.settings)) == ["rope scaling"]


def test_a_record_keeps_stop_tokens_and_settings_and_an_earlier_one_lacks_them(tmp_path):
    model = tl.subject(tiny_model(eos_token_id=[6, 2]), tokenizer=tiny_tokenizer())
    folder = tl.record(model, texts(3), to=tmp_path / "record")
    stored = json.loads((folder / "record.json").read_text())["info"]
    info = restored_info(stored)
    assert (info.text.stop_tokens, info.settings["rope base"]) == ([6, 2], 10_000)
    del stored["settings"], stored["text"]["stop_tokens"], stored["text"]["implied_stop_tokens"]
    info = restored_info(stored)
    assert (info.text.stop_tokens, info.settings) == ((), {})


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "GPT2LMHeadModel", "MambaForCausalLM"])
def test_decoding_through_the_cache_gives_the_logits_of_the_whole_text(kind):
    model = tiny_model(kind)
    for prompt in 0, 1, 7:
        assert gap(opened(model).decode(IDS, prompt), whole(model)[prompt:]) < 1e-4


class ForgetsItsPlace(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, position_ids=None, past_key_values=None, **rest):
        start = torch.arange(input_ids.shape[1])[None]
        return super().forward(input_ids, None, start, past_key_values, use_cache=True)


def test_decoding_shows_a_port_that_is_right_only_on_a_whole_text():
    sound = tiny_model()
    broken = ForgetsItsPlace(sound.config).eval()
    broken.load_state_dict(sound.state_dict())
    assert gap(whole(broken), whole(sound)) < 1e-4
    assert gap(opened(broken).decode(IDS, 7), whole(broken)[7:]) > 0.05
    assert opened(tiny_model("BertModel")).decode(IDS, 7) is None


def test_a_cache_type_is_only_for_a_gguf_file_which_needs_its_extra(tmp_path, monkeypatch):
    with pytest.raises(tl.InputError, match="Did you mean 'q8_0'"):
        tl.subject("m.gguf", cache_type="Q8_0")
    for other in tiny_model(), lambda batch: batch:
        with pytest.raises(tl.InputError, match="no GGUF file"):
            tl.capture(tl.subject(other, cache_type="q8_0"), IDS[None])
    (tmp_path / "m.gguf").touch()
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(tl.InputError, match=r"pip install \S+\[gguf\]"):
        tl.capture(tmp_path / "m.gguf", texts())
