"""What an ONNX file takes from the files beside it, and decoding through its cache."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from onnx import helper

import twinlens as tl
from tests.lens.backends.exports.exporting import (
    PIXELS,
    TOKENS,
    Wrapper,
    errors,
    exported,
    hidden,
    traced,
)
from tests.lens.check.models import TEXTS, saved, tiny
from tests.lens.sources.samples import TOKENIZER, save_images
from twinlens.lens.backends.base import ModelBatch
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.notes import Notes

pytestmark = pytest.mark.filterwarnings("ignore")
FEW = TEXTS[:12]
SMALL = {"num_hidden_layers": 1, "attn_implementation": "eager"}


def backend_of(file):
    return open_backend("export", tl.subject(file), Notes(), None)


def test_its_own_image_processor_and_classes(tmp_path):
    names = [f"class {letter}" for letter in "abcdefghijkl"]
    labels = {"num_labels": len(names), "id2label": dict(enumerate(names))}
    model, size = tiny("ViTForImageClassification", **SMALL, **labels), {"height": 8, "width": 8}
    reference = saved(model, tmp_path / "original", hf.ViTImageProcessorPil(size=size))
    file = exported(tmp_path / "export/model.onnx", model, "logits", PIXELS)
    save_images(tmp_path / "images", 8)

    def check():
        return tl.check(reference, file, tmp_path / "images", require="kl_divergence<=1e-6")

    bare = check()
    assert bare.passed
    assert "the reference's image processor" in bare.readings["candidate"]
    hf.ViTImageProcessorPil(size=size, do_normalize=False).save_pretrained(file.parent)
    assert not check().passed

    config = json.loads((tmp_path / "original/config.json").read_text())
    (file.parent / "config.json").write_text(json.dumps(config, sort_keys=True))
    assert backend_of(file).info.classes == names
    (file.parent / "config.json").write_text(json.dumps(config | {"id2label": {0: "a", 1: "b"}}))
    with pytest.raises(tl.InputError, match="names 2 classes, but the file gives 12"):
        check()


# Embeddings


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model, folder = tiny("BertModel", **SMALL), tmp_path_factory.mktemp("encoder")
    saved(model, folder)
    return folder, exported(folder / "model.onnx", model, "last_hidden_state")


def with_modules(encoder, folder, *later, **settings):
    """The library's own model, and the export in the folder that it is saved to."""
    from sentence_transformers import SentenceTransformer, models

    first = models.Transformer(str(encoder[0]), max_seq_length=9)
    whole = SentenceTransformer(modules=[first, *later], device="cpu", **settings)
    whole.save(str(folder), create_model_card=False)
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(encoder[1].read_bytes())
    return whole, folder / "onnx/model.onnx"


@pytest.mark.parametrize("normalised", [False, True])
def test_it_embeds_as_sentence_transformers_does(encoder, tmp_path, normalised):
    from sentence_transformers import models

    later = [models.Pooling(32, models.Pooling.POOLING_MODES), *[models.Normalize()] * normalised]
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    whole, file = with_modules(encoder, tmp_path, *later, **prompts)
    np.testing.assert_allclose(tl.capture(file, FEW)["embedding"], whole.encode(FEW), atol=1e-5)


def test_older_settings_of_the_pooling_are_read_and_checked(encoder, tmp_path):
    from sentence_transformers import models

    whole, file = with_modules(encoder, tmp_path, models.Pooling(32, "cls"))
    for key, sound in [("pooling_mode_cls_token", True), ("pooling_mode_max_tokens", False)]:
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({key: True}))
        check = tl.check(whole, file, FEW, require="cosine>=0.9999")
        assert list(errors(check)) == [*hidden(2), "embedding"]
        assert check.passed == sound
    (tmp_path / "modules.json").write_text("[{")
    with pytest.raises(tl.InputError, match=r"modules\.json of .* is damaged"):
        tl.capture(file, FEW)


def test_an_embedding_that_needs_more_than_pooling_is_left_out(encoder, tmp_path):
    from sentence_transformers import models

    _, file = with_modules(encoder, tmp_path, models.Pooling(32), models.Dense(32, 32))
    found = tl.capture(file, FEW)
    assert "embedding" not in found
    assert "embedding (Dense is not in the graph)" in found.reading


# Decoders

CACHE = [f"{number}.{part}" for number in range(2) for part in ("key", "value")]


