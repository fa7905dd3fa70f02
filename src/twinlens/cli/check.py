"""`twinlens check`"""

import json
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinlens.cli import options
from twinlens.cli.compare import _names
from twinlens.cli.options import Names, flag
from twinlens.errors import InputError
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.support.terminal import print_paragraphs, print_table

if TYPE_CHECKING:
    import pandas as pd

    from twinlens import Check, Checks

NOT_PASSED = 3


def check(
    reference: Annotated[str, typer.Argument(help=f"The original model. {options.SUBJECT}")],
    candidates: Annotated[
        list[str],
        typer.Argument(
            metavar="CANDIDATE...",
            help="The changed model, or several to be ranked. NAME=PATH names one.",
        ),
    ],
    inputs: options.Inputs = None,
    require: Annotated[
        Names,
        flag(
            "'MEASURE<=X'",
            "A limit on a score, or 'MEASURE>=X'. Repeat for more. Exit with 3 if one is not met.",
        ),
    ] = None,
    allow: Annotated[
        Names, flag("NAME", "Accept a deliberate difference, such as stop_tokens. Repeat for more.")
    ] = None,
    attribute: Annotated[
        bool | None,
        typer.Option(
            "--attribute/--no-attribute",
            help="Find which blocks and matrices cause the divergence. By default, on failure.",
            show_default=False,
        ),
    ] = None,
    attribute_tokens: Annotated[
        int | None, flag("N", "How many tokens attribution uses; by default 1,024.")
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
    by: options.By = None,
    cuts: options.Cuts = None,
    layers: options.Layers = None,
    pool: options.Pool = None,
    prefix: options.Prefix = None,
    corpus_prefix: Annotated[
        Names, flag("[SUBJECT=]TEXT", "Text to put before each document.")
    ] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    cache_type: options.CacheType = None,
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

    In an option, SUBJECT is reference, candidate (which is all of them), or a candidate's name.

    \b
    Example:
      twinlens check hf:my/model q4.gguf --inputs texts.txt --require 'kl_divergence<=0.05'
    """
    import twinlens
    from twinlens.api import checks_result, comparison

    specs = _by_name(candidates)
    ranked = list(specs) != [CANDIDATE]
    if out:
        (checks_result if ranked else comparison).check_folder(out.expanduser())
    given = {"prefix": prefix, "corpus_prefix": corpus_prefix, "dtype": dtype, "device": device}
    given |= {"cache_type": cache_type, "batch_size": batch_size}
    given |= {"outputs": [outputs] if outputs else None}
    own = options.by_subject(
        [REFERENCE, *specs],
        [reference, *specs.values()],
        **{option: _for_each(items, specs) for option, items in given.items()},
    )
    subjects = {name: twinlens.subject(spec, **own[name]) for name, spec in specs.items()}
    chosen: dict[str, Any] = {"pool": pool} | options.by_set(input_set, labels, groups)
    chosen |= options.by_level(by, cuts, input_set)
    result = twinlens.check(
        twinlens.subject(reference, **own[REFERENCE]),
        subjects if ranked else subjects[CANDIDATE],
        inputs,
        require=require or (),
        allow=allow or (),
        attribute=attribute if attribute_tokens is None else attribute_tokens,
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
        print(json.dumps(_ranking_as_json(result) if ranked else _as_json(result), indent=2))
    else:
        print_paragraphs(result.summary.split("\n"))
        if ranked:
            print()
            table = result._account.table()
            print_table(list(table.columns), table.itertuples(index=False))
    options.save(result, out, as_json=as_json)
    if result.passed is False:
        raise typer.Exit(NOT_PASSED)


def _by_name(arguments: list[str]) -> dict[str, str]:
    """Each candidate's path. One alone with no name of its own is called `candidate`."""
    pairs = [_name_and_path(argument) for argument in arguments]
    if len(pairs) == 1 and not pairs[0][0]:
        return {CANDIDATE: arguments[0]}
    given = [name for name, _ in pairs if name]
    taken = [REFERENCE, CANDIDATE, *given]
    if twice := [name for name in given if taken.count(name) > 1]:
        raise InputError(
            f"The name {twice[0]!r} is taken. Give each candidate its own, other than reference "
            "and candidate."
        )
    made = iter(_names([*taken, *(path for name, path in pairs if not name)])[len(taken) :])
    return {name or next(made): path for name, path in pairs}


def _name_and_path(argument: str) -> tuple[str, str]:
    """A path may have `=` in it too, as `runs/lr=0.1` does."""
    found = re.fullmatch(r"(?s)([^=/:\\]+)=(.+)", argument)
    is_path = os.path.exists(argument)  # noqa: PTH110 - unlike pathlib, this never raises
    return (found[1], found[2]) if found and not is_path else ("", argument)


def _for_each(items: Names, candidates: Iterable[str]) -> list[str]:
    """With `candidate=VALUE` written out for each of them, before whatever is said of only one."""
    lead = f"{CANDIDATE}="
    of_all = [item.removeprefix(lead) for item in items or () if item.startswith(lead)]
    others = [item for item in items or () if not item.startswith(lead)]
    return [*(f"{name}={value}" for value in of_all for name in candidates), *others]


def _records(table: "pd.DataFrame") -> Any:
    return json.loads(table.to_json(orient="records", double_precision=15))


def _as_json(result: "Check") -> dict[str, Any]:
    found: dict[str, Any] = {
        "passed": result.passed,
        "culprit": result.culprit,
        "advice": result.advice,
        "provenance": result.provenance,
    }
    found["summary"] = result.summary
    tables = (
        "parity",
        "requirements",
        "first_predictions",
        "accuracy",
        "probability_changes",
        "attribution",
        "table",
        "breakdown",
    )
    return found | {name: _records(getattr(result, name)) for name in tables}


def _ranking_as_json(result: "Checks") -> dict[str, Any]:
    return {
        "passed": result.passed,
        "smallest_passing": result.smallest_passing,
        "summary": result.summary,
        "ranking": _records(result.ranking),
        "candidates": {name: _as_json(each) for name, each in result.items()},
    }
