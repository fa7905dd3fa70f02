"""Among several candidates, the reference is run once, and each check is as it would be alone."""

import copy
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import twinlens as tl
from tests.lens.check.models import TEXTS, rounded, saved, tiny
from tests.lens.sources.samples import TOKENIZER
from twinlens.lens.backends.pytorch.hub import Checkpoint
from twinlens.support.shelf import Shelf

X = torch.randn(60, 6, generator=torch.Generator().manual_seed(0))


def network(bits=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).eval()
    for weights in model.parameters() if bits else ():
        weights.data = (weights.data * 2**bits).round() / 2**bits
    return model


def counting(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_as_alone(reference, candidates, calls, inputs=lambda: None, **options):
    """And with no more runs of the reference than the costliest single check makes."""
    results = tl.check(reference, candidates, inputs(), **options)
    together, most = len(calls), 0
    for name, candidate in candidates.items():
        calls.clear()
        alone = tl.check(reference, candidate, inputs(), attribute=False, **options)
        most = max(most, len(calls))
        pd.testing.assert_frame_equal(results[name].table, alone.table)
        assert (results[name].summary, results[name].readings) == (alone.summary, alone.readings)
    assert together <= most
    return results


def texts_and_copies(family, tokenizer=TOKENIZER, **settings):
    model = tiny(family, **settings)
    copies = {f"q{bits}": tl.subject(rounded(model, bits), tokenizer=tokenizer) for bits in (3, 8)}
    return tl.subject(model, tokenizer=tokenizer), copies, counting(model.get_input_embeddings())


def test_a_language_model_on_sets_of_inputs():
    sets = {"first": TEXTS[:20], "second": TEXTS[20:40]}
    results = assert_as_alone(*texts_and_copies("LlamaForCausalLM"), input_sets=sets)
    assert list(results.ranking["candidate"]) == ["q8", "q3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("LlamaForCausalLM", {"vocab_size": 3000}, {"memory": "200MB"}),
        ("BertForMaskedLM", {}, {}),
        ("BertForSequenceClassification", {}, {"pool": "mean"}),
        ("BertModel", {}, {"pool": "mean", "corpus": [f"{text} the" for text in TEXTS]}),
    ],
)
def test_other_families(family, settings, options):
    assert_as_alone(*texts_and_copies(family, **settings), lambda: TEXTS, **options)


@pytest.mark.slow
def test_answers_are_generated_once():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}"
    assert_as_alone(*texts_and_copies("LlamaForCausalLM", tokenizer), lambda: TEXTS, generate=4)


@pytest.mark.slow
def test_a_record_as_the_reference(tmp_path):
    reference, copies, calls = texts_and_copies("LlamaForCausalLM")
    tl.record(reference, TEXTS, to=tmp_path)
    calls.clear()
    assert_as_alone(tmp_path, copies, calls)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: X,
        lambda: (X[start : start + 20] for start in range(0, 60, 20)),
        lambda: DataLoader(TensorDataset(X, torch.arange(60) % 3), batch_size=16, shuffle=True),
    ],
    ids=["tensor", "generator", "shuffled loader"],
)
def test_inputs_of_each_kind(inputs):
    reference = network()
    assert_as_alone(reference, {"a": network(2), "b": network(5)}, counting(reference), inputs)


def test_a_candidate_with_more_layers_does_not_run_the_reference_again():
    reference, bare = network(), network(3)
    function = tl.subject(lambda x: bare(x).detach(), outputs="scores")
    assert_as_alone(
        reference, {"bare": function, "whole": network(3)}, counting(reference), lambda: X
    )


def test_pooled_layers_are_kept_pooled(monkeypatch):
    kept, keep = [], Shelf.__setitem__

    def watched(shelf, key, value):
        kept.append(getattr(value, "nbytes", 0))
        keep(shelf, key, value)

    monkeypatch.setattr(Shelf, "__setitem__", watched)
    calls, signals = [], np.random.default_rng(0).standard_normal((200, 50, 4))

    def reference(x):
        calls.append(1)
        return {"layer": np.tanh(x)}

    copies = {"a": lambda x: {"layer": x}, "b": lambda x: {"layer": np.sin(x)}}
    assert_as_alone(reference, copies, calls, lambda: signals, pool="mean")
    assert 0 < sum(kept) < signals.nbytes / 5


def test_a_full_disk_costs_only_time(monkeypatch):
    monkeypatch.setattr(Shelf, "has_room_for", lambda *_: False)
    results = tl.check(network(), {"a": network(2), "b": network(5)}, X)
    pd.testing.assert_frame_equal(results["b"].table, tl.check(network(), network(5), X).table)
    assert "TMPDIR" in results.warnings[0]


def test_a_reference_that_is_random_is_still_noticed():
    rng = np.random.default_rng(0)
    with pytest.raises(tl.InputError, match=r"other values .* each time"):
        tl.check(lambda x: x + rng.standard_normal(x.shape), {"a": np.tanh}, X.numpy())


def test_a_loader_that_changes_is_refused():
    class Augmenting:
        rng = np.random.default_rng(0)

        def __iter__(self):
            yield self.rng.standard_normal((60, 6))

    copies = {"a": np.tanh, "b": np.sin}
    with pytest.raises(tl.InputError, match=r"iter\(loader\)"):
        tl.check(np.arctan, copies, Augmenting())
    assert len(tl.check(np.arctan, copies, iter(Augmenting()))) == 2


def test_a_candidate_that_cannot_be_opened_is_found_first(tmp_path):
    reference, good, rows = network(), network(3), []
    good.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    (tmp_path / "cut.onnx").write_bytes(b"not a graph")
    with pytest.raises(tl.InputError, match=r"While checking 'cut'.*damaged"):
        tl.check(reference, {"good": good, "cut": tmp_path / "cut.onnx"}, X)
    assert max(rows) <= 3


@pytest.mark.filterwarnings("ignore")
def test_a_modules_size_is_that_of_its_stored_weights():
    count = sum(each.numel() for each in network().parameters())
    copies = {
        "float": network(3),
        "half": tl.subject(network(), dtype="bfloat16"),
        "int8": torch.ao.quantization.quantize_dynamic(network(), dtype=torch.qint8),
    }
    sizes = tl.check(network(), copies, X).ranking.set_index("candidate")["size"]
    assert (sizes["float"], sizes["half"]) == (4 * count, 2 * count)
    assert count < sizes["int8"] < 2 * count


@pytest.mark.slow
def test_folders_have_their_size_and_are_in_memory_one_at_a_time(tmp_path, monkeypatch):
    model, alive, most = tiny("LlamaForCausalLM"), weakref.WeakSet(), []
    copies = {f"q{bits}": saved(rounded(model, bits), tmp_path / str(bits)) for bits in (3, 4, 8)}
    load = Checkpoint.load

    def watched(*given, **named):
        loaded = load(*given, **named)
        alive.add(loaded.module)
        most.append(len(alive))
        return loaded

    monkeypatch.setattr(Checkpoint, "load", watched)
    results = tl.check(saved(model, tmp_path / "original"), copies, TEXTS)
    assert max(most) == 2
    on_disk = sum(path.stat().st_size for path in Path(tmp_path, "8").iterdir())
    assert results.ranking["size"][0] == on_disk
