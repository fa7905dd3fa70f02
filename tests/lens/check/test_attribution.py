"""Shares of the divergence, held to experiments made by hand."""

import ast
import copy
import ctypes
import os
import shlex

import numpy as np
import onnxruntime.quantization
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import twinlens as tl
from tests.lens.backends.exports.exporting import exported
from tests.lens.backends.gguf_files import quantised, texts, tiny_model, tiny_tokenizer, write_gguf
from tests.lens.check.models import TEXTS, damaged, round_weights, rounded, tiny
from tests.lens.sources.samples import TOKENIZER
from twinlens.lens.attribution.sample import draw, share_of

EXACT = "kl_divergence<=1e-12"
UP, VALUES = "model.layers.2.mlp.up_proj", "model.layers.0.self_attn.v_proj"


@pytest.fixture(scope="module")
def model():
    return tiny("LlamaForCausalLM")


def checked(model, other, inputs=TEXTS, require=EXACT, **options):
    pair = (tl.subject(each, tokenizer=TOKENIZER) for each in (model, other))
    return tl.check(*pair, inputs, require=require, **options)


def coarse(model, *names, bits=3):
    other = copy.deepcopy(model)
    for name in names:
        round_weights(other.get_submodule(name), bits)
    return other


def matrices(result):
    table = result.attribution
    return table[table["kind"] != "block"].sort_values("share", ascending=False).set_index("module")


def divergence(result):
    return result.table.query("measure == 'kl_divergence'")["value"].iloc[0]


def test_one_coarse_matrix_among_fine_ones(model, tmp_path):
    result = checked(model, coarse(rounded(model, 8), UP))
    first = matrices(result).iloc[0]
    assert (first.name, first["kind"], first["component"]) == (UP, "mlp.up_proj", "hidden.3")
    assert first["low"] < first["share"] < first["high"]
    assert first["share"] == pytest.approx(1, abs=0.25)
    assert first["confirmed"] > 0.9
    assert result.culprit == "hidden.3"
    assert "hidden.3, the output of model.layers.2" in result.summary
    result.save(tmp_path)
    again = tl.load(tmp_path)
    pd.testing.assert_frame_equal(again.attribution, result.attribution)
    assert (again.summary, again.advice) == (result.summary, result.advice)
    assert (tmp_path / "figures/attribution.svg").is_file()


def test_an_intact_part_has_no_share_however_gross_the_damage_before_it(model):
    table = checked(model, damaged(model, "transposed", 0)).attribution
    assert table[table["component"] != "hidden.1"]["share"].abs().max() < 1e-4


def test_two_faults_are_both_found_and_the_damage_begins_at_the_first(model):
    result = checked(model, coarse(coarse(model, UP), VALUES, bits=5))
    assert set(matrices(result).index[:2]) == {UP, VALUES}
    assert result.culprit == "hidden.1"
    assert "A second source is at hidden.3" in result.summary


def test_mild_damage_everywhere_adds_up_and_matches_restoring(model):
    other = rounded(model, 7)
    result = checked(model, other)
    blocks = result.attribution.query("kind == 'block'").set_index("module")
    assert result.culprit is None
    assert blocks["share"].sum() == pytest.approx(1, abs=0.05)
    assert matrices(result)["share"].sum() == pytest.approx(1, abs=0.05)
    assert "By kind of matrix" in result.summary
    assert "By depth" in result.summary
    row = blocks.dropna(subset="confirmed").nlargest(1, "share").iloc[0]
    other.get_submodule(row.name).load_state_dict(model.get_submodule(row.name).state_dict())
    removed = 1 - divergence(checked(model, other, attribute=False)) / divergence(result)
    assert row["confirmed"] == pytest.approx(removed, abs=0.15)


def test_a_fault_outside_the_matrices_is_left_to_its_block(model):
    result = checked(model, damaged(model, "activation", 1))
    assert result.culprit == "hidden.2"
    assert (matrices(result)["share"] == 0).all()
    assert result.advice is None


