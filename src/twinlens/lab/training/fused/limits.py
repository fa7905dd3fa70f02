"""Which models the fused step can train. It needs neither PyTorch nor Triton."""

from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.training.fused.weight_offsets import (
    SLOT_MULTIPLE,
    padded_slots,
    padded_vocabulary,
)
from twinlens.lab.training.recipe import Recipe

WIDTHS = (16, 32, 64, 128, 256)
"""One program holds whole rows of the stream, and a side of a block is a power of two."""
MAX_VOCABULARY = 128
MAX_TABLE = 2**14
"""One program holds the whole table of tokens, and a card may give it only 99 KB."""
MAX_BATCH = 1024
"""The program that packs an example reads the length of every other in its batch."""
MAX_LENGTH = 8192
MAX_ORDER_BYTES = 8 * 10**9
"""Each seed's order of examples, for the whole run, is kept on the card."""

_INT32 = 2**31
_GRID_SIDE = 65_535  # CUDA's limit on the second and third axes of a grid
_FEWEST_ROWS = 32  # that one program takes


def obstacle(plan: Blueprint, recipe: Recipe, *, steps: int, seeds: int) -> str | None:
    """Why the fused step cannot train so many seeds of this model as one stack, if it cannot."""
    return (
        _other_kind(plan)
        or _other_training(recipe)
        or _other_shape(plan, recipe.batch_size, plan.vocabulary)
        or _too_large(plan, recipe.batch_size, plan.vocabulary, steps, seeds)
    )


def _other_kind(plan: Blueprint) -> str | None:
    if plan.family != "decoder":
        return f"its family is {plan.family}, and the fused step takes a decoder"
    if plan.heads != 1:
        return f"it has {plan.heads} heads, and the fused step takes one"
    if plan.norm != "before":
        return "its norm comes after each layer, and the fused step takes it before"
    if plan.positions != "learned":
        return f"its positions are {plan.positions}, and the fused step takes learned ones"
    if not plan.tied_embeddings:
        return "its embeddings are not tied, and the fused step takes tied ones"
    return None


def _other_training(recipe: Recipe) -> str | None:
    if recipe.optimiser != "adamw":
        return f"its optimiser is {recipe.optimiser}, and the fused step takes adamw"
    if recipe.dropout:
        return "it has dropout, and the fused step takes none"
    if not recipe.on_all_rows:
        return "its loss is on the scored tokens alone, and the fused step takes every token"
    return None


def _other_shape(plan: Blueprint, batch_size: int, vocabulary: int) -> str | None:
    if plan.width not in WIDTHS:
        return f"its width is {plan.width}, and the fused step takes 16, 32, 64, 128 or 256"
    if batch_size.bit_count() != 1 or batch_size > MAX_BATCH:
        wanted = f"a power of two up to {MAX_BATCH:,}"
        return f"its batch size is {batch_size:,}, and the fused step takes {wanted}"
    if vocabulary > (most_tokens := min(MAX_VOCABULARY, MAX_TABLE // plan.width)):
        wanted = f"at most {most_tokens} at width {plan.width}"
        return f"its vocabulary has {vocabulary:,} tokens, and the fused step takes {wanted}"
    if plan.max_length > MAX_LENGTH:
        wanted = f"at most {MAX_LENGTH:,}"
        return f"its max_length is {plan.max_length:,}, and the fused step takes {wanted}"
    return None


def _too_large(
    plan: Blueprint, batch_size: int, vocabulary: int, steps: int, seeds: int
) -> str | None:
    """The data are not known here, so every example of a batch is taken to be the longest."""
    slots, tokens = padded_slots(batch_size * plan.max_length), padded_vocabulary(vocabulary)
    if slots > (most_slots := _GRID_SIDE * _FEWEST_ROWS):
        return f"a batch may hold {slots:,} tokens, and the fused step takes at most {most_slots:,}"

    activations = slots * max(3 * plan.width, plan.mlp_ratio * plan.width, tokens)
    tables = tokens + max(plan.max_length, SLOT_MULTIPLE)
    block = (4 + 2 * plan.mlp_ratio) * plan.width + plan.mlp_ratio + 9
    weights = plan.width * (tables + plan.layers * block + 2)
    most_seeds = min(_GRID_SIDE, (_INT32 - 1) // max(activations, weights))
    if most_seeds == 0:
        return "its activations or weights are too many for the fused step's 32-bit offsets"
    if seeds > most_seeds:
        return f"it has {seeds:,} seeds, and the fused step takes {most_seeds:,} of this size"

    # Within this, the kernels' int32 offsets into the orders and the losses are safe too.
    if (order_bytes := 4 * seeds * steps * batch_size) > MAX_ORDER_BYTES:
        needed, most = f"{order_bytes / 1e9:,.1f} GB", f"{MAX_ORDER_BYTES / 1e9:.0f} GB"
        return f"its seeds' orders of examples need {needed}, and the fused step keeps {most}"
    return None
