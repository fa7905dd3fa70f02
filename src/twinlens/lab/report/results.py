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
from twinlens.lens.report.folder import redraw, save_results
from twinlens.support.manifest import read_manifest
from twinlens.support.saving import exclusive, read_between_saves
from twinlens.support.tables import read_tables, tidy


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
    return read_between_saves(folder.path, lambda: _current_tables(folder))


def _current_tables(folder: RunFolder) -> Tables:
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
    """Write the figures and the page. Gives the summary, and then the findings."""
    with exclusive(folder.path):
        page = study_page(current_tables(folder), read_manifest(folder.path))
        redraw(folder.path, page)
    return [*page.answer, *page.findings]


def finish(folder: RunFolder) -> list[str]:
    """Save the tables if the work is complete, and draw the report either way."""
    if not is_complete(folder):
        return draw(folder)
    with exclusive(folder.path):
        earlier = read_manifest(folder.path)
        tables = _all_tables(folder, earlier)
        manifest = earlier | {"finished": True, "last_finished": earlier["config"]}
        page = save_results(
            folder.path, "study", tables, manifest, lambda: study_page(tables, manifest), earlier
        )
    return [*page.answer, *page.findings]
