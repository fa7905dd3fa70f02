"""`twinlens dyck`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from twinlens.errors import InputError

app = typer.Typer(no_args_is_help=True, help="Make and check files of balanced brackets.")


@app.command()
def sample(
    types: Annotated[int, typer.Option(min=1, help="Kinds of bracket.")],
    depth: Annotated[int, typer.Option(min=1, help="The deepest nesting allowed.")],
    count: Annotated[int, typer.Option(min=1, help="Sentences to print.")],
    max_length: Annotated[int, typer.Option(min=4, help="Tokens, with start and end.")] = 512,
    seed: Annotated[int, typer.Option(min=0, help="For the draws.")] = 0,
) -> None:
    """Print sentences drawn as a study's training set is.

    \b
    Example:
      twinlens dyck sample --types 8 --depth 5 --count 100 > sentences.txt
    """
    from twinlens.lab.tasks.dyck import sampling, text
    from twinlens.lab.tasks.dyck.language import MAX_TYPES
    from twinlens.lab.tasks.outline import MAX_LENGTH
    from twinlens.support.randomness import stream

    for flag, value, limit in (("types", types, MAX_TYPES), ("max-length", max_length, MAX_LENGTH)):
        if value > limit:
            raise InputError(f"--{flag} is {value:,}, and the limit is {limit:,}. Lower it.")
    rng = stream("data train", seed)
    for piece in sampling.sample(rng, count, types=types, max_depth=depth, max_length=max_length):
        print(*text.to_lines(piece), sep="\n")


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="One sentence a line: (a (b b) a) END")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="If not UTF-8.")] = None,
) -> None:
    """Check that every line of a file is balanced, and count what it holds.

    \b
    Example:
      twinlens dyck check sentences.txt
    """
    import numpy as np

    from twinlens.lab.tasks.dyck import text
    from twinlens.lab.tasks.dyck.accuracy import MIN_DISTANCE
    from twinlens.lab.tasks.dyck.language import partners
    from twinlens.support.text import TextFile

    sentences = text.read(TextFile(file, encoding))
    reach = np.arange(len(sentences.brackets)) - partners(sentences.opens)
    counts = {
        "sentences": len(sentences),
        "brackets": len(sentences.brackets),
        "longest": int(sentences.lengths.max()),
        "deepest": int(sentences.deepest.max()),
        "types": len(np.unique(sentences.types)),
    }
    if as_json:
        print(json.dumps(counts))
        return
    counts[f"closers at distance {MIN_DISTANCE} or more"] = int(np.sum(reach >= MIN_DISTANCE))
    for name, value in counts.items():
        print(f"{name.capitalize()}: {value:,}")
