"""Which tokens of a chat are the assistant's, under templates of several kinds."""

from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import twinlens as tl
from tests.lens.chats.templates import (
    CHANNELS,
    DATED,
    PLAIN,
    RESULT,
    THINKING,
    TOOLS,
    assistant,
    language_model,
    tokenizer,
    user,
)
from twinlens.lens.inputs import tokenising
from twinlens.lens.io.chats import Chat

TOKENIZER = tokenizer()
OSLO = '<call>{"name": "find", "arguments": {"place": "Oslo"}}</call>'
AGENT = [
    {"role": "system", "content": "Be brief."},
    user("Hello."),
    assistant("Hi.", reasoning_content="A greeting."),
    user("Weather?"),
    assistant("", "Oslo", reasoning_content="Look."),
    RESULT,
    assistant("Wet.", reasoning_content="Rain."),
]


def scored(template, messages):
    """Each run of scored tokens, as text."""
    chat = Chat.of(messages, tools=TOOLS)
    ids, marks = tokenising.of_a_chat(TOKENIZER, template, chat, {})
    assert ids.tolist() == tokenising.ids_of_chat(TOKENIZER, template, chat)
    runs = groupby(zip(ids.tolist(), marks, strict=True), key=lambda pair: pair[1])
    return [TOKENIZER.decode([token for token, _ in run]) for marked, run in runs if marked]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["Hi.<end>", "Wet.<end>"]),
        (
            THINKING,
            [
                "Hi.<end>",
                f"<think>\nLook.\n</think>\n\n{OSLO}<end>",
                "<think>\nRain.\n</think>\n\nWet.<end>",
            ],
        ),
        (DATED, ["Hi.<end>", 'find {"place": "Oslo"}<wait>', "Wet.<end>"]),
        (
            CHANNELS,
            [
                " final:Hi.<end>",
                ' aside:Look.<end><go>assistant to find:{"place": "Oslo"}<wait>',
                " aside:Rain.<end><go>assistant final:Wet.<end>",
            ],
        ),
    ],
    ids=["plain", "thinking", "dated", "channels"],
)
def test_calls_and_reasoning_are_the_assistants(template, expected):
    assert scored(template, AGENT) == expected


def test_reasoning_within_the_content_and_turns_of_no_weight():
    turn = assistant("<think>\nHm.\n</think>\n\nYes.")
    messages = [user("A?"), turn, user("B?"), assistant("No.", weight=0), user("C?"), turn]
    assert scored(THINKING, messages) == ["Yes.<end>", turn["content"] + "<end>"]


def test_a_template_that_counts_characters_is_still_followed():
    counting = PLAIN.replace("'<end>", "'<end>' + m.content | length | string + '")
    found = scored(counting, [user("A?"), assistant("One"), user("B?"), assistant("Two")])
    assert [text[:8] for text in found] == ["One<end>", "Two<end>"]


WORDS = st.lists(st.sampled_from(["x", "assistant", ".", '"}']), min_size=1, max_size=3).map(
    " ".join
)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), WORDS, WORDS, st.lists(WORDS, max_size=2)), min_size=1))
def test_a_turn_is_what_follows_the_generation_prompt(turns):
    """Its slow twin renders every beginning of the chat."""
    template = THINKING.replace("loop.index0 > seen.question and (loop.last or thought)", "thought")
    messages, expected = [], []
    for thinks, question, answer, calls in turns:
        messages.append(RESULT if messages and "tool_calls" in messages[-1] else user(question))
        options = {"chat_template": template, "tokenize": False}
        prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, **options)
        messages.append(assistant(answer, *calls, reasoning_content=question * thinks))
        expected.append(TOKENIZER.apply_chat_template(messages, **options)[len(prompt) : -1])
    assert scored(template, messages) == expected


def test_the_text_that_is_rendered_grows_with_the_chats_length(monkeypatch):
    render, sizes = TOKENIZER.apply_chat_template, []

    def counting(*given, **options):
        sizes[-1] += len(text := render(*given, **options))
        return text

    monkeypatch.setattr(TOKENIZER, "apply_chat_template", counting)
    for count in (20, 80):
        sizes.append(0)
        assert len(scored(THINKING, AGENT[1:] * count)) == 3 * count
    assert sizes[1] < 4.2 * sizes[0]


def test_the_date_is_always_the_same():
    template = "{{ strftime_now('%A %-d %B %Y, %H:%M 1%%') }}" + DATED
    ids = tokenising.ids_of_chat(TOKENIZER, template, Chat.of([user("A?")]), prompt=True)
    assert TOKENIZER.decode(ids) == (
        "Friday 26 July 2024, 12:00 1%<go>system\nToday: 26 Jul 2024\n<end>"
        "<go>user\n\nA?<end><go>assistant\n\n"
    )


def test_a_developer_is_the_system_and_tools_may_have_their_own_template():
    named = tokenizer({"default": PLAIN, "tool_use": THINKING})
    chat = Chat.of([{"role": "developer", "content": "Be brief."}], tools=TOOLS)
    text = named.decode(tokenising.ids_of_chat(named, PLAIN, chat))
    assert "find" in text
    assert text.endswith("<go>system\nBe brief.<end>\n")


def test_what_a_template_leaves_out_or_refuses_is_said():
    model, rows = language_model(), [{"messages": AGENT, "tools": TOOLS}]
    plain, thinking, dated = (
        tl.subject(model, tokenizer=tokenizer(x)) for x in (PLAIN, THINKING, DATED)
    )
    assert "the chats' reasoning, tool calls and tools" in tl.capture(plain, rows).reading
    assert "leaves out" not in tl.capture(thinking, rows).reading
    with pytest.raises(tl.InputError, match=r"begins 'user: Both.*One call at a time"):
        tl.capture(dated, [[user("Both?"), assistant("", "Oslo", "Rome")]])
