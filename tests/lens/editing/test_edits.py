"""`capture(edit=...)`, against the same change made by hand on one example at a time."""

import numpy as np
import pytest
import torch
from torch import nn

import twinlens as tl
from tests.lens.backends.exports.exporting import exported
from tests.lens.check.models import TEXTS, blocks_of, tiny
from tests.lens.sources.samples import TOKENIZER

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.standard_normal((40, 4)), RNG.standard_normal((3, 4, 4))
FEW = TEXTS[:7]


def close(found, expected, atol=1e-4):
    np.testing.assert_allclose(found, expected, atol=atol)


def centred(rows):
    """It depends on every row, and on their order."""
    return (rows - rows.mean(axis=0)) * np.linspace(0.5, 2, len(rows))[:, None]


class Perceptron:
    info = tl.ModelInfo()

    def run(self, batch, record, edit):
        x, found = batch.inputs, {}
        for name, weights in zip("ab", WEIGHTS, strict=False):
            found[name], x = self.edited(np.tanh(x @ weights), (edit or {}).get(name, np.asarray))
        return found | {"logits": x @ WEIGHTS[2]}

    def edited(self, x, change):
        """What it shows, and what it goes on with."""
        return (change(x),) * 2


@pytest.mark.parametrize(
    ("change", "by_hand", "said"),
    [
        ("zero", np.zeros_like, "set to zero"),
        ("mean", lambda x: 0 * x + x.mean(axis=0), "set to its mean"),
        (0.5, lambda x: 0 * x + 0.5, "replaced"),
        ([1, 2, 3, 4], lambda x: 0 * x + [1, 2, 3, 4], "replaced"),
        (X, lambda x: X, "replaced"),
        (centred, centred, "passed through a function"),
    ],
)
def test_each_kind_of_edit_on_batches_that_can_be_read_only_once(change, by_hand, said):
    found = tl.capture(Perceptron(), iter(np.split(X, [7, 30])), edit={"a": change})
    a = by_hand(np.tanh(X @ WEIGHTS[0]))
    close(found["a"], a)
    close(found["logits"], np.tanh(a @ WEIGHTS[1]) @ WEIGHTS[2])
    assert f"a {said}" in found.reading


def test_a_later_edit_sees_an_earlier_one():
    found = tl.capture(Perceptron(), X, edit={"b": "mean", "a": np.abs})
    close(found["b"][0], np.tanh(np.abs(np.tanh(X @ WEIGHTS[0])) @ WEIGHTS[1]).mean(axis=0))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("a", "by the layers' names"),
        ({"a": "average"}, "'zero', 'mean', an array or a function"),
        ({"c": "zero"}, "no layer 'c'"),
        ({"logits": "zero"}, "Nothing comes after"),
        ({"*": "zero", "b": "mean"}, "b is given two edits"),
        ({"a": [1, 2]}, "2 values, but the layer has 4"),
        ({"a": X[:5]}, r"shape \(5, 4\), but the layer has \(40, 4\)"),
        ({"a": lambda x: x.fill(0)}, "is None"),
        ({"a": lambda x: x * np.nan}, "finite"),
        ({"a": {"x": 1}}, "finite real numbers"),
    ],
)
def test_a_bad_edit_is_explained(edit, message):
    with pytest.raises(tl.InputError, match=message):
        tl.capture(Perceptron(), X, edit=edit)


def careless(edited):
    return type("Careless", (Perceptron,), {"edited": staticmethod(edited)})()


@pytest.mark.parametrize(
    ("subject", "inputs", "message"),
    [
        ({"a": X}, None, "no network to edit"),
        (lambda x: {"a": x}, X, "can only be called"),
        (careless(lambda x, change: (x, x)), X, "does not apply an edit"),
        (careless(lambda x, change: (change(x), x)), X, "nor any other captured layer depend on a"),
        (careless(lambda x, change: (x, change(x))), X, "does not give a back"),
    ],
)
def test_an_edit_that_would_not_be_made_is_refused(subject, inputs, message):
    with pytest.raises(tl.InputError, match=message):
        tl.capture(subject, inputs, edit={"a": "zero"})


def test_the_output_of_an_lstm_whose_last_state_is_used_instead_is_refused():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(self.lstm(x)[1][0][-1])

    with pytest.raises(tl.InputError, match="depend on lstm"):
        tl.capture(Classifier(), torch.tensor(X).reshape(8, 5, 4), edit={"lstm": "zero"})


