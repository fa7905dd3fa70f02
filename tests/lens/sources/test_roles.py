"""The measures of role on PyTorch modules and Hugging Face models."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

import twinlens as tl
from tests.command import twinlens
from tests.lens.measures.cases import LIVE
from tests.lens.sources.samples import sentences
from twinlens.lens.backends.pytorch.attention import AttentionRecorder
from twinlens.lens.row_index import draws

RANDOM = torch.Generator().manual_seed(0)
X, TOKENS = torch.randn(300, 6, generator=RANDOM), torch.randint(20, (80, 7), generator=RANDOM)
MASK = torch.arange(7) < torch.randint(2, 8, (80, 1), generator=RANDOM)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3, bias=False))


class Tagger(nn.Module):
    def __init__(self, seed, batch_first=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 4)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.turn = (lambda x: x) if batch_first else lambda x: x.transpose(0, 1)

    def forward(self, input_ids, attention_mask):
        x = self.turn(self.embed(input_ids))
        return self.head(self.turn(self.block(x, src_key_padding_mask=attention_mask == 0)))


def test_fisher_cka_and_stitching_of_modules_are_the_formulas():
    a, b = mlp(0), mlp(1)

    @torch.no_grad()
    def weighted(model):
        x = model[0](X[:100])
        p = model(X[:100]).softmax(dim=1)
        drawn = (p.cumsum(dim=1) < torch.tensor(draws(np.arange(100), 0, 0))[:, None]).sum(dim=1)
        g = ((functional.one_hot(drawn, 3) - p) @ model[2].weight * (x > 0)).double()
        values, vectors = torch.linalg.eigh(g.T @ g)
        return x.double() @ vectors * values.clip(0).sqrt()

    asked = {"inputs": X[:100], "fit_inputs": X[100:], "components": ["0", "1"]}
    table = tl.compare({"a": a, "b": b}, ["fisher_cka", "stitching"], **asked).table
    assert table["value"][0] == pytest.approx(tl.score(weighted(a), weighted(b), "cka"), abs=1e-5)
    with torch.no_grad():
        x, y = functional.pad(a[:2](X), (0, 1), value=1).double(), b[:2](X).double()
        stitched = b[2]((x[:100] @ torch.linalg.lstsq(x[100:], y[100:]).solution).float())
        kept = (stitched.argmax(dim=1) == b(X[:100]).argmax(dim=1)).float().mean()
    cell = table.query("measure == 'stitching' and component_b == '1' and model_b == 'b'")
    assert cell["value"].item() == pytest.approx(kept)
    for model in (a, b):
        assert model.training
        assert all(weight.grad is None for weight in model.parameters())
        assert not any(layer._forward_hooks for layer in model.modules())


def test_neither_the_layout_nor_the_side_of_the_padding_matters():
    def scores(mask, tokens, batch_first):
        models = {str(seed): Tagger(seed, batch_first) for seed in (0, 1)}
        inputs = {"input_ids": tokens, "attention_mask": mask}
        return tl.compare(models, LIVE, inputs=inputs, layers=["embed", "block"]).table["value"]

    expected = scores(MASK, TOKENS, batch_first=True)
    assert expected.between(0.01, 0.999).all()
    np.testing.assert_allclose(scores(MASK, TOKENS, batch_first=False), expected, atol=1e-5)
    order = MASK.to(torch.uint8).argsort(dim=1, stable=True)
    left = scores(MASK.gather(1, order), TOKENS.gather(1, order), batch_first=True)
    np.testing.assert_allclose(left, expected, atol=1e-5)


def test_feature_maps_are_stitched_by_position_from_a_generator():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(5 * 16, 4))
    shuffled = deepcopy(model := nn.Sequential(*layers))
    with torch.no_grad():  # the same network, with its channels in another order
        shuffled[0].weight.copy_(model[0].weight.flip(0))
        shuffled[0].bias.copy_(model[0].bias.flip(0))
        shuffled[3].weight.copy_(model[3].weight.view(4, 5, 16).flip(1).flatten(1))
    images = iter(DataLoader(torch.randn(120, 3, 6, 6), batch_size=10))
    table = tl.compare(
        {"a": model, "b": shuffled}, ["cka", *LIVE], inputs=images, components=["1"]
    ).table
    scored = table.dropna(subset="value")
    assert list(scored["value"]) == pytest.approx([1] * 5)
    assert list(scored["rows"]) == [120, 120, 60, 60, 120]
    assert scored["floor"].max() < 0.8


def test_a_packed_recurrent_layer_is_patched_in_place():
    torch.manual_seed(0)
    model = nn.ModuleDict({"in": nn.Embedding(20, 8), "gru": nn.GRU(8, 8), "out": nn.Linear(8, 4)})

    def forward(model, batch):
        x, lengths = model["in"](batch["input_ids"]), batch["attention_mask"].sum(dim=1)
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return model["out"](rnn.pad_packed_sequence(model["gru"](packed)[0], batch_first=True)[0])

    both = dict.fromkeys("ab", tl.subject(model, layers="gru", forward=forward))
    inputs = {"input_ids": TOKENS, "attention_mask": MASK | (torch.arange(80) % 2 == 0)[:, None]}
    table = tl.compare(both, "stitching", inputs=inputs).table
    assert list(table["value"]) == [1, 1]
    assert table["floor"].max() < 0.8


def test_attention_is_caught_however_it_is_computed():
    q, k, v = torch.randn(3, 5, 2, 4, 6, generator=RANDOM)
    layer = nn.MultiheadAttention(6, 2, batch_first=True)
    with AttentionRecorder(examples=5) as watch:
        plain = (q @ k.mT / 6**0.5).softmax(dim=-1)
        fused = functional.scaled_dot_product_attention(q, k, value=v)
        assert layer(q[:, 0], k[:, 0], v[:, 0], need_weights=False)[1] is None
        q[:, 0].softmax(dim=-1)  # scores over classes, say
    first, second, third = watch.found.values()
    torch.testing.assert_close(fused, plain @ v)
    np.testing.assert_allclose([first, second], [plain, plain], atol=1e-6)
    np.testing.assert_allclose(
        third.mean(axis=1), layer(q[:, 0], k[:, 0], v[:, 0])[1].detach(), atol=1e-6
    )


def test_what_cannot_be_measured_says_why():
    def notes(measure, inputs=X, **options):
        subjects = {name: tl.subject(mlp(seed), **options) for seed, name in enumerate("ab")}
        table = tl.compare(subjects, measure, inputs=inputs).table
        assert table["value"].isna().all()
        return table["note"][0]

    assert "gives no gradient" in notes("fisher_cka", forward=lambda m, x: m(x).detach())
    assert "makes no predictions" in notes("stitching", forward=lambda m, x: m(x)[:, 0])
    assert "pass fit_inputs" in notes("stitching", inputs=[X])
    assert "no attention" in notes("attention_similarity")
    assert "are probabilities" in notes("fisher_cka", forward=lambda m, x: m(x).softmax(dim=1))
    for fit, message in ((X[:0], "are empty"), (X[:, :5], "failed on a batch"), (X, "themselves")):
        with pytest.raises(tl.InputError, match=f"fit_inputs.* {message}"):
            tl.compare({"a": mlp(0), "b": mlp(1)}, "stitching", inputs=X, fit_inputs=fit)


def test_a_layer_whose_gradients_cancel_or_that_is_not_used_is_flagged():
    torch.manual_seed(0)
    model = nn.ModuleDict({"in": nn.Embedding(20, 8), "key": nn.Linear(8, 8), "rnn": nn.RNN(8, 8)})

    def forward(model, tokens):
        x = model["in"](tokens)
        return model["rnn"](((x @ model["key"](x).mT).softmax(-1) @ x).transpose(0, 1))[1][0]

    both = dict.fromkeys("ab", tl.subject(model, forward=forward, pool="mean"))
    table = tl.compare(
        both, ["fisher_cka", "stitching"], inputs=TOKENS, components="matching"
    ).table
    notes = table.groupby(["measure", "component_a"])["note"].first()
    assert "pooling cancels it" in notes["fisher_cka", "key"]
    assert "changes no prediction" in notes["stitching", "rnn"]
    assert "no prediction" not in notes["stitching", "key"]


@pytest.mark.parametrize("groups", [3, 300])
def test_groups_do_not_shrink_the_sample(groups):
    given = {"inputs": X, "groups": np.arange(300) % groups, "components": ["1"]}
    table = tl.compare({"a": mlp(0), "b": mlp(1)}, "fisher_cka:examples=90", **given).table
    assert table["rows"].item() == 90


@pytest.mark.parametrize(
    "kind", ["BertForMaskedLM", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_every_hidden_state_of_a_model_can_be_replaced(kind):
    kind = getattr(transformers, kind)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 2, "num_heads": 2}
    if "T5" not in kind.__name__:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        sizes["num_attention_heads"] = 2
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=20, **sizes))
    inputs = {"input_ids": TOKENS, "attention_mask": MASK.long()}
    if "Masked" in kind.__name__:
        inputs["labels"] = TOKENS.masked_fill(TOKENS % 2 == 0, -100)
    table = tl.compare({"a": model, "b": model}, LIVE, inputs=inputs, components="matching").table
    assert list(table["value"]) == pytest.approx([1] * len(table), abs=1e-5)
    stitched = table.query("measure == 'stitching'")
    assert (stitched["floor"] < 1).all(), "shuffling a state's rows must change some predictions"


@pytest.mark.slow
def test_the_command_on_two_gpt2s(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(sentences(12)))
    models = ["hf:distilbert/distilgpt2", "hf:openai-community/gpt2"]
    measures = [f"--measure={name}" for name in ("attention_similarity", "fisher_cka", "stitching")]
    options = ["--inputs=texts.txt", "--layers=hidden.0", "--layers=hidden.6", "--no-intervals"]
    done = twinlens("compare", *models, *measures, *options, "--out=out", "--json", cwd=tmp_path)
    cells = json.loads(done.stdout)
    assert all(0 <= cell["value"] <= 1 for cell in cells)
    first = [cell for cell in cells if cell["component_a"] == "attention.1"]
    assert max(first, key=lambda cell: cell["value"])["component_b"] == "attention.1"
    assert "may be too low: fitted on" in cells[-1]["note"]
    assert len(tl.load(tmp_path / "out").parting) == 4
    assert (tmp_path / "out/figures/parting.svg").exists()
