"""`plot_attention`, which draws where a checkpoint's heads look in one sentence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinlens.api.capturing import capture, names_of
from twinlens.api.open_subjects import kind_of
from twinlens.errors import InputError
from twinlens.lens.source import Source, as_source
from twinlens.support.patterns import select

MOST_POSITIONS = 128


def plot_attention(
    checkpoint: Any,
    sentence: str,
    *,
    layers: str | Sequence[str] | None = None,
    edit: Mapping[str, Any] | None = None,
) -> Any:
    """A checkpoint's attention on one sentence, as an Altair chart with a panel for each head.

    Each row is a query: a position that attends, labelled with the token that it reads. Each column
    is a key, which is attended to. A row's weights add up to 1.

    Args:
        checkpoint: From `Run.subject`, or `"run:DIR/MODEL"`.
        sentence: It may be [unfinished](editing.md#unfinished-sentences), and take up to 128
            positions.
        layers: Names or patterns, such as `"layer2.attention"`. By default all.
        edit: Activations to change on the way, as in `capture`.

    Example:
        >>> import twinlens as tl
        >>> run = tl.load("runs/demo")
        >>> tl.plot_attention(run.subject(run.models[-1]), "(a (b b)").save("attention.png")
    """
    source = as_source(checkpoint, Source(None))
    if kind_of(source) != "checkpoint":
        raise InputError("plot_attention draws a study's checkpoint. Get one from run.subject.")
    if not isinstance(sentence, str) or len(sentence.strip().splitlines()) != 1:
        raise InputError("plot_attention draws one sentence. Give it as a string of one line.")
    # Only these need JAX.
    from twinlens.lab.analysis.open_checkpoints import inputs_for, network_of
    from twinlens.lab.report.attention_chart import attention_chart

    network = network_of(source)
    if not (shown := list(network.info.attention_layers)):
        raise InputError(f"{network.name} has no attention. Choose a Transformer.")
    if layers is not None:
        shown = select(shown, names_of(layers) or [""], f"The attention of {network.name}")
    inputs = inputs_for([network], [sentence])
    if inputs.rows > MOST_POSITIONS:
        raise InputError(
            f"The sentence takes {inputs.rows} positions, and a chart has room for "
            f"{MOST_POSITIONS}. Give its beginning, or take the weights from capture."
        )
    captured = capture(replace(source, value=network), [sentence], edit=edit)
    weights = {name: captured[name] for name in shown}
    return attention_chart(network, inputs.sentences, weights, list(edit or ()))
