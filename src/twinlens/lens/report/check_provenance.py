"""The lines at the top of a check's page that say what was run, on what, and when."""

from collections.abc import Mapping
from datetime import UTC, datetime

from twinlens.errors import counted
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.report.check_summary import Account

_MOST_NAMED = 10


def provenance_lines(account: Account) -> dict[str, str]:
    """By label. What a saved check does not know is left out."""
    stored = account.provenance
    lines = {
        "Candidate": account.model_name(CANDIDATE),
        "Reference": account.model_name(REFERENCE),
        "Inputs": _inputs(account),
        "Corpus": stored.get("corpus", ""),
    }
    if "time" in stored:
        time = datetime.fromisoformat(stored["time"]).astimezone(UTC)
        lines["Checked on"] = f"{time:%Y-%m-%d at %H:%M} UTC"
    if "version" in stored:
        lines["Checked by"] = f"twinlens {stored['version']}"
    return {label: text for label, text in lines.items() if text}


def shared_provenance_lines(checks: Mapping[str, Account]) -> dict[str, str]:
    """For several candidates, which were checked in one run."""
    fullest = max(checks.values(), key=lambda each: len(each.tables["examples"]))
    lines = provenance_lines(fullest)
    lines.pop("Candidate", None)
    names = [each.provenance.get(CANDIDATE, name) for name, each in checks.items()]
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"and {len(names) - _MOST_NAMED} more, listed below"]
    return {"Candidates": "; ".join(names)} | lines


def _inputs(account: Account) -> str:
    examples = account.tables["examples"]
    if "split" in examples:
        counts = examples.groupby("split", sort=False).size().to_dict()
    else:
        counts = {"": len(examples)}
    names = account.provenance.get("inputs") or dict.fromkeys(counts, "")
    sets = []
    for split, name in names.items():
        count = counted(counts[split], "example") if counts.get(split) else ""
        text = f"{name} ({count})" if name and count else name or count
        sets.append(f"{split}: {text}" if split else text)
    return "; ".join(sets)
