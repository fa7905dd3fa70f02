"""Copy a finished run into the docs, as a run folder that is small enough to keep there.

python -m scripts.publish RUN docs/reproduction/NAME

It keeps the splits, each model's final weights, and the tables behind the verdicts and figures.
Given only a published folder, it scores that folder's breakdown again from those weights.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import pandas as pd

import twinlens as tl
from twinlens.lab.analysis.breakdown import MEASURES
from twinlens.lab.analysis.plan import comparable
from twinlens.lab.analysis.study_tables import StudyTables, last_step
from twinlens.lab.paper.claims import KEYS_AND_QUERIES
from twinlens.lab.paper.figures import projected_model
from twinlens.lab.report.results import current_tables
from twinlens.lab.study.config import by_condition
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import load_config
from twinlens.support.manifest import read_manifest, write_manifest
from twinlens.support.tables import read_tables, write_table
from twinlens.support.tensors import read_tensors, write_tensors

PAPERS = ["cka", "pwcca", "procrustes", "same_prediction"]
WHOLE = ["models", "accuracy", "claims", "loss", "warnings", "algorithm", "attention", "effects"]


def published(folder):
    """A published run, as the rules for the claims take it. Those without weights are no run
    folders: their scores are between seeds alone, with a column for each component."""
    if (folder / "tables").exists():
        return StudyTables.of(current_tables(RunFolder.open(folder)), read_manifest(folder))
    tables = read_tables(folder, [path.stem for path in folder.glob("*.csv")])
    keys = ["step", "split", "measure", "model_a", "model_b"]
    scores = tables["similarity"].melt(keys, var_name="component").dropna(subset="value")
    sides = {f"{name}_{side}": scores[name] for name in ("step", "component") for side in "ab"}
    tables["similarity"] = scores.assign(**sides, options="", floor=math.nan)
    facts = {"only_ranked": []} | json.loads((folder / "run.json").read_text())
    return StudyTables(
        tables, facts["measures"], load_config(str(folder / "study.toml")).outline, facts
    )


def kept_scores(study):
    """The paper's measures at the last step, in four components; and over training, agreement,
    the CKA of keys and queries, and that of every component on unseen depths."""
    scores = study["similarity"]
    scores = scores[scores["measure"].isin(PAPERS) & (scores["step_a"] > 0)]
    last = scores.index.isin(last_step(scores, study.models["steps"].to_dict()).index)
    condition = study.models["condition"]
    seeds = scores["model_a"].map(condition) == scores["model_b"].map(condition)
    drawn = (scores["split"] == "unseen_depth") | scores["component_a"].isin(KEYS_AND_QUERIES)
    followed = seeds & drawn & (scores["measure"] == "cka")
    chief = last & scores["component_a"].isin([*KEYS_AND_QUERIES, "final"])
    return scores[followed | chief | (scores["component_a"] == "logits")].round(6)


def publish(run, folder):
    source, manifest = RunFolder.open(run), read_manifest(run)
    assert manifest["finished"], "the run has not finished"
    study = published(run)
    whole = [*WHOLE, *(name for name in study.tables if name.startswith("accuracy_by_"))]
    tables = {name: study[name] for name in whole if name in study.tables}
    links = study["link"]
    tables["link"] = links[links["measure"].isin(PAPERS)].round(6)
    tables["similarity"] = kept_scores(study)
    if len(study["breakdown"]):
        tables["breakdown"] = study["breakdown"].round(6)
    if len(board := study["leaderboard"]) and board["models"].max() >= 20:  # fewer cannot rank
        tables["leaderboard"] = board.round(4)
    if len(points := study["projections"]):
        tables["projections"] = points[points["model"] == projected_model(study)]
    for name, table in tables.items():
        write_table(folder / "tables" / f"{name}.csv", table)

    shutil.copytree(run / "data", folder / "data", dirs_exist_ok=True)
    for member in comparable(source):
        stored = read_tensors(path := source.checkpoint(member, member.steps))
        weights = {name: x for name, x in stored.items() if name.startswith("weights.")}
        write_tensors(folder / path.relative_to(run), weights)
    write_manifest(folder, "study", manifest | {"tables": list(tables), "weights_only": True})


def scored_breakdown(folder):
    """The table that a study makes by itself, from the final weights."""
    run, config = tl.load(folder), RunFolder.open(folder).config
    parts = []
    for seeds in by_condition(list(config.members.values())):
        models = {member.name: run.subject(member.name) for member in seeds}
        found = tl.compare(
            models,
            MEASURES,
            input_sets={split: split for split in config.outline.splits},
            layers=KEYS_AND_QUERIES,
            components="matching",
            drop_first=False,
            by=list(config.task.cuts),
            cuts=config.task.cuts,
        )
        parts.append(found.breakdown.assign(step_a=seeds[0].steps, step_b=seeds[0].steps))
    return pd.concat(parts, ignore_index=True)


def add_breakdown(folder):
    write_table(folder / "tables" / "breakdown.csv", scored_breakdown(folder).round(6))
    manifest = read_manifest(folder)
    names = list(dict.fromkeys([*manifest["tables"], "breakdown"]))
    write_manifest(folder, "study", manifest | {"tables": names})


if __name__ == "__main__":
    folders = [Path(each) for each in sys.argv[1:]]
    (add_breakdown if len(folders) == 1 else publish)(*folders)
