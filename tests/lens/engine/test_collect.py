"""Each model runs once, and what it gives is kept within the budget of memory."""

import shutil
import tempfile
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import twinlens as tl
from tests.lens.sources.samples import TOKENIZER, sentences
from twinlens.lens.backends import factored

X = np.random.default_rng(0).standard_normal((3000, 8)).astype(np.float32)
EVERY_KIND = ["cka", "cka_debiased", "procrustes", "mutual_knn", "same_prediction", "kl_divergence"]
PROBE = 12
"""The most examples that trying a model may take."""


def networks(seen=None, width=64, layers=4):
    def network(name, weights):
        def run(x):
            if seen is not None:
                seen[name] += len(x)
            found = {f"h{n}": np.tanh(np.asarray(x) @ w) for n, w in enumerate(weights)}
            return found | {"logits": found["h0"][:, :3]}

        return run

    weights = np.random.default_rng(1).standard_normal((2, layers, 8, width)).astype(np.float32)
    return {name: network(name, own) for name, own in zip("ab", weights, strict=True)}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def open_in(folder):
    process = psutil.Process()
    paths = [each.path for each in (*process.open_files(), *process.memory_maps())]
    return [path for path in paths if str(folder) in path] + list(folder.iterdir())


@pytest.mark.parametrize("inputs", ["array", "generator"])
def test_a_tight_budget_uses_a_file_and_still_runs_each_model_once(inputs, temporary):
    options = {"sample": 100, "permutations": 3, "components": "matching"}
    roomy, seen = tl.compare(networks(), EVERY_KIND, inputs=X, memory="1GB", **options), Counter()
    given = X if inputs == "array" else (batch for batch in np.split(X, 30))
    tracemalloc.start()
    tight = tl.compare(networks(seen), EVERY_KIND, inputs=given, memory="4MB", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(tight.table, roomy.table, atol=1e-6)
    pd.testing.assert_frame_equal(tight.disagreements, roomy.disagreements, atol=1e-5)
    assert all(len(X) <= count <= len(X) + PROBE for count in seen.values())
    assert peak < 4e6 < len(X) * 8 * 64 * 4
    assert not open_in(temporary)


def test_ctrl_c_leaves_no_file(temporary):
    def batches():
        yield from np.split(X, 30)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tl.compare(networks(), inputs=batches(), memory="4MB")
    assert not open_in(temporary)


@pytest.mark.parametrize("inputs", [X, np.split(X, 30)], ids=["array", "batches"])
def test_a_disk_that_is_too_small_is_refused_before_the_work(inputs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * 10**6))
    seen = Counter()
    with pytest.raises(tl.InputError, match=r"take 6\.1 MB .* TMPDIR .* --layers"):
        tl.compare(networks(seen), inputs=inputs, memory="4MB")
    assert max(seen.values()) <= PROBE


def test_a_loader_that_shuffles_gives_the_scores_of_one_that_does_not():
    data, options = TensorDataset(torch.tensor(X)), {"measures": EVERY_KIND[:3], "memory": "4MB"}
    plain, shuffled = (
        tl.compare(networks(layers=2), inputs=DataLoader(data, 100, shuffle=each), **options).table
        for each in (False, True)
    )
    np.testing.assert_allclose(shuffled["value"], plain["value"], atol=1e-6)


def test_a_floor_shuffles_across_a_loader_that_is_sorted_by_class():
    rng = np.random.default_rng(0)
    x = 4 * np.eye(3)[np.repeat(np.arange(3), 10_000)] + rng.standard_normal((30_000, 3))
    models = {name: lambda z, k=k: {"h": z * k, "logits": z} for k, name in enumerate("ab", 1)}
    measures = ["cka", "procrustes", "same_prediction", "jensen_shannon"]
    floors = tl.compare(models, measures, inputs=np.split(x, 60)).table["floor"]
    apart = tl.score(x, rng.permutation(x), "jensen_shannon")
    assert list(floors) == pytest.approx([0, 0, 1 / 3, apart], abs=0.02)


def test_running_out_of_memory_is_explained():
    def greedy(x):
        return torch.empty(2**50) if len(x) > PROBE else x

    with pytest.raises(RuntimeError, match=r"memory ran out.*--memory"):
        tl.compare({"a": greedy, "b": greedy}, inputs=X)


def test_rows_that_take_a_run_to_count_take_no_second_run():
    seen = Counter()

    def reader(name, scale):
        def run(texts):
            seen[name] += len(texts)
            longest = max(map(len, texts))
            codes = np.array([[ord(c) for c in text.ljust(longest)] for text in texts], float)
            return np.stack([np.sin(scale * codes), np.cos(codes)], axis=2)

        return tl.subject(run, feature_axis=-1, pool="positions")

    texts = sentences(50)
    result = tl.compare({"a": reader("a", 1), "b": reader("b", 2)}, "cka", inputs=texts)
    assert result.table["rows"][0] == sum(map(len, texts))
    assert max(seen.values()) <= 50 + PROBE


