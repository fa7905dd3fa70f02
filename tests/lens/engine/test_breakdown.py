"""Scores for each level of a property of the rows."""

import json

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.command import twinlens
from twinlens.lens.engine import cka_products
from twinlens.lens.stats.levels import Property

KEYS = ["component_a", "component_b", "measure", "model_a"]


def pair(rows=900, noise=(0.2, 2), shift=3.0, seed=0, width=8):
    rng = np.random.default_rng(seed)
    kind = rng.choice(["near", "far"], rows, p=[0.7, 0.3])
    x = rng.standard_normal((rows, width)) + shift * (kind == "far")[:, None]
    y = x + rng.standard_normal(x.shape) * np.where(kind == "far", noise[1], noise[0])[:, None]
    return {n: {"h": z, "logits": z[:, :4]} for n, z in (("a", x), ("b", y))}, kind


def some(subjects, rows):
    return {name: {key: x[rows] for key, x in own.items()} for name, own in subjects.items()}


def assert_as_alone(found, alone, tolerance=1e-7):
    ours, theirs = (table.set_index(KEYS).sort_index() for table in (found, alone))
    assert ours["rows"].tolist() == theirs["rows"].tolist()
    np.testing.assert_allclose(ours["value"], theirs["value"], atol=tolerance)
    assert ours["value"].notna().all()


def test_every_kind_of_measure_gives_what_the_levels_rows_give_alone():
    subjects, kind = pair(300)
    labels, groups = subjects["a"]["logits"].argmax(axis=1), np.arange(300) // 3
    measures = ["cka", "cka_debiased", "pwcca", "rsa", "cosine", "kl_divergence", "right_to_wrong"]
    result = tl.compare(subjects, measures, by=kind, labels=labels, groups=groups)
    assert list(result.breakdown) == [*result.table, "by", "level"]
    for level, found in result.breakdown.groupby("level"):
        rows = kind == level
        alone = tl.compare(some(subjects, rows), measures, labels=labels[rows], groups=groups[rows])
        assert_as_alone(found, alone.table)


@pytest.mark.parametrize(
    ("dtype", "shift", "intervals"), [("f4", 1, True), ("f4", 1e4, True), ("f8", 3, False)]
)
def test_a_whole_made_from_its_levels_is_the_same_whole(dtype, shift, intervals, monkeypatch):
    """One level is too small to share, and with the large shift the others cannot either."""
    subjects, kind = pair(9000, shift=shift, width=64)
    subjects = {n: {"h": own["h"].astype(dtype)} for n, own in subjects.items()}
    kind[:60], groups, shared = "few", np.arange(9000) // 2, []
    from_parts = cka_products.from_parts
    monkeypatch.setattr(cka_products, "from_parts", lambda *x: shared.append(1) or from_parts(*x))
    result = tl.compare(subjects, by=kind, groups=groups, intervals=intervals)
    assert shared
    whole, numbers = (
        tl.compare(subjects, groups=groups, intervals=intervals),
        ["value", "low", "high"],
    )
    np.testing.assert_allclose(result.table.value, whole.table.value, atol=1e-5)
    np.testing.assert_allclose(result.table[numbers][:1], whole.table[numbers][:1], atol=1e-5)
    for level, found in result.breakdown.groupby("level"):
        rows = kind == level
        alone = tl.compare(some(subjects, rows), groups=groups[rows], intervals=intervals).table
        assert_as_alone(found, alone, 1e-5)
        if intervals and level != "few":  # other blocks, so only about as wide
            ratio = (found.high - found.low).to_numpy() / (alone.high - alone.low).to_numpy()
            assert 0.5 < ratio[0] < 2


def names_of(values, cuts=None):
    found = Property.of("x", values, cuts)
    return [found.level_name(level) if level >= 0 else None for level in found.given]


def test_numbers_are_binned_or_cut_and_named_by_what_they_hold():
    assert names_of([3, 1, 1, np.nan]) == ["3", "1", "1", None]
    assert names_of([1, 2, 9, 10], [2, 10]) == ["1", "2 to 9", "2 to 9", "10 or more"]
    assert names_of([0.1, 0.5, 2], [0.5, 1]) == ["under 0.5", "0.5 to under 1", "1 or more"]
    counts = pd.Series(names_of(np.random.default_rng(0).standard_normal(2000))).value_counts()
    assert len(counts) == 10
    assert counts.between(190, 210).all()
    for crowd in (-1, 99):  # most rows share the least value, or the greatest
        assert len(set(names_of([crowd] * 900 + list(range(20))))) > 1


def counting(calls, scale):
    def model(x):
        calls.append(len(x))
        return {"h": np.tanh(scale * x), "logits": np.tanh(scale * x.mean(axis=1))[:, :3]}

    return model


