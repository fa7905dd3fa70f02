"""Each row of parity: a broken candidate fails by that row alone, and its sound twin passes."""

import copy
import json
import shutil

import numpy as np
import onnxruntime.quantization
import pytest
import tokenizers
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import twinlens as tl
from tests.command import twinlens
from tests.lens.backends.exports.exporting import PIXELS, TOKENS, Wrapper, exported, traced
from tests.lens.backends.gguf_files import END, TEMPLATE, chats, texts, tiny_model, tiny_tokenizer
from tests.lens.check.models import TEXTS, saved, tiny
from tests.lens.sources.samples import TOKENIZER, save_images

WORDS, CLOSE, ALIGNED = texts(8), "kl_divergence<=1e-6", "cosine>=0.9999"
SMALL = {"num_hidden_layers": 1}
NAMES = {"num_labels": 3, "id2label": dict(enumerate(["refund", "delivery", "other"]))}


def outcomes(result):
    return dict(zip(result.parity["name"], result.parity["outcome"], strict=True))


def differs_only_in(name, result, saying):
    assert result.passed is False
    assert [row for row, outcome in outcomes(result).items() if outcome == "differs"] == [name]
    verdict = result.summary.splitlines()[0]
    assert name in verdict
    assert saying in verdict


def is_sound(result, *tried):
    assert "differs" not in outcomes(result).values(), result.summary
    assert result.passed is not False, result.summary
    assert {outcomes(result)[name] for name in tried} <= {"same"}


def changed_tokenizer(**changes):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    for name, value in changes.items():
        in_the_core = name in ("post_processor", "normalizer", "pre_tokenizer", "decoder")
        setattr(tokenizer.backend_tokenizer if in_the_core else tokenizer, name, value)
    return tokenizer


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def llama():
    return tiny_model(**SMALL)


@pytest.fixture(scope="module")
def chat_model(llama):
    return tl.subject(llama, tokenizer=tiny_tokenizer())


@pytest.fixture(scope="module")
def chat_folder(llama, tmp_path_factory):
    saved(llama, folder := tmp_path_factory.mktemp("chat"), tiny_tokenizer())
    return folder


# What ships with a language model


def test_a_copy_is_the_same_in_every_row(chat_folder, chat_model):
    result = tl.check(f"hf:{chat_folder}", chat_model, chats(4), require=CLOSE)
    assert result.passed
    rows = ["tokenizer", "chat_template", "stop_tokens", "context_length", "positions"]
    assert outcomes(result) == dict.fromkeys(
        [*rows, "outputs", "padding", "shapes", "cache"], "same"
    )


@pytest.mark.parametrize(
    ("name", "change", "saying"),
    [
        ("tokenizer", {"post_processor": tokenizers.processors.ByteLevel()}, "start token '<s>'"),
        ("tokenizer", {"normalizer": tokenizers.normalizers.Replace("  ", " ")}, "one  two"),
        ("tokenizer", {"normalizer": tokenizers.normalizers.Replace("Oslo", "oslo")}, "example"),
        ("chat_template", {"chat_template": None}, "it has none"),
        ("chat_template", {"chat_template": TEMPLATE.replace("if tools", "if 0")}, "with tools"),
        ("chat_template", {"chat_template": TEMPLATE.replace("add_gen", "no_gen")}, "generation"),
        (
            "chat_template",
            {"chat_template": TEMPLATE.replace("messages", "messages[-2:]")},
            "system",
        ),
        ("chat_template", {"chat_template": "{{ raise_exception('Never') }}"}, "Never"),
        ("tokenizer", {"decoder": tokenizers.decoders.Fuse()}, "decodes"),
        ("chat_template", {"chat_template": "{{ 1 / 0 }}"}, "division"),
        ("chat_template", {"chat_template": {"rag": TEMPLATE}}, "it has none"),
        ("stop_tokens", {"eos_token": "</s>"}, "ends at '</s>'"),
        ("context_length", {"model_max_length": 5}, "reads 5 tokens"),
    ],
)
def test_the_same_weights_with_another_tokeniser(llama, chat_model, name, change, saying):
    candidate = tl.subject(llama, tokenizer=changed_tokenizer(**change))
    result = tl.check(chat_model, candidate, WORDS)
    differs_only_in(name, result, saying)
    assert result.examples["kl_divergence"].max() < 1e-9  # on the reference's encoding
    allowed = tl.check(chat_model, candidate, WORDS, require=CLOSE, allow=name)
    assert allowed.passed
    assert outcomes(allowed)[name] == "allowed"


