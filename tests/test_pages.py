"""The pages, in a real browser with the network off."""

import os
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import twinlens as tl
from tests.lens.measures.cases import related
from twinlens.lens.report.parting import parting_of_pairs


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("install Chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, folder):
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 900}) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on(
            "request", lambda asked: asked.url.startswith("http") and problems.append(asked.url)
        )
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        yield page
        assert not problems


def test_a_studys_page(browser, tiny_run):
    with opened(browser, tiny_run) as page:
        assert "of the 4 trained models learned the task" in page.inner_text("#findings")
        assert page.locator("figure svg.marks").count() == page.locator("figure").count() >= 9
        page.locator("#link .mark-symbol.role-mark path").first.hover(force=True)
        expect(page.locator("#vg-tooltip-element")).to_contain_text("decoder-w")

        before = page.locator("#attention svg.marks").inner_html()
        page.locator("#attention select").first.select_option("decoder-w8-s0")
        page.wait_for_function(
            "before => document.querySelector('#attention svg.marks').innerHTML != before",
            arg=before,
        )
        assert page.locator("#attention .mark-symbol.role-mark path").count() >= 8


def test_a_users_names_stay_text(browser, tmp_path):
    name, (x, y) = "</script><b>x", related()
    tl.compare({"a": {name: x, "other": -x}, "<i>b": y}, ["cka", "rsa"]).save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert name in page.locator("figure svg.marks").first.text_content()
        page.locator(".mark-rect.role-mark path").first.hover()
        expect(page.locator("#vg-tooltip-element")).to_contain_text(name)
        assert page.locator("b, i").count() == 0

        expect(page.locator("#scores_rsa")).to_be_hidden()
        page.select_option("#picker", "rsa")
        expect(page.locator("#scores_cka")).to_be_hidden()
        page.locator("#scores_rsa .mark-rect.role-mark path").first.hover()
        expect(page.locator("#vg-tooltip-element")).to_contain_text(f"{tl.score(x, y, 'rsa'):.3f}")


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
