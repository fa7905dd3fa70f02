"""Several candidates: their order, their paired differences, and what is said and saved."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import twinlens as tl
from tests.command import UNRENDERED, contents, twinlens
from tests.test_docs import assert_says, blocks
from tests.test_docs import results as results_of
from twinlens.cli.check import _by_name
from twinlens.lens.check import paired
from twinlens.lens.report import page

RNG = np.random.default_rng(0)
SCORES = 2 * RNG.standard_normal((400, 4))
NOISE, OTHER_NOISE = RNG.standard_normal((2, 400, 4))
LABELS = (SCORES + OTHER_NOISE).argmax(axis=1)
LIMIT = "kl_divergence<=0.05"


def noisy(size, noise=NOISE):
    return {"logits": SCORES + size * noise}


def ranked(candidates, **options):
    return tl.check({"logits": SCORES}, candidates, **options)


def divergences(candidate):
    p, q = (special.softmax(x, axis=1) for x in (SCORES, candidate["logits"]))
    return special.rel_entr(p, q).sum(axis=1)


class Sized:
    """A backend that declares its size. Its inputs are row numbers."""

    def __init__(self, noise, size):
        self.info, self._scores = tl.ModelInfo(weight_bytes=size), noisy(noise)["logits"]

    def run(self, batch, record, edit):
        return {"logits": self._scores[batch.inputs[:, 0]]}


def of_sizes(require=LIMIT, **candidates):
    copies = {name: Sized(*own) for name, own in candidates.items()}
    return tl.check(Sized(0, 0), copies, np.arange(400)[:, None], require=require)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(page, "_write_figure", lambda *_: None)
    monkeypatch.setattr(page.vl_convert, "javascript_bundle", lambda **_: "")


def test_the_best_comes_first_and_differences_are_paired():
    copies = {"worse": noisy(0.21), "bad": noisy(1), "best": noisy(0.2)}
    results = ranked(copies, require=LIMIT)
    table = results.ranking
    assert list(results) == ["worse", "bad", "best"]
    assert list(table["candidate"]) == ["best", "worse", "bad"]
    assert list(table["verdict"]) == ["passed", "passed", "not passed"]
    assert list(table["next_best"]) == ["worse", "bad", ""]
    assert table["size"].isna().all()
    assert (results.passed, results.smallest_passing) == (False, None)

    gaps, first = divergences(copies["best"]) - divergences(copies["worse"]), table.iloc[0]
    assert first["difference"] == pytest.approx(gaps.mean())
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert first["difference_low"] < low < high < first["difference_high"] < 0
    assert first["difference_high"] - first["difference_low"] < 2 * (high - low)
    assert first["high"] > table["low"][1]  # their own intervals overlap
    assert "told apart" not in results.summary
    assert "bad: Failed: kl_divergence is" in results.summary


def test_two_that_are_as_good_cannot_be_told_apart():
    results = ranked({"a": noisy(0.2), "b": noisy(0.2, OTHER_NOISE)})
    assert results.passed is None
    assert "cannot be told apart" in results.summary
    assert "agree to rounding" in ranked({"a": noisy(0), "b": noisy(1e-6)}).summary


def test_one_changed_answer_tells_no_two_apart():
    answers = tl.subject(LABELS, outputs="classes")
    changed = tl.subject(np.r_[(LABELS[0] + 1) % 4, LABELS[1:]], outputs="classes")
    results = tl.check(answers, {"changed": changed, "same": answers})
    first = results.ranking.iloc[0]
    assert (first["candidate"], first["measure"]) == ("same", "same_prediction")
    assert first["difference_low"] < 0 < first["difference"] < first["difference_high"]


def test_groups_are_the_independent_units():
    copies = {"a": noisy(0.2), "b": noisy(0.3)}
    few = ranked(copies, groups=np.arange(400) // 40)
    assert few.ranking["difference"][0] < 0
    assert np.isnan(few.ranking["difference_low"][0])
    assert "40 or more independent inputs" in few.summary


def test_the_paired_interval_covers_when_rows_of_a_group_move_together():
    rng, covered, numbers = np.random.default_rng(1), 0, np.arange(300)
    for _ in range(100):
        a, b = np.repeat(rng.lognormal(size=(2, 60)), 5, axis=1)
        both = (paired.Totals(numbers, numbers // 5, np.full(300, 3), 3 * x) for x in (a, 2 * b))
        low, high = paired.interval("kl_divergence", *both)
        covered += low <= -np.exp(0.5) <= high
    assert covered >= 93


def test_regressors_differ_in_their_own_units():
    def values(x):
        return tl.subject(x, outputs="values")

    copies = {"near": values(SCORES + 10 * NOISE), "far": values(SCORES + 30 * NOISE)}
    first = tl.check(values(SCORES), copies).ranking.iloc[0]
    assert first["difference"] == pytest.approx(-20 * np.sqrt(np.mean(NOISE**2)))
    assert -23 < first["difference_low"] < first["difference"] < first["difference_high"] < -17


def test_embeddings_of_other_widths_are_ranked_by_their_neighbours():
    copies = {"half": {"e": SCORES[:, :2]}, "twice": {"e": np.tile(SCORES, 2)}}
    table = tl.check({"e": SCORES}, copies).ranking
    assert (list(table["candidate"]), table["measure"][0]) == (["twice", "half"], "mutual_knn")
    assert "not a mean" in table["note"][0]


@pytest.mark.slow
def test_one_that_breaks_down_is_last_and_fails_with_no_requirement(tmp_path, undrawn):
    broken = noisy(0.01)
    broken["logits"][3] = np.nan
    results = ranked({"broken": broken, "rough": noisy(1)})
    assert list(results.ranking["verdict"]) == ["no verdict", "not passed"]
    assert results.passed is False
    assert "broken: Failed: the candidate gives NaN" in results.summary
    results.save(tmp_path)
    ranked({"broken": broken}).save(tmp_path)


def test_sets_are_ranked_on_the_one_where_most_is_lost():
    reference = {"easy": noisy(0), "hard": noisy(0)}
    copies = {
        "a": {"easy": noisy(0.01), "hard": noisy(0.9)},
        "b": {"easy": noisy(0.02), "hard": noisy(0.8)},
    }
    table = tl.check(reference, copies).ranking
    assert (list(table["candidate"]), table["split"][0]) == (["b", "a"], "hard")


def test_the_summary_names_the_smallest_that_passes():
    results = of_sizes(q8=(0.05, 8000), q2=(1, 2000), q4=(0.2, 4000), other=(0.1, 0))
    assert results.smallest_passing == "q4"
    assert results.summary.startswith("q4 (4 kB) is the smallest that passes. 3 of the 4")
    assert "The size of other is not known" in results.summary
    np.testing.assert_array_equal(results.ranking["size"], [8000, np.nan, 4000, 2000])
    assert of_sizes(a=(0.2, 10), b=(0.1, 10)).smallest_passing == "b"
    assert of_sizes(a=(1, 10)).summary.startswith("No candidate passes.")


def test_the_chart_is_of_divergence_against_size_with_the_limit():
    spec = of_sizes(q8=(0.05, 8000), q2=(1, 2000)).plot().to_dict()
    limit, *_, (_, dots, _) = (each.get("layer", each) for each in spec["layer"])
    text = json.dumps(spec)
    assert limit["mark"]["type"] == "rule"
    assert '"value": 0.05' in text
    assert (dots["encoding"]["x"]["title"], dots["encoding"]["y"]["title"]) == (
        "Size, in kB",
        "kl_divergence",
    )


@pytest.mark.heavy
def test_labels_give_both_accuracies(tmp_path, undrawn):
    before, after = (np.mean(x["logits"].argmax(axis=1) == LABELS) for x in (noisy(0), noisy(1)))
    result = ranked(noisy(1), labels=LABELS)
    table = result.accuracy
    assert list(table["model"]) == ["reference", "candidate"]
    assert list(table["accuracy"]) == pytest.approx([before, after])
    width = 2 * 1.96 * np.sqrt(after * (1 - after) / 400)
    assert table["high"][1] - table["low"][1] == pytest.approx(width, rel=0.4)
    assert f"accuracy is {before:.1%}" in result.summary
    assert f"candidate's is {after:.1%}" in result.summary
    result.save(tmp_path)
    pd.testing.assert_frame_equal(tl.load(tmp_path).accuracy, table)

    row = ranked({"a": noisy(1)}, labels=LABELS).ranking.iloc[0]
    assert [row["reference_accuracy"], row["accuracy"]] == pytest.approx([before, after])
    assert ranked(noisy(1)).accuracy.empty


def test_a_mapping_of_arrays_or_of_sets_is_one_candidate(tmp_path):
    layers, by_set = {"a": NOISE, "logits": SCORES}, {"x": noisy(0), "y": noisy(1)}
    for name in by_set:
        np.savez(tmp_path / name, **by_set[name])
    paths = {name: tmp_path / f"{name}.npz" for name in by_set}
    for result in [
        tl.check(layers, layers),
        tl.check(by_set, by_set),
        tl.check(tmp_path, by_set),
        tl.check(paths, paths, input_sets=["x", "y"]),
        tl.check(SCORES, tl.subject({"a": NOISE, "b": SCORES})),
    ]:
        assert isinstance(result, tl.Check)
    assert list(tl.check(paths["x"], paths)) == ["x", "y"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"q4": NOISE, "q8": SCORES}, "several candidates, or the layers of one"),
        ({"q4": tl.subject(NOISE), "q8": SCORES}, "may be one layer"),
        ([np.tanh, np.sin], "by name"),
        ({4: noisy(1)}, "Name each"),
        ({str(n): noisy(1) for n in range(101)}, "up to 100"),
        ({"a": noisy(1), "b": "absent.npz"}, "While checking 'b'.*absent.npz"),
    ],
)
def test_what_is_unclear_is_refused(given, message):
    with pytest.raises(tl.InputError, match=message):
        ranked(given)


ODD = ["../../up", "<script>alert(1)</script>", "=1+1\x1b[2J" + "é" * 300, "007"]


@pytest.mark.heavy
def test_a_saved_ranking_opens_and_names_stay_text(tmp_path, undrawn):
    folder = tmp_path / "deep" / "down"
    results = ranked({name: noisy(0.1 + n / 4) for n, name in enumerate(ODD)}, require=LIMIT)
    results.save(folder)
    assert [each.name for each in tmp_path.iterdir()] == ["deep"]
    loaded = tl.load(folder)
    pd.testing.assert_frame_equal(loaded.ranking, results.ranking)
    assert (list(loaded), loaded.passed, loaded.summary) == (ODD, False, results.summary)
    assert "\x1b" not in repr(loaded)
    text = (folder / "report.html").read_text()
    assert ODD[1] not in text + loaded._repr_html_()
    for name, own in zip(ODD, sorted(folder.glob("candidates/*")), strict=True):
        assert f'href="./candidates/{own.name}/report.html"' in text
        assert (own / "report.html").is_file()
        assert tl.load(own).summary == results[name].summary


@pytest.mark.slow
def test_a_save_replaces_a_ranking_whole_or_not_at_all(tmp_path, undrawn, monkeypatch):
    ranked({"a": noisy(1), "b": noisy(2), "c": noisy(3)}).save(tmp_path)
    (tmp_path / "candidates/2-b/notes.txt").write_text("mine")
    before, later = contents(tmp_path), ranked({"d": noisy(0.5)})

    def full(*_):
        raise OSError("The disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(tl.Checks, "_page", full)
        with pytest.raises(OSError, match="full"):
            later.save(tmp_path)
    assert contents(tmp_path) == before
    later.save(tmp_path)
    assert list(tl.load(tmp_path)) == ["d"]
    assert sorted(each.name for each in tmp_path.glob("candidates/*")) == ["1-d", "2-b"]
    assert contents(tmp_path / "candidates/2-b") == {"notes.txt": b"mine"}
    with pytest.raises(tl.InputError, match="already holds a ranking"):
        later["d"].save(tmp_path)


def test_names_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("q4.gguf", "lr=1.onnx", "reference.onnx"):
        Path(name).touch()
    assert _by_name(["q4.gguf"]) == {"candidate": "q4.gguf"}
    assert _by_name(["q4.gguf", "lr=1.onnx", "reference.onnx", "big=hf:a/b", "hf:c/d=e"]) == {
        "q4": "q4.gguf",
        "lr=1": "lr=1.onnx",
        "reference.onnx": "reference.onnx",
        "big": "hf:a/b",
        "d=e": "hf:c/d=e",
    }
    with pytest.raises(tl.InputError, match="is taken"):
        _by_name(["a=q4.gguf", "a=reference.onnx"])


@pytest.mark.slow
def test_the_command(tmp_path):
    for name, size in {"original": 0, "fine": 0.1, "rough": 1}.items():
        np.save(tmp_path / name, noisy(size)["logits"])
    options = {"cwd": tmp_path, "command": UNRENDERED}
    given = ["check", "original.npy", "small=rough.npy", "fine.npy", "--outputs", "scores"]
    shown = twinlens(*given, "--require", LIMIT, "--json", "--out", "out", status=3, **options)
    found = json.loads(shown.stdout)
    assert [row["candidate"] for row in found["ranking"]] == ["fine", "small"]
    assert (found["passed"], found["candidates"]["fine"]["passed"]) == (False, True)
    assert "Both candidates" in twinlens(*given, "--require", "kl_divergence<=1", **options).stdout

    pages = [tmp_path / "out/report.html", tmp_path / "out/candidates/2-fine/report.html"]
    for each in pages:
        each.unlink()
    assert "small: Failed" in twinlens("report", "out", **options).stdout
    assert all(each.is_file() for each in pages)


def test_the_page_of_the_manual():
    (result,) = results_of("docs/candidates.md")
    assert_says(result.summary, blocks("docs/candidates.md", "text")[0], rtol=0.03)
