"""The docs' examples run, and what they say of the code is so."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import twinlens as tl
from tests import measures_table
from tests.lens.sources.samples import save_images, sentences
from twinlens.lab.study.study_file import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def results(page):
    """Run a page's examples in order, giving each one's `result`."""
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(block, names)
        yield names.get("result")


def test_the_readme(tmp_path, monkeypatch, tiny_run):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(tiny_run)
    first, _ = results("README.md")
    assert first.table["low"].notna().all()
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.slow
def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(sentences(16)))
    save_images(Path("images"), 8)
    opening, language, tuning, vision, *_ = results("docs/comparing.md")

    printed = " ".join(blocks("docs/comparing.md", "text")[0].split())
    texts = [re.split(r"(\d+\.\d+)", text) for text in (printed, " ".join(opening.summary.split()))]
    assert texts[0][::2] == texts[1][::2]
    np.testing.assert_allclose(*(np.array(text[1::2], float) for text in texts), rtol=0.15)

    assert 0.2 < language.matrix("same_prediction").loc["small", "big"] < 0.9
    assert not any("first position" in warning for warning in language.warnings)
    cka = tuning.table.query("measure == 'cka'").set_index("component_a")
    assert cka["value"]["hidden.1"] > 0.9 > cka["value"]["hidden.6"]
    assert "is constant" in cka["note"]["hidden.0"]
    assert "different classes" in tuning.table["note"].iloc[-1]
    assert len(vision.table) == 5 * 13
    assert set(vision.table["rows"]) == {8}


@pytest.mark.slow
def test_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    tuning, quantising, seeds = map(import_module, ("fine_tuning", "quantising", "seeds"))
    reviews, other = tuning.default_texts(12)

    tuned = tuning.main(reviews, other)
    for split in ("reviews", "other text"):
        first, last = (
            tuned.matrix("cka_debiased", layer, split=split).loc["base", "tuned"]
            for layer in ("hidden.0", "hidden.-1")
        )
        assert first > 0.99 > 0.8 > last
    shares = quantising.main(other).parting.query("model_a == 'full'")["share"]
    assert (shares.iloc[0], shares.iloc[-2]) == (0, 1)
    population = seeds.main(steps=60)
    familiar, shifted = (
        population.matrix("same_prediction", split=s) for s in ("familiar", "shifted")
    )
    assert familiar.mean(axis=None) > shifted.mean(axis=None) + 0.1
    assert "on shifted from familiar alone" in population.summary


def test_the_page_of_measures():
    assert measures_table.PAGE.read_text() == measures_table.page(), "run `make docs`"
    assert len(list(results("docs/measures.md"))) == 1


def test_the_page_of_tables():
    (result,) = results("docs/tables.md")
    assert result.noise_ceiling["lower"][0] < result.noise_ceiling["upper"][0]


@pytest.mark.parametrize(
    "page", ["docs/models.md", "docs/running.md", "docs/sweeps.md", "docs/tasks.md"]
)
def test_study_files(tmp_path, page):
    (tmp_path / "train.txt").write_text("3 1 4 => 4 1 3")
    for block in blocks(page, "toml"):
        (path := tmp_path / "study.toml").write_text(block)
        assert load_config(str(path)).members


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        if target.startswith("https://"):
            continue
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_interface_page_lists_exactly_the_public_names():
    listed = re.findall(r"^\| `(\w+)", (ROOT / "docs/interface.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(tl.__all__)
    assert all(getattr(tl, name).__doc__ for name in listed)
