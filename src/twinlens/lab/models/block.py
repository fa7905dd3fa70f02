"""The Transformer block, and a stack of them."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
from jaxtyping import Array, Float

from twinlens.lab.models.attention import Attention
from twinlens.lab.models.blueprint import Blueprint, Norm
from twinlens.lab.models.layers import FeedForward, Initialiser, LayerNorm
from twinlens.lab.models.tap import Tap, within
from twinlens.lab.models.tile import Tile

Stream = Float[Array, "token width"]


class Block(eqx.Module):
    """Self-attention, cross-attention if there is an encoder to consult, then the MLP."""

    attention: Attention
    attention_norm: LayerNorm
    cross: Attention | None
    cross_norm: LayerNorm | None
    mlp: FeedForward
    mlp_norm: LayerNorm
    norm: Norm = eqx.field(static=True)

    def __init__(self, plan: Blueprint, init: Initialiser, *, cross: bool) -> None:
        self.attention, self.attention_norm = Attention(plan, init), LayerNorm(plan.width)
        self.cross = Attention(plan, init) if cross else None
        self.cross_norm = LayerNorm(plan.width) if cross else None
        self.mlp = FeedForward(plan.width, plan.mlp_ratio, init)
        self.mlp_norm = LayerNorm(plan.width)
        self.norm = plan.norm

    def __call__(
        self, x: Stream, tile: Tile, tap: Tap, *, causal: bool, encoded: Stream | None = None
    ) -> Stream:
        attend = partial(self.attention, tile=tile, tap=tap, causal=causal)
        x = self._add(x, self.attention_norm, lambda h: attend(h, h))
        if encoded is not None:
            assert self.cross is not None
            assert self.cross_norm is not None
            consult = partial(self.cross, tile=tile, tap=within("cross_", tap), causal=False)
            x = self._add(x, self.cross_norm, lambda h: consult(h, encoded))
        x = self._add(x, self.mlp_norm, lambda h: tap("mlp_out", self.mlp(h)))
        return tap("residual", x)

    def _add(self, x: Stream, norm: LayerNorm, layer: Callable[[Stream], Stream]) -> Stream:
        """The residual connection: a layer only ever adds to the stream."""
        return x + layer(norm(x)) if self.norm == "before" else norm(x + layer(x))


class Stack(eqx.Module):
    """Blocks in a row. With the norm before each sum, the stream needs one more at the end."""

    blocks: list[Block]
    final_norm: LayerNorm | None

    def __init__(self, plan: Blueprint, init: Initialiser, *, cross: bool = False) -> None:
        self.blocks = [Block(plan, init, cross=cross) for _ in range(plan.layers)]
        self.final_norm = LayerNorm(plan.width) if plan.norm == "before" else None

    def __call__(
        self, x: Stream, tile: Tile, tap: Tap, *, causal: bool, encoded: Stream | None = None
    ) -> Stream:
        x = tap("embedding", x)
        for number, block in enumerate(self.blocks, start=1):
            x = block(x, tile, within(f"layer{number}.", tap), causal=causal, encoded=encoded)
        return tap("final", x if self.final_norm is None else self.final_norm(x))
