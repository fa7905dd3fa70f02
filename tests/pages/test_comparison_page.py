"""A comparison's page, in a real browser."""

import re
from unittest.mock import patch

import numpy as np
import pytest
from playwright.sync_api import expect

import twinlens as tl
from benchmarks import page as benchmark
from tests.pages.browser import choose, cut_off, drawn, legend, opened, saved_table, unfold
from tests.pages.programs import is_firefox

CELLS = ".mark-rect.role-mark path"
X = np.random.default_rng(0).standard_normal((200, 4))
WEIGHTS = np.random.default_rng(1).standard_normal((3, 4, 4))
KEYS = ["measure", "model_a", "model_b", "component_a", "component_b"]


def perturbed_network(seed):
    noise = np.random.default_rng(seed + 5).standard_normal(WEIGHTS.shape)
    weights = WEIGHTS + 0.02 * (seed + 1) * noise

    def run(x):
        early = np.tanh(x @ weights[0])
        late = np.tanh(early @ weights[1])
        return {"early": early, "late": late, "logits": late @ weights[2]}

    return run


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The folder of six similar networks, compared on two sets of inputs."""
    folder = tmp_path_factory.mktemp("compared")
    models = {f"m{seed}": perturbed_network(seed) for seed in range(6)}
    sets = {"train": X, "shifted": X + 1}
    result = tl.compare(models, ["cka", "same_prediction"], input_sets=sets)
    with patch("twinlens.lens.report.page._write_figure"):
        result.save(folder)
    return folder


@pytest.mark.slow
def test_part_of_a_character_is_shown_as_its_bytes(browser, tmp_path, unrendered):
    from tests.lens.backends.gguf_files import tiny_model, tiny_tokenizer

    tokenizer, subjects = tiny_tokenizer(), {}
    for name, character in {"a": "中", "b": "🙂"}.items():
        first_byte = tokenizer.encode(character, add_special_tokens=False)[0]
        model = tiny_model()

        def always_predict(module, inputs, logits, token=first_byte):
            logits[..., token] += 100

        model.lm_head.register_forward_hook(always_predict)
        subjects[name] = tl.subject(model, tokenizer=tokenizer)
    texts = ["中文" * length for length in range(3, 13)]
    tl.compare(subjects, "same_prediction", inputs=texts).save(tmp_path)
    with opened(browser, tmp_path) as page:
        table = page.locator("#disagreements table")
        cells = table.locator("tbody tr").first.locator("td").all_text_contents()
        assert {"a: “\\xe4”", "b: “\\xf0”"} < set(cells)
        contexts = table.locator("td[data-heading='After reading']").all_text_contents()
        assert any("\\x" in context for context in contexts)
        assert "\ufffd" not in table.text_content()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_a_disagreements_whole_text_can_be_opened(browser, tmp_path, unrendered, width):
    text = "<b>Once upon a time\n" + "there was a very long text, " * 40 + "and then it ended."
    result = tl.compare({"a": {"logits": X}, "b": {"logits": -X}})
    result.disagreements = result.disagreements.assign(input=text, context="…a very long")
    result.save(tmp_path)
    with opened(browser, tmp_path, width) as page:
        row = page.locator("#disagreements tbody tr").first
        assert "and then it ended." not in row.inner_text()
        row.get_by_text("Whole text").click()
        assert text in row.inner_text()
        assert not cut_off(page)


@pytest.mark.slow
def test_each_panel_has_its_own_tooltips_correlation_and_verdict(browser, compared):
    result = tl.load(compared)
    scores = result.table.query("model_a == 'm0' and model_b == 'm1'")
    scores = scores.set_index(["split", "component_a", "component_b"])
    tests = result.links.set_index(["component", "split", "behaviour_split"])
    sets = [("train", "train"), ("train", "shifted"), ("shifted", "shifted")]
    verdicts = set()
    with opened(browser, compared) as page:
        for layer in ("early", "late"):
            choose(page, layer=layer)
            headings = page.locator("#link .role-title-text text").all_text_contents()
            panels = page.locator("#link .mark-symbol.role-mark").all()
            for (inside, outside), heading, panel in zip(sets, headings, panels, strict=True):
                test = tests.loc[layer, inside, outside]
                assert f"Similarity on {inside},behaviour on {outside}" in heading
                assert f"ρ = {test['correlation']:.2f}" in heading
                significant = test["p_adjusted"] < 0.05
                assert ("predicts behaviour" if significant else "could be chance") in heading
                verdicts.add(significant)

                panel.locator("path").first.dispatch_event("click")
                tooltip = page.inner_text("#tooltip")
                for measure, split, component in [
                    ("cka", inside, layer),
                    ("same_prediction", outside, "logits"),
                ]:
                    pattern = rf"{measure} on {split}: (\S+) \(95% interval (\S+) to (\S+)\)"
                    shown = list(map(float, re.search(pattern, tooltip).groups()))
                    wanted = scores.loc[(split, component, component), ["value", "low", "high"]]
                    assert shown == pytest.approx(list(wanted), abs=5e-4)
    assert verdicts == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_choosing_a_pair_brings_its_chart_into_view(browser, compared, width):
    with opened(browser, compared, width) as page:
        chart = page.locator("#profile svg.marks")
        expect(chart).not_to_be_in_viewport()
        choose(page, pair="m1 and m3")
        expect(chart).to_be_in_viewport(ratio=1)
        expect(page.locator("#profile h3")).to_contain_text("m1 and m3")


@pytest.mark.slow
def test_choosing_a_pair_leaves_a_reader_at_its_table(browser, compared):
    with opened(browser, compared) as page:
        page.locator("#disagreements").evaluate("table => table.scrollIntoView()")
        choose(page, pair="m1 and m3")
        expect(page.locator("#disagreements summary")).to_be_in_viewport()


@pytest.mark.slow
def test_a_tapped_cell_shows_its_score_and_a_link_to_its_chart(browser, compared):
    if is_firefox(browser):
        pytest.skip("Playwright cannot touch Firefox's screen, and a click goes to the chart")
    with opened(browser, compared, 390, has_touch=True) as page:
        choose(page, inputs="train")
        page.locator(f"#subjects {CELLS}").nth(2).tap()
        drawn(page)
        expect(page.locator("#tooltip")).to_contain_text("m3 / late")
        page.get_by_role("link", name="See m0 and m3 layer by layer").tap()
        expect(page.locator("#profile svg.marks")).to_be_in_viewport(ratio=1)


def colours_by_score(page, figure):
    cells = page.eval_on_selector_all(
        f"{figure} {CELLS}",
        "cells => cells.map(cell => [cell.__data__.datum.value, cell.getAttribute('fill')])",
    )
    return np.array([re.findall(r"\d+", fill) for _, fill in sorted(cells)], float)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [[0, 0.1, 0.2, 0.3], [0, 0.001, 0.003, 0.01, 0.3]])
def test_a_heat_map_tells_close_scores_apart(browser, tmp_path, unrendered, noise):
    """The other layer's scores are far lower. In the second case, so are one subject's."""
    rng = np.random.default_rng(0)
    subjects = {
        f"m{number}": {
            "far": rng.standard_normal(X.shape),
            "close": X + size * rng.standard_normal(X.shape),
        }
        for number, size in enumerate(noise)
    }
    result = tl.compare(subjects, "cka", components="matching")
    result.save(tmp_path)
    scores = result.table.query("component_a == 'close'")["value"]
    with opened(browser, tmp_path) as page:
        colours = colours_by_score(page, "#subjects")
        median, best = colours[len(colours) // 2], colours[-1]
        assert np.linalg.norm(best - median) > 40
        labels = list(map(float, legend(page, "#subjects")))
        ends = [1 - labels[0], 1 - labels[-1]]
        assert ends == pytest.approx([1 - scores.min(), 1 - scores.max()], rel=0.06)


@pytest.mark.slow
def test_a_heat_map_does_not_magnify_rounding(browser, tmp_path, unrendered):
    result = tl.compare({f"m{scale}": scale * X for scale in (1, 3, 7)}, "cka")
    result.table["value"] = [1, 1 - 1e-15, 1 - 1e-14]
    result.save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert len(np.unique(colours_by_score(page, "#subjects"), axis=0)) == 1


def saved_beside_the_table(page, section, table):
    return saved_table(page, section).merge(table, on=KEYS, suffixes=("", "_wanted"))


@pytest.mark.slow
def test_a_page_of_several_packs_keeps_every_digit(browser, tmp_path):
    result = benchmark.comparison(subjects=4)
    benchmark.write_page(result, tmp_path / "report.html")
    with opened(browser, tmp_path) as page:
        choose(page, measure="mutual_knn", pair="seed-2 and seed-3")
        rows = saved_beside_the_table(page, "#layers", result.table)
        assert len(rows) == benchmark.LAYERS**2
        for column in ("value", "low", "high", "floor"):
            assert rows[column].equals(rows[f"{column}_wanted"])
        assert "round intervals" not in page.inner_text("main")


@pytest.mark.slow
def test_a_large_page_is_small_and_keeps_every_digit_of_its_scores(browser, tmp_path):
    result = benchmark.comparison()
    benchmark.write_page(result, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 15e6
    with opened(browser, tmp_path) as page:
        choose(page, measure="mutual_knn", pair="seed-27 and seed-29")
        unfold(page)
        sizes = {"#layers": 25 * 25, "#profile": 25, "#matches": 25, "#subjects": 2 * 435}
        for section, size in sizes.items():
            assert len(saved_table(page, section)) == size
            rows = saved_beside_the_table(page, section, result.table)
            assert len(rows)
            assert rows["value"].equals(rows["value_wanted"])
            for column in ("low", "high", "floor"):
                assert (rows[column] - rows[f"{column}_wanted"]).abs().max() <= 5e-4
            expect(page.locator(f"{section} .saving")).to_contain_text("round intervals")
