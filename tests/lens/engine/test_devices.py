"""Arrays on a device are checked and summed there, and give what NumPy's give."""

from functools import partial

import array_api_strict as strict
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import twinlens as tl
from tests.lens.measures.cases import related, score
from twinlens.api import comparing
from twinlens.lens.backends import device_arrays
from twinlens.lens.backends.arrays import Arrays
from twinlens.lens.engine import activations

X, Y = related(rows=400, widths=(5, 4))
MEASURES = ["cka", "cka_debiased", "pwcca", "aligned_cosine"]


def on(name):
    return partial(strict.asarray, device=strict.Device(name))


there = on("device1")


@pytest.fixture(autouse=True)
def _cpu_as_a_card(monkeypatch):
    monkeypatch.setattr(device_arrays, "PLATFORMS", (*device_arrays.PLATFORMS, "cpu"))


@pytest.fixture(autouse=True)
def _several_batches(monkeypatch):
    monkeypatch.setattr(activations, "CHUNK_ROWS", 128)


@pytest.fixture
def chunks(monkeypatch):
    """How many rows each reading on a device took."""
    seen, real = [], Arrays.take_on_device
    monkeypatch.setattr(Arrays, "take_on_device", lambda *a: seen.append(len(a[-1])) or real(*a))
    return seen


def assert_same(found, expected, tolerance=1e-9):
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=tolerance, atol=tolerance)
    pd.testing.assert_frame_equal(found.disagreements, expected.disagreements)
    assert (found.warnings, found.readings) == (expected.warnings, expected.readings)


def assert_as_numpy(subjects, move, *measures, read=None, **options):
    def result(convert):
        moved = jax.tree.map(convert, subjects)
        own = {name: tl.subject(each, **read or {}) for name, each in moved.items()}
        return tl.compare(own, *measures, **options)

    assert_same(result(move), expected := result(np.asarray))
    return expected


