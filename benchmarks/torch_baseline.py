"""The paper's model in PyTorch, with fused attention, starting from a twinlens model's weights."""

import jax
import numpy as np
import torch
from torch.nn import functional


def _linear(layer, x):
    return functional.linear(x, layer.weight, layer.bias)


def _norm(norm, x):
    return functional.layer_norm(x, x.shape[-1:], norm.scale, norm.shift)


def scores(model, tokens):
    x = functional.embedding(tokens, model.embedding.tokens)
    x = x + model.embedding.places[: tokens.shape[1]]
    for block in model.stack.blocks:
        h, head = _norm(block.attention_norm, x)[:, None], block.attention
        q, k, v = (_linear(layer, h) for layer in (head.query, head.key, head.value))
        blend = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + _linear(head.out, blend[:, 0])
        x = x + _linear(block.mlp.down, _linear(block.mlp.up, _norm(block.mlp_norm, x)).relu())
    return _norm(model.stack.final_norm, x) @ model.embedding.tokens.T


def padded(sentences, length=None):
    """Inputs and targets, with −100 as the target of padding."""
    real = np.arange(length or sentences.row_counts.max()) < sentences.row_counts[:, None]
    inputs, targets = np.zeros(real.shape, np.int64), np.full(real.shape, -100)
    inputs[real], targets[real] = sentences.inputs(), sentences.targets
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def stepper(start, recipe, cuts):
    """The gradient is added up over groups of sentences, divided at these lengths."""
    model = jax.tree.map(lambda x: torch.tensor(np.array(x), requires_grad=True), start)
    weights = jax.tree.leaves(model)
    adam = torch.optim.AdamW(weights, eps=1e-7, weight_decay=recipe.weight_decay, fused=True)

    def step(number, sentences):
        groups, total = np.searchsorted(cuts, sentences.row_counts), 0.0
        adam.zero_grad()
        for group in np.unique(groups):
            inputs, targets = padded(sentences[np.flatnonzero(groups == group)])
            logits = scores(model, inputs).flatten(0, 1)
            loss = functional.cross_entropy(logits, targets.ravel(), reduction="sum")
            loss = loss / int(sentences.row_counts.sum())
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, recipe.clip_norm)
        progress = (number + 1) / recipe.warmup_steps
        adam.param_groups[0]["lr"] = recipe.learning_rate * min(progress, progress**-0.5)
        adam.step()
        return total

    return step
