"""PyTorch modules, against activations taken by hand."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import twinlens as tl

RANDOM = torch.Generator().manual_seed(0)
X, LABELS = torch.randn(400, 6, generator=RANDOM), torch.randint(3, (400,), generator=RANDOM)
TEXTS = [torch.randint(1, 20, (2 + number % 7,), generator=RANDOM) for number in range(90)]


def mlp(seed):
    torch.manual_seed(seed)
    layers = (
        nn.Linear(6, 8),
        nn.ReLU(inplace=True),
        nn.BatchNorm1d(8),
        nn.Dropout(),
        nn.Linear(8, 3),
    )
    return nn.Sequential(*layers)


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(2 * x)


class Tagger(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.unused = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
        )
        self.head = nn.Linear(8, 4)

    def forward(self, input_ids, attention_mask):
        return self.head(
            self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        )


def padded(size, side="right"):
    groups = (TEXTS[start : start + size] for start in range(0, len(TEXTS), size))
    ids = (
        nn.utils.rnn.pad_sequence(group, batch_first=True, padding_side=side) for group in groups
    )
    return [{"input_ids": each, "attention_mask": each > 0} for each in ids]


def test_capture_takes_a_layer_before_an_in_place_relu_and_leaves_the_module_as_it_was():
    model = mlp(0)
    model[3].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    captured = tl.capture(model, X)
    assert list(captured) == ["0", "1", "2", "4", "logits"]
    np.testing.assert_allclose(captured["0"], model[0](X).detach(), atol=1e-6)
    with pytest.raises(tl.InputError, match=r"failed on a batch.*shapes"):
        tl.capture(model, X[:, :5])
    assert [layer.training for layer in model.modules()] == [True] * 4 + [False, True]
    assert not any(layer._forward_hooks for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda h: h, lambda h: (h, None), lambda h: {"a": None, "h": h}])
def test_a_layer_may_return_a_tensor_a_tuple_or_a_mapping(wrap):
    assert np.array_equal(tl.capture(nn.Sequential(Wrapped(wrap)), X)["0"], 2 * X)


def test_a_layer_called_twice_gives_two_components():
    twice = tl.subject(nn.Sequential(Wrapped(abs)), forward=lambda module, x: module(module(x)))
    captured = tl.capture(twice, X)
    assert np.array_equal(captured["0"], 2 * abs(X))
    assert np.array_equal(captured["0#2"], 4 * abs(X))


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: (X, LABELS),
        lambda: DataLoader(TensorDataset(X, LABELS), batch_size=7),
        lambda: DataLoader(TensorDataset(X, LABELS), batch_size=64, shuffle=True),
        lambda: zip(X.double().numpy().reshape(40, 10, 6), LABELS.reshape(40, 10), strict=True),
        lambda: [{"input": X, "labels": LABELS}],
    ],
)
def test_every_kind_of_batch_gives_the_scores_of_the_arrays(inputs):
    models, names = {"a": mlp(0), "b": mlp(1)}, ["cka", "error_consistency"]
    arrays = {name: {"0": model[0](X), "logits": model.eval()(X)} for name, model in models.items()}
    expected = tl.compare(arrays, names, labels=LABELS).table
    table = tl.compare(models, names, inputs=inputs(), layers="0").table
    assert list(table["value"]) == pytest.approx(list(expected["value"]), abs=1e-6)
    assert list(table["rows"]) == [400, 400]


@pytest.mark.parametrize("pool", [None, "mean", "first", "last"])
def test_padding_and_batch_size_change_no_score(pool):
    models = {"a": Tagger(0), "b": Tagger(1)}
    alone, *others = (
        tl.compare(models, inputs=inputs, pool=pool).table
        for inputs in (padded(1), padded(16), padded(16, "left"))
    )
    assert list(alone["component_a"].unique()) == [
        "embed",
        "encoder.layers.0",
        "encoder.layers.1",
        "head",
        "logits",
    ]
    assert alone["rows"].iloc[-1] == sum(map(len, TEXTS))
    assert alone["rows"].iloc[0] == (90 if pool else sum(map(len, TEXTS)))
    for table in others:
        np.testing.assert_allclose(table[["value", "low"]], alone[["value", "low"]], atol=1e-5)


def test_rows_are_real_tokens_grouped_by_example():
    model = Tagger(0)
    batches = [(batch["input_ids"],) for batch in padded(16, "left")]
    tagger = tl.subject(
        model, layers="embed", mask=lambda b: b[0] > 0, forward=lambda m, b: m(b[0], b[0] > 0)
    )
    captured = tl.capture(tagger, batches, drop_first=True)
    assert np.array_equal(
        captured["embed"], model.embed(torch.cat([t[1:] for t in TEXTS])).detach()
    )
    assert list(np.bincount(captured.groups)) == [len(text) - 1 for text in TEXTS]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("head.weight", "no layer 'head.weight'. The nearest are: head"),
        ("unused", "never calls unused"),
    ],
)
def test_a_wrong_layer_is_explained(layers, message):
    with pytest.raises(tl.InputError, match=message):
        tl.capture(tl.subject(Tagger(0), layers=layers), padded(16))


def test_a_star_stops_at_a_dot():
    captured = tl.capture(tl.subject(Tagger(0), layers="encoder.layers.*"), padded(16))
    assert list(captured) == ["encoder.layers.0", "encoder.layers.1", "logits"]


def test_feature_maps_are_pooled_flattened_or_taken_by_position():
    images = torch.randn(8, 2, 4, 4, generator=RANDOM)
    a, b = nn.Sequential(nn.Conv2d(2, 3, 1)), nn.Sequential(nn.Conv2d(2, 5, 2, stride=2))
    maps = a(images).detach()
    for pool, rows in {
        None: maps.mean(dim=(2, 3)),
        "flatten": maps.flatten(1),
        "positions": maps.permute(0, 2, 3, 1).reshape(-1, 3),
    }.items():
        np.testing.assert_allclose(
            tl.capture(tl.subject(a, pool=pool), images)["0"], rows, atol=1e-6
        )
    for pool in ("mean", "flatten"):
        assert tl.compare({"a": a, "b": b}, "cka", inputs=images, pool=pool).table["value"][0] > 0
    with pytest.raises(tl.InputError, match="a/0 has 4 × 4, b/0 has 2 × 2"):
        tl.compare({"a": a, "b": b}, inputs=images, pool="positions")


def test_a_series_is_compared_layer_by_layer_and_drawn_as_curves():
    series = {f"step {number}": mlp(number) for number in range(5)}
    for options, title in (
        ({"pairs": "consecutive"}, "the one before"),
        ({"against": "step 4"}, "step 4"),
    ):
        result = tl.compare(series, "cka", inputs=X, **options)
        assert len(result.table) == 4 * 4
        spec = result.plot("cka").to_dict()
        assert spec["mark"]["type"] == "line"
        assert spec["encoding"]["x"]["title"].endswith(title)
    assert len(tl.compare({"alone": mlp(0)}, "cka", inputs=X).table) == 4 * 5 // 2


def test_a_mask_is_never_taken_for_labels_or_dropped():
    (batch,) = padded(90)
    ids, mask = batch["input_ids"], batch["attention_mask"].long()
    for parts in ((ids, mask), (ids, mask, LABELS[:90])):
        with pytest.raises(tl.InputError, match="may not be"):
            tl.capture(Tagger(0), [parts])
    with pytest.raises(tl.InputError, match="examples × positions"):
        tl.capture(tl.subject(Tagger(0), mask=lambda b: mask.sum(dim=1)), [batch])
    with pytest.raises(tl.InputError, match="padding would count there"):
        tl.capture(tl.subject(Tagger(0), mask=lambda b: mask[:, 1:]), [batch])

    model = nn.Sequential(nn.Embedding(20, 8))
    subjects = {"plain": model, "masked": tl.subject(model, mask=lambda b: b > 0)}
    assert tl.compare(subjects, "cka", inputs=[ids], pool="mean").table["value"][
        0
    ] == pytest.approx(1)


def test_a_shuffling_loader_is_never_lined_up_with_anything_else(tmp_path):
    models, data = {"a": mlp(0), "b": mlp(1)}, torch.utils.data
    shuffled = DataLoader(X, batch_sampler=data.BatchSampler(data.RandomSampler(X), 50, False))
    with pytest.raises(tl.InputError, match="may shuffle"):
        tl.compare(models, "accuracy_gap", inputs=shuffled, labels=LABELS)
    captured = {seed: tl.capture(mlp(seed), shuffled) for seed in (0, 1)}
    with pytest.raises(tl.InputError, match="different shuffles"):
        tl.compare(captured)

    np.save(path := tmp_path / "labels.npy", LABELS)
    listed = tl.compare(models, "accuracy_gap", inputs=list(DataLoader(X, 50)), labels=path)
    expected = tl.compare(models, "accuracy_gap", inputs=[{"image": X, "label": LABELS.float()}])
    assert listed.table["value"][0] == pytest.approx(expected.table["value"][0])


def test_a_transformer_with_positions_first_is_turned_throughout():
    layer = nn.TransformerEncoderLayer(6, 2, 8)
    encoder = nn.TransformerEncoder(layer, 1, nn.Identity(), enable_nested_tensor=False)
    turned = tl.subject(
        encoder, layers=["layers.0", "norm"], forward=lambda m, x: m(x.transpose(0, 1)).sum()
    )
    captured = tl.capture(turned, [X.reshape(20, 20, 6)])
    assert np.array_equal(captured["layers.0"], captured["norm"])
