"""Opening a file, whatever its name ends in."""

import sys
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer
import pyarrow as pa
import pyarrow.parquet as pq

from jaxnet.core.errors import DataError
from jaxnet_cli.files.cells import without_empty_rows
from jaxnet_cli.files.delimited import split
from jaxnet_cli.files.limits import MOST_BYTES, require_size
from jaxnet_cli.files.sheet import Options, Sheet, require_distinct


def open_sheet(path: str, expected: Sequence[str], options: Options) -> Sheet:
    """Read a file, or standard input for "-". The `expected` column names help to find the header."""
    name = "standard input" if path == "-" else path
    if path != "-":
        require_size(name, size=Path(path).stat().st_size)
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    require_size(name, size=len(data))
    if data.startswith(b"PAR1\x15"):
        sheet = _parquet(name, data)
    else:
        data = _utf8(name, data, options.encoding)
        sheet = split(name, data, expected, options)
    sheet = without_empty_rows(sheet)
    if not sheet.rows:
        raise DataError(f"{name} has no rows below its header")
    return sheet


def _utf8(name: str, data: bytes, encoding: str | None) -> bytes:
    """With every line ending in a line feed."""
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    # Tables do not look like prose, and judging them as prose garbles or rejects sound files. With these
    # settings an encoding has only to decode the bytes.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=100, steps=1, chunk_size=1, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise DataError(
            f"{name} is neither Parquet nor text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Unpack an "
            "archive, save a workbook as CSV, or name another encoding, as in --encoding utf-16-le"
        )
    return text.removeprefix("\ufeff").encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _parquet(name: str, data: bytes) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        about = file.metadata
        unpacked = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        require_size(name, size=unpacked, rows=about.num_rows, columns=about.num_columns)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{name} is a truncated or damaged Parquet file ({error})") from None
    names = [column.strip() for column in table.column_names]
    require_distinct(name, names)
    columns = {
        column: cells.combine_chunks()
        for column, cells in zip(names, table.columns, strict=True)
        if not column.startswith("__index_level_")  # pandas' row labels
    }
    return Sheet(name, columns, lambda row: f"row {row + 1}")
