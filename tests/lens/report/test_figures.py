"""What the figures and the first screen say, without a browser."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import vl_convert

import twinlens as tl
from twinlens.lens.report.parting_chart import parting_of_pairs
from twinlens.lens.report.style import CATEGORIES

X, Y = np.random.default_rng(0).standard_normal((2, 200, 4))

# On linear RGB, from Machado, Oliveira and Fernandes (2009), at full severity.
VISION = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def test_each_parting_panel_has_its_own_layers_in_forward_order():
    layers = {"deep": ["0", "2", "4", "readout"], "shallow": ["0", "1", "2", "readout"]}
    table = pd.DataFrame(
        {"model_a": "a", "model_b": name, "component_b": layer, "kind": "total", "share": 0.5}
        for name, own in layers.items()
        for layer in own
    )
    (figure,) = parting_of_pairs(table.assign(split="", measure="stitching"))
    panels = figure.chart.to_dict()["concat"]
    axes = [panel["layer"][0]["encoding"]["x"]["scale"]["domain"] for panel in panels]
    assert axes == list(layers.values())
    for layer in panels[0]["layer"]:
        assert layer["encoding"]["color"]["legend"]["values"] == ["Running total"]
        assert layer["encoding"]["tooltip"]


def as_seen(colour, vision):
    """In CIELAB, where a distance of about 2 can just be noticed."""
    rgb = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    to_xyz = np.array(
        [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
    )
    x, y, z = np.cbrt(to_xyz @ np.clip(vision @ linear, 0, 1) / to_xyz.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISION)
def test_colour_blind_readers_can_tell_the_categories_apart(vision):
    seen = [as_seen(colour, np.array(VISION[vision])) for colour in CATEGORIES]
    assert min(np.linalg.norm(a - b) for a, b in combinations(seen, 2)) > 15


@pytest.mark.slow
@pytest.mark.parametrize("present", [True, False])
def test_a_legend_names_what_is_drawn(present):
    dots = tl.compare({"a": X, "b": Y}, "cka", intervals=present).plot()
    assert (">95% interval<" in vl_convert.vegalite_to_svg(dots.to_dict())) == present
    cells = tl.compare({"a": {"x": X, "y": 0 * Y if present else Y}, "b": Y}, "cka").plot()
    assert (">No score<" in vl_convert.vegalite_to_svg(cells.to_dict())) == present


def test_the_answer_gives_the_scores_in_plain_words():
    outputs = np.eye(2)[np.arange(200) % 2]
    flipped = np.concatenate([outputs[:50, ::-1], outputs[50:]])
    result = tl.compare({"a": {"l": X, "logits": outputs}, "b": {"l": X + Y, "logits": flipped}})
    inside, outside = result._page().answer
    assert f"by cka_debiased, their layers score {tl.score(X, X + Y):.3f}." in inside
    assert outside == "In behaviour, they give different answers for 25.0% of predictions."
