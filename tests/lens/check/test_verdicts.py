"""A check never says "passed" or "failed" when the truth is the opposite."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import twinlens as tl
from tests.command import twinlens
from tests.lens.check.models import TEXTS, rounded, tiny
from tests.lens.check.test_check import NOISY, SCORES, cell, checked, of_scores
from tests.lens.sources.samples import TOKENIZER, VOCABULARY
from twinlens.lens.stats.gaffke import GroupSums


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_divergences(values):
    """Scores for two classes, whose KL divergence is log cosh of their gap."""
    gaps = np.arccosh(np.exp(values))
    return [{"logits": np.stack([x, -x], axis=1)} for x in (0 * gaps, gaps)]


def test_no_requirement_is_no_verdict_and_nan_is_a_failure_without_one(tmp_path):
    assert of_scores(b=-SCORES).passed is None
    np.save(tmp_path / "a.npy", SCORES)
    np.save(tmp_path / "b.npy", -SCORES)
    np.save(tmp_path / "nan.npy", np.where(np.arange(400)[:, None] < 8, np.nan, SCORES))

    def command(*names, status):
        files = (tmp_path / f"{name}.npy" for name in names)
        return twinlens("check", *files, "--outputs", "scores", "--json", status=status)

    found = json.loads(command("a", "b", status=0).stdout)
    assert found["passed"] is None
    assert found["summary"].startswith("No verdict")
    found = json.loads(command("a", "nan", status=3).stdout)
    assert (found["passed"], found["culprit"]) == (False, "logits")
    assert "8 of 400 inputs (2.0%)" in found["summary"]
    assert "Row 0 of reference/logits" in command("nan", "a", status=2).stderr


@pytest.mark.heavy
def test_an_overflow_on_a_rare_token_names_its_inputs_and_its_first_layer(tmp_path):
    model = tiny("LlamaForCausalLM")
    other, rare = copy.deepcopy(model), VOCABULARY.index("storm")

    def overflow(module, arguments, output):
        return output.masked_fill((seen[-1] == rare)[..., None], torch.inf)

    seen = []
    other.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    other.model.layers[2].mlp.register_forward_hook(overflow)
    result = checked(model, other, require=["kl_divergence<=0.1", "cosine>=0.9"])
    affected = ["storm" in text for text in TEXTS]
    assert (result.passed, result.culprit) == (False, "hidden.3")
    assert list(result.requirements["outcome"]) == ["fails", "fails"]
    assert list(result.examples["finite"] == 0) == affected
    assert f"{sum(affected)} of {len(TEXTS)} inputs" in result.summary
    result.save(tmp_path)
    again = tl.load(tmp_path)
    assert (again.passed, again.summary) == (False, result.summary)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("name", "outputs"), [("logits", None), ("logits", "values"), ("e", None)])
def test_one_value_that_is_not_finite_fails_any_kind_of_result(name, outputs, value):
    broken = NOISY.copy()
    broken[7, 2] = value
    result = tl.check(*(tl.subject({name: x}, outputs=outputs) for x in (SCORES, broken)))
    assert (result.passed, result.culprit) == (False, name)
    assert list(result.examples.query("finite == 0")["example"]) == [7]


def test_a_class_that_both_models_rule_out_is_no_fault():
    masks = (np.where(np.arange(4) == 0, low, SCORES) for low in (-1e9, -np.inf))
    assert of_scores(*masks, require="kl_divergence<=1e-9").passed


def test_documents_that_are_not_finite_fail_too(rng):
    queries, corpus = rng.standard_normal((2, 60, 8))
    corpus[3] = 100
    result = tl.check(lambda x: x, lambda x: np.where(x > 50, np.nan, x), queries, corpus=corpus)
    assert result.passed is False
    assert "1 of 60 inputs (1.7%) of the corpus" in result.summary


def test_an_embedding_that_collapsed_has_failed():
    assert tl.check(SCORES, 0 * SCORES, require="cosine>=0.9").passed is False


@pytest.mark.parametrize(
    ("slip", "right"),
    [
        ("kl_divergence>=0.05", "kl_divergence<=0.05"),
        ("same_prediction<=0.9", "same_prediction>=0.9"),
        ("retrieval_overlap<=0.5", "retrieval_overlap>=0.5"),
    ],
)
def test_a_requirement_that_points_the_wrong_way_is_refused(slip, right):
    with pytest.raises(tl.InputError, match=f"Write '{right}'"):
        of_scores(require=slip)


def test_it_may_close_a_range():
    assert of_scores(require=["kl_divergence>=0.001", "kl_divergence<=0.2"]).passed
    assert not of_scores(require=["kl_divergence>=0.1", "kl_divergence<=0.2"]).passed


@pytest.mark.parametrize("rows", [4, 16, 50])
@pytest.mark.parametrize(
    ("name", "outputs", "require"),
    [
        ("e", None, ["cosine>=0.9999", "relative_error<=1e-5", "cka>=0.999"]),
        ("logits", None, ["kl_divergence<=1e-8", "kl_divergence:quantile=0.99<=1e-8"]),
        ("logits", "values", ["rms_difference<=1e-5", "concordance>=0.9999"]),
    ],
)
def test_an_exact_export_passes_on_any_number_of_inputs(rng, rows, name, outputs, require):
    x = rng.standard_normal((rows, 48), dtype="f4")
    y = x + np.float32(3e-7) * rng.standard_normal(x.shape, dtype="f4")
    assert tl.check(
        *(tl.subject({name: z}, outputs=outputs) for z in (x, y)), require=require
    ).passed


def test_one_input_beyond_rounding_takes_that_away(rng):
    x = rng.standard_normal((5, 48))
    assert tl.check(x, x.copy(), require="cosine>=1").passed
    y = x + 0.01 * (np.arange(5) == 0)[:, None]
    assert tl.check(x, y, require="cosine>=0.999").requirements["outcome"][0] == "unsettled"


def test_what_chance_would_meet_is_refused(rng):
    a, b = rng.standard_normal((2, 100, 2048), dtype="f4")
    with pytest.raises(tl.InputError, match=r"Chance alone.*cka_debiased"):
        tl.check(a, b, require="cka>=0.9")
    assert tl.check(a, b, require="cka_debiased>=0.9").passed is False
    assert tl.check(a, a + b / 100, require="cka>=0.999").passed

    groups = np.arange(600) // 20  # shuffling the rows would not show it
    a, b = rng.standard_normal((2, 30, 300))[:, groups] + 0.01 * rng.standard_normal((2, 600, 300))
    with pytest.raises(tl.InputError, match="Chance alone"):
        tl.check(a, b, groups=groups, require="cka>=0.7")


def test_a_model_that_always_gives_the_commonest_class_does_not_pass(rng):
    scores = rng.standard_normal((2000, 2)) + np.array([3, 0])
    with pytest.raises(tl.InputError, match="kappa"):
        of_scores(scores, 0 * scores + [1, 0], require="same_prediction>=0.9")
    close = scores + 0.01 * rng.standard_normal(scores.shape)
    assert of_scores(scores, close, require="same_prediction>=0.9").passed


def test_a_few_shared_outliers_do_not_pass_unrelated_layers(rng):
    a, b = rng.standard_normal((2, 2000, 8))
    a[:90] = b[:90] = 40 * rng.standard_normal((90, 8))
    result = tl.check(a, b, require="cka_debiased>=0.9")
    assert result.requirements["bound"][0] > 0.9
    assert result.passed is False
    assert "a few far rows decide" in result.summary


def test_a_candidate_without_the_head_does_not_pass_for_the_whole_model():
    pair = {"h": SCORES, "logits": SCORES}, {"h": SCORES}
    assert tl.check(*pair, require="cosine>=0.99").passed is False
    assert tl.check(*pair, require="cosine>=0.99", allow="outputs").passed


def test_a_candidate_that_reads_less_does_not_pass_on_the_part_that_it_reads():
    model, short = tiny("LlamaForCausalLM"), copy.deepcopy(TOKENIZER)
    short.model_max_length = 8
    whole, cut = (tl.subject(model, tokenizer=each) for each in (TOKENIZER, short))
    result = tl.check(whole, cut, TEXTS, require="kl_divergence<=0.01")
    assert result.passed is False
    assert "reads 8 tokens" in result.summary
    assert tl.check(cut, cut, TEXTS, require="kl_divergence<=0.01").passed


def test_gaffkes_interval_is_exact_for_equal_values():
    """The extra group's weight has a beta distribution."""
    sums = GroupSums()
    sums.add(np.ones(50), np.arange(50))
    weight = 1 - 0.025 ** (1 / 50)
    assert sums.interval() == pytest.approx((1 - weight, 1 + weight), abs=0.006)