def test_a_candidate_may_have_what_the_reference_lacks(llama, chat_model):
    base = changed_tokenizer(chat_template=None, model_max_length=64)
    result = tl.check(tl.subject(llama, tokenizer=base), chat_model, chats(4), require=CLOSE)
    assert result.passed
    assert "chat_template" not in outcomes(result)


def test_an_allowed_template_is_the_one_that_is_scored(llama, chat_model):
    other = changed_tokenizer(chat_template="<system>the<|im_end|>" + TEMPLATE)
    candidate = tl.subject(llama, tokenizer=other)
    assert "on the reference's encoding" in tl.check(chat_model, candidate, chats(4)).summary
    as_shipped = tl.check(chat_model, candidate, chats(4), require=CLOSE, allow="chat_template")
    assert list(as_shipped.requirements["outcome"]) == ["fails"]


def test_a_generation_config_that_lost_a_stop_token(llama, chat_model):
    model = copy.deepcopy(llama)
    model.generation_config.eos_token_id = [END, 7]
    reference = tl.subject(model, tokenizer=tiny_tokenizer())
    differs_only_in(
        "stop_tokens", tl.check(reference, chat_model, WORDS), "not stop at '<|eot_id|>'"
    )


def test_a_folder_without_its_tokeniser_fails_but_a_module_borrows_one(llama, chat_model, tmp_path):
    llama.save_pretrained(tmp_path)
    differs_only_in("tokenizer", tl.check(chat_model, f"hf:{tmp_path}", WORDS), "it has none")
    in_memory = tl.check(chat_model, llama, WORDS, require=CLOSE)
    assert in_memory.passed
    assert outcomes(in_memory)["tokenizer"] == "not tried"


def test_a_length_that_is_baked_in_unless_the_reference_has_it_too(chat_folder, tmp_path):
    shutil.copytree(chat_folder, tmp_path, dirs_exist_ok=True)
    cut = {"direction": "Right", "max_length": 32, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=cut)
    baked = f"hf:{tmp_path}"
    differs_only_in("context_length", tl.check(f"hf:{chat_folder}", baked, WORDS), "to 32 tokens")
    is_sound(tl.check(baked, baked, WORDS), "context_length")


def test_a_rope_base_that_short_texts_hardly_show(chat_model):
    rope = {"rope_type": "default", "rope_theta": 10_100.0}
    candidate = tl.subject(tiny_model(**SMALL, rope_parameters=rope), tokenizer=tiny_tokenizer())
    result = tl.check(chat_model, candidate, texts(50), require="kl_divergence<=0.01")
    differs_only_in("positions", result, "rope base is 10,100")
    assert tl.check(chat_model, candidate, WORDS, allow="context_length").passed is False
    assert list(result.requirements["outcome"]) == ["holds"]


def test_a_sliding_window_that_is_gained_or_lost():
    def mistral(window):
        model = tiny_model("MistralForCausalLM", **SMALL, sliding_window=window)
        return tl.subject(model, tokenizer=tiny_tokenizer())

    for windows in (None, 128), (128, None):
        differs_only_in("positions", tl.check(*map(mistral, windows), WORDS), "sliding window")
    is_sound(tl.check(mistral(4096), mistral(None), WORDS), "positions")  # it reads only 2,048


@pytest.mark.parametrize("change", [{"eos_token_id": None}, {"suppress_tokens": [END]}])
def test_a_model_that_never_stops_though_its_tokeniser_is_right(llama, chat_model, change):
    model = copy.deepcopy(llama)
    vars(model.generation_config).update(change)
    result = tl.check(chat_model, tl.subject(model, tokenizer=tiny_tokenizer()), WORDS)
    differs_only_in("stop_tokens", result, "does not stop")


