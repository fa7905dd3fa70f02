"""Every claim that a declaration makes, tried on seeded random inputs."""

import inspect
import json
import pkgutil
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import twinlens as tl
from tests.command import twinlens
from tests.lens.measures.cases import BUILT_IN, DECLARED, related, rotation, score
from twinlens.lens import measures
from twinlens.lens.declarations import Measure
from twinlens.lens.measures.registry import REGISTRY

seeds = st.integers(0, 2**16)
every_measure = pytest.mark.parametrize("name", BUILT_IN)

CHANGES = {
    "permutation": lambda x, rng: np.roll(x, 1 + rng.integers(5), axis=1),
    "rotation": lambda x, rng: x @ rotation(6, rng.integers(999)),
    "linear": lambda x, rng: x @ rotation(6, rng.integers(999)) * np.geomspace(0.01, 10, 6),
    "scaling": lambda x, rng: x * 10 ** rng.uniform(0.5, 3),
    "translation": lambda x, rng: x + 10 * rng.standard_normal(6),
}


@every_measure
@settings(max_examples=3)
@given(seeds)
def test_declared_invariances_hold(name, seed):
    (x, y), rng = related(seed), np.random.default_rng(seed)
    before = pytest.approx(score(x, y, name), rel=1e-6, abs=1e-7)
    for invariance in BUILT_IN[name].invariant_to:
        assert score(CHANGES[invariance](x, rng), y, name) == before, invariance
        assert score(x, CHANGES[invariance](y, rng), name) == before, invariance
    order = np.arange(len(x)) if name == "predictivity" else rng.permutation(len(x))  # its folds
    assert (
        score(x[order], y[order], name, labels=order % 2 if BUILT_IN[name].needs_labels else None)
        == before
    )


@every_measure
def test_no_invariance_is_left_undeclared(name):
    x, y = related(rows=400)
    for invariance in CHANGES.keys() - set(BUILT_IN[name].invariant_to):
        changed = CHANGES[invariance](x, np.random.default_rng(1))
        assert score(changed, y, name) != pytest.approx(score(x, y, name), abs=1e-7), invariance


@every_measure
@settings(max_examples=4)
@given(seeds, st.integers(30, 90), st.integers(3, 7), st.integers(3, 7))
def test_range_symmetry_and_direction(name, seed, rows, p, q):
    measure = BUILT_IN[name]
    x, y = related(seed, rows, (p, p if measure.kind.averages_rows else q))
    forward, backward, itself = score(x, y, name), score(y, x, name), score(x, x, name)
    assert measure.range[0] <= forward <= measure.range[1]
    by_chance = measure.reads == "classes" and not measure.symmetric  # two counts can be equal
    assert by_chance or (forward == pytest.approx(backward, 1e-8, 1e-9)) == measure.symmetric
    if name == "capa":  # which is 1 only for a network that is sure
        itself = score(1e6 * x, 1e6 * x, name)
    best = 0 if measure.direction == "distance" and name != "perplexity_ratio" else 1
    assert itself == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(
    "name", [n for n, m in BUILT_IN.items() if m.needs in ("kernels", "moments") or m.grows]
)
def test_a_score_grows_with_the_rows_as_declared(name):
    x, y = related(rows=400)
    doubled = score(np.vstack([x, 1.000001 * x]), np.tile(y, (2, 1)), name)  # and no repeats
    assert doubled == pytest.approx(2 ** BUILT_IN[name].grows * score(x, y, name), rel=0.02)


def test_every_measure_is_declared_in_full():
    for measure in DECLARED.values():
        assert measure.source, measure.name
        assert measure.summary, measure.name
        assert np.isfinite(measure.range).any(), measure.name


def test_no_family_holds_an_undeclared_measure():
    """In a module that declares measures, any other function must be private, or used elsewhere."""
    modules = [
        import_module(f"twinlens.lens.measures.{m.name}")
        for m in pkgutil.iter_modules(measures.__path__)
    ]
    families = [m for m in modules if any(isinstance(v, Measure) for v in vars(m).values())]
    assert {module.__name__.rpartition(".")[2] for module in families} == {
        m.function.__module__.rpartition(".")[2] for m in DECLARED.values()
    }
    for module in families:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                assert sum(name in vars(other) for other in modules) > 1, f"{name} is undeclared"


