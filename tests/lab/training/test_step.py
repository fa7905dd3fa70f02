import math
import re
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.models.plans import PLANS, TYPES, padded, plan, shaken
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.tasks.dyck.splits import Language
from twinlens.lab.training import batches
from twinlens.lab.training.batches import Order
from twinlens.lab.training.dropout import dropping, key_at
from twinlens.lab.training.packing import pack, training_shapes
from twinlens.lab.training.recipe import Recipe, checkpoint_steps
from twinlens.lab.training.step import Trainer, flatten, trainer
from twinlens.support.randomness import stream

pytestmark = pytest.mark.heavy

RECIPE = Recipe(16, 3, 5e-3, 0.1, 1.0, "token")


def sentences(count, max_length=32, seed=0):
    return Language(TYPES, 6, 8, max_length, seed).fresh("train", count).examples(TYPES)


def batch(train, size, seed, step):
    return train[Order(len(train), seed).batch(size, step)]


@cache
def compiled_gradient(ours):
    return jax.jit(ours.gradient)


def gradient_of(ours, weights, chosen):
    return compiled_gradient(ours)(weights, *ours.loads([chosen]))


def padded_loss(model, tile, *, closers_only, average):
    """A tap that changes the attention weights makes the model use them in the plain way."""
    log_odds = jax.nn.log_softmax(tile.fold(model(tile, lambda name, x: 1 * x)))
    surprise = -jax.numpy.take_along_axis(log_odds, tile.targets[..., None], axis=2)[..., 0]
    asked = tile.weights * (tile.targets % 2 == 0 if closers_only else 1)
    if average == "sentence":
        return ((surprise * asked).sum(axis=1) / asked.sum(axis=1)).mean()
    return (surprise * asked).sum() / asked.sum()


