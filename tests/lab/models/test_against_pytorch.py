"""With the same weights, each part computes what PyTorch's does."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

from tests.lab.models.plans import padded, plan, shaken
from twinlens.lab.models.tap import Recorder
from twinlens.lab.tasks.dyck import text

WIDTH = 16
TILE = padded(text.parse(["(a (b b) (c c) a)", "(d d) (a (a a) a)"], ""), length=7)


def tensor(x):
    return torch.tensor(np.asarray(x))


def recorded(model):
    def run(model):
        model(TILE, tap := Recorder())
        return dict(tap)

    return {name: tensor(x).reshape(2, 7, -1) for name, x in jax.jit(run)(model).items()}


def block_weights(block):
    attentions = {"self_attn": block.attention, "multihead_attn": block.cross}
    norms = filter(None, [block.attention_norm, block.cross_norm, block.mlp_norm])
    linears = {"linear1": block.mlp.up, "linear2": block.mlp.down}
    state = {}
    for name, part in attentions.items():
        if part:
            linears[f"{name}.out_proj"] = part.out
            for kind in ("weight", "bias"):
                stacked = [getattr(each, kind) for each in (part.query, part.key, part.value)]
                state[f"{name}.in_proj_{kind}"] = np.concatenate(stacked)
    for name, linear in linears.items():
        state |= {f"{name}.weight": linear.weight, f"{name}.bias": linear.bias}
    for number, norm in enumerate(norms, start=1):
        state |= {f"norm{number}.weight": norm.scale, f"norm{number}.bias": norm.shift}
    return {name: tensor(value) for name, value in state.items()}


def twin(kind, block, heads, norm):
    layer = kind(WIDTH, heads, 3 * WIDTH, 0, batch_first=True, norm_first=norm == "before")
    layer.load_state_dict(block_weights(block))
    return layer


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("norm", ["before", "after"])
@pytest.mark.parametrize("heads", [1, 4])
def test_transformer_layers(norm, heads):
    settings = {"width": WIDTH, "layers": 1, "heads": heads, "norm": norm, "mlp_ratio": 3}
    future = nn.Transformer.generate_square_subsequent_mask(7)

    model = shaken(plan("encoder_decoder", **settings))
    ours = recorded(model)
    encoder = twin(nn.TransformerEncoderLayer, model.encoder.blocks[0], heads, norm)
    decoder = twin(nn.TransformerDecoderLayer, model.decoder.blocks[0], heads, norm)
    close(ours["encoder.layer1.residual"], encoder(ours["encoder.embedding"]))
    close(ours["layer1.residual"], decoder(ours["embedding"], ours["encoder.final"], future))

    model = shaken(plan("decoder", **settings))
    ours = recorded(model)
    causal = twin(nn.TransformerEncoderLayer, model.stack.blocks[0], heads, norm)
    close(ours["layer1.residual"], causal(ours["embedding"], future))


@pytest.mark.parametrize(("family", "kind"), [("rnn", nn.RNN), ("lstm", nn.LSTM)])
def test_recurrent_layers(family, kind):
    model, theirs = shaken(plan(family, WIDTH)), kind(WIDTH, WIDTH, num_layers=2, batch_first=True)
    state = {}
    for number, layer in enumerate(model.layers):
        state[f"weight_ih_l{number}"] = tensor(layer.drive.weight)
        state[f"weight_hh_l{number}"] = tensor(layer.feedback)
        state[f"bias_ih_l{number}"] = tensor(layer.drive.bias)
        state[f"bias_hh_l{number}"] = 0 * tensor(layer.drive.bias)
    theirs.load_state_dict(state)
    ours = recorded(model)
    hidden, last = theirs(ours["embedding"])
    close(ours["layer2.hidden"], hidden)
    if family == "lstm":
        close(ours["layer2.cell"][:, -1], last[1][1])
