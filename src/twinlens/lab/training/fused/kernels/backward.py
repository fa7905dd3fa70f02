"""The backward pass, but for attention. The gradients of weights are added, never stored."""

import triton.language as tl

from twinlens.lab.training.fused.kernels.common import (
    Pointer,
    Scalar,
    at,
    jit,
    product,
    standardise,
)


@jit
def linear_back(
    dy_ptr: Pointer,
    weight_ptr: Pointer,
    x_ptr: Pointer,
    dx_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """dX = dY·W at a linear layer's input, and on through the `RELU` if one made X."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        weight = weight_ptr + model * size
        dx = product(dy_ptr, weight, rows, columns, INNER, COLUMNS, BLOCK_INNER, BACK=True)
        dx = dx.to(tl.float16)
        if RELU:
            dx = tl.where(tl.load(x_ptr + at(rows, columns, COLUMNS)) > 0, dx, 0.0)
        tl.store(dx_ptr + at(rows, columns, COLUMNS), dx)


@jit
def norm_back(
    dy_ptr: Pointer,
    weight_ptr: Pointer,
    stream_ptr: Pointer,
    norm_ptr: Pointer,
    d_norm_ptr: Pointer,
    d_stream_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """Back through a linear layer and the layer norm before it, to the residual stream.

    With u the standardised stream and du = dY·W ∘ scale, the gradient at the stream is
    gain · (du − mean(du) − u · mean(du ∘ u)). With `ADD` it joins what came round the layer.
    """
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        features = tl.arange(0, WIDTH)
        weight = weight_ptr + model * size
        d_normed = product(dy_ptr, weight, rows, features, INNER, WIDTH, BLOCK_INNER, BACK=True)
        unit, gain = standardise(tl.load(stream_ptr + at(rows, features, WIDTH)), WIDTH)
        d_norm = d_norm_ptr + model * size
        tl.atomic_add(d_norm + features, tl.sum(d_normed * unit, 0), sem="relaxed")
        tl.atomic_add(d_norm + WIDTH + features, tl.sum(d_normed, 0), sem="relaxed")
        d_unit = d_normed * tl.load(norm_ptr + model * size + features)[None, :]
        centred = d_unit - (tl.sum(d_unit, 1) / WIDTH)[:, None]
        d_stream = gain * (centred - unit * (tl.sum(d_unit * unit, 1) / WIDTH)[:, None])
        if ADD:
            d_stream += tl.load(d_stream_ptr + at(rows, features, WIDTH))
        tl.store(d_stream_ptr + at(rows, features, WIDTH), d_stream)


@jit
def weights_back(
    dy_ptr: Pointer,
    x_ptr: Pointer,
    d_weight_ptr: Pointer,
    d_bias_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """dW += dYᵀ·X, and db += the sum of dY's rows. `BIAS` is "all", "not keys" or "none".

    Axis 0 picks a block of W, and the slots are dealt out among the programs of axis 1.
    """
    block, model = tl.program_id(0), tl.program_id(2)
    across: tl.constexpr = INPUTS // BLOCK_INPUTS
    outputs = block // across * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    inputs = block % across * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
    total = tl.zeros((BLOCK_OUTPUTS, BLOCK_INPUTS), tl.float32)
    sums = tl.zeros((BLOCK_OUTPUTS, 16), tl.float32)
    ones = tl.full((BLOCK_ROWS, 16), 1, tl.float16)  # a sum as a product keeps dY out of registers
    start, used = tl.program_id(1) * BLOCK_ROWS, tl.load(used_ptr + model)
    for first in range(start, used, tl.num_programs(1) * BLOCK_ROWS):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        dy = tl.trans(tl.load(dy_ptr + at(rows, outputs, OUTPUTS)))
        total = tl.dot(dy, tl.load(x_ptr + at(rows, inputs, INPUTS)), total)
        if BIAS != "none":
            sums = tl.dot(dy, ones, sums)
    tl.atomic_add(d_weight_ptr + model * size + at(outputs, inputs, INPUTS), total, sem="relaxed")
    if BIAS != "none":
        wanted = tl.full((BLOCK_OUTPUTS,), block % across, tl.int32) == 0  # once for each output
        if BIAS == "not keys":  # their true gradient is 0, and Adam would magnify the rounding
            wanted &= outputs // INPUTS != 1
        d_bias = d_bias_ptr + model * size + outputs
        tl.atomic_add(d_bias, tl.sum(sums, 1) / 16, wanted, sem="relaxed")


@jit
def embed_back(
    tokens_ptr: Pointer,
    places_ptr: Pointer,
    d_stream_ptr: Pointer,
    d_token_table_ptr: Pointer,
    d_place_table_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Add each slot's gradient to its place's row and its token's row of the two tables.

    Many slots share a token, so a product with one-hot rows sums them before the atomic add.
    """
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        features, tokens = tl.arange(0, WIDTH), tl.arange(0, TOKENS)
        d_stream = tl.load(d_stream_ptr + at(rows, features, WIDTH))
        places = at(tl.load(places_ptr + rows), features, WIDTH)
        d_places = d_place_table_ptr + model * size + places
        tl.atomic_add(d_places, d_stream.to(tl.float32), sem="relaxed")
        one_hot = (tokens[:, None] == tl.load(tokens_ptr + rows)[None, :]).to(tl.float16)
        d_tokens = d_token_table_ptr + model * size + at(tokens, features, WIDTH)
        tl.atomic_add(d_tokens, tl.dot(one_hot, d_stream), sem="relaxed")
