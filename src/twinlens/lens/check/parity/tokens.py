"""Whether the candidate's own tokeniser and chat template give the reference's ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from twinlens.errors import InputError, counted, first_line
from twinlens.lens.check.parity import probes
from twinlens.lens.check.parity.rows import DIFFERS, SAME, Row, shown
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.templates import Renderer, default_template
from twinlens.lens.inputs.text import Tokens
from twinlens.lens.inputs.token_text import one_token_text
from twinlens.lens.inputs.tokenizer_file import TokenizerFile
from twinlens.lens.io.chats import Chat

_AT_ONCE = 1000
_TOKENS_SHOWN = 4
_CHARACTERS_BEFORE = 20
_MARKER = re.compile(r"<\S+>|\[\S+\]")
"""An added token such as `<think>`. Engines treat added runs of spaces each in their own way."""

Ids = list[int]


class Tokenizers:
    """The two models' own, with the inputs that they are given."""

    def __init__(
        self, ours: Any, theirs: Any, inputs: Mapping[int, str], known: Mapping[str, Tokens]
    ) -> None:
        """The `inputs` are by their numbers. `known` has what the reference made of some."""
        self._known = known
        self._ours, self._theirs, self._inputs = ours, theirs, inputs
        self.our_file, self.their_file = TokenizerFile.of(ours), TokenizerFile.of(theirs)

    # The tokeniser

    def tokenizer_row(self) -> Row:
        readings = {"": self._theirs}
        ours, theirs = self.our_file, self.their_file
        if theirs and not (ours and ours.splitting == theirs.splitting):
            readings["as its tokenizer.json is written, "] = theirs.applied_to(self._theirs)
        for how, tokenizer in readings.items():
            if difference := self._first_difference(tokenizer):
                return Row("tokenizer", DIFFERS, how + difference)
        text = probes.TEXTS[0]
        expected, found = (
            x.decode(_ids(x, [text], False)[0]).strip() for x in (self._ours, self._theirs)
        )
        if expected == text != found:
            return Row("tokenizer", DIFFERS, f"it decodes {shown(text)} as {shown(found)}")
        tried = f"{counted(len(self._inputs), 'input')} and " if self._inputs else ""
        return Row("tokenizer", SAME, f"on {tried}the built-in strings")

    @cached_property
    def _as_written(self) -> Any:
        return self.our_file.applied_to(self._ours) if self.our_file else self._ours

    def _first_difference(self, theirs: Any) -> str:
        """It may match the reference either as transformers loads that, or as its file says."""
        for named, whole in self._texts():
            texts = list(named.values())
            if whole and all(text in self._known for text in texts):
                expected = [self._known[text].ids.tolist() for text in texts]
            else:
                expected = _ids(self._ours, texts, whole)
            found = _ids(theirs, texts, whole)
            if expected == found:
                continue
            written = _ids(self._as_written, texts, whole)
            for name, loaded, declared, own in zip(named, expected, written, found, strict=True):
                if own not in (loaded, declared):
                    return f"on {name}, {self._tokens_apart(declared, own, theirs)}"
        return ""

    def _texts(self) -> Iterator[tuple[dict[str, str], bool]]:
        """Some texts by name, and whether each gets its start and end tokens. Chats have theirs."""
        ours = self._ours
        plain = [(n, text) for n, text in self._inputs.items() if not isinstance(text, Chat)]
        for start in range(0, len(plain), _AT_ONCE):
            some = plain[start : start + _AT_ONCE]
            yield {f"example {n}, {shown(text)}": text for n, text in some}, True
        ends = [f"The end.{token}" for token in (ours.eos_token,) if token]
        yield {shown(text): text for text in (*probes.TEXTS, *ends)}, True
        markers = [x for x in map(str, ours.added_tokens_decoder.values()) if _MARKER.fullmatch(x)]
        if self.our_file:  # transformers may add some of its own
            markers = [text for text in markers if text in self.our_file.added_tokens]
        yield {f"the added token {shown(text)}": text for text in markers}, False
        if default_template(ours):
            yield {name: text for name, _, _, text in self._our_chats}, False

    def _tokens_apart(self, expected: Ids, found: Ids, theirs: Any) -> str:
        start = _alike_for(expected, found)
        if found[1:] == expected:
            return f"it adds the start token {_pieces(theirs, found[:1])}"
        if expected[1:] == found:
            return f"it lacks the start token {_pieces(self._ours, expected[:1])}"
        if start == len(expected):
            return f"it adds {_pieces(theirs, found[start:])} at the end"
        if start == len(found):
            return f"it lacks {_pieces(self._ours, expected[start:])} at the end"
        own, other = _pieces(theirs, found[start:]), _pieces(self._ours, expected[start:])
        if own == other:
            token = _pieces(theirs, [found[start]])
            return f"it numbers {token} {found[start]}, not {expected[start]}"
        cause = (
            "has another start token" if found[1:] == expected[1:] else "splits the text otherwise"
        )
        return f"it {cause}: {own}, where the reference has {other}"

    # The chat template

    @cached_property
    def _our_chats(self) -> list[tuple[str, Chat, bool, str]]:
        """Those that the reference's template takes: a name, the chat, whether the generation
        prompt follows, and the text."""
        chats: dict[str, tuple[Chat, bool]] = dict(probes.CHATS)
        with_tools = _rendered(self._ours, *probes.CHATS_WITH_TOOLS["tools"])
        if with_tools != _rendered(self._ours, probes.PLAIN_CHAT, False):
            chats |= probes.CHATS_WITH_TOOLS
        for number, text in self._inputs.items():
            if isinstance(text, Chat):
                chats[f"example {number}"] = text, False
        found = ((name, *each, _rendered(self._ours, *each)) for name, each in chats.items())
        return [
            (name, chat, prompt, text)
            for name, chat, prompt, text in found
            if isinstance(text, str)
        ]

    def template_row(self) -> Row:
        """Where the two give one text, any difference in its ids is the tokeniser's."""
        if not default_template(self._theirs):
            return Row("chat_template", DIFFERS, "it has none, and the reference has one")
        for name, chat, prompt, expected in self._our_chats:
            found = _rendered(self._theirs, chat, prompt)
            if isinstance(found, InputError):
                return Row(
                    "chat_template",
                    DIFFERS,
                    f"with {name}, it fails: {first_line(found.__context__ or found)}",
                )
            if found == expected or _ids(self._theirs, [found], False) == _ids(
                self._ours, [expected], False
            ):
                continue
            return Row("chat_template", DIFFERS, f"with {name}, {_texts_apart(expected, found)}")
        return Row("chat_template", SAME, f"on {counted(len(self._our_chats), 'chat')}")


