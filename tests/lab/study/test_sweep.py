"""`[sweep]`, from its settings to the effects that a report quotes. Nothing here trains."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy

from twinlens import InputError
from twinlens.lab.analysis.effects import effects_table
from twinlens.lab.analysis.link_tables import link_tables
from twinlens.lab.analysis.plan import comparisons
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.growth import architectures, check_growth
from twinlens.lab.study.study_file import load_config, to_store
from twinlens.lens.declarations import declarations
from twinlens.lens.measures.choice import choose_all

DECAY = "sweep.training.weight_decay=[0,1e-4,0.1]"
SMALL = ["models.widths=[16]", "models.seeds=[0,1]"]


def conditions(*changes):
    members = load_config("quick", [*SMALL, *changes]).members.values()
    return {member.condition: member for member in members}


def test_factors_are_crossed_with_widths_and_seeds_however_their_keys_are_written(tmp_path):
    text = "extends = 'quick'\n[sweep]\n'training.dropout' = [0, 0.1]\nmodels.layers = [1, 2, 3]"
    (path := tmp_path / "mine.toml").write_text(text)
    members = load_config(str(path), ['sweep."models.layers"=[1,3]']).members
    found = {(m.plan.width, m.seed, m.plan.layers, m.recipe.dropout) for m in members.values()}
    assert len(found) == len(members) == 3 * 3 * 2 * 2
    member = members["decoder-w32-layers_3-dropout_0.1-s2"]
    assert member.factors == {"models.layers": 3, "training.dropout": 0.1}
    assert (member.plan.layers, member.recipe.dropout) == (3, 0.1)


def test_the_studys_own_value_keeps_the_plain_name():
    found = conditions(DECAY)
    assert list(found) == [
        "decoder-w16-weight_decay_0",
        "decoder-w16",
        "decoder-w16-weight_decay_0.1",
    ]
    assert [member.recipe.weight_decay for member in found.values()] == [0, 1e-4, 0.1]


def test_a_factor_makes_no_copies_of_a_model_that_it_does_not_touch():
    found = conditions("models.architectures=[decoder,lstm]", "sweep.models.heads=[1,2]")
    assert [member.factors["models.heads"] for member in found.values()] == [1, 2, None]
    found = conditions("sweep.training.optimiser=[adamw,sgd]", "sweep.training.momentum=[0,0.9]")
    assert [member.factors["training.momentum"] for member in found.values()] == [None, 0, 0.9]


def test_a_variant_that_fixes_a_factor_stays_out_of_its_sweep():
    shallow = "models.variants.shallow={architecture='decoder',layers=1}"
    found = conditions(
        shallow, "models.architectures=[decoder,shallow]", "sweep.models.layers=[2,4]"
    )
    layers = [(member.factors["models.layers"], member.plan.layers) for member in found.values()]
    assert layers == [(2, 2), (4, 4), (None, 1)]


def test_a_model_that_comes_to_train_longer_is_compared_anew(tmp_path):
    def results(steps):
        changes = [*SMALL, f"training.steps={steps}", f"sweep.training.steps=[{steps},1000]"]
        folder = RunFolder(tmp_path, load_config("quick", changes))
        jobs = comparisons(folder.config, list(folder.config.members.values()))
        return {job.result(folder) for job in jobs if job.pairs != "seeds"}

    assert results(100)
    assert not results(100) & results(200)


def linked(rng, shared, seeds=5, failing=()):
    """Each seed has a place inside and one in behaviour, much the same under every swept value."""
    swept = ["sweep.training.dropout=[0,0.1]", "sweep.training.weight_decay=[0,0.1]"]
    config = load_config(
        "flipflop", [*swept, "models.widths=[32]", f"models.seeds={list(range(seeds))}"]
    )
    members = list(config.members.values())
    models = pd.DataFrame(
        {
            "model": m.name,
            "architecture": "decoder",
            "width": 32,
            "steps": 9,
            "state": "finished",
            "condition": m.condition,
            **m.factors,
        }
        for m in members
    )
    inside, rows = rng.standard_normal((seeds, 5)), []
    outside = inside if shared else rng.standard_normal((seeds, 5))
    for cell, places in {("final", "cka"): inside, ("logits", "same_prediction"): outside}.items():
        own = {m.name: places[m.seed] + 0.1 * rng.standard_normal(5) for m in members}
        rows += [(a, b, *cell, -np.linalg.norm(own[a] - own[b])) for a, b in combinations(own, 2)]
    scores = pd.DataFrame(rows, columns=["model_a", "model_b", "component_a", "measure", "value"])
    accuracy = [0.5 if any(part in name for part in failing) else 1 for name in models["model"]]
    tables = {
        "models": models,
        "accuracy": models.assign(step=9, split="in_distribution", accuracy=accuracy),
        "similarity": scores.assign(
            component_b=scores["component_a"], split="sparse", options="", step_a=9, step_b=9
        ),
    }
    return link_tables(tables, config, declarations(choose_all(["cka", "same_prediction"])), [])[
        "link"
    ]


def test_a_link_counts_each_seed_once_and_finds_what_is_there():
    links = linked(
        np.random.default_rng(0), shared=True, seeds=6, failing=["dropout_0.1", "decay_0-s5"]
    )
    assert list(zip(links["among"], links["models"], strict=True)) == [("all", 6), ("learned", 5)]
    assert set(links["held_fixed"]) == {"dropout and weight_decay"}
    assert (links["correlation"] > 0.8).all()
    assert (links["p_value"] < 0.05).all()
    assert set(linked(np.random.default_rng(0), shared=True, failing=["decoder"])["among"]) == {
        "all"
    }


@pytest.mark.slow
def test_copies_of_a_seed_make_up_no_link():
    rng = np.random.default_rng(0)
    assert np.mean([linked(rng, shared=False)["p_value"].iloc[0] < 0.05 for _ in range(100)]) < 0.11


def test_models_that_stop_at_different_steps_are_each_compared_as_they_end():
    config = load_config("quick", [*SMALL, "sweep.training.steps=[30,100]"])
    jobs = [
        job for job in comparisons(config, list(config.members.values())) if job.is_last(config)
    ]
    found = {(job.pairs, job.step, len(job.models)) for job in jobs}
    assert found == {("seeds", 30, 2), ("seeds", 100, 2), ("across", 100, 4), ("all", 100, 4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["sweep.weight_decay=[0,1]"], "Did you mean 'training.weight_decay'"),
        (["sweep.training.wieght_decay=[0,1]"], "Did you mean 'training.weight_decay'"),
        (["sweep.training.weight_decay=0.1"], "needs a list"),
        (["sweep.training.weight_decay=[0,0.0]"], "lists a value twice"),
        (["sweep.training.weight_decay=[-1]"], "greater than or equal to 0; found -1"),
        (["sweep.training.dropout=[1]"], "less than 1"),
        (["sweep.models.heads=[1,3]"], "3 heads, which do not divide"),
        (["sweep.models.widths=[8]"], r"Move it from \[sweep\] to \[models\]"),
        (["sweep.data.max_depth=[3,4]"], "Run a study for each value"),
        (["sweep.training.momentum=[0,0.5]"], "is for SGD"),
        (["training.momentum=0.5"], "is for SGD"),
        (["models.architectures=[rnn]", "sweep.models.heads=[1,2]"], "applies to none"),
        ([DECAY, "training.weight_decay=0.5"], "is swept. To change its values"),
        (["sweep=3"], "sweep should be a table"),
        (
            [
                f"sweep.training.{name}={list(range(1, 101))}"
                for name in ("steps", "batch_size", "clip_norm")
            ],
            "That is 9,000,000 models; the limit is 500",
        ),
    ],
)
def test_a_bad_sweep_names_the_key_and_the_fix(changes, message):
    with pytest.raises(InputError, match=message):
        load_config("quick", changes)


def test_a_finished_study_may_gain_a_sweep_or_a_value_but_not_lose_a_model(tmp_path):
    def grow(before, after):
        old = load_config("quick", before)
        stored = to_store(old) | {"architectures": architectures(old)}
        check_growth(
            tmp_path, stored | {"last_finished": stored["config"]}, load_config("quick", after)
        )

    grow([], [DECAY, "sweep.models.layers=[1,2]"])
    grow(["sweep.training.weight_decay=[0.1]"], [DECAY])
    with pytest.raises(InputError, match=r"unless it lists training\.weight_decay = 0\.0001"):
        grow([], ["sweep.training.weight_decay=[0,0.1]"])
    with pytest.raises(
        InputError, match="would drop the finished model decoder-w16-weight_decay_0-s0"
    ):
        grow([DECAY], [])


def made_up(rng, rise, seeds=5):
    """Weight decay raises agreement by `rise`. Each seed has a bent of its own in every
    condition."""
    config = load_config(
        "flipflop", ["sweep.training.weight_decay=[0.1,0]", f"models.seeds={list(range(seeds))}"]
    )
    members = list(config.members.values())
    models = pd.DataFrame(
        {
            "model": m.name,
            "architecture": "decoder",
            "width": m.plan.width,
            "seed": m.seed,
            "steps": 9,
            "condition": m.condition,
            **m.factors,
        }
        for m in members
    )
    bent = rng.normal(0, 0.05, seeds)
    own = {m.name: bent[m.seed] + rng.normal(0, 0.02) + m.plan.width / 200 for m in members}
    pairs = pd.DataFrame(
        {
            "model_a": a.name,
            "model_b": b.name,
            "value": own[a.name] + own[b.name] + rise * (a.recipe.weight_decay > 0),
        }
        for a, b in combinations(members, 2)
    )
    pairs = pairs.assign(component_a="logits", component_b="logits", measure="same_prediction")
    tables = {
        "models": models,
        "accuracy": models.assign(step=9, split="sparse", accuracy=models["model"].map(own)),
        "similarity": pairs.assign(split="sparse", options="", step_a=9, step_b=9, floor=0.0),
    }
    return StudyTables(tables, declarations(choose_all(["same_prediction"])), config.outline)


def test_an_effect_on_accuracy_has_the_paired_t_interval():
    study = made_up(np.random.default_rng(0), rise=0.3)
    accuracy, agreement = effects_table(study).to_dict("records")
    means = study["accuracy"].groupby(["training.weight_decay", "seed"])["accuracy"].mean()
    expected = scipy.stats.ttest_rel(means[0.1], means[0]).confidence_interval()
    assert (accuracy["baseline"], accuracy["level"]) == ("0", "0.1")
    assert (accuracy["low"], accuracy["high"]) == pytest.approx(tuple(expected), abs=1e-6)
    assert 0.2 < agreement["low"] < 0.3 < agreement["high"] < 0.4


def test_two_seeds_give_an_effect_on_agreement_no_interval():
    _, agreement = effects_table(made_up(np.random.default_rng(0), 0.3, seeds=2)).to_dict("records")
    assert np.isnan([agreement["low"], agreement["high"]]).all()
    assert "too few seeds" in agreement["note"]


@pytest.mark.slow
def test_an_effects_interval_covers():
    rng = np.random.default_rng(1)
    found = pd.DataFrame(effects_table(made_up(rng, 0.1, seeds=3)).iloc[1] for _ in range(200))
    assert 0.9 < np.mean((found["low"] < 0.1) & (found["high"] > 0.1)) < 0.99