def test_empty_batches_and_examples_with_no_rows_count_for_nothing():
    batches = [X[:0], X[:100], X[:0], X[100:200]]
    pd.testing.assert_frame_equal(
        *(tl.compare(networks(), inputs=x).table for x in (batches, X[:200]))
    )
    mask = np.arange(4) < np.array([4, 4, 4, 1, 1, 1, 1, 1])[:, None]
    models = dict.fromkeys("ab", lambda batch: np.tanh(batch["x"]))
    inputs = {"x": X[:32].reshape(8, 4, 8), "attention_mask": mask}
    table = tl.compare(models, "cka_debiased", inputs=inputs, drop_first=True).table
    assert "there are 3" in table["note"][0]


def test_regressors_have_no_disagreements_and_too_few_labels_are_named():
    pair = {name: tl.subject(X[:, [n]], outputs="scores") for n, name in enumerate("ab")}
    assert tl.compare(pair, "concordance").disagreements.empty
    with pytest.raises(tl.InputError, match="10 labels, but at least 100 examples"):
        tl.compare(networks(), "accuracy_gap", inputs=iter(np.split(X, 30)), labels=[0] * 10)


def language_models(count=2):
    """Gemma 2 caps its scores after its last layer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    config = transformers.Gemma2Config(
        vocab_size=len(TOKENIZER),
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=1.0,
        final_logit_softcapping=2.0,
        **sizes,
    )
    torch.manual_seed(0)
    return {name: transformers.Gemma2ForCausalLM(config) for name in "abc"[:count]}


def compared(models, texts, **options):
    subjects = {name: tl.subject(model, tokenizer=TOKENIZER) for name, model in models.items()}
    return tl.compare(subjects, ["cka", *EVERY_KIND[-2:]], inputs=texts, **options)


def shapes_given_to(module):
    shapes = []
    module.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape[:2]))
    return shapes


def test_pooled_layers_and_predictions_at_each_position_share_one_run():
    models, texts = language_models(), sentences(80)
    shapes = shapes_given_to(models["a"].model.embed_tokens)
    pooled = compared(models, texts, pool="mean").table
    assert sum(examples for examples, _ in shapes) <= 80 + PROBE
    assert set(pooled.query("measure == 'cka'")["rows"]) == {80}
    behaviour = [each.query("measure != 'cka'") for each in (pooled, compared(models, texts).table)]
    pd.testing.assert_frame_equal(*behaviour)


def test_long_texts_are_probed_briefly_and_their_scores_made_in_slices(monkeypatch):
    models, texts = language_models(), [" ".join(sentences(80)[n:]) for n in range(6)]
    whole = compared(models, texts)
    monkeypatch.setattr(factored, "FEWEST_CLASSES", 10)
    monkeypatch.setattr("twinlens.lens.engine.reducing._VALUES_IN_HAND", 1000)
    tokens, scores = shapes_given_to(models["a"].model.embed_tokens), []
    models["a"].lm_head.register_forward_hook(
        lambda *call: scores.append(call[2].shape[:2].numel())
    )
    sliced = compared(models, texts)
    pd.testing.assert_frame_equal(sliced.table, whole.table, atol=1e-5)
    assert sum(length > 200 for _, length in tokens) == len(texts)
    assert max(scores) < 150


def test_a_head_that_is_the_last_step_is_run_without_its_model(monkeypatch):
    models, texts = language_models(), [" ".join(sentences(80)[n:]) for n in range(3)]
    for model in models.values():
        model.config.final_logit_softcapping = None
    whole = compared(models, texts)
    monkeypatch.setattr(factored, "FEWEST_CLASSES", 10)
    tokens = shapes_given_to(models["a"].model.embed_tokens)
    pd.testing.assert_frame_equal(compared(models, texts).table, whole.table, atol=1e-5)
    assert len([length for _, length in tokens if length > 200]) == len(texts)


@pytest.mark.parametrize("named", [False, True])
def test_long_tensors_are_run_a_few_at_a_time(named, monkeypatch):
    models = language_models()
    ids = torch.randint(len(TOKENIZER), (12, 256), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids} if named else ids
    whole = compared(models, inputs)
    three_examples = 3 * 256 * 2 * 16
    monkeypatch.setattr("twinlens.lens.sources.model_inputs._PART_VALUES", three_examples)
    shapes = shapes_given_to(models["a"].model.embed_tokens)
    pd.testing.assert_frame_equal(compared(models, inputs).table, whole.table, atol=1e-5)
    assert [examples for examples, length in shapes if length == 256] == [3] * 4
