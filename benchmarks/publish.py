"""Copy a finished run's verdicts, and the little that they rest on, into the docs.

python -m benchmarks.publish RUN docs/reproduction/NAME
"""

import json
import sys
from pathlib import Path

from PIL import Image

from twinlens.manifest import read_manifest
from twinlens.report.study_page import FIGURES
from twinlens.study.claims import KEYS_AND_QUERIES
from twinlens.tables import read_tables, write_table

PAPERS = ["cka", "pwcca", "procrustes", "same_prediction"]


def compact(similarity, models):
    """Seeds of one width: keys and queries at the end, and `unseen_depth` throughout."""
    width = models.set_index("model")["width"]
    seeds = similarity["model_a"].map(width) == similarity["model_b"].map(width)
    table = similarity[seeds & similarity["measure"].isin(PAPERS) & (similarity["step_a"] > 0)]
    last = (table["step_a"] == table["step_a"].max()) & table["component_a"].isin(KEYS_AND_QUERIES)
    deep = (table["split"] == "unseen_depth") & table["measure"].isin(["cka", "same_prediction"])
    return (
        table[last | deep].drop(columns=["low", "high", "rows", "note"]).round(6).assign(floor="")
    )


def shrink(path, folder):
    with Image.open(path) as image:
        image.thumbnail((1400, 1400), Image.Resampling.LANCZOS)
        image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            folder / path.name, optimize=True
        )


def publish(run, folder):
    manifest, tables = read_manifest(run), read_tables(run / "tables")
    assert manifest["finished"], "the run has not finished"
    tables["similarity"] = compact(tables["similarity"], tables["models"])
    readings = tables["algorithm"]
    tables["algorithm"] = readings[readings["step"] == readings["step"].max()]
    for name in ("models", "accuracy", "similarity", "algorithm", "claims"):
        write_table(folder / f"{name}.csv", tables[name])
    for name in [draw.__name__ for draw in FIGURES[:6]] + ["loss", "algorithm"]:
        shrink(run / "figures" / f"{name}.png", folder)

    if tables["leaderboard"]["models"].max() >= 20:  # fewer cannot rank the measures
        write_table(folder / "leaderboard.csv", tables["leaderboard"].round(4))
        shrink(run / "figures" / "leaderboard.png", folder)

    facts = {key: manifest[key] for key in ("deepest", "environments")}
    facts["measures"] = {name: manifest["measures"][name] for name in PAPERS}
    (folder / "run.json").write_text(json.dumps(facts, indent=1) + "\n")
    lines = []
    for section in ("data", "models", "training", "analysis"):
        settings = manifest["config"][section].items()
        lines += [
            f"[{section}]",
            *(f"{k} = {json.dumps(v)}" for k, v in settings if v not in (None, {})),
            "",
        ]
    (folder / "study.toml").write_text("\n".join(lines))


if __name__ == "__main__":
    publish(*map(Path, sys.argv[1:]))
