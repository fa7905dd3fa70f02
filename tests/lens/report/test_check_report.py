"""A check's summary and charts do not mislead."""

import numpy as np
import pandas as pd

from twinlens.lens.check.damage import Blame
from twinlens.lens.report.check_cause import CauseAccount
from twinlens.lens.report.check_ranking_page import _NEAR, _labels


def test_a_chain_of_near_points_shares_one_label():
    points = pd.DataFrame({"candidate": [*"abcd"], "size": [0, 0.8 * _NEAR, 1.6 * _NEAR, 1]})
    assert _labels(points, np.zeros(4), span=1) == ["a, b, c", "", "", "d"]


def test_an_estimate_that_an_experiment_refutes_is_pointed_out():
    table = pd.DataFrame(
        {
            "module": ["lm_head", "mlp"],
            "kind": ["lm_head", "mlp"],
            "share": [0.98, 0.2],
            "confirmed": [0.19, 0.15],
        }
    )
    blame = Blame(**dict.fromkeys(Blame._fields))
    (said,) = CauseAccount(table, blame, {"examples": 5, "on_other_inputs": True}).paragraphs()
    assert "lm_head, 98%, is too high: restoring its weights removes 19%" in said
    assert said.count("too high") == 1