def test_an_added_token_that_was_lost(chat_folder, tmp_path):
    shutil.copytree(chat_folder, tmp_path, dirs_exist_ok=True)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    edit_json(tmp_path / "tokenizer.json", added_tokens=added[:-1])
    result = tl.check(f"hf:{chat_folder}", f"hf:{tmp_path}", WORDS)
    differs_only_in("tokenizer", result, "the added token '<|eot_id|>'")


def test_a_candidate_may_follow_the_references_own_file(llama, tmp_path):
    """transformers builds GPT-2's kind of tokeniser anew, without the step that splits digits."""
    steps = tokenizers.pre_tokenizers
    digits = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    as_written = changed_tokenizer(pre_tokenizer=digits)
    reference = saved(llama, tmp_path / "model", as_written)
    edit_json(tmp_path / "model/tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    loaded = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert loaded.tokenize("1987") != as_written.tokenize("1987")
    record = tl.record(reference, WORDS, to=tmp_path / "record")
    candidate = tl.subject(llama, tokenizer=as_written)
    is_sound(tl.check(reference, candidate, WORDS, require=CLOSE), "tokenizer")
    is_sound(tl.check(record, candidate, require=CLOSE), "tokenizer")


# Its outputs


def classifier(**settings):
    return tl.subject(
        tiny("BertForSequenceClassification", **SMALL, **settings), tokenizer=TOKENIZER
    )


@pytest.mark.parametrize(
    ("settings", "saying", "scored"),
    [
        ({"num_labels": 3}, "lost the names", True),
        ({"id2label": dict(enumerate(["delivery", "refund", "other"]))}, "another order", True),
        ({"id2label": dict(enumerate(["return", "delivery", "other"]))}, "'return'", True),
        ({"num_labels": 4}, "4 outputs", False),
        (NAMES | {"problem_type": "multi_label_classification"}, "yes or no", False),
    ],
)
def test_a_classifier_with_other_outputs(settings, saying, scored):
    result = tl.check(classifier(**NAMES), classifier(**settings), TEXTS[:8], require=CLOSE)
    differs_only_in("outputs", result, saying)
    assert result.table.empty != scored


def test_a_classifier_that_lost_its_head():
    bare = tl.subject(tiny("BertModel", **SMALL), tokenizer=TOKENIZER)
    for required in (CLOSE, ALIGNED, None):
        result = tl.check(classifier(**NAMES), bare, TEXTS[:8], require=required)
        differs_only_in("outputs", result, "no head")
    is_sound(tl.check(classifier(**NAMES), classifier(**NAMES), TEXTS[:8]), "outputs")


def test_an_embedder_that_lost_its_pooling_or_its_normalising(tmp_path):
    bare = saved(tiny("BertModel", **SMALL), tmp_path / "bare")
    saved(tiny("BertModel", num_hidden_layers=2), tmp_path / "deeper")

    def embedder(pooling, *more, folder="bare"):
        inner = modules.Transformer(str(tmp_path / folder))
        return SentenceTransformer(modules=[inner, modules.Pooling(32, pooling), *more])

    def check(candidate):
        return tl.check(embedder("cls", modules.Normalize()), candidate, TEXTS[:8])

    is_sound(check(embedder("cls", modules.Normalize())), "outputs", "tokenizer", "padding")
    differs_only_in("outputs", check(bare), "no pooling")
    differs_only_in("outputs", check(embedder("mean", modules.Normalize())), "mean pooling")
    differs_only_in("outputs", check(embedder("cls")), "does not normalise")
    assert check(embedder("mean", folder="deeper")).parity.empty  # it is no copy


# Its processor


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"do_normalize": False}, "do_normalize is False"),
        ({"size": {"height": 4, "width": 4}}, "shape"),
        ({"resample": 0}, "resample"),
    ],
)
def test_an_image_processor_that_makes_other_pixels(tmp_path, change, saying):
    model, size = tiny("ViTForImageClassification", **SMALL), {"size": {"height": 8, "width": 8}}
    reference = saved(model, tmp_path / "a", hf.ViTImageProcessorPil(**size))
    broken = saved(model, tmp_path / "b", hf.ViTImageProcessorPil(**size | change))
    save_images(images := tmp_path / "images", 4)
    differs_only_in("processor", tl.check(reference, broken, images, require=CLOSE), saying)
    differs_only_in("processor", tl.check(reference, broken, PIXELS), "a built-in picture")
    is_sound(tl.check(reference, reference, images, require=CLOSE), "processor", "shapes")


