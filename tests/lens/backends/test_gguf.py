"""GGUF files, run by llama.cpp, against the models of transformers that they were made from."""

import copy
import shutil
import signal
import struct
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

import twinlens as tl
from tests.command import twinlens
from tests.lens.backends.gguf_files import (
    ALSO_AN_END,
    END,
    LLAMA_3_2_ROPE,
    chats,
    quantised,
    texts,
    tiny_model,
    tiny_tokenizer,
    write_gguf,
)
from twinlens.lens.backends.base import HEAD_INPUT, ModelBatch
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.backends.infer import gap
from twinlens.lens.backends.settings import differing_settings
from twinlens.lens.notes import Notes
from twinlens.lens.records.replaying import RecordBackend

pytestmark = pytest.mark.gguf
TEXTS, LOSSLESS, WIDE = texts(), ["kl_divergence<=1e-4"], 4096
IDS = np.random.default_rng(0).integers(8, 300, (2, 40))


def original(model, tokenizer=None):
    return tl.subject(model, tokenizer=tokenizer or tiny_tokenizer())


def opened(value, **options):
    return open_backend("it", tl.subject(value, **options), Notes(), None)


def batch_of(ids, **more):
    return ModelBatch({"input_ids": ids, **more}, np.arange(len(ids)))


def worst(result, measure):
    return result.table.query("measure == @measure")["value"].max()


@pytest.fixture(scope="module")
def model():
    """Its output layer has spare rows, and is wide enough to be kept apart."""
    return tiny_model(vocab_size=WIDE, rope_parameters=dict(LLAMA_3_2_ROPE))


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", model)


def test_a_lossless_llama_with_rope_scaling_agrees_with_transformers(model, file, capfd):
    result = tl.check(original(model), file, TEXTS, require=LOSSLESS)
    assert result.passed
    assert worst(result, "relative_error") < 0.01
    assert tl.check(file, original(model), chats(), require=LOSSLESS).passed
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Qwen2ForCausalLM", {}),
        ("GPT2LMHeadModel", {}),
        ("MambaForCausalLM", {"intermediate_size": 128}),
        (
            "Gemma2ForCausalLM",
            {"head_dim": 32, "query_pre_attn_scalar": 32, "final_logit_softcapping": 2.0},
        ),
        ("GraniteForCausalLM", {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    ],
)
def test_other_architectures_give_every_state_and_keep_their_head_apart(tmp_path, kind, changes):
    model = tiny_model(kind, attn_implementation="eager", **changes)
    backend, batch = opened(write_gguf(tmp_path / "m.gguf", model)), batch_of(IDS)
    with torch.no_grad():
        theirs = model(torch.tensor(IDS), output_hidden_states=True)
    found = backend.run(batch, None, None)
    assert list(found) == ["hidden.0", "hidden.1", "hidden.2", "hidden.3", "logits"]
    for ours, own in zip(found.values(), [*theirs.hidden_states, theirs.logits], strict=True):
        assert gap(ours, own.numpy()) < 0.02
    states = backend.run(batch, [HEAD_INPUT], None)[HEAD_INPUT]
    assert gap(backend.head(batch)(states[1]), found["logits"][1]) < 1e-5
    assert not differing_settings(backend.info.settings, opened(model).info.settings)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_the_logits_that_are_scored_are_those_of_llama_cpp(file, kind):
    import llama_cpp

    small = quantised(file, kind)
    theirs = llama_cpp.Llama(str(small), logits_all=True, flash_attn=True, verbose=False)
    theirs.eval(IDS[0].tolist())
    scored = tl.capture(small, IDS[:1], drop_first=False)["logits"]
    assert gap(scored, theirs.scores[: IDS.shape[1]]) < 1e-4
    assert gap(scored, tl.capture(file, IDS[:1], drop_first=False)["logits"]) > 1e-3


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"rope_base": 10_000.0}, "rope base"),
        ({"rope_scaling": None}, "rope scaling"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 32.0}}, "rope scaling"),
    ],
)
def test_a_wrong_rope_fails_and_its_setting_is_named(model, file, tmp_path, fault, named):
    broken, own = write_gguf(tmp_path / "m.gguf", model, **fault), opened(model).info.settings
    assert not tl.check(original(model), broken, TEXTS, require=LOSSLESS).passed
    assert list(differing_settings(own, opened(broken).info.settings)) == [named]
    assert opened(file).info.settings.keys() == own.keys() - {"family", "sliding window"}
    assert not differing_settings(own, opened(file).info.settings)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_a_scaling_that_the_metadata_holds_has_one_description(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 512} if kind == "yarn" else {}
    model = tiny_model(rope_parameters=rope)
    ours, theirs = opened(write_gguf(tmp_path / "m.gguf", model)), opened(model)
    assert ours.info.settings["rope scaling"] == theirs.info.settings["rope scaling"] != "none"