@pytest.mark.parametrize("inputs", [20, 80, 3000])
def test_it_covers_the_mean_of_rare_large_damage(rng, inputs):
    covered = []
    for _ in range(300):
        sums = GroupSums()
        sums.add(rng.lognormal(0, 1.5, inputs), np.arange(inputs))
        covered.append(sums.interval()[1] > 0.9 * np.exp(1.5**2 / 2))
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize("measure", ["kl_divergence", "jensen_shannon", "rms_difference"])
def test_a_comparisons_interval_leans_towards_the_tail(rng, measure):
    a, b = with_divergences(0.001 * rng.lognormal(0, 2, 100))
    value, low, high = tl.compare({"a": a, "b": b}, measure).table.loc[0, ["value", "low", "high"]]
    assert low > 0
    assert high - value > 1.3 * (value - low)


def test_a_mean_that_one_input_carries_is_unsettled(rng):
    values = np.append(1e-4 * rng.lognormal(size=79), 1.0)
    result = tl.check(*with_divergences(values), require=f"kl_divergence<={4 * values.mean()}")
    assert result.requirements["outcome"][0] == "unsettled"
    assert "1 of the 80 inputs carries 99%" in result.summary


def test_a_first_prediction_with_no_start_token_is_reported_apart():
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    bare, texts = hf.PreTrainedTokenizerFast(tokenizer_object=core), [t.lower() for t in TEXTS]
    model = tiny("LlamaForCausalLM")
    other, divergences = rounded(model, 4), []
    for text in texts:
        ids = bare(text, return_tensors="pt")["input_ids"]
        p, q = (each(ids).logits[0].double().log_softmax(-1) for each in (model, other))
        divergences.append((p.exp() * (p - q)).sum(-1).numpy())
    pair = [tl.subject(each, tokenizer=bare) for each in (model, other)]
    later = np.concatenate([each[1:] for each in divergences]).mean()
    for result in (tl.check(*pair, texts), tl.check(*(tl.capture(x, texts) for x in pair))):
        assert cell(result, "kl_divergence")["value"] == pytest.approx(later, rel=1e-4)
        (first,) = result.first_predictions.itertuples()
        assert first.rows == len(texts)
        assert first.kl_divergence == pytest.approx(np.mean([x[0] for x in divergences]), rel=1e-4)
    every = cell(tl.check(*pair, texts, drop_first=False), "kl_divergence")["value"]
    assert every == pytest.approx(np.concatenate(divergences).mean(), rel=1e-4)
    assert checked(model, other).first_predictions.empty


