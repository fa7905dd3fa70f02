"""A study's page as its reader uses it: links, tooltips, dark mode and saved tables."""

import io
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import twinlens as tl
from scripts.publish import published
from tests.jargon import jargon
from tests.lab.report.tables import made_up, page_of, with_tables
from tests.pages.browser import drawn, opened, saved, saved_table, unfold
from tests.pages.programs import is_firefox
from twinlens.lab.paper import figures as paper_figures
from twinlens.lab.report import training_figures
from twinlens.lab.report.study_page import study_page
from twinlens.lens.report.page import Page, publish
from twinlens.support.manifest import read_manifest

pytestmark = pytest.mark.slow

PUBLISHED = Path(__file__).parents[2] / "docs/reproduction"
STEPS = [10, 100, 1000, 10_000]
ACCURACIES = {"m0": [0.2, 0.4, 0.5, 0.3], "m1": [0.6, 0.9, 0.8, 0.96]}
MEANS = np.mean(list(ACCURACIES.values()), axis=0)
DARK_PAPER = (20, 24, 31)


def write(folder, report):
    with patch("twinlens.lens.report.page._write_figure"):
        publish(folder, report)
    return folder


def only(*figures):
    return Page("Title", "Subtitle", [], [], list(figures), settings={"steps": 1})


@pytest.fixture(scope="module")
def by_sentence():
    return published(PUBLISHED / "by_sentence")


@pytest.fixture(scope="module")
def curves():
    """The figure of two seeds' accuracy, whose lines lie far apart."""
    study = made_up(1)
    rows = [
        {"model": model, "step": step, "accuracy": value, "accuracy_on_fewer": value}
        for model, values in ACCURACIES.items()
        for step, value in zip(STEPS, values, strict=True)
    ]
    accuracy = pd.DataFrame(rows).assign(split="unseen_structure")
    study = with_tables(study, accuracy=accuracy, models=study["models"].assign(steps=STEPS[-1]))
    return next(training_figures.accuracy(study))


@pytest.fixture(scope="module")
def with_menus(tmp_path_factory, by_sentence, curves):
    """A page whose first figure has menus, and whose links lead far down."""
    (attention,) = paper_figures.attention(by_sentence)
    later = [replace(curves, name=name, section=name) for name in ("Near", "Far", "Farther")]
    return write(tmp_path_factory.mktemp("with_menus"), only(attention, *later))


def go(page, steps):
    """As the browser's Back and Forward buttons do."""
    page.evaluate(
        """steps => new Promise(arrived => {
            addEventListener("popstate", () => setTimeout(arrived), { once: true });
            history.go(steps);
        })""",
        steps,
    )


def scrolls_to(page, top):
    page.wait_for_function("top => Math.abs(scrollY - top) < 2", arg=top)


def test_back_returns_to_where_a_link_was_followed(browser, with_menus):
    with opened(browser, with_menus) as page:
        menu = page.locator("#attention select").first
        menu.select_option("decoder-w32-s0")
        link = page.get_by_role("link", name="Far", exact=True)
        link.evaluate("link => link.scrollIntoView({ block: 'center' })")
        before, entries = page.evaluate("[scrollY, history.length]")
        link.click()
        expect(page.locator("#Far h3")).to_be_in_viewport()
        after = page.evaluate("scrollY")
        assert 0 < before < after
        assert page.evaluate("history.length") == entries + 1

        go(page, -1)
        scrolls_to(page, before)
        expect(menu).to_have_value("decoder-w32-s0")
        go(page, 1)
        scrolls_to(page, after)


def test_back_keeps_a_later_choice_and_a_typed_address_still_opens(browser, with_menus):
    with opened(browser, with_menus) as page:
        menu = page.locator("#attention select").first
        page.get_by_role("link", name="Far", exact=True).click()
        menu.select_option("decoder-w64-s0")
        page.wait_for_function("location.hash.includes('w64')")
        page.evaluate("window.notReloaded = true")
        go(page, -1)
        assert "decoder-w64-s0" in page.evaluate("location.hash")
        expect(menu).to_have_value("decoder-w64-s0")
        assert page.evaluate("window.notReloaded")

        with page.expect_event("load"):
            page.evaluate("location.hash = 'attention.model=decoder-w32-s0'")
        drawn(page)
        expect(menu).to_have_value("decoder-w32-s0")