def test_a_damaged_block_is_the_culprit(model, tmp_path):
    damaged = copy.deepcopy(model)
    damaged.model.layers[1].mlp.down_proj.weight.data[:, ::2] = 0
    file = write_gguf(tmp_path / "m.gguf", damaged)
    assert tl.check(original(model), file, TEXTS).culprit == "hidden.2"


def test_a_long_text_is_run_in_steps_and_its_logits_are_never_whole(model, file, tmp_path):
    ids = np.random.default_rng(0).integers(8, 300, (1, 1300))
    backend = opened(file)
    with torch.no_grad():
        theirs = model(torch.tensor(ids), output_hidden_states=True)
    put_back = {"hidden.2": theirs.hidden_states[2].numpy()}
    for given, edit in (ids, None), (ids[:, ::-1], put_back):
        assert (
            gap(backend.run(batch_of(given), ["logits"], edit)["logits"], theirs.logits.numpy())
            < 0.05
        )

    wide = write_gguf(tmp_path / "wide.gguf", tiny_model(vocab_size=50_000))
    tl.check(wide, wide, ids[:, :9])  # which imports what it needs
    tracemalloc.start()
    assert tl.check(wide, wide, ids, memory="200MB").table["value"][0] == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.size * 50_000 * 4 / 2


def test_padding_on_either_side_is_not_run(file):
    backend, mask = opened(file), np.ones(IDS.shape, int)
    mask[0, :7] = mask[1, 30:] = 0
    padded = backend.run(batch_of(IDS, attention_mask=mask), ["logits"], None)["logits"]
    for ids, real, found in zip(IDS, mask == 1, padded, strict=True):
        alone = backend.run(batch_of(ids[None, real]), ["logits"], None)["logits"][0]
        assert np.array_equal(found[real], alone)


def test_it_decodes_and_writes_through_its_cache(model, file):
    backend = opened(file)
    whole = backend.run(batch_of(IDS), ["logits"], None)["logits"][0]
    for prompt in 0, 25:
        assert gap(backend.decode(IDS[0], prompt), whole[prompt:]) < backend.info.tolerance
    prompts = [IDS[0, :9], IDS[1, :20]]
    written = backend.generate(prompts, 6, None)
    assert written == opened(model).generate(prompts, 6, None)
    tokens = written[0][0]
    assert backend.generate(prompts[:1], 6, tokens[3]) == [
        (tokens[: tokens.index(tokens[3]) + 1], True)
    ]


def test_stop_tokens_and_settings_are_declared_and_recorded(file, tmp_path):
    folder = tl.record(file, TEXTS, to=tmp_path / "record")
    for info in opened(file).info, RecordBackend("it", folder, None).info:
        assert (info.text.stop_tokens, info.text.implied_stop_tokens) == ([END], [2, ALSO_AN_END])
        assert (info.text.max_tokens, info.settings["rope base"]) == (2048, 500_000)


def test_a_record_of_a_quantised_file_stands_in_for_it(model, tmp_path):
    file = quantised(write_gguf(tmp_path / "m.gguf", model), "Q4_0")
    folder = tl.record(file, chats(), to=tmp_path / "record")
    assert (folder / "head.safetensors").exists()
    assert tl.check(folder, file, require="kl_divergence<=1e-9").passed
    live = tl.check(file, original(model), chats()).table["value"][0]
    file.unlink()
    assert tl.check(folder, original(model)).table["value"][0] == pytest.approx(live, rel=1e-3)


def test_any_part_of_a_split_file_stands_for_all(model, file, tmp_path):
    write_gguf(tmp_path / "m.gguf", model, parts=3)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert tl.check(file, parts[1], TEXTS, require="kl_divergence<=0").passed
    assert opened(parts[0]).info.weight_bytes == sum(part.stat().st_size for part in parts)
    folder = tl.record(parts[0], TEXTS, to=tmp_path / "record")
    parts[2].unlink()
    assert tl.check(folder, file, require="kl_divergence<=1e-9").passed
    with pytest.raises(tl.InputError, match=f"{parts[2].name} is missing"):
        tl.capture(parts[0], TEXTS)


def test_a_split_file_is_fetched_whole_from_the_hub(model, file, tmp_path, monkeypatch):
    write_gguf(tmp_path / "m.gguf", model, parts=2)
    (fetched := tmp_path / "fetched").mkdir()

    def download(repository, name, revision):
        assert (repository, revision, name[:4]) == ("org/name", "v1", "f32/")
        return shutil.copy(tmp_path / name[4:], fetched)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    named = "hf:org/name/f32/m-00001-of-00002.gguf@v1"
    assert tl.check(file, named, TEXTS, require="kl_divergence<=0").passed


def test_a_file_of_the_same_name_in_the_current_folder_is_not_loaded(
    model, file, tmp_path, monkeypatch
):
    write_gguf(tmp_path / file.name, model, rope_base=10.0)
    monkeypatch.chdir(tmp_path)
    assert tl.check(original(model), file, TEXTS, require=LOSSLESS).passed
    assert not tl.check(original(model), file.name, TEXTS, require=LOSSLESS).passed


