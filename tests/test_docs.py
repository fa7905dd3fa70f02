"""The docs' examples run, and what they say of the code is so."""

import doctest
import re
import shlex
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import typer

import twinlens as tl
from scripts import measures_table, reference
from tests.lens.measures.cases import DECLARED
from tests.lens.sources.samples import save_images, sentences
from twinlens.lab.study.study_file import load_config
from twinlens.lens.measures.registry import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def results(page):
    """Run a page's examples in order, giving each one's `result`."""
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(block, names)
        yield names.get("result")


def assert_says(found, expected, **tolerance):
    """The same words, and nearly the same numbers: another processor rounds differently."""
    texts = [re.split(r"(-?\d+\.\d+)", " ".join(text.split())) for text in (found, expected)]
    assert texts[0][::2] == texts[1][::2]
    np.testing.assert_allclose(*(np.array(text[1::2], float) for text in texts), **tolerance)


@pytest.mark.slow
def test_the_readme_and_the_page_of_checks(monkeypatch):
    monkeypatch.chdir(ROOT)
    for page in ("README.md", "docs/checking.md", "docs/parity.md"):
        outputs = [text for text in blocks(page, "text") if "runs/demo" not in text]
        for result, text in zip(results(page), outputs, strict=True):
            assert_says(result.summary[: len(text)].rstrip(), text, rtol=0.03)


@pytest.mark.slow
def test_the_page_of_attribution(monkeypatch):
    """An int8 file's figures depend on the processor, so they are not held to the page's."""
    monkeypatch.chdir(ROOT)
    (result,) = results("docs/attribution.md")
    assert (
        result.attribution.query("kind != 'block'").groupby("kind")["share"].sum().idxmax()
        == "output.dense"
    )
    assert "output/dense/MatMul" in result.advice


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tutorial", "inside"])
def test_the_notebooks(name, tmp_path):
    from scripts import tutorial

    notebooks = tutorial.executed(name, tmp_path), tutorial.stored(name)
    found, stored = map(tutorial.printed, notebooks)
    assert_says(found, stored, atol=0.015, rtol=0.01)


@pytest.mark.slow
def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(sentences(16)))
    save_images(Path("images"), 8)
    opening, language, tuning, loop, vision = results("docs/comparing.md")
    assert_says(opening.summary, blocks("docs/comparing.md", "text")[0], rtol=0.15)

    assert 0.2 < language.matrix("same_prediction").loc["small", "big"] < 0.9
    assert "without the first position" in language.readings["small"]
    cka = tuning.table.query("measure == 'cka'").set_index("component_a")
    assert cka["value"]["hidden.1"] > 0.9 > cka["value"]["hidden.6"]
    assert "is constant" in cka["note"]["hidden.0"]
    assert "different classes" in tuning.table["note"].iloc[-1]
    drift = loop.table.query("measure == 'cka_debiased' and component_a == '1'")["value"]
    assert len(drift) == 4
    assert drift.iloc[0] < drift.iloc[-1]
    assert len(vision.table.query("measure == 'cka'")) == 5 * 13
    assert set(vision.table.dropna(subset="value")["rows"]) == {8}


@pytest.mark.slow
def test_the_page_of_subjects():
    assert len(list(results("docs/subjects.md"))) == 2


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
    checks = quantising.main(other).values()
    assert [(each.passed, each.culprit) for each in checks] == [(True, None), (False, "hidden.3")]
    population = seeds.main(steps=60)
    held_out, shifted = (
        population.matrix("same_prediction", split=s) for s in ("held-out", "shifted")
    )
    assert held_out.mean(axis=None) > shifted.mean(axis=None) + 0.1
    assert "on shifted from similarity on held-out" in population.summary


def test_the_page_of_measures():
    assert measures_table.PAGE.read_text() == measures_table.page(), "run `make docs`"
    assert len(list(results("docs/measures.md"))) == 1


def test_the_page_of_backends():
    (result,) = results("docs/backends.md")
    assert result.culprit == "block2"
    assert_says(result.summary, blocks("docs/backends.md", "text")[0], rtol=0.03)


@pytest.mark.slow
def test_the_page_of_edits(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    list(results("docs/editing.md"))
    assert_says(capsys.readouterr().out, "".join(blocks("docs/editing.md", "text")), atol=0.015)


def test_the_page_on_reproducing(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    list(results("docs/reproducing.md"))
    assert capsys.readouterr().out == blocks("docs/reproducing.md", "text")[0]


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
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_references_are_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("Run", "load", "plot_attention")))
        for name in tl.__all__
    ],
)
def test_each_public_name_has_an_example_that_runs(name, request, tmp_path, monkeypatch):
    text = getattr(tl, name).__doc__
    monkeypatch.chdir(tmp_path)
    if "runs/demo" in text:
        Path("runs").mkdir()
        Path("runs/demo").symlink_to(request.getfixturevalue("tiny_run"))
    examples = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0)
    declared = set(REGISTRY)
    outcome = doctest.DocTestRunner(verbose=False).run(examples)
    for measure in set(REGISTRY) - declared:
        del REGISTRY[measure]
    assert outcome.attempted
    assert not outcome.failed


def test_each_command_has_an_example_that_parses():
    root = typer.main.get_command(reference.app)
    for words in reference.command_names(root):
        command = root
        for word in words:
            command = command.commands[word]
        (arguments,) = re.findall(rf"Example:\s+twinlens {' '.join(words)} ([^>\n]+)", command.help)
        command.make_context(words[-1], shlex.split(arguments))


def citations(text):
    """Such as `Lin 1991`, from "Lin (1991)"; also `Song et al. 2012` and `Yin and Shen 2018`."""
    name = r"[A-Z][^\W\dA-Z]+(?:-[^\W\d]+)?"
    pattern = rf"\b({name}(?: and {name}| et al\.)?) \(?((?:19|20)\d\d)\b"
    return {" ".join(each) for each in re.findall(pattern, " ".join(text.split()))}


def test_every_source_is_in_the_bibliography():
    page = ROOT / "docs/bibliography.md"
    entries = re.findall(r"^- \*\*(.+?)\.\*\*", page.read_text(), re.MULTILINE)
    assert entries == sorted(entries)
    files = {*PAGES, *ROOT.glob("docs/*.ipynb"), *ROOT.glob("src/**/*.py")} - {page}
    texts = [path.read_text() for path in files] + [each.source for each in DECLARED.values()]
    assert set().union(*map(citations, texts)) == set(entries)


def test_the_citation_names_this_version():
    assert f"\nversion: {tl.__version__}\n" in (ROOT / "CITATION.cff").read_text()
