"""The page of a check, and that of several candidates, as someone who was sent one sees it."""

import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch

import twinlens as tl
from tests.lens.check.models import TEXTS, rounded, saved, tiny
from tests.lens.sources.samples import TOKENIZER
from tests.pages.browser import cut_off, legend, opened
from twinlens.cli.report import report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrendered")]

SCORES, NOISE = np.random.default_rng(0).standard_normal((2, 400, 4))
LIMIT = "kl_divergence<=0.05"
ALARMING = re.compile("worst|damage|greatest|culprit", re.IGNORECASE)


def noisy(size):
    late = SCORES + size * NOISE
    return {"early": (SCORES + late) / 2, "late": late, "logits": late}


def divergence_of(candidate):
    return tl.check(noisy(0), candidate).table.query("measure == 'kl_divergence'").iloc[0]


def unsettling_limit(candidate):
    score = divergence_of(candidate)
    return f"kl_divergence<={(score['value'] + score['high']) / 2:.4g}"


def provenance(page):
    labels, texts = (page.locator(f"#provenance {x}").all_text_contents() for x in ("dt", "dd"))
    return dict(zip(labels, texts, strict=True))


def column(page, title, heading):
    listing = page.locator(".listing", has=page.locator("summary", has_text=title))
    return listing.locator(f'td[data-heading="{heading}"]').all_text_contents()


def vertical_span(page, figure):
    axis = page.locator(f'{figure} [aria-label^="Y-axis"]')
    labels = axis.locator(".role-axis-label text").all_text_contents()
    return np.ptp([float(label.replace("\N{MINUS SIGN}", "-")) for label in labels])


def test_it_says_what_was_checked_and_keeps_its_time_and_version(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("LlamaForCausalLM")
    names = saved(model, "original"), saved(rounded(model, 4), "builds/q4")
    Path("texts.txt").write_text("\n".join(TEXTS[:12]))
    with monkeypatch.context() as earlier:
        earlier.setattr(tl, "__version__", "0.0.7")
        start = datetime.now(UTC).replace(microsecond=0)
        result = tl.check(*names, "texts.txt", attribute=False)
        result.save("first")
    assert start <= datetime.fromisoformat(result.provenance["time"])
    manifest = json.loads(Path("first/run.json").read_text())
    manifest["check"]["provenance"]["time"] = "2020-02-03T04:05:06+00:00"
    Path("first/run.json").write_text(json.dumps(manifest))

    tl.load("first").save("second")
    report(Path("second"))
    with opened(browser, tmp_path / "second") as page:
        assert provenance(page) == {
            "Candidate": "hf:builds/q4",
            "Reference": "hf:original",
            "Inputs": "texts.txt (12 examples)",
            "Checked on": "2020-02-03 at 04:05 UTC",
            "Checked by": "twinlens 0.0.7",
        }
    assert tmp_path.name not in Path("second/report.html").read_text()


def test_a_folder_from_an_earlier_release_claims_no_time_or_version(browser, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "data/release-f31caac.zip", tmp_path)
    tl.load(tmp_path / "check").save(tmp_path / "again")
    with opened(browser, tmp_path / "again") as page:
        lines = provenance(page)
        assert re.fullmatch(r"\d+ examples", lines["Inputs"])
        assert not {"Checked on", "Checked by"} & lines.keys()
        assert page.inner_text("#verdict") == "Failed"


def test_a_pass_a_failure_and_an_unsettled_check_look_different(browser, tmp_path):
    limits = {
        "Passed": "kl_divergence<=1",
        "Failed": "kl_divergence<=0.001",
        "Unsettled": unsettling_limit(noisy(0.3)),
    }
    colours = set()
    for word, limit in limits.items():
        tl.check(noisy(0), noisy(0.3), require=limit).save(tmp_path)
        with opened(browser, tmp_path) as page:
            badge = page.locator("#verdict")
            assert badge.inner_text() == word
            colours.add(badge.evaluate("badge => getComputedStyle(badge).backgroundColor"))
            assert bool(ALARMING.search(page.inner_text("main"))) == (word != "Passed")
    assert len(colours) == 3


def test_a_pass_does_not_magnify_rounding(browser, tmp_path):
    tl.check(noisy(0), noisy(1e-6), require=LIMIT).save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert vertical_span(page, "#relative_error") >= 0.05
        assert vertical_span(page, "#cosine") >= 0.005
        assert vertical_span(page, "#examples") >= 0.005
        assert "probability" not in page.inner_text("main")
        assert not ALARMING.search(page.inner_text("main"))


def test_the_examples_are_distinct_and_the_tokens_that_changed_are_shown(browser, tmp_path):
    model = tiny("LlamaForCausalLM")
    tuned = rounded(model, 3)
    favourite = TOKENIZER.convert_tokens_to_ids("storm")
    tuned.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 3 * (torch.arange(logits.shape[-1]) == favourite)
    )
    pair = [tl.subject(each, tokenizer=TOKENIZER) for each in (model, tuned)]
    tl.check(*pair, 12 * TEXTS[:14], require=LIMIT, attribute=False).save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert len(set(column(page, "The worst examples", "Text"))) == 10
        assert column(page, "Tokens that gained", "Token")[0] == "“storm”"
        changes = column(page, "Tokens that gained", "Change, in percentage points")
        assert float(changes[0]) > 0 > float(changes[-1])