@pytest.mark.parametrize(
    ("blueprint", "average"),
    [
        pytest.param(each, "token", marks=[] if name == "decoder" else pytest.mark.slow)
        for name, each in PLANS.items()
    ]
    + [(plan(layers=1, max_length=200), "sentence"), (PLANS["encoder"], "sentence")],
    ids=[*PLANS, "several shapes", "encoder by sentence"],
)
def test_packing_changes_neither_the_loss_nor_the_gradient(blueprint, average):
    model, chosen = shaken(blueprint), sentences(60, blueprint.max_length)
    ours = trainer(blueprint, Recipe(16, 3, 5e-3, 0.1, 1.0, average))
    loss, gradient = gradient_of(ours, flatten(model), chosen)

    def obvious(model, tile):
        return padded_loss(model, tile, closers_only=blueprint.family == "encoder", average=average)

    tile = padded(Sentences.of(chosen), blueprint.max_length)
    expected_loss, expected = jax.jit(jax.value_and_grad(obvious))(model, tile)
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
    np.testing.assert_allclose(gradient, flatten(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_layout_for_a_gpu_gives_each_seed_its_own_gradient_and_clipping():
    blueprint, recipe = plan(layers=1, max_length=200), replace(RECIPE, clip_norm=0.01)
    small, large = trainer(blueprint, recipe), Trainer(blueprint, recipe, large=True)
    chosen = [sentences(count, 200, seed=count) for count in (5, 400)]  # one tile, and two
    stacked = large.steps([large.start(seed) for seed in (0, 1)], chosen)
    for seed, (state, loss) in enumerate(stacked):
        alone, expected_loss = small.step(small.start(seed), chosen[seed])
        assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
        # After one step, Adam's mean is a tenth of the clipped gradient.
        got, wanted = (optax.tree.get(each.optimiser, "mu") for each in (state, alone))
        np.testing.assert_allclose(got, wanted, atol=1e-8, rtol=1e-3)


def test_bfloat16_products_round_the_gradient_only_a_little():
    blueprint, chosen = PLANS["decoder"], sentences(60)
    exact, rounded = (
        gradient_of(trainer(blueprint, recipe), flatten(shaken(blueprint)), chosen)[1]
        for recipe in (RECIPE, replace(RECIPE, products="bfloat16"))
    )
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


@given(st.integers(1, 200), st.sampled_from([8, 100, 512]), st.integers(0, 999))
def test_every_sentence_is_packed_whole_into_one_row(count, max_length, seed):
    chosen = sentences(count, max_length, seed)
    packed = pack(chosen, training_shapes(plan(max_length=max_length)))
    found = {}
    for tile in packed.tiles:
        for row in zip(tile.sentences, tile.inputs, tile.positions, strict=True):
            for number in set(row[0]) - {-1}:
                assert number not in found
                assert row[2][row[0] == number].tolist() == list(range(np.sum(row[0] == number)))
                found[number] = row[1][row[0] == number].tolist()
    assert found == {number: [0, *tokens[:-1]] for number, tokens in enumerate(chosen)}


def test_packing_the_papers_batches_wastes_little():
    train = Language(20, 10, 20, 512, 0).fresh("train", 5000).examples(20)
    shapes = training_shapes(plan(max_length=512))
    packs = [pack(batch(train, 128, 0, step), shapes) for step in range(30)]
    slots = sum(tile.inputs.size for packed in packs for tile in packed.tiles)
    assert sum(len(packed.slots) for packed in packs) / slots > 0.95


def test_the_optimiser_is_pytorchs_adamw_with_clipping_and_the_papers_schedule():
    ours, train = trainer(PLANS["decoder"], RECIPE), sentences(100)
    state = ours.start(seed=0)
    weights = torch.tensor(np.array(state.weights), requires_grad=True)
    theirs = torch.optim.AdamW([weights], betas=(0.9, 0.999), eps=1e-7, weight_decay=0.1)
    for step in range(1, 7):
        _, gradient = gradient_of(ours, state.weights, batch(train, 16, 0, step))
        gradient = step * np.array(gradient)  # so that clipping has work to do
        weights.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        theirs.param_groups[0]["lr"] = 5e-3 * min(step / 3, (3 / step) ** 0.5)
        theirs.step()
        state = ours.update(state, gradient)
    np.testing.assert_allclose(state.weights, weights.detach(), atol=2e-6)


def test_sgd_is_pytorchs_with_momentum_and_weight_decay():
    recipe = replace(RECIPE, optimiser="sgd", momentum=0.8, learning_rate=0.1)
    ours, rng = trainer(plan(layers=1), recipe), np.random.default_rng(0)
    state = ours.start(seed=0)
    weights = torch.tensor(np.array(state.weights), requires_grad=True)
    theirs = torch.optim.SGD([weights], momentum=0.8, weight_decay=0.1)
    for step in range(1, 7):
        gradient = rng.standard_normal(len(weights), np.float32) * step / 100
        weights.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        theirs.param_groups[0]["lr"] = 0.1 * min(step / 3, (3 / step) ** 0.5)
        theirs.step()
        state = ours.update(state, gradient)
    np.testing.assert_allclose(state.weights, weights.detach(), atol=2e-6)


def test_dropout_keeps_the_mean_and_draws_anew_for_each_seed_step_tile_and_layer():
    def dropped(seed=0, step=0, slot=0, name="layer1.mlp_out"):
        return np.asarray(dropping(0.25, key_at(seed, step), slot)(name, np.ones((100, 100))))

    first = dropped()
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert np.array_equal(first, dropped())
    for other in (dropped(seed=1), dropped(step=1), dropped(slot=32), dropped(name="embedding")):
        assert np.mean((first == 0) & (other == 0)) == pytest.approx(0.25**2, abs=0.01)
    assert dropped(name="layer1.key").all()


def test_a_task_that_trains_on_its_answers_has_a_loss_on_those_alone():
    blueprint, chosen = plan(layers=1), sentences(20)
    model, ours = shaken(blueprint), trainer(blueprint, replace(RECIPE, on_all_rows=False))
    tile = padded(Sentences.of(chosen), blueprint.max_length)
    expected = jax.jit(partial(padded_loss, closers_only=True, average="token"))(model, tile)
    assert float(gradient_of(ours, flatten(model), chosen)[0]) == pytest.approx(
        float(expected), rel=1e-5
    )


def test_each_pass_sees_every_sentence_once_in_its_own_order():
    train = sentences(10, max_length=200)
    lines = [tuple(each) for step in range(5) for each in batch(train, 4, seed=0, step=step)]
    assert sorted(lines[:10]) == sorted(lines[10:]) == sorted(map(tuple, train))
    assert lines[:10] != lines[10:]
    assert lines[:4] != [tuple(each) for each in batch(train, 4, seed=1, step=0)]


@given(st.integers(1, 30), st.integers(1, 70), st.integers(1, 12))
def test_any_number_of_stacked_seeds_shuffles_once_a_pass(count, size, seeds):
    with mock.patch.object(batches, "stream", wraps=batches.stream) as shuffles:
        orders = [Order(count, seed) for seed in range(seeds)]
        drawn = [[order.batch(size, step) for order in orders] for step in range(9)]
    passes = math.ceil(9 * size / count)
    assert shuffles.call_count == seeds * passes
    for seed in range(seeds):
        whole = [stream("batch order", seed, n).permutation(count) for n in range(passes)]
        expected = np.concatenate(whole)[: 9 * size]
        assert np.array_equal(np.concatenate([step[seed] for step in drawn]), expected)
        assert np.array_equal(Order(count, seed).between(0, 9 * size), expected)


@pytest.mark.parametrize(("products", "asked"), [("float32", "HIGHEST"), ("tf32", "HIGH")])
def test_products_are_asked_for_at_the_chosen_precision(products, asked):
    ours = trainer(plan(layers=1), replace(RECIPE, products=products))
    program = jax.jit(ours.gradient).lower(ours.start(0).weights, *ours.loads([sentences(3)]))
    assert set(re.findall(r"precision = \[(\w+)", program.as_text())) == {asked}


def test_training_for_longer_moves_no_checkpoint():
    assert checkpoint_steps(500, 2) == [0, 10, 32, 100, 316, 500]
    assert checkpoint_steps(1000, 2) == [0, 10, 32, 100, 316, 1000]
    assert checkpoint_steps(3, 2) == [0, 3]
