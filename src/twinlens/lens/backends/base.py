"""What a backend is: one kind of model, which is run on a batch and gives named activations.

To add a framework, such as MLX:

1. Write one file here, with a class that has the two members of `Backend`. `function.py` is the
   shortest, and the one in `docs/backends.md` also takes edits.
   The arrays that `run` gives must be its caller's to keep, and it must not write over its inputs.
2. Add a line to `open_backend` in `choose.py`; and one to `is_model` there, if its models cannot be
   called. A user can instead pass an instance of the class as a subject.

Nothing else is needed. What `info` leaves out is found by `infer.py`. A backend never sees another
model, and never decides which positions count. The protocols after `Backend` are optional, and a
caller asks for one with `isinstance`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.backends.layout import Layout
from twinlens.lens.components import LOGITS, Outputs, PairTable, Shape
from twinlens.lens.stats.devices import Array, Device

MASKED, NEXT, DECODED = "a masked token", "the next token", "its own token"
"""What a language model `predicts` at a position."""
NO_LIMIT = 10**6
"""Of tokens. A tokeniser without a limit gives a huge number for it."""

Edit = Mapping[str, np.ndarray | Callable[[np.ndarray], np.ndarray]]
"""For some layers, what goes on in place of the activation: an array, or a function of it.
A function only writes over some of the values that it is given, and never computes from them."""


@dataclass(frozen=True)
class ModelBatch:
    inputs: Any
    """The examples, as `ModelInfo.takes` asks for them."""
    examples: np.ndarray
    """Their numbers among all the inputs."""
    seed: int = 0
    """For whatever the model draws at random."""


@dataclass(frozen=True)
class Component:
    width: int
    positions: Shape = ()
    """As they were on the first examples. An example's one vector has none."""
    per_token: bool = False
    """Whether it has a position for each of a batch's."""
    layout: Layout | None = None
    """Where its axes are, if they may not be examples × positions × features."""


@dataclass(frozen=True)
class TextFormat:
    """How a model takes tokens."""

    max_tokens: int = NO_LIMIT
    pad_token: int | None = None
    """What texts are padded with. None is its tokeniser's."""
    declared_padding: int | None = None
    """The token that its config calls padding, which a decoder is never to write."""
    fixed_length: int | None = None
    """The one length that it takes, padding included."""
    start_token: int | None = None
    virtual_tokens: int = 0
    """How many learned ones it may put before the text's."""
    vocabulary_rows: int | None = None
    """Of its output layer, which may have spare ones after its tokeniser's."""
    stop_tokens: Sequence[int] = ()
    """Those that its files declare to end generation, besides its tokeniser's end token."""
    implied_stop_tokens: Sequence[int] = ()
    """Further ones at which its engine stops, though its files do not declare them."""
    default_prefix: str = ""


@dataclass(frozen=True)
class ModelInfo:
    """What a backend knows of its model, as plain data. Every field may be left out.

    Args:
        bottleneck_layers: The layers that all of the computation passes through, in order.
        outputs: What its `logits` are, as in `subject`.
        classes: The name of each column of its `logits`.
        tolerance: How far rounding may move a row, as a share of its length.
        weight_bytes: The memory that it holds while it runs.

    Example:
        >>> import twinlens as tl
        >>> tl.ModelInfo(classes=["cat", "dog"]).outputs
        'scores'
    """

    bottleneck_layers: Sequence[str] = ()
    outputs: Outputs = "scores"
    classes: Sequence[str] | None = None
    tolerance: float = 1e-4
    weight_bytes: int = 0

    # The other fields are private. A record keeps those that `records/stored_info.py` lists.

    # What it gives
    components: Mapping[str, Component] = field(default_factory=dict)
    """In forward order. If there are none, they are found by trying the model."""
    on_request: Sequence[str] = ()
    """Those components that are scored only in a check, or beside another model's of that name."""
    attention_layers: Sequence[str] = ()
    """Those that `run` records as it does layers. An `Attending` backend leaves this out."""
    declares_classes: bool = False
    """Even names such as `1` and `2` are then the classes themselves, and not mere headings."""
    declares_head: bool = True
    """If not, its `outputs`, `multi_label` and `predicts` are taken to be the other model's."""
    multi_label: bool = False
    """Whether each of its classes is a yes or no of its own."""
    predicts: str | None = None
    pooling: str = ""
    """How its `embedding` is made of its tokens, such as `mean`, if it declares that."""
    normalised: bool | None = None
    """Whether its `embedding` has length 1, if that is known."""
    output_fault: str = ""
    """Why its outputs cannot be compared, if that is so."""
    tables: Mapping[str, PairTable] = field(default_factory=dict)
    """The components for which `run` gives only coordinates that fit a table."""

    # What it takes
    takes: Literal["anything", "tensors", "keywords"] = "anything"
    """The user's examples as they are; only tensors; or a dictionary, such as a tokeniser makes."""
    main_input: str = ""
    """Of those keywords, the one that a bare tensor is given as."""
    text: TextFormat | None = None
    reads_images: bool = False
    batching: Literal["padded", "unpadded", "alone"] = "padded"
    """How examples can share a batch and still get the values that they would get alone."""
    padding: Literal["masked", "unmasked", "never"] = "masked"
    """Whether it is told where padding is, has no input for that, or runs each text by itself."""
    needs_padding: bool = False
    """Whether an example that is run alone must keep the padding that it came with."""
    random: bool = False
    pads_unseen: bool = False
    """Whether it may pad texts itself, with no mask to show where."""
    sequence_first: bool = False
    """Whether it has layers that take their first axis for positions."""
    how_to_call: str = "Check that it takes such a batch."

    # What it is
    settings: Mapping[str, float | str] = field(default_factory=dict)
    """Those of its architecture, such as its rope base, under the names in `settings.py`."""
    exported: bool = False
    """It is an ONNX graph, which need have no tokeniser or processor beside it."""
    self_contained: bool = False
    """Its files should hold all that it needs, so to lack a tokeniser or a processor is a fault."""
    saved: bool = False
    """Its activations exist already, so there is no network to change."""
    layer_examples: Sequence[int] | None = None
    """The only examples on which it has layers, if they were saved for a sample."""
    first_dominates: bool | None = None
    """Whether a first position would dominate an example's mean, if that is known."""
    releasable: bool = False
    """Whether its weights can be loaded again when they are needed."""


