"""How much a file may hold. It is read whole into memory."""

from jaxnet.core.errors import DataError

MOST_BYTES = 2_000_000_000
MOST_CELLS = 250_000_000
MOST_COLUMNS = 50_000
LONGEST_ROW = 16_000_000


def require_size(name: str, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    sizes = (
        (size, MOST_BYTES, "bytes"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
    )
    for count, most, unit in sizes:
        if count > most:
            raise DataError(f"{name} is over the limit of {most:,} {unit}. Split it, or use a part of it")
