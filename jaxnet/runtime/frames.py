"""Data frames, whose columns are matched by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxnet.core.errors import DataError

Columns = tuple[tuple[str, tuple[str, ...]], ...]
"""Pairs of a frame's place, such as `x` or `x['left']`, and the names of its columns."""


def _names(data: Any) -> tuple[str, ...]:
    """The column names of a pandas, polars or pyarrow frame, if they are distinct strings."""
    names = tuple(getattr(data, "column_names", getattr(data, "columns", ())))
    return names if all(isinstance(name, str) for name in names) and len(set(names)) == len(names) else ()


def columns_of(data: Any, place: str) -> Columns:
    if isinstance(data, Mapping | tuple):
        items = data.items() if isinstance(data, Mapping) else enumerate(data)
        return tuple(pair for key, part in items for pair in columns_of(part, f"{place}[{key!r}]"))
    return ((place, names),) if (names := _names(data)) else ()


def in_order(data: Any, columns: Columns, name: str) -> Any:
    """A frame's columns as they were in training. Anything else stays as it is."""
    wanted = next((names for place, names in columns if name == place or name.endswith(f" {place}")), ())
    if not wanted or not (names := _names(data)) or names == wanted:
        return data
    if missing := [column for column in wanted if column not in names]:
        raise DataError(
            f"{name} lacks the column '{missing[0]}' that the model is trained on. Rename its columns, "
            "or pass an array to go by their order"
        )
    return data.select(wanted) if hasattr(data, "column_names") else data[list(wanted)]


def as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    """Floats for an array of objects that are all numbers, as Boolean or nullable columns make."""
    kinds: np.ndarray = np.asarray(np.frompyfunc(type, 1, 1)(array), np.dtype("O"))
    for kind in set(kinds.flat):
        if issubclass(kind, str | bytes):
            return array
        if not hasattr(kind, "__float__") or issubclass(kind, np.ndarray):
            place = next(place for place, other in np.ndenumerate(kinds) if other is kind)
            raise DataError(
                f"{name}, row {place[0]}, holds {array[place]!r:.40}, which is no number. "
                "Drop the row, or fill in or encode the value"
            )
    return array.astype(float)
