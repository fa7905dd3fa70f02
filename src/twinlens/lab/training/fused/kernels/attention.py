"""Causal attention with one head, within each example, as FlashAttention-2 does it (Dao 2023).

A row of `qkv` holds a slot's query, key and value side by side. The weights P = softmax(Q·Kᵀ/√d)
are never stored: the way back makes them again from `log_sum`, the logarithm of each row's
denominator. Exponentials and logarithms are to base 2, which the card has instructions for.
"""

import triton.language as tl

from twinlens.lab.training.fused.kernels.common import Pointer, Scalar, at, jit

_LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def attend(
    qkv_ptr: Pointer,
    places_ptr: Pointer,
    blend_ptr: Pointer,
    log_sum_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VISITED: tl.constexpr,
) -> None:
    """blend = P·V. A block of queries visits only the keys since its first example began."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        base, features = model * room, tl.arange(0, WIDTH)
        rows = base + first + tl.arange(0, BLOCK_ROWS)
        q = tl.load(qkv_ptr + at(rows, features, 3 * WIDTH))
        starts = rows - tl.load(places_ptr + rows)
        top = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
        total = tl.zeros((BLOCK_ROWS,), tl.float32)
        blend = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
        began = first - tl.load(places_ptr + base + first)
        earliest = began // BLOCK_VISITED * BLOCK_VISITED
        for start in range(earliest, first + BLOCK_ROWS, BLOCK_VISITED):
            keys = base + start + tl.arange(0, BLOCK_VISITED)
            k = tl.load(qkv_ptr + WIDTH + at(keys, features, 3 * WIDTH))
            scores = tl.dot(q, tl.trans(k)) * (_LOG2_E / WIDTH**0.5)
            seen = (keys[None, :] <= rows[:, None]) & (keys[None, :] >= starts[:, None])
            scores = tl.where(seen, scores, -1e30)
            new_top = tl.maximum(top, tl.max(scores, 1))
            odds = tl.exp2(scores - new_top[:, None])
            fade = tl.exp2(top - new_top)  # brings the sums so far to the new top score
            half_odds = odds.to(tl.float16)
            v = tl.load(qkv_ptr + 2 * WIDTH + at(keys, features, 3 * WIDTH))
            blend = tl.dot(half_odds, v, blend * fade[:, None])
            total = total * fade + tl.sum(odds, 1)
            top = new_top
        tl.store(blend_ptr + at(rows, features, WIDTH), blend / total[:, None])
        tl.store(log_sum_ptr + rows, top + tl.log2(total))


@jit
def queries_back(
    qkv_ptr: Pointer,
    places_ptr: Pointer,
    blend_ptr: Pointer,
    d_blend_ptr: Pointer,
    log_sum_ptr: Pointer,
    delta_ptr: Pointer,
    d_qkv_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VISITED: tl.constexpr,
) -> None:
    """dQ = dS·K, where dS = P ∘ (d_blend·Vᵀ − δ) / √d.

    δ is each row's d_blend·blend, and is kept for `keys_back`.
    """
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        base, features = model * room, tl.arange(0, WIDTH)
        rows = base + first + tl.arange(0, BLOCK_ROWS)
        q = tl.load(qkv_ptr + at(rows, features, 3 * WIDTH))
        starts = rows - tl.load(places_ptr + rows)
        d_blend = tl.load(d_blend_ptr + at(rows, features, WIDTH))
        log_sum = tl.load(log_sum_ptr + rows)
        terms = d_blend.to(tl.float32)
        terms *= tl.load(blend_ptr + at(rows, features, WIDTH)).to(tl.float32)
        delta = tl.sum(terms, 1)
        tl.store(delta_ptr + rows, delta)
        dq = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
        began = first - tl.load(places_ptr + base + first)
        earliest = began // BLOCK_VISITED * BLOCK_VISITED
        for start in range(earliest, first + BLOCK_ROWS, BLOCK_VISITED):
            keys = base + start + tl.arange(0, BLOCK_VISITED)
            k = tl.load(qkv_ptr + WIDTH + at(keys, features, 3 * WIDTH))
            v = tl.load(qkv_ptr + 2 * WIDTH + at(keys, features, 3 * WIDTH))
            p = tl.exp2(tl.dot(q, tl.trans(k)) * (_LOG2_E / WIDTH**0.5) - log_sum[:, None])
            seen = (keys[None, :] <= rows[:, None]) & (keys[None, :] >= starts[:, None])
            p = tl.where(seen, p, 0.0)
            ds = p * (tl.dot(d_blend, tl.trans(v)) - delta[:, None]) * (1 / WIDTH**0.5)
            dq = tl.dot(ds.to(tl.float16), k, dq)
        tl.store(d_qkv_ptr + at(rows, features, 3 * WIDTH), dq)


@jit
def keys_back(
    qkv_ptr: Pointer,
    ends_ptr: Pointer,
    d_blend_ptr: Pointer,
    log_sum_ptr: Pointer,
    delta_ptr: Pointer,
    d_qkv_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VISITED: tl.constexpr,
) -> None:
    """dK = dSᵀ·Q and dV = Pᵀ·d_blend, from the queries until the block's last example ends."""
    first, model = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    if first < tl.load(used_ptr + model):
        base, features = model * room, tl.arange(0, WIDTH)
        keys = base + first + tl.arange(0, BLOCK_ROWS)
        k = tl.load(qkv_ptr + WIDTH + at(keys, features, 3 * WIDTH))
        v = tl.load(qkv_ptr + 2 * WIDTH + at(keys, features, 3 * WIDTH))
        ends = base + tl.load(ends_ptr + keys)
        dk = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
        dv = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
        earliest = first // BLOCK_VISITED * BLOCK_VISITED
        latest = tl.load(ends_ptr + base + first + BLOCK_ROWS - 1)
        for start in range(earliest, latest, BLOCK_VISITED):
            rows = base + start + tl.arange(0, BLOCK_VISITED)
            q = tl.load(qkv_ptr + at(rows, features, 3 * WIDTH))
            d_blend = tl.load(d_blend_ptr + at(rows, features, WIDTH))
            scores = tl.dot(k, tl.trans(q)) * (_LOG2_E / WIDTH**0.5)
            p = tl.exp2(scores - tl.load(log_sum_ptr + rows)[None, :])
            seen = (keys[:, None] <= rows[None, :]) & (rows[None, :] < ends[:, None])
            p = tl.where(seen, p, 0.0)
            dv = tl.dot(p.to(tl.float16), d_blend, dv)
            dp = tl.dot(v, tl.trans(d_blend))
            ds = p * (dp - tl.load(delta_ptr + rows)[None, :]) * (1 / WIDTH**0.5)
            dk = tl.dot(ds.to(tl.float16), q, dk)
        tl.store(d_qkv_ptr + WIDTH + at(keys, features, 3 * WIDTH), dk)
        tl.store(d_qkv_ptr + 2 * WIDTH + at(keys, features, 3 * WIDTH), dv)