@runtime_checkable
class Backend(Protocol):
    """Any object with these two members is a subject.

    Attributes:
        info: A `ModelInfo`.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> class Doubling:
        ...     info = tl.ModelInfo()
        ...     def run(self, batch, record, edit):
        ...         return {"doubled": 2 * batch.inputs}
        >>> tl.capture(Doubling(), np.ones((5, 3)))["doubled"].shape
        (5, 3)
    """

    @property
    def info(self) -> ModelInfo: ...

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        """Run the model once on `batch.inputs`, and give its activations by name, in forward order.

        Args:
            batch: Its `inputs` are some of the examples, and its `seed` is for any random draws.
            record: The names that are wanted, or None for all. It may give more.
            edit: None, or for some layers a function, whose result goes on in place of the
                activation that it is given.
        """
        ...


def edited(x: np.ndarray, change: np.ndarray | Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return change(x) if callable(change) else change


def refuse_edit(name: str, edit: Edit | None) -> None:
    """For a backend that cannot reach inside its model."""
    for layer in edit or ():
        raise Undefined(f"{name} can only be called, so {layer} cannot be changed")


@runtime_checkable
class Releasable(Protocol):
    def release(self) -> None:
        """Give back the weights' memory. The next run takes it again."""


def release(backend: Backend) -> None:
    if backend.info.releasable and isinstance(backend, Releasable):
        backend.release()


@runtime_checkable
class Preprocessing(Protocol):
    """Each raises `InputError` if the model has none of its own."""

    def tokenizer(self) -> Any: ...
    def image_processor(self) -> Any: ...


class DamagedPreprocessor(InputError):
    """A tokeniser or a processor is there but cannot be loaded, so none is lent in its place."""


@runtime_checkable
class ReadingAudio(Protocol):
    def audio_processor(self) -> Any:
        """Its feature extractor. It raises `InputError` if the model has none of its own."""


@runtime_checkable
class PreparingTexts(Protocol):
    def prepare(self, texts: Sequence[str], prefix: str, max_tokens: int) -> dict[str, Any] | None:
        """The batch, if its library does more to texts than tokenise them."""


@runtime_checkable
class Tokenised(Protocol):
    def tokens(self) -> Mapping[str, Any]:
        """Each text's `Tokens`, if it was run on those earlier and can be given no others."""


@runtime_checkable
class Generating(Protocol):
    def generate(
        self, prompts: Sequence[np.ndarray], most_tokens: int, stop_token: int | None
    ) -> list[tuple[list[int], bool]]:
        """For each prompt, the likeliest token at every step, and whether it came to a stop.
        If it did, its last token is the one that stopped it."""


@runtime_checkable
class Decoding(Protocol):
    def decode(self, ids: np.ndarray, prompt_tokens: int) -> np.ndarray | None:
        """Tokens × classes: the logits at each of one text's tokens after its prompt. The prompt is
        run first, and then the others one at a time through the model's own cache. None, if it has
        no cache."""


Head = Callable[[np.ndarray], Array]
"""From some rows of `HEAD_INPUT` to their logits, on the model's device."""
HEAD_INPUT = "input of the head"


@runtime_checkable
class SavableHead(Protocol):
    def save(self, path: Path) -> dict[str, Any]:
        """It gives what is needed to load it again, besides the file."""


@runtime_checkable
class Factoring(Protocol):
    def head(self, batch: ModelBatch) -> Head | None:
        """The output layer, if on this batch it gives the model's own logits. `run` can then record
        `HEAD_INPUT` in place of a whole vocabulary of logits for each token. A record can store
        only an `OutputLayer`, from `pytorch/head.py`, or a `GgufHead`, from `llama/head.py`."""


@runtime_checkable
class Attending(Protocol):
    def attention(self, batch: ModelBatch) -> dict[str, np.ndarray]:
        """Each layer's weights, as examples × heads × queries × keys."""


@runtime_checkable
class Differentiable(Protocol):
    def gradients(
        self,
        batch: ModelBatch,
        layers: Collection[str],
        slope: Callable[[np.ndarray], np.ndarray],
        of: str = LOGITS,
    ) -> dict[str, np.ndarray | Undefined]:
        """At these layers, of a function whose gradient at the component `of`, y, is `slope(y)`."""


@runtime_checkable
class DrawingGradients(Protocol):
    def gradients_of_draws(
        self, given: ModelBatch, layers: Collection[str]
    ) -> dict[str, np.ndarray]:
        """`Subject.gradients`, for a compiled model, which cannot call out to a `slope`."""


@runtime_checkable
class Layered(Protocol):
    """What helps `infer.py` to find the axes."""

    def shapes_until_failure(self, batch: ModelBatch) -> dict[str, Shape]: ...

    def channels_first(self, name: str, axes: int) -> bool | None:
        """Whether an array's features come before its positions, if the kind of layer says so."""


@runtime_checkable
class OnDevice(Protocol):
    def device_of(self, component: str) -> Device | None:
        """Where a saved layer can be read without a copy, if that is not the host."""

    def take_on_device(self, component: str, ids: np.ndarray) -> Array: ...
