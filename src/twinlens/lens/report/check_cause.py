"""What is said of the cause of the damage, and of what to keep precise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import counted, joined
from twinlens.lens.attribution.table import BLOCK
from twinlens.lens.check.damage import Blame
from twinlens.lens.report.digits import percent_notation
from twinlens.support.numerals import faithfully, whole_percent
from twinlens.support.sizes import in_bytes
from twinlens.support.terminal import VERBATIM

_WORTH_NAMING = 0.1
_OVERESTIMATE = 0.25
"""An estimated share that exceeds the experiment's by so much is pointed out."""
_LONGEST_ADVICE = 4000
_THIRDS = ("first", "middle", "last")


def _percent(share: float) -> str:
    """An experiment on a small sample can remove a little more than all, or less than nothing."""
    return whole_percent(min(share, 1))


@dataclass(frozen=True)
class CauseAccount:
    table: pd.DataFrame
    blame: Blame
    facts: Mapping[str, Any]

    @property
    def blocks(self) -> pd.DataFrame:
        return self.table[self.table["kind"] == BLOCK]

    @property
    def matrices(self) -> pd.DataFrame:
        return self.table[self.table["kind"] != BLOCK]

    def named(self, component: str) -> str:
        """With the module that gives it, if the user knows that by another name."""
        modules = self.blocks["module"][self.blocks["component"] == component]
        own = next(iter(modules), component)
        if following := self.facts.get("followed_by", {}).get(component):
            own += f" and then {following}"
        return component if own == component else f"{component}, the output of {own}"

    def restoring_sentence(self) -> str:
        """What restoring the culprit does to the divergence."""
        blame = self.blame
        assert blame.share is not None
        removes = f"removes {_percent(blame.share)} of the divergence"
        if blame.second:
            second = self.named(blame.second)
            return f"A second source is at {second}. Restoring both blocks {removes}."
        if blame.restored:
            return f"Restoring that block {removes}."
        return f"Putting the reference's activation there {removes}."

    def paragraphs(self) -> Iterator[str]:
        if len(self.table):
            sentences = [
                *self._restored_matrices(),
                *([] if self.blame.culprit else self._share_totals()),
                *self._overestimates(),
            ]
            if sentences:
                yield " ".join([*sentences, self._sample_sentence()])
        yield from self._advice()

    def _restored_matrices(self) -> Iterator[str]:
        tried = self.matrices.sort_values("confirmed", ascending=False)
        if len(tried := tried[tried["confirmed"] >= _WORTH_NAMING]):
            rows = zip(tried["module"], tried["confirmed"], strict=True)
            (module, share), *others = rows
            more = [f"{name} {_percent(own)}" for name, own in others]
            first = f"{module} removes {_percent(share)} of the divergence"
            yield f"Restoring {joined([first, *more])}."

    def _overestimates(self) -> Iterator[str]:
        excess = self.matrices["share"].clip(upper=1) - self.matrices["confirmed"]
        for row in self.matrices[excess >= _OVERESTIMATE].to_dict("records"):
            yield (
                f"The estimate for {row['module']}, {_percent(row['share'])}, is too high: "
                f"restoring its weights removes {_percent(max(row['confirmed'], 0))}."
            )

    def _share_totals(self) -> Iterator[str]:
        if len(self.matrices):
            kinds = self.matrices.groupby("kind")["share"].sum().nlargest(3)
            shares = [
                f"{kind} {_percent(share)}" for kind, share in kinds.items() if share >= 0.005
            ]
            if shares:
                yield f"By kind of matrix, the estimated shares are {joined(shares)}."
            for kind, share in self.facts.get("kinds", {}).items():
                yield f"Restoring every {kind} removes {_percent(share)} of the divergence."
        if len(self.blocks) >= len(_THIRDS):
            thirds = np.array_split(self.blocks["share"].to_numpy(), len(_THIRDS))
            first, middle, last = (_percent(own.sum()) for own in thirds)
            yield (
                f"By depth, the first third of the model causes {first} of the divergence, "
                f"the middle third {middle} and the last third {last}."
            )
        rows, what = (self.matrices, "matrices") if len(self.matrices) else (self.blocks, "blocks")
        if (total := rows["share"].sum()) <= 1:
            yield f"The {what} leave {_percent(1 - total)} of the divergence unexplained."
        else:
            yield (
                f"The estimates for the {what} add up to {whole_percent(total)}, so they leave "
                "nothing unexplained."
            )

    def _sample_sentence(self) -> str:
        facts = self.facts
        cut = f", cut to {facts['cut_to']} tokens" if "cut_to" in facts else ""
        text = f"The shares are estimated on {counted(facts['examples'], 'input')}{cut}"
        if self.table["confirmed"].isna().all() and not facts.get("kinds"):
            return f"{text}."
        which = "other inputs" if facts["on_other_inputs"] else "the same inputs"
        return f"{text}, and restoring was tried on {which}."

    def _advice(self) -> Iterator[str]:
        if "needed" not in (facts := self.facts):
            return
        needed, removed = _percent(facts["needed"]), _percent(facts["removed"])
        if needed == removed and facts["removed"] < facts["needed"]:
            shares = facts["needed"], facts["removed"]
            needed, removed = faithfully(shares, percent_notation, [0, 1])
        about = "about " if needed[0].isdigit() else ""
        need = f"To pass, {about}{needed} of the divergence must be removed"
        if "advice" not in facts:
            yield (
                f"{need}, but restoring the weight matrices removes only "
                f"{removed}. The rest has another cause, such as less precise arithmetic, or a "
                "changed norm or bias."
            )
            return
        kept = "1 matrix" if facts["kept"] == 1 else f"{facts['kept']:,} matrices"
        cost = f", at a cost of {in_bytes(facts['added_bytes'])}," if facts["added_bytes"] else ""
        trial = f"{need}. Keeping {kept} more precise{cost} removed {removed}"
        if len(facts["advice"]) > _LONGEST_ADVICE:
            yield f"{trial} in a trial. They are listed in .advice, which --json prints too."
        else:
            yield f"{trial} in a trial. {facts['step']}, and check again:"
            yield VERBATIM + facts["advice"]