def test_a_feature_extractor_that_makes_other_features(tmp_path):
    convolutions = {"conv_dim": [8], "conv_kernel": [8], "conv_stride": [8]}
    model = tiny("Wav2Vec2Model", **SMALL, **convolutions, num_conv_pos_embeddings=4)
    reference = saved(model, tmp_path / "a", hf.Wav2Vec2FeatureExtractor())
    broken = saved(model, tmp_path / "b", hf.Wav2Vec2FeatureExtractor(do_normalize=False))
    sounds = {"input_values": torch.randn(6, 64, generator=torch.Generator().manual_seed(0))}
    differs_only_in("processor", tl.check(reference, broken, sounds), "do_normalize")
    is_sound(tl.check(reference, reference, sounds), "processor")


# How it runs


class IgnoresItsMask(hf.BertForSequenceClassification):
    def forward(self, input_ids=None, attention_mask=None, **rest):
        return super().forward(input_ids, **rest)


class IgnoresItsPositions(hf.GPT2LMHeadModel):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **rest):
        return super().forward(input_ids, attention_mask=attention_mask, **rest)


class ForgetsItsCache(hf.LlamaForCausalLM):
    def forward(self, input_ids=None, position_ids=None, **rest):
        if input_ids.shape[1] == 1:
            position_ids = torch.zeros_like(input_ids)
        return super().forward(input_ids, position_ids=position_ids, **rest)


@pytest.mark.parametrize(
    ("name", "kind", "saying"),
    [
        ("padding", IgnoresItsMask, "on the right"),
        ("padding", IgnoresItsPositions, "on the left"),
        ("cache", ForgetsItsCache, "a token at a time"),
    ],
)
def test_a_port_that_is_right_only_on_a_whole_example_alone(name, kind, saying, tmp_path):
    model = tiny(kind.__base__.__name__, num_hidden_layers=2)
    port = kind(model.config).eval()
    port.load_state_dict(model.state_dict())
    reference, broken = (tl.subject(each, tokenizer=TOKENIZER) for each in (model, port))
    differs_only_in(name, tl.check(reference, broken, TEXTS[:8], require=CLOSE), saying)
    is_sound(tl.check(reference, reference, TEXTS[:8], require=CLOSE), name)
    is_sound(tl.check(broken, broken, TEXTS[:8], require=CLOSE), name)
    is_sound(tl.check(tl.record(broken, TEXTS[:8], to=tmp_path), broken, require=CLOSE), name)


@pytest.mark.parametrize(
    ("family", "config", "change"),
    [
        ("BertForSequenceClassification", {}, {"padding_side": "left"}),
        ("BertForSequenceClassification", {}, {"model_input_names": ["input_ids"]}),
        ("LlamaForSequenceClassification", {"pad_token_id": 1}, {}),
    ],
)
def test_a_tokeniser_that_pads_otherwise_than_its_model_expects(family, config, change):
    tokenizer = copy.deepcopy(TOKENIZER)
    vars(tokenizer).update(change)
    reference = tl.subject(tiny(family, **SMALL, pad_token_id=0), tokenizer=TOKENIZER)
    broken = tl.subject(tiny(family, **SMALL, pad_token_id=0), tokenizer=tokenizer)
    vars(broken.value.config).update(config)
    differs_only_in("padding", tl.check(reference, broken, TEXTS[:8]), "its own tokeniser")
    is_sound(tl.check(broken, broken, TEXTS[:8]), "padding")


