"""Chats in the forms and files that people keep them in, and rows that are empty."""

import json

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.lens.chats.templates import RESULT, TOOLS, assistant, language_model, tokenizer, user
from tests.lens.check.models import TEXTS, tiny
from tests.lens.sources.samples import TOKENIZER
from tests.test_docs import blocks, results
from twinlens.lens.inputs.examples import open_examples
from twinlens.lens.io.chats import Chat, Completion
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"name": "find", "arguments": '{"place": "Oslo"}'}
AGENT = Chat.of(
    [SYSTEM, user("Weather?"), assistant("", "Oslo"), RESULT, assistant("Wet.")], tools=TOOLS
)
PARTS = [{"type": "text", "text": "Weat"}, {"type": "input_text", "text": "her?"}]
FORMS = {
    "OpenAI": (
        {
            "messages": [
                SYSTEM,
                user(PARTS),
                assistant(None, tool_calls=[{"type": "function", "function": CALL}]),
                RESULT,
                assistant("Wet.", tool_calls=None, refusal=None),
            ],
            "tools": TOOLS,
        },
        AGENT,
    ),
    "ShareGPT": (
        {
            "conversations": [
                {"from": "human", "value": "Weather?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "rain"},
                {"from": "GPT", "value": "Wet."},
            ],
            "system": "Be brief.",
            "tools": '[{"name": "find"}]',
        },
        AGENT,
    ),
    "Alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3"}
        | {"system": "Be brief.", "history": [["Hello.", "Hi."]]},
        Chat.of([SYSTEM, user("Hello."), assistant("Hi."), user("Add.\n1, 2"), assistant("3")]),
    ),
    "TRL": (
        {
            "prompt": [user("A?"), assistant("B."), user("C?")],
            "completion": [assistant("D.", thinking="Hm.")],
        },
        Chat.of(
            [
                *(user("A?"), assistant("B.", weight=0), user("C?")),
                assistant("D.", reasoning_content="Hm."),
            ]
        ),
    ),
    "plain TRL": ({"prompt": "Sky is", "completion": " blue"}, Completion.of("Sky is", " blue")),
}


def opened(inputs, **options):
    shared = Shared(inputs, **options).with_files(None)
    return open_examples(shared.inputs, shared, Notes())


def lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_read_alike_from_every_kind_of_file(tmp_path, form):
    row, expected = FORMS[form]
    rows = [{"id": 1} | dict.fromkeys(row), {"id": 2} | row, {"id": 3} | row]
    frame = pd.DataFrame(rows)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    lines(tmp_path / "b.jsonl", rows)
    frame.to_csv(tmp_path / "c.csv")
    as_json = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
    as_json.rename(columns=str.title).to_csv(tmp_path / "d.tsv", sep="\t", index=False)
    for inputs in (rows, frame, *tmp_path.iterdir()):
        examples = opened(inputs)
        assert (examples.items, examples.skipped) == ([expected] * 2, [0]), inputs


def test_a_named_column_is_read_in_place_of_the_form(tmp_path):
    chosen = [user("A?"), assistant("B.")]
    path = lines(tmp_path / "x.jsonl", [FORMS["Alpaca"][0] | {"chosen": chosen, "system": None}])
    assert opened(path, column="output").items == ["3"]
    assert opened(path, column="chosen").items == [Chat.of(chosen)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([user([{"type": "image_url", "image_url": {"url": "a.png"}}])], "type 'image_url'"),
        ([user("A?"), assistant(tool_calls=[{"arguments": {}}])], "'name' of a function"),
        ([user(7)], "holds 7"),
        ({"messages": [user("A?")], "tools": "[{"}, "'tools' must be a list"),
        ({"instruction": "A?", "output": "B.", "history": ["C"]}, "pairs"),
        ({"text": "A?"}, "list of messages"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    path = lines(tmp_path / "x.jsonl", [FORMS["OpenAI"][0], row])
    with pytest.raises(tl.InputError, match=f"Input 1 of .*x.jsonl.*{message}"):
        opened(path)


def test_chats_that_differ_anywhere_are_not_repeats():
    turns = [assistant("A"), assistant("A", "Oslo"), assistant("A", reasoning="Hm.")]
    rows = [{"messages": [user("Q"), turn]} for turn in [*turns, turns[0]]]
    rows.append(rows[0] | {"tools": TOOLS})
    pair = [tl.subject(language_model(seed), tokenizer=tokenizer()) for seed in (0, 1)]
    result = tl.check(*pair, rows)
    assert result.examples["kl_divergence"].round(5).nunique() == 4
    assert "(1 are repeats)" in result.readings["reference"]


def test_only_a_plain_completion_is_scored_and_it_needs_no_template(tmp_path):
    own = tokenizer(None)
    subject = tl.subject(language_model(), tokenizer=own)
    pairs = [("xy", " z"), ("x", "y z"), ("x", "")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    for found in (tl.capture(subject, rows), tl.capture(tl.record(subject, rows, to=tmp_path))):
        assert own.decode(found.labels) == " zy z"
        assert "the completions; 1 empty row skipped" in found.reading


def test_labels_groups_and_numbers_follow_the_rows_as_given(tmp_path):
    models = {
        name: tl.subject(tiny("BertForSequenceClassification", seed), tokenizer=TOKENIZER)
        for seed, name in enumerate("ab")
    }
    rng = np.random.default_rng(0)
    texts, labels, groups = TEXTS[:30], rng.integers(2, size=30), rng.integers(12, size=30)
    expected = tl.check(*models.values(), texts, labels=labels, groups=groups)

    rows = pd.DataFrame({"text": texts, "label": labels, "group": groups})
    rows = rows.set_axis([n for n in range(32) if n not in (0, 9)]).reindex(range(32))
    rows["text"].to_csv(tmp_path / "texts.csv", index=False)
    rows["label"].fillna(0).astype(int).to_csv(tmp_path / "labels.csv", index=False)
    columns = {"labels": tmp_path / "labels.csv", "groups": rows["group"]}
    record = tl.record(models["a"], rows["text"], to=tmp_path / "record", **columns)
    for result in (
        tl.check(*models.values(), tmp_path / "texts.csv", **columns),
        tl.check(record, models["b"]),
    ):
        scores = ["value", "low", "high", "rows"]
        np.testing.assert_allclose(result.table[scores], expected.table[scores])
        assert "2 empty rows skipped" in result.readings["candidate"]
        worst = result.disagreements
        assert len(worst)
        assert list(rows["text"][worst["example"]]) == list(worst["input"])

    (tmp_path / "groups.csv").write_text("author\nAda\nBo\nAda\n")
    with pytest.raises(tl.InputError, match="may be a header"):
        tl.compare(models, inputs=["", *texts[:3]], groups=tmp_path / "groups.csv")
    with pytest.raises(tl.InputError, match="Every row"):
        tl.compare(models, inputs=["", " ", None])


def test_the_forms_in_the_manual_are_read():
    rows = [json.loads(block) for block in blocks("docs/chats.md", "json")]
    kinds = [type(opened([row]).items[0]) for row in rows]
    assert kinds == [Chat] * 4 + [Completion]


@pytest.mark.slow
def test_the_example_in_the_manual():
    (result,) = results("docs/chats.md")
    assert len(set(result.groups)) == 2
