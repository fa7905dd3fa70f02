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


def set_up(plan=THIN, recipe=RECIPE, *, seeds, steps):
    """An idle stack, the JAX step, and each seed's checkpoints by the JAX step."""
    data = Data(plan.max_length, 200, seeds, steps * recipe.batch_size)
    theirs = Reference(plan, recipe, data)
    histories = [theirs.history(seed, steps) for seed in range(seeds)]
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


def gradient(settings, batch_size, average):
    recipe = replace(RECIPE, batch_size=batch_size, loss_average=average)
    stack, theirs, [history] = set_up(blueprint(**settings), recipe, seeds=1, steps=1)
    stack.load([history[0]])
    [found], expected = stack.next_gradient(), theirs.gradient(history[0], seed=0)
    assert found.keys() == expected.keys()
    assert error(found, expected) < 0.02
    for name in expected:
        if "key.bias" in name:
            assert not found[name].any()
        else:
            assert error(found, expected, name) < 0.08, name
    assert_equal(stack.checkpoints()[0], history[0])


def seeds_at_different_steps():
    stack, _, (first, second, third) = set_up(seeds=3, steps=3)
    stack.load([first[0], None, third[1]])
    train_to({stack: 2})
    assert stack.steps_made() == [2, 0, 2]
    assert stack.diverged() == [False, False, False]
    found = stack.checkpoints()
    assert_trained_alike(found[0], first[2], first[0])
    assert not any(array.any() for array in found[1].values())
    assert_trained_alike(found[2], third[2], third[1])
    assert [len(losses) for losses in stack.recent_losses(5)] == [2, 0, 2]
    np.testing.assert_array_equal(stack.recent_losses(1)[2], found[2]["losses"][1:])

    # The same stack resumes its own checkpoint, wakes the idle seed, and leaves one that is done.
    stack.load([found[0], second[2], third[3]])
    train_to({stack: 3})
    found = stack.checkpoints()
    assert_trained_alike(found[0], first[3], first[0])
    assert_trained_alike(found[1], second[3], second[2])
    assert_equal(found[2], third[3])


def overflow():
    stack, theirs, [history] = set_up(recipe=replace(RECIPE, batch_size=1), seeds=1, steps=1)
    stack.load([history[0]])
    [found] = stack.next_gradient()
    assert error(found, theirs.gradient(history[0], seed=0)) < 0.02
    assert stack.state.scale.item() == FIRST_SCALE
    train_to({stack: 1})
    assert stack.state.retries.item() > 0, "this batch is meant to overflow"
    assert stack.diverged() == [False]
    assert_trained_alike(stack.checkpoints()[0], history[1], history[0])


def divergence():
    stack, _, (first, second, third) = set_up(seeds=3, steps=2)
    broken = {
        "weights.embedding.tokens": np.full_like(first[0]["weights.embedding.tokens"], np.nan)
    }
    lost = {"losses": np.array([np.inf], np.float32)}
    stack.load([first[1], second[1] | broken, third[1] | lost])
    assert stack.diverged() == [False, False, True]
    stack.state.scale[1] = 4 * LEAST_SCALE  # spares the interpreter 24 more retries
    train_to({stack: 2})
    assert stack.diverged() == [False, True, True]
    assert stack.steps_made() == [2, 1, 1]
    found = stack.checkpoints()
    assert_trained_alike(found[0], first[2], first[1])
    assert_equal(found[1], second[1] | broken)
    stack.load([None, second[1], None])
    assert stack.diverged() == [False, False, False]


def widths_together(widths, goals):
    """Stacks that share a corpus, each stopping at every goal in turn."""
    recipe = replace(RECIPE, warmup_steps=100)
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
