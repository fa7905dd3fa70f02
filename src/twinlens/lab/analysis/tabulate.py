"""Gathering the jobs' results into the study's tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from twinlens.lab.analysis.link_tables import link_tables
from twinlens.lab.analysis.plan import comparable, comparisons, read_result
from twinlens.lab.analysis.records import merged
from twinlens.lab.study.config import Config, Member, by_condition
from twinlens.lab.study.folder import RunFolder
from twinlens.lens.engine import scores
from twinlens.lens.notes import InputWarning, condense
from twinlens.support.files import read_json
from twinlens.support.tables import read_table, tidy

Tables = dict[str, pd.DataFrame]


def tabulate(folder: RunFolder, manifest: Mapping[str, Any]) -> Tables:
    """The tables of whatever is finished. Those with no rows yet are left out."""
    members = list(folder.config.members.values())
    tables = _own_tables(folder, members)
    tables["models"] = _frame([_describe(folder, member) for member in members])
    compared, found = _compared(folder)
    tables |= compared
    tables |= link_tables(tables, folder.config, manifest["measures"], manifest["only_ranked"])
    tables = {name: t for name, t in tables.items() if len(t) or name in ("similarity", "link")}
    warnings = [*manifest["warnings"], *population_warnings(folder), *condense(found)]
    if len({each["engine"] for each in manifest["engines"]}) > 1:
        warnings.append(
            "Part of this study was trained by JAX and part by the fused step, which rounds more. "
            "A small difference between its models may come from that."
        )
    tables["warnings"] = pd.DataFrame({"warning": warnings})
    return {name: tidy(table) for name, table in tables.items()}


def population_warnings(folder: RunFolder) -> Iterable[str]:
    for member in folder.config.members.values():
        if (step := folder.diverged_at(member)) is not None:
            yield (
                f"{member.name} is left out: its loss or weights became NaN or infinite at step "
                f"{step:,}. A lower training.learning_rate may prevent that."
            )


def _identity(member: Member) -> dict[str, Any]:
    return {
        "model": member.name,
        "architecture": member.architecture,
        "width": member.plan.width,
        "seed": member.seed,
    }


def _frame(records: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(records)
    return table.astype({"seed": "Int64"}) if "seed" in table else table


def _describe(folder: RunFolder, member: Member) -> dict[str, Any]:
    state = "finished" if folder.finished(member) else "unfinished"
    return _identity(member) | {
        "family": member.plan.family,
        "steps": member.steps,
        "state": state if folder.diverged_at(member) is None else "diverged",
        "condition": member.condition,
        **member.factors,
    }


def _own_tables(folder: RunFolder, members: Sequence[Member]) -> Tables:
    """Accuracy at every step; its breakdowns at the last; one seed's insides for each condition."""
    records: dict[str, list[dict[Any, Any]]] = defaultdict(list)
    sound = [member for member in members if folder.diverged_at(member) is None]
    for member in sound:
        for step in member.checkpoints:
            for name, rows in _evaluation(folder, member, step).items():
                if name in ("accuracy", "algorithm") or step == member.steps:
                    records[name] += [_identity(member) | {"step": step} | row for row in rows]
        if (log := folder.model(member) / "loss.csv").exists():
            rows = read_table(log).to_dict("records")
            records["loss"] += [
                {"model": member.name} | r for r in rows if r["step"] <= member.steps
            ]
    for first, *_ in by_condition(sound):
        for name, rows in (read_json(folder.inspection(first)) or {}).items():
            records[name] += [{"model": first.name} | row for row in rows]
    return {name: _frame(rows) for name, rows in records.items() if rows}


def _evaluation(folder: RunFolder, member: Member, step: int) -> dict[str, Any]:
    found: dict[str, Any] = read_json(folder.evaluation(member, step)) or {}
    if step == member.steps:  # accuracy on the whole splits replaces that on a sample
        whole = [read_json(path.with_suffix(".json")) for path in folder.answers(member).values()]
        found |= merged(filter(None, whole)) if all(whole) else {}
    fewer = read_json(folder.evaluation(member, step, fewer=True)) or {}
    by_split = {row["split"]: row["accuracy"] for row in fewer.get("accuracy", ())}
    for row in found.get("accuracy", ()):
        row["accuracy_on_fewer"] = by_split.get(row["split"], math.nan) if step else math.nan
    return found


def _compared(folder: RunFolder) -> tuple[Tables, list[InputWarning]]:
    records, levels, parting, found = [], [], [], []
    for job in comparisons(folder.config, comparable(folder)):
        if result := read_result(job.result(folder)):
            records += [record for rows in result["cells"].values() for record in rows]
            levels += [record for rows in result["levels"].values() for record in rows]
            parting += result["parting"]
            found += [
                _for_a_study(InputWarning(*each), job.split, folder.config)
                for each in result["warnings"]
            ]
    tables = {
        "similarity": _scores(records, scores.COLUMNS),
        "breakdown": _scores(levels, [*scores.COLUMNS, "by", "level"]),
        "parting": pd.DataFrame(parting),
    }
    return tables, found


def _scores(records: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(records, columns=columns)
    # Activations are float32, so further digits would only record the order of additions.
    for column in ("value", "low", "high", "floor"):
        table[column] = [float(f"{number:.9g}") for number in table[column]]
    return table


def _for_a_study(warning: InputWarning, split: str, config: Config) -> InputWarning:
    """The lens's fix is for someone who chose the inputs. A study has its own."""
    more = "Add lines to its file." if split in config.data.files else "Raise data.eval_sentences."
    if config.similarity_sample:
        more = "Raise analysis.likeness_sentences, if the split has more."
    fix = more if warning.cause in ("few rows", "few groups") else ""
    return warning._replace(text=f"On {split}, {warning.text}", fix=fix)
