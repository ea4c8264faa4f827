"""From cells to values. A cell that does not fit its column is an error that says where it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from jaxnet.core.config import Config
from jaxnet.core.errors import DataError, suggest
from jaxnet.tables.reading.arrow import matches, only, pc
from jaxnet.tables.reading.dates import ORDERS, YEAR, as_iso, read_dates
from jaxnet.tables.reading.frames import Cells, Frame, Kind, Numbers, Quiet
from jaxnet.tables.reading.kinds import guess_kind, trimmed
from jaxnet.tables.reading.numbers import MARKS, is_currency, read_numbers, unit_of
from jaxnet.tables.reading.spelling import in_one_case, shown
from jaxnet.tables.reading.table import Values

_STYLES = {"number": "decimal", "date": "dates"}
"""The kinds that can be written in two styles, and the field of `Notation` that says which."""
_MOST_MARKS_SUGGESTED = 5


@dataclass(frozen=True)
class Notation(Config):
    """How a table's cells are written. Whatever is None is worked out from them.

    Attributes:
        missing: what marks a gap.
        units: pairs of a column's name and the unit that its numbers carry.
    """

    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    missing: tuple[str, ...] | None = None
    units: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value, known in ("decimal", self.decimal, MARKS), ("dates", self.dates, ORDERS):
            if value not in (None, *known):
                raise ValueError(f"{name} must be {known[0]!r} or {known[1]!r}, got {value!r}")
        if self.missing is not None:
            marks = self.missing if np.ndim(self.missing) else [self.missing]
            object.__setattr__(self, "missing", tuple(map(str, marks)))


class Wanted(NamedTuple):
    """A column, and what it is to be read as."""

    cells: Cells
    kind: Kind
    asked: bool = False
    target: bool = False


class _Written(NamedTuple):
    """A column of text, with its values under each decimal mark or each order of day and month."""

    column: Wanted
    texts: pa.Array
    readings: dict[str, Numbers]
    unit: str = ""


def inputs_of(frame: Frame, names: Sequence[str], kinds: Mapping[str, Kind], told: Notation) -> list[Wanted]:
    """These columns with the kinds that were asked for, or else guessed."""
    for name, kind in kinds.items():
        if name not in frame:
            raise ValueError(f"kinds names the column '{name}', which is absent. {suggest(name, frame)}")
        if kind not in get_args(Kind):
            raise ValueError(f"'{kind}' is no kind of column. {suggest(str(kind), get_args(Kind))}")
    columns = (frame[name] for name in names)
    return [Wanted(c, kinds.get(c.name) or guess_kind(c, told.missing), c.name in kinds) for c in columns]


def read(
    columns: Sequence[Wanted], told: Notation, trained: Notation | None = None
) -> tuple[list[Values], Notation]:
    """The columns' values, and the notation that they were read in.

    Args:
        trained: the notation of a model's training table, which settles what these cells leave open.
    """
    if trained and told.missing is None:
        told = replace(told, missing=trained.missing)
    written = {
        place: _written(column, told, trained)
        for place, column in enumerate(columns)
        if column.kind in _STYLES and not _is_stored(column)
    }
    found = replace(told, units=tuple((w.column.cells.name, w.unit) for w in written.values() if w.unit))
    for kind, setting in _STYLES.items():
        if alike := [one for one in written.values() if one.column.kind == kind]:
            style = getattr(told, setting) or _style(alike, getattr(trained, setting, None), columns, trained)
            found = replace(found, **{setting: style})
    values = []
    for place, (cells, kind, asked, target) in enumerate(columns):
        if kind == "ignore":
            values.append(_ignored(replace(cells, source=Quiet()), told))
        elif kind in _STYLES:
            array = _complete(written[place], found) if place in written else _stored(cells)
            values.append(Values(kind, _without_marks(array, kind, found), asked=asked))
        else:
            # A trained model matches other spellings to its own categories, in `Categories`.
            texts = _as_written(cells, told) if trained else _in_one_spelling(cells, told, target)
            values.append(_coded(texts, kind, asked))
    return values, found


def _is_stored(column: Wanted) -> bool:
    """Whether its dtype is already that of its kind, so that there is no text to read."""
    return column.cells.stored is not None and column.cells.stored[0] == column.kind


def _ignored(cells: Cells, told: Notation) -> Values:
    """An ignored column may still guide the split. It may also be unreadable, which is then no error."""
    try:
        (values,), _ = read([Wanted(cells, guess_kind(cells, told.missing))], told)
    except DataError, TypeError:
        values = Values("number", np.zeros(len(cells.present)))
    return replace(values, ignored=True)


def _written(column: Wanted, told: Notation, trained: Notation | None) -> _Written:
    texts = trimmed(column.cells, column.kind, told.missing)
    if column.kind == "date":
        return _Written(column, texts, read_dates(texts))
    unit = unit_of(texts)
    if trained:
        unit = dict(trained.units).get(column.cells.name, unit if is_currency(unit) else "")
    return _Written(column, texts, read_numbers(texts, unit), unit)


def _style(
    written: list[_Written], usual: str | None, table: Sequence[Wanted], trained: Notation | None
) -> str | None:
    """A table has one decimal mark and one order of day and month: those that suit the most cells."""
    styles = [*written[0].readings]
    fits = [sum(np.isfinite(one.readings[style]).sum() for one in written) for style in styles]
    doubts = [(one, int(row)) for one in written for row in _ambiguous(one)[:1]]
    if fits[0] != fits[1]:
        style = styles[int(np.argmax(fits))]
        if doubts and usual not in (None, style):
            source, setting = written[0].column.cells.source, _STYLES[written[0].column.kind]
            source.say(f"these cells need {source.option(setting, style)}, unlike those trained on")
        return style
    if usual or not doubts:
        return usual
    for one, row in doubts:
        if one.column.kind == "date" or _may_be_thousands(one, row, table, training=trained is None):
            cells, setting = one.column.cells, _STYLES[one.column.kind]
            show = as_iso if one.column.kind == "date" else str
            meanings = " or ".join(show(values[row]) for values in one.readings.values())
            options = " or ".join(cells.source.option(setting, style) for style in styles)
            raise cells.error(row, f"could be {meanings}. Say which with {options}")
    return "point"


def _ambiguous(written: _Written) -> np.ndarray:
    return np.flatnonzero(np.abs(np.subtract(*written.readings.values())) > 0)


def _may_be_thousands(written: _Written, row: int, table: Sequence[Wanted], training: bool) -> bool:
    """Whether a decimal comma is plausible. Unless something suggests one, 1.234 is a fraction."""
    text = written.texts[row].as_py()
    if written.unit in ("$", "£", "¥", "₹") and text.lstrip("-(").startswith(written.unit):
        return False
    if "," in text:
        # A frame's fractions were read with a point, or else these cells would have been read too.
        stored = (column.cells.stored for column in table if column.kind == "number")
        return not any((one[1] % 1 > 0).any() for one in stored if one)
    whole = pc.any(matches(written.texts, r"\D*[1-9]\d{0,2}\D*")).as_py()
    return written.column.cells.source.semicolons or (training and whole)


def _complete(written: _Written, notation: Notation) -> Numbers:
    """Its values, provided that every cell could be read."""
    (cells, kind, _, target), texts, readings, unit = written
    style = getattr(notation, _STYLES[kind]) or next(iter(readings))
    values = readings[style]
    if len(bad := np.flatnonzero(np.isnan(values) & np.asarray(texts.is_valid()))):
        how = f" in {shown(unit)}" if unit else ""
        if any(np.isfinite(other[bad[0]]) for other in readings.values()):
            how = f" with a decimal {style}" if kind == "number" else f", read {style}"
        others = f" (and {len(bad) - 1:,} more)" if len(bad) > 1 else ""
        mends, marks = ["Mend it or leave it empty"], texts.take(bad).unique().to_pylist()
        if len(marks) <= _MOST_MARKS_SUGGESTED and "".join(marks).isprintable():
            mends.append(
                f"call it a gap with {cells.source.option('missing', *notation.missing or (), *marks)}"
            )
        if not target:
            mends.append(f"train with {cells.source.kind_option(cells.name, 'category')}")
        raise cells.error(int(bad[0]), f"is not a {kind}{how}{others}. {', or '.join(mends)}")
    if kind == "date":
        _require_one_century(cells, texts, values)
    return values


def _require_one_century(cells: Cells, texts: pa.Array, seconds: Numbers) -> None:
    """Two-digit years are read as 1969 to 2068, which would put a birth in '55 after one in '85."""
    short = np.asarray(pc.invert(pc.match_substring_regex(texts, r"\d{4}|^\d+:")).fill_null(False))
    years = np.where(short, 1970 + seconds / YEAR, np.nan)
    if len(late := np.flatnonzero(years >= 2040)) and (years < 2000).any():
        raise cells.error(int(late[0]), "could be in either century. Write the years with four digits")


def _stored(cells: Cells) -> Numbers:
    assert cells.stored
    if len(infinite := np.flatnonzero(np.isinf(values := cells.stored[1]))):
        raise cells.error(int(infinite[0]), "is not a finite number. Mend it or leave it empty")
    return values


def _without_marks(values: Numbers, kind: Kind, notation: Notation) -> Numbers:
    """-999 may be written as -999.0, or be stored as a number."""
    if not notation.missing:
        return values
    marks = pa.array(notation.missing)
    same = (
        read_numbers(marks)["point"] if kind == "number" else read_dates(marks)[notation.dates or ORDERS[0]]
    )
    return np.where(np.isin(values, same), np.nan, values)


def _as_written(cells: Cells, told: Notation) -> pa.Array:
    if told.missing is None:
        return cells.texts
    return only(trimmed(cells, "category", told.missing).is_valid(), cells.texts)


def _in_one_spelling(cells: Cells, told: Notation, target: bool) -> pa.Array:
    """Whichever program wrote them: 3 for 3.0, True for TRUE, and North for the odd NORTH."""
    # Where empty cells are the gaps, NA may well be North America.
    missing = () if told.missing is None and not (target or cells.present.all()) else told.missing
    coded = pc.dictionary_encode(trimmed(cells, "category", missing))
    levels = pc.replace_substring_regex(pc.utf8_normalize(coded.dictionary, "NFC"), r"^(-?\d+)[.,]0$", r"\1")
    levels = pc.if_else(matches(levels, "(?i:true|false)"), pc.utf8_capitalize(levels), levels)
    if len(pc.utf8_lower(pc.utf8_normalize(levels, "NFKC")).unique()) < len(levels):
        counts = np.bincount(np.asarray(coded.indices.drop_null()))
        levels = pa.array(in_one_case(levels.to_pylist(), counts))
    return levels.take(coded.indices)


def _coded(texts: pa.Array, kind: Kind, asked: bool) -> Values:
    levels = texts.drop_null().unique().sort()
    places = np.asarray(pc.index_in(texts, levels).fill_null(-1)) + 1
    return Values(kind, places, (None, *levels.to_pylist()), asked)
