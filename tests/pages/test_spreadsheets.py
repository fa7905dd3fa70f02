"""Saved CSV files, opened in LibreOffice Calc."""

import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.pages.browser import opened, saved, unfold
from tests.pages.programs import installed
from twinlens.lens.report.page import Listing, Page, publish
from twinlens.support.tables import read_table

pytestmark = pytest.mark.slow

TEXTS = ["größe 日本語 ρ 🙂", "a,b", 'she said "so"', "two\nlines", '",\n"']
FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", '=CONCAT("a","b")']
OTHER_SEPARATORS = ["a;b", "a;=1+1", "a\t=1+1"]

COMMA, AS_IN_THE_DIALOG = "44", "44/59/9"
"""Separators, by their codes. Calc's dialog starts with the comma, the semicolon and the tab."""
_OFFICE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "table", "text")
)


@pytest.fixture(scope="module")
def in_calc(tmp_path_factory):
    """A function that opens a CSV file, and gives its cells as Calc holds them."""
    program, folder = installed("LIBREOFFICE", "soffice"), tmp_path_factory.mktemp("calc")

    def read(file, separators):
        shutil.copy(file, folder / "sheet.csv")
        (folder / "sheet.fods").unlink(missing_ok=True)
        command = [
            program,
            f"-env:UserInstallation={(folder / 'profile').as_uri()}",
            "--headless",
            f"--infilter=Text - txt - csv (StarCalc):{separators},34",  # 34 is the quotation mark
            *("--convert-to", "fods", "sheet.csv"),
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=300)
        rows = ElementTree.parse(folder / "sheet.fods").iter(f"{_TABLE}table-row")
        headings, *body = [_cells(row) for row in rows]
        return pd.DataFrame(body, columns=headings)

    return read


def _cells(row):
    cells = []
    for cell in row:
        assert f"{_TABLE}formula" not in cell.attrib
        if cell.get(f"{_OFFICE}value-type") == "float":
            value = float(cell.get(f"{_OFFICE}value"))
        else:
            for tab in cell.iter(f"{_TEXT}tab"):
                tab.text = "\t"
            value = "\n".join("".join(line.itertext()) for line in cell)
        cells += [value] * int(cell.get(f"{_TABLE}number-columns-repeated", 1))
    return cells


def as_shown(names):
    """A spreadsheet shows the apostrophe that keeps text from being a formula."""
    return [f"'{name}" if name in FORMULAS else name for name in names]


def save_comparison(names, folder):
    """Of layers with these names, by a measure that is negative for some of them."""
    rng = np.random.default_rng(0)
    a, b = ({name: rng.standard_normal((30, 3)) for name in names} for _ in "ab")
    result = tl.compare({"a": a, "b": b}, "cka_debiased", components="matching")
    result.save(folder)
    return result.table


def test_a_table_saved_from_a_page(browser, in_calc, tmp_path):
    names = [*TEXTS, *FORMULAS, *OTHER_SEPARATORS]
    values = -np.logspace(-9, 3, len(names)) / 3
    table = pd.DataFrame({"name": names, "ρ": values})
    publish(tmp_path, Page("Title", "", [], [], [], leading=[Listing("Names", "", table)]))
    with opened(browser, tmp_path) as page:
        file = saved(page, ".listing", "csv")
        sheet = in_calc(file, AS_IN_THE_DIALOG)
        assert list(sheet.columns) == ["name", "ρ"]
        assert list(sheet["name"]) == as_shown(names)
        assert list(sheet["ρ"]) == pytest.approx(list(values), rel=1e-9, abs=0)
        assert read_table(file).to_dict("list") == table.to_dict("list")


def test_a_figure_saved_from_a_page(browser, in_calc, tmp_path, unrendered):
    names = [name for name in (*TEXTS, *FORMULAS, "a;=1+1") if "\n" not in name]
    scores = save_comparison(names, tmp_path)
    with opened(browser, tmp_path) as page:
        unfold(page)
        sheet = in_calc(saved(page, "#profile", "csv"), AS_IN_THE_DIALOG)
    assert list(sheet["component_a"]) == as_shown(names)
    assert list(sheet["value"]) == pytest.approx(list(scores["value"]), rel=1e-9)


@pytest.mark.parametrize(
    "separators",
    [
        COMMA,
        pytest.param(
            AS_IN_THE_DIALOG,
            marks=pytest.mark.xfail(strict=True, reason="write_table leaves ; and tabs unquoted"),
        ),
    ],
)
def test_a_results_own_tables(in_calc, tmp_path, unrendered, separators):
    names = [*TEXTS, *FORMULAS, *OTHER_SEPARATORS]
    scores = save_comparison(names, tmp_path)
    assert (scores["value"] < 0).any()
    sheet = in_calc(tmp_path / "tables/similarity.csv", separators)
    assert list(sheet["component_a"]) == as_shown(names)
    assert list(sheet["value"]) == pytest.approx(list(scores["value"]), rel=1e-9)
    assert list(tl.load(tmp_path).table["component_a"]) == names
