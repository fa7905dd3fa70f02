"""One training step as a list of launches, with the activations that pass between them."""

from collections.abc import Iterator
from math import ceil
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from twinlens.lab.training.fused.corpus import Batches, Corpus
from twinlens.lab.training.fused.kernels import attention, backward, forward, optimiser, packing
from twinlens.lab.training.fused.launches import WEIGHT_PARTS, Launch, tiles
from twinlens.lab.training.fused.state import State
from twinlens.lab.training.fused.weight_offsets import (
    FINAL_NORM,
    PLACE_TABLE,
    TOKEN_TABLE,
    Layout,
    power_of_two_from,
)
from twinlens.lab.training.recipe import Recipe


class _Norm(NamedTuple):
    """A layer norm, with what goes into it and what comes out."""

    scale: str
    stream: Tensor
    normed: Tensor


class _Block(NamedTuple):
    """What a block keeps for the way back."""

    name: str
    attention_norm: _Norm
    qkv: Tensor
    blend: Tensor
    log_sum: Tensor
    mlp_norm: _Norm
    hidden: Tensor


class Schedule:
    """A step is the launches of `gradient`, then those of `update`."""

    def __init__(
        self, layout: Layout, state: State, corpus: Corpus, batches: Batches, recipe: Recipe
    ) -> None:
        self._layout, self._state, self._room = layout, state, batches.room
        self._weights, self._halves, self._gradients = (
            {name: vectors[:, offset:] for name, offset in layout.offsets.items()}
            for vectors in (state.weights, state.halves, state.gradient)
        )
        self._used = state.zeros(dtype=torch.int32)
        self._extent = (self._used, self._room, layout.size)
        self._slots = state.zeros(4, self._room, dtype=torch.int32).view(4, state.models, -1)
        self._tokens, self._targets, self._places, self._ends = self._slots
        self._share = state.zeros(self._room)

        self._blocks = [self._new_block(name) for name in layout.blocks]
        self._final_norm = self._new_norm(FINAL_NORM)
        # The gradients at activations are used at once, so all blocks share them.
        self._d_scores = self._activations(layout.padded_vocabulary)
        self._d_stream = self._activations(layout.width)
        self._d_hidden = self._activations(layout.hidden_width)
        self._d_blend = self._activations(layout.width)
        self._d_qkv = self._activations(3 * layout.width)
        self._delta = state.zeros(self._room)

        self.gradient = [self._pack(corpus, batches, recipe), *self._forward(), *self._backward()]
        self.update = list(self._update(recipe, batches.steps))

    def _activations(self, width: int) -> Tensor:
        return self._state.zeros(self._room, width, dtype=torch.float16)

    def _new_norm(self, name: str) -> _Norm:
        width = self._layout.width
        stream = self._state.zeros(self._room, width)
        return _Norm(f"{name}.scale", stream, self._activations(width))

    def _new_block(self, name: str) -> _Block:
        return _Block(
            name,
            attention_norm=self._new_norm(f"{name}.attention_norm"),
            qkv=self._activations(3 * self._layout.width),
            blend=self._activations(self._layout.width),
            log_sum=self._state.zeros(self._room),
            mlp_norm=self._new_norm(f"{name}.mlp_norm"),
            hidden=self._activations(self._layout.hidden_width),
        )

    # The order of the launches. The query's name stands for the query, key and value together.

    def _forward(self) -> Iterator[Launch]:
        norms = [*(block.attention_norm for block in self._blocks), self._final_norm]
        yield self._embed(norms[0])
        for block, next_norm in zip(self._blocks, norms[1:], strict=True):
            name, first, second = block.name, block.attention_norm, block.mlp_norm
            yield self._linear(f"{name}.attention.query", first.normed, block.qkv, relu=False)
            yield self._attention(
                attention.attend, block.qkv, self._places, block.blend, block.log_sum
            )
            yield self._add_and_norm(f"{name}.attention.out", block.blend, first, second)
            yield self._linear(f"{name}.mlp.up", second.normed, block.hidden, relu=True)
            yield self._add_and_norm(f"{name}.mlp.down", block.hidden, second, next_norm)
        yield self._cross_entropy()

    def _backward(self) -> Iterator[Launch]:
        yield self._weights_back(TOKEN_TABLE, self._d_scores, self._final_norm.normed, "none")
        yield self._norm_back(TOKEN_TABLE, self._d_scores, self._final_norm, add=False)
        for block in reversed(self._blocks):
            yield from self._mlp_back(block)
            yield from self._attention_back(block)
        yield self._embed_back()

    def _mlp_back(self, block: _Block) -> Iterator[Launch]:
        up, down = f"{block.name}.mlp.up.weight", f"{block.name}.mlp.down.weight"
        yield self._weights_back(down, self._d_stream, block.hidden, "all")
        yield self._linear_back(down, block.hidden, self._d_hidden, relu=True)
        yield self._weights_back(up, self._d_hidden, block.mlp_norm.normed, "all")
        yield self._norm_back(up, self._d_hidden, block.mlp_norm, add=True)

    def _attention_back(self, block: _Block) -> Iterator[Launch]:
        query, out = (f"{block.name}.attention.{layer}.weight" for layer in ("query", "out"))
        shared = (self._d_blend, block.log_sum, self._delta, self._d_qkv)
        yield self._weights_back(out, self._d_stream, block.blend, "all")
        yield self._linear_back(out, block.blend, self._d_blend, relu=False)
        yield self._attention(attention.queries_back, block.qkv, self._places, block.blend, *shared)
        yield self._attention(attention.keys_back, block.qkv, self._ends, *shared)
        yield self._weights_back(query, self._d_qkv, block.attention_norm.normed, "not keys")
        yield self._norm_back(query, self._d_qkv, block.attention_norm, add=True)

    def _update(self, recipe: Recipe, steps: int) -> Iterator[Launch]:
        state, size = self._state, self._layout.size
        yield self._by_weights(
            optimiser.square_norm, (state.gradient, state.scale, state.square_norm, size), 4096
        )
        vectors = (state.weights, state.halves, state.gradient, state.mean, state.square)
        scalars = (state.square_norm, state.scale, state.step, self._used, size)
        rule = (recipe.learning_rate, recipe.warmup_steps, recipe.weight_decay, recipe.clip_norm)
        yield self._by_weights(optimiser.adamw, (*vectors, *scalars, *map(float, rule)), 1024)
        progress = (state.step, state.scale, state.square_norm, state.loss, state.losses)
        arguments = (*progress, state.retries, self._used, steps)
        yield Launch(optimiser.advance, (state.models,), arguments, {"num_warps": 1})

    # Each kernel's arguments.

    def _pack(self, corpus: Corpus, batches: Batches, recipe: Recipe) -> Launch:
        state = self._state
        examples = (batches.orders, corpus.starts, corpus.counts, corpus.inputs, corpus.targets)
        written = (self._slots, self._share, self._used)
        sizes = (self._room, state.models, batches.orders.shape[1])
        settings = {
            "BATCH": recipe.batch_size,
            "LONGEST": power_of_two_from(self._layout.padded_length),
            "BY_SENTENCE": recipe.loss_average == "sentence",
            "num_warps": 4,
        }
        arguments = (*examples, state.step, state.goal, *written, *sizes)
        return Launch(packing.pack, (recipe.batch_size + 1, state.models), arguments, settings)

    def _embed(self, norm: _Norm) -> Launch:
        weights = (self._weights[name] for name in (TOKEN_TABLE, PLACE_TABLE, norm.scale))
        arguments = (self._tokens, self._places, *weights, norm.stream, norm.normed, *self._extent)
        return self._by_rows(forward.embed, arguments, WIDTH=self._layout.width)

    def _linear(self, layer: str, x: Tensor, y: Tensor, *, relu: bool) -> Launch:
        weight, bias = self._halves[f"{layer}.weight"], self._weights[f"{layer}.bias"]
        arguments = (x, weight, bias, y, *self._extent)
        return self._by_rows(
            forward.linear, arguments, INNER=x.shape[2], COLUMNS=y.shape[2], RELU=relu
        )

    def _attention(self, kernel: Any, *tensors: Tensor) -> Launch:
        return self._by_rows(kernel, (*tensors, self._used, self._room), WIDTH=self._layout.width)

    def _add_and_norm(self, layer: str, x: Tensor, before: _Norm, after: _Norm) -> Launch:
        weight, bias = self._halves[f"{layer}.weight"], self._weights[f"{layer}.bias"]
        norm = (self._weights[after.scale], after.stream, after.normed)
        arguments = (x, weight, bias, before.stream, *norm, *self._extent)
        return self._by_rows(
            forward.add_and_norm, arguments, INNER=x.shape[2], WIDTH=self._layout.width
        )

    def _cross_entropy(self) -> Launch:
        layout, state = self._layout, self._state
        read = (self._final_norm.normed, self._halves[TOKEN_TABLE], self._targets, self._share)
        written = (state.loss, self._d_scores)
        arguments = (*read, state.scale, *written, *self._extent, layout.vocabulary)
        return self._by_rows(
            forward.cross_entropy, arguments, WIDTH=layout.width, TOKENS=layout.padded_vocabulary
        )

    def _weights_back(
        self, weight: str, dy: Tensor, x: Tensor, bias: Literal["all", "not keys", "none"]
    ) -> Launch:
        d_weight = self._gradients[weight]
        d_bias = d_weight if bias == "none" else self._gradients[weight.replace("weight", "bias")]
        inputs, outputs = x.shape[2], dy.shape[2]
        constants = {"INPUTS": inputs, "OUTPUTS": outputs, "BIAS": bias}
        cut = tiles(backward.weights_back, constants)
        blocks = (outputs // cut["BLOCK_OUTPUTS"]) * (inputs // cut["BLOCK_INPUTS"])
        grid = (blocks, WEIGHT_PARTS, self._state.models)
        arguments = (dy, x, d_weight, d_bias, *self._extent)
        return Launch(backward.weights_back, grid, arguments, constants | cut)

    def _linear_back(self, weight: str, x: Tensor, dx: Tensor, *, relu: bool) -> Launch:
        """Back through a layer that writes to the residual stream."""
        arguments = (self._d_stream, self._halves[weight], x, dx, *self._extent)
        return self._by_rows(
            backward.linear_back, arguments, INNER=self._layout.width, COLUMNS=x.shape[2], RELU=relu
        )

    def _norm_back(self, weight: str, dy: Tensor, norm: _Norm, *, add: bool) -> Launch:
        read = (dy, self._halves[weight], norm.stream, self._weights[norm.scale])
        arguments = (*read, self._gradients[norm.scale], self._d_stream, *self._extent)
        return self._by_rows(
            backward.norm_back, arguments, INNER=dy.shape[2], WIDTH=self._layout.width, ADD=add
        )

    def _embed_back(self) -> Launch:
        layout, tables = self._layout, (self._gradients[TOKEN_TABLE], self._gradients[PLACE_TABLE])
        arguments = (self._tokens, self._places, self._d_stream, *tables, *self._extent)
        return self._by_rows(
            backward.embed_back, arguments, WIDTH=layout.width, TOKENS=layout.padded_vocabulary
        )

    def _by_rows(self, kernel: Any, arguments: tuple[Any, ...], **constants: int) -> Launch:
        cut = tiles(kernel, constants)
        across = constants["COLUMNS"] // cut["BLOCK_COLUMNS"] if "COLUMNS" in constants else 1
        grid = (across, self._room // cut["BLOCK_ROWS"], self._state.models)
        return Launch(kernel, grid, arguments, constants | cut)

    def _by_weights(self, kernel: Any, arguments: tuple[Any, ...], block: int) -> Launch:
        grid = (ceil(self._layout.size / block), self._state.models)
        return Launch(kernel, grid, arguments, {"BLOCK": block, "num_warps": 4})
