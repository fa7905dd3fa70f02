"""The figures that are about brackets: depth, openers, and the hand-built solution."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import (
    LAST_POINT,
    MEAN,
    MEAN_LINES,
    WHAT_IS_SHOWN,
    by_level,
    last_scores,
    last_steps,
    mean_tooltip,
    model_dots,
    name_of,
    of_condition,
    over_training,
    unlearned,
    value_axis,
)
from twinlens.lab.paper.evidence import trained_depth
from twinlens.lens.components import LOGITS
from twinlens.lens.report.marks import DASHED, SOLID, TICK, colour, keyed_line, keyed_point, tooltip
from twinlens.lens.report.style import GREY, NAVY, Chart, Figure, data, score, styled

TERMS = {
    "depth": "how many brackets are open at a position.",
    "out of distribution": "on sentences unlike those of training: deeper, or with new patterns.",
    "keys and queries": "a position attends to those whose keys best match its query.",
    "head": "one of the attention mechanisms of a layer.",
    "probe": "a linear classifier, fitted to predict the depth from a model's activations.",
    "opener": "the opening bracket that is to be closed.",
}
"""What these figures, and the paper's claims, take as known."""
_LIMIT, _OPENER = "Deepest in training", "The opener"
_DASHES = {MEAN: SOLID, _LIMIT: DASHED}


def by_depth(
    study: StudyTables, table: pd.DataFrame, y: alt.Y, count: str, *, width: int, height: int
) -> Chart:
    """A dot for each model and a line for each condition. Training stops at the dashed line."""
    x = alt.X("depth:Q", title="Depth", scale=alt.Scale(zero=False, nice=False))
    base = alt.Chart(width=width, height=height).encode(x.axis(tickMinStep=1, format="d"))
    deepest = trained_depth(study)
    limit = (
        base.transform_aggregate(rows="count()")
        .transform_calculate(depth=str(deepest + 0.5), deepest=str(deepest), models="'all'")
        .mark_rule(color=GREY, strokeWidth=1.5)
        .encode(
            tooltip=[
                alt.Tooltip("models:N", title="Models"),
                alt.Tooltip("deepest:Q", title=_LIMIT),
            ]
        )
    )
    names = {"depth": "Depth", count: "Predictions"}
    return alt.layer(
        keyed_line(limit, _LIMIT, _DASHES),
        *by_level(study, table, base, y, names, _DASHES),
    )


def accuracy_by_depth(study: StudyTables) -> Iterator[Figure]:
    if not paper.applies_to(study.outline) or study["accuracy_by_depth"].empty:
        return
    table = study.with_condition(study["accuracy_by_depth"].query("split == 'unseen_depth'"))
    table = table.assign(measure="accuracy", value=table["accuracy"])
    table = table[["model", "condition", "split", "step", "measure", "depth", "value", "closers"]]
    y = value_axis("Closing-bracket accuracy")
    chart = by_depth(study, table, y, "closers", width=480, height=240)
    yield Figure(
        "accuracy_by_depth",
        "Accuracy by depth",
        "Each dot is one model on unseen depths at the end of training, and lines join the means "
        "over seeds. Depths to the right of the dashed line never occur in training.",
        styled(chart.properties(data=data(table))),
    )


def projected_model(study: StudyTables) -> str:
    """The one whose projections are drawn: the widest of the first architecture."""
    models = study.models.loc[study["projections"]["model"].unique()]
    return str(models[models["architecture"] == models["architecture"].iloc[0]]["width"].idxmax())


