"""Scores that would mislead are left empty, or labelled."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import twinlens as tl
from twinlens.lens.report.summary import findings
from twinlens.lens.roles.basis import BasisTest

BY_SENTENCE = Path(__file__).parents[3] / "docs/reproduction/by_sentence"


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5)
    )


def test_patching_is_empty_between_seeds_and_not_for_a_changed_copy():
    a, tuned = network(0), network(0)
    for weights in tuned.parameters():
        weights.data += 0.7 * weights.std().item() * torch.randn_like(weights)
    inputs = 3 * torch.randn(200, 8)
    seeds = tl.compare({"a": a, "b": network(1)}, "patching", inputs=inputs)
    hidden = seeds.table.query("component_a != '4'")
    assert len(hidden) == 8
    assert hidden[["value", "low", "floor"]].isna().all(axis=None)
    assert seeds.parting.empty
    assert "use stitching" in seeds.summary
    copies = tl.compare({"a": a, "b": tuned}, "patching", inputs=inputs)
    assert copies.table["value"].notna().all()
    assert len(copies.parting)


@pytest.mark.parametrize("features", [4, 16, 64])
@pytest.mark.parametrize("rank", [2, 50])
def test_unrelated_features_of_the_same_inputs_seldom_pass_for_a_basis(features, rank):
    rng, passed = np.random.default_rng(0), 0
    inputs = rng.standard_normal((200, rank))
    for _ in range(100):
        test = BasisTest()
        test.add_layers(*np.maximum(inputs @ rng.standard_normal((2, rank, features)), 0))
        passed += test.passed
    assert passed <= 2


@pytest.mark.slow
def test_no_layer_of_two_trained_seeds_can_be_patched():
    run = tl.load(BY_SENTENCE)
    for width in (16, 64):
        seeds = {seed: run.subject(f"decoder-w{width}-s{seed}") for seed in range(2)}
        result = tl.compare(seeds, "patching:examples=40", inputs="unseen_depth")
        assert result.table["value"].isna().all()
        assert "use stitching" in result.summary


@pytest.mark.parametrize(
    ("shares", "said"),
    [
        (
            [0.2, 0.7, 0.8],
            "50% of their 90 disagreements. "
            "That share is an increment: putting in x of a resolves 20% of them, "
            "and putting in y resolves 70%.",
        ),
        ([0.7, 0.8, 0.9], "70% of their 90 disagreements."),
    ],
)
def test_a_share_that_is_an_increment_is_called_one(shares, said):
    x = np.random.default_rng(0).standard_normal((50, 3))
    result = tl.compare({"a": x, "b": x}, "cka")
    parting = pd.DataFrame({"component_a": [*"xyz"], "component_b": [*"xyz"], "share": shares})
    parting = parting.assign(model_a="a", model_b="b", split="", kind="total")
    parting = parting.assign(disagreements=90, measure="stitching")
    declared = {"cka": {"direction": "similarity", "range": [0, 1], "symmetric": True}}
    (text,) = findings(result.table, parting, result.links, result.noise_ceiling, declared)
    assert text.endswith(said)


def test_the_summary_says_when_feature_maps_were_averaged():
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Conv2d(1, 4, 1))
    images = torch.randn(60, 1, 6, 6)
    mirrored = nn.Sequential(nn.Conv2d(1, 4, 1))
    mirrored.load_state_dict(layer.state_dict())
    mirrored.register_forward_pre_hook(lambda _, given: given[0].flip(-1))
    models = {"a": layer, "b": mirrored}
    averaged, whole = (
        tl.compare(models, "cka_debiased", inputs=images, pool=pool) for pool in (None, "flatten")
    )
    assert averaged.table["value"][0] == pytest.approx(1)
    assert averaged.table["averaged_map"].all()
    assert "Feature maps were averaged" in averaged.summary
    assert "averaged" not in whole.summary
    assert "averaged_map" not in whole.table
