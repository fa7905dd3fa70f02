"""What each family may and may not see, and what it shows through its tap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.lab.models.plans import PLANS, TYPES, dyck, padded, plan, shaken
from twinlens.lab.analysis.evaluation import evaluate
from twinlens.lab.analysis.network import Network, layer_widths
from twinlens.lab.analysis.records import merged
from twinlens.lab.models.blueprint import SEES_FUTURE, Blueprint
from twinlens.lab.models.families import build
from twinlens.lab.models.positions import linear_bias, rotate, sinusoids
from twinlens.lab.models.size import parameters
from twinlens.lab.models.tap import Recorder
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.splits import EVALUATION, Language
from twinlens.lab.training.packing import pack

run = jax.jit(lambda model, tile: model(tile))


def scores(name, *lines):
    """Each row's scores, with all the sentences packed into a single row of a tile."""
    packed = pack(text.parse(lines, "").examples(TYPES), [(1, 32)])
    (tile,) = packed.tiles
    return np.asarray(run(shaken(PLANS[name]), tile))[packed.slots]


@pytest.mark.parametrize("name", PLANS)
def test_no_position_sees_another_sentence(name):
    alone = scores(name, "(a (b b) a)")
    between = scores(name, "(a (b b) a)", "(c (d (d d) d) c) (a a)", "(b b)")
    np.testing.assert_allclose(between[:5], alone, atol=1e-5)


@pytest.mark.parametrize("name", PLANS)
def test_only_the_encoder_families_see_a_later_token(name):
    first, second = scores(name, "(a (b b) (c c) a)"), scores(name, "(a (b b) (d d) a)")
    same = np.isclose(first, second, atol=1e-6).all(axis=1).tolist()
    # Row 3 predicts the token that differs; row 4 is the first to read it.
    assert same == ([False] * 7 if PLANS[name].family in SEES_FUTURE else [True] * 4 + [False] * 3)


@pytest.mark.parametrize("name", ["encoder", "encoder_decoder"])
def test_an_encoder_never_sees_a_closers_type(name):
    tile, model = padded(text.parse(["(a (b b) a)"], ""), length=5), shaken(PLANS[name])
    swapped = tile._replace(targets=tile.targets[:, [0, 1, 3, 2, 4]])
    if name == "encoder":
        swapped = swapped._replace(inputs=tile.inputs[:, [0, 1, 2, 4, 3]])
    assert np.array_equal(run(model, tile), run(model, swapped))


def test_the_decoders_activations_are_named_in_forward_order():
    layer = ["query", "key", "value", "attention_out", "mlp_out", "residual"]
    inner = [f"layer{number}.{name}" for number in (1, 2) for name in layer]
    assert list(layer_widths(plan())) == ["embedding", *inner, "final"]


@pytest.mark.parametrize("name", ["decoder", "encoder_decoder", "lstm"])
def test_whatever_the_tap_returns_is_what_the_model_goes_on_with(name):
    tile, model = padded(text.parse(["(a (b b) a)"], ""), length=5), shaken(PLANS[name])
    seen = Recorder()
    jax.eval_shape(lambda: model(tile, seen))
    assert {"embedding", "final"} <= seen.keys()

    def output(gains):
        return (model(tile, lambda name, x: x * gains[name]) ** 2).sum()

    effects = jax.jit(jax.grad(output))(dict.fromkeys(seen, 1.0))
    assert all(effect != 0 for effect in effects.values())


def test_weights_start_as_in_the_paper():
    model = build(Blueprint("decoder", 256, 42, 512), seed=0)
    places, up = np.asarray(model.embedding.places), model.stack.blocks[0].mlp.up
    assert np.abs(places).max() <= 0.04
    assert places.std() == pytest.approx(0.02 * 0.8796, rel=0.01)
    assert np.var(np.asarray(up.weight)) == pytest.approx(2 / (2 * 256), rel=0.01)
    assert not np.any(up.bias)


@pytest.mark.parametrize("name", PLANS)
def test_the_blueprint_counts_the_weights(name):
    real = sum(leaf.size for leaf in jax.tree.leaves(build(PLANS[name], seed=0)))
    assert parameters(PLANS[name]) == real


def test_fixed_positions_follow_their_formulas():
    waves = sinusoids(jnp.array([3]), 4)[0]
    np.testing.assert_allclose(waves, [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)], atol=1e-6)
    np.testing.assert_allclose(linear_bias(4, heads=2)[:, 3, 0], [-3 / 16, -3 / 256])

    query, key = jax.random.normal(jax.random.key(0), (2, 1, 1, 1, 8))
    products = [
        np.vdot(rotate(query, jnp.array([[i]])), rotate(key, jnp.array([[j]])))
        for i, j in [(5, 2), (40, 37), (5, 4)]
    ]
    assert products[0] == pytest.approx(products[1], abs=1e-4)
    assert products[0] != pytest.approx(products[2], abs=1e-2)


@pytest.mark.slow
def test_the_construction_is_always_right_on_the_papers_language():
    language, task = Language(20, 10, 20, 512, 0), dyck(20, 10, 20, 512)
    blueprint = task.hand_built()
    assert blueprint.width == 80
    network = Network("construction", 0, blueprint, build(blueprint, seed=0), task)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(network.model)} == {"float32"}
    splits = {
        "in_distribution": language.fresh("in_distribution", 200),
        "unseen_structure": language.unseen_structure(100, language.fresh("train", 5000)),
        "unseen_depth": language.unseen_depth(100),
    }
    # The hardest of all: 510 brackets at depth 20, with the first opener closed last.
    hardest = "(t " + "(a " * 18 + "(b b) (c c) " * 118 + "a) " * 18 + "t)"
    extreme = dict.fromkeys(EVALUATION, text.parse([hardest], ""))
    assert (extreme["unseen_depth"].lengths[0], extreme["unseen_depth"].deepest[0]) == (510, 20)
    for each in (splits, extreme):
        records = merged(evaluate(network, name, each[name].examples(20))[0] for name in EVALUATION)
        assert {row["accuracy"] for row in records["accuracy_by_distance"]} == {1}
        assert {row["hewitt"] for row in records["accuracy"]} == {1}
