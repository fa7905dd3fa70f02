"""`twinlens measures`"""

import json
from typing import Annotated

import typer

from twinlens.support.terminal import print_table


def measures(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Only these. Name your own as module.function."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each declaration whole.")] = False,
) -> None:
    """List the measures of similarity.

    \b
    Example:
      twinlens measures cka mutual_knn
    """
    from twinlens.lens.measures.choice import choose_all
    from twinlens.lens.measures.registry import REGISTRY

    chosen = [choice.measure for choice in choose_all(names or list(REGISTRY))]
    if as_json:
        print(json.dumps([measure.describe() for measure in chosen], indent=2, default=repr))
        return
    print_table(
        ["Measure", "Needs", "Alike is", "What it is"],
        (
            [
                measure.name,
                f"{measure.needs}, labels" if measure.needs_labels else measure.needs,
                "low" if measure.direction == "distance" else "high",
                measure.summary
                + "".join(f" [{name}={o.default}]" for name, o in measure.options.items()),
            ]
            for measure in chosen
        ),
    )