def test_models_by_example_row_position_and_label_are_run_no_more():
    rng = np.random.default_rng(0)
    x, topic = rng.standard_normal((60, 5, 4)), rng.choice(["p", "q"], 60)
    labels, of_rows, without, calls = rng.integers(3, size=60), rng.integers(2, size=300), [], []
    given = {"inputs": x, "labels": labels, "pool": "positions"}
    tl.compare({"a": counting(without, 1), "b": counting(without, 3)}, **given)
    models = {"a": counting(calls, 1), "b": counting(calls, 3)}
    by = {"topic": topic, "row": of_rows, "position": "position", "label": "label"}
    found = tl.compare(models, by=by, **given).breakdown
    assert calls == without

    alone = tl.compare(models, inputs=x[topic == "p"], pool="positions").table
    assert_as_alone(found[found.level == "p"], alone)
    cka = found[found.measure == "cka"].set_index(["by", "level"])
    assert cka.rows["position"].to_dict() == {"0": 60, "1": 60, "2 to 3": 120, "4 to 7": 60}
    assert cka.rows["label"].tolist() == (5 * np.bincount(labels)).tolist()
    rows = x.reshape(300, 4)[of_rows == 1]
    assert cka.value["row", "1"] == pytest.approx(tl.score(np.tanh(rows), np.tanh(3 * rows), "cka"))
    answers = found[(found.measure == "same_prediction") & found.by.isin(["row", "position"])]
    assert answers.value.isna().all()
    assert answers.note.str.contains("other rows|no position").all()

    batches = (x[start : start + 7] for start in range(0, 60, 7))
    streamed = tl.compare(models, inputs=batches, pool="positions", by=topic).breakdown
    assert_as_alone(streamed[streamed.level == "p"], alone)
    with pytest.raises(tl.InputError, match="59 values of by"):
        tl.compare(models, inputs=iter([x]), pool="positions", by=topic[1:])
    captured = {n: tl.capture(tl.subject(m, pool="positions"), x) for n, m in models.items()}
    saved = tl.compare(captured, "cka", by=topic).breakdown
    assert_as_alone(saved[saved.level == "p"], alone[alone.measure == "cka"])


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_column_of_the_inputs_follows_its_texts_past_an_empty_row(tmp_path, ending):
    texts = ["" if n == 3 else "w " * (1 + n % 7) + str(n) for n in range(40)]
    table = pd.DataFrame({"text": texts, "parity": np.arange(40) % 2, "id": range(40)})
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)

    def model(wrong):
        return lambda texts: {"logits": np.eye(2)[[wrong * int(t.split()[-1]) % 2 for t in texts]]}

    models = {"a": model(0), "b": model(1)}
    found = tl.compare(models, "same_prediction", inputs=tmp_path / f"t.{ending}", by="parity")
    assert found.breakdown[["level", "value", "rows"]].values.tolist() == [
        ["0", 1, 20],
        ["1", 0, 19],
    ]


def test_values_with_ids_are_matched_by_id_and_categories_keep_their_order():
    subjects, kind = pair(100)
    ids = [f"item{n}" for n in range(100)]
    frames = {name: pd.DataFrame(own["h"], ids) for name, own in subjects.items()}
    column = pd.Series(pd.Categorical(kind, ["near", "far"]), ids, name="kind")
    found = tl.compare(frames, "cka", by=column[::-1]).breakdown
    assert found[["by", "level"]].values.tolist() == [["kind", "near"], ["kind", "far"]]
    assert found.value.tolist() == tl.compare(frames, "cka", by=kind).breakdown.value[::-1].tolist()


