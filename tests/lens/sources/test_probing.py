"""What only trying a model shows: its axes, leaks from padding, randomness and wrappers."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import twinlens as tl

RANDOM = torch.Generator().manual_seed(0)
IMAGES = torch.randn(12, 3, 8, 8, generator=RANDOM)
TEXTS = [torch.randint(1, 20, (2 + number % 7,), generator=RANDOM) for number in range(20)]
IDS = nn.utils.rnn.pad_sequence(TEXTS, batch_first=True)
PADDED = [{"input_ids": IDS, "attention_mask": IDS > 0}]


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def embedding_then(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 8), *layers)


def captured(model, layer, inputs=PADDED, **options):
    subject = tl.subject(model, layers=layer, forward=lambda m, b: m(b["input_ids"]), **options)
    return tl.capture(subject, inputs)


@pytest.mark.parametrize("channels", [4, 24], ids=["a cube", "wide"])
def test_channels_last(channels):
    convolution = nn.Conv2d(3, channels, 2, 2)
    model = nn.Sequential(convolution, Applying(lambda x: x.permute(0, 2, 3, 1)))
    found = tl.capture(model, IMAGES)
    np.testing.assert_allclose(found["1"], convolution(IMAGES).mean((2, 3)).detach(), atol=1e-6)
    assert "channels last in 1" in found.reading


TURNED = {
    "sequence first": lambda x: x.transpose(0, 1),
    "channels first": lambda x: x.transpose(1, 2),
    "heads last": lambda x: x.unflatten(2, (2, 4)),
    "heads first": lambda x: x.unflatten(2, (2, 4)).transpose(1, 2),
    "folded into the examples": lambda x: x.flatten(0, 1),
}


@pytest.mark.parametrize("pool", [None, "mean", "last"])
@pytest.mark.parametrize("layout", TURNED)
def test_a_sequence_gives_the_same_rows_however_its_axes_lie(layout, pool):
    model = embedding_then(Applying(TURNED[layout]))
    found = captured(model, ["0", "1"], pool=pool)
    np.testing.assert_allclose(found["1"], found["0"], atol=1e-6)
    assert found["0"].shape == (20 if pool else sum(map(len, TEXTS)), 8)


def test_a_one_dimensional_convolution_has_its_features_first():
    model, signals = nn.Sequential(nn.Conv1d(2, 3, 1)), torch.randn(8, 2, 5, generator=RANDOM)
    for axis in (None, 1):
        found = tl.capture(tl.subject(model, feature_axis=axis, pool="mean"), signals)
        np.testing.assert_allclose(found["0"], model(signals).mean(dim=2).detach(), atol=1e-6)


def test_axes_that_no_trial_can_show_are_asked_about():
    model = nn.Sequential(nn.Flatten(), Applying(lambda x: x.reshape(-1, 4, 6, 8)), nn.LayerNorm(8))
    with pytest.raises(tl.InputError, match="feature_axis"):
        tl.capture(tl.subject(model, layers="1"), IMAGES)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_would_leak_into_real_positions_is_not_used(side):
    model = embedding_then(Applying(lambda x: x + x.mean(dim=1, keepdim=True)))
    ids = nn.utils.rnn.pad_sequence(TEXTS, batch_first=True, padding_side=side)
    found = captured(model, "1", [{"input_ids": ids, "attention_mask": ids > 0}])
    alone = torch.cat([model(text[None])[0] for text in TEXTS]).detach()
    np.testing.assert_allclose(found["1"], alone, atol=1e-6)
    assert "run without padding" in found.reading


def test_a_model_that_mixes_its_examples_is_run_on_each_alone():
    model = nn.Sequential(nn.Flatten(), Applying(lambda x: x / x.abs().max()))
    found = tl.capture(model, IMAGES)
    np.testing.assert_allclose(found["1"], torch.cat([model(x[None]) for x in IMAGES]))
    assert "each example run alone" in found.reading


def test_a_random_model_gets_the_same_draws_on_both_sides_and_others_for_each_example():
    model = nn.Sequential(Applying(nn.functional.dropout))
    rows = tl.capture(model, torch.ones(12, 50))["0"]
    assert len(np.unique(rows, axis=0)) == 12
    result = tl.compare({"a": model, "b": model}, "cka", inputs=IMAGES.flatten(1))
    assert result.table["value"][0] == pytest.approx(1)
    rng = np.random.default_rng(0)
    with pytest.raises(tl.InputError, match="even when it is seeded"):
        tl.capture(lambda x: x + rng.random(x.shape), np.ones((9, 4)))


def test_a_transformer_that_takes_the_examples_for_positions_is_refused():
    torch.manual_seed(0)
    with pytest.raises(tl.InputError, match="batch_first"):
        tl.capture(nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8)), IMAGES[:, 0])


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_module_keeps_its_layers(wrap):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Tanh(), nn.Linear(8, 3))
    wrapped, plain = wrap(copy.deepcopy(model)), tl.capture(model, IMAGES)
    wrapped(IMAGES)
    found = tl.capture(wrapped, IMAGES)
    assert list(found) == list(plain)
    np.testing.assert_allclose(found["2"], plain["2"], atol=1e-6)


def test_everything_works_in_inference_mode_and_leaves_the_model_as_it_was():
    models = {name: nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3)) for name in "ab"}
    options = {"measures": ["cka", "fisher_cka", "stitching"], "inputs": IMAGES.reshape(-1, 8)}
    outside = tl.compare(models, **options).table["value"]
    with torch.inference_mode():
        inside = tl.compare(models, **options).table["value"]
    assert outside.notna().all()
    assert list(inside) == pytest.approx(list(outside))
    assert all(weight.grad is None for weight in models["a"].parameters())
    torch.save(models["a"], io.BytesIO())


@pytest.mark.parametrize(
    ("size", "drop_first", "start"), [(99, None, 1), (99, False, 0), (0, None, 0)]
)
def test_a_first_position_that_dominates_is_left_out_of_a_mean(size, drop_first, start):
    model = embedding_then(Applying(lambda x: x + size * (torch.arange(x.shape[1]) == 0)[:, None]))
    subject = tl.subject(model, pool="mean", layers="1", mask=lambda x: x > 0)
    found = tl.capture(subject, [IDS], drop_first=drop_first)
    expected = torch.stack([model(text[None])[0, start:].mean(dim=0) for text in TEXTS])
    np.testing.assert_allclose(found["1"], expected.detach(), atol=1e-5)
    assert ("without the first position" in found.reading) == start


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)

    def forward(self, x, y=None):
        h = self.embed(x)
        return {"logits" if y is None else "features": h.sum(dim=1), "other": h}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (IDS, "runs of one value, as if padded"),
        (IDS.flip(1), "runs of one value, as if padded"),
        ({"x": IDS[:, :2], "lengths": IDS[:, 0]}, "have 'lengths', as if padded"),
        ({"x": IDS[:, :2], "y": IDS[:, 0]}, "the argument 'y'"),
        ((IDS[:, :2], IDS[:, 0]), "the argument 'y'"),
    ],
)
def test_a_part_of_a_batch_is_never_passed_over_in_silence(batch, message):
    with pytest.raises(tl.InputError, match=message):
        tl.capture(tl.subject(Reading(), pool="mean"), [batch])


def test_a_dictionary_without_logits_has_no_predictions():
    subject = tl.subject(Reading(), pool="mean", forward=lambda module, x: module(x, y=1))
    table = tl.compare({"a": subject, "b": subject}, inputs=[IDS[:, :2]]).table
    assert np.isnan(table["value"].iloc[-1])
    assert "returns several tensors" in table["note"].iloc[-1]