def test_the_type_of_the_cache_is_an_option(file, tmp_path):
    q8, q4 = (tl.check(file, tl.subject(file, cache_type=kind), TEXTS) for kind in ("q8_0", "q4_0"))
    assert 0 < 10 * q8.table["value"][0] < q4.table["value"][0]
    assert "q8_0" in q8.readings["candidate"]
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = "--inputs", "texts.txt", "--cache-type", "q4_0"
    twinlens("record", file, *options, "--out", "record", cwd=tmp_path)
    assert tl.check(tmp_path / "record", file).table["value"][0] > 10 * q8.table["value"][0]
    assert "cache in q4_0" in twinlens("compare", file, file, *options, cwd=tmp_path).stderr
    narrow = write_gguf(tmp_path / "m.gguf", tiny_model(num_attention_heads=4))
    with pytest.raises(tl.InputError, match="cache of type q8_0"):
        opened(narrow, cache_type="q8_0")


def test_layers_and_pools_are_chosen_as_for_any_model(file):
    assert list(tl.capture(tl.subject(file, layers="hidden.-1"), TEXTS)) == ["hidden.3", "logits"]
    flat = tl.capture(tl.subject(file, layers="hidden.1", pool="flatten"), IDS, drop_first=False)
    assert flat["hidden.1"].shape == (2, 40 * 64)


@pytest.mark.parametrize("pooling", ["MEAN", "CLS"])
def test_an_embedding_model_pools_as_it_declares(tmp_path, pooling):
    words = sorted({word.lower() for text in TEXTS for word in text.split()} - {"café", "quietly"})
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, "cafe", "quiet", "##ly"]
    tokenizer = transformers.BertTokenizer(vocab={name: n for n, name in enumerate(names)})
    model = tiny_model("BertModel")
    file = write_gguf(tmp_path / "m.gguf", model, tokenizer, pooling=pooling)
    found = tl.capture(file, TEXTS)
    with torch.no_grad():
        states = [model(**tokenizer(x, return_tensors="pt")).last_hidden_state[0] for x in TEXTS]
    pooled = torch.stack([x.mean(dim=0) if pooling == "MEAN" else x[0] for x in states])
    assert gap(found["embedding"], torch.nn.functional.normalize(pooled).numpy()) < 0.01
    result = tl.check(original(model, tokenizer), tl.subject(file, layers="hidden.*"), TEXTS)
    errors = result.table.query("measure == 'relative_error'")["value"]
    assert len(errors) == 4
    assert errors.max() < 0.01
    text = "Mira  QUIETLY xyz café"
    ours, theirs = (
        x(text, return_offsets_mapping=True) for x in (opened(file).tokenizer(), tokenizer)
    )
    assert ours["input_ids"] == theirs["input_ids"]
    known = np.array(ours["input_ids"]) != tokenizer.unk_token_id
    assert np.array_equal(*(np.array(x["offset_mapping"])[known] for x in (ours, theirs)))


def test_a_reranker_is_refused(tmp_path):
    with pytest.raises(tl.InputError, match="reranker"):
        opened(write_gguf(tmp_path / "m.gguf", tiny_model("BertModel"), pooling="RANK"))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-5000], "file bounds"),
        (lambda data: data[:3000], "failed to read"),
        (lambda data: b"", "magic"),
        (lambda data: data.replace(b"llama", b"lemur"), "architecture: 'lemur'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_op"), "blk.1.ffn_up"),
        (lambda data: data.replace(b"[PAD1001]", b"[PAD1000]"), "GGML_ASSERT"),
    ],
    ids=["weights cut", "header cut", "empty", "unknown", "tensor", "tokens"],
)
def test_a_faulty_file_gets_one_message(file, tmp_path, capfd, damage, reason):
    (broken := tmp_path / "m.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(tl.InputError, match=f"m.gguf is damaged, or.*{reason}"):
        tl.capture(broken, TEXTS)
    assert capfd.readouterr() == ("", "")


def test_a_norm_in_float16_is_refused_before_llama_cpp_aborts_on_it(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", tiny_model(tie_word_embeddings=True))
    up_to_its_type = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    file.write_bytes(file.read_bytes().replace(up_to_its_type + b"\0", up_to_its_type + b"\1"))
    with pytest.raises(tl.InputError, match="must be in float32"):
        tl.capture(file, TEXTS)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (IDS + WIDE, "was given the id"),
        (np.ones((1, 2049), int), "at most 2,048 tokens"),
        ([("a", "the")] * 3, "not pairs"),
    ],
)
def test_inputs_that_llama_cpp_cannot_take_are_refused(file, inputs, message):
    with pytest.raises(tl.InputError, match=message):
        tl.capture(file, inputs)


def test_an_interrupt_inside_a_callback_is_not_lost(file, monkeypatch):
    backend = opened(file)
    interrupt = lambda tensor: signal.raise_signal(signal.SIGINT) or b""  # noqa: E731
    monkeypatch.setattr("twinlens.lens.backends.llama.outline.tensor_name", interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.run(batch_of(IDS), ["hidden.1"], None)
