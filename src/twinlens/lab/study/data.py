"""A study's splits: kept from before, read from the user's files, or drawn."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.lab.study.config import Data
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.tasks.dyck.splits import EVALUATION, SPLITS, Split
from twinlens.support.tensors import Damaged


@dataclass(frozen=True)
class Splits:
    sentences: dict[Split, Sentences]
    files: dict[str, dict[str, Any]]
    """For each split from a file: its hash, and how many lines were kept and dropped."""
    warnings: list[str]


def prepare(
    data: Data,
    stored: Callable[[Split], Sentences] | None = None,
    recorded: Mapping[str, dict[str, Any]] | None = None,
) -> Splits:
    """`stored` and `recorded` are the splits, and the facts about files, that a folder holds."""
    made: dict[Split, Sentences] = {}
    files: dict[str, dict[str, Any]] = {}
    warnings = []
    for split in SPLITS:
        if split in data.files:
            path = Path(data.files[split])
            if stored and recorded and not path.exists():
                made[split], files[split] = stored(split), recorded[split]
                warnings.append(f"{path.name} is gone, so the run's own copy of {split} is used.")
            else:
                made[split], files[split] = _from_file(path, data)
            if dropped := files[split]["dropped_as_too_long"]:
                warnings.append(
                    f"{dropped:,} lines of {path.name} are longer than the "
                    f"{data.max_length} tokens that the models have positions for, and were "
                    "dropped. Raise data.max_length to keep them."
                )
            continue
        count = data.train_sentences if split == "train" else data.eval_sentences
        with suppress(Damaged):
            if stored and len(kept := stored(split)) == count:
                made[split] = kept
        if split not in made:
            made[split] = _draw(data, split, count, made)
    return Splits(made, files, [*warnings, *_overlaps(data, made)])


def _draw(data: Data, split: Split, count: int, made: Mapping[Split, Sentences]) -> Sentences:
    if split == "unseen_structure":
        return data.language.unseen_structure(count, made["train"])
    if split == "unseen_depth":
        return data.language.unseen_depth(count)
    return data.language.fresh(split, count)


def _from_file(path: Path, data: Data) -> tuple[Sentences, dict[str, Any]]:
    everything = text.read(path)
    if (types := int(everything.types.max()) + 1) > data.bracket_types:
        raise InputError(
            f"{path} uses the bracket {text.TYPE_NAMES[types - 1]!r}, but the study has only "
            f"{data.bracket_types} types. Set data.bracket_types to {types}."
        )
    kept = everything[everything.lengths + 2 <= data.max_length]
    if not len(kept):
        raise InputError(f"Every line of {path} is too long. Raise data.max_length.")
    return kept, {
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "sentences": len(kept),
        "dropped_as_too_long": len(everything) - len(kept),
    }


def _overlaps(data: Data, made: Mapping[Split, Sentences]) -> Iterator[str]:
    """A split from a file has no rule to keep it apart from training, so count how apart it is."""
    train = made["train"]
    for split in EVALUATION:
        if not {split, "train"} & data.files.keys():
            continue
        sentences = made[split]
        if split == "unseen_depth":
            count = int((sentences.deepest <= train.deepest.max()).sum())
            overlap = "are no deeper than the deepest in training"
        elif split == "unseen_structure":
            count = sum(map(set(train.structures()).__contains__, sentences.structures()))
            overlap = "have a structure that occurs in training"
        else:
            seen = {brackets.tobytes() for brackets in train}
            count = sum(brackets.tobytes() in seen for brackets in sentences)
            overlap = "also occur in training (short ones will, by chance)"
        if count:
            yield (
                f"{count:,} of the {len(sentences):,} sentences of {split} {overlap}. "
                "Remove them if the split should overlap with training in nothing."
            )
