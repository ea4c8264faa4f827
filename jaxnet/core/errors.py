"""Errors, and the small checks that raise them."""

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any


class ShapeError(ValueError):
    """An array does not fit. `path` names the node that it reached, if any."""

    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(f"at node '{path}': {reason}" if path else reason)
        self.reason, self.path = reason, path


class DataError(ValueError):
    """Data holds a value that would give a wrong result."""


def require_count(owner: str, minimum: int = 1, **values: Any) -> None:
    """Refuse any of the named values that is not a whole number of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{owner}: {name} must be a whole number of at least {minimum}, got {value!r}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or else lists them."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
