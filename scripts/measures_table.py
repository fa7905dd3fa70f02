"""The reference table of docs/measures.md, from the declarations. `make docs` writes it there."""

from pathlib import Path

from twinlens.lens.measures.registry import REGISTRY

DECLARED = {name: measure for name, measure in REGISTRY.items() if measure.built_in}
PAGE = Path(__file__).parents[1] / "docs" / "measures.md"
MARK = "<!-- The rest is written by `make docs`. -->\n"


def row(measure):
    ends = " to ".join(f"{end:.3g}".replace("inf", "∞") for end in measure.range)
    options = ", ".join(f"`{name}={option.default}`" for name, option in measure.options.items())
    definition = measure.summary.replace("|", "\\|") + " Not symmetric." * (not measure.symmetric)
    cells = [
        f"`{measure.name}`",
        definition + f" Options: {options}." * bool(options),
        measure.needs + ", labels" * measure.needs_labels,
        ends + "; low is alike" * (measure.direction == "distance"),
        ", ".join(measure.invariant_to),
        measure.source,
    ]
    return f"| {' | '.join(cells)} |\n"


def page():
    head = (
        "\n| Measure | Definition | Needs | Range | Unchanged by | Source |\n" + "|---" * 6 + "|\n"
    )
    return PAGE.read_text().partition(MARK)[0] + MARK + head + "".join(map(row, DECLARED.values()))


if __name__ == "__main__":
    PAGE.write_text(page())