def test_the_final_norm_is_named_with_the_last_block(model):
    other = copy.deepcopy(model)
    other.model.norm.weight.mul_(1.5)
    assert "the output of model.layers.3 and then model.norm" in checked(model, other).summary


def test_no_precision_is_advised_where_only_more_inputs_would_help(model):
    result = checked(model, rounded(model, 16), TEXTS[:12], require="same_prediction>=0.99")
    assert (result.passed, result.advice) == (False, None)


@pytest.mark.parametrize("in_batches", [False, True])
def test_damage_to_a_rare_token_is_found(model, in_batches):
    other = coarse(model, "model.layers.3", bits=10)
    other.model.embed_tokens.weight[4] *= -1
    ids = torch.randint(5, 40, (400, 8), generator=torch.Generator().manual_seed(0))
    ids[333, 2] = 4
    result = checked(model, other, list(ids.split(50)) if in_batches else ids)
    assert (result.culprit, matrices(result).index[0]) == ("hidden.0", "model.embed_tokens")


def test_embeddings_and_values_have_shares_too():
    encoder = tiny("BertModel")
    name = "encoder.layer.1.output.dense"
    for pool in ("mean", "first", "positions"):
        result = checked(encoder, coarse(encoder, name), require="cosine>=0.9999999", pool=pool)
        assert (matrices(result).index[0], result.culprit) == (name, "hidden.2")
        assert matrices(result)["share"].iloc[0] == pytest.approx(1, abs=0.3)
    torch.manual_seed(0)
    regressor = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    pair = (tl.subject(each, outputs="values") for each in (regressor, coarse(regressor, "0")))
    result = tl.check(*pair, torch.randn(60, 6), attribute=True)
    assert (matrices(result).index[0], result.culprit) == ("0", "0")
    assert all(weight.grad is None for weight in regressor.parameters())


def test_it_runs_if_a_check_fails_and_otherwise_on_request(model):
    other, loose = coarse(model, UP, bits=8), "kl_divergence<=0.01"
    assert checked(model, other, require=loose).attribution.empty
    assert checked(model, other, attribute=False).attribution.empty
    assert checked(model, other, require=loose, attribute=True).culprit == "hidden.3"
    with pytest.raises(tl.InputError, match="attribute must be"):
        checked(model, other, attribute=3)


def test_among_several_candidates_it_gives_what_it_gives_alone(model):
    others = {"up": coarse(model, UP), "values": coarse(model, VALUES)}
    subjects = {name: tl.subject(x, tokenizer=TOKENIZER) for name, x in others.items()}
    results = tl.check(tl.subject(model, tokenizer=TOKENIZER), subjects, TEXTS[:12], attribute=True)
    alone = checked(model, others["values"], TEXTS[:12], require=None, attribute=True)
    pd.testing.assert_frame_equal(results["values"].attribution, alone.attribution)


def test_long_texts_are_cut_to_keep_to_the_memory(model):
    ids = torch.randint(5, 40, (4, 400), generator=torch.Generator().manual_seed(0))
    result = checked(model, coarse(rounded(model, 6), UP, bits=2), ids, memory="6MB")
    assert matrices(result).index[0] == UP
    assert 16 <= result._more["check"]["attribution"]["cut_to"] < 400


def test_following_the_advice_passes_with_a_few_modules(model):
    other = coarse(rounded(model, 7), UP, VALUES, bits=4)
    required = f"kl_divergence<={divergence(checked(model, other, attribute=False)) / 5}"
    result = checked(model, other, require=required)
    kept = ast.literal_eval(result.advice)
    assert set(kept) == set(result.attribution.query("keep != ''")["module"])
    assert VALUES in kept
    assert len(kept) < 6
    for name in kept:
        other.get_submodule(name).load_state_dict(model.get_submodule(name).state_dict())
    assert checked(model, other, require=required).passed


