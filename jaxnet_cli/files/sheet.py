"""A file's columns before their cells are understood."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from jaxnet.core.errors import DataError, suggest


@dataclass(frozen=True)
class Options:
    """What the user has said about a file. Anything left as None is worked out."""

    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] | None = None


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, pa.Array]
    place: Callable[[int], str]
    """Where the user finds a row, such as "line 12". It may be slow."""
    separator: str | None = None
    notes: tuple[str, ...] = ()
    styles: set[str] = field(default_factory=set)
    """The decimal marks and orders of dates that have been met, here or in the training file."""

    @property
    def rows(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def take(self, rows: np.ndarray) -> "Sheet":
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        return replace(self, columns=columns, place=lambda row: self.place(int(rows[row])))

    def find(self, wanted: Iterable[str]) -> list[str]:
        """The file's own spellings of the names, which may differ in letter case and spaces."""
        wanted, alike = list(wanted), {}
        for name in self.columns:
            alike.setdefault(folded(name), []).append(name)
        found = [[name] if name in self.columns else alike.get(folded(name), []) for name in wanted]
        if absent := [name for name, matches in zip(wanted, found, strict=True) if not matches]:
            others = [name for name in self.columns if [name] not in found] or self.columns
            hint = suggest(absent[0], (shown(name)[1:-1] for name in others))
            raise DataError(f"{self.name} has no column {listed(absent)}. {hint}")
        for name, matches in zip(wanted, found, strict=True):
            if len(matches) > 1:
                raise DataError(
                    f"in {self.name}, '{name}' could be any of {listed(matches)}. Spell it exactly"
                )
        return [matches[0] for matches in found]

    def error(self, column: str, row: int, problem: str) -> DataError:
        cell = shown(self.columns[column][row].as_py())
        return DataError(f"{self.name}, {self.place(row)}, column {shown(column)}: {cell} {problem}")


def require_distinct(file: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise DataError(f"{file} has two columns named {shown(name)}. Rename one")
        seen.add(name)


def folded(name: str) -> str:
    return " ".join(name.casefold().split())


def shown(cell: object) -> str:
    """Short, and with control characters escaped, so that a cell cannot garble a terminal."""
    text = str(cell).strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listed(cells: Iterable[object], most: int = 5) -> str:
    cells = list(cells)
    more = f" and {len(cells) - most:,} more" if len(cells) > most else ""
    return ", ".join(map(shown, cells[:most])) + more