def centre(locator):
    box = locator.bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def test_a_lines_tooltip_is_of_the_point_nearest_the_pointer(browser, curves, tmp_path):
    with opened(browser, write(tmp_path, only(curves))) as page:
        dots = [centre(dot) for dot in page.locator(".mark-symbol.role-mark path").all()]
        first, second = np.reshape(dots, (2, len(STEPS), 2))
        lines = [
            ("m0", first, ACCURACIES["m0"]),
            ("m1", second, ACCURACIES["m1"]),
            ("16", (first + second) / 2, MEANS),
        ]
        for name, points, values in lines:
            for start, end in pairwise(range(len(STEPS))):
                for share, nearer in ((0.3, start), (0.7, end)):
                    page.mouse.move(*(points[start] + share * (points[end] - points[start])))
                    shown = page.locator("#tooltip td:last-child").all_text_contents()
                    assert shown[:3] == [name, str(STEPS[nearer]), f"{values[nearer]:.3f}"]
                    ring = centre(page.locator("#tooltip-ring"))
                    assert ring == pytest.approx(points[nearer], abs=1.5)
        page.mouse.move(*centre(page.locator("h1")))
        expect(page.locator("#tooltip-ring")).to_be_hidden()


def contrast(one, other):
    """As WCAG defines it."""

    def luminance(colour):
        parts = np.array(colour) / 255
        linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    darker, lighter = sorted([luminance(one), luminance(other)])
    return lighter / darker


