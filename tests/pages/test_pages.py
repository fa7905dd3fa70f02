"""The pages, in a real browser with the network off."""

import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import altair as alt
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import twinlens as tl
from scripts.publish import published
from tests.lab.report.tables import made_up, page_of, with_settings
from tests.lens.measures.cases import related
from tests.pages.browser import (
    broken_links,
    choose,
    cut_off,
    downloaded,
    drawn,
    least_contrast,
    legend,
    opened,
    saved,
    saved_table,
    smallest_text,
    tap,
    unfold,
)
from twinlens.lens.report.page import FigureLink, Listing, Page, Paragraph, publish
from twinlens.lens.report.style import Figure, data, styled
from twinlens.support.tables import read_table

TOOLTIP = "#tooltip"
CELLS = ".mark-rect.role-mark path"
DOTS = ".mark-symbol.role-mark path"
X = np.random.default_rng(0).standard_normal((200, 4))


def network(seed):
    weights = np.random.default_rng(seed).standard_normal((3, 4, 4))

    def run(x):
        early = np.tanh(x @ weights[0])
        late = np.tanh(early @ weights[1])
        return {"encoder.early": early, "encoder.late": late, "logits": late @ weights[2]}

    return run


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The folder of five networks, compared on two sets of inputs."""
    folder = tmp_path_factory.mktemp("compared")
    models = {f"m{seed}": network(seed) for seed in range(5)}
    sets = {"familiar": X, "shifted": X + 1}
    result = tl.compare(models, ["cka", "pwcca", "same_prediction"], input_sets=sets)
    with patch("twinlens.lens.report.page._write_figure"):
        result.save(folder)
    return folder


def assert_opens_on(page, figure, finding):
    """The title, and the whole of a large chart, with no scrolling."""
    expect(page.locator("h1")).to_contain_text(finding)
    chart = page.locator(f"{figure} svg.marks")
    expect(chart).to_be_in_viewport(ratio=1)
    assert chart.bounding_box()["width"] > 400
    assert chart.locator(".role-mark path").count()


def test_a_studys_page(browser, tiny_run):
    with opened(browser, tiny_run, has_touch=True) as page:
        assert_opens_on(page, "#overview", "and disagree on")
        assert page.locator("figure svg.marks").count() == page.locator("figure").count() >= 9
        assert not broken_links(page)
        expect(page.get_by_text("of the 4 trained models learned the task")).to_be_hidden()
        page.locator(f"#link {DOTS}").first.hover(force=True)
        expect(page.locator(TOOLTIP)).to_contain_text("decoder-w")

        before = page.locator("#attention svg.marks").inner_html()
        page.locator("#attention select").first.select_option("decoder-w8-s0")
        page.wait_for_function(
            "before => document.querySelector('#attention svg.marks').innerHTML != before",
            arg=before,
        )
        assert page.locator(f"#attention {DOTS}").count() >= 8
        assert set(saved_table(page, "#attention")["model"]) == {"decoder-w8-s0"}


def test_a_tap_on_a_phone_shows_a_marks_whole_tooltip(browser, tmp_path, unrendered):
    study = made_up(1)
    report = page_of(study)
    publish(tmp_path, replace(report, figures=report.figures[:1]))
    means = study.points.query("component == 'layer2.key'").set_index("model")["value"]
    with opened(browser, tmp_path, 390, has_touch=True, is_mobile=True) as page:
        dots = page.locator("#overview [fill='#12305e'][opacity='0.85']").all()[:8]
        highest = min((dot.bounding_box() for dot in dots), key=lambda box: box["y"])
        tap(page, highest["x"] + highest["width"] / 2, highest["y"] - 4)
        tooltip = page.locator(TOOLTIP)
        expect(tooltip).to_contain_text(f"{means.idxmax()}Mean score{means.max():.3f}")
        expect(tooltip).to_be_in_viewport(ratio=1)
        heading = page.locator("h1").bounding_box()
        tap(page, heading["x"] + 5, heading["y"] + 5)
        expect(tooltip).to_be_hidden()


def test_a_view_reopens_from_its_address_and_is_saved_whole(browser, compared):
    view = {"measure": "pwcca", "pair": "m1 and m3", "from": "m3", "inputs": "shifted"}
    with opened(browser, compared) as page:
        assert_opens_on(page, "#subjects", "Pairs of these 5 subjects")
        choose(page, **view)
        page.get_by_role("link", name="Tables").click()
        address, title = page.url, page.inner_text("#profile h3")
    with opened(browser, compared, view="#" + address.partition("#")[2]) as page:
        assert {menu: page.input_value(f"#menu-{menu}") for menu in view} == view
        assert page.inner_text("#profile h3") == title
        assert title.startswith("On shifted: By pwcca, m3 and m1 are least alike at encoder.")
        assert "familiar" not in legend(page, "#profile")

        wanted = tl.load(compared).table.query(
            "measure == 'pwcca' and split == 'shifted' and model_a == 'm3' and model_b == 'm1'"
        )
        keys = ["measure", "split", "model_a", "model_b", "component_a", "component_b"]
        columns = [*keys, "value", "low", "high", "floor"]
        found, wanted = (each.sort_values(keys) for each in (saved_table(page, "#layers"), wanted))
        assert found[columns].to_csv(index=False) == wanted[columns].to_csv(index=False)
        said = "measure: pwcca; pair: m1 and m3; from: m3; inputs: shifted"
        assert said in saved(page, "#layers", "svg").read_text()
        unfold(page)
        best = wanted.groupby("component_a")["value"].max()
        assert list(saved_table(page, "#matches")["value"]) == list(best)


@pytest.mark.slow
def test_a_figures_own_menus_reopen_from_the_address(browser, tiny_run):
    with opened(browser, tiny_run) as page:
        page.locator("#attention select").first.select_option("decoder-w8-s0")
        page.wait_for_url("**/*#*decoder-w8-s0*")
        page.reload()
        drawn(page)
        expect(page.locator("#attention select").first).to_have_value("decoder-w8-s0")


@pytest.mark.slow
def test_a_sweep_opens_on_what_the_setting_did(browser, tmp_path, unrendered):
    publish(tmp_path, page_of(made_up(0, swept=True)))
    with opened(browser, tmp_path) as page:
        assert_opens_on(page, "#overview", "With dropout at 0.5")
        expect(page.locator("#subtitle")).to_contain_text("16 Transformers")


@pytest.mark.slow
def test_each_verdict_leads_to_its_figure(browser, tmp_path, unrendered):
    folder = Path(__file__).parents[2] / "docs/reproduction/long"
    study = with_settings(published(folder), folder / "study.toml")
    publish(tmp_path, page_of(study))
    with opened(browser, tmp_path) as page:
        claims, links = study["claims"], page.locator("#leading-1 td a")
        table = page.locator("#leading-1 table").text_content()
        assert not any(name in table for name in [*claims["claim"], "layer2."])
        for link, figure in zip(links.all(), claims["figure"], strict=True):
            link.click()
            expect(page.locator(f"#{figure} h3")).to_be_in_viewport()


@pytest.mark.slow
def test_a_disagreement_shows_the_text_so_far_and_both_answers(browser, tmp_path, unrendered):
    result = tl.compare({"a": {"logits": X}, "b": {"logits": -X}})
    words = {"context": "<b>Once upon", "prediction_a": " a", "prediction_b": "\n"}
    result.disagreements = result.disagreements.assign(**words)
    result.save(tmp_path)
    with opened(browser, tmp_path) as page:
        cells = page.locator("#disagreements tbody tr").first.locator("td").all_text_contents()
        assert {"<b>Once upon", "a: “ a”", "b: “\\n”"} < set(cells)


def tooltips_by_figure(page):
    return page.evaluate("""Object.fromEntries([...document.querySelectorAll("figure")].map(
        figure => [figure.id, [...figure.querySelectorAll(".role-mark > *")].map(
            mark => mark.__data__.tooltip ?? {})]))""")


@pytest.mark.slow
def test_every_mark_of_a_study_has_a_tooltip_and_a_legend(browser, tiny_run, tmp_path, unrendered):
    keys = {
        "similarity_by_width": {"4", "8", "Mean", "Untrained networks", "Shuffled baseline"},
        "link": {"4", "8", "Differ in more than seed"},
        "accuracy_by_depth": {"4", "8", "Mean", "Deepest in training"},
        "loss": {"4", "8", "Mean"},
    }
    learning = {"Learned the task", "Did not learn the task"}
    keys = {name: own | learning for name, own in keys.items()}
    with opened(browser, tiny_run) as page:
        tooltips = tooltips_by_figure(page)
        assert {name: set(legend(page, f"#{name}")) for name in keys} == keys
        assert "The opener" in legend(page, "#attention")
    publish(tmp_path, page_of(made_up(1, swept=True)))
    with opened(browser, tmp_path) as page:
        tooltips["factor_dropout"] = tooltips_by_figure(page)["factor_dropout"]
        assert set(legend(page, "#factor_dropout")) == {"Mean", *learning}

    for name, found in tooltips.items():
        assert found, name
        for tooltip in found:
            said = " ".join(map(str, tooltip.values()))
            assert re.search("Model|From", " ".join(tooltip)), (name, tooltip)
            assert re.search(r"\d\.\d{3}", said) or "Deepest in training" in tooltip, (name, said)
            assert not re.search("undefined|NaN|null", said), (name, said)
    for name in ("similarity_by_width", "link", "factor_dropout"):
        assert re.search(r"\d\.\d{3} to -?\d\.\d{3}", str(tooltips[name])), name


def test_a_users_names_stay_text(browser, tmp_path, unrendered):
    name, (x, y) = "</script><b>x", related()
    tl.compare({"=a": {name: x, "other": -x}, "<i>b": {"y": y, "z": -y}}, ["cka", "rsa"]).save(
        tmp_path
    )
    with opened(browser, tmp_path) as page:
        assert name in page.locator("#layers svg.marks").text_content()
        choose(page, measure="rsa")
        assert_opens_on(page, "#profile", "=a and <i>b have matching layers")
        page.locator(CELLS).first.hover()
        expect(page.locator(TOOLTIP)).to_contain_text(name)
        expect(page.locator(TOOLTIP)).to_contain_text(f"{tl.score(x, y, 'rsa'):.3f}")
        assert page.locator("b, i").count() == 0
        assert "\n'=a," in saved(page, "#layers", "csv").read_text()


@pytest.mark.slow
def test_the_menus_show_the_chosen_scores(browser, compared):
    table = tl.load(compared).table
    with opened(browser, compared) as page:
        assert page.locator(f"#layers {CELLS}").count() == 2 * 4
        assert {"familiar", "shifted", "Score, 95% interval"} < set(legend(page, "#profile"))

        choose(page, inputs="shifted", layer="encoder.late")
        last = page.locator(f"#subjects {CELLS}").nth(9)
        last.hover()
        cell = table.query(
            "measure == 'cka' and split == 'shifted' and model_a == 'm3' "
            "and component_a == component_b == 'encoder.late'"
        ).iloc[0]
        for text in ("m3 / encoder.late", "m4", f"{cell['low']:.3f} to {cell['high']:.3f}"):
            expect(page.locator(TOOLTIP)).to_contain_text(text)
        last.click()
        expect(page.locator("#profile h3")).to_contain_text("m3 and m4")
        expect(page.locator("#profile h3")).to_be_in_viewport()

        choose(page, measure="same_prediction")
        expect(page.locator("#layers")).to_be_hidden()
        expect(page.locator("#meaning")).to_contain_text("predict the same class")


@pytest.mark.slow
def test_every_mark_of_a_comparison_has_a_tooltip(browser, compared):
    with opened(browser, compared) as page:
        tooltips = page.eval_on_selector_all(
            ".role-mark > *", "marks => marks.map(mark => JSON.stringify(mark.__data__.tooltip))"
        )
        assert len(tooltips) > 50
        assert all("95% interval" in tooltip for tooltip in tooltips)


@pytest.mark.slow
def test_the_menus_work_from_the_keyboard(browser, compared):
    with opened(browser, compared) as page:
        page.locator("#menu-measure").focus()
        for _ in ("measure", "pair", "from"):
            page.keyboard.press("ArrowDown")
            page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.press("Home")
        drawn(page)
        expect(page.locator("#menu-inputs")).to_be_focused()
        page.locator("#layers button").last.focus()
        name, _ = downloaded(page, lambda: page.keyboard.press("Enter"))
        assert name == "layers-pwcca-m0-and-m2-m2-familiar.csv"


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["compared", "tiny_run"])
def test_a_phone_in_dark_mode_can_read_it_all(browser, folder, request):
    with opened(browser, request.getfixturevalue(folder), 390, color_scheme="dark") as page:
        unfold(page)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 31)"
        chart = page.locator("svg.marks").first
        assert chart.evaluate("svg => getComputedStyle(svg).backgroundColor") == "rgba(0, 0, 0, 0)"
        assert not cut_off(page)
        assert smallest_text(page) >= 8
        assert least_contrast(page) >= 4.5
    with opened(browser, request.getfixturevalue(folder), 390, color_scheme="light") as page:
        unfold(page)
        assert least_contrast(page) >= 4.5


@pytest.mark.slow
def test_a_narrower_window_keeps_every_mark_and_choice(browser, tiny_run):
    with opened(browser, tiny_run) as page:
        marks = page.locator("figure:not(#attention) .mark-symbol.role-mark path")
        page.locator("#attention select").first.select_option("decoder-w8-s0")
        before = marks.count()
        page.set_viewport_size({"width": 390, "height": 844})
        page.wait_for_selector("body:not([data-drawn])")
        drawn(page)
        assert marks.count() == before
        assert smallest_text(page) >= 8
        expect(page.locator("#attention select").first).to_have_value("decoder-w8-s0")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["compared", "tiny_run"])
def test_the_page_alone_saves_every_figure_and_table(browser, folder, request):
    with opened(browser, request.getfixturevalue(folder)) as page:
        assert not broken_links(page)
        unfold(page)
        for figure in page.locator("figure:visible").all():
            name = "#" + figure.get_attribute("id")
            assert "role-mark" in saved(page, name, "svg").read_text()
            assert saved(page, name, "png").read_bytes().startswith(b"\x89PNG")
            assert len(saved_table(page, name))
        for place, table in enumerate(page.locator(".listing:visible").all()):
            rows = saved_table(page, f".listing:visible >> nth={place}")
            assert len(rows) == table.locator("tbody tr").count()


@pytest.mark.slow
def test_odd_comparisons_are_drawn(browser, tmp_path, unrendered):
    layers = {"a": X, "b": X**2, "dead": 0 * X}
    tl.compare({"alone": layers}, "cka", intervals=False).save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert page.locator(f"#layers {CELLS}").count() == 9
        assert "No score" in legend(page, "#layers")
        assert "95% interval" not in str(legend(page, "#profile"))
        unfold(page)
        assert list(saved_table(page, "#matches")["component_b"]) == ["b", "a"]

    names = ["C:\\users\\x1", "two\nlines", "a\x1b[31m", 'it\'s "so"', "a.b[0]", "\udc80", "w" * 60]
    tl.compare(dict.fromkeys(names, layers), "procrustes_distance", pairs="consecutive").save(
        tmp_path
    )
    with opened(browser, tmp_path, 390) as page:
        assert legend(page, "#series") == ["a", "b"]
        for place in range(len(names) - 1):
            page.select_option("#menu-pair", index=place)
            drawn(page)
            assert not cut_off(page)

    tl.compare({"a": 0 * X, "b": X}, "cka").save(tmp_path)
    with opened(browser, tmp_path) as page:
        expect(page.locator("#profile h3")).to_contain_text("By cka, no score is defined: ")


@pytest.mark.slow
def test_an_opening_a_table_of_verdicts_and_terms(browser, tmp_path, unrendered):
    chart = styled(alt.Chart(data(pd.DataFrame({"x": [1]}))).mark_point().encode(x="x:Q"))
    claims = ["=1+1", "'quoted", 'a,"b"\n']
    verdicts = [FigureLink("holds", "dots"), FigureLink("not tested", "absent"), "<b>"]
    table = pd.DataFrame({"claim": claims, "verdict": verdicts, "effect": [-0.123456, 1, np.nan]})
    report = Page(
        "Title",
        "Subtitle",
        findings=["More on seeds."],
        warnings=[],
        figures=[Figure("dots", "Dots", "One seed each.", chart, terms={"x": "a number."})],
        opening=[Paragraph("The task", "Seeds close brackets.", example="( [  ] )\n  ^")],
        answer=["They differ."],
        leading=[Listing("Verdicts", "Each claim.", table)],
        glossary={"seed": "what randomness starts from.", "unused": "never said."},
    )
    publish(tmp_path, report)
    with opened(browser, tmp_path) as page:
        expect(page.locator("dfn:visible, #opening pre:visible")).to_have_count(0)
        unfold(page)
        assert page.inner_text("#opening pre") == "( [  ] )\n  ^"
        assert page.locator("dfn").all_inner_texts() == ["x", "seed"]
        assert page.locator("td a").all_inner_texts() == ["holds"]
        assert not broken_links(page)
        file = saved(page, ".listing", "csv")
        assert "\n'=1+1,holds,-0.123456\n" in file.read_text()
        assert list(read_table(file)["claim"]) == claims