def test_the_names_of_classes_stay_text(browser, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "=1+1", "007", "NA"]

    class Classifier:
        info = tl.ModelInfo(classes=tuple(names))

        def __init__(self, bias):
            self._bias = bias

        def run(self, batch, record, edit):
            return {"logits": batch.inputs + self._bias}

    tl.check(Classifier(0), Classifier(np.array([2, 1, 0, -1])), SCORES).save(tmp_path / "first")
    tl.load(tmp_path / "first").save(tmp_path / "second")
    with opened(browser, tmp_path / "second") as page:
        shown = column(page, "Classes that gained", "Class")
        assert shown == [f"“{name}”" for name in names]


def test_a_score_that_just_fails_is_not_shown_to_equal_its_limit(browser, tmp_path):
    reference = np.tile([1.0, 0.0], (5000, 1))
    reference[::2] = reference[::2, ::-1]
    reference += np.random.default_rng(0).uniform(0, 0.1, reference.shape)
    candidate = np.r_[reference[:1, ::-1], reference[1:]]
    pair = {"reference": {"logits": reference}, "candidate": {"logits": candidate}}
    divergence = tl.check(**pair).table["value"][0]
    limit = float(f"{divergence * (1 - 1e-5):.6g}")
    tl.check(**pair, require=f"kl_divergence<={limit}").save(tmp_path)
    with opened(browser, tmp_path) as page:
        in_title = re.search(r"is (\S+), and must", page.inner_text("h1"))[1]
        in_words = re.search(r"a mean of (\S+)", page.inner_text("#answer"))[1]
        (required,) = column(page, "Requirements", "Value")
        scores = column(page, "How close the outputs are", "Value")
        assert all(float(x) > limit for x in (in_title, in_words, required, scores[0]))
        assert scores[-1] == "99.98%"


def test_a_ranking_tells_unsettled_from_failed_and_says_what_was_run(
    browser, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, size in {"original": 0, "fine": 0.1, "close": 0.3, "rough": 1}.items():
        np.savez(name, **noisy(size))
    candidates = {"a": "fine.npz", "b": "close.npz", "c": "rough.npz"}
    results = tl.check("original.npz", candidates, require=unsettling_limit(noisy(0.3)))
    assert list(results.ranking["unsettled"]) == [False, True, False]
    results.save("out")
    report(Path("out"))
    with opened(browser, tmp_path / "out", width=390) as page:
        verdicts = [text.split()[-1] for text in column(page, "The ranking", "Verdict")]
        assert verdicts == legend(page, "#ranking") == ["passed", "unsettled", "failed"]
        lines = provenance(page)
        assert lines["Candidates"] == "a: fine.npz; b: close.npz; c: rough.npz"
        assert lines["Reference"] == "original.npz"
        assert lines["Checked by"] == f"twinlens {tl.__version__}"
        assert not page.locator("#verdict").count()
        assert not cut_off(page)
    with opened(browser, tmp_path / "out/candidates/2-b") as page:
        assert provenance(page)["Candidate"] == "b: close.npz"


def test_a_ranking_of_exact_copies_passes_and_does_not_magnify_rounding(browser, tmp_path):
    tl.check(noisy(0), {"a": noisy(1e-7), "b": noisy(1e-5)}, require=LIMIT).save(tmp_path)
    with opened(browser, tmp_path) as page:
        assert page.inner_text("#verdict") == "Passed"
        heights = page.locator("#ranking .mark-symbol.role-mark path").evaluate_all(
            "dots => dots.map(dot => dot.getBoundingClientRect().top)"
        )
        assert len(heights) == 2
        assert np.ptp(heights) < 1
