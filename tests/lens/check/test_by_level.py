"""A check's scores for each level of a property."""

import json

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.command import twinlens

RARE = np.arange(600) % 5 == 0
X = np.column_stack([np.random.default_rng(0).standard_normal((600, 4)), RARE])


def model(damage):
    """It is damaged only on the rare inputs."""

    def run(x):
        hidden = x[:, :4] + damage * x[:, 4:] * x[:, 3::-1]
        return {"hidden": hidden, "logits": hidden}

    return run


def test_each_level_is_the_check_of_its_inputs_for_every_candidate():
    result = tl.check(model(0), {"mild": model(0.3), "bad": model(1)}, X, by={"rare": RARE})["bad"]
    rare = result.breakdown.query("level == 'True'")
    np.testing.assert_allclose(rare.value, tl.check(model(0), model(1), X[RARE]).table.value)
    assert "at rare True" in result.summary


@pytest.mark.slow
def test_the_command_saves_the_levels(tmp_path):
    for name, damage in (("a", 0), ("b", 1)):
        np.savez(tmp_path / name, **model(damage)(X))
    np.save(tmp_path / "rare.npy", RARE)
    arguments = ["check", "a.npz", "b.npz", "--by", "rare.npy", "--out", "out", "--json"]
    printed = json.loads(twinlens(*arguments, cwd=tmp_path).stdout)
    saved = tl.load(tmp_path / "out")
    np.testing.assert_allclose(
        pd.DataFrame(printed["breakdown"]).value, saved.breakdown.value, atol=1e-12
    )
    assert saved.summary == printed["summary"]
    assert 'id="breakdown_rare_kl_divergence"' in (tmp_path / "out/report.html").read_text()
