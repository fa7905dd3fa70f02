"""Looking inside a checkpoint: edits, unfinished sentences, and the chart of attention."""

from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import twinlens as tl
from tests.lab.models.plans import PLANS, dyck, shaken
from twinlens.lab.analysis.network import Network
from twinlens.lab.tasks import tokens
from twinlens.lens.components import NO_LABEL

SENTENCES = ["(a (b b) (c (a a) c) a)", "(d d)", "(b (b b) b) (a a)"]
NEGATED = {"layer1.key": np.negative}


def network(family="decoder", task=None):
    return Network(family, 0, PLANS[family], shaken(PLANS[family]), task or dyck())


@pytest.fixture(scope="module")
def decoder():
    return network()


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.heavy
def test_an_edit_gives_what_the_same_change_to_the_weights_gives(decoder):
    def key(model):
        return model.stack.blocks[0].attention.key

    negated = eqx.tree_at(key, decoder.module, replace_fn=partial(jax.tree.map, np.negative))
    expected = tl.capture(Network("", 0, decoder.plan, negated, decoder.task), SENTENCES)
    found, plain = tl.capture(decoder, SENTENCES, edit=NEGATED), tl.capture(decoder, SENTENCES)
    assert np.abs(found["layer1.attention"] - plain["layer1.attention"]).max() > 0.1
    for name in expected:
        close(found[name], expected[name])

    averaged = tl.capture(tl.subject(decoder, layers="final"), SENTENCES, edit={"*1.key": "mean"})
    close(averaged["layer1.key"][3], plain["layer1.key"].mean(axis=0))
    close(averaged["layer1.attention"][3, 0, :5], [0.25, 0.25, 0.25, 0.25, 0])
    with pytest.raises(tl.InputError, match="Edit the queries or keys"):
        tl.capture(decoder, SENTENCES, edit={"layer1.attention": "zero"})


@pytest.mark.heavy
def test_an_unfinished_sentence_has_the_first_rows_of_a_finished_one(decoder):
    whole = tl.capture(decoder, SENTENCES[:1])
    found = tl.capture(decoder, ["(a (b b) (c", "(d d)", "(a (b b) ..."])
    assert found.groups.tolist() == [0] * 5 + [1] * 3 + [2] * 4
    close(found["logits"][:5], whole["logits"][:5])
    close(found["final"][8:], whole["final"][:4])
    assert found.labels[found.scored].tolist() == [1, 2, 3, 1, 0]
    assert "2 unfinished sentences" in found.reading
    with pytest.raises(tl.InputError, match="never closed"):
        tl.capture(decoder, ["(a (b b) END"])


def test_an_example_of_another_task_is_unfinished_only_if_it_says_so():
    sizes = {"train_sentences": 1, "eval_sentences": 1, "seed": 0, "max_length": 16}
    data = tokens.TokenData(task="tokens", files={"train": "t"}, answer_after="=>", **sizes)
    task = tokens.TokenTask(data, tokens.outline_of(data, "1 2 => 2 1"))
    lines = ["1 2 => ...", "1 => 1", "2 ..."]
    examples = task.parse(lines, "mine")
    assert list(task.lines(examples)) == lines
    assert examples.inputs().tolist() == [0, 1, 2, 3, 0, 1, 3, 0, 2]
    assert task.labels(examples)[examples.scored].tolist() == [NO_LABEL, 0, NO_LABEL]
    with pytest.raises(tl.InputError, match=r"end it with '\.\.\.'"):
        task.parse(["1 2 =>"], "mine")
    with pytest.raises(tl.InputError, match=r"has the token '\.\.\.'"):
        task.read(Path("train.txt"), lines[0])


def panels(chart):
    """By its title, each panel's labels of queries and keys, and its weights as a matrix."""
    found, spec = {}, chart.to_dict()
    for panel in spec["concat"]:
        y, x = panel["encoding"]["y"], panel["encoding"]["x"]
        assert (y["title"][0][:5], x["title"][0][:3]) == ("Query", "Key")
        queries, keys = y["scale"]["domain"], x["scale"]["domain"]
        weights, source = np.zeros((len(queries), len(keys))), panel.get("data") or spec["data"]
        for cell in source.get("values") or spec["datasets"][source["name"]]:
            weights[queries.index(cell[y["field"]]), keys.index(cell[x["field"]])] = cell["weight"]
        words = ([label.split()[1] for label in labels] for labels in (queries, keys))
        found[panel["title"]["text"]] = (*words, weights)
    return found


@pytest.mark.heavy
def test_the_chart_has_queries_down_and_keys_across(decoder):
    chart = tl.plot_attention(decoder, "(a (b b)", layers="layer1.*", edit=NEGATED)
    ((queries, keys, weights),) = panels(chart).values()
    assert queries == keys == ["START", "(a", "(b", "b)"]
    expected = tl.capture(decoder, ["(a (b b)"], edit=NEGATED)["layer1.attention"][:, 0]
    np.testing.assert_allclose(weights, expected, atol=1e-4)


@pytest.mark.slow
def test_an_encoder_is_labelled_with_what_it_reads():
    found = panels(tl.plot_attention(network("encoder_decoder"), "(a (b b) a)"))
    masked, written = ["(a", "(b", "?", "?", "END"], ["START", "(a", "(b", "b)", "a)"]
    assert found["encoder.layer1.attention, head 2"][:2] == (masked, masked)
    assert found["layer1.cross_attention, head 1"][:2] == (written, masked)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["encoder_decoder", "lstm", "rotary"])
def test_every_activation_of_a_family_can_be_edited(family):
    model = network(family)
    plain = tl.capture(model, SENTENCES)
    same = tl.capture(model, SENTENCES, edit=dict.fromkeys(list(model.info.components)[:-1], abs))
    assert np.abs(same["logits"] - plain["logits"]).max() > 0.01
    assert all(rows.min() >= 0 for name, rows in same.items() if name != "logits")


def test_what_cannot_be_drawn_is_explained(decoder):
    for subject, sentence, message in [
        (np.tanh, "(a", "a study's checkpoint"),
        (decoder, SENTENCES, "one sentence"),
        (network("rnn"), "(a", "has no attention"),
    ]:
        with pytest.raises(tl.InputError, match=message):
            tl.plot_attention(subject, sentence)