@pytest.mark.parametrize("move", [torch.tensor, on("device2")])
@pytest.mark.parametrize(
    "options",
    [
        {"intervals": False, "floors": False},
        {"groups": np.arange(400) // 70, "seed": 3},
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_scores_intervals_and_floors_are_numpys(move, options, chunks):
    assert_as_numpy({"x": X + 1e6, "y": Y.astype(np.float32)}, move, MEASURES, **options)
    assert chunks


def test_jax_sums_in_float64_and_keeps_its_setting(chunks, monkeypatch):
    """Each operation is compiled, so intervals and warnings are left to the slow test."""
    monkeypatch.setattr(comparing, "Settings", partial(comparing.Settings, inspect_rows=False))
    x, y = (each[:100, :4].astype(np.float32) for each in (X + 1000, Y))
    assert_as_numpy({"x": x, "y": y}, jnp.asarray, "cka", intervals=False, floors=False)
    assert chunks
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_jax_arrays_are_checked_pooled_and_narrowed_as_numpys(chunks):
    x, y = changed(slice(50, 150), 0).astype(jnp.bfloat16), Y.astype(np.float32)
    subjects = {"x": x, "y": np.stack([y, y**2], axis=1), "twin": x}
    assert_as_numpy(subjects, jnp.asarray, MEASURES, pool="mean")
    assert chunks
    wide = {"x": X.T.astype(np.float32) + 1000, "y": X.T.astype(np.int32)}
    assert_as_numpy(wide, jnp.asarray, "cka_debiased", intervals=False)
    with pytest.raises(tl.InputError, match="Row 77 of y"):
        score(jnp.asarray(x), jnp.asarray(changed(77, np.nan, y)), "cka")


@pytest.mark.parametrize(("memory", "widths"), [("80kB", (5, 4)), ("600kB", (30, 30))])
def test_a_tight_budget_takes_fewer_rows_at_a_time(memory, widths, chunks):
    (x, y), groups = related(rows=400, widths=widths), np.arange(400) % 6
    assert_as_numpy({"x": x, "y": y}, torch.tensor, "cka", memory=memory, groups=groups)
    assert max(chunks) < 400


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.int16, torch.bool])
def test_narrow_types_and_gradients_lose_nothing(kind, chunks):
    x, y = torch.tensor(X * 3 if kind != torch.bool else X > 0).to(kind), torch.tensor(Y).float()
    expected = score(x.double().numpy(), y.double().numpy(), "cka")
    with torch.autocast("cpu"):
        assert score(x, y.requires_grad_(), "cka") == pytest.approx(expected, rel=1e-12)
    assert chunks


def test_rows_outputs_and_permutations_are_fetched_as_needed(chunks):
    subjects = {"a": {"h": X, "g": Y, "logits": X[:, :4]}, "b": {"h": Y, "logits": Y}}
    measures = ["cka", "mutual_knn", "same_prediction"]
    assert_as_numpy(subjects, there, measures, sample=50, permutations=3)
    assert chunks


@pytest.mark.parametrize("pool", ["mean", "first", "last", "flatten"])
def test_positions_are_pooled_there(pool, chunks):
    x, y = np.random.default_rng(0).standard_normal((2, 200, 4, 3))
    maps = {"x": x.reshape(200, 2, 2, 3), "y": x + y}
    assert_as_numpy(maps, there, "cka", read={"feature_axis": -1}, pool=pool, intervals=False)
    mask = np.roll(np.tri(4, dtype=bool), 1, axis=1)[np.arange(200) % 4]
    x[~mask] = np.nan
    padded = {"x": {"h": x, "attention_mask": mask}, "y": y}
    assert_as_numpy(padded, there, "cka", pool=pool, intervals=False)
    assert chunks


@pytest.mark.parametrize(
    "move", [on("no_float64"), on("no_x64"), on("device2"), torch.tensor, np.asarray]
)
def test_without_one_device_that_has_float64_the_host_does_it(move, chunks):
    x, y = X.astype(np.float32), Y.astype(np.float32)
    assert score(move(x), there(y), "cka") == score(x, y, "cka")
    assert score(on("no_float64")(x), on("no_float64")(y), "cka") == score(x, y, "cka")
    assert not chunks


def test_a_full_device_leaves_the_work_to_the_host(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Arrays, "take_on_device", full)
    assert score(torch.tensor(X), torch.tensor(Y), "cka") == score(X, Y, "cka")


@pytest.fixture
def fetched(monkeypatch):
    """The size of everything that leaves array-api-strict's devices, by either way out."""
    sizes, real, array = [], np.from_dlpack, type(there(0))
    monkeypatch.setattr(np, "from_dlpack", lambda x, **how: sizes.append(x.size) or real(x, **how))
    for name in ("__bool__", "__float__", "__int__", "__index__"):
        own = getattr(array, name)
        monkeypatch.setattr(array, name, lambda x, own=own: sizes.append(1) or own(x))
    return sizes


@pytest.mark.parametrize("shape", [(4096, 40), (150, 4200)], ids=["tall", "wide"])
def test_most_of_the_values_never_come_back(shape, fetched, monkeypatch):
    monkeypatch.setattr(activations, "CHUNK_ROWS", 8192)
    x, y = np.random.default_rng(0).standard_normal((2, *shape))
    assert_as_numpy({"x": x + 50, "y": x + y}, there)
    assert sum(fetched) < x.size


def test_a_wide_layer_is_reduced_on_the_host():
    x, y = np.random.default_rng(0).standard_normal((2, 64, 70))
    assert_as_numpy({"x": x, "y": y[:, :3]}, there, ["cka", "procrustes"], intervals=False)


def changed(rows, value, x=X):
    x = x.copy()
    x[rows] = value
    return x


@pytest.mark.parametrize("move", [torch.tensor, pytest.param(there, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("x", "said"),
    [
        (changed([7, 300], [[900], [1000]]), "the largest: row 300"),
        (np.ones_like(X), "is constant"),
        (X * 1e-200, "varies by less"),
        (Y, "x and y are identical"),
        (changed((123, 1), 0, Y), ""),
    ],
)
def test_the_warnings_are_numpys(move, x, said):
    warnings = assert_as_numpy({"x": x, "y": Y}, move, "cka", intervals=False).warnings
    assert said in " ".join(warnings) if said else not warnings


def test_padding_and_repeats_are_settled_there():
    x, y = (np.tile(changed(slice(50, 150), 0, each), (2, 1)) for each in (X, Y))
    line = assert_as_numpy({"x": x, "y": y}, torch.tensor).readings["x"]
    assert "200 rows of padding" in line
    assert "300 are repeats" in line


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # array-api-strict computes with NumPy
@pytest.mark.parametrize("move", [pytest.param(torch.tensor, marks=pytest.mark.slow), there])
@pytest.mark.parametrize(
    "x",
    [
        changed([3, 200, 392], np.nan),
        changed((17, 2), -np.inf),
        changed(slice(None), np.nan),
        changed(9, 1e70),
        changed(9, 1e300),
        X + 1e61,
        X + 1j,
        X[:1],
        X[:, :0],
        X[:300],
    ],
)
def test_bad_input_is_refused_in_the_same_words(move, x):
    with pytest.raises(tl.InputError) as expected:
        score(x, Y, "cka")
    with pytest.raises(tl.InputError) as found:
        score(move(x), move(Y), "cka")
    assert str(found.value) == str(expected.value)


@pytest.mark.gpu
def test_cuda_tensors_give_numpys_scores_even_with_tf32(monkeypatch, chunks):
    monkeypatch.setattr(activations, "CHUNK_ROWS", 8192)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, y = (each.astype(np.float32) for each in related(rows=20_000, widths=(201, 96)))
    cuda = partial(torch.tensor, device="cuda")
    subjects = {"x": x + 1000, "y": changed(slice(5000, 9000), 1, y)}
    exact = {name: each.astype(float) for name, each in subjects.items()}
    assert_same(tl.compare(jax.tree.map(cuda, subjects), MEASURES), tl.compare(exact, MEASURES))
    assert chunks
    half = cuda(x).bfloat16().requires_grad_()
    expected = score(half.detach().double().cpu().numpy(), y, "cka")
    assert score(half, cuda(y), "cka") == pytest.approx(expected, rel=1e-10)
    with pytest.raises(tl.InputError, match="Row 77 of y"):
        score(cuda(x), cuda(changed(77, np.nan, y)), "cka")
