import copy
import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import twinlens as tl
from tests.command import twinlens
from tests.lens.check.models import BLOCKS, FAMILIES, FAULTS, TEXTS, damaged, rounded, saved, tiny
from tests.lens.sources.samples import TOKENIZER

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((400, 4))
NOISY = SCORES + 0.3 * RNG.standard_normal((400, 4))


def checked(reference, candidate, inputs=TEXTS, **options):
    if "ViT" in type(reference).__name__:
        inputs = torch.randn(30, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    subjects = (tl.subject(each, tokenizer=TOKENIZER) for each in (reference, candidate))
    return tl.check(*subjects, inputs, **options)


def of_scores(a=SCORES, b=NOISY, **options):
    return tl.check({"logits": a}, {"logits": b}, **options)


def cell(result, measure, options=""):
    return result.table.query("measure == @measure and options == @options").iloc[-1]


def test_a_language_model_is_scored_as_each_text_alone_would_be():
    model = tiny("LlamaForCausalLM")
    other = rounded(model, 4)
    result, divergences, losses = checked(model, other), [], []
    for text in TEXTS:
        ids = TOKENIZER(text, return_tensors="pt")["input_ids"]
        p, q = (each(ids).logits[0].double().log_softmax(-1) for each in (model, other))
        divergences.append((p.exp() * (p - q)).sum(-1).numpy())
        losses.append((p - q)[torch.arange(ids.shape[1] - 1), ids[0, 1:]].numpy())
    every = np.concatenate(divergences)
    found = [
        cell(result, "kl_divergence", q)["value"] for q in ("", "quantile=0.5", "quantile=0.99")
    ]
    assert found == pytest.approx([every.mean(), *np.quantile(every, [0.5, 0.99])], rel=1e-4)
    ratio = np.exp(np.concatenate(losses).mean())
    assert cell(result, "perplexity_ratio")["value"] == pytest.approx(ratio, rel=1e-5)
    assert list(result.examples["example"]) == list(range(len(TEXTS)))
    assert list(result.examples["text"]) == TEXTS
    assert list(result.examples["kl_divergence"]) == pytest.approx(
        [x.mean() for x in divergences], rel=1e-4
    )
    assert set(result.table["model_a"]) == {"reference"}
    assert isinstance(result, tl.Comparison)
    assert result.warnings == []


def test_labels_say_which_predictions_count_as_they_do_for_the_loss():
    model, ids = tiny("LlamaForCausalLM"), torch.randint(5, 40, (6, 12))
    other, labels = rounded(model, 3), ids.masked_fill(torch.arange(12) < 7, -100)
    found = cell(checked(model, other, {"input_ids": ids, "labels": labels}), "perplexity_ratio")
    before, after = (each(ids, labels=labels).loss for each in (model, other))
    assert (found["rows"], found["value"]) == (
        30,
        pytest.approx((after - before).exp().item(), rel=1e-5),
    )


@pytest.mark.parametrize(("family", "fault"), list(product(FAMILIES, FAULTS)))
def test_a_fault_in_one_block_is_named(family, fault):
    block = (list(FAMILIES).index(family) + list(FAULTS).index(fault)) % BLOCKS
    model = tiny(family)
    result = checked(model, damaged(model, fault, block), TEXTS[:12])
    assert result.culprit == f"hidden.{block + 1}"
    assert f"begins at hidden.{block + 1}" in result.summary


@pytest.mark.parametrize("family", FAMILIES)
def test_no_culprit_is_named_without_one(family):
    model = tiny(family)
    assert checked(model, rounded(model, 8), TEXTS[:12]).culprit is None
    same = checked(model, copy.deepcopy(model), TEXTS[:12], require="kl_divergence<=1e-9")
    assert (same.culprit, same.passed, same.warnings) == (None, True, [])


def test_a_jump_that_does_not_reach_the_outputs_is_not_blamed():
    """The first layer's last unit is far out, but nothing reads it."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(4))).requires_grad_(False)
    model[1].weight[:, -1] = 0
    other = copy.deepcopy(model)
    other[0].bias[-1] += 50
    other[2].weight.mul_(1.3)
    result = tl.check(model, other, torch.randn(50, 6))
    errors = result.table.query("measure == 'relative_error'").set_index("component_a")["value"]
    assert (errors.idxmax(), result.culprit) == ("0", "2")


def test_a_fault_in_the_head_or_in_the_embeddings_is_named_and_a_generator_will_do():
    model = tiny("LlamaForCausalLM")
    for part, culprit in [("lm_head", "logits"), ("model.embed_tokens", "hidden.0")]:
        other = copy.deepcopy(model)
        other.get_submodule(part).weight.add_(0.1 * torch.randn(model.lm_head.weight.shape))
        assert checked(model, other, (TEXTS[n : n + 5] for n in (0, 5))).culprit == culprit


def test_a_requirement_is_judged_at_the_worse_end_of_its_interval():
    found = cell(of_scores(), "kl_divergence")
    value, high = found["value"], found["high"]
    for limit, outcome in [
        (1.01 * high, "holds"),
        ((value + high) / 2, "unsettled"),
        (value / 2, "fails"),
    ]:
        result = of_scores(require=[f"kl_divergence<={limit}", "same_prediction >= 0.1"])
        assert list(result.requirements["outcome"]) == [outcome, "holds"]
        assert result.passed == (outcome == "holds")
        assert ("more inputs may settle it" in result.summary) == (outcome == "unsettled")
    assert not of_scores(require="kl_divergence:quantile=0.99<=0.05").passed
    assert of_scores(require=["kl_divergence:quantile=0.9<=1", "jensen_shannon<=0.1"]).passed


def test_fewer_inputs_never_pass_where_more_do_not():
    passed = [
        of_scores(SCORES[:n], SCORES[:n], require="same_prediction>=0.9").passed
        for n in range(3, 60, 4)
    ]
    assert passed == sorted(passed)
    assert (passed[0], passed[-1]) == (False, True)


def test_a_measure_of_layers_is_required_of_the_worst():
    a, b = (
        {"early": SCORES, "late": SCORES, "logits": SCORES},
        {"early": NOISY, "late": SCORES, "logits": SCORES},
    )
    result = tl.check(a, b, require="cosine>=0.99")
    assert (result.passed, result.requirements["component"].item(), result.culprit) == (
        False,
        "early",
        None,
    )


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("kl_divergence", "quotation marks"),
        ("kl_divergence<0.1", "MEASURE<=NUMBER"),
        ("kl_divergence<=nan", "MEASURE<=NUMBER"),
        ("kl_divergense<=1", "Did you mean 'kl_divergence'"),
        ("same_prediction>=90", "runs from 0 to 1"),
        ("right_to_wrong<=0.1", "needs labels"),
        ("retrieval_overlap>=0.9", "needs a corpus"),
        ("cosine>=0.9", "no layers in common"),
    ],
)
def test_a_requirement_that_cannot_be_judged_is_refused_before_the_work(requirement, message):
    sizes = []

    def model(x):
        sizes.append(len(x))
        return {"logits": x}

    with pytest.raises(tl.InputError, match=message):
        tl.check(model, model, SCORES, require=requirement)
    assert max(sizes, default=0) <= 3


def test_an_undefined_score_never_passes():
    with pytest.raises(tl.InputError, match="Cannot judge kl_divergence"):
        of_scores(b=np.eye(4)[NOISY.argmax(axis=1)], require="kl_divergence<=5")


def test_flips_get_mcnemars_test_and_a_tie_is_none():
    labels = SCORES.argmax(axis=1)
    labels[:60] = NOISY.argmax(axis=1)[:60]
    before, after = (x.argmax(axis=1) == labels for x in (SCORES, NOISY))
    lost, won = np.sum(before & ~after), np.sum(after & ~before)
    result = of_scores(labels=labels)
    assert cell(result, "right_to_wrong")["p_value"] == pytest.approx(
        stats.binomtest(lost, lost + won).pvalue
    )
    assert f"{lost} predictions went from right to wrong, and {won} from" in result.summary
    twice = of_scores(
        *(np.tile(x, (2, 1)) for x in (SCORES, NOISY)),
        labels=np.tile(labels, 2),
        groups=np.tile(np.arange(400), 2),
    )
    assert cell(twice, "right_to_wrong")["p_value"] == pytest.approx(
        cell(result, "right_to_wrong")["p_value"]
    )

    tied = np.column_stack([SCORES.max(axis=1), SCORES])
    flipped = of_scores(tied, tied - [0.01, 0, 0, 0, 0], labels=0 * labels)
    assert cell(flipped, "same_prediction")["value"] == 1
    assert cell(flipped, "right_to_wrong")["value"] == 0


def test_embeddings_keep_their_results_under_a_rotation_but_not_their_cosine():
    queries, corpus = RNG.standard_normal((2, 80, 8))
    turn, wider = np.linalg.qr(RNG.standard_normal((8, 8))).Q, RNG.standard_normal((8, 12))
    result = tl.check(
        lambda x: x, lambda x: x @ turn, queries, corpus=corpus, require="retrieval_overlap>=0.99"
    )
    assert result.passed
    assert cell(result, "mutual_knn")["value"] == 1
    assert "cannot be mixed" in result.summary

    result = tl.check(lambda x: x, lambda x: x @ wider, queries, corpus=corpus)
    tops = [
        np.argsort(-(q @ d.T) / np.linalg.norm(d, axis=1))[:, :10]
        for q, d in [(queries, corpus), (queries @ wider, corpus @ wider)]
    ]
    shares = [len({*a} & {*b}) / 10 for a, b in zip(*tops, strict=True)]
    assert list(result.examples["retrieval_overlap"]) == pytest.approx(shares)
    assert result.disagreements["differing"][0] == pytest.approx(1 - min(shares))


def test_a_corpus_needs_one_vector_for_each_text_and_its_own_prefix():
    model = tiny("BertModel")
    with pytest.raises(tl.InputError, match="--pool mean"):
        checked(model, model, corpus=TEXTS)
    asking = tl.subject(model, tokenizer=TOKENIZER, prefix="the ", pool="mean")
    with pytest.raises(tl.InputError, match="corpus_prefix"):
        tl.check(asking, asking, TEXTS, corpus=TEXTS)
    both = tl.subject(asking, corpus_prefix="")
    assert cell(tl.check(both, both, TEXTS, corpus=TEXTS), "retrieval_overlap")["value"] == 1


def test_models_whose_tokens_differ_fail_with_no_scores(tmp_path):
    words = [*TOKENIZER.get_vocab()]
    other = type(TOKENIZER)(vocab={w: n for n, w in enumerate(w for w in words if w != "the")})
    model = tiny("LlamaForCausalLM")
    pair = [tl.subject(model, tokenizer=each) for each in (TOKENIZER, other)]
    result = tl.check(*pair, TEXTS, require="kl_divergence<=1")
    assert result.passed is False
    assert result.table.empty
    assert list(result.requirements["outcome"]) == ["fails"]
    result.save(tmp_path)
    assert tl.load(tmp_path).summary == result.summary
    with pytest.raises(tl.InputError, match="same tokens"):
        tl.check(*pair, TEXTS, allow=["tokenizer", "outputs"])


def test_the_worst_set_of_inputs_decides_and_probabilities_are_read_as_such():
    p, q = special.softmax(SCORES, axis=1), special.softmax(NOISY, axis=1)
    reference = {"calm": {"logits": p}, "rough": {"logits": p}}
    result = tl.check(
        reference, reference | {"rough": {"logits": q}}, require="kl_divergence<=0.001"
    )
    (row,) = result.requirements.itertuples()
    assert (row.split, row.value) == ("rough", pytest.approx(stats.entropy(p, q, axis=1).mean()))
    assert list(result.examples["split"].unique()) == ["calm", "rough"]


@pytest.mark.heavy
@pytest.mark.slow
def test_the_command_guards_a_release_and_its_folder_opens_again(tmp_path):
    model = tiny("LlamaForCausalLM")
    names = saved(model, tmp_path / "a"), saved(damaged(model, "few bits", 1), tmp_path / "b")
    (tmp_path / "texts.txt").write_text("\n".join(["=SUM(1) the clock", *TEXTS]))
    given = ["--inputs", tmp_path / "texts.txt", "--dtype", "candidate=float64", "--json"]
    done = twinlens(
        "check",
        *names,
        *given,
        "--require",
        "kl_divergence<=1e-4",
        "--out",
        tmp_path / "out",
        status=3,
    )
    printed, again = json.loads(done.stdout), tl.load(tmp_path / "out")
    assert (
        (again.passed, again.culprit)
        == (printed["passed"], printed["culprit"])
        == (False, "hidden.2")
    )
    assert again.summary == printed["summary"]
    assert again.examples["text"][0] == "=SUM(1) the clock"
    assert pd.read_csv(tmp_path / "out/tables/examples.csv")["text"][0].startswith("'=")
    assert (tmp_path / "out/figures/relative_error.png").exists()

    np.save(tmp_path / "x.npy", SCORES)
    arrays = ["check", tmp_path / "x.npy", tmp_path / "x.npy", "--outputs", "scores", "--require"]
    assert twinlens(*arrays, "same_prediction>=0.9").stdout.startswith("Passed")
    assert "Cannot read" in twinlens(*arrays, "same_prediction", status=2).stderr


def test_what_a_pass_would_hide_is_said():
    headless = tl.check({"h": SCORES, "logits": SCORES}, {"h": SCORES})
    assert "Only the reference has a head" in headless.warnings[0]
    assert "lengths differ" in tl.check(SCORES, 5 * SCORES).summary
    assert "lengths differ" not in tl.check(SCORES, NOISY).summary
    assert "no sample can" in of_scores(b=SCORES, require="same_prediction>=1").summary
    assert "No interval" in of_scores(SCORES[:9], NOISY[:9]).summary
    with pytest.raises(tl.InputError, match="says nothing"):
        of_scores(require="same_prediction>=0")