@pytest.mark.parametrize("baked", ["batch", pytest.param("length", marks=pytest.mark.slow)])
def test_an_export_that_takes_less_than_it_declares(tmp_path, baked):
    model = tiny("BertForSequenceClassification", **SMALL, attn_implementation="eager")

    def five_tokens(model, ids, mask):
        states = model.bert(ids, attention_mask=mask).last_hidden_state
        states = states.reshape(-1, 5, 32)
        return model.classifier(model.bert.pooler(states.reshape(ids.shape[0], -1, 32)))

    def one_row(model, ids, mask):
        return model(ids, attention_mask=mask).logits.reshape(1, 2)

    example = {name: x[:1] for name, x in TOKENS.items()}
    wrapper = Wrapper(model, one_row if baked == "batch" else five_tokens)
    broken = traced(tmp_path / "broken.onnx", wrapper, example, ["logits"])
    sound = exported(tmp_path / "sound.onnx", model, "logits")
    reference = tl.subject(model, tokenizer=TOKENIZER)
    results = tl.check(reference, {"broken": broken, "sound": sound}, TEXTS[:8], require=CLOSE)
    differs_only_in("shapes", results["broken"], "it fails on")
    is_sound(results["sound"], "shapes", "padding")
    assert outcomes(results["sound"])["tokenizer"] == "not tried"
    assert results.smallest_passing == "sound"
    results.save(tmp_path / "saved")


def test_a_function_that_mixes_the_examples_of_a_batch():
    x = np.random.default_rng(0).standard_normal((50, 4))
    result = tl.check(lambda x: {"logits": x}, lambda x: {"logits": x + x[-1] - x[0]}, x)
    differs_only_in("shapes", result, "in a batch")


@pytest.mark.parametrize(
    "family", ["BertForSequenceClassification", "LlamaForCausalLM", "LlamaModel"]
)
def test_rounding_is_no_finding(family, tmp_path):
    model = tiny(family, num_hidden_layers=2, attn_implementation="eager")
    reference = tl.subject(model, tokenizer=TOKENIZER)
    model.config.use_cache = False
    output = "logits" if "For" in family else "last_hidden_state"
    file = exported(tmp_path / "model.onnx", model, output)
    onnxruntime.quantization.quantize_dynamic(file, tmp_path / "int8.onnx")
    for candidate in (tmp_path / "int8.onnx", tl.subject(reference, dtype="bfloat16")):
        is_sound(tl.check(reference, candidate, TEXTS[:8]), "padding", "shapes")


def test_rounding_does_not_hide_a_mask_that_is_ignored(tmp_path):
    model = tiny("BertModel", num_hidden_layers=2, attn_implementation="eager")
    file = exported(
        tmp_path / "model.onnx", model, "last_hidden_state", {"input_ids": TOKENS["input_ids"]}
    )
    onnxruntime.quantization.quantize_dynamic(file, tmp_path / "int8.onnx")
    other = tl.subject(tiny("BertModel", 1, num_hidden_layers=2), tokenizer=TOKENIZER)
    result = tl.check(other, tmp_path / "int8.onnx", TEXTS[:8], attribute=False)
    differs_only_in("padding", result, "it ignores its mask")


def test_a_damaged_tokeniser_beside_an_export_is_not_replaced(tmp_path):
    model = tiny("BertForSequenceClassification", **SMALL)
    file = exported(tmp_path / "model.onnx", model, "logits")
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(tl.InputError, match="Cannot load the tokeniser"):
        tl.check(tl.subject(model, tokenizer=TOKENIZER), file, TEXTS[:8])


# The verdict


def test_an_unknown_name_is_refused(chat_model):
    with pytest.raises(tl.InputError, match="Did you mean 'tokenizer'"):
        tl.check(chat_model, chat_model, WORDS, allow="tokeniser")


@pytest.mark.slow
def test_the_command_exits_with_3_unless_it_is_allowed(chat_folder, tmp_path):
    shutil.copytree(chat_folder, tmp_path / "copy")
    edit_json(tmp_path / "copy/generation_config.json", eos_token_id=2)
    (tmp_path / "texts.txt").write_text("\n".join(WORDS))
    command = ["check", f"hf:{chat_folder}", "hf:copy", "--inputs", "texts.txt"]
    found = twinlens(*command, "--json", "--out", "saved", status=3, cwd=tmp_path)
    rows = {row["name"]: row["outcome"] for row in json.loads(found.stdout)["parity"]}
    assert rows["stop_tokens"] == "differs"
    assert outcomes(tl.load(tmp_path / "saved")) == rows
    assert tl.load(tmp_path / "saved").passed is False
    twinlens(*command, "--allow", "stop_tokens", cwd=tmp_path)
