import subprocess
import sys

import pytest

from tests.lab.training.fused.reference import blueprint
from twinlens.lab.training.fused.limits import WIDTHS, obstacle
from twinlens.lab.training.recipe import Recipe


def why_not(batch_size=128, steps=500_000, seeds=3, **settings):
    plan = blueprint(**{"width": 256, "max_length": 512} | settings)
    recipe = Recipe(batch_size, 10_000, 5e-3, 1e-4, 1.0, "token")
    return obstacle(plan, recipe, steps=steps, seeds=seeds)


@pytest.mark.parametrize(
    "settings",
    [
        *({"width": width} for width in WIDTHS),
        {"layers": 12, "mlp_ratio": 3, "max_length": 5},
        {"batch_size": 1},
        {"batch_size": 1024},
        {"vocabulary": 128, "width": 128},
        {"vocabulary": 64},
        {"seeds": 31},
    ],
    ids=str,
)
def test_what_the_fused_step_takes(settings):
    assert why_not(**settings) is None


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"family": "lstm"}, "its family is lstm"),
        ({"heads": 4}, "it has 4 heads, and the fused step takes one"),
        ({"norm": "after"}, "its norm comes after"),
        ({"positions": "rotary"}, "its positions are rotary"),
        ({"tied_embeddings": False}, "not tied"),
        ({"width": 8}, "its width is 8"),
        ({"width": 48}, "its width is 48"),
        ({"width": 512}, "its width is 512"),
        ({"batch_size": 96}, "its batch size is 96"),
        ({"batch_size": 2048}, "its batch size is 2,048"),
        ({"vocabulary": 129, "width": 16}, "129 tokens"),
        ({"vocabulary": 65}, "at most 64 at width 256"),
        ({"max_length": 8193}, "its max_length is 8,193"),
        ({"batch_size": 1024, "max_length": 2048}, "a batch may hold 2,097,152 tokens"),
        ({"batch_size": 1024, "mlp_ratio": 16}, "32-bit offsets"),
        ({"batch_size": 1, "layers": 64, "mlp_ratio": 64, "seeds": 4}, "takes 3 of this size"),
        ({"seeds": 32}, "it has 32 seeds, and the fused step takes 31"),
        ({"seeds": 1, "steps": 2**24}, "need 8.6 GB"),
    ],
    ids=str,
)
def test_what_it_refuses_and_why(settings, reason):
    assert reason in why_not(**settings)


def test_asking_imports_no_framework():
    script = (
        "import sys, twinlens.lab.training.fused.limits, twinlens.lab.training.fused.card;"
        "assert not {'jax', 'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
