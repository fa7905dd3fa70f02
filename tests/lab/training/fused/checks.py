"""The fused step held to the JAX step. `test_stack` runs these in the interpreter and on a card.

The interpreter takes seconds for one step of one model, so most models here have one thin layer.
"""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np

from tests.lab.training.fused.reference import Data, Reference, blueprint
from twinlens.lab.training.fused.card import Card, find_card
from twinlens.lab.training.fused.corpus import Corpus
from twinlens.lab.training.fused.stack import FIRST_SCALE, LEAST_SCALE, Stack, train_to
from twinlens.lab.training.recipe import Recipe

THIN = blueprint(layers=1, mlp_ratio=1)
RECIPE = Recipe(4, 2, 5e-3, 0.1, 1.0, "token")


@cache
def device():
    card = find_card()
    assert isinstance(card, Card), card
    return card.device


def run(check, *arguments):
    if device() == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        # A third of the interpreter's time goes on assertions that it then ignores.
        builder.options = replace(builder.options, sanitize_overflow=False)
    with warnings.catch_warnings(action="error"):
        globals()[check](*arguments)


def set_up(plan=THIN, recipe=RECIPE, *, seeds, steps, margin=4):
    """An idle stack, the JAX step, and each seed's checkpoints by the JAX step."""
    data = Data(plan.max_length, 200, seeds, steps * recipe.batch_size)
    theirs = Reference(plan, recipe, data)
    histories = [theirs.history(seed, steps, margin) for seed in range(seeds)]
    return (
        Stack(histories[0][0], Corpus(*data.rows, device()), data.orders, recipe),
        theirs,
        histories,
    )


def error(found, expected, prefix=""):
    """Relative, in norm. The keys' biases change nothing, so their gradient is only rounding."""
    names = [name for name in expected if name.startswith(prefix) and "key.bias" not in name]
    ours, exact = (np.concatenate([x[name].ravel() for name in names]) for x in (found, expected))
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def assert_trained_alike(found, expected, start):
    assert {name: (x.shape, x.dtype) for name, x in found.items()} == {
        name: (x.shape, x.dtype) for name, x in expected.items()
    }
    np.testing.assert_allclose(found["losses"], expected["losses"], atol=2e-3)
    for part in ("mean.", "square."):
        assert error(found, expected, part) < 0.03, part
    ours, exact = (
        {name: x[name] - start[name] for name in start if name.startswith("weights.")}
        for x in (found, expected)
    )
    assert error(ours, exact) < 0.1  # Adam's first steps follow the sign of even a tiny gradient


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name)


def gradient(settings, batch_size, average, margin=4, tolerance=0.005):
    recipe = replace(RECIPE, batch_size=batch_size, loss_average=average)
    stack, theirs, [history] = set_up(
        blueprint(**settings), recipe, seeds=1, steps=1, margin=margin
    )
    stack.load([history[0]])
    [found], expected = stack.next_gradient(), theirs.gradient(history[0], seed=0)
    assert found.keys() == expected.keys()
    assert error(found, expected) < tolerance
    for name in expected:
        if "key.bias" in name:
            assert not found[name].any()
        else:
            assert error(found, expected, name) < 5 * tolerance, name
    assert_equal(stack.checkpoints()[0], history[0])


def seeds_at_different_steps():
    stack, _, (first, second) = set_up(seeds=2, steps=2)
    stack.load([None, second[0]])
    train_to({stack: 1})
    assert stack.steps_made() == [0, 1]
    assert stack.diverged() == [False, False]
    assert [len(losses) for losses in stack.recent_losses(5)] == [0, 1]
    idle, trained = stack.checkpoints()
    assert not any(array.any() for array in idle.values())
    assert_trained_alike(trained, second[1], second[0])

    # The same stack wakes the idle seed, and resumes the other, which is a step ahead.
    stack.load([first[0], trained])
    train_to({stack: 2})
    found = stack.checkpoints()
    assert_trained_alike(found[0], first[2], first[0])
    assert_trained_alike(found[1], second[2], second[0])
    np.testing.assert_array_equal(stack.recent_losses(1)[1], found[1]["losses"][1:])


def overflow():
    stack, theirs, [history] = set_up(recipe=replace(RECIPE, batch_size=1), seeds=1, steps=1)
    stack.load([history[0]])
    rows = int(theirs.data.batch(1, seed=0, step=0).row_counts.sum())
    too_high = FIRST_SCALE * 2 ** rows.bit_length()  # a score's gradient is near scale / rows
    stack.state.scale.fill_(too_high)
    [found] = stack.next_gradient()
    assert error(found, theirs.gradient(history[0], seed=0)) < 0.02
    assert stack.state.scale.item() == too_high
    train_to({stack: 1})
    assert stack.state.retries.item() > 0, "this batch is meant to overflow"
    assert stack.diverged() == [False]
    assert_trained_alike(stack.checkpoints()[0], history[1], history[0])


def divergence():
    stack, _, (first, second) = set_up(seeds=2, steps=2)
    table = "weights.embedding.tokens"
    broken = second[1] | {table: np.full_like(second[1][table], np.nan)}
    stack.load([first[1], broken])
    stack.state.scale[1] = 2 * LEAST_SCALE  # spares the interpreter 25 more retries
    assert stack.diverged() == [False, False]
    train_to({stack: 2})
    assert stack.diverged() == [False, True]
    assert stack.steps_made() == [2, 1]
    found = stack.checkpoints()
    assert_trained_alike(found[0], first[2], first[1])
    assert_equal(found[1], broken)

    stack.load([first[1] | {"losses": np.array([np.inf], np.float32)}, None])
    assert stack.diverged() == [True, False]
    train_to({stack: 2})
    assert stack.steps_made() == [1, 0]


def widths_together(widths, goals, batch_size, warmup_steps):
    """Stacks that share a corpus, each stopping at every goal in turn."""
    recipe = replace(RECIPE, batch_size=batch_size, warmup_steps=warmup_steps)
    data = Data(THIN.max_length, 200, 1, goals[-1] * recipe.batch_size)
    corpus, histories = Corpus(*data.rows, device()), {}
    for width in widths:
        history = Reference(replace(THIN, width=width), recipe, data).history(0, goals[-1])
        stack = Stack(history[0], corpus, data.orders, recipe)
        stack.load([history[0]])
        histories[stack] = history
    for goal in goals:
        train_to(dict.fromkeys(histories, goal))
        for stack, history in histories.items():
            assert_trained_alike(stack.checkpoints()[0], history[goal], history[0])
