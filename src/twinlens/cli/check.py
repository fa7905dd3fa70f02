"""`twinlens check`"""

import json
from typing import Annotated, Any

import typer

from twinlens.cli import options
from twinlens.cli.options import Names, flag
from twinlens.support.terminal import print_paragraphs

NOT_PASSED = 3


def check(
    reference: Annotated[str, typer.Argument(help=f"The model as it was. {options.SUBJECT}")],
    candidate: Annotated[str, typer.Argument(help="Its changed copy.")],
    inputs: options.Inputs = None,
    require: Annotated[
        Names, flag("'MEASURE<=X'", "Or 'MEASURE>=X'. Repeat for more. If one fails, exit with 3.")
    ] = None,
    corpus: Annotated[
        str | None, flag("PATH", "Documents, for which the inputs are queries.")
    ] = None,
    generate: options.Generate = False,
    max_new_tokens: options.NewTokens = None,
    input_set: options.InputSets = None,
    column: options.Column = None,
    labels: options.Labels = None,
    groups: options.Groups = None,
    layers: options.Layers = None,
    pool: options.Pool = None,
    prefix: options.Prefix = None,
    corpus_prefix: Annotated[Names, flag("[SUBJECT=]TEXT", "Put before each document.")] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    outputs: options.Outputs = None,
    drop_first: options.DropFirst = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    encoding: options.Encoding = None,
    out: options.Out = None,
    as_json: Annotated[
        bool, flag("", "Print the verdict and the tables as JSON.", "--json")
    ] = False,
) -> None:
    """Is a changed model still the same model, and if not, where did it break?

    In an option, SUBJECT is reference or candidate.

    \b
    Example:
      twinlens check hf:my/model q4.gguf --inputs texts.txt --require 'kl_divergence<=0.05'
    """
    import twinlens
    from twinlens.api.comparison import check_folder

    if out:
        check_folder(out.expanduser())
    specs = {"reference": reference, "candidate": candidate}
    own = options.by_subject(
        list(specs),
        list(specs.values()),
        prefix=prefix,
        corpus_prefix=corpus_prefix,
        dtype=dtype,
        device=device,
        batch_size=batch_size,
        outputs=[outputs] if outputs else None,
    )
    chosen: dict[str, Any] = {"pool": pool} | options.by_set(input_set, labels, groups)
    result = twinlens.check(
        twinlens.subject(reference, **own["reference"]),
        twinlens.subject(candidate, **own["candidate"]),
        inputs,
        require=require or (),
        corpus=corpus,
        generate=max_new_tokens or generate,
        column=column,
        encoding=encoding,
        layers=layers or None,
        drop_first=drop_first,
        memory=memory,
        seed=seed,
        progress=True,
        **chosen,
    )
    options.print_caveats(result)
    if as_json:
        found = {"passed": result.passed, "culprit": result.culprit, "summary": result.summary}
        for name in ("requirements", "first_predictions", "table"):
            table = getattr(result, name)
            found[name] = json.loads(table.to_json(orient="records", double_precision=15))
        print(json.dumps(found, indent=2))
    else:
        print_paragraphs(result.summary.split("\n"))
    options.save(result, out, as_json=as_json)
    if result.passed is False:
        raise typer.Exit(NOT_PASSED)
