"""What an adapter makes of a framework's model: a function from a batch to named arrays."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models.batches import columns_of, field_of
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import Outputs

MASKED, NEXT = "a masked token", "the next token"
"""What a language model `predicts`."""


class Model:
    """Only `__call__` is required, which must honour the source's `layers` and `forward`.

    The rest serves text and padding; and from `attention` on, the measures of role.
    """

    classes: Sequence[str] | None = None
    declares_classes = False
    predicts: str | None = None
    """For a language model, which token the outputs at a position are about."""
    vocabulary: int | None = None
    """How many of the classes are tokens. A model may have spare ones after them."""
    output_fault = ""
    one_at_a_time = False
    """Whether a batch would change what it gives for an example."""
    sequence_first = False
    """Whether it has layers that take their first axis for positions."""
    keeps_padding = False
    """Whether it was trained on one length, padding and all."""
    virtual_tokens = 0
    """How many learned ones it may put before the text's."""
    multi_label = False
    """Whether each of its classes is a yes or no of its own."""
    draw = 0
    """The seed of whatever it draws at random."""
    how_to_call = "Check that it takes such a batch."
    tolerance = 1e-4
    """How far rounding may move a row, as a share of its length."""
    weight_bytes = 0
    reads_text = False
    """If so, it has `tokens`, `spans` and `max_tokens`."""
    max_tokens = prefix_tokens = 0
    others: Sequence["Model"] = ()
    """Those that it is compared with, which may have a tokeniser or a template to lend."""

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        self.notes = Notes()

    @property
    def outputs(self) -> Outputs:
        return self.source.outputs or "scores"

    @property
    def prefix(self) -> str:
        return self.source.prefix or ""

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        """At least these components; or with None, all that there are, in forward order."""
        raise NotImplementedError

    def encode(self, content: Any) -> Any:
        """The batch that it is given for these examples."""
        return content

    def tokens(self, texts: Sequence[str], *, cut: bool = True) -> list[list[int]]:
        raise NotImplementedError

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where in the text each of its tokens begins and ends, with none cut off."""
        raise NotImplementedError

    def written(self, chat: Chat) -> np.ndarray:
        """The tokens that are the assistant's."""
        raise NotImplementedError

    def answered(self, chats: Sequence[Chat], most_tokens: int) -> list[Chat]:
        raise InputError(f"{self.name} cannot write answers. Put a chat model first.")

    def targets(self, batch: Any) -> np.ndarray | None:
        """Examples × positions: the token that a language model should give, or `NO_LABEL`."""
        return None

    def lacks_start_token(self, batch: Any) -> bool:
        """Whether a language model's first prediction rests on one token of the text alone."""
        return False

    def decoded(self, token: int) -> str:
        raise NotImplementedError

    def context(self, text: str, position: int) -> str:
        """The last words before what is predicted at a position."""
        raise NotImplementedError

    def masked(self, batch: Any, skipped: int, seed: int) -> Any:
        """With some tokens after the first `skipped` masked and marked `ASKED`, if it can be."""
        return batch

    def shapes(self, batch: Any) -> dict[str, tuple[int, ...]]:
        """Of whichever arrays it gives for a batch that it may well fail on."""
        with suppress(Exception):
            return {name: x.shape for name, x in self(batch).items()}
        return {}

    def channels_first(self, name: str, axes: int) -> bool | None:
        """Whether an array's features come before its positions, if the kind of layer says so."""
        return False if axes == 3 else None

    def mask(self, batch: Any, component: str = "") -> np.ndarray | None:
        """Examples × positions: which are real, and which are padding."""
        given = self.source.mask
        found = given(batch) if callable(given) else field_of(batch, given or "attention_mask")
        if found is None and not given:
            return None
        if (mask := to_numpy(found, "The mask")).ndim != 2:
            raise InputError(
                f"The mask for {self.name} has shape {mask.shape}. Pass mask= a key of the batch "
                "or a function of it, giving examples × positions."
            )
        return mask.astype(bool)

    def length(self, batch: Any) -> int | None:
        """How many positions it has, if it is of sequences."""
        if (mask := self.mask(batch)) is not None:
            return int(mask.shape[1])
        matrices = (each for each in columns_of(batch) if getattr(each, "ndim", 0) == 2)
        ids = (each for each in matrices if "int" in str(getattr(each, "dtype", "")))
        return next((int(column.shape[1]) for column in ids), None)

    def head(self, states: np.ndarray, batch: Any) -> np.ndarray:
        """The outputs for some rows of `HEAD_INPUT`, if it gives that. `batch` is any short one."""
        raise NotImplementedError

    def release(self) -> None:
        """Give back the weights' memory, if they can be had again."""

    def attention(self, batch: Any, examples: int) -> dict[str, np.ndarray]:
        """Each layer's weights, as examples × heads × queries × keys."""
        return {}

    def totals(self, batch: Any) -> list[str]:
        """The layers that all of the computation passes through."""
        return []

    def fixed(self, layer: str, batch: Any) -> str:
        """Why a layer can be neither patched nor differentiated, if that is so."""
        return f"{self.name} can only be called, so {layer} cannot be changed"

    def patching(
        self, batch: Any, layers: Collection[str], edit: Callable[[str, np.ndarray], np.ndarray]
    ) -> AbstractContextManager[None]:
        """Meanwhile, each layer's array x is replaced by `edit(layer, x)`, for one call."""
        raise NotImplementedError

    def gradients(
        self, batch: Any, layers: Collection[str], slope: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Of a function whose gradient at the outputs y is `slope(y)`. May raise `Undefined`."""
        raise NotImplementedError
