"""The options that `compare` and `check` share, and the printing that they share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinlens.errors import InputError, unknown
from twinlens.support.terminal import print_table, printable

if TYPE_CHECKING:
    from twinlens.api.comparison import Comparison

Names = list[str] | None
SUBJECT = "A path, a record, hf:NAME[/FILE][@REVISION] or run:DIR/MODEL[@STEP]."


def flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Inputs = Annotated[
    str | None,
    flag(
        "PATH", "What to run the models on: texts, chats, a folder of images, or a study's split."
    ),
]
InputSets = Annotated[
    Names, flag("NAME=PATH", "A named set of inputs, in place of --inputs. Repeat for more.")
]
Column = Annotated[
    str | None, flag("NAME", "The column of a CSV or JSON Lines file that holds the texts.")
]
Generate = Annotated[
    bool,
    flag("", "Have the first model reply to each prompt, and score the replies.", "--generate"),
]
NewTokens = Annotated[
    int | None, flag("N", "The most tokens in a generated reply; by default 128.")
]
Labels = Annotated[Names, flag("[SET=]FILE", "A file with each example's true class.")]
Groups = Annotated[
    Names,
    flag("[SET=]FILE", "A file with each example's group, where examples are not independent."),
]
By = Annotated[
    Names,
    flag("[SET=]WHAT", "Break the scores down by a column, a file of values, position or label."),
]
Cuts = Annotated[Names, flag("[WHAT=]X,Y", "Where the levels of --by begin, such as 2,10.")]
Layers = Annotated[Names, flag("PATTERN", "Read only these layers. Repeat for more.")]
Pool = Annotated[
    str | None,
    flag("HOW", "How to pool over positions: mean, first, last, flatten, positions or words."),
]
Prefix = Annotated[
    Names, flag("[SUBJECT=]TEXT", "Text to put before each input, such as 'query: '.")
]
Dtype = Annotated[
    Names, flag("[SUBJECT=]TYPE", "The precision to run in, such as bfloat16; by default float32.")
]
Device = Annotated[Names, flag("[SUBJECT=]NAME", "The device to run on, such as cpu or cuda:1.")]
CacheType = Annotated[
    Names, flag("[SUBJECT=]TYPE", "The type of a GGUF's KV cache, such as q8_0; by default f16.")
]
BatchSize = Annotated[Names, flag("[SUBJECT=]N", "The most examples in one batch.")]
Outputs = Annotated[str | None, flag("KIND", "What the logits hold: scores, classes or values.")]
DropFirst = Annotated[
    bool | None,
    flag(
        "",
        "Whether to leave out each text's first token. By default it is left out if its "
        "activations dominate.",
        "--drop-first/--keep-first",
    ),
]
Memory = Annotated[str | None, flag("SIZE", "A memory budget such as 4GB, weights included.")]
Seed = Annotated[int, typer.Option(help="The seed of samples, shuffles and permutations.")]
Encoding = Annotated[
    str | None, flag("NAME", "The encoding of text files, such as cp1251; by default UTF-8.")
]
Out = Annotated[Path | None, flag("DIR", "Write the tables, figures and page here.")]


def by_subject(
    names: Sequence[str], specs: Sequence[str], **given: Names
) -> dict[str, dict[str, Any]]:
    """Each subject's options. `VALUE` is for all of them, and `SUBJECT=VALUE` for one, by its name
    or its path."""
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for option, items in given.items():
        for item in sorted(items or (), key=lambda item: "=" in item):
            whose = next((x for x in (*names, *specs) if item.startswith(f"{x}=")), "")
            if not whose and "=" in item and not option.endswith("prefix"):
                where = f"subject in --{option.replace('_', '-')}:"
                raise unknown(where, item.rpartition("=")[0], names)
            text = item.removeprefix(f"{whose}=") if whose else item
            value = int(text) if option == "batch_size" and text.isdecimal() else text
            for name, spec in zip(names, specs, strict=True):
                if whose in ("", name, spec):
                    found[name][option] = value
    return found


def by_set(input_sets: Names, labels: Names, groups: Names) -> dict[str, Any]:
    """Those three keywords. Saved activations need only the sets' bare names."""
    found: dict[str, Any] = {}
    for keyword, items in {"labels": labels, "groups": groups}.items():
        if items:
            found[keyword] = _named(items, f"--{keyword}") if input_sets else items[-1]
    return found | {"input_sets": _named(input_sets, "--input-set") if input_sets else None}


def by_level(by: Names, cuts: Names, input_sets: Names) -> dict[str, Any]:
    """Those two keywords. `SET=WHAT` is for one set of inputs, and `WHAT` for all of them."""
    sets = list(_named(input_sets or [], "--input-set"))
    own: dict[str, list[str]] = {name: [] for name in sets}
    for item in by or ():
        whose, _, what = item.partition("=")
        for name in [whose] if what and whose in sets else sets:
            own[name].append(what if what and whose in sets else item)
    differ = any(items != by for items in own.values())
    chosen = {name: items for name, items in own.items() if items} if differ else by
    numbers = {}
    for item in cuts or ():
        name, _, listed = item.rpartition("=")
        if name in numbers or (not name and len(cuts or ()) > 1):
            raise InputError("Write --cuts WHAT=X,Y once for each thing that is to be cut.")
        numbers[name] = listed.split(",")
    return {"by": chosen or None, "cuts": numbers.get("", numbers or None)}


def _named(items: list[str], option: str) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for item in items:
        name, _, path = item.partition("=")
        if not (path or option == "--input-set") or name in found:
            raise InputError(f"Write {option} NAME=PATH once for each set; found {item!r}.")
        found[name] = path or None
    return found


def print_caveats(result: "Comparison") -> None:
    for name, line in result.readings.items():
        print(printable(f"Read {name}: {line}."), file=sys.stderr)
    for warning in result.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def print_levels(result: "Comparison") -> None:
    from twinlens.lens.report.breakdown_summary import listed_levels
    from twinlens.lens.report.matches import MOST_LISTED

    if len(levels := listed_levels(result.table, result.breakdown, result._measures)):
        print()
        print_table(list(levels.columns), levels.head(MOST_LISTED).itertuples(index=False))
        if len(levels) > MOST_LISTED:
            print(f"... and {len(levels) - MOST_LISTED:,} more: use --out or --json.")


def save(result: "Comparison", out: Path | None, *, as_json: bool) -> None:
    if out:
        result.save(out)
        report = printable(str(out.expanduser() / "report.html"))
        print(f"\nReport: {report}", file=sys.stderr if as_json else None)
