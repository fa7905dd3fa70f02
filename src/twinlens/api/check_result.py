"""The result of `check`."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from twinlens.api.comparison import Comparison
from twinlens.lens.attribution.table import COLUMNS as ATTRIBUTION_COLUMNS
from twinlens.lens.check import NotFinite, examples, probability_changes, verdicts
from twinlens.lens.check.damage import Blame
from twinlens.lens.check.parity.rows import Row
from twinlens.lens.declarations import Measure
from twinlens.lens.report.check_cause import CauseAccount
from twinlens.lens.report.check_parity import ParityAccount
from twinlens.lens.report.check_summary import Account
from twinlens.lens.report.check_verdict import PASSED, status_of
from twinlens.support.tables import tidy
from twinlens.support.terminal import printable

if TYPE_CHECKING:
    from twinlens.lens.report.page import Page


class Check(Comparison):
    """A `Comparison` whose `model_a` is `"reference"`, and whose `model_b` is `"candidate"`.

    Attributes:
        passed: False if a row of `parity` differs, a requirement does not hold, or the candidate
            gives NaN or infinity. Otherwise it is True; or with no requirement, None.
        parity: A row for each thing that ships with the model, such as its tokeniser: its `name`;
            an `outcome`, which is `same`, `differs`, `allowed` or `not tried`; and a `detail`.
        culprit: The component at which the damage begins, or None if no one place stands out.
        attribution: A row for each block, and each weight matrix that could be paired: its
            `module`, `kind` and `component`; its estimated `share` of the divergence, from `low` to
            `high`; the share that restoring it removed, as `confirmed`; and how to `keep` it.
        advice: What to tell the quantiser so that the requirements should hold, or None.
        examples: A row for each example: its number from 0, its `text`, and a column for each
            measure of behaviour.
        requirements: A row for each: its `outcome`, which is `holds`, `fails` or `unsettled`; the
            `value`; the `bound` that was judged; and a `note` on why, if the bound does not say.
        first_predictions: For a language model with no start token, the scores of each text's first
            prediction, which the other scores leave out. It has a row for each set of inputs.
        accuracy: With labels, a row for each `model` on each set of inputs: its `accuracy`, and the
            `low` and `high` ends of its interval.
        probability_changes: For each set of inputs, the ten tokens or classes whose mean
            probability rose most, and the ten whose fell most: each one's `class_id` and `name`,
            the reference's `probability_a`, the candidate's `probability_b`, and the `change`.
        provenance: The `candidate`, `reference` and `inputs` as they were named, the `time` of the
            check in UTC, and the `version` of twinlens. It is empty if the check was saved by a
            release that did not store these.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> scores = np.random.default_rng(0).standard_normal((2000, 5))
        >>> result = tl.check({"logits": scores}, {"logits": scores.round()})
        >>> result.examples.head(2).round(3)
           example   text  kl_divergence  same_prediction
        0        0  row 0          0.035              1.0
        1        1  row 1          0.019              1.0
    """

    def __init__(self, tables: Mapping[str, pd.DataFrame], about: Mapping[str, Any]) -> None:
        super().__init__(tables, about)
        self.examples = tidy(tables["examples"])
        self.requirements = tidy(tables["requirements"].reindex(columns=verdicts.COLUMNS))
        firsts = tables.get("first_predictions", pd.DataFrame())
        self.first_predictions = tidy(firsts.reindex(columns=examples.FIRST_COLUMNS))
        accuracies = tables.get("accuracies", pd.DataFrame())
        self.accuracy = tidy(accuracies.reindex(columns=examples.ACCURACY_COLUMNS))
        self._not_finite = [NotFinite(**each) for each in about["check"]["breakdowns"]]
        self.parity = tidy(tables.get("parity", pd.DataFrame()).reindex(columns=Row._fields))
        changes = tables.get("probability_changes", pd.DataFrame())
        self.probability_changes = tidy(changes.reindex(columns=probability_changes.COLUMNS))
        self.provenance: dict[str, Any] = dict(about["check"].get("provenance", {}))
        status = status_of(self.requirements, self.parity, self._not_finite)
        self.passed: bool | None = None if status is None else status == PASSED
        self.culprit: str | None = about["check"]["blame"]["culprit"]
        shares = tables.get("attribution", pd.DataFrame())
        self.attribution = tidy(shares.reindex(columns=ATTRIBUTION_COLUMNS))
        self.advice: str | None = about["check"].get("attribution", {}).get("advice")
        self._more = {"check": about["check"]}

    def plot(self, measure: str | Measure | None = None, *, split: str | None = None) -> Any:
        """By default, the relative error through the layers."""
        usual = "relative_error" if "relative_error" in self._measures else None
        return super().plot(measure or usual, split=split)

    @cached_property
    def _account(self) -> Account:
        own = self._more["check"]
        blame = Blame(**own["blame"])
        return Account(
            self._tables,
            self._measures,
            CauseAccount(self.attribution, blame, own.get("attribution", {})),
            self._not_finite,
            own["perplexities"],
            own["result"],
            self._origins,
            ParityAccount(self.parity, own.get("from_reference", ()), own.get("settings", {})),
            own.get("unscored", ""),
            self.provenance,
            own.get("predicts_tokens", False),
        )

    @cached_property
    def _leaderboard(self) -> pd.DataFrame:
        """Two subjects are too few to rank measures."""
        return pd.DataFrame(columns=["component", "measure"])

    @cached_property
    def _findings(self) -> list[str]:
        return [*self._account.paragraphs(), *self._stories]

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return super()._tables | {
            "parity": self.parity,
            "attribution": self.attribution,
            "examples": self.examples,
            "requirements": self.requirements,
            "first_predictions": self.first_predictions,
            "accuracies": self.accuracy,
            "probability_changes": self.probability_changes,
        }

    def _page(self) -> "Page":
        from twinlens.lens.report.check_page import check_page

        return self._with_levels(check_page(self._account, self.warnings, self.readings))

    def __repr__(self) -> str:
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return printable("\n".join([*self._findings, *warnings]))
