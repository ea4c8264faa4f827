"""From a sheet's cells to typed columns. A cell that does not fit its column is an error, with its line."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jaxnet.core.errors import DataError
from jaxnet.tables.frames import Kind
from jaxnet.tables.spelling import GAPS, GAPS_AMONG_NUMBERS
from jaxnet_cli.files.arrow import count, matches, only, pc, where
from jaxnet_cli.files.dates import DATE, read_dates
from jaxnet_cli.files.numbers import read_numbers
from jaxnet_cli.files.sheet import Options, Sheet, shown

_SAMPLE = 5000

Readings = dict[str, pa.Array]
_READERS: dict[str, Callable[[pa.Array], Readings]] = {"number": read_numbers, "date": read_dates}


def without_empty_rows(sheet: Sheet) -> Sheet:
    """Spreadsheets save an empty row as a line of separators."""
    if sheet.separator is None or len(sheet.columns) == 1:
        return sheet
    filled = np.zeros(sheet.rows, bool)
    for cells in sheet.columns.values():
        filled[where(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))] = True
        if filled.all():
            return sheet
    empty = np.flatnonzero(~filled)
    note = f"empty rows are left out: {len(empty):,}, the first on {sheet.place(int(empty[0]))}"
    return replace(sheet.take(np.flatnonzero(filled)), notes=(*sheet.notes, note))


def guess_kind(sheet: Sheet, column: str, options: Options) -> Kind:
    cells = sheet.columns[column]
    if not _is_text(cells):
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return "date"
        return "category" if pa.types.is_dictionary(cells.type) or pa.types.is_time(cells.type) else "number"
    cells = _text(cells, options, "number").drop_null()
    cells = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1))
    if pc.all(matches(cells, r"\d+")).as_py() and pc.any(matches(cells, r"0\d{3,}|\d{16,}")).as_py():
        return "category"  # postal codes, or identifiers too long for a float
    for kind in "number", "date":
        read = max(_READERS[kind](cells).values(), key=count)
        if 2 * count(read) >= len(cells) and not _are_codes(cells, read):
            return kind
    return "category"


def _are_codes(cells: pa.Array, read: pa.Array) -> bool:
    """Whether the cells that could not be read are too regular to be slips."""
    others = pc.value_counts(cells.filter(read.is_null())).field("counts").to_numpy()
    if others.sum() < max(0.1 * len(cells), 5):
        return False
    return len(others) > 10 or (others.min() >= 5 and len(read.unique()) <= 20)  # tickets; "1", "2", "3+"


def typed(sheet: Sheet, kinds: Mapping[str, Kind], options: Options) -> dict[str, pa.Array]:
    """These columns as floats, timestamps or strings, with nulls for gaps."""
    columns, texts = {}, {"number": {}, "date": {}}
    for name, kind in kinds.items():
        cells = sheet.columns[name]
        try:
            if kind == "category":
                columns[name] = _categories(_text(cells, options, kind))
            elif _is_text(cells) or (kind == "date") != (guess_kind(sheet, name, options) == "date"):
                texts[kind][name] = _text(cells, options, kind)
            else:
                columns[name] = _stored(cells, kind)
        except pa.ArrowException:
            raise DataError(
                f"{sheet.name}, column {shown(name)}, holds {cells.type}, which is no {kind}. --ignore it"
            ) from None
    columns |= _read(sheet, texts["number"], "number", options.decimal)
    columns |= _read(sheet, texts["date"], "date", options.dates)
    for name in (name for name, kind in kinds.items() if kind == "number"):
        if len(infinite := where(pc.is_inf(columns[name]))):
            raise sheet.error(name, int(infinite[0]), "is not a finite number. Mend it or leave it empty")
        if options.missing:  # -999 may be written as -999.0
            markers = read_numbers(pa.array(options.missing))["point"].drop_null()
            columns[name] = only(pc.invert(pc.is_in(columns[name], markers)), columns[name])
    return {name: columns[name] for name in kinds}


def _is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def _stored(cells: pa.Array, kind: Kind) -> pa.Array:
    if kind == "date":
        return cells.cast(DATE, safe=False)
    if pa.types.is_duration(cells.type):
        return pa.array(cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"), from_pandas=True)
    numbers = cells.cast(pa.float64(), safe=False)
    return only(pc.invert(pc.is_nan(numbers)), numbers)


def _text(cells: pa.Array, options: Options, kind: Kind) -> pa.Array:
    """Trimmed, and with nulls for gaps."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    gaps = GAPS if kind == "category" else GAPS_AMONG_NUMBERS
    gaps = gaps if options.missing is None else ("", *map(str.lower, options.missing))
    return only(pc.invert(pc.is_in(pc.utf8_lower(cells), pa.array(gaps))), cells)


def _categories(cells: pa.Array) -> pa.Array:
    """In one spelling, whichever program wrote the file: 3 for 3.0, and True for TRUE."""
    coded = pc.dictionary_encode(cells)
    levels = pc.replace_substring_regex(coded.dictionary, r"^(-?\d+)[.,]0$", r"\1")
    levels = pc.if_else(matches(levels, "(?i:true|false)"), pc.utf8_capitalize(levels), levels)
    return levels.take(coded.indices)


def _read(sheet: Sheet, texts: dict[str, pa.Array], kind: str, style: str | None) -> dict[str, pa.Array]:
    """A file has one decimal mark and one order of day and month: those that suit the most cells."""
    readings = {name: _READERS[kind](cells) for name, cells in texts.items()}
    if not readings:
        return {}
    fits = {s: sum(count(read[s]) for read in readings.values()) for s in next(iter(readings.values()))}
    chosen = style or max(fits, key=fits.__getitem__)
    for name, read in readings.items():
        if len(bad := where(pc.and_(texts[name].is_valid(), read[chosen].is_null()))):
            others = f" (and {len(bad) - 1:,} more)" if len(bad) > 1 else ""
            how = f" with a decimal {chosen}" if kind == "number" else f", read {chosen}"
            how = how if any(values[int(bad[0])].is_valid for values in read.values()) else ""
            mend = "Mend it or leave it empty. To train on such values, use --category or --missing"
            raise sheet.error(name, int(bad[0]), f"is not a {kind}{how}{others}. {mend}")
    if style is None and len(set(fits.values())) == 1:
        _require_one_meaning(sheet, texts, readings, kind)
    sheet.styles.add(chosen)
    return {name: read[chosen] for name, read in readings.items()}


def _require_one_meaning(
    sheet: Sheet, texts: dict[str, pa.Array], readings: dict[str, Readings], kind: str
) -> None:
    for name, read in readings.items():
        for row in where(pc.not_equal(*read.values()))[:1].tolist():
            # 1.234 is a fraction, unless something suggests a country that writes thousands so.
            if (
                kind == "date"
                or sheet.separator == ";"
                or "comma" in sheet.styles
                or "," in texts[name][row].as_py()
            ):
                flag = "--decimal" if kind == "number" else "--dates"
                meanings = " or ".join(
                    str(values[row].as_py()).removesuffix(" 00:00:00") for values in read.values()
                )
                raise sheet.error(
                    name, row, f"could be {meanings}. Say which with {flag} {' or '.join(read)}"
                )
