"""Splitting CSV and TSV text into columns of strings."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
from pyarrow import csv

from jaxnet.core.errors import DataError
from jaxnet.tables.reading.arrow import only, pc
from jaxnet.tables.reading.spelling import shown
from jaxnet_cli.files.layout import Layout, Record, after_line, find_layout, records, without_footer
from jaxnet_cli.files.limits import LONGEST_ROW, require_size
from jaxnet_cli.files.sheet import Options, Sheet, told_apart

_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def split(
    name: str, data: bytes, expected: Sequence[str], options: Options, usual: str | None = None
) -> Sheet:
    layout = find_layout(name, data, expected, options, usual)
    header = layout.header
    names, repeated = told_apart([" ".join(cell.split()) for cell in header.cells] + [""] * layout.width)
    whole = after_line(data if data.endswith(b"\n") else data + b"\n", header.last_line)
    body = without_footer(whole, layout)
    lines = body.count(b"\n")
    require_size(name, rows=lines, columns=layout.width)
    columns, notes = {}, [f"the header is on line {header.line}"] if header.line > 1 else []
    if len(body) < len(whole):
        notes.append(f"the notes after line {header.last_line + lines} are left out")
    body = _with_sound_quotes(name, body, layout)
    for number, (column, cells) in enumerate(zip(names, _columns(name, body, layout), strict=False), 1):
        if column:
            columns[column] = only(pc.not_equal(cells, ""), cells)
        elif pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py():
            notes.append(f"column {number} has no name, and is left out")

    def place(row: int) -> str:
        return f"line {next(islice(_rows(body, layout), row, None)).line}"

    return Sheet(name, columns, place, layout.separator == ";", tuple(notes), repeated)


def _columns(name: str, body: bytes, layout: Layout) -> list[pa.Array]:
    def skip_blank(row: csv.InvalidRow) -> str:
        return "error" if row.text.replace(layout.separator, "").strip() else "skip"

    numbers = [str(number) for number in range(layout.width)]
    if not body.strip():
        return [pa.array([], pa.string()) for _ in numbers]
    try:
        table = csv.read_csv(
            pa.BufferReader(body),
            csv.ReadOptions(column_names=numbers, block_size=LONGEST_ROW, use_threads=False),
            csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=layout.width > 1,
                invalid_row_handler=skip_blank,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
        )
    except pa.ArrowInvalid:
        ragged = next((row for row in _rows(body, layout) if len(row.cells) != layout.width), None)
        if ragged is None:
            raise DataError(f"{name} has a row that is over the limit of {LONGEST_ROW:,} bytes") from None
        mend = "Put quotes around any cell that holds" if len(ragged.cells) > layout.width else "Keep every"
        model = f"the header on line {layout.header.line}" if layout.header.line else "most rows"
        raise DataError(
            f"{name}, line {ragged.line}: expected {layout.width} cells, as in {model}, "
            f"got {len(ragged.cells)} in {shown(layout.separator.join(ragged.cells))}. "
            f"{mend} {layout.separator!r}, or set --separator or --header-line"
        ) from None
    return [column.combine_chunks() for column in table.columns]


def _rows(body: bytes, layout: Layout) -> Iterator[Record]:
    """The rows that `_columns` counts. In a file of one column, a blank line is a row with a gap."""
    for row in records(body, layout.separator, layout.header.last_line + 1):
        row = row if row.cells else row._replace(cells=[""])
        if len(row.cells) == layout.width or "".join(row.cells).strip():
            yield row


def _with_sound_quotes(name: str, body: bytes, layout: Layout) -> bytes:
    """pyarrow misses a quote that follows a space, and lets one that is left open swallow rows."""
    if b'"' not in body:
        return body
    edge = re.escape(layout.separator) + r"\n"
    if b' "' in body:
        body = re.sub(rf'(?<![^{edge}]) *+(?=")({_QUOTED}|")'.encode(), rb"\1", body)
    sound = re.match(rf'(?:[^"]++|(?<=[^{edge}])"|{_QUOTED} *+(?![^{edge}]))*+'.encode(), body)
    if sound and sound.end() < len(body):
        line = layout.header.last_line + 1 + body.count(b"\n", 0, sound.end())
        raise DataError(
            f"{name}, line {line}: a cell starts with a quote but does not end with one. Close it, and "
            "double any quotes inside the cell"
        )
    return body
