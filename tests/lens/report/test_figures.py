"""What the figures show, without a browser."""

import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import vl_convert

import twinlens as tl
from twinlens.lens.report.parting_chart import parting_figure, parting_rows
from twinlens.lens.report.style import CATEGORIES

X, Y = np.random.default_rng(0).standard_normal((2, 200, 4))

# On linear RGB, from Machado, Oliveira and Fernandes (2009), at full severity.
VISION = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.heavy
def test_each_parting_panel_has_its_own_layers_in_forward_order():
    layers = {"deep": ["0", "2", "4", "readout"], "shallow": ["0", "1", "2", "readout"]}
    table = pd.DataFrame(
        {"model_a": "a", "model_b": name, "component_b": layer, "kind": "total", "share": 0.5}
        for name, own in layers.items()
        for layer in own
    )
    table = table.sort_values("component_b", key=lambda names: names != "readout", kind="stable")
    figure = parting_figure(parting_rows(table.assign(split="", measure="stitching")))
    drawn = vl_convert.vegalite_to_svg(figure.chart.to_dict())
    assert re.findall(r">(\d|readout)</text>", drawn) == [*layers["deep"], *layers["shallow"]]
    assert ">Running total<" in drawn
    assert ">This part alone<" not in drawn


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
    dots = tl.compare({"a": X, "b": X + Y}, "cka", intervals=present).plot()
    assert (">95% interval<" in vl_convert.vegalite_to_svg(dots.to_dict())) == present
    a, b = {"x": X, "y": 0 * Y if present else Y}, {"x": X, "y": Y}
    cells = tl.compare({"a": a, "b": b}, "cka").plot()
    assert (">No score<" in vl_convert.vegalite_to_svg(cells.to_dict())) == present


def test_a_saved_heat_maps_colours_span_its_scores():
    a, b = ({"x": X + size * Y, "y": X + 2 * size * Y} for size in (0.1, 0.3))
    result = tl.compare({"a": a, "b": b}, "cka")
    domain = result.plot().to_dict()["encoding"]["color"]["scale"]["domain"]
    assert domain == [result.table["value"].min(), result.table["value"].max()]
    assert domain[0] < 0.95


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"components": "matching"}, {"against": "0"}])
@pytest.mark.parametrize("subjects", [2, 4])
def test_every_chart_is_valid(subjects, options):
    sides = {str(n): {"x": X + n * Y, "y": X**n + Y, "logits": X + n * Y} for n in range(subjects)}
    for figure in tl.compare(sides, **options)._page().figures:
        figure.chart.to_dict(validate=True)
