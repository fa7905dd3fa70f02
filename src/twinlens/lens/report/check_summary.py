"""All that is said of a check: its verdict, how far behaviour moved, where, and on what."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd

from twinlens.errors import counted, joined
from twinlens.lens.check import DIVERGENCES, NotFinite, retrieval
from twinlens.lens.check.damage import NOT_ASKED
from twinlens.lens.check.examples import FINITE
from twinlens.lens.check.verdicts import FAILS, HOLDS
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations
from twinlens.lens.links import labelled
from twinlens.lens.report.check_cause import CauseAccount
from twinlens.lens.report.check_parity import ParityAccount
from twinlens.lens.report.digits import number, percent

Cell = Mapping[Any, Any]
_QUOTED = 3
_NOT_SOUGHT = "To see where the difference comes from, pass --attribute (attribute=True)."
_LONGEST_QUOTE = 100
_SHARES = (
    *("same_prediction", "right_to_wrong", "wrong_to_right", "accuracy"),
    *("mutual_knn", retrieval.NAME),
)
_EXAMPLE_HEADINGS = {"example": "Example", "text": "Text", "split": "Inputs"}
_IN_WORDS = {
    "kl_divergence": "Mean KL divergence, in nats",
    "kl_divergence:quantile=0.5": "Its median",
    "kl_divergence:quantile=0.99": "Its 99th percentile",
    "same_prediction": "Answers that are the same",
    "perplexity_ratio": "Ratio of perplexities",
    "right_to_wrong": "Answers that went from right to wrong",
    "wrong_to_right": "Answers that went from wrong to right",
    "cosine": "Cosine of the two embeddings",
    "relative_error": "Their relative error",
    "mutual_knn": "Nearest neighbours kept, among the inputs",
    retrieval.NAME: f"Top {retrieval.TOP} documents kept",
}


def figure(value: float) -> str:
    """Three digits of its distance from 0, or two of that from 1."""
    return number(value) if 0.5 < value < 2 else f"{value:z.3g}"


def written(measure: str, value: float) -> str:
    return percent(value) if measure in _SHARES else figure(value)


def quoted(text: str) -> str:
    line = text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…"
    return "“" + line.replace("\n", "↵") + "”"


def _on(split: object) -> str:
    return f" on {split}" if split else ""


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
    names: Mapping[str, str]
    parity: ParityAccount
    unscored: str
    """Why there are no scores, if that is so."""

    @cached_property
    def cells(self) -> pd.DataFrame:
        return labelled(self.tables["similarity"])

    @property
    def results(self) -> pd.DataFrame:
        return self.cells[self.cells["component_a"] == self.result]

    @property
    def errors(self) -> pd.DataFrame:
        return self.cells[self.cells["measure"] == "relative_error"].dropna(subset="value")

    def paragraphs(self) -> list[str]:
        return [self.verdict(), *self.findings(), *self._worst()]

    def findings(self) -> Iterator[str]:
        """All that lies between the verdict and the worst examples."""
        yield from self.parity.differences()
        if self.unscored:
            yield f"There are no scores. {self.unscored}"
        else:
            if self.parity.failure() and (self.not_finite or len(self.tables["requirements"])):
                yield f"On the scores alone: {self._verdict_of_scores()}"
            yield from self.parity.caveats()
            yield from self.behaviour()
            yield self.place()
            yield from self.cause.paragraphs()
        yield from self.parity.others()

    def checked(self) -> str:
        reference, candidate = (
            f"the {role} ({name})" if name else f"the {role}" for role, name in self.names.items()
        )
        if len(names := set(self.names.values())) == 1 and all(names):
            candidate = "a candidate made from the same model"
        examples = (
            "" if self.unscored else f", on {counted(len(self.tables['examples']), 'example')}"
        )
        return f"A check of {candidate} against {reference}{examples}."

    def verdict(self) -> str:
        return self.parity.failure() or self._verdict_of_scores()

    def _verdict_of_scores(self) -> str:
        rows = self.tables["requirements"].to_dict("records")
        if self.not_finite:
            where = joined(
                f"{each.broken:,} of {counted(each.inputs, 'input')} "
                f"({percent(each.broken / each.inputs)}){' of ' * bool(each.split)}{each.split}"
                for each in self.not_finite
            )
            return f"Failed: the candidate gives NaN or infinity on {where}."
        if not rows:
            return f"No verdict, since no requirement was set. {self._gist()}."
        if not (broken := [row for row in rows if row["outcome"] != HOLDS]):
            held = joined(row["requirement"] for row in rows)
            return f"Passed: {held} {'hold' if rows[1:] else 'holds'}."
        failed = [row for row in broken if row["outcome"] == FAILS]
        opening = "Failed" if failed else "Not passed, though more inputs would settle it"
        if not failed and any(_is_within(row) for row in broken):
            opening = "Not passed"
        elif not failed and any(
            row["limit"] in (0, 1) and row["measure"] in _SHARES for row in broken
        ):
            opening = "Not passed, since no sample can show that every answer would be so"
        return f"{opening}: {'; '.join(map(self._broken, failed or broken))}."

    def _broken(self, row: Cell) -> str:
        where = ("" if row["component"] == self.result else f" at {row['component']}") + _on(
            row["split"]
        )
        at_most = "<=" in row["requirement"]
        found = f"{row['measure']}{where} is {figure(row['value'])}"
        if _is_within(row):
            return f"{found}, but {row['note']}"
        if row["outcome"] != FAILS:
            could = f"could be as {'high' if at_most else 'low'} as {figure(row['bound'])}"
            found += f" but {could if math.isfinite(row['bound']) else 'has no bound on so few'}"
            found += f" ({row['note']})" if row["note"] else ""
        return f"{found}, and must be at {'most' if at_most else 'least'} {row['limit']:.12g}"

    def _gist(self) -> str:
        known = self.results.dropna(subset="value").sort_values("value")
        cells = {cell["measure"]: cell for cell in known[::-1].to_dict("records")}
        if cell := cells.get("same_prediction"):
            return (
                f"The candidate gives the reference's answer on {percent(cell['value'])} of "
                f"{counted(cell['rows'], 'prediction')}{_on(cell['split'])}"
            )
        for measure, what in [
            (retrieval.NAME, "top documents"),
            ("mutual_knn", "nearest neighbours"),
        ]:
            if cell := cells.get(measure):
                kept = f"{percent(cell['value'])} of the reference's {what}"
                return f"The candidate keeps {kept}{_on(cell['split'])}"
        cell = known.iloc[0].to_dict()
        return f"The candidate's {cell['measure']} is {figure(cell['value'])}"

    def moved(self) -> pd.DataFrame:
        """How far the result moved, as a table for people."""
        rows, cells = [], self.results.to_dict("records")
        for row in self.tables["accuracies"].to_dict("records"):
            own = {"measure": "accuracy", "value": row["accuracy"], "note": ""}
            cells.append(row | own | {"what": f"Answers that the {row['model']} gets right"})
        for cell in cells:
            value, low, high = (
                "" if pd.isna(cell[name]) else written(cell["measure"], cell[name])
                for name in ("value", "low", "high")
            )
            rows.append(
                {
                    "Inputs": cell["split"],
                    "What": cell.get("what") or _IN_WORDS.get(cell["measure"], ""),
                    "Measure": cell["measure"],
                    "Value": value or "none",
                    "95% interval": f"{low} to {high}" if low else "",
                    "Note": cell["note"],
                }
            )
        return _filled(pd.DataFrame(rows))

    def behaviour(self) -> Iterator[str]:
        for split, own in self.results.groupby("split", sort=False):
            cells = {
                cell["measure"]: cell for cell in own.dropna(subset="value").to_dict("records")
            }
            if not cells:
                continue
            sentences = list(
                _of_outputs(cells, self.perplexities.get(str(split)))
                if self.result == LOGITS
                else _of_embeddings(cells)
            )
            sentences += [
                f"{name} is {with_interval(cell)}."
                for name, cell in cells.items()
                if name not in _IN_WORDS
            ]
            sentences += self._of_accuracy(str(split))
            sentences += self._of_first_predictions(str(split))
            if own["low"].isna().all() and (note := own["note"].iloc[0]):
                sentences.append(f"{note[0].upper()}{note[1:]}.")
            yield (f"On {split!s}: " if split else "") + " ".join(sentences)

    def _of_accuracy(self, split: str) -> Iterator[str]:
        table = self.tables["accuracies"]
        if rows := table[table["split"] == split].to_dict("records"):
            before, after = (
                with_interval(row | {"measure": "accuracy", "value": row["accuracy"]})
                for row in rows
            )
            yield f"The reference's accuracy is {before}, and the candidate's {after}."

    def _of_first_predictions(self, split: str) -> Iterator[str]:
        firsts = self.tables["first_predictions"]
        for row in firsts[firsts["split"] == split].to_dict("records"):
            divergence = row["kl_divergence"]
            mean = f"a mean KL divergence of {figure(divergence)}, and "
            yield (
                f"With no start token, each text's first prediction rests on one token, so those "
                f"{row['rows']:,} are left out: they have {'' if pd.isna(divergence) else mean}"
                f"{percent(row['same_prediction'])} agreement."
            )

    def place(self) -> str:
        """Where it broke."""
        (culprit, _, reason, split, *_), errors = self.cause.blame, self.errors
        if self.not_finite:
            return f"The first component that is not finite is {culprit}."
        if culprit is None:
            text = _NOT_SOUGHT if reason == NOT_ASKED else f"No culprit is named: {reason}."
            if len(errors) and (most := errors["value"].max()) > 0:
                worst = errors.iloc[errors["value"].argmax()]
                where = f"{worst['component_a']}{_on(worst['split'])}"
                text += f" The relative error is greatest at {where} ({figure(most)})."
            return text
        text = f"The damage begins at {self.cause.named(culprit)}{_on(split)}"
        if culprit in set(errors["component_a"]):
            text += f", where {self._jump(culprit, split)}"
        return f"{text}. {self.cause.of_the_culprit()}"

    def _jump(self, layer: str, split: str) -> str:
        curve = self.errors[self.errors["split"] == split].set_index("component_a")["value"]
        if pd.isna(before := curve.shift()[layer]):
            return f"the relative error is already {figure(curve[layer])}"
        return f"the relative error goes from {figure(before)} to {figure(curve[layer])}"

    def worst(self) -> pd.DataFrame:
        """The worst examples, as a table for people."""
        rows, examples = self.tables["disagreements"], self.tables["examples"]
        if FINITE in examples:
            some = examples[examples[FINITE] == 0].head(10).dropna(axis=1).drop(columns=FINITE)
            return _filled(some.rename(columns=_EXAMPLE_HEADINGS))
        if len(rows):
            table = rows.assign(differing=rows["differing"].map(percent))
            names = {"split": "Inputs", "example": "Example", "input": "Text"}
            names |= {"context": "After reading", "prediction_a": "Reference"}
            names |= {"prediction_b": "Candidate", "differing": "Share that differs"}
            return _filled(table[list(names)].rename(columns=names))
        for measure in DIVERGENCES:
            if measure in examples:
                some = examples[examples[measure] > 1e-6].nlargest(10, measure)
                return _filled(some.rename(columns=_EXAMPLE_HEADINGS))
        return pd.DataFrame()

    def _worst(self) -> Iterator[str]:
        rows = self.worst()
        if "Inputs" in rows:  # each set's worst first
            rows = rows.iloc[rows.groupby("Inputs").cumcount().to_numpy().argsort(kind="stable")]
        for row in rows.head(_QUOTED).to_dict("records"):
            example = f"Example {row['Example']}{_on(row.get('Inputs'))}"
            if "Reference" not in row:
                what = "are not finite" if self.not_finite else "moved most"
                yield f"{example} is among those that {what}: {quoted(row['Text'])}."
                continue
            context = row.get("After reading")
            read = f"after {quoted(context)}" if context else quoted(row["Text"])
            if row["Reference"] == row["Candidate"]:
                yield f"{example}, {read}: {row['Share that differs']} of the top documents change."
            else:
                yield (
                    f"{example}, {read}: the reference answers {quoted(row['Reference'])}, and the "
                    f"candidate {quoted(row['Candidate'])}."
                )


def _is_within(row: Cell) -> bool:
    """Whether a requirement's bound is within its limit, so that only its note can unsettle it."""
    at_most = "<=" in row["requirement"]
    return bool(row["bound"] <= row["limit"] if at_most else row["bound"] >= row["limit"])


