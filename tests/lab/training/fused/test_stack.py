"""Training: the checks of `checks.py` in the interpreter and on a card, and the host's own part."""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.lab.training.fused import checks
from tests.lab.training.fused.shapes import RECIPE, blank_checkpoint, blank_stack
from twinlens.lab.training.fused.corpus import Corpus
from twinlens.lab.training.fused.launches import Launch
from twinlens.lab.training.fused.stack import Stack, _replay_graphs, train_to
from twinlens.lab.training.fused.weight_offsets import Layout


@pytest.fixture(scope="module")
def processes(process_with):
    with ExitStack() as open_processes:

        @cache
        def running(where):
            interpret = "1" if where == "interpreter" else "0"
            return open_processes.enter_context(process_with(TRITON_INTERPRET=interpret))

        yield running


@pytest.fixture(
    params=[
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def check(request, processes):
    return partial(processes(request.param), checks.run)


@pytest.mark.parametrize(
    ("settings", "batch_size", "average"),
    [
        ({"max_length": 200, "mlp_ratio": 1}, 4, "sentence"),
        ({"width": 32, "layers": 1, "mlp_ratio": 3, "max_length": 4}, 2, "token"),
    ],
    ids=["two layers", "short, with an odd ratio"],
)
def test_the_gradient_is_the_jax_steps(check, settings, batch_size, average):
    check("gradient", settings, batch_size, average)


def test_seeds_train_from_their_own_steps_or_sit_idle_and_resume(check):
    check("seeds_at_different_steps")


def test_a_step_that_overflows_is_tried_again_at_a_lower_scale(check):
    check("overflow")


def test_a_seed_that_diverges_stops_and_the_others_go_on(check):
    check("divergence")


def test_stacks_train_together(check):
    check("widths_together", [16, 16], [1], 4, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 64, 128, 256])
def test_the_gradient_of_the_papers_models(processes, width):
    settings, margin, tolerance = {"width": width, "max_length": 512}, 0, 0.03
    processes("card")(checks.run, "gradient", settings, 128, "token", margin, tolerance)


@pytest.mark.gpu
def test_graphs_stop_at_goals_that_fall_within_them(processes):
    processes("card")(checks.run, "widths_together", [16, 64, 256], [3, 10, 24], 128, 1000)


def test_graphs_are_recorded_once_and_replayed_between_two_waits(monkeypatch):
    events = []

    @contextmanager
    def recording(graph, stream, capture_error_mode):
        events.append("record")
        yield
        events.append("recorded")

    @contextmanager
    def on(stream):
        yield
        events[-1] = events[-1], stream

    def launch(_):
        if events[-1:] != ["launch"]:
            events.append("launch")

    monkeypatch.setattr(Launch, "run", launch)
    fakes = {
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: events.append("replay")),
        "Stream": iter("ab").__next__,
        "graph": recording,
        "stream": on,
        "synchronize": lambda: events.append("wait"),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    first, second = blank_stack(), blank_stack()
    first.state.goal.fill_(11)
    replays = ["wait", ("replay", "a"), ("replay", "b"), ("replay", "a"), "wait"]
    for _ in range(2):
        _replay_graphs({first: 11, second: 10})
    assert events == 2 * ["launch", "wait", "record", "launch", "recorded"] + 2 * replays
    assert first.state.goal.tolist() == [11]


def test_blocks_lie_in_the_order_of_their_numbers():
    checkpoint = blank_checkpoint(layers=11)
    weights = {name[8:]: x for name, x in checkpoint.items() if name.startswith("weights.")}
    layout = Layout({name: weights[name].shape for name in sorted(weights)})
    assert layout.blocks == [f"stack.blocks.{number}" for number in range(11)]


def test_the_places_of_a_batchs_padding_lie_within_the_table():
    offsets = blank_stack(max_length=4)._layout.offsets
    assert offsets["stack.final_norm.scale"] - offsets["embedding.places"] == 128 * 16


def test_stacks_share_one_copy_of_the_same_orders():
    corpus = Corpus(np.zeros(70, int), np.zeros(70, int), np.array([1, 69]), "cpu")
    orders = [np.array([0, 0, 0, 1], np.int32), np.array([0, 1, 1, 1], np.int32)]
    batches = corpus.batches(orders, 2)
    assert (batches.steps, batches.room) == (2, 256)
    assert corpus.batches(list(orders), 2) is batches
    assert corpus.batches(orders[:1], 2).room == 128


@pytest.mark.parametrize(
    ("token", "rows", "order", "message"),
    [
        (42, 4, [0] * 4, "tables lack"),
        (0, 33, [0] * 4, "tables lack"),
        (0, 4, [1] * 4, "corpus lacks"),
        (0, 4, [0] * 5, "whole batches"),
    ],
)
def test_data_that_the_kernels_would_misread_are_refused(token, rows, order, message):
    corpus = Corpus(np.full(rows, token), np.zeros(rows, int), np.array([rows]), "cpu")
    with pytest.raises(ValueError, match=message):
        Stack(blank_checkpoint(), corpus, [np.array(order, np.int32)], RECIPE)


def test_other_models_checkpoints_and_goals_past_the_end_are_refused():
    stack = blank_stack()
    with pytest.raises(ValueError, match="another model"):
        stack.load([blank_checkpoint(width=32)])
    with pytest.raises(ValueError, match="beyond the 16"):
        train_to({stack: 17})
