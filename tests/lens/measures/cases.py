"""What the tests of measures share."""

import warnings

import numpy as np

import twinlens as tl
from twinlens.lens.measures.registry import REGISTRY

DECLARED = {name: measure for name, measure in REGISTRY.items() if measure.built_in}
LIVE = [name for name, each in DECLARED.items() if each.kind.runs_models and name != "patching"]
"""Those that run the networks, and that no change of basis moves."""
BUILT_IN = {name: measure for name, measure in DECLARED.items() if not measure.kind.runs_models}
"""Those that can be taken on arrays."""
INSIDE = [name for name, measure in BUILT_IN.items() if measure.needs != "outputs"]
CCA_FAMILY = ["cca", "cca_r2", "svcca", "pwcca", "regression_r2", "gulp_distance"]


def related(seed=0, rows=120, widths=(6, 6)):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, widths[0])) * np.linspace(2, 0.5, widths[0]) + 0.5
    y = np.tanh(x @ rng.standard_normal(widths) / 3) + 0.5 * rng.standard_normal((rows, widths[1]))
    return x, y + 0.3


def rotation(width, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width))).Q


def score(x, y, name, **options):
    """Without the warnings, and with labels for the measures that need them."""
    if BUILT_IN[name].needs_labels:
        options.setdefault("labels", np.arange(len(x)) % 2)
    with warnings.catch_warnings(action="ignore", category=tl.ScoreWarning):
        return tl.score(x, y, name, **options)


def obvious_cka(x, y, groups=None):
    x, y = (z - z.mean(axis=0, dtype=float) for z in (x, y))
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def obvious_debiased(x, y, groups):
    """Correlate the kernels over pairs from different groups, less each one's fit by aᵢ + aⱼ."""
    apart = (groups[:, None] != groups).astype(float)
    residuals = []
    for z in (x, y):
        z = z - np.median(z, axis=0).astype(float)
        kernel = z @ z.T * apart
        a = np.linalg.solve(np.diag(apart.sum(axis=1)) + apart, kernel.sum(axis=1))
        residuals.append(kernel - (a[:, None] + a) * apart)
    return np.vdot(*residuals) / np.prod([np.linalg.norm(each) for each in residuals])


OBVIOUS = {"cka": obvious_cka, "cka_debiased": obvious_debiased}