def test_the_command_lists_the_declarations():
    listed = json.loads(twinlens("measures", "--json").stdout)
    assert listed == [measure.describe() for measure in DECLARED.values()]
    rows = twinlens("measures").stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == list(DECLARED)


@pytest.mark.parametrize(
    ("request_", "options", "message"),
    [
        ("procustes", {}, "Did you mean 'procrustes'"),
        ("CKA", {}, "Did you mean 'cka'"),
        ("svcca", {"varianse": 0.9}, "Did you mean 'variance'"),
        ("cka:k=3", {}, "none to choose from"),
        ("mutual_knn:k", {}, "NAME:option=value"),
        ("mutual_knn:k=0", {}, "whole number, from 1 to 1000; found 0"),
        ("mutual_knn", {"k": 2.5}, "whole number"),
        ("mutual_knn", {"k": 500}, "lower k"),
        ("rsa:method=tau", {}, "one of spearman, pearson, kendall"),
        ("no_such_module.overlap", {}, "Cannot import"),
        ("os.system", {}, "is not a measure"),
        ("accuracy_gap", {}, "Pass labels"),
    ],
)
def test_a_bad_request_says_what_is_allowed(request_, options, message):
    with pytest.raises(tl.InputError, match=message):
        tl.score(*related(), request_, **options)


def test_options_are_keywords_or_text():
    x, y = related()
    assert tl.score(x, y, "mutual_knn:k=3") == tl.score(x, y, "mutual_knn", k=3)
    table = tl.compare({"x": x, "y": y}, ["mutual_knn:k=3", "mutual_knn:k=10", "mutual_knn"]).table
    assert list(table["options"]) == ["k=3", ""]
    assert table["value"].nunique() == 2


def test_a_users_own_measures():
    @tl.measure(needs="rows")
    def first_column_gap(x, y, *, power=1):
        return np.mean(x[:, 0] - y[:, 0]) ** power

    @tl.measure(needs="outputs", symmetric=True)
    def both_choose_zero(a, b):
        return (a.argmax(axis=1) == 0) & (b.argmax(axis=1) == 0)

    x, y = related()
    gap = np.mean(x[:, 0] - y[:, 0])
    assert tl.score(x, y, "first_column_gap", power=2) == pytest.approx(gap**2)
    subjects = {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}
    table = tl.compare(subjects, [first_column_gap, both_choose_zero]).table
    assert list(table["value"]) == pytest.approx([gap, -gap, both_choose_zero(x, y).mean()])
    assert table["low"].notna().tolist() == [False, False, True]
    with pytest.raises(tl.InputError, match="cannot have an option 'differentiable'"):
        tl.measure(needs="rows", name="mine")(lambda x, y, differentiable=True: 1)


def test_a_users_own_measure_takes_the_name_of_a_built_in_one(monkeypatch):
    monkeypatch.setitem(REGISTRY, "cca", REGISTRY["cca"])  # so that it is put back

    @tl.measure(needs="rows")
    def cca(x, y, *, more=False):
        return 7 + more

    assert tl.score(*related(), "cca", more=True) == 8
    result = tl.compare(dict(zip("ab", related(), strict=True)), "cca:more=true")
    monkeypatch.undo()
    assert result.matrix("cca:more=True").loc["a", "b"] == 8


def test_a_measure_of_outputs_that_is_not_symmetric_is_scored_in_both_orders():
    @tl.measure(needs="outputs")
    def first_score_gap(a, b):
        return a[:, 0] - b[:, 0]

    x, y = related()
    matrix = tl.compare({"x": x, "y": y}, first_score_gap).matrix(first_score_gap)
    gap = np.mean(x[:, 0] - y[:, 0])
    assert (matrix.loc["x", "y"], matrix.loc["y", "x"]) == pytest.approx((gap, -gap))
