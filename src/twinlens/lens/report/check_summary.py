"""The summary of a check: its verdict, how much the outputs changed, and in which layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from twinlens.errors import counted
from twinlens.lens.check import NotFinite, retrieval
from twinlens.lens.check.damage import NOT_ASKED
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations
from twinlens.lens.links import labelled
from twinlens.lens.report import check_examples, check_verdict
from twinlens.lens.report.check_cause import CauseAccount
from twinlens.lens.report.check_digits import Cell, ScoreWriter
from twinlens.lens.report.check_parity import ParityAccount
from twinlens.lens.report.check_verdict import FAILED, PASSED, Status, on_set
from twinlens.support.numerals import faithfully, significant

_HOW_TO_ATTRIBUTE = "To see where the difference comes from, pass --attribute (attribute=True)."
_SIGNIFICANCE = 0.05
_KL_SCORES = ("kl_divergence", "kl_divergence:quantile=0.5", "kl_divergence:quantile=0.99")
_DESCRIPTIONS = {
    "kl_divergence": "Mean KL divergence, in nats",
    "kl_divergence:quantile=0.5": "Median KL divergence",
    "kl_divergence:quantile=0.99": "99th percentile of the KL divergence",
    "same_prediction": "Predictions that are the same",
    "perplexity_ratio": "The candidate's perplexity over the reference's",
    "right_to_wrong": "Predictions that went from right to wrong",
    "wrong_to_right": "Predictions that went from wrong to right",
    "cosine": "Cosine similarity of the two embeddings",
    "relative_error": "Relative error of the embeddings",
    "mutual_knn": "Nearest neighbours kept, among the inputs",
    retrieval.NAME: f"Top {retrieval.TOP} documents kept",
}


@dataclass(frozen=True)
class Account:
    tables: Mapping[str, pd.DataFrame]
    measures: Declarations
    cause: CauseAccount
    not_finite: Sequence[NotFinite]
    perplexities: Mapping[str, Sequence[float]]
    """By set of inputs: the reference's and the candidate's."""
    result: str
    """The component that the models give in the end."""
    origins: Mapping[str, str]
    """The path or hub name of the reference and of the candidate, where they have one."""
    parity: ParityAccount
    unscored: str
    """Why there are no scores, if that is so."""
    provenance: Mapping[str, Any]
    predicts_tokens: bool

    @cached_property
    def cells(self) -> pd.DataFrame:
        return labelled(self.tables["similarity"])

    @property
    def results(self) -> pd.DataFrame:
        return self.cells[self.cells["component_a"] == self.result]

    @property
    def errors(self) -> pd.DataFrame:
        return self.cells[self.cells["measure"] == "relative_error"].dropna(subset="value")

    @cached_property
    def writer(self) -> ScoreWriter:
        return ScoreWriter.for_requirements(self.tables["requirements"])

    @cached_property
    def status(self) -> Status | None:
        requirements = self.tables["requirements"]
        return check_verdict.status_of(requirements, self.parity.table, self.not_finite)

    @property
    def change_noun(self) -> str:
        """Only a check that failed has shown the change to be damage."""
        return "damage" if self.status == FAILED else "difference"

    def model_name(self, role: str) -> str:
        return str(self.provenance.get(role) or self.origins.get(role, ""))

    def paragraphs(self) -> list[str]:
        quotes = check_examples.example_sentences(
            self.differing_examples(),
            not_finite=bool(self.not_finite),
            retrieves=retrieval.NAME in self.measures,
        )
        return [self.verdict(), *self.findings(), *quotes]

    def findings(self) -> Iterator[str]:
        """All that lies between the verdict and the quoted examples."""
        yield from self.parity.differences()
        if self.unscored:
            yield f"There are no scores. {self.unscored}"
        else:
            if self.parity.failure() and (self.not_finite or len(self.tables["requirements"])):
                yield f"On the scores alone: {self._verdict_of_scores()}"
            yield from self.parity.caveats()
            yield from self._score_paragraphs()
            yield self._location()
            yield from self.cause.paragraphs()
            if self.status != PASSED:
                yield from check_examples.probability_sentences(
                    self.tables["probability_changes"], of_tokens=self.predicts_tokens
                )
        yield from self.parity.others()

    def verdict(self) -> str:
        return self.parity.failure() or self._verdict_of_scores()

    def _verdict_of_scores(self) -> str:
        if self.not_finite:
            return check_verdict.not_finite_verdict(self.not_finite)
        if requirements := self.tables["requirements"].to_dict("records"):
            return check_verdict.requirements_verdict(requirements, self.result, self.writer)
        return f"No verdict, since no requirement was set. {self._headline_score()}."

    def _headline_score(self) -> str:
        """On the set of inputs where it is lowest."""
        ascending = self.results.dropna(subset="value").sort_values("value")
        lowest = ascending.drop_duplicates("measure").to_dict("records")
        cells = {cell["measure"]: cell for cell in lowest}
        if cell := cells.get("same_prediction"):
            share = self.writer.score("same_prediction", cell["value"])
            return (
                f"The candidate agrees with the reference on {share} of "
                f"{counted(cell['rows'], 'prediction')}{on_set(cell['split'])}"
            )
        things_kept = {retrieval.NAME: "top documents", "mutual_knn": "nearest neighbours"}
        for measure, things in things_kept.items():
            if cell := cells.get(measure):
                share = self.writer.score(measure, cell["value"])
                return (
                    f"The candidate keeps {share} of the reference's {things}"
                    f"{on_set(cell['split'])}"
                )
        measure, value = lowest[0]["measure"], lowest[0]["value"]
        return f"The candidate's {measure} is {self.writer.score(measure, value)}"

    def score_table(self) -> pd.DataFrame:
        """The scores of the result, as a table for people."""
        rows = []
        for cell in self.results.to_dict("records"):
            known = pd.notna(cell["value"])
            value = self.writer.score(cell["measure"], cell["value"]) if known else "none"
            rows.append(self._score_row(cell, _DESCRIPTIONS.get(cell["measure"], ""), value))
        for split in self.tables["accuracies"]["split"].unique():
            for accuracy, value in self._accuracies(split):
                rows.append(self._score_row(accuracy, f"The {accuracy['model']}'s accuracy", value))
        return check_examples.without_empty_columns(pd.DataFrame(rows))

    def _score_row(self, cell: Cell, description: str, value: str) -> dict[str, str]:
        return {
            "Inputs": cell["split"],
            "What": description,
            "Measure": cell["measure"],
            "Value": value,
            "95% interval": self.writer.interval(cell),
            "Note": cell.get("note", ""),
        }

    def _accuracies(self, split: str) -> list[tuple[Cell, str]]:
        """The reference's row and the candidate's, each with its accuracy written out."""
        table = self.tables["accuracies"]
        own = table[table["split"] == split].assign(measure="accuracy")
        values = self.writer.scores("accuracy", own["accuracy"].tolist())
        return list(zip(own.to_dict("records"), values, strict=True))

    def differing_examples(self) -> pd.DataFrame:
        examples, disagreements = self.tables["examples"], self.tables["disagreements"]
        return check_examples.differing_examples(examples, disagreements, self.writer)

    def _score_paragraphs(self) -> Iterator[str]:
        """One for each set of inputs."""
        for name, scores in self.results.groupby("split", sort=False):
            split, known = str(name), scores.dropna(subset="value").to_dict("records")
            cells = {cell["measure"]: cell for cell in known}
            if not cells:
                continue
            if self.result == LOGITS:
                sentences = list(self._output_sentences(cells, split))
            else:
                sentences = list(self._embedding_sentences(cells))
            sentences += [
                f"{measure} is {self.writer.with_interval(cell)}."
                for measure, cell in cells.items()
                if measure not in _DESCRIPTIONS
            ]
            sentences += self._accuracy_sentences(split)
            sentences += self._first_prediction_sentences(split)
            if scores["low"].isna().all() and (note := scores["note"].iloc[0]):
                sentences.append(f"{note[0].upper()}{note[1:]}.")
            yield (f"On {split}: " if split else "") + " ".join(sentences)

    def _output_sentences(self, cells: Mapping[str, Cell], split: str) -> Iterator[str]:
        written = {measure: self.writer.with_interval(cell) for measure, cell in cells.items()}
        if "same_prediction" in cells:
            count = counted(cells["same_prediction"]["rows"], "prediction")
            share = written["same_prediction"].replace("(", "(95% interval ")
            yield f"Of {count}, {share} are the same."
        if all(measure in written for measure in _KL_SCORES):
            mean, median, tail = (written[measure] for measure in _KL_SCORES)
            yield (
                f"The KL divergence has a mean of {mean}, a median of {median} and a 99th "
                f"percentile of {tail}."
            )
        if perplexities := self.perplexities.get(split):
            before, after = faithfully(perplexities, lambda x, extra: f"{x:.{5 + extra}g}")
            ratio = written["perplexity_ratio"]
            yield f"Perplexity goes from {before} to {after}, a ratio of {ratio}."
        if (lost := cells.get("right_to_wrong")) and (won := cells.get("wrong_to_right")):
            yield _paired_test_sentences(lost, won)

    def _embedding_sentences(self, cells: Mapping[str, Cell]) -> Iterator[str]:
        if cosine := cells.get("cosine"):
            yield (
                "The two models' embeddings of the same input have a cosine similarity of "
                f"{self.writer.with_interval(cosine)}."
            )
        if not cosine or cosine["value"] < 0.9:
            yield "Their embeddings cannot be mixed, so any that are stored must be computed again."
        else:
            error_from_angle = math.sqrt(2 * abs(1 - cosine["value"]))
            if cells["relative_error"]["value"] > 0.01 + 2 * error_from_angle:
                yield (
                    "But their lengths differ, which matters to a search by distance or dot "
                    "product."
                )
        if cell := cells.get("mutual_knn"):
            share = self.writer.with_interval(cell)
            yield f"The candidate keeps {share} of each input's nearest neighbours."
        if cell := cells.get(retrieval.NAME):
            share = self.writer.with_interval(cell)
            yield f"The candidate keeps {share} of each query's top {retrieval.TOP} documents."

    def _accuracy_sentences(self, split: str) -> Iterator[str]:
        written = []
        for cell, value in self._accuracies(split):
            interval = self.writer.interval(cell)
            written.append(f"{value} ({interval})" if interval else value)
        if written:
            yield f"The reference's accuracy is {written[0]}, and the candidate's is {written[1]}."

    def _first_prediction_sentences(self, split: str) -> Iterator[str]:
        firsts = self.tables["first_predictions"]
        for row in firsts[firsts["split"] == split].to_dict("records"):
            scores = f"{self.writer.score('same_prediction', row['same_prediction'])} agreement"
            if pd.notna(row["kl_divergence"]):
                divergence = self.writer.score("kl_divergence", row["kl_divergence"])
                scores = f"a mean KL divergence of {divergence}, and {scores}"
            yield (
                "With no start token, each text's first prediction has only one token of context, "
                "so those "
                f"{row['rows']:,} are left out: they have {scores}."
            )

    def _location(self) -> str:
        """The paragraph on where in the model the change begins."""
        blame = self.cause.blame
        if self.not_finite:
            return f"The first component that is not finite is {blame.culprit}."
        if blame.culprit is None:
            return self._why_no_culprit()
        place = f"{self.cause.named(blame.culprit)}{on_set(blame.split)}"
        if blame.culprit in set(self.errors["component_a"]):
            place += f", where {self._error_jump(blame.culprit, blame.split)}"
        return f"The {self.change_noun} begins at {place}. {self.cause.restoring_sentence()}"

    def _why_no_culprit(self) -> str:
        reason, errors = self.cause.blame.reason, self.errors
        if reason == NOT_ASKED:
            text = _HOW_TO_ATTRIBUTE
        elif self.status == PASSED:
            text = f"No layer is singled out: {reason}."
        else:
            text = f"No culprit is named: {reason}."
        if self.status != PASSED and errors["value"].any():
            largest = errors.iloc[errors["value"].argmax()]
            place = f"{largest['component_a']}{on_set(largest['split'])}"
            error = self.writer.score("relative_error", largest["value"])
            text += f" The relative error is greatest at {place} ({error})."
        return text

    def _error_jump(self, layer: str, split: str) -> str:
        curve = self.errors[self.errors["split"] == split].set_index("component_a")["value"]
        if pd.isna(previous := curve.shift()[layer]):
            error = self.writer.score("relative_error", curve[layer])
            return f"the relative error is already {error}"
        before, after = self.writer.scores("relative_error", [previous, curve[layer]])
        return f"the relative error goes from {before} to {after}"


def _paired_test_sentences(lost: Cell, won: Cell) -> str:
    losses, wins = (round(cell["value"] * cell["rows"]) for cell in (lost, won))
    p_value = lost["p_value"]
    finding = "could be chance" if p_value > _SIGNIFICANCE else "is more than chance"
    underflowed = p_value == 0
    p = "p < 1e-300" if underflowed else f"p = {significant(p_value, 2, [_SIGNIFICANCE, 1])}"
    return (
        f"{counted(losses, 'prediction')} went from right to wrong, and {wins:,} from wrong to "
        f"right. By a paired test, the difference {finding} ({p})."
    )
