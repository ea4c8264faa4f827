"""Finding the separator and the header from the first lines of a text file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import NamedTuple

from jaxnet.core.errors import DataError
from jaxnet.tables.reading.spelling import folded
from jaxnet_cli.files.limits import LONGEST_ROW, require_size
from jaxnet_cli.files.sheet import Options

_SEPARATORS = "\t;|,"
"""Ties go to the earlier, since commas also turn up inside cells."""
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 4_000_000
_MOST_NOTES = 20
_PROSE = re.compile(r"[*#]|.*:\s|\S+\s+\S+\s+\S")


class Record(NamedTuple):
    """A row, with the numbers of its first and last lines. They differ if a cell holds a line break."""

    line: int
    last_line: int
    cells: list[str]


class Layout(NamedTuple):
    separator: str
    header: Record
    width: int
    """How many cells a row has."""


def records(data: bytes, separator: str, first_line: int = 1) -> Iterator[Record]:
    """Row by row, which is slow but knows the lines."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), first_line
    for cells in reader:
        yield Record(line, first_line + reader.line_num - 1, cells)
        line = first_line + reader.line_num


def after_line(data: bytes, line: int) -> bytes:
    stream = io.BytesIO(data)
    for _ in islice(stream, line):
        pass
    return stream.read()


def find_layout(
    name: str, data: bytes, expected: Sequence[str], options: Options, usual: str | None
) -> Layout:
    """`usual` is one more separator to try."""
    skipped = (options.header_line or 1) - 1
    data = after_line(data, skipped)
    end = data.find(b"\n", _SAMPLE_BYTES)
    start = data if end < 0 else data[:end]
    if len(start) > LONGEST_ROW:
        raise DataError(f"{name} has a row that is over the limit of {LONGEST_ROW:,} bytes")
    wanted, layouts = set(map(folded, expected)), []
    for separator in options.separator or (usual or "") + _SEPARATORS:
        filled = (row for row in records(start, separator, skipped + 1) if _filled(row))
        if rows := list(islice(filled, _SAMPLE_ROWS)):
            require_size(name, columns=max(len(row.cells) for row in rows))
            header = rows[0] if options.header_line else _header(rows, wanted)
            if options.no_header:
                width = mode(len(row.cells) for row in rows)
                header = Record(skipped, skipped, [str(number + 1) for number in range(width)])
            below = [row for row in rows if row.line > header.line]
            width = _width(header, below)
            merit = _matches(header, wanted), width > 1, sum(len(row.cells) == width for row in below)
            layouts.append((merit, Layout(separator, header, width)))
    if not layouts:
        raise DataError(f"{name} is empty" + (f" from line {skipped + 1} on" if skipped else ""))
    return max(layouts, key=lambda pair: pair[0])[1]


def _header(rows: list[Record], wanted: set[str]) -> Record:
    """The first row that is shaped like the rest, unless another has more of the wanted names."""
    width, filled = mode(len(row.cells) for row in reversed(rows)), max(map(_filled, rows))
    shaped = (row for row in rows if len(row.cells) >= width and 2 * _filled(row) > filled)
    first = next(shaped, rows[0])
    counts = Counter(cell for row in rows for cell in enumerate(row.cells))

    def may_be_header(row: Record) -> bool:
        """A row further down must not repeat the cells of others, as data does."""
        return row.line < first.line or all(counts[cell] == 1 for cell in enumerate(row.cells) if cell[1])

    return max([first, *filter(may_be_header, rows)], key=lambda row: _matches(row, wanted))


def _width(header: Record, rows: list[Record]) -> int:
    """The header's, unless only the header or only the rows end in spare separators."""
    named = max(column + 1 for column, cell in enumerate(header.cells) if cell.strip())
    usual = mode(len(row.cells) for row in rows or [header])
    spare = (
        cell.strip() for row in rows if len(row.cells) == usual for cell in row.cells[len(header.cells) :]
    )
    return usual if usual >= named and not any(spare) else len(header.cells)


def without_footer(body: bytes, layout: Layout) -> bytes:
    """Notes below a table are sentences, or lone cells, that an empty row sets apart.

    A sentence with no separator at all cannot be a row, and so needs no empty one above it.
    """
    end, noted, plain = len(body), False, True
    for start in _last_starts(body) if layout.width > 1 else ():
        line = body[start : body.index(b"\n", start)]
        row = next(records(line, layout.separator), Record(0, 0, []))
        if _filled(row):
            prose, lone = bool(_PROSE.match(row.cells[0])), len(row.cells) == 1
            note = lone or (prose and (len(row.cells) != layout.width or _filled(row) == 1))
            if not note or line.count(b'"') % 2:
                break
            noted, plain = True, plain and prose and lone
        if start and noted and (plain or not _filled(row)):
            end = start
    return body[:end]


def _last_starts(body: bytes) -> Iterator[int]:
    """Those of the last lines, from the end."""
    start = len(body)
    for _ in range(_MOST_NOTES):
        if start:
            yield (start := body.rfind(b"\n", 0, start - 1) + 1)


def _filled(row: Record) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _matches(row: Record, wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, row.cells)))