def test_layers_that_match_do_not_pass_a_broken_head():
    model = tiny("BertForSequenceClassification")
    other = copy.deepcopy(model)
    other.classifier.reset_parameters()
    same, broken = (tl.subject(each, tokenizer=TOKENIZER) for each in (model, other))
    result = tl.check(same, broken, TEXTS, require="cosine>=0.9999")
    assert (result.passed, result.culprit) == (False, "logits")
    assert "no requirement covers the outputs" in result.summary
    assert tl.check(same, same, TEXTS, require="cosine>=0.9999").passed
    assert tl.check(same, broken, TEXTS, require="cosine>=0.9999", layers="hidden.*").passed


def test_one_embedding_is_enough_for_an_exact_export(rng):
    x = rng.standard_normal((1, 16))
    assert tl.check(np.tanh, np.tanh, x, require="cosine>=0.9999").passed
    assert not tl.check(np.tanh, np.cos, x, require="cosine>=0.9999").passed


def test_one_changed_answer_does_not_pass_where_none_would_not():
    changed, groups = SCORES.copy(), np.arange(len(SCORES)) % 45
    changed[0] = -changed[0]
    for candidate in SCORES, changed:
        pair = {"logits": SCORES}, {"logits": candidate}
        result = tl.check(*pair, groups=groups, require="same_prediction>=0.95")
        assert result.requirements["bound"].item() == pytest.approx(0.921, abs=1e-3)
