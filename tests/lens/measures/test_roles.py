"""The measures of role on the lab's models, against obvious loops and known answers."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon

import twinlens as tl
from tests.lab.models.plans import PLANS, TYPES, dyck, padded, plan, shaken
from tests.lens.measures.cases import DECLARED, LIVE, score
from twinlens.lab.analysis.network import Network
from twinlens.lab.models.families import build
from twinlens.lab.models.tap import Recorder
from twinlens.lab.paper import algorithm
from twinlens.lab.tasks.dyck.language import CLOSERS
from twinlens.lab.tasks.dyck.splits import Language
from twinlens.lab.tasks.dyck.text import to_lines
from twinlens.lens.measures.roles import attention_similarity
from twinlens.lens.row_index import draws

pytestmark = pytest.mark.heavy

LANGUAGE = Language(TYPES, 4, 6, 32, seed=0)
SENTENCES, FIT = LANGUAGE.fresh("in_distribution", 60), LANGUAGE.fresh("train", 100)
PLAN = plan(heads=2)
TILE = padded(SENTENCES, 32)
REAL = np.asarray(TILE.weights).ravel() > 0


def network(model, blueprint=PLAN):
    return Network("network", 0, blueprint, model, dyck())


A, B = (network(build(PLAN, seed)) for seed in (0, 1))


def compare(a, b, measures, **options):
    given = {"inputs": list(to_lines(SENTENCES)), "fit_inputs": list(to_lines(FIT))}
    return tl.compare({"a": a, "b": b}, measures, **given | options)


@eqx.filter_jit
def recorded(model, tile):
    found = Recorder()
    model(tile, found)
    return dict(found)


def rows(model, name, tile=TILE):
    return np.asarray(recorded(model, tile)[name], float)[np.asarray(tile.weights).ravel() > 0]


def test_a_change_of_basis_moves_cka_and_no_measure_of_role(tiny_run):
    trained = tl.load(tiny_run).subject("decoder-w8-s0")
    keys = tl.capture(trained, "in_distribution")["layer1.key"]
    faint = np.linalg.eigh(np.cov(keys.T))[1][:, 1]
    stretch = np.eye(8) + 300 * np.outer(faint, faint)

    def through(matrix, layer):
        changed = (jnp.asarray(matrix @ part, jnp.float32) for part in (layer.weight, layer.bias))
        return eqx.tree_at(lambda each: (each.weight, each.bias), layer, tuple(changed))

    head = trained.model.stack.blocks[0].attention
    model = eqx.tree_at(
        lambda m: (m.stack.blocks[0].attention.key, m.stack.blocks[0].attention.query),
        trained.model,
        (through(stretch, head.key), through(np.linalg.inv(stretch).T, head.query)),
    )
    changed, itself = (
        tl.compare(
            {"a": trained, "b": other},
            ["cka", "same_prediction", *LIVE],
            inputs="unseen_depth",
            components=["layer1.key", "layer1.query"],
        ).table.set_index(["measure", "component_a"])["value"]
        for other in (replace(trained, module=model), trained)
    )
    assert changed.sort_index()["cka", "layer1.key"].item() < 0.5
    assert list(itself) == pytest.approx([1] * len(itself), abs=1e-6)
    assert set(LIVE) < {measure for measure, _ in changed.index}
    kept = changed.drop("cka", level=0)
    assert list(kept) == pytest.approx([1] * len(kept), abs=1e-3)


def test_swapping_two_closers_in_the_output_layer_is_blamed_on_the_readout():
    swapped = A.model.embedding.tokens[np.array([0, 1, 4, 3, 2, *range(5, 2 * TYPES + 2)])]
    untied = eqx.tree_at(
        lambda m: m.embedding.readout, A.model, swapped, is_leaf=lambda x: x is None
    )
    measures = ["cka", "same_prediction", "jensen_shannon", "stitching"]
    result = compare(A, network(untied), measures, components="matching")
    scores = result.table.groupby("measure")["value"]
    assert scores.min()["cka"] == pytest.approx(1)
    assert scores.max()["same_prediction"] < 0.9
    assert scores.min()["jensen_shannon"] > 1e-4
    shares = result.parting.groupby("component_b")["share"].max()
    assert shares["readout"] == 1
    assert shares.drop("readout").max() == 0
    assert "diverge most at readout" in result.summary


def test_a_changed_mlp_shows_from_there_on():
    other = eqx.tree_at(lambda m: m.stack.blocks[1].mlp.up, A.model, B.model.stack.blocks[1].mlp.up)
    result = compare(A, network(other), "stitching")
    shares = result.parting.groupby("component_b", sort=False)["share"].max()
    assert shares[:"layer2.attention_out"].max() == 0
    assert min(shares["layer2.mlp_out"], shares["layer2.residual"]) > 0.1


def test_attention_similarity_is_the_obvious_loop():
    x, y = (np.asarray(recorded(each.model, TILE)["layer2.attention"], float) for each in (A, B))
    x, y = (weights.swapaxes(1, 2).reshape(-1, 2, 32)[REAL] for weights in (x, y))
    gaps = np.nan_to_num(jensenshannon(x[:, :, None], y[:, None], base=2, axis=-1) ** 2).mean(0)
    expected = 1 - min(np.trace(gaps), np.trace(gaps[::-1])) / 2
    cell = compare(A, B, "attention_similarity", components=["layer2.attention"]).table.iloc[0]
    assert cell["value"] == pytest.approx(expected, abs=1e-5)
    assert cell["low"] < cell["value"] < cell["high"]
    assert cell["rows"] == REAL.sum()


def test_heads_are_matched_in_any_order_and_spare_ones_do_not_count():
    weights = np.random.default_rng(0).dirichlet(np.ones(5), (30, 4))
    terms = attention_similarity(weights[:, [3, 0]], weights)
    assert attention_similarity.finish(terms.mean(axis=0)) == pytest.approx(1)
    apart = attention_similarity(np.array([[[1.0, 0]]]), np.array([[[0, 1.0]]]))
    assert apart.item() == pytest.approx(0)


def test_fisher_cka_is_the_obvious_formula():
    chances = draws(np.arange(60).repeat(32), np.asarray(TILE.positions).ravel(), seed=0)

    def weighted(model):
        def logs(nudge):
            scores = model(TILE, lambda name, x: x + nudge if name == "layer1.value" else x)
            return jax.nn.log_softmax(scores)

        zeros = jnp.zeros((len(REAL), 8))
        totals = np.exp(jax.jit(logs)(zeros)).cumsum(axis=1)
        drawn = np.array([np.searchsorted(*each) for each in zip(totals, chances, strict=True)])
        g = jax.jit(jax.grad(lambda x: logs(x)[np.flatnonzero(REAL), drawn[REAL]].sum()))(zeros)
        values, vectors = np.linalg.eigh((g := np.asarray(g, float)[REAL]).T @ g)
        return rows(model, "layer1.value") @ vectors * np.sqrt(values.clip(0))

    got = compare(A, B, "fisher_cka", components=["layer1.value"]).table["value"].item()
    assert got == pytest.approx(score(weighted(A.model), weighted(B.model), "cka"), abs=1e-5)


def test_stitching_is_the_obvious_fit_and_patch():
    def predictions(model, values=None):
        def tap(name, x):
            return values if name == "layer1.residual" and values is not None else x

        closing = REAL & (np.asarray(TILE.targets).ravel() % 2 == 0)
        return np.asarray(jax.jit(lambda: model(TILE, tap))())[closing, CLOSERS].argmax(axis=1)

    def with_ones(x):
        return np.column_stack([x, np.ones(len(x))])

    x, y = (rows(each.model, "layer1.residual", padded(FIT, 32)) for each in (B, A))
    mapped = (
        with_ones(recorded(B.model, TILE)["layer1.residual"]) @ np.linalg.lstsq(with_ones(x), y)[0]
    )
    own, donor = predictions(A.model), predictions(B.model)
    stitched = predictions(A.model, jnp.asarray(mapped, jnp.float32))
    result = compare(A, B, "stitching", components=["layer1.residual"])
    assert list(result.table["model_b"]) == ["b", "a"]
    assert result.table["value"][1] == pytest.approx(np.mean(own == stitched))
    assert result.table["floor"][1] < result.table["value"][1] < 1
    assert result.parting["share"][1] == pytest.approx(np.mean((stitched == donor)[own != donor]))


def test_stress_agreement_without_stress_is_same_prediction():
    measures = ["same_prediction", "stress_agreement:strength=0", "stress_agreement:strength=2"]
    plain, none, some = compare(A, B, measures, components=["embedding"]).table["value"]
    assert plain == none != some


def test_families_without_attention_get_the_rest_and_a_reason():
    lstm = network(shaken(PLANS["lstm"]), PLANS["lstm"])
    table = compare(lstm, A, [f"{name}:examples=20" for name in LIVE], components=["final"]).table
    assert list(table["note"][table["value"].isna()]) == [
        "a shows no attention weights with examples on the first axis"
    ]
    assert table["rows"].max() < REAL.sum() / 2


@pytest.mark.parametrize("name", LIVE)
def test_range_and_symmetry_are_as_declared(name):
    forward, backward = (
        compare(*pair, name, components="matching").table for pair in ((A, B), (B, A))
    )
    assert forward["value"].between(*DECLARED[name].range).all()
    assert np.allclose(forward["value"], backward["value"]) == DECLARED[name].symmetric


def test_saved_activations_get_empty_cells_with_the_reason():
    x = np.random.default_rng(0).standard_normal((50, 4))
    table = tl.compare({"a": x, "b": x**3}, ["cka", *LIVE]).table.query("measure != 'cka'")
    assert set(table["measure"]) == set(LIVE)
    assert table["value"].isna().all()
    assert table["note"].str.contains("must run the network").all()
    with pytest.raises(tl.InputError, match=r"twinlens\.compare"):
        tl.score(x, x, "stitching")


def test_the_readings_find_the_hand_built_algorithm():
    blueprint = dyck().hand_built()
    deep, found = LANGUAGE.unseen_depth(100).examples(TYPES), {}
    for name, model in (("built", build(blueprint, 0)), ("untrained", B.model)):
        each = network(model, blueprint if name == "built" else PLAN)
        for row in algorithm.readings(each, deep):
            found.setdefault((name, row["component"]), []).append(row["value"])
    assert min(found["built", "layer2.query"] + found["built", "layer2.attention"]) > 0.99
    assert np.mean(found["untrained", "layer2.attention"]) < 0.5
    assert np.mean(found["untrained", "layer2.query"]) < 0.6
