"""Clipping, AdamW and the loss scale. Axis 0 picks a block of weights, and axis 1 the model."""

import triton.language as tl

from twinlens.lab.training.fused.kernels.common import Pointer, Scalar, jit

_OVERFLOW = tl.constexpr(1e38)  # neither infinity nor NaN is below this
_LOG_BETA_1 = tl.constexpr(-0.10536051565782628)  # of 0.9
_LOG_BETA_2 = tl.constexpr(-0.0010005003335835344)  # of 0.999


@jit
def square_norm(
    gradient_ptr: Pointer,
    scale_ptr: Pointer,
    square_norm_ptr: Pointer,
    size: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """square_norm += ‖gradient / scale‖²"""
    index, model = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    gradient = tl.load(gradient_ptr + model * size + index, index < size, 0.0)
    gradient /= tl.load(scale_ptr + model)
    tl.atomic_add(square_norm_ptr + model, tl.sum(gradient * gradient), sem="relaxed")


@jit
def adamw(
    weights_ptr: Pointer,
    halves_ptr: Pointer,
    gradient_ptr: Pointer,
    mean_ptr: Pointer,
    square_ptr: Pointer,
    square_norm_ptr: Pointer,
    scale_ptr: Pointer,
    step_ptr: Pointer,
    used_ptr: Pointer,
    size: Scalar,
    peak: Scalar,
    warmup_steps: Scalar,
    decay: Scalar,
    clip: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """Clip and update as the JAX step does, unless the gradient overflowed. Either way, clear it.

    At step t, w −= peak · min(t/warmup, √(warmup/t)) · (m̂ / (√v̂ + ε) + decay · w).
    """
    index, model = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    offsets, inside = model * size + index, index < size
    squared_norm = tl.load(square_norm_ptr + model)
    gradient = tl.load(gradient_ptr + offsets, inside, 0.0)
    if (squared_norm < _OVERFLOW) & (tl.load(used_ptr + model) > 0):
        t = (tl.load(step_ptr + model) + 1).to(tl.float32)
        gradient *= tl.minimum(1.0, clip / tl.sqrt(squared_norm)) / tl.load(scale_ptr + model)
        mean = 0.9 * tl.load(mean_ptr + offsets, inside, 0.0) + 0.1 * gradient
        square = 0.999 * tl.load(square_ptr + offsets, inside, 0.0) + 0.001 * gradient * gradient
        move = mean / (1 - tl.exp(t * _LOG_BETA_1))
        move /= tl.sqrt(square / (1 - tl.exp(t * _LOG_BETA_2))) + 1e-7
        weights = tl.load(weights_ptr + offsets, inside, 0.0)
        rate = peak * tl.minimum(t / warmup_steps, tl.sqrt(warmup_steps / t))
        weights -= rate * (move + decay * weights)
        tl.store(mean_ptr + offsets, mean, inside)
        tl.store(square_ptr + offsets, square, inside)
        tl.store(weights_ptr + offsets, weights, inside)
        tl.store(halves_ptr + offsets, weights, inside)
    tl.debug_barrier()  # another warp may not yet have read what this one clears
    tl.store(gradient_ptr + offsets, tl.zeros((BLOCK,), tl.float32), inside)


@jit
def advance(
    step_ptr: Pointer,
    scale_ptr: Pointer,
    square_norm_ptr: Pointer,
    loss_ptr: Pointer,
    losses_ptr: Pointer,
    retries_ptr: Pointer,
    used_ptr: Pointer,
    steps: Scalar,
) -> None:
    """Keep the loss and count the step, in one program for each model.

    After an overflow the same batch is tried again at half the scale, so none is skipped. The
    scale doubles every 1,000 steps.
    """
    model = tl.program_id(0)
    step, scale = tl.load(step_ptr + model), tl.load(scale_ptr + model)
    squared_norm, loss = tl.load(square_norm_ptr + model), tl.load(loss_ptr + model)
    if tl.load(used_ptr + model) > 0:
        if squared_norm < _OVERFLOW:
            tl.store(losses_ptr + model * steps + step, loss)
            tl.store(step_ptr + model, step + 1)
            tl.store(scale_ptr + model, tl.where(step % 1000 == 999, 2 * scale, scale))
        else:
            tl.store(scale_ptr + model, scale / 2)
            tl.store(retries_ptr + model, tl.load(retries_ptr + model) + 1)
    tl.store(square_norm_ptr + model, 0.0)
    tl.store(loss_ptr + model, 0.0)
