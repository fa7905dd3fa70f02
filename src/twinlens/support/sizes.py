"""Sizes in bytes, as people read and write them."""

import re

from rich.filesize import decimal

from twinlens.errors import InputError


def in_bytes(count: float) -> str:
    return decimal(round(count)).replace(".0 ", " ")


def memory_budget(memory: float | str) -> int:
    """Bytes, from a number or from text such as `"2GB"`, `"512M"` or `"1e9"`."""
    from pydantic import ByteSize, TypeAdapter

    # ByteSize alone would read "1,5GB" as one byte, and knows neither "2G" nor exponents.
    written = re.fullmatch(
        r"((?:\d+\.?|\.\d)\d*(?:e\+?\d+)?) *([kmgt]i?|)b?", str(memory).strip().lower()
    )
    if not written:
        raise InputError(f"Cannot read memory={memory!r}. Give bytes, or a size such as '2GB'.")
    unit = TypeAdapter(ByteSize).validate_python(f"1{written[2]}b")
    return max(1, int(min(float(written[1]) * unit, 2.0**62)))
