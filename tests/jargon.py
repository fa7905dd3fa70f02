"""Words that readers would have to translate, since the field has its own for each."""

import re

_JARGON = re.compile(
    r"\b(?:likeness|floors?|links?|foretell\w*|(?:un)?familiar|measures? of role|parting"
    r"|part ways|not seen|passes over|answers)\b",
    re.IGNORECASE,
)
_NAMES = re.compile(r"`[^`]*`|--[\w-]+|tables call it \w+")
"""A documented function, column or setting keeps its name."""


def jargon(text):
    return _JARGON.findall(_NAMES.sub("", text))
