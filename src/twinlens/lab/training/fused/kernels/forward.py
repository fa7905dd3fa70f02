"""The forward pass, but for attention: from tokens to the loss."""

import triton.language as tl

from twinlens.lab.training.fused.kernels.common import (
    Block,
    Pointer,
    Scalar,
    at,
    jit,
    product,
    standardise,
)


@jit
def _store_normed(
    x: Block,
    stream_ptr: Pointer,
    normed_ptr: Pointer,
    norm_ptr: Pointer,
    rows: Block,
    WIDTH: tl.constexpr,
) -> None:
    """Keep the residual stream and its layer norm. `norm_ptr` has the scale, then the shift."""
    features = tl.arange(0, WIDTH)
    tl.store(stream_ptr + at(rows, features, WIDTH), x)
    unit, _ = standardise(x, WIDTH)
    target = normed_ptr + at(rows, features, WIDTH)
    scaled = unit * tl.load(norm_ptr + features)[None, :]
    tl.store(target, scaled + tl.load(norm_ptr + WIDTH + features)[None, :])


@jit
def embed(
    tokens_ptr: Pointer,
    places_ptr: Pointer,
    token_table_ptr: Pointer,
    place_table_ptr: Pointer,
    norm_ptr: Pointer,
    stream_ptr: Pointer,
    normed_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """stream = token_table[token] + place_table[place], and `normed` is its layer norm."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        features = tl.arange(0, WIDTH)
        token_table = token_table_ptr + model * size
        x = tl.load(token_table + at(tl.load(tokens_ptr + rows), features, WIDTH))
        place_table = place_table_ptr + model * size
        x += tl.load(place_table + at(tl.load(places_ptr + rows), features, WIDTH))
        _store_normed(x, stream_ptr, normed_ptr, norm_ptr + model * size, rows, WIDTH)


@jit
def linear(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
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
    """Y = X·Wᵀ + b, or max(0, X·Wᵀ + b) with `RELU`."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        weight = weight_ptr + model * size
        y = product(x_ptr, weight, rows, columns, INNER, COLUMNS, BLOCK_INNER, BACK=False)
        y += tl.load(bias_ptr + model * size + columns)[None, :]
        tl.store(y_ptr + at(rows, columns, COLUMNS), tl.maximum(y, 0.0) if RELU else y)


@jit
def add_and_norm(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    before_ptr: Pointer,
    norm_ptr: Pointer,
    stream_ptr: Pointer,
    normed_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """stream = before + X·Wᵀ + b, and `normed` is its layer norm."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        features = tl.arange(0, WIDTH)
        weight = weight_ptr + model * size
        y = product(x_ptr, weight, rows, features, INNER, WIDTH, BLOCK_INNER, BACK=False)
        y += tl.load(bias_ptr + model * size + features)[None, :]
        y += tl.load(before_ptr + at(rows, features, WIDTH))
        _store_normed(y, stream_ptr, normed_ptr, norm_ptr + model * size, rows, WIDTH)


@jit
def cross_entropy(
    normed_ptr: Pointer,
    table_ptr: Pointer,
    targets_ptr: Pointer,
    share_ptr: Pointer,
    scale_ptr: Pointer,
    loss_ptr: Pointer,
    d_scores_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    size: Scalar,
    vocabulary: Scalar,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """loss += Σ share · −log softmax(normed·tableᵀ)[target], and its gradient at those scores.

    The gradient is multiplied by the loss scale, which keeps it within float16's range. The table
    is padded to `TOKENS` rows, and those past the vocabulary get no probability.
    """
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        rows = model * room + first + tl.arange(0, BLOCK_ROWS)
        tokens = tl.arange(0, TOKENS)
        known = tokens[None, :] < vocabulary
        table = table_ptr + model * size
        scores = product(normed_ptr, table, rows, tokens, WIDTH, TOKENS, BLOCK_INNER, BACK=False)
        scores = tl.where(known, scores, -1e30)
        scores -= tl.max(scores, 1)[:, None]
        odds = tl.exp(scores)
        right = tokens[None, :] == tl.load(targets_ptr + rows)[:, None]
        total = tl.sum(odds, 1)
        share = tl.load(share_ptr + rows)
        loss = tl.sum(share * (tl.log(total) - tl.sum(tl.where(right, scores, 0.0), 1)))
        tl.atomic_add(loss_ptr + model, loss, sem="relaxed")
        error = odds / total[:, None] - right.to(tl.float32)
        d_scores = error * (share * tl.load(scale_ptr + model))[:, None]
        tl.store(d_scores_ptr + at(rows, tokens, TOKENS), d_scores)