def pixels(locator):
    return np.array(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def test_the_scale_of_depth_stands_out_from_a_dark_page(browser, by_sentence, tmp_path):
    report = only(*paper_figures.projections(by_sentence))
    with opened(browser, write(tmp_path, report), color_scheme="dark") as page:
        bar = pixels(page.locator(".role-legend-gradient path"))
        scale = bar[3:-3, bar.shape[1] // 2]
        assert min(contrast(colour, DARK_PAPER) for colour in scale) >= 3
        assert contrast(scale[0], scale[-1]) >= 3
        assert "rgb(68, 1, 84)" in saved(page, "#projections", "svg").read_text()  # it stays light


def test_a_scale_follows_a_change_to_dark_mode(browser, by_sentence, tmp_path):
    if is_firefox(browser):
        pytest.skip("Playwright cannot change the theme of a running Firefox")
    report = only(*paper_figures.projections(by_sentence))
    with opened(browser, write(tmp_path, report), color_scheme="light") as page:
        darkest = page.locator("stop[stop-color='rgb(68, 1, 84)']")
        expect(darkest).to_have_count(1)
        page.emulate_media(color_scheme="dark")
        expect(darkest).to_have_count(0, timeout=60_000)
        drawn(page)
        assert page.locator("stop").count()


@pytest.mark.parametrize(("scheme", "paper"), [("dark", DARK_PAPER), ("light", (255, 255, 255))])
def test_each_step_of_the_scale_of_attention_can_be_told_apart(browser, with_menus, scheme, paper):
    with opened(browser, with_menus, color_scheme=scheme) as page:
        weights = page.locator("#attention .role-legend", has_text=re.compile("weight", re.I))
        keys = [pixels(key) for key in weights.locator(".role-legend-symbol path").all()]
        colours = [key[len(key) // 2, key.shape[1] // 2] for key in keys]
        assert len(colours) >= 4
        assert contrast(colours[0], paper) >= 1.8
        assert min(contrast(*neighbours) for neighbours in pairwise(colours)) >= 1.5


def test_the_attention_figure_says_which_axis_attends(browser, with_menus):
    with opened(browser, with_menus) as page:
        titles = page.locator("#attention .role-axis-title text").all()
        upright = {
            title.text_content().partition(":")[0]: "rotate" in title.get_attribute("transform")
            for title in titles
        }
        assert upright == {"Query": True, "Key": False}
        expect(page.locator("#attention figcaption")).to_contain_text("row attends to the columns")

        cells = page.eval_on_selector_all(
            "#attention .mark-rect.role-mark path",
            "cells => cells.map(({ __data__: { y, datum } }) => ({ ...datum, y }))",
        )
        along_rows = pd.DataFrame(cells).groupby(["panel", "y"])["weight"].sum()
        assert along_rows.between(0.9, 1.01).all()


def saved_tables(browser, folder):
    with opened(browser, folder) as page:
        names = [figure.get_attribute("id") for figure in page.locator("figure").all()]
        return {name: saved_table(page, f"#{name}") for name in names}


def assert_says_what_it_shows(name, table):
    # A projection and an attention weight are no measure's scores, and a loss has no component.
    columns = ["split", "step", "component", "measure"]
    if name in ("projections", "attention"):
        columns.remove("measure")
    elif name.startswith(("accuracy", "loss", "factor_", "parting")):
        columns.remove("component")
    elif name == "leaderboard":
        columns = ["split", "behaviour_split", "step", "label"]
    assert set(columns) <= set(table), name
    assert table[columns].replace("", np.nan).notna().all(axis=None), name
    assert not {"joined", "dot", "panel_number", "reflowed_panel"} & set(table), name


def test_each_figures_table_has_its_split_step_and_measure(browser, tiny_run):
    run = tl.load(tiny_run)
    tables = saved_tables(browser, tiny_run)
    assert tables.keys() == run.figures.keys()
    for name, table in tables.items():
        assert_says_what_it_shows(name, table)

    # The columns lead back to the scores that were drawn. A width has one pair of seeds here.
    keys = ["split", "step", "component", "measure"]
    for name in ("overview", "similarity_over_training", "similarity_by_activation", "breakdown"):
        source = run.tables["breakdown" if name == "breakdown" else "similarity"]
        scores = source.rename(columns={"step_a": "step", "component_a": "component"})
        scores = scores.query("model_a == 'decoder-w8-s0' and model_b == 'decoder-w8-s1'")
        rows = tables[name].query("model == 'decoder-w8-s0'")
        on = keys
        if name == "breakdown":
            rows, on = rows.query("level != 'All'"), [*keys, "by", "level"]
        both = rows.merge(scores.query("component == component_b"), on=on)
        assert len(both) == len(rows) > 0, name
        assert list(both["value_x"]) == pytest.approx(list(both["value_y"])), name


def test_so_do_the_figures_of_sweeps_rankings_and_other_architectures(browser, tmp_path):
    study = made_up(1)
    families = ["construction", *["decoder"] * 15]
    varied = study["models"].assign(architecture=families, family=families)
    ranking = pd.read_csv(PUBLISHED / "population/leaderboard.csv").fillna({"component": ""})
    lengths = pd.concat(study["accuracy"].assign(length=n, scored=10) for n in (1, 2))
    other_task = replace(
        with_tables(study, accuracy_by_length=lengths), outline=replace(study.outline, name="other")
    )
    figures = [
        *page_of(made_up(1, swept=True)).figures,
        *page_of(with_tables(study, models=varied, leaderboard=ranking)).figures,
        *training_figures.breakdowns(other_task),
    ]
    wanted = {"factor_dropout", "maps", "construction", "leaderboard", "accuracy_by_length"}
    write(tmp_path, only(*(figure for figure in figures if figure.name in wanted)))
    tables = saved_tables(browser, tmp_path)
    assert tables.keys() == wanted
    for name, table in tables.items():
        assert_says_what_it_shows(name, table)


def test_the_page_uses_the_fields_terms(browser, by_sentence, tmp_path):
    report = study_page(by_sentence.tables, read_manifest(PUBLISHED / "by_sentence"))
    with opened(browser, write(tmp_path, replace(report, settings={}))) as page:
        unfold(page)
        assert not jargon(page.locator("main").text_content())
