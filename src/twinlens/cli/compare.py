"""`twinlens compare`"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinlens.cli import options
from twinlens.cli.options import Names, flag
from twinlens.errors import InputError
from twinlens.support.terminal import print_paragraphs, print_table

if TYPE_CHECKING:
    from twinlens.api.comparison import Comparison


def compare(
    subjects: Annotated[
        list[str],
        typer.Argument(metavar="A B [C]...", help=options.SUBJECT),
    ],
    measure: Annotated[
        list[str] | None,
        flag("NAME[:option=value]", "A measure that `twinlens measures` lists. Repeat for more."),
    ] = None,
    inputs: options.Inputs = None,
    input_set: options.InputSets = None,
    fit_inputs: Annotated[
        str | None, flag("PATH", "Other inputs, on which stitching is fitted.")
    ] = None,
    column: options.Column = None,
    generate: options.Generate = False,
    max_new_tokens: options.NewTokens = None,
    labels: options.Labels = None,
    groups: options.Groups = None,
    by: options.By = None,
    cuts: options.Cuts = None,
    checkpoints: Annotated[
        str | None, flag("FILE", "A CSV table of each subject's seed and step.")
    ] = None,
    layers: options.Layers = None,
    pool: options.Pool = None,
    prefix: options.Prefix = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    cache_type: options.CacheType = None,
    batch_size: options.BatchSize = None,
    outputs: options.Outputs = None,
    drop_first: options.DropFirst = None,
    pairs: Annotated[
        str | None, flag("WHICH", "Which subjects to pair: all, consecutive or within.")
    ] = None,
    against: Annotated[str | None, flag("SUBJECT", "Compare the others with this one.")] = None,
    components: Annotated[
        str | None, flag("WHICH", "Which layers to pair: all, matching, or depth.")
    ] = None,
    intervals: Annotated[bool, typer.Option(help="Give 95% intervals.")] = True,
    all_intervals: Annotated[
        bool, flag("", "Give intervals for the slower measures too.", "--all-intervals")
    ] = False,
    floors: Annotated[
        bool,
        typer.Option(
            help="Give each score's shuffled baseline, as by default.", show_default=False
        ),
    ] = True,
    permutations: Annotated[int, flag("N", "Give p-values from N permutations, such as 199.")] = 0,
    kind: Annotated[
        Names, flag("[SUBJECT=]KIND", "What a square table holds: distances or gram.")
    ] = None,
    sample: Annotated[
        int | None, flag("ROWS", "The most rows given to a measure that samples them.")
    ] = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    delimiter: Annotated[
        str | None, flag("MARK", "The delimiter of text files: , ; tab or space.")
    ] = None,
    decimal: Annotated[str | None, flag("MARK", "The decimal mark of text files: . or ,")] = None,
    header: Annotated[
        bool | None, flag("", "Whether text files have a header row.", "--header/--no-header")
    ] = None,
    encoding: options.Encoding = None,
    id_column: Annotated[Names, flag("NAME", "A table's column that identifies its rows.")] = None,
    ignore_column: Annotated[Names, flag("NAME", "A column to leave out. Repeat for more.")] = None,
    feature_column: Annotated[
        Names, flag("NAME", "A column to score, though it looks like ids.")
    ] = None,
    trust_code: Annotated[
        bool, flag("", "Import the network or task that a run folder names.", "--trust-code")
    ] = False,
    out: options.Out = None,
    as_json: Annotated[bool, flag("", "Print the table as JSON.", "--json")] = False,
) -> None:
    """Compare saved activations or models: which layers match, and do they behave alike?

    \b
    Example:
      twinlens compare teacher.npz student.npz --measure procrustes --out report
    """
    import pandas as pd

    import twinlens
    from twinlens.api.comparison import check_folder
    from twinlens.lens.engine.budget import SAMPLE
    from twinlens.support.patterns import natural

    if out:
        check_folder(out := out.expanduser())
    names = _names(subjects)
    saved: dict[str, Any] = {"delimiter": delimiter, "decimal": decimal, "header": header}
    saved |= {
        "outputs": outputs,
        "id_column": id_column,
        "ignore_column": ignore_column,
        "feature_column": feature_column,
    }
    own = options.by_subject(
        names,
        subjects,
        kind=kind,
        prefix=prefix,
        dtype=dtype,
        device=device,
        cache_type=cache_type,
        batch_size=batch_size,
    )
    chosen: dict[str, Any] = {"pool": pool, "pairs": pairs, "components": components}
    chosen |= options.by_set(input_set, labels, groups) | options.by_level(by, cuts, input_set)
    result = twinlens.compare(
        {
            name: twinlens.subject(_trusted(spec) if trust_code else spec, **own[name], **saved)
            for name, spec in zip(names, subjects, strict=True)
        },
        measure or None,
        inputs=inputs,
        fit_inputs=fit_inputs,
        checkpoints=checkpoints,
        column=column,
        encoding=encoding,
        generate=max_new_tokens or generate,
        layers=layers or None,
        drop_first=drop_first,
        against=names[subjects.index(against)] if against in subjects else against,
        intervals="all" if all_intervals else intervals,
        floors=floors,
        permutations=permutations,
        sample=SAMPLE if sample is None else sample,
        memory=memory,
        seed=seed,
        progress=True,
        **chosen,
    )
    as_a_shell_sorts = subjects == sorted(subjects) and subjects != sorted(subjects, key=natural)
    if pairs == "consecutive" and as_a_shell_sorts:
        result.warnings.append(
            "The subjects are in the order that a shell sorts them, with 1000 before 200, and were "
            "paired in that order. List them in the order of training."
        )
    options.print_caveats(result)
    if as_json:
        rows = result.table
        if len(result.breakdown):
            rows = pd.concat([rows.assign(by="", level=""), result.breakdown])
        print(rows.to_json(orient="records", double_precision=15, indent=2))
    else:
        _summarise(result)
    options.save(result, out, as_json=as_json)
    if result.table["value"].isna().all():
        raise InputError(f"No score is defined: {result.table['note'][0]}.")


def _names(subjects: list[str]) -> list[str]:
    """The end of each subject's path; or all of it, where that is not enough to tell them apart."""
    from twinlens.lens.io.formats import stem_of

    paths = [Path(spec.removeprefix("hf:").removeprefix("run:")) for spec in subjects]
    short = [stem_of(path) if path.is_file() else path.name for path in paths]
    names = [
        s if s and short.count(s) == 1 else spec for s, spec in zip(short, subjects, strict=True)
    ]
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            names[index] += f" ({seen[name]})"
    return names


def _trusted(spec: str) -> Any:
    if not spec.startswith("run:"):
        return spec
    from twinlens.lab.analysis.open_checkpoints import named_checkpoint

    return named_checkpoint(spec, trust_code=True)


def _summarise(result: "Comparison") -> None:
    from twinlens.lens.report.matches import MOST_LISTED, best_matches

    print_paragraphs(result.summary.split("\n"))
    matches = best_matches(result.table, result._measures)
    if len(matches):
        print()
        print_table(list(matches.columns), matches.head(MOST_LISTED).itertuples(index=False))
        if len(matches) > MOST_LISTED:
            print(f"... and {len(matches) - MOST_LISTED:,} more: use --out or --json.")
    options.print_levels(result)
