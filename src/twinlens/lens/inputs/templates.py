"""A chat as the text that a template makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2

from twinlens.errors import InputError, first_line
from twinlens.lens.io.chats import REASONING, Chat, Message, Messages

TODAY = datetime(2024, 7, 26, 12, tzinfo=UTC)
"""For every template on every day. It is the date that Llama 3's templates fall back on."""

_DATE_CODES = {
    code: TODAY.strftime(code) for code in (f"%{x}" for x in "aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZf")
}
_DATE_CODES |= {f"%-{x}": _DATE_CODES[f"%{x}"].lstrip("0 ") or "0" for x in "deHIjmMS"}
# transformers lets only plain data into a template, so its function is replaced by a macro.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes.items() if code in format %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text.replace('%%', '%') }}{% endmacro %}\n"
)


def default_template(tokenizer: Any) -> str | None:
    """A tokeniser may have several, by name, and none of them for a plain chat."""
    own = getattr(tokenizer, "chat_template", None)
    return (own.get("default") if isinstance(own, Mapping) else own) or None


@dataclass(frozen=True)
class Renderer:
    """One template, for the messages of one chat or for others in their place."""

    tokenizer: Any
    template: str
    chat: Chat

    def __call__(self, messages: Messages, *, prompt: bool = False) -> str:
        """With `prompt`, it ends with the generation prompt."""
        template, variables = self._template(), {}
        if "strftime_now" in template:
            template, variables = _DATE_MACRO + template, {"date_codes": _DATE_CODES}
        knows_developers = "developer" in template
        try:
            text = self.tokenizer.apply_chat_template(
                [_for_a_template(each, knows_developers=knows_developers) for each in messages],
                chat_template=template,
                tools=self.chat.tools or None,
                add_generation_prompt=prompt,
                tokenize=False,
                **variables,
            )
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            ArithmeticError,
            LookupError,
            RecursionError,
        ) as error:
            raise InputError(
                f"The chat template refuses the chat that begins {self.chat[:60]!r}: "
                f"{first_line(error).rstrip('.')}. Correct that chat."
            ) from None
        return str(text)

    def _template(self) -> str:
        """Some tokenisers have a second template, for chats with tools."""
        named = self.tokenizer.chat_template
        if self.chat.tools and isinstance(named, Mapping) and named.get("default") == self.template:
            return str(named.get("tool_use", self.template))
        return self.template


def _for_a_template(message: Message, *, knows_developers: bool) -> Message:
    if message["role"] == "developer" and not knows_developers:
        return message | {"role": "system"}
    if reasoning := message.get(REASONING):  # templates look for it under three names
        return message | {"reasoning": reasoning, "thinking": reasoning}
    return message
