"""Rows of words, layers counted from the end, and sentence-transformers' own embeddings."""

import copy

import numpy as np
import pytest
import torch
import transformers

import twinlens as tl
from tests.lens.sources.samples import TOKENIZER, VOCABULARY, sentences

TEXTS = [*sentences(30), "  the clock,loved\tthe   farmer. "]
LETTERS = [*"abcdefghijklmnopqrstuvwxyz.,:"]
SPELLING = transformers.BertTokenizer(
    vocab={w: n for n, w in enumerate([*VOCABULARY[:5], *LETTERS, *(f"##{c}" for c in LETTERS)])}
)


def bert(layers=1, **settings):
    torch.manual_seed(layers)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 99}
    settings = transformers.BertConfig(num_hidden_layers=layers, **sizes, **settings)
    return transformers.BertForMaskedLM(settings).eval().requires_grad_(False)


def by_hand(model, tokenizer, prefix=""):
    """Each word is tokenised alone, which for these tokenisers changes nothing."""
    for text in TEXTS:
        ids = tokenizer(prefix + text, return_tensors="pt")["input_ids"]
        states = model(ids, output_hidden_states=True).hidden_states[-1][0]
        sizes = [len(tokenizer.tokenize(word)) for word in text.split()]
        yield [part.mean(0) for part in states[-1 - sum(sizes) : -1].split(sizes)]


@pytest.mark.parametrize(("drop_first", "prefix"), [(False, None), (True, "the clock: ")])
def test_models_with_different_tokenisers_share_their_words(drop_first, prefix):
    pairs = {"a": (bert(1), TOKENIZER), "b": (bert(2), SPELLING)}
    subjects = {n: tl.subject(m, tokenizer=t, prefix=prefix) for n, (m, t) in pairs.items()}
    options = {"inputs": TEXTS, "pool": "words", "layers": "hidden.-1", "drop_first": drop_first}
    result = tl.compare(subjects, ["cka", "fisher_cka"], **options)
    x, y = (
        np.array([word for text in by_hand(*pair, prefix or "") for word in text[drop_first:]])
        for pair in pairs.values()
    )
    row = result.table.iloc[0]
    assert (row["component_a"], row["component_b"], row["rows"]) == ("hidden.1", "hidden.2", len(x))
    expected = tl.compare({"x": x, "y": y}, "cka").table["value"][0]
    assert result.matrix("cka", "hidden.-1").loc["a", "b"] == pytest.approx(expected, abs=1e-6)
    assert 0 < result.table["value"][1] < 1


def test_a_word_that_one_model_cuts_has_no_row():
    short = tl.subject(bert(max_position_embeddings=9), tokenizer=SPELLING)
    subjects = {"short": short, "long": tl.subject(bert(), tokenizer=TOKENIZER)}
    result = tl.compare(
        subjects, "cka", inputs=["a town in the", "the farmer", "a in"], pool="words"
    )
    assert set(result.table["rows"]) == {3 + 1 + 2}
    with pytest.raises(tl.InputError, match="needs texts"):
        tl.compare(subjects, inputs=torch.ones(5, 4).long(), pool="words")


def test_layers_are_counted_from_the_end():
    def arrays(depth):
        rng = np.random.default_rng(depth)
        return {f"blocks.{n}.mlp": rng.standard_normal((50, 2)) for n in range(depth)}

    table = tl.compare({"a": arrays(3), "b": arrays(12)}, "cka", components=["blocks.-2.mlp"]).table
    assert table[["component_a", "component_b"]].values.tolist() == [
        ["blocks.1.mlp", "blocks.10.mlp"]
    ]
    matching = tl.compare({"a": arrays(3), "b": arrays(12)}, "cka", components="matching")
    with pytest.raises(tl.InputError, match="Unknown component"):
        matching.matrix("cka", "blocks.-1.mlp")
    with pytest.raises(tl.InputError, match=r"no layer 'blocks\.-4\.\*'"):
        tl.compare({"a": arrays(3)}, layers="blocks.-4.*")


@pytest.mark.slow
def test_a_sentence_transformer_gives_its_own_embedding(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bert().bert.save_pretrained(tmp_path / "bare")
    TOKENIZER.save_pretrained(tmp_path / "bare")
    steps = [modules.Pooling(8, "max", False), modules.Dense(8, 5), modules.Normalize()]
    model = SentenceTransformer(modules=[modules.Transformer(str(tmp_path / "bare")), *steps])
    model.save(str(tmp_path / "whole"))
    for prefix in (None, "the clock: "):
        expected = model.encode(TEXTS, prompt=prefix)
        for source in (model, f"hf:{tmp_path}/whole"):
            found = tl.capture(tl.subject(source, layers="embedding", prefix=prefix), TEXTS)
            assert list(found) == ["embedding"]
            np.testing.assert_allclose(found["embedding"], expected, atol=1e-5)
    calls = []
    model.transformers_model.embeddings.register_forward_hook(
        lambda *call: calls.append(len(call[2]))
    )
    unasked = tl.capture(model, TEXTS * 4)
    assert list(unasked) == ["hidden.0", "hidden.1", "embedding"]
    np.testing.assert_allclose(unasked["embedding"][:31], model.encode(TEXTS), atol=1e-5)
    assert sum(calls) < 6 * len(TEXTS), "the hidden states and the embedding come from one pass"
    other = copy.deepcopy(model)
    other.transformers_model.encoder.layer[0].output.dense.weight.data.normal_()
    assert tl.check(model, other, TEXTS).culprit == "hidden.1"
    only = tl.check(model, other, TEXTS, layers="embedding")
    assert only.culprit is None
    both = tl.capture(tl.subject(model, layers=["hidden.-1", "embedding"], pool="first"), TEXTS)
    assert [x.shape for x in both.values()] == [(31, 8), (31, 5)]
    with pytest.raises(tl.InputError, match="no layer 'embedding'"):
        tl.capture(tl.subject(f"hf:{tmp_path}/bare", layers="embedding"), TEXTS)


@pytest.mark.slow
def test_a_published_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    name = "intfloat/e5-small-v2"
    found = tl.capture(tl.subject(f"hf:{name}", layers="embedding", prefix="query: "), TEXTS)
    expected = SentenceTransformer(name).encode([f"query: {text}" for text in TEXTS])
    np.testing.assert_allclose(found["embedding"], expected, atol=1e-5)
