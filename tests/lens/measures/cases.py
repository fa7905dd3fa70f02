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
