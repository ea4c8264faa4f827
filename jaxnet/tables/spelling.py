"""Categories as text, and the ways in which programs spell the same one."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

GAPS = "", "na", "n/a", "#n/a", "<na>", "n.a.", "nan", "nat", "null", "?", "missing"
GAPS_AMONG_NUMBERS = *GAPS, "none", "nil", "-", "--", "\u2013", "\u2014", "."
"""The further ones are also used as categories."""

_WHOLE = re.compile(r"(-?)0*(\d+)(?:[.,]0+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d+")


def as_text(value: Any) -> str | None:
    """The same for 3 and 3.0, since a gap turns a column of integers into floats."""
    if isinstance(value, float | np.floating) and (np.isnan(value) or float(value).is_integer()):
        return None if np.isnan(value) else str(int(value))
    return str(value)


def _plain(text: str | None) -> str | None:
    """What survives a trip through a file, or another dtype."""
    if text is None or (text := text.strip()).lower() in GAPS:
        return None
    if whole := _WHOLE.fullmatch(text):
        return whole[1] + whole[2]
    if _FRACTION.fullmatch(text):
        return f"{float(text.replace(',', '.')):.6g}"
    return text.lower() if text.lower() in ("true", "false") else text.removesuffix(" 00:00:00")


def places(found: Iterable[str | None], known: Sequence[str | None]) -> list[int]:
    """Where each text is among the known ones, or -1. Another spelling counts if it fits just one."""
    exact, plain = {text: place for place, text in enumerate(known)}, [*map(_plain, known)]
    counts = Counter(plain)
    respelled = {text: place for place, text in enumerate(plain) if counts[text] == 1} | (
        {None: exact[None]} if None in exact else {}
    )
    return [exact[text] if text in exact else respelled.get(_plain(text), -1) for text in found]
