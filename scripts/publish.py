"""Copy a finished run's verdicts, and the little that they rest on, into the docs.

python -m scripts.publish RUN docs/reproduction/NAME [FIGURE]...
"""

import json
import math
import sys
from pathlib import Path

from PIL import Image

from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.paper.claims import KEYS_AND_QUERIES
from twinlens.lab.study.study_file import load_config
from twinlens.support.manifest import read_manifest
from twinlens.support.tables import read_tables, write_table

PAPERS = ["cka", "pwcca", "procrustes", "same_prediction"]
KEYS = ["step", "split", "measure", "model_a", "model_b"]


def compact(study):
    """The scores between seeds that a verdict reads, with a column for each component."""
    scores, condition = study.scores, study.models["condition"]
    seeds = scores["model_a"].map(condition) == scores["model_b"].map(condition)
    followed = (scores["split"] == "unseen_depth") & scores["measure"].isin(
        ["cka", "same_prediction"]
    )
    at_the_end = scores["last"] & scores["component"].isin([*KEYS_AND_QUERIES, "logits"])
    wanted = (followed | at_the_end) & scores["measure"].isin(PAPERS) & (scores["step"] > 0)
    scores = scores[seeds & wanted]
    table = scores.pivot(index=KEYS, columns="component", values="value")
    return (
        table[[name for name in study.scores["component"].unique() if name in table]]
        .round(5)
        .reset_index()
    )


def published(folder):
    """What `publish` wrote, as the rules for the claims take it."""
    tables = read_tables(folder, [path.stem for path in folder.glob("*.csv")])
    scores = tables["similarity"].melt(KEYS, var_name="component").dropna(subset="value")
    sides = {f"{name}_{side}": scores[name] for name in ("step", "component") for side in "ab"}
    tables["similarity"] = scores.assign(**sides, options="", floor=math.nan)
    facts = {"only_ranked": []} | json.loads((folder / "run.json").read_text())
    return StudyTables(
        tables, facts["measures"], load_config(str(folder / "study.toml")).outline, facts
    )


def shrink(path, folder):
    with Image.open(path) as image:
        image.thumbnail((1400, 1400), Image.Resampling.LANCZOS)
        image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            folder / path.name, optimize=True
        )


def publish_verdicts(folder, manifest, tables):
    tables["similarity"] = compact(StudyTables.of(tables, manifest))
    readings = tables["algorithm"]
    tables["algorithm"] = readings[readings["step"] == readings["step"].max()]
    for name in ("models", "accuracy", "similarity", "algorithm", "claims"):
        write_table(folder / f"{name}.csv", tables[name])


def publish(run, folder, *figures):
    manifest = read_manifest(run)
    tables = read_tables(run / "tables", manifest["tables"])
    assert manifest["finished"], "the run has not finished"
    facts = {
        key: manifest[key] for key in ("deepest", "environments", "engines") if key in manifest
    }
    if "claims" in tables:
        publish_verdicts(folder, manifest, tables)
        facts["measures"] = {name: manifest["measures"][name] for name in PAPERS}
    else:
        accuracy = tables["accuracy"]
        write_table(folder / "accuracy.csv", accuracy[accuracy["step"] == accuracy["step"].max()])
    if "leaderboard" in tables and tables["leaderboard"]["models"].max() >= 20:
        write_table(folder / "leaderboard.csv", tables["leaderboard"].round(4))  # fewer cannot rank
    for name in figures:
        shrink(run / "figures" / f"{name}.png", folder)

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
    publish(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
