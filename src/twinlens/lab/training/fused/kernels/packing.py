"""The kernel that lays a batch's examples end to end in a model's slots."""

import triton.language as tl

from twinlens.lab.training.fused.kernels.common import Pointer, Scalar, jit
from twinlens.lab.training.fused.weight_offsets import SLOT_MULTIPLE

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


@jit
def pack(
    order_ptr: Pointer,
    starts_ptr: Pointer,
    counts_ptr: Pointer,
    inputs_ptr: Pointer,
    targets_ptr: Pointer,
    step_ptr: Pointer,
    goal_ptr: Pointer,
    slots_ptr: Pointer,
    share_ptr: Pointer,
    used_ptr: Pointer,
    room: Scalar,
    models: Scalar,
    order_length: Scalar,
    BATCH: tl.constexpr,
    LONGEST: tl.constexpr,
    BY_SENTENCE: tl.constexpr,
) -> None:
    """Give each slot its input, target, place, the end of its example, and its share of the loss.

    Axis 0 has one program for each example, and one more for the padding, which is an example of
    token 0 with no share. A model that has reached its goal gets no slots, so sits out the step.
    """
    which, model = tl.program_id(0), tl.program_id(1)
    step = tl.load(step_ptr + model)
    if step >= tl.load(goal_ptr + model):
        tl.store(used_ptr + model, 0)
        return
    batch, place = tl.arange(0, BATCH), tl.arange(0, LONGEST)
    examples = tl.load(order_ptr + model.to(tl.int64) * order_length + step * BATCH + batch)
    counts = tl.load(counts_ptr + examples)
    total = tl.sum(counts)
    first = tl.sum(tl.where(batch < which, counts, 0))
    used = tl.cdiv(total, _SLOT_MULTIPLE) * _SLOT_MULTIPLE
    real = which < BATCH
    count = tl.where(real, tl.sum(tl.where(batch == which, counts, 0)), used - total)
    source = tl.load(starts_ptr + tl.sum(tl.where(batch == which, examples, 0))) + place
    filled = place < count
    read = place < tl.where(real, count, 0)
    slot = model * room + first + place
    share = 1.0 / (BATCH * tl.maximum(count, 1)) if BY_SENTENCE else 1.0 / total
    tl.store(slots_ptr + slot, tl.load(inputs_ptr + source, read, 0), filled)
    tl.store(slots_ptr + models * room + slot, tl.load(targets_ptr + source, read, 0), filled)
    tl.store(slots_ptr + 2 * models * room + slot, place, filled)
    tl.store(slots_ptr + 3 * models * room + slot, first + count, filled)
    tl.store(share_ptr + slot, tl.where(real, share, 0.0), filled)
    tl.store(used_ptr + model, used)