def with_cache(path, model, *, forgets=False):
    """As Optimum exports a decoder."""

    def call(model, ids, mask, positions, *past):
        cache = hf.DynamicCache()
        for number in range(2):
            keys, values = past[2 * number : 2 * number + 2]
            cache.update(keys, 0 * values if forgets else values, number)
        length = mask.shape[1]
        seen = torch.arange(length) <= torch.arange(length - ids.shape[1], length)[:, None]
        bias = torch.where(seen & (mask[:, None, None] > 0), 0.0, -1e9)
        logits = model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache)[0]
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = {f"past_key_values.{name}": torch.zeros(2, 2, 3, 16) for name in CACHE}
    example = TOKENS | {"attention_mask": torch.ones(2, 8, dtype=int)}
    example |= {"position_ids": torch.arange(3, 8).repeat(2, 1), **past}
    axes = {name: {0: "batch", 2: "past"} for name in past}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(path.parent)
    outputs = ["logits", *(f"present.{name}" for name in CACHE)]
    return traced(path, Wrapper(model, call), example, outputs, axes)


def merged(path):
    """As Optimum merges two decoders: the branch without a cache ignores what it is given."""
    model = onnx.load(path)
    graph, branches = model.graph, {}
    for key in ("then_branch", "else_branch"):
        own = helper.make_graph(copy.deepcopy(list(graph.node)), key, [], list(graph.output))
        branches[key] = own
    for node in branches["else_branch"].node:
        node.input[:] = [name.replace("past_key_values", "emptied") for name in node.input]
    for name in CACHE:
        inputs = [f"past_key_values.{name}", "zero", "zero", "positions axis"]
        branches["else_branch"].node.insert(
            0, helper.make_node("Slice", inputs, [f"emptied.{name}"])
        )
    for name, value in [("zero", 0), ("positions axis", 2)]:
        graph.initializer.append(helper.make_tensor(name, onnx.TensorProto.INT64, [1], [value]))
    graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    outputs = [each.name for each in graph.output]
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    onnx.save(model, path.with_name("merged.onnx"))
    return path.with_name("merged.onnx")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    model = tiny("GPT2LMHeadModel", **SMALL | {"num_hidden_layers": 2})
    return model, with_cache(tmp_path_factory.mktemp("decoder") / "model.onnx", model)


IDS = np.array([2, 7, 9, 12, 8, 20, 6])


@pytest.mark.parametrize("form", [lambda path: path, merged], ids=["plain", "merged"])
def test_a_decoder_with_a_cache_has_its_layers_and_decodes(decoder, form):
    model, file = decoder[0], form(decoder[1])
    reference = tl.subject(model, tokenizer=TOKENIZER)
    check = tl.check(reference, file, FEW, require="kl_divergence<=1e-6")
    assert check.passed
    assert list(errors(check)) == hidden(3)
    assert max(errors(check).values()) < 1e-5

    backend, expected = backend_of(file), model(torch.tensor(IDS[None])).logits[0]
    backend.run(ModelBatch({"input_ids": IDS[None]}, np.arange(1)), None, None)
    np.testing.assert_allclose(backend.decode(IDS, 3), expected[3:], atol=1e-4)


def test_decoding_shows_a_broken_cache_and_needs_one(decoder, encoder, tmp_path):
    model = decoder[0]
    found = backend_of(with_cache(tmp_path / "model.onnx", model, forgets=True)).decode(IDS, 3)
    assert np.abs(found - model(torch.tensor(IDS[None])).logits[0, 3:].numpy()).max() > 0.1
    assert backend_of(encoder[1]).decode(IDS, 3) is None


def test_positions_are_counted_from_the_first_token_after_padding(decoder):
    model, file = decoder
    mask = np.array([[1] * 7, [0] * 3 + [1] * 4])
    batch = {"input_ids": np.stack([IDS, IDS]) * mask, "attention_mask": mask}
    found = backend_of(file).run(ModelBatch(batch, np.arange(2)), ["logits"], None)["logits"]
    np.testing.assert_allclose(
        found[1, 3:], model(torch.tensor(IDS[None, 3:])).logits[0], atol=1e-4
    )


def test_stop_tokens_come_from_the_generation_config_or_else_the_config(decoder, tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(decoder[1].read_bytes())
    assert not backend_of(file).info.text.stop_tokens
    decoder[0].config.save_pretrained(tmp_path)
    assert backend_of(file).info.text.stop_tokens == [3]
    hf.GenerationConfig(eos_token_id=[5, 6]).save_pretrained(tmp_path)
    assert backend_of(file).info.text.stop_tokens == [5, 6]
