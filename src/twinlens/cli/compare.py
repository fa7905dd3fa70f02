"""`twinlens compare`"""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinlens.errors import InputError, unknown
from twinlens.support.terminal import print_paragraphs, print_table, printable

if TYPE_CHECKING:
    from twinlens.api.comparison import Comparison


Names = list[str] | None


def _flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def compare(
    subjects: Annotated[
        list[str],
        typer.Argument(
            metavar="A B [C]...", help="A path, hf:NAME[@REVISION] or run:DIR/MODEL[@STEP]."
        ),
    ],
    measure: Annotated[
        list[str] | None,
        _flag("NAME[:option=value]", "One that `twinlens measures` lists. Repeat for more."),
    ] = None,
    inputs: Annotated[str | None, _flag("PATH", "Texts, a folder of images, or a split.")] = None,
    input_set: Annotated[
        Names, _flag("NAME=PATH", "A named set, in place of --inputs. Repeat for more.")
    ] = None,
    fit_inputs: Annotated[
        str | None, _flag("PATH", "Other inputs, on which stitching is fitted.")
    ] = None,
    column: Annotated[str | None, _flag("NAME", "The texts' column, in CSV or JSON Lines.")] = None,
    labels: Annotated[Names, _flag("[SET=]FILE", "Each example's class.")] = None,
    groups: Annotated[Names, _flag("[SET=]FILE", "Equal for examples of one group.")] = None,
    layers: Annotated[
        list[str] | None, _flag("PATTERN", "Read only these layers. Repeat for more.")
    ] = None,
    pool: Annotated[
        str | None, _flag("HOW", "What a row is: mean, first, last, flatten, positions or words.")
    ] = None,
    prefix: Annotated[str | None, _flag("TEXT", "Put before each text: 'query: '.")] = None,
    outputs: Annotated[
        str | None, _flag("KIND", "What the logits hold: scores, classes or values.")
    ] = None,
    drop_first: Annotated[
        bool | None,
        _flag("", "By default, it is dropped if it dominates.", "--drop-first/--keep-first"),
    ] = None,
    pairs: Annotated[
        str | None, _flag("WHICH", "Which subjects to pair: all, consecutive or within.")
    ] = None,
    against: Annotated[str | None, _flag("SUBJECT", "Compare the others with this one.")] = None,
    components: Annotated[
        str | None, _flag("WHICH", "Which layers to pair: all, matching, or depth.")
    ] = None,
    intervals: Annotated[bool, typer.Option(help="Give 95% intervals.")] = True,
    all_intervals: Annotated[
        bool, _flag("", "Give intervals for measures on rows too.", "--all-intervals")
    ] = False,
    floors: Annotated[bool, typer.Option(help="Give each score with rows shuffled.")] = True,
    permutations: Annotated[int, _flag("N", "Give p-values from N permutations, such as 199.")] = 0,
    kind: Annotated[Names, _flag("[SUBJECT=]KIND", "distances or gram, for a table.")] = None,
    sample: Annotated[int | None, _flag("ROWS", "The most rows for a measure on rows.")] = None,
    memory: Annotated[str | None, _flag("SIZE", "A budget such as 4GB, weights included.")] = None,
    seed: Annotated[int, typer.Option(help="For samples, shuffles and permutations.")] = 0,
    delimiter: Annotated[str | None, _flag("MARK", "Of text files: , ; tab or space.")] = None,
    decimal: Annotated[str | None, _flag("MARK", "Of text files: . or ,")] = None,
    header: Annotated[
        bool | None, _flag("", "Whether text files have one.", "--header/--no-header")
    ] = None,
    encoding: Annotated[str | None, _flag("NAME", "Of text files, if not UTF-8: cp1251.")] = None,
    id_column: Annotated[Names, _flag("NAME", "A table's column that identifies its rows.")] = None,
    ignore_column: Annotated[
        Names, _flag("NAME", "A column to leave out. Repeat for more.")
    ] = None,
    feature_column: Annotated[
        Names, _flag("NAME", "A column to score, though it looks like ids.")
    ] = None,
    trust_code: Annotated[
        bool, _flag("", "Import the network or task that a run folder names.", "--trust-code")
    ] = False,
    out: Annotated[Path | None, _flag("DIR", "Write the tables, figures and page here.")] = None,
    as_json: Annotated[bool, _flag("", "Print the table as JSON.", "--json")] = False,
) -> None:
    """Compare saved activations or models: which layers match, and do they behave alike?

    \b
    Example:
      twinlens compare teacher.npz student.npz --measure procrustes --out report
    """
    import twinlens
    from twinlens.api.comparison import check_folder
    from twinlens.lens.engine.budget import SAMPLE
    from twinlens.support.patterns import natural

    if out:
        check_folder(out := out.expanduser())
    names = _names(subjects)
    saved: dict[str, Any] = {"delimiter": delimiter, "decimal": decimal, "header": header}
    saved |= {
        "prefix": prefix,
        "outputs": outputs,
        "id_column": id_column,
        "ignore_column": ignore_column,
        "feature_column": feature_column,
    }
    kinds = _kinds(kind or [], names, subjects)
    chosen: dict[str, Any] = {"pool": pool, "pairs": pairs, "components": components}
    result = twinlens.compare(
        {
            name: twinlens.subject(
                _trusted(spec) if trust_code else spec, kind=kinds.get(name), **saved
            )
            for name, spec in zip(names, subjects, strict=True)
        },
        measure or None,
        inputs=inputs,
        fit_inputs=fit_inputs,
        column=column,
        encoding=encoding,
        input_sets=_by_set(input_set, "--input-set", bare=True) if input_set else None,
        labels=_column(labels, "--labels", in_sets=bool(input_set)),
        groups=_column(groups, "--groups", in_sets=bool(input_set)),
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
    for name, line in result.readings.items():
        print(printable(f"Read {name}: {line}."), file=sys.stderr)
    for warning in result.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if as_json:
        print(result.table.to_json(orient="records", double_precision=15, indent=2))
    else:
        _summarise(result)
    if out:
        result.save(out)
        print(
            f"\nReport: {printable(str(out / 'report.html'))}", file=sys.stderr if as_json else None
        )
    if result.table["value"].isna().all():
        raise InputError(f"No score is defined: {result.table['note'][0]}.")


def _names(subjects: list[str]) -> list[str]:
    """The end of each subject's path; or all of it, where that is not enough to tell them apart."""
    from twinlens.lens.sources.files.formats import stem_of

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


def _by_set(items: list[str], flag: str, *, bare: bool = False) -> dict[str, str | None]:
    """Each `NAME=PATH`. Saved activations need only the `bare` names."""
    found: dict[str, str | None] = {}
    for item in items:
        name, _, path = item.partition("=")
        if not (path or bare) or name in found:
            raise InputError(f"Write {flag} NAME=PATH once for each set; found {item!r}.")
        found[name] = path or None
    return found


def _trusted(spec: str) -> Any:
    if not spec.startswith("run:"):
        return spec
    from twinlens.lab.analysis.open_checkpoints import named_checkpoint

    return named_checkpoint(spec, trust_code=True)


def _kinds(items: list[str], names: list[str], subjects: list[str]) -> dict[str, Any]:
    """`KIND` is for all the subjects, and `SUBJECT=KIND` for one, by its name or its path."""
    kinds: dict[str, str] = {}
    for item in sorted(items, key=lambda item: "=" in item):
        whose, _, kind = item.rpartition("=")
        if whose and whose not in (*names, *subjects):
            raise unknown("subject in --kind:", whose, names)
        own = zip(names, subjects, strict=True)
        kinds |= {name: kind for name, spec in own if whose in ("", name, spec)}
    return kinds


def _column(items: Names, flag: str, *, in_sets: bool) -> Any:
    if not items:
        return None
    return _by_set(items, flag) if in_sets else items[-1]


def _summarise(result: "Comparison") -> None:
    from twinlens.lens.report.matches import MOST_LISTED, best_matches

    print_paragraphs(result.summary.split("\n"))
    matches = best_matches(result.table, result._measures)
    if len(matches):
        print()
        print_table(list(matches.columns), matches.head(MOST_LISTED).itertuples(index=False))
        if len(matches) > MOST_LISTED:
            print(f"... and {len(matches) - MOST_LISTED:,} more: use --out or --json.")
