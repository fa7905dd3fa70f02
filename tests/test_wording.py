"""What twinlens prints is in the field's terms."""

import numpy as np
import pytest
import typer
from bs4 import BeautifulSoup
from typer.testing import CliRunner

import twinlens as tl
from scripts import reference
from tests.jargon import jargon

X = np.random.default_rng(0).standard_normal((300, 6))


def network(seed, noise):
    hidden = X + noise * np.random.default_rng(seed).standard_normal(X.shape)
    return {"early": (X + hidden) / 2, "late": hidden, "logits": hidden[:, :3]}


def test_jargon_is_found_but_names_are_not():
    said = "Its likeness is near the floor. Read `floor`, or pass --no-floors."
    assert jargon(said) == ["likeness", "floor"]


def test_the_help():
    commands = [[], *reference.command_names(typer.main.get_command(reference.app))]
    for words in commands:
        result = CliRunner().invoke(reference.app, [*words, "--help"])
        assert result.exit_code == 0
        assert not jargon(result.output), words


RESULTS = {
    "comparison": lambda: tl.compare(
        {f"m{seed}": network(seed, seed / 5) for seed in range(6)},
        labels=X[:, :3].argmax(axis=1),
        by=X[:, 0] > 0,
    ),
    "check": lambda: tl.check(network(0, 0), network(1, 1), require="kl_divergence<=0.01"),
    "ranking": lambda: tl.check(
        network(0, 0), {"a": network(1, 0.01), "b": network(2, 1)}, require="kl_divergence<=0.01"
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", RESULTS)
def test_a_summary_and_its_page(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("twinlens.lens.report.page._write_figure", lambda *_: None)
    result = RESULTS[kind]()
    result.save(tmp_path)
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert not jargon(result.summary)
    assert not jargon(page.main.get_text(" "))