def test_each_set_of_inputs_has_its_own_values():
    subjects, kind = pair(100)
    nested = {
        name: {"one": own, "two": some(subjects, slice(50))[name]} for name, own in subjects.items()
    }
    found = tl.compare(nested, "cka", by={"one": kind, "two": kind[:50]}).breakdown
    assert found.groupby("split").rows.sum().to_dict() == {"one": 100, "two": 50}
    with pytest.raises(tl.InputError, match="Each set has its own"):
        tl.compare(nested, "cka", by=kind)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"by": np.arange(99)}, "99 values of by. Give one for each of 100 rows"),
        ({"by": np.zeros((100, 2))}, "has shape"),
        ({"by": np.zeros((99, 2))}, "has shape"),
        ({"by": [None, *"a" * 99]}, "Row 0 of by is missing"),
        ({"by": np.full(100, np.inf)}, "infinity"),
        ({"by": 3}, "a value for each"),
        ({"by": np.float64(3)}, "a value for each"),
        ({"by": "postion"}, "Did you mean 'position'"),
        ({"by": "position"}, "no position"),
        ({"by": "label"}, "no labels"),
        ({"cuts": [1]}, "Give by too"),
        ({"by": np.arange(100), "cuts": [5, 2]}, "rising numbers"),
        ({"by": list("ab" * 50), "cuts": [5]}, "not numbers"),
        ({"by": {"x": np.arange(100)}, "cuts": {"y": [5]}}, "name in cuts"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(tl.InputError, match=message):
        tl.compare(pair(100)[0], **given)


def test_the_summary_tells_of_a_gap_and_of_a_whole_above_its_parts():
    subjects, kind = pair()
    said = tl.compare(subjects, by={"kind": kind}).summary
    assert "differ from the overall score" in said
    assert "at kind far to" in said
    subjects, kind = pair(noise=(1, 1))
    said = tl.compare(subjects, by=kind).summary
    assert "above every level" in said
    assert "runs from" not in said


def test_the_summary_tells_of_pairs_that_change_places():
    easy, rng = np.arange(4000) < 3000, np.random.default_rng(0)
    wrong = {"a": (0, 0), "b": (0.02, 0.6), "c": (0.4, 0.1)}
    subjects = {
        name: {"logits": np.eye(2)[(rng.random(4000) < np.where(easy, *own)).astype(int)]}
        for name, own in wrong.items()
    }
    said = tl.compare(subjects, against="a", by={"easy": easy}).summary
    assert "a and b is above that of a and c overall" in said
    assert "below it at easy False" in said


def test_levels_that_mean_nothing_tell_no_story():
    for seed in range(5):
        subjects, _ = pair(1000, noise=(1, 1), shift=0, seed=seed)
        assert "no level differs" in tl.compare(subjects, by=np.arange(1000) % 10).summary


@pytest.mark.slow
def test_the_command_saves_a_breakdown_that_opens_again(tmp_path):
    subjects, kind = pair(400)
    for name, own in subjects.items():
        np.savez(tmp_path / name, **own)
    names = pd.Series(kind, name="kind").replace({"far": "=1+1", "near": "007 </script>'"})
    names.to_csv(tmp_path / "kind.csv", index=False)
    np.save(tmp_path / "age.npy", np.arange(400))
    arguments = ["compare", "a.npz", "b.npz", "--by", "kind.csv", "--by", "age.npy"]
    arguments += ["--cuts", "age=100,300"]
    assert "kind =1+1" in twinlens(*arguments, "--out", "out", cwd=tmp_path).stdout
    by = {"kind": names, "age": np.arange(400)}
    direct, saved = tl.compare(subjects, by=by, cuts={"age": [100, 300]}), tl.load(tmp_path / "out")
    pd.testing.assert_frame_equal(saved.breakdown, direct.breakdown, check_dtype=False)
    assert saved.summary == direct.summary
    page = (tmp_path / "out/report.html").read_text()
    assert 'id="breakdown_kind_same_prediction"' in page
    assert "007 </script>" not in page
    assert saved.plot_breakdown("cka", "age").to_dict()
    rows = json.loads(twinlens(*arguments, "--json", cwd=tmp_path).stdout)
    assert len(rows) == len(direct.table) + len(direct.breakdown)


def test_a_record_can_be_compared_on_behaviour_alone(tmp_path):
    x, model = np.random.default_rng(0).standard_normal((50, 2, 4)), counting([], 1)
    tl.record(model, x, to=tmp_path / "kept")
    found = tl.compare(
        {"a": tmp_path / "kept", "b": model}, "same_prediction", by=np.arange(50) % 2
    )
    assert [*found.table.value, *found.breakdown.value] == [1, 1, 1]


def test_a_header_does_not_make_up_for_a_missing_value(tmp_path):
    subjects, kind = pair(rows=400)
    (path := tmp_path / "kind.txt").write_text("\n".join(["kind", *kind[:-1]]))
    with pytest.raises(tl.InputError, match="may be a header"):
        tl.compare(subjects, by=path)
    path.write_text("\n".join(["kind", "odd", *kind[1:]]))
    assert set(tl.compare(subjects, by=path).breakdown["level"]) == {"odd", "near", "far"}


def test_float32_values_that_equal_a_cut_begin_its_level():
    found = Property.of("x", np.float32([0.1, 0.3, 0.7, 0.9]), [0.3, 0.7, 0.9])
    assert found.given.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("missing", [np.nan, "", None])
def test_a_missing_value_among_words_is_no_level(missing):
    subjects, kind = pair(rows=100)
    with pytest.raises(tl.InputError, match="Row 0 of by is missing"):
        tl.compare(subjects, by=[missing, *kind[1:].tolist()])


def test_a_level_with_too_few_rows_is_warned_of_and_not_passed_over():
    x, y = np.random.default_rng(0).standard_normal((2, 1000, 64))
    subjects, by = {"a": x, "b": y}, {"kind": np.where(np.arange(1000) < 30, "rare", "common")}
    (warning,) = tl.compare(subjects, "cka", by=by).warnings
    assert "level “kind rare” has 64 features but only 30 rows" in warning
    assert warning.endswith("Likewise: b/activations at the breakdown's level “kind rare”.")
    assert "only one level has a score" in tl.compare(subjects, "pwcca", by=by).summary
