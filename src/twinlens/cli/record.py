"""`twinlens record`"""

import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from twinlens.cli import options
from twinlens.cli.options import Names, flag
from twinlens.support.terminal import printable


def record(
    model: Annotated[str, typer.Argument(help="A path, or hf:NAME[/FILE][@REVISION].")],
    inputs: Annotated[str, flag("PATH", "Texts, chats, or a folder of images.")],
    out: Annotated[Path, flag("DIR", "Write the record here.")],
    generate: options.Generate = False,
    max_new_tokens: options.NewTokens = None,
    column: options.Column = None,
    labels: Annotated[str | None, flag("FILE", "A file with each example's true class.")] = None,
    groups: Annotated[
        str | None,
        flag("FILE", "A file with each example's group, where examples are not independent."),
    ] = None,
    layers: Annotated[
        Names, flag("PATTERN", "Keep these layers for every input. Repeat for more.")
    ] = None,
    pool: options.Pool = None,
    prefix: Annotated[
        str | None, flag("TEXT", "Text to put before each input, such as 'query: '.")
    ] = None,
    dtype: Annotated[
        str | None, flag("TYPE", "The precision to run in, such as bfloat16; by default float32.")
    ] = None,
    device: Annotated[
        str | None, flag("NAME", "The device to run on, such as cpu or cuda:1.")
    ] = None,
    cache_type: Annotated[
        str | None, flag("TYPE", "The type of a GGUF's KV cache, such as q8_0; by default f16.")
    ] = None,
    batch_size: Annotated[int | None, flag("N", "The most examples in one batch.")] = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    encoding: options.Encoding = None,
) -> None:
    """Run a reference model once, and keep the run for later checks.

    \b
    Example:
      twinlens record hf:my/model --inputs texts.txt --out reference
      twinlens check reference q4.gguf --require 'kl_divergence<=0.05'
    """
    import twinlens
    from twinlens.support.manifest import read_manifest
    from twinlens.support.sizes import in_bytes

    chosen: dict[str, Any] = {"pool": pool}
    own: dict[str, Any] = {"dtype": dtype, "device": device, "cache_type": cache_type}
    with warnings.catch_warnings(
        record=True, action="always", category=twinlens.ScoreWarning
    ) as seen:
        folder = twinlens.record(
            twinlens.subject(model, prefix=prefix, batch_size=batch_size, **own),
            inputs,
            to=out,
            generate=max_new_tokens or generate,
            column=column,
            encoding=encoding,
            labels=labels,
            groups=groups,
            layers=layers or None,
            memory=memory,
            seed=seed,
            progress=True,
            **chosen,
        )
    for warning in seen:
        print(f"Warning: {printable(str(warning.message))}", file=sys.stderr)
    size = sum((folder / name).stat().st_size for name in read_manifest(folder)["files"])
    command = shlex.join(["twinlens", "check", str(folder), "CANDIDATE"])
    print(printable(f"Recorded {in_bytes(size)}. Check a model against it with: {command}"))
