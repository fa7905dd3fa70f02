"""Patching blames the layer that was damaged."""

import copy

import pytest
import torch
import transformers
from torch import nn

import twinlens as tl
from tests.lens.sources.samples import TOKENIZER, sentences


@pytest.mark.parametrize("damaged", [0, 2])
def test_the_share_is_nothing_before_a_damaged_layer_and_all_from_it_on(damaged):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 3, "n_head": 2, "initializer_range": 0.3}
    words = {"vocab_size": len(TOKENIZER), "bos_token_id": 2, "eos_token_id": 3}
    sound = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **words))
    nn.init.normal_((harmed := copy.deepcopy(sound)).transformer.h[damaged].mlp.c_fc.weight)
    subjects = {n: tl.subject(m, tokenizer=TOKENIZER) for n, m in {"a": sound, "b": harmed}.items()}
    result = tl.compare(subjects, ["patching", "stitching"], inputs=sentences(40))
    assert set(result.parting["measure"]) == {"patching", "stitching"}
    for _, own in result.parting.query("measure == 'patching'").groupby("model_a"):
        assert list(own["component_b"]) == [*(f"hidden.{n}" for n in range(4)), "readout"]
        assert list(own["share"]) == [*(float(n > damaged) for n in range(4)), 0]
    assert (
        f"Patching a into b shows that they diverge most at hidden.{damaged + 1}" in result.summary
    )


def test_layers_of_other_shapes_leave_their_cell_empty():
    models = {n: nn.Sequential(nn.Linear(4, n), nn.Tanh(), nn.Linear(n, 3)) for n in (5, 6)}
    table = tl.compare(models, "patching", inputs=torch.randn(99, 4)).table
    assert list(table["value"].isna()) == [True] * 4 + [False] * 2
    assert table["note"][0] == "5/0 has 5 features and 6/0 has 6; use stitching"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"components": "all"}, "at 2, which accounts for 100%"),
        ({"layers": ["0", "1"]}, "after 1, which accounts for 100%"),
        ({"layers": "-1"}, "at or before 4, which accounts for 100%"),
    ],
)
def test_the_summary_says_no_more_than_the_chosen_layers_show(options, said):
    torch.manual_seed(1)
    sound = nn.Sequential(*(nn.Linear(4, 4) if n % 2 == 0 else nn.Tanh() for n in range(5)))
    nn.init.normal_((harmed := copy.deepcopy(sound))[2].weight, std=9)
    inputs = 9 * torch.randn(200, 4)
    assert (
        said in tl.compare({"a": sound, "b": harmed}, "patching", inputs=inputs, **options).summary
    )


def test_a_share_counts_only_the_answers_that_become_the_donors():
    torch.manual_seed(0)
    a, b = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3, bias=False)) for _ in "ab")
    b[0].weight.data = a[0].weight.data + b[0].weight.data / 4  # so that they share a basis
    x = torch.randn(200, 4)
    donor, host, patched = (y.argmax(dim=1).numpy() for y in (a(x), b(x), b[1](a[0](x))))
    share = tl.compare({"a": a, "b": b}, "patching", inputs=x).parting["share"][0]
    assert share == pytest.approx((patched == donor)[donor != host].mean())
    assert share < (patched != host)[donor != host].mean()