def projections(study: StudyTables) -> Iterator[Figure]:
    table = study["projections"]
    if table.empty:
        return
    name = projected_model(study)
    table = table[table["model"] == name].sort_values("depth", kind="stable")
    table = table.assign(step=last_steps(study, table["model"]))
    chart = (
        alt.Chart(data(table), width=280, height=220)
        .mark_circle(size=14, opacity=0.9, aria=False)
        .encode(
            alt.X("x:Q", title="First singular vector").axis(grid=False, tickCount=5),
            alt.Y("y:Q", title="Second singular vector").axis(grid=False, tickCount=5),
            alt.Color("depth:Q", title="Depth").scale(scheme="viridis"),
            tooltip=[
                *tooltip({"model": "Model", "depth": "Depth"}, "x", "First", interval=False),
                score("y", "Second"),
            ],
        )
    )
    rows = [
        chart.transform_filter(alt.FieldEqualPredicate(field="component", equal=component)).facet(
            column=alt.Column("split:N"), row=alt.Row("component:N")
        )
        for component in table["component"].unique()
    ]
    yield Figure(
        "projections",
        "Keys and queries, coloured by depth",
        f"Each dot is one position in a sentence, as {name} represents it. The axes are the two "
        "directions in which its activations vary most on training sentences (train), which stop "
        f"at depth {trained_depth(study)}. If the colours separate, the model tracks depth."
        + (" This model did not learn the task." if unlearned(study, [name]) else ""),
        styled(alt.vconcat(*rows)),
    )


def attention(study: StudyTables) -> Iterator[Figure]:
    table = study["attention"]
    if table.empty:
        return
    table = table.assign(
        step=last_steps(study, table["model"]),
        panel=table["component"] + ", head " + table["head"].astype(str),
        predicts=table["position"].astype(str) + "  " + table["predicts"],
        token=table["looks_at"].astype(str) + "  " + table["token"],
    )
    controls = {
        field: alt.param(
            name=field,
            value=table[field].iloc[0],
            bind=alt.binding_select(options=list(table[field].unique()), name=f"{title} "),
        )
        for field, title in (("model", "Model"), ("split", "Sentence from"))
    }
    names = {"model": "Model", "predicts": "The query that predicts", "token": "attends to the key"}
    base = alt.Chart(width=alt.Step(14), height=alt.Step(14)).encode(
        alt.X("token:O", sort=alt.EncodingSortField("looks_at", "min")).title(
            "Key: the token that is attended to"
        ),
        alt.Y("predicts:O", sort=alt.EncodingSortField("position", "min")).title(
            ["Query: the position that attends,", "and the token that it must predict"]
        ),
        tooltip=tooltip(names, "weight", "Weight", interval=False),
    )
    # Opacity starts from the page's own colour, light or dark. The root shows small weights.
    weight = (
        alt.Opacity("weight:Q", title="Attention weight")
        .scale(type="sqrt", domain=[0, 1], range=[0, 1])
        .legend(values=[0.1, 0.25, 0.5, 1], format=".2f", symbolSize=250)
    )
    matches = base.transform_filter("datum.match").mark_point(color="#e8590c", size=70, opacity=1)
    layers = [base.mark_rect(color=NAVY).encode(weight)]
    if table["match"].any():
        layers.append(keyed_point(matches, _OPENER, {_OPENER: "circle"}, "transparent"))
    chart = (
        alt.layer(*layers)
        .facet(alt.Facet("panel:N"), data=data(table), columns=2)
        .add_params(*controls.values())
        .transform_filter("datum.model == model && datum.split == split")
    )
    yield Figure(
        "attention",
        "What each attention head attends to",
        "Each row attends to the columns, so read across a row: its weights sum to 1. A row is a "
        "query, labelled with the token that it must predict, and a column is a key, labelled "
        "with the token that is read there. “(a” opens a bracket of kind a, and “a)” closes it. "
        "In a row that predicts a closing bracket, a ring marks the matching opener. The weights "
        "are those of the first seed, at the end of training.",
        styled(chart),
        interactive=True,
    )


