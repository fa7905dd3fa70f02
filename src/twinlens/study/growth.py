"""A folder's study may grow, but may not change into a different one."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from twinlens.errors import InputError
from twinlens.study.config import Config, Shape

_MAY_RISE = ("training.steps", "data.eval_sentences")


def check_growth(folder: Path, old: Config, new: Config) -> None:
    """Refuse settings that would invalidate stored models, or drop results from the tables."""
    if differences := list(_differences(old, new)):
        raise InputError(
            f"{folder} holds a different study: {'; '.join(differences)}. Use another folder. "
            "A study can gain seeds, widths, architectures, steps, eval_sentences and measures."
        )


def _differences(old: Config, new: Config) -> Iterator[str]:
    for section in ("data", "training"):
        before, after = (getattr(c, section).model_dump(exclude={"files"}) for c in (old, new))
        for name, was in before.items():
            key, now = f"{section}.{name}", after[name]
            if now < was if key in _MAY_RISE else now != was:
                yield f"{key} is {was!r} there and {now!r} here"
    for split in sorted(old.data.files.keys() ^ new.data.files.keys()):
        yield f"data.files.{split} is set only {'there' if split in old.data.files else 'here'}"

    for name in ("architectures", "widths", "seeds"):
        before, after = getattr(old.models, name), getattr(new.models, name)
        if not set(before) <= set(after):
            yield f"models.{name} is {before} there and {after} here"
    if not set(old.analysis.measures) <= set(new.analysis.measures):
        yield f"analysis.measures is {old.analysis.measures} there and {new.analysis.measures} here"

    kept = {m.architecture: m for m in old.members.values() if m.name in new.members}
    for architecture, member in kept.items():
        before, after = asdict(member.plan), asdict(new.members[member.name].plan)
        for name in ("family", *Shape.model_fields):
            if before[name] != after[name]:
                yield f"{architecture} has {name} {before[name]!r} there and {after[name]!r} here"
