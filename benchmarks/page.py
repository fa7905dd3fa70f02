"""The size of a large comparison's page, and how soon a real browser shows it.

python -m benchmarks.page
"""

import os
import shutil
import statistics
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

import twinlens as tl
from twinlens.api.comparison import Comparison
from twinlens.lens.report.page import html

SUBJECTS, LAYERS, ROUNDS = 30, 25, 5
INSIDE, OUTSIDE = ["cka", "procrustes", "mutual_knn"], "same_prediction"

FIRST_PAINT = "performance.getEntriesByName('first-contentful-paint')[0].startTime"
WATCH_FOR_FIRST_CHART = """new MutationObserver((_, observer) => {
  if (!document.querySelector("#subjects .mark-rect.role-mark path")) return;
  observer.disconnect();
  requestAnimationFrame(() => (window.firstChart = performance.now()));
}).observe(document, { childList: true, subtree: true })"""


def comparison(subjects=SUBJECTS, layers=LAYERS):
    """The scores are drawn at random, which is quicker than scoring and no easier to compress."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 3))
    small = tl.compare({name: {"layer": x, "logits": x} for name in "ab"}, [*INSIDE, OUTSIDE])
    models = [f"seed-{number}" for number in range(subjects)]
    names = [f"hidden.{number}" for number in range(layers)]
    pairs = pd.DataFrame(combinations(models, 2), columns=["model_a", "model_b"])
    cells = [(a, b, measure) for measure in INSIDE for a in names for b in names]
    cells.append(("logits", "logits", OUTSIDE))
    table = pairs.merge(
        pd.DataFrame(cells, columns=["component_a", "component_b", "measure"]), how="cross"
    )
    value = rng.uniform(0.1, 0.9, len(table))
    below, above, floor = rng.uniform(0.005, 0.03, (3, len(table)))
    table = table.assign(value=value, low=value - below, high=value + above, floor=floor, rows=2000)
    about = {"warnings": [], "readings": {}, "measures": small._measures, "seed": 0}
    about |= {"origins": {}, "texts": 0, "subjects": models, "layers": dict.fromkeys(models, names)}
    return Comparison({"similarity": table.reindex(columns=small.table.columns)}, about)


def write_page(result, path):
    """The page alone, without the folder's tables and figures."""
    page = result._page()
    specs = {figure.name: figure.chart.to_dict() for figure in page.figures if figure.in_page}
    path.write_text(html(page, specs), encoding="utf-8")


def milliseconds(browser, path):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.add_init_script(WATCH_FOR_FIRST_CHART)
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        times = {"First paint": page.evaluate(FIRST_PAINT)}
        times["First chart"] = page.evaluate("window.firstChart")
        for menu in ("pair", "measure"):
            began = time.perf_counter()
            page.select_option(f"#menu-{menu}", index=1)
            page.wait_for_selector("body[data-drawn]")
            times[f"Another {menu}"] = 1000 * (time.perf_counter() - began)
        return times


def main():
    result = comparison()
    print(f"{SUBJECTS} subjects of {LAYERS} layers: {len(result.table):,} scores", flush=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path, began = Path(folder) / "report.html", time.perf_counter()
        write_page(result, path)
        taken = time.perf_counter() - began
        print(f"The page is {path.stat().st_size / 1e6:.1f} MB, made in {taken:.0f} s", flush=True)
        chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=chromium)
        rounds = [milliseconds(browser, path) for _ in range(ROUNDS)]
    for name in rounds[0]:
        median = statistics.median(times[name] for times in rounds)
        print(f"{name}: {median:,.0f} ms (median of {ROUNDS})")


if __name__ == "__main__":
    main()