def test_following_the_advice_mends_an_int8_export(tmp_path):
    """One matrix has an outlier, which takes up the whole range of its eight bits."""
    model, name = tiny("BertModel", num_hidden_layers=2), "encoder.layer.1.output.dense"
    model.get_submodule(name).weight[0, 0] = 60
    model.encoder.layer[1].intermediate.dense.bias[0] = -30  # so that the outlier meets only zeros
    file = exported(tmp_path / "model.onnx", model, "last_hidden_state")

    def check(**options):
        onnxruntime.quantization.quantize_dynamic(file, tmp_path / "int8.onnx", **options)
        reference = tl.subject(model, tokenizer=TOKENIZER)
        return tl.check(reference, tmp_path / "int8.onnx", TEXTS, require="cosine>=0.995")

    result = check()
    assert (result.passed, result.culprit, matrices(result).index[0]) == (False, "hidden.2", name)
    option, _, nodes = result.advice.partition("=")
    assert len(ast.literal_eval(nodes)) < 4
    assert check(**{option: ast.literal_eval(nodes)}).passed


@pytest.mark.gguf
def test_following_the_advice_mends_a_gguf_file(tmp_path):
    import llama_cpp

    from twinlens.lens.backends.llama.library import calling, type_number

    model, inputs = tiny_model(), texts(60)
    reference, whole = (
        tl.subject(model, tokenizer=tiny_tokenizer()),
        write_gguf(tmp_path / "f32.gguf", model),
    )
    file = quantised(whole, "Q4_0")
    required = (
        f"kl_divergence<={divergence(tl.check(reference, file, inputs, attribute=False)) / 3}"
    )
    result = tl.check(reference, file, inputs, require=required)
    assert len(matrices(result)) == 7 * 3 + 2
    assert matrices(result)["share"].sum() == pytest.approx(1, abs=0.25)

    class Override(ctypes.Structure):
        _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))

    words, overrides = shlex.split(result.advice), []
    options = llama_cpp.llama_model_quantize_default_params()
    for option, value in zip(words[::2], words[1::2], strict=True):
        pattern, _, kind = value.rpartition("=")
        number = type_number(kind.replace("_k", "_K"))
        if pattern:
            overrides.append(Override(pattern.encode(), number))
        else:
            setattr(options, option.removeprefix("--").replace("-", "_"), number)
    listed = (Override * (len(overrides) + 1))(*overrides)
    options.ftype, options.tt_overrides = (
        llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
        ctypes.cast(listed, type(options.tt_overrides)),
    )
    with calling():
        llama_cpp.llama_model_quantize(
            os.fsencode(whole), os.fsencode(tmp_path / "advised.gguf"), options
        )
    assert tl.check(reference, tmp_path / "advised.gguf", inputs, require=required).passed
    assert (tmp_path / "advised.gguf").stat().st_size < quantised(whole, "Q8_0").stat().st_size


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 1000))
def test_the_two_samples_share_no_input_and_stand_for_all(inputs, count, seed):
    divergences = pd.Series(np.random.default_rng(seed).lognormal(0, 1, inputs))
    first, second = draw(divergences, count, seed)
    assert 0 < len(first.numbers) <= count + 1
    if first is not second:
        assert not set(first.numbers) & set(second.numbers)
        total = sum(divergences[x.numbers] @ x.weights for x in (first, second))
        assert total == pytest.approx(divergences.sum(), rel=0.25)


def test_a_shares_interval_covers_it():
    rng, covered = np.random.default_rng(0), 0
    whole = rng.lognormal(0, 1, 2000)
    part = whole * rng.beta(2, 5, 2000)
    for seed in range(200):
        sample, _ = draw(pd.Series(whole), 30, seed)
        _, low, high = share_of(part[sample.numbers], whole[sample.numbers], sample)
        covered += low <= part.sum() / whole.sum() <= high
    assert covered >= 180
