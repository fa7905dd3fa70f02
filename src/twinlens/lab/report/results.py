"""A run folder's tables and report, whether or not the study has finished."""

from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError
from twinlens.lab import paper
from twinlens.lab.analysis.effects import effects_table
from twinlens.lab.analysis.plan import comparable, missing_comparisons
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.analysis.tabulate import Tables, tabulate
from twinlens.lab.paper.verdicts import claims_table
from twinlens.lab.report.study_page import study_page
from twinlens.lab.study.folder import RunFolder
from twinlens.lens.report.page import figures_in, files_of, publish
from twinlens.support.manifest import read_manifest, write_manifest
from twinlens.support.saving import replacing
from twinlens.support.tables import read_tables, tidy, write_table


def is_complete(folder: RunFolder) -> bool:
    members = folder.config.members.values()
    settled = all(folder.finished(m) or folder.diverged_at(m) is not None for m in members)
    answers = [path for member in comparable(folder) for path in folder.answers(member).values()]
    return settled and all(path.exists() for path in answers) and not missing_comparisons(folder)


def _all_tables(folder: RunFolder, manifest: Mapping[str, Any]) -> Tables:
    tables = tabulate(folder, manifest)
    study = StudyTables.of(tables, manifest)
    if len(effects := effects_table(study)):
        tables["effects"] = tidy(effects)
    if paper.applies_to(study.outline):
        tables["claims"] = tidy(claims_table(study))
    return tables


def current_tables(folder: RunFolder) -> Tables:
    """A finished study's saved tables; otherwise tables of what is done so far."""
    manifest = read_manifest(folder.path)
    saved = read_tables(folder.path / "tables", manifest["tables"] if manifest["finished"] else [])
    if {"models", "accuracy", "similarity", "link"} <= saved.keys():
        return saved
    if manifest["finished"] and not is_complete(folder):
        if "models" not in saved:
            raise InputError(
                f"{folder.path} has lost its tables. Run the study again to make them."
            )
        return saved
    return _all_tables(folder, manifest)


def draw(folder: RunFolder) -> list[str]:
    """Write the figures and the page. Gives the answer, and then the findings."""
    page = study_page(current_tables(folder), read_manifest(folder.path))
    with replacing(folder.path, files_of(figures_in(folder.path))) as staged:
        publish(staged, page)
    return [*page.answer, *page.findings]


def finish(folder: RunFolder) -> list[str]:
    """Save the tables if the work is complete, and draw the report either way."""
    if is_complete(folder):
        manifest = read_manifest(folder.path)
        tables = _all_tables(folder, manifest)
        done = {"finished": True, "last_finished": manifest["config"], "tables": list(tables)}
        with replacing(
            folder.path, [f"tables/{name}.csv" for name in manifest["tables"]]
        ) as staged:
            for name, table in tables.items():
                write_table(staged / "tables" / f"{name}.csv", table)
            write_manifest(staged, "study", manifest | done)
    return draw(folder)
