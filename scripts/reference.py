"""docs/api.md and docs/commands.md, from the docstrings and the help. `make docs` writes them.

They are stored as Markdown, so that they can be read without building the site.
"""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import typer
from typer.testing import CliRunner

import twinlens as tl
from twinlens.cli import app

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Written by `make docs`. Change the docstrings, not this page. -->"
FIRST = [
    "compare",
    "Comparison",
    "check",
    "Check",
    "Checks",
    "record",
    "score",
    "subject",
    "capture",
    "plot_attention",
    "link",
    "Link",
    "load",
    "Run",
]


def signature(name, function):
    """Without the annotations, which name private types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    listed = str(inspect.Signature(bare))[1:-1]
    if len(name + listed) > 78:
        listed = f"\n{textwrap.indent(textwrap.fill(listed, 76), '    ')}\n"
    return f"```text\n{name}({listed})\n```"


def table(title, body):
    entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
    rows = [f"| `{names.replace(', ', '`, `')}` | {text} |" for names, text in entries]
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *rows])


def example(body):
    parts = body.split("\n\n")
    return "\n\n".join(f"```pycon\n{part}\n```" if part[:3] == ">>>" else part for part in parts)


def described(thing):
    """A docstring as Markdown."""
    prose, *sections = re.split(r"^(Args|Attributes|Example):\n", inspect.getdoc(thing), flags=re.M)
    parts = [prose.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        heading = {"Args": "Argument", "Attributes": "Attribute"}.get(title)
        parts.append(table(heading, body) if heading else example(body))
    return parts


def entry(name):
    thing = getattr(tl, name)
    yield f"## `{name}`"
    if not inspect.isclass(thing):
        yield signature(f"twinlens.{name}", thing)
    yield from described(thing)
    for own, member in vars(thing).items() if inspect.isclass(thing) else ():
        is_method = inspect.isfunction(member)
        is_member = is_method or isinstance(member, property | cached_property)
        if own[0] != "_" and is_member and member.__doc__:
            yield f"### `{name}.{own}`"
            if is_method:
                yield signature(own, member)
            yield from described(member)


def api():
    yield "# Python reference"
    yield MARK
    yield (
        "These are the [public](interface.md) names. The tests run every example; `runs/demo` is "
        "the folder\nthat `make demo` writes."
    )
    for name in dict.fromkeys([*FIRST, *sorted(tl.__all__, reverse=True)]):
        yield from entry(name)


def command_names(command, words=()):
    """Such as `("dyck", "check")`."""
    if not hasattr(command, "commands"):
        yield words
    for name, each in getattr(command, "commands", {}).items():
        yield from command_names(each, (*words, name))


def commands():
    yield "# Command reference"
    yield MARK
    yield "This is each command's `--help`. [Public interface](interface.md) has the exit statuses."
    for words in [(), *command_names(typer.main.get_command(app))]:
        shown = CliRunner().invoke(app, [*words, "--help"], prog_name="twinlens", terminal_width=84)
        yield f"## `{' '.join(['twinlens', *words])}`"
        yield f"```text\n{shown.output.strip()}\n```"


def pages():
    return {DOCS / f"{parts.__name__}.md": "\n\n".join(parts()) + "\n" for parts in (api, commands)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
