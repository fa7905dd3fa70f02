"""From what a user passes to subjects, and `capture`, which hands their activations back."""

import sys
from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError
from twinlens.sources.alignment import align
from twinlens.sources.arrays import Arrays, Captured
from twinlens.subject import Inputs, Subject


def _is_checkpoint(value: Any) -> bool:
    lab = sys.modules.get("twinlens.study.network")  # so that comparing arrays never imports JAX
    return lab is not None and isinstance(value, lab.Network)


def gather(
    given: Mapping[Any, Any], inputs: Any, labels: Any, groups: Any
) -> tuple[Mapping[str, Subject], Inputs, list[str]]:
    """The subjects by name, the rows that they share, and any warnings about lining those up."""
    named = {str(name): value for name, value in given.items()}
    if not any(map(_is_checkpoint, named.values())):
        if inputs is not None:
            raise InputError(
                "These subjects are arrays, which have no use for inputs. Leave it out."
            )
        arrays = {name: Arrays(name, value) for name, value in named.items()}
        return arrays, *align(arrays, labels, groups)

    from twinlens.study.network import inputs_for

    if not all(map(_is_checkpoint, named.values())):
        raise InputError(
            "To compare a checkpoint with arrays, pass capture(checkpoint, sentences)."
        )
    if labels is not None or groups is not None:
        raise InputError("Sentences bring their own labels and groups. Leave those out.")
    return named, inputs_for(list(named.values()), inputs), []


def capture(subject: Any, inputs: Any) -> Captured:
    """A checkpoint's activations on sentences, as a mapping of arrays that `compare` accepts.

    A sentence of n brackets gives n + 1 rows, one for each token to be predicted. Activations are
    rows × features, `logits` is rows × closers, and `layerN.attention` is rows × heads × positions
    in the row's own sentence. The result's `groups` gives each row's sentence, `scored` marks the
    rows that predict a closer, and `labels` gives that closer's type.
    """
    if not _is_checkpoint(subject):
        raise InputError("capture takes a checkpoint, such as load(folder).subject(name).")
    from twinlens.study.capture import capture_network

    return capture_network(subject, inputs)
