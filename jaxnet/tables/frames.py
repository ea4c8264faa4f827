"""The columns of an array or of any library's frame, read as numbers, dates or categories."""

import datetime
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.utils import check_array

from jaxnet.core.errors import DataError
from jaxnet.tables.spelling import GAPS_AMONG_NUMBERS, as_text

Kind = Literal["number", "category", "date", "ignore"]
Numbers = Float[np.ndarray, " rows"]

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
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
        if self.declared or not self._is_text:
            return self.declared or ("date" if self.values.dtype.kind == "M" else "number")
        sample = self.values[:: len(self.values) // _SAMPLE + 1].tolist()
        if nested := [value for value in sample if not isinstance(value, Hashable)]:
            raise TypeError(
                f"column '{self.name}' holds a {type(nested[0]).__name__}, but each argument must be a "
                f"string, a number or a date. Split the column up, or pass kinds={{{self.name!r}: 'ignore'}}"
            )
        distinct = {value for value in sample if not _spells_gap(value)}
        if distinct and _share(distinct, _as_seconds) > 0.9:
            return "date"
        codes = all(isinstance(v, str) and v.isdecimal() for v in distinct) and self.values.dtype == object
        return "number" if not distinct or (_share(distinct, _as_number) > 0.9 and not codes) else "category"

    def numbers(self) -> Numbers:
        """With NaN in gaps. Durations are in seconds."""
        if self.values.dtype.kind == "M":
            raise self._error(0, "a number")
        if self.values.dtype.kind == "m":
            return self._spread(self.values / np.timedelta64(1, "s"))
        values = self._converted(_as_number, "a number") if self._is_text else self.values.astype(np.float64)
        if np.isinf(values).any():
            raise self._error(int(np.isinf(values).argmax()), "a finite number")
        return self._spread(values)

    def seconds(self) -> Numbers:
        """Since 1970 in UTC, with NaN in gaps."""
        if self.values.dtype.kind != "M":
            return self._spread(self._converted(_as_seconds, "a date"))
        since = self.values.astype("datetime64[us]") - np.datetime64(0, "us")
        return self._spread(since / np.timedelta64(1, "s"))

    def categories(self) -> tuple[list[str | None], Int[np.ndarray, " rows"]]:
        """The distinct values as text, with None for a gap, and each row's place among them."""
        seen: dict[Any, int] = {}
        raw = np.array([seen.setdefault(value, len(seen)) for value in self.objects()], int)
        levels: dict[str | None, int] = {None: 0}
        places = np.array([levels.setdefault(as_text(value), len(levels)) for value in seen], int)
        codes = np.zeros(len(self.present), int)
        codes[self.present] = places[raw]
        return list(levels), codes

    def objects(self) -> list[Any]:
        """The values as Python's own types. Times in nanoseconds would otherwise come out as integers."""
        kind = self.values.dtype.kind
        return (self.values.astype(f"{kind}8[us]") if kind in "mM" else self.values).tolist()

    def _spread(self, values: np.ndarray) -> Numbers:
        full = np.full(len(self.present), np.nan)
        full[self.present] = values
        return full

    @property
    def _is_text(self) -> bool:
        return self.values.dtype.kind in "OUS"

    def _converted(self, convert: Callable[[Any], float | None], wanted: str) -> Numbers:
        values = [np.nan if _spells_gap(value) else convert(value) for value in self.values.tolist()]
        if None in values:
            raise self._error(values.index(None), wanted)
        return np.array(values, np.float64)

    def _error(self, index: int, wanted: str) -> DataError:
        return DataError(
            f"column '{self.name}', row {np.flatnonzero(self.present)[index]}, holds "
            f"{str(self.values[index])[:40]!r}, which is not {wanted}. Mend the cell, leave it empty, or "
            f"train with kinds={{{self.name!r}: 'category'}}"
        )


def _share(values: set[Any], convert: Callable[[Any], float | None]) -> float:
    return sum(convert(value) is not None for value in values) / len(values)


def _is_known(value: Any) -> bool:
    """NaN, NaT and pandas' NA are not equal to themselves."""
    same = value == value
    return value is not None and (same is True or same is np.True_)


def _spells_gap(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in GAPS_AMONG_NUMBERS


def _as_number(value: Any) -> float | None:
    try:
        return value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)
    except (TypeError, ValueError):
        return None


def _as_seconds(value: Any) -> float | None:
    """Of a date, or of its ISO text. Without a zone it is in UTC."""
    try:
        moment = (
            datetime.datetime.fromisoformat(text) if _ISO_DATE.match(text := str(value).strip()) else None
        )
    except ValueError:
        return None
    return moment and moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _as_array(data: Any) -> Any:
    """NumPy would make text of everything in a list that holds any."""
    return np.array(data, object) if isinstance(data, list) and np.asarray(data).dtype.kind == "U" else data


class Frame(Mapping[str, Cells]):
    """Columns by name, read one at a time. Those of an array are named x0, x1 and so on."""

    def __init__(self, data: Any) -> None:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            self._data: Any = frame
            self.named = frame.columns != [*range(frame.shape[1])]
            if not all(frame.shape):
                raise DataError(f"the table is empty: it has {frame.shape[0]} rows, {frame.shape[1]} columns")
        else:
            self._data, self.named = check_array(_as_array(data), dtype=None, ensure_all_finite=False), False  # pyright: ignore
        self.rows, width = self._data.shape
        names = map(str, self._data.columns) if self.named else [f"x{index}" for index in range(width)]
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
        y = np.asarray(_as_array(y))
        y = y[:, None] if y.ndim == 1 else y
    frame = Frame(y)
    if not frame.named:
        frame.rename([f"y{index}" for index in range(len(frame))] if len(frame) > 1 else ["y"])
    return [*frame.values()]
