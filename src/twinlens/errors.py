"""The errors that twinlens raises on purpose, and the wording that they share."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the fix.

    Example:
        >>> import twinlens as tl
        >>> tl.score([[1], [2]], [[3], [5]], "procrustis")
        Traceback (most recent call last):
        twinlens.errors.InputError: Unknown measure 'procrustis'. Did you mean 'procrustes'?
    """


class Undefined(InputError):
    """A score has no value on these inputs. In a table its cell is empty, with this as its note."""


class Failure(RuntimeError):
    """Good input, but the work could not be finished: a full disk, say. Shown with no traceback."""


class ScoreWarning(UserWarning):
    """A score was computed, but there is a reason not to take it at face value.

    Example:
        >>> import warnings
        >>> import numpy as np
        >>> import twinlens as tl
        >>> x, y = np.random.default_rng(0).standard_normal((2, 20, 500))  # unrelated, but wide
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     round(tl.score(x, y, "cka"), 2)
        0.96
        >>> caught[0].category is tl.ScoreWarning
        True
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, which suggests the nearest."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.6)
    if nearest:
        fix = f"Did you mean {nearest[0]!r}?"
    elif choices:
        fix = f"Choose from: {listing(choices, most=40)}."
    else:
        fix = "There are none to choose from: leave it out."
    return InputError(f"Unknown {kind} {name!r}. {fix}")


@contextmanager
def naming(split: str) -> Iterator[None]:
    """Says which set of inputs a message is about, if the sets have names."""
    try:
        yield
    except InputError as error:
        if not split:
            raise
        raise InputError(f"In the set {split!r}: {error}") from error.__cause__


def listing(items: Iterable[object], most: int = 5) -> str:
    """The items joined by commas, cut short after `most`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def joined(items: Iterable[object]) -> str:
    """Such as `a, b and c`."""
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def counted(count: int, noun: str) -> str:
    """Such as `1 model` or `2,000 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """What a library had to say, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def explain_os_error(error: OSError) -> str:
    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full, or a limit on its use was reached{where}. Nothing already stored "
            "was harmed. Free some space, and run the same command again."
        )
    return f"{error.strerror or error}{where}. Correct that, and run the same command again."


class BadRow(Undefined):
    """One row leaves a score undefined. Whoever knows the row's real number rewords this."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row} {problem}")
        self.row, self.problem = row, problem