@pytest.mark.parametrize("pool", ["mean", "flatten"])
def test_a_feature_map_has_a_mean_for_each_channel_whatever_the_pooling(pool):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(3 * 4 * 5, 4))
    images = torch.randn(10, 2, 5, 6)
    subject = tl.subject(net.requires_grad_(False), layers="1", pool=pool, batch_size=4)
    maps = net[0](images)
    expected = net[1:](maps.mean((0, 2, 3), keepdim=True).expand_as(maps))
    close(tl.capture(subject, images, edit={"0": "mean"})["logits"], expected)


def one_at_a_time(model, layer, change):
    """The logits of texts that are run alone, so with no padding, with one module changed."""
    texts = [torch.tensor([TOKENIZER(text)["input_ids"]]) for text in FEW]
    own = []
    with layer.register_forward_hook(lambda *call: own.append(call[2][0])):
        for ids in texts:
            model(ids)
    rows = torch.tensor(change(torch.cat(own).numpy())).float().split([len(x) for x in own])
    logits = []
    for ids, written in zip(texts, rows, strict=True):
        with layer.register_forward_hook(lambda *call, written=written: written[None]):
            logits.append(model(ids).logits[0])
    return torch.cat(logits).numpy()


@pytest.fixture(scope="module")
def llama():
    return tiny("LlamaForCausalLM", num_hidden_layers=2)


def of(model, **options):
    return tl.subject(model, tokenizer=TOKENIZER, batch_size=3, **options)


@pytest.mark.parametrize(
    ("change", "by_hand"), [("mean", lambda x: 0 * x + x.mean(axis=0)), (centred, centred)]
)
def test_padding_is_no_part_of_an_edit_of_a_hugging_face_model(llama, change, by_hand):
    assert len({len(text.split()) for text in FEW}) > 2
    found = tl.capture(of(llama), FEW, edit={"hidden.1": change})
    close(found["logits"], one_at_a_time(llama, blocks_of(llama)[0], by_hand))


def test_a_model_that_has_shown_its_hidden_states_before():
    """transformers then keeps hooks of its own on it, which come before any that are added."""
    model = tiny("LlamaForCausalLM", num_hidden_layers=2)
    model(torch.tensor([[5, 6]]), output_hidden_states=True)
    for layer in ("hidden.1", "model.layers.0"):
        found = tl.capture(of(model, layers="hidden.*"), FEW, edit={layer: "zero"})
        assert not found["hidden.1"].any()


def test_modules_and_hidden_states_are_edited_in_the_order_that_they_are_run(llama):
    mlp, subject = "model.layers.1.mlp", of(llama, layers="hidden.-1")
    first = tl.capture(subject, FEW, edit={"hidden.1": centred, mlp: np.asarray})
    close(first["logits"], one_at_a_time(llama, blocks_of(llama)[0], centred))
    with pytest.raises(tl.InputError, match="also edited under another name"):
        tl.capture(subject, FEW, edit={"hidden.0": "zero", "model.embed_tokens": "mean"})


def test_a_masked_language_model_keeps_its_layers_of_the_unmasked_text():
    bert = of(tiny("BertForMaskedLM", num_hidden_layers=2))
    plain, same = tl.capture(bert, FEW), tl.capture(bert, FEW, edit={"hidden.1": np.asarray})
    for name in plain:
        close(same[name], plain[name])
    negated = tl.capture(bert, FEW, edit={"hidden.1": np.negative})
    close(negated["hidden.1"], -plain["hidden.1"])
    assert np.abs(negated["logits"] - plain["logits"]).max() > 0.1


@pytest.mark.slow
def test_an_onnx_file_is_edited_as_its_original_is(llama, tmp_path):
    file = exported(tmp_path / "model.onnx", llama, "logits")
    edit = {"hidden.0": centred, "hidden.1": "mean"}
    for edits in ({"hidden.1": centred}, edit):
        found, expected = (tl.capture(of(x), FEW, edit=edits) for x in (file, llama))
        for name in expected:
            close(found[name], expected[name])


@pytest.mark.gguf
@pytest.mark.parametrize("last", ["mean", centred])
def test_a_gguf_file_is_edited_as_its_original_is(tmp_path, last):
    from tests.lens.backends.gguf_files import texts, tiny_model, tiny_tokenizer, write_gguf

    model, edit = tiny_model(), {"hidden.1": last, "hidden.0": centred}
    found = tl.capture(write_gguf(tmp_path / "model.gguf", model), texts()[:5], edit=edit)
    expected = tl.capture(tl.subject(model, tokenizer=tiny_tokenizer()), texts()[:5], edit=edit)
    for name, rows in expected.items():
        close(found[name], rows, atol=0.01 * np.abs(rows).max())
