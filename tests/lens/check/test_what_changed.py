"""The tokens and classes that gained or lost probability, and the examples that differ most."""

import numpy as np
import pytest
import torch
from scipy import special

import twinlens as tl
from tests.lens.check.models import TEXTS, rounded, tiny
from tests.lens.sources.samples import TOKENIZER


def assert_largest_changes(table, before, after):
    """`before` and `after` are the probabilities of every prediction."""
    before, after = before.mean(axis=0), after.mean(axis=0)
    order = np.argsort(before - after)
    assert list(table["class_id"]) == [*order[:10], *order[-10:]]
    assert list(table["probability_a"]) == pytest.approx(before[table["class_id"]], rel=1e-4)
    assert list(table["change"]) == pytest.approx((after - before)[table["class_id"]], rel=1e-3)


def test_tokens_gain_and_lose_as_in_each_text_alone():
    model = tiny("LlamaForCausalLM")
    models = model, rounded(model, 3)
    result = tl.check(*(tl.subject(x, tokenizer=TOKENIZER) for x in models), TEXTS, attribute=False)
    texts = [TOKENIZER(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    probabilities = (
        torch.cat([each(ids).logits[0].double().softmax(-1) for ids in texts]).numpy()
        for each in models
    )
    table = result.probability_changes
    assert_largest_changes(table, *probabilities)
    assert list(table["name"]) == TOKENIZER.convert_ids_to_tokens(list(table["class_id"]))
    assert f"the tokens “{table['name'][0]}”" in result.summary


def test_first_predictions_that_are_scored_apart_do_not_count():
    model = tiny("LlamaForCausalLM")
    tokenizer = type(TOKENIZER)(vocab=TOKENIZER.get_vocab())
    tokenizer.backend_tokenizer.post_processor = None
    models = model, rounded(model, 3)
    result = tl.check(*(tl.subject(x, tokenizer=tokenizer) for x in models), TEXTS, attribute=False)
    assert len(result.first_predictions) == 1
    texts = [tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    probabilities = (
        torch.cat([each(ids).logits[0, 1:].double().softmax(-1) for ids in texts]).numpy()
        for each in models
    )
    assert_largest_changes(result.probability_changes, *probabilities)


@pytest.mark.parametrize("memory", [None, "2MB"])
@pytest.mark.parametrize("as_probabilities", [False, True])
def test_many_classes_in_any_memory(memory, as_probabilities):
    a, noise = np.random.default_rng(0).standard_normal((2, 300, 2000), np.float32)
    logits = a, a + noise / 2
    probabilities = [special.softmax(x.astype(float), axis=1) for x in logits]
    given = probabilities if as_probabilities else logits
    result = tl.check(*({"logits": x} for x in given), memory=memory)
    assert_largest_changes(result.probability_changes, *probabilities)


def test_rounding_changes_no_class():
    a, noise = np.random.default_rng(0).standard_normal((2, 100, 5))
    assert tl.check({"logits": a}, {"logits": a + 1e-6 * noise}).probability_changes.empty


def test_repeats_take_no_place_among_the_ten_disagreements():
    model = tiny("LlamaForCausalLM")
    pair = [tl.subject(x, tokenizer=TOKENIZER) for x in (model, rounded(model, 3))]
    once = tl.check(*pair, TEXTS, attribute=False).disagreements
    repeated = tl.check(*pair, TEXTS + 12 * [once["input"][0]], attribute=False).disagreements
    assert len(once) == 10
    assert repeated[["example", "input"]].equals(once[["example", "input"]])
