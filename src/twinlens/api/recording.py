"""`record`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.api.capturing import subject
from twinlens.api.open_subjects import kind_of, refuse_path_of_no_model
from twinlens.api.provenance import origin
from twinlens.api.shared_steps import check_settings, watching
from twinlens.errors import InputError, ScoreWarning
from twinlens.lens.engine.budget import SAMPLE
from twinlens.lens.notes import condense
from twinlens.lens.pooling import Pool
from twinlens.lens.records.folder import is_record, require_free
from twinlens.lens.records.writing import write_record
from twinlens.lens.source import Shared, as_source
from twinlens.lens.sources.open_models import prepare
from twinlens.support.memory import explaining_lack_of_memory
from twinlens.support.sizes import memory_budget


@explaining_lack_of_memory()
def record(
    model: Any,
    inputs: Any,
    *,
    to: str | PathLike[str],
    generate: bool | int = False,
    column: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    groups: Any = None,
    layers: str | Sequence[str] | None = None,
    pool: Pool | None = None,
    memory: float | str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Path:
    """Run a model once, and keep the run in a folder that then stands in for the model.

    Give the folder to `check` or `compare` as a subject. They then need neither the model nor the
    inputs. It returns the folder. `compare` explains the arguments that are not listed here.

    Args:
        model: A module, a function, `"hf:NAME"`, an ONNX or GGUF file, or a `subject(...)` of one.
        to: The folder. An earlier record there is replaced, whole or not at all.
        layers: Those to keep for every input. By default all are kept, for a sample of the inputs.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kept = tl.record(lambda batch: {"logits": batch[:, :3]}, x, to=folder)
        ...     rounded = lambda batch: {"logits": batch[:, :3].round(2)}
        ...     tl.check(kept, rounded, require="kl_divergence<=1e-4").passed
        True
    """
    check_settings(SAMPLE, seed)
    folder = Path(to).expanduser()
    require_free(folder)
    source = as_source(model, subject(None, layers=layers, pool=pool, encoding=encoding))
    refuse_path_of_no_model(source)
    if is_record(source.value) or kind_of(source) != "model":
        raise InputError(
            "Only a model can be recorded. Saved activations, records and a study's checkpoints "
            "are stored already: pass them to check or compare as they are."
        )
    limit = None if memory is None else memory_budget(memory)
    shared = Shared(inputs, column, labels, groups, seed=seed, generate=generate)
    shared = replace(shared, final_outputs=True, memory=limit).with_files(encoding)
    (prepared,) = prepare({"the model": source}, {"": shared}).values()
    with watching([""], progress=progress) as stages:
        write_record(prepared, folder, origin(source), stages[""]("Recording"))
    for text in condense(prepared.notes.warnings):
        warnings.warn(text, ScoreWarning, stacklevel=3)
    return folder
