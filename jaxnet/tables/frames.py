"""The columns of an array or of any library's frame, read as numbers, dates or categories."""

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.utils import check_array

from jaxnet.core.errors import DataError

Kind = Literal["number", "category", "date", "ignore"]
Numbers = Float[np.ndarray, " rows"]

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
_SAMPLE = 10_000


@dataclass(frozen=True)
class Cells:
    """One column.

    Attributes:
        values: those of the rows where `present` is true.
        declared: the kind that its dtype implies, if any.
    """

    name: str
    values: np.ndarray
    present: Bool[np.ndarray, " rows"]
    declared: Kind | None = None

    @property
    def kind(self) -> Kind:
        """Text counts as numbers or dates if nearly all of it does, so that a mistyped cell gets an error."""
        if self.declared or self.values.dtype.kind not in "OUS":
            return self.declared or ("date" if self.values.dtype.kind == "M" else "number")
        sample = self.values[:: len(self.values) // _SAMPLE + 1].tolist()
        for value in sample:
            if not isinstance(value, str | bytes | Real | Decimal | np.generic | datetime.date):
                raise TypeError(f"in column '{self.name}', an argument must be a string, a number or a date")
        distinct = set(sample)
        if distinct and _share(distinct, _is_date) > 0.9:
            return "date"
        codes = all(isinstance(v, str) and v.isdecimal() for v in distinct) and self.values.dtype == object
        return "number" if not distinct or (_share(distinct, _is_number) > 0.9 and not codes) else "category"

    def numbers(self) -> Numbers:
        """With NaN in gaps. Durations are in seconds."""
        if self.values.dtype.kind == "M":
            raise self._error(0, "a number")
        if self.values.dtype.kind == "m":
            return self._spread(self.values / np.timedelta64(1, "s"))
        try:
            values = self.values.astype(np.float64)
        except (TypeError, ValueError):
            raise self._error(self._first_not(_is_number), "a number") from None
        if np.isinf(values).any():
            raise self._error(int(np.isinf(values).argmax()), "a finite number")
        return self._spread(values)

    def seconds(self) -> Numbers:
        """Since 1970 in UTC, with NaN in gaps."""
        values = self.values
        if values.dtype.kind != "M":
            if not all(map(_is_date, values)):
                raise self._error(self._first_not(_is_date), "a date")
            values = np.array([_in_utc(value) for value in values], "datetime64[us]")
        return self._spread(
            (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        )

    def categories(self) -> tuple[list[str | None], Int[np.ndarray, " rows"]]:
        """The distinct values as text, with None for a gap, and each row's place among them."""
        seen: dict[Any, int] = {}
        raw = np.array([seen.setdefault(value, len(seen)) for value in self.values.tolist()], int)
        levels: dict[str | None, int] = {None: 0}
        places = np.array([levels.setdefault(as_text(value), len(levels)) for value in seen], int)
        codes = np.zeros(len(self.present), int)
        codes[self.present] = places[raw]
        return list(levels), codes

    def _spread(self, values: np.ndarray) -> Numbers:
        full = np.full(len(self.present), np.nan)
        full[self.present] = values
        return full

    def _first_not(self, fits: Callable[[Any], bool]) -> int:
        return next((index for index, value in enumerate(self.values) if not fits(value)), 0)

    def _error(self, index: int, wanted: str) -> DataError:
        return DataError(
            f"column '{self.name}', row {np.flatnonzero(self.present)[index]}, holds "
            f"{str(self.values[index])[:40]!r}, which is not {wanted}. Mend the cell, leave it empty, or "
            f"train with kinds={{{self.name!r}: 'category'}}"
        )


def _share(values: set[Any], fits: Callable[[Any], bool]) -> float:
    return sum(map(fits, values)) / len(values)


def _is_known(value: Any) -> bool:
    """NaN, NaT and pandas' NA are not equal to themselves."""
    same = value == value
    return value is not None and (same is True or same is np.True_)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _is_date(value: Any) -> bool:
    if isinstance(value, str) and _ISO_DATE.fullmatch(value):
        try:
            value = np.datetime64(value)
        except ValueError:
            return False
    return isinstance(value, datetime.date | np.datetime64)


def _has_text(rows: list[Any]) -> bool:
    return np.asarray(rows).dtype.kind == "U"


def _in_utc(value: Any) -> Any:
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(value, "tzinfo", None) else value


def as_text(value: Any) -> str | None:
    """The same for 3 and 3.0, since a gap turns a column of integers into floats."""
    if isinstance(value, float | np.floating) and (np.isnan(value) or float(value).is_integer()):
        return None if np.isnan(value) else str(int(value))
    return str(value)


class Frame(Mapping[str, Cells]):
    """Columns by name, read one at a time. Those of an array are named x0, x1 and so on."""

    def __init__(self, data: Any) -> None:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            self._data: Any = frame
            self.named = all(isinstance(name, str) for name in frame.columns)
            if not all(frame.shape):
                raise DataError(f"the table is empty: it has {frame.shape[0]} rows, {frame.shape[1]} columns")
        else:
            # A list that mixes text and numbers would otherwise become all text.
            data = np.array(data, object) if isinstance(data, list) and _has_text(data) else data
            self._data, self.named = check_array(data, dtype=None, ensure_all_finite=False), False  # pyright: ignore
        self.rows, width = self._data.shape
        names = self._data.columns if self.named else [f"x{index}" for index in range(width)]
        self._places = {name: index for index, name in enumerate(names)}

    def __getitem__(self, name: str) -> Cells:
        column = self._data[:, self._places[name]]
        if isinstance(column, np.ndarray):
            present = (
                np.fromiter(map(_is_known, column), bool) if column.dtype == object else column == column
            )
            return Cells(name, column[present], present)
        if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        declared = "category" if isinstance(column.dtype, nw.Categorical | nw.Enum) else None
        return Cells(name, column.drop_nulls().to_numpy(), ~column.is_null().to_numpy(), declared)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def rename(self, names: Iterable[str]) -> Self:
        self._places = {name: index for index, name in enumerate(names)}
        return self


def target_columns(y: Any) -> list[Cells]:
    """Those of a series, a frame or an array of one or two axes."""
    column = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(column, nw.Series):
        name = column.name if isinstance(column.name, str) and column.name else "y"
        return [*Frame(column.alias(name).to_frame()).values()]
    if not isinstance(nw.from_native(y, eager_only=True, pass_through=True), nw.DataFrame):
        y = np.asarray(y)
        y = y[:, None] if y.ndim == 1 else y
    frame = Frame(y)
    if not frame.named:
        frame.rename([f"y{index}" for index in range(len(frame))] if len(frame) > 1 else ["y"])
    return [*frame.values()]
