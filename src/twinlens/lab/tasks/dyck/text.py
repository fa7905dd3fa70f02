"""Sentences as text, one to a line: `(a (b b) a) END`."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import product
from string import ascii_lowercase

import numpy as np

from twinlens.errors import InputError
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.tasks.examples import UNFINISHED
from twinlens.support.text import TextFile

TYPE_NAMES = [
    *ascii_lowercase,
    *(letter * 2 for letter in ascii_lowercase),
    *(first + second for first, second in product(ascii_lowercase, repeat=2) if first != second),
]
"""a to z, then aa, bb, … zz, then ab, ac and so on."""

WORDS = ["START", *(word for name in TYPE_NAMES for word in (f"({name}", f"{name})"))]
"""How each token is written, up to the last closer."""

_TOKENS = {word: token for token, word in enumerate(WORDS) if token}


def to_lines(sentences: Sentences) -> Iterator[str]:
    for brackets in sentences:
        yield " ".join([*(WORDS[token] for token in brackets.tolist()), "END"])


def read(file: TextFile) -> Sentences:
    return parse(file.read().split("\n"), source=str(file))


def parse(lines: Iterable[str], source: str) -> Sentences:
    """Read and check sentences. Blank lines and `#` comments are skipped; `END` is optional."""
    return _parsed(lines, source, may_stop_early=False)[0]


def parse_unfinished(lines: Iterable[str], source: str) -> tuple[Sentences, np.ndarray]:
    """A line without `END` may leave brackets open, which are then closed for it. Also gives how
    many of each sentence's brackets were written."""
    return _parsed(lines, source, may_stop_early=True)


def _parsed(
    lines: Iterable[str], source: str, *, may_stop_early: bool
) -> tuple[Sentences, np.ndarray]:
    brackets, lengths, written = array("h"), [], []
    for number, line in enumerate(lines, start=1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        ended = words[-1] == "END"
        if ended or (may_stop_early and words[-1] == UNFINISHED):
            words.pop()
        try:
            tokens = _balanced(words, close=may_stop_early and not ended)
        except InputError as error:
            raise InputError(f"{source}, line {number}, {error}") from None
        brackets.extend(tokens)
        lengths.append(len(tokens))
        written.append(len(words))
    if not lengths:
        raise InputError(f"{source} holds no sentences. Write one a line, like: (a (b b) a) END")
    return Sentences(np.array(brackets, np.int16), np.array(lengths)), np.array(written)


def _balanced(words: list[str], *, close: bool) -> list[int]:
    def fault(index: int, problem: str) -> InputError:
        return InputError(f"token {index + 1}: {words[index][:40]!r} {problem}")

    if not words:
        raise InputError("token 1: the sentence is empty. Remove the line.")
    tokens, unclosed = [_TOKENS.get(word, 0) for word in words], []
    for index, token in enumerate(tokens):
        if words[index] == "END":
            raise fault(index, "is followed by more text. Write one sentence a line.")
        if not token:
            raise fault(index, "is not a bracket. Write '(a' and 'a)', with spaces between.")
        if token % 2:
            unclosed.append(index)
        elif not unclosed:
            raise fault(index, "closes nothing. Remove it, or open it earlier.")
        elif token != (expected := tokens[opener := unclosed.pop()] + 1):
            problem = f"cannot close {words[opener]!r} (token {opener + 1})."
            raise fault(index, f"{problem} Expected {WORDS[expected]!r}.")
    if unclosed and not close:
        raise fault(unclosed[-1], f"is never closed. Add {WORDS[tokens[unclosed[-1]] + 1]!r}.")
    return tokens + [tokens[opener] + 1 for opener in reversed(unclosed)]
