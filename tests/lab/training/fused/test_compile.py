"""Each kernel is built for Hopper, which catches what the interpreter forgives."""

import os
import sys

import pytest

pytest.importorskip("triton")

from tests.lab.training.fused.compiling import compile_step, threads_that_parse
from twinlens.lab.training.fused.limits import MAX_BATCH, MAX_LENGTH, MAX_VOCABULARY

pytestmark = pytest.mark.slow

KERNELS = {
    *("pack", "embed", "linear", "attend", "add_and_norm", "cross_entropy"),
    *("weights_back", "norm_back", "linear_back", "queries_back", "keys_back", "embed_back"),
    *("square_norm", "adamw", "advance"),
}
SHARED_MEMORY = 99 * 1024  # the least that a card from Ampere on gives one program


@pytest.fixture(scope="module")
def compiler(process_with, tmp_path_factory):
    cache = os.environ.get("TRITON_CACHE_DIR") or tmp_path_factory.mktemp("triton")
    with process_with(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache)) as run:
        yield run


def assert_built(found, kernels):
    assert {name for name, _, _ in found} == kernels
    for name, target, shared in found:
        assert target == 90
        assert shared <= SHARED_MEMORY, name


@pytest.mark.parametrize("width", [16, 256])
def test_the_papers_step_compiles(compiler, width):
    settings = {"width": width, "seeds": 3, "batch_size": 128, "max_length": 512}
    assert_built(compiler(compile_step, 90, settings), KERNELS)


@pytest.mark.parametrize(
    ("settings", "kernels"),
    [
        ({"batch_size": 1, "loss_average": "sentence"}, {"pack"}),
        ({"batch_size": MAX_BATCH, "max_length": MAX_LENGTH}, {"pack"}),
        ({"width": 128, "vocabulary": MAX_VOCABULARY}, {"cross_entropy", "embed_back"}),
    ],
    ids=["one example", "largest batch", "largest vocabulary"],
)
def test_the_kernels_compile_at_their_limits(compiler, settings, kernels):
    assert_built(compiler(compile_step, 90, settings, kernels), kernels)


def test_kernels_compile_side_by_side_only_if_threads_can_parse(process_with, tmp_path):
    with process_with(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)) as run:
        threads = run(threads_that_parse)
    assert (threads != {"MainThread"}) == (sys.version_info >= (3, 11, 8))