def _ids(tokenizer: Any, texts: Sequence[str], whole: bool) -> list[Ids]:
    if not texts:
        return []
    if whole:
        found: Mapping[str, Any] = tokenising.tokenised(tokenizer, "", texts)
    else:
        found = tokenizer(list(texts), add_special_tokens=False, verbose=False)
    return [list(ids) for ids in found["input_ids"]]


def _rendered(tokenizer: Any, chat: Chat, prompt: bool) -> str | InputError:
    try:
        return Renderer(tokenizer, default_template(tokenizer) or "", chat)(
            chat.messages, prompt=prompt
        )
    except InputError as error:
        return error


def _alike_for(a: Sequence[Any], b: Sequence[Any]) -> int:
    apart = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(apart, min(len(a), len(b)))


def _pieces(tokenizer: Any, ids: Ids) -> str:
    return " ".join(repr(one_token_text(tokenizer, token)) for token in ids[:_TOKENS_SHOWN])


def _texts_apart(expected: str, found: str) -> str:
    alike = _alike_for(expected, found)
    start = max(0, alike - _CHARACTERS_BEFORE)
    theirs, ours = ("…" * (start > 0) + text[start:] for text in (found, expected))
    return f"it writes {shown(theirs)}, where the reference writes {shown(ours)}"
