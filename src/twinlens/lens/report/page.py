"""Writing a report: each figure as SVG, PNG and PDF, and one page that works offline."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import pandas as pd
import vl_convert

from twinlens.lens.report.style import Figure
from twinlens.support.files import write_whole
from twinlens.support.terminal import printable

FORMATS = ("svg", "png", "pdf")
_VEGA_LITE = ".".join(alt.SCHEMA_VERSION.lstrip("v").split(".")[:2])


@dataclass(frozen=True)
class Listing:
    title: str
    caption: str
    table: pd.DataFrame


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    findings: list[str]
    warnings: list[str]
    figures: list[Figure]
    readings: dict[str, str] = field(default_factory=dict)
    listings: list[Listing] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    claims: pd.DataFrame = field(default_factory=pd.DataFrame)


def publish(folder: Path, page: Page, replacing: Collection[str] = ()) -> None:
    """`replacing` names the figures of an earlier report, which go if this one lacks them."""
    specs = {figure.name: figure.chart.to_dict(validate=False) for figure in page.figures}
    with ThreadPoolExecutor(max_workers=2) as threads:
        stills = [figure.name for figure in page.figures if not figure.interactive]
        list(threads.map(lambda name: _write_figure(folder / "figures", name, specs[name]), stills))
    write_whole(folder / "report.html", _html(page, specs))
    for path in (folder / "figures").glob("*"):
        if path.stem in replacing and path.stem not in stills and path.suffix[1:] in FORMATS:
            path.unlink()


def _write_figure(folder: Path, name: str, spec: dict[str, Any]) -> None:
    svg = vl_convert.vegalite_to_svg(spec, vl_version=_VEGA_LITE, allowed_base_urls=[])
    write_whole(folder / f"{name}.svg", svg)
    write_whole(folder / f"{name}.png", vl_convert.svg_to_png(svg, scale=2))
    write_whole(folder / f"{name}.pdf", vl_convert.svg_to_pdf(svg))


def _html(page: Page, specs: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("twinlens.lens.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = _cell
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        page=page,
        specs=specs,
        choices=list(dict.fromkeys(figure.choice for figure in page.figures if figure.choice)),
        formats=FORMATS,
        settings=json.dumps(page.settings, indent=2, ensure_ascii=False),
        bundle=vl_convert.javascript_bundle(vl_version=_VEGA_LITE),  # type: ignore[call-arg]
    )


def _cell(value: Any) -> str:
    if pd.isna(value):
        return "–"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
