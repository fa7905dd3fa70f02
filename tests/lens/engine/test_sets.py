"""Several sets of inputs in one call, and the findings in words."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import twinlens as tl
from tests.command import twinlens
from tests.lens.sources.samples import TOKENIZER, sentences
from twinlens.lens.backends.pytorch.hub import Checkpoint

RNG = np.random.default_rng(0)
SETS = {"familiar": RNG.standard_normal((400, 6)), "shifted": 3 + RNG.standard_normal((300, 6))}
LABELS = {name: RNG.integers(3, size=len(x)) for name, x in SETS.items()}
GROUPS = {"shifted": np.arange(300) // 3}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def test_each_set_is_scored_as_it_would_be_alone():
    models = {"a": network(0), "b": network(1)}
    measures = ["cka", "mutual_knn", "error_consistency", "stitching", "patching"]
    result = tl.compare(models, measures, input_sets=SETS, labels=LABELS, groups=GROUPS)
    for split, x in SETS.items():
        alone = tl.compare(
            models, measures, inputs=x, labels=LABELS[split], groups=GROUPS.get(split)
        )
        for name in ("table", "parting", "disagreements"):
            own = getattr(result, name).query("split == @split").reset_index(drop=True)
            pd.testing.assert_frame_equal(own, getattr(alone, name).assign(split=split))
        assert result.matrix("cka", "1", split=split).equals(alone.matrix("cka", "1"))
        assert result.plot("cka", split=split).to_dict() == alone.plot("cka").to_dict()
        assert result.readings[f"a on {split}"] == alone.readings["a"]
    with pytest.raises(tl.InputError, match="split=: familiar, shifted"):
        result.matrix("cka", "1")
    assert "familiar" in result.plot("cka").to_json()


def test_models_are_loaded_no_more_often_than_for_one_set(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = transformers.BertConfig(
        vocab_size=len(TOKENIZER), max_position_embeddings=14_000, intermediate_size=8, **sizes
    )
    transformers.BertModel(settings).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    loads, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda *given: loads.append(1) or load(*given))

    def count(**inputs):
        loads.clear()
        tl.compare(dict.fromkeys("abc", f"hf:{tmp_path}"), "cka", **inputs)
        return len(loads)

    texts = sentences(60)
    once = count(inputs=texts[:30])
    assert once == 3
    assert count(input_sets={"first": texts[:30], "second": texts[30:]}) == once


def test_saved_activations_are_given_by_set(tmp_path):
    models = {"a": network(0), "b": network(1)}
    expected = pytest.approx(list(tl.compare(models, input_sets=SETS).table["value"]))
    saved = {n: {split: tl.capture(m, x) for split, x in SETS.items()} for n, m in models.items()}
    for names in (None, list(SETS), dict.fromkeys(SETS)):
        assert list(tl.compare(saved, input_sets=names).table["value"]) == expected

    for name, sets in saved.items():
        (tmp_path / name).mkdir()
        for split, arrays in sets.items():
            np.savez(tmp_path / name / split, **arrays)
    np.save(tmp_path / "groups.npy", GROUPS["shifted"])
    flags = ["--input-set", "familiar", "--input-set", "shifted", "--groups", "shifted=groups.npy"]
    rows = json.loads(twinlens("compare", "a", "b", *flags, "--json", cwd=tmp_path).stdout)
    grouped = tl.compare(models, input_sets=SETS, groups=GROUPS).table["value"]
    assert [row["value"] for row in rows] == pytest.approx(list(grouped))
    assert rows[-1]["split"] == "shifted"


def planted():
    """Each model has a place. A layer shows it on one set, and the answers on another."""
    rng, subjects = np.random.default_rng(0), {}
    first, second, scores, others = rng.standard_normal((4, 500, 4))
    for number, angle in enumerate(np.linspace(0, 1.4, 7)):
        telling = np.cos(angle) * first + np.sin(angle) * second
        idle, unsure = rng.standard_normal((2, 500, 4))
        shifted = np.cos(angle) * scores + np.sin(angle) * others
        subjects[f"seed {number}"] = {
            "familiar": {"idle": idle, "telling": telling, "logits": scores + unsure / 9},
            "shifted": {"idle": idle, "telling": unsure, "logits": shifted},
        }
    return tl.compare(subjects, ["cka", "same_prediction"], components="matching")


def test_similarity_on_one_set_predicts_agreement_on_another():
    result = planted()
    links = result.links.set_index(["split", "behaviour_split", "component"])
    assert len(links) == 2 * 2 * 2
    assert list(links.index[links["p_adjusted"] < 0.01]) == [("familiar", "shifted", "telling")]
    assert "on shifted from similarity on familiar" in result.summary
    assert "is that of cka at telling" in result.summary


@pytest.mark.heavy
def test_the_page_has_a_leaderboard_and_the_sets_survive_saving(tmp_path):
    (result := planted()).save(tmp_path)
    ranked = pd.read_csv(tmp_path / "tables" / "leaderboard.csv")
    assert (ranked["component"][0], ranked["behaviour_split"][0]) == ("telling", "shifted")
    assert "same_prediction" in set(ranked["measure"])
    assert (tmp_path / "figures" / "leaderboard_shifted.svg").exists()
    assert tl.load(tmp_path).summary == result.summary


def test_the_summary_leads_with_matching_layers_and_a_notebook_shows_it():
    x, y = RNG.standard_normal((2, 400, 4))
    other = np.where(np.arange(400)[:, None] < 100, -x, x)
    a, b = {"early": x, "late": y, "logits": x}, {"early": x + y / 9, "late": x, "logits": other}
    result = tl.compare({"a": a, "<b>": b})
    late = tl.score(y, x)
    assert result.summary.startswith(
        f"By cka_debiased, a and <b> are least alike at late ({late:.3f}) and most at early"
    )
    assert "The predictions of a and <b> differ in 25.0% of 400 cases (95% " in result.summary
    assert result._repr_html_().startswith("<p>By cka_debiased, a and &lt;b&gt;")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_sets": {"a": SETS["familiar"], "b": []}}, "set 'b': The inputs are empty"),
        ({"input_sets": {"a": SETS["familiar"][:0]}}, "set 'a': The inputs are empty"),
        ({"input_sets": {"a": SETS["familiar"], "b": ["a text"]}}, "set 'b': x takes tensors"),
        ({"input_sets": {}}, "Give input_sets by name"),
        ({"input_sets": list(SETS.values())}, "Give input_sets by name"),
        ({"input_sets": SETS, "inputs": SETS["familiar"]}, "Give only one"),
        ({"input_sets": SETS, "labels": LABELS["familiar"]}, "Each set has its own labels"),
        ({"input_sets": SETS, "groups": {"shift": [1]}}, "Did you mean 'shifted'"),
        ({"input_sets": SETS, "measures": "accuracy_gap"}, "set 'familiar': .* needs true classes"),
    ],
)
def test_bad_sets_get_one_clear_message(options, message):
    with pytest.raises(tl.InputError, match=message):
        tl.compare({"x": network(0), "y": network(1)}, **options)


def test_a_warning_names_its_set_unless_every_set_has_it():
    sets = {"many": SETS["familiar"], "few": SETS["shifted"][:20]}
    identical, few = tl.compare(dict.fromkeys("ab", network(0)), "cka", input_sets=sets).warnings
    assert identical.startswith("a and b are identical")
    assert few.startswith("On few: a/0 has 8 features but only 20 rows")