def _filled(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, (table != "").any()]


def with_interval(cell: Cell) -> str:
    write = partial(written, cell["measure"])
    value, low, high = (cell[name] for name in ("value", "low", "high"))
    return write(value) + ("" if math.isnan(low) else f" ({write(low)} to {write(high)})")


def _of_outputs(cells: Mapping[str, Cell], perplexities: Sequence[float] | None) -> Iterator[str]:
    said = {name: with_interval(cell) for name, cell in cells.items()}
    if "same_prediction" in cells:
        count = counted(cells["same_prediction"]["rows"], "prediction")
        share = said["same_prediction"].replace("(", "(95% interval ")
        yield f"Of {count}, {share} are the same."
    if {
        "kl_divergence",
        "kl_divergence:quantile=0.5",
        "kl_divergence:quantile=0.99",
    } <= said.keys():
        yield (
            f"The KL divergence has a mean of {said['kl_divergence']}, a median of "
            f"{said['kl_divergence:quantile=0.5']} and a 99th percentile of "
            f"{said['kl_divergence:quantile=0.99']}."
        )
    if perplexities:
        yield (
            f"Perplexity goes from {perplexities[0]:.5g} to {perplexities[1]:.5g}, a ratio of "
            f"{said['perplexity_ratio']}."
        )
    if (lost := cells.get("right_to_wrong")) and (won := cells.get("wrong_to_right")):
        counts = [round(cell["value"] * cell["rows"]) for cell in (lost, won)]
        verdict = "could be chance" if lost["p_value"] > 0.05 else "is more than chance"
        yield (
            f"{counted(counts[0], 'answer')} went from right to wrong, and {counts[1]:,} from "
            f"wrong to right. By a paired test, the difference {verdict} "
            f"(p = {lost['p_value']:.2g})."
        )


def _of_embeddings(cells: Mapping[str, Cell]) -> Iterator[str]:
    if cell := cells.get("cosine"):
        yield f"The two models' vectors for one input have a cosine of {with_interval(cell)}."
    if not cell or cell["value"] < 0.9:
        yield "Their vectors cannot be mixed, so any that are stored must be made again."
    elif cells["relative_error"]["value"] > 0.01 + 2 * math.sqrt(2 * abs(1 - cell["value"])):
        yield "But their lengths differ, which matters to a search by distance or dot product."
    if cell := cells.get("mutual_knn"):
        yield f"Of an input's nearest neighbours, {with_interval(cell)} stay so."
    if cell := cells.get(retrieval.NAME):
        yield f"Of a query's top {retrieval.TOP} documents, {with_interval(cell)} survive."
