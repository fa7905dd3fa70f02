"""Scores with a gradient."""

import jax
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import twinlens as tl
from tests.lens.measures.cases import related, score

every_loss = pytest.mark.parametrize("name", ["cka", "cka_debiased", "cka_rbf", "procrustes"])


@every_loss
@pytest.mark.parametrize("widths", [(4, 3), (20, 16)], ids=["narrow", "wide"])
def test_in_pytorch_it_is_the_ordinary_score_and_passes_gradcheck(name, widths):
    x, y = related(rows=11, widths=widths)
    a, b = (torch.tensor(each, requires_grad=True) for each in (x, y))
    assert tl.score(a, b, name, differentiable=True).item() == pytest.approx(score(x, y, name))
    assert torch.autograd.gradcheck(
        lambda a, b: tl.score(a, b, name, differentiable=True), (a, b), fast_mode=True
    )


@pytest.mark.heavy
@every_loss
def test_in_jax_it_compiles_and_has_the_right_gradient(name):
    x, y = related(rows=12, widths=(4, 3))
    loss = jax.jit(lambda a: tl.score(a, y, name, differentiable=True))
    value = loss(jax.numpy.array(1e12 * x))
    assert isinstance(value, jax.Array)
    assert float(value) == pytest.approx(score(x, y, name), abs=1e-5)
    with jax.enable_x64():
        check_grads(loss, (jax.numpy.array(x),), order=1, modes=["rev"], eps=1e-6)


def test_it_takes_half_precision_feature_maps_and_options():
    x, y = (torch.tensor(each).bfloat16() for each in related())
    with torch.autocast("cpu"):
        found = tl.score(x.reshape(-1, 2, 3), y, "cka_rbf", bandwidth=0.5, differentiable=True)
    assert found.item() == pytest.approx(score(x, y, "cka_rbf", bandwidth=0.5), abs=1e-5)
    with pytest.warns(tl.ScoreWarning, match="sample of 50"):
        found = tl.score(x, y, "cka_rbf", sample=50, differentiable=True)
    assert found.item() == pytest.approx(score(x, y, "cka_rbf", sample=50), abs=1e-5)


@every_loss
def test_an_undefined_loss_is_never_zero(name):
    with pytest.raises(tl.InputError, match="a layer is constant"):
        tl.score(torch.full((9, 2), 0.1), torch.randn(9, 2), name, differentiable=True)


@pytest.mark.parametrize(
    ("x", "y", "name", "message"),
    [
        (np.eye(5), np.eye(5), "cka", "PyTorch tensors or two JAX arrays"),
        (torch.eye(5), torch.eye(6), "cka", "same rows"),
        (torch.eye(5), torch.eye(5), "rsa", "has no gradient"),
    ],
)
def test_a_bad_loss_says_what_is_allowed(x, y, name, message):
    with pytest.raises(tl.InputError, match=message):
        tl.score(x, y, name, differentiable=True)
