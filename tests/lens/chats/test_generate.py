"""`generate=` scores the ids that plain greedy decoding gives."""

import numpy as np
import pytest
import torch

import twinlens as tl
from tests.lens.chats.templates import DATED, TOOLS, assistant, language_model, tokenizer, user

TOKENIZER = tokenizer(DATED)
QUESTIONS = ["Why?", "Where is it?", "the end", "1 + 1", "Who said so, and when?", "x"]
ROWS = [{"messages": [user(question)], "tools": TOOLS} for question in QUESTIONS]
MOST = 20


def by_hand(model, question):
    options = {"tools": TOOLS, "add_generation_prompt": True, "return_dict": False}
    template = DATED.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    prompt = TOKENIZER.apply_chat_template([user(question)], chat_template=template, **options)
    answer = []
    while len(answer) < MOST and not {2, 3} & set(answer):
        answer.append(int(model(torch.tensor([prompt + answer])).logits[0, -1].argmax()))
    return answer


@pytest.fixture(scope="module")
def writer():
    """Its config asks for anything but greedy decoding, and it never writes a spare row."""
    model = language_model(1)
    model.lm_head.weight[len(TOKENIZER) :] = 0
    model.lm_head.weight[3] *= 1.5  # so that some answers come to a stop
    answers = [by_hand(model, question) for question in QUESTIONS]
    model.generation_config.update(
        repetition_penalty=5.0,
        no_repeat_ngram_size=1,
        suppress_tokens=[answers[0][0]],
        forced_eos_token_id=2,
        min_new_tokens=MOST,
        num_beams=2,
        stop_strings=["a"],
    )
    return model, answers


def test_the_generated_ids_reach_another_model_through_a_record(tmp_path, writer):
    model, answers = writer
    assert {len(x) == MOST for x in answers} == {True, False}
    assert any(
        TOKENIZER.encode(TOKENIZER.decode(x, skip_special_tokens=True)) != x for x in answers
    )
    settings = model.generation_config.to_dict()
    subject = tl.subject(model, tokenizer=TOKENIZER)
    record = tl.record(subject, ROWS, to=tmp_path, generate=MOST, layers="hidden.1")
    assert model.generation_config.to_dict() == settings

    found = tl.capture(record)
    assert list(found.labels) == list(np.concatenate(answers))
    assert list(found["logits"].argmax(axis=1)) == list(found.labels)
    copy = tl.subject(model, tokenizer=tokenizer(DATED))
    for result in (tl.check(record, copy), tl.check(subject, copy, ROWS, generate=MOST)):
        row = result.table.query("measure == 'kl_divergence'").iloc[0]
        assert row["rows"] == len(found.labels)
        assert row["value"] < 1e-8


def test_a_model_with_another_vocabulary_reads_the_answers_as_text(writer):
    model, answers = writer
    other, seen = language_model(), []
    theirs = tokenizer(DATED, reverse=True)
    other.model.embed_tokens.register_forward_hook(lambda _, ids, out: seen.extend(ids[0].tolist()))
    subjects = {
        "a": tl.subject(model, tokenizer=TOKENIZER),
        "b": tl.subject(other, tokenizer=theirs),
    }
    tl.compare(subjects, "cka", inputs=ROWS, generate=MOST, pool="last")
    for answer in answers:
        text = TOKENIZER.decode(answer, skip_special_tokens=True).strip()
        assert any(f"assistant\n\n{text}<end>" in theirs.decode(ids) for ids in seen)


def test_an_empty_answer_is_written_and_a_long_prompt_shortens_only_its_own(tmp_path, writer):
    model, answers = writer
    longest = max(range(len(answers)), key=lambda number: len(answers[number]))
    short = tokenizer(DATED)
    short.model_max_length = 200
    rows = [{"messages": [user(QUESTIONS[longest]), assistant("")], "tools": TOOLS}]
    rows += [[], [user("x" * 300)]]
    with pytest.warns(tl.ScoreWarning, match="longer than"):
        record = tl.record(tl.subject(model, tokenizer=short), rows, to=tmp_path, generate=MOST)
    with pytest.warns(tl.ScoreWarning, match="longer than"):
        found = tl.capture(record)
    assert list(found.labels) == answers[longest]
    assert "1 empty row skipped" in found.reading