def algorithm(study: StudyTables) -> Iterator[Figure]:
    if study["algorithm"].empty:
        return
    table = study.with_condition(study["algorithm"]).assign(split="unseen_depth")
    rows, captions = [], []

    def add_row(chart: Chart, shown: pd.DataFrame) -> None:
        columns = alt.Column("panel:N", sort=list(shown["panel"].unique()))
        rows.append(chart.facet(column=columns, data=data(shown)))

    def titled(readings: pd.DataFrame, score: str) -> pd.DataFrame:
        names = {"probe": f"Probe's {score}: ", "match": "Attention on the opener: "}
        measures = {"probe": f"probe_{score}", "match": "attention_on_opener"}
        return readings.assign(
            measure=readings["reading"].map(measures),
            panel=readings["reading"].map(names) + readings["component"],
        )

    y = value_axis("Share")
    trained = titled(table[table["step"] > 0], "accuracy")
    trained = trained.assign(right=trained["value"] * trained["rows"])
    keys = ["model", "condition", *WHAT_IS_SHOWN, "panel"]
    sums = trained.groupby(keys, sort=False)
    curves = (sums["right"].sum() / sums["rows"].sum()).rename("value").reset_index()
    if curves["step"].nunique() > 1:
        chart = over_training(study, curves, y, "Share", width=240, height=160, dashes=_DASHES)
        add_row(chart, curves)
        captions.append(f"The top row follows training. {MEAN_LINES} {LAST_POINT}")

    last = table[table["step"] == last_steps(study, table["model"])]
    by_score = [titled(last, "recall")]
    if "precision" in last:  # earlier runs did not keep it
        by_score.append(titled(last.assign(value=last["precision"]), "precision"))
    for shown in by_score:
        shown = shown[[*keys, "depth", "value", "rows"]].dropna()
        if len(shown):
            add_row(by_depth(study, shown, y, "rows", width=240, height=160), shown)
    if len(last):
        captions.append(
            "The panels by depth are from the end of training. Recall is the share of positions at "
            "a depth that the probe classifies correctly, and precision is how often the probe is "
            "right when it predicts that depth."
        )
    if rows:
        yield Figure(
            "algorithm",
            "Do the models track depth, and attend to the matching bracket?",
            "One way to solve the task is to track depth, and attend to the latest bracket opened "
            "at that depth. The panels show how well a linear probe predicts the depth from keys "
            "and from queries, and how much of the best head's attention falls on the opener, all "
            "on unseen depths. " + " ".join(captions),
            styled(alt.vconcat(*rows)),
        )


def construction(study: StudyTables) -> Iterator[Figure]:
    built = study.models.index[study.models["family"] == "construction"]
    if built.empty or study.scores.empty:
        return
    panels = [(name, study.inside) for name in ("layer2.key", "layer2.query", "final")]
    table = pd.concat(
        last_scores(study, *panel).assign(panel=name_of(*panel))
        for panel in (*panels, (LOGITS, study.outside))
    )
    first = table["model_a"] == built[0]
    table = table.assign(model=table["model_b"].where(first, table["model_a"]))
    table = study.with_condition(table[first | (table["model_b"] == built[0])])
    if table.empty:
        return
    columns = ["model", "condition", *WHAT_IS_SHOWN, "panel", "value", "low", "high", "interval"]
    x = alt.X("value:Q", title="Score against construction", scale=alt.Scale(zero=False))
    base = alt.Chart(width=170, height=alt.Step(10)).encode(
        alt.Y("condition:N", title=None, sort=study.conditions).axis(grid=True),
        colour("split", "Split", study.splits, table["split"]),
        alt.YOffset("split:N", sort=study.splits),
    )
    whose = of_condition(study) | {"split": "Split"}
    means = base.mark_point(shape=TICK, filled=True, size=70, opacity=1).encode(
        x.aggregate("mean"), tooltip=mean_tooltip(whose, "Mean score")
    )
    dots = model_dots(base, unlearned(study, table["model"]), size=35, opacity=0.7).encode(
        x, tooltip=tooltip({"model": "Model", "split": "Split"})
    )
    chart = alt.layer(means, dots).facet(
        column=alt.Column("panel:N", sort=list(table["panel"].unique())), data=data(table[columns])
    )
    yield Figure(
        "construction",
        "Similarity to the hand-built solution",
        "Each dot is a trained model's score against “construction”, a Transformer whose weights "
        "were set by hand so that it is always right (Yao et al. 2021). A bar marks the mean "
        "over seeds. Recurrent networks have no keys or queries.",
        styled(chart),
    )
