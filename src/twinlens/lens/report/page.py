"""Writing a report: each figure as SVG, PNG and PDF, and one page that works offline."""

import json
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import altair as alt
import jinja2
import pandas as pd
import vl_convert

from twinlens.lens.report.digits import number
from twinlens.lens.report.style import DARK, Figure, records
from twinlens.lens.report.terms import used_in
from twinlens.support.files import write_whole
from twinlens.support.terminal import printable

FORMATS = ("svg", "png", "pdf")
_VEGA_LITE = ".".join(alt.SCHEMA_VERSION.lstrip("v").split(".")[:2])

Verdict = Literal["passed", "failed", "unsettled"]


@dataclass(frozen=True)
class Paragraph:
    """One labelled part of the account of what was done."""

    label: str
    text: str
    example: str = ""
    """Shown under the text in monospace, with its spaces and line breaks."""


@dataclass(frozen=True)
class FigureLink:
    """A table's cell that leads to a figure. It is plain text if the page lacks that figure."""

    text: str
    figure: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class PageLink:
    """A table's cell that leads to another page of the same folder."""

    text: str
    path: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Listing:
    title: str
    caption: str
    table: pd.DataFrame
    """Its cells are text, numbers, `FigureLink`s or `PageLink`s."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """As a figure's."""


@dataclass(frozen=True)
class Page:
    """It opens on its title and its first figure, and what is not a figure folds away."""

    title: str
    """The finding or the verdict, in one sentence."""
    subtitle: str
    """What was compared."""
    findings: list[str]
    warnings: list[str]
    figures: list[Figure]
    readings: dict[str, str] = field(default_factory=dict)
    listings: list[Listing] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    opening: list[Paragraph] = field(default_factory=list)
    answer: list[str] = field(default_factory=list)
    """A few sentences to stand under the first figure. The findings then fold away, as detail."""
    leading: list[Listing] = field(default_factory=list)
    """Tables that come before the other figures, unfolded."""
    glossary: Mapping[str, str] = field(default_factory=dict)
    """The page lists the terms that it uses."""
    explorer: dict[str, Any] | None = None
    """Figures and tables that menus choose. The page then opens on the first of them."""
    verdict: Verdict | None = None
    """Shown as a word, a sign and a colour above the title."""
    provenance: Mapping[str, str] = field(default_factory=dict)
    """What was run, on what, when and by which version, for a reader who was sent the page."""


def publish(folder: Path, page: Page) -> None:
    specs = {figure.name: figure.chart.to_dict(validate=False) for figure in page.figures}
    with ThreadPoolExecutor(max_workers=2) as threads:
        stills = [figure.name for figure in page.figures if not figure.interactive]
        list(threads.map(lambda name: _write_figure(folder / "figures", name, specs[name]), stills))
    write_whole(folder / "report.html", html(page, specs))


def figures_in(folder: Path) -> list[str]:
    """The names of the figures that the folder's page shows, if it has one."""
    page = folder / "report.html"
    text = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    return re.findall(r'<figure id="([^"]+)"', text)


def files_of(figures: Collection[str]) -> list[str]:
    """What `publish` writes for a page with these figures."""
    return ["report.html", *(f"figures/{name}.{end}" for name in figures for end in FORMATS)]


def _write_figure(folder: Path, name: str, spec: dict[str, Any]) -> None:
    svg = vl_convert.vegalite_to_svg(spec, vl_version=_VEGA_LITE, allowed_base_urls=[])
    write_whole(folder / f"{name}.svg", svg)
    write_whole(folder / f"{name}.png", vl_convert.svg_to_png(svg, scale=2))
    write_whole(folder / f"{name}.pdf", vl_convert.svg_to_pdf(svg))


def html(page: Page, specs: Mapping[str, Any]) -> str:
    """The whole of `report.html`. `specs` has the Vega-Lite of each figure that it shows."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("twinlens.lens.report", "web"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": _cell, "records": _records, "terms": used_in}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shown = [figure for figure in page.figures if figure.in_page]
    return environment.get_template("page.html").render(
        page=page,
        figures=shown,
        specs={figure.name: specs[figure.name] for figure in shown},
        dark=DARK,
        source=_source,
        settings=json.dumps(page.settings, indent=2, ensure_ascii=False),
        bundle=vl_convert.javascript_bundle(vl_version=_VEGA_LITE),  # type: ignore[call-arg]
    )


def _source(name: str) -> str:
    return (resources.files("twinlens.lens.report") / "web" / name).read_text(encoding="utf-8")


def _records(table: pd.DataFrame) -> Any:
    return records(table.map(lambda x: x.text if isinstance(x, FigureLink | PageLink) else x))


def _cell(value: Any) -> str:
    if pd.isna(value):
        return "–"
    return number(value) if isinstance(value, float) else str(value)
